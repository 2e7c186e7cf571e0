"""Other numbers of times and cells, and other states, run in the programs that are at hand."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse

import mesokin as mk
from mesokin.numerics.compiled import release

NET = parse("0 -> P, k; P -> 0, 1; k = 5")


@contextlib.contextmanager
def compiling_nothing():
    events = []

    def note(event, *_, **details):
        if "jaxpr_to_mlir" in event:
            events.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert not events


def test_other_times_and_more_states():
    release()
    mk.master_equation(NET, np.linspace(0, 2, 5))
    busier, ts = NET.set(k=8.0), jnp.asarray(np.linspace(0, 3, 40))
    with compiling_nothing():
        found = mk.master_equation(busier, ts)
    np.testing.assert_allclose(found["P"], 8 * (1 - np.exp(-ts)))


@pytest.mark.slow
def test_very_many_times():
    ts = np.linspace(0, 10, 100_000)
    np.testing.assert_allclose(mk.master_equation(NET, ts).variance["P"], 5 * (1 - np.exp(-ts)))


@pytest.mark.slow
def test_a_fit_to_other_cells_from_another_start():
    def given(cells, k):
        counts = np.random.default_rng(cells).poisson(9, cells)
        return NET.set(k=k), mk.Observation("P"), mk.Data(np.zeros(cells), {"P": counts})

    release()
    options = {"free": ["k"], "method": mk.MasterEquation(), "start": "stationary"}
    mk.fit(*given(500, 5.0), **options)
    other = given(470, 20.0)
    with compiling_nothing():
        fit = mk.fit(*other, **options)
    assert fit["k"] == pytest.approx(np.mean(np.asarray(other[2]["P"])), rel=1e-6)
