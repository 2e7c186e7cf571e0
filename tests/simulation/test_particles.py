"""Exact simulation, resumed leg by leg, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_within, parse

from mesokin.process.method import travel
from mesokin.process.population import Population
from mesokin.process.schedule import Leg
from mesokin.simulation.particles import JumpProcess

# The rate is zero at first, and the doses set their own times. Y triggers its event only once.
DOSED = parse("""
    0 -> X, k; X -> 0, 1; 0 -> Y, b * t
    k = 0; dose = 3; next = 1; b = 0.5; signal = 0; gain = 2
    when t >= next: k = k + dose, next = next + 1
    when Y >= 1: signal = signal + gain
""")
ENDS = np.array([0.0, 0.6, 1.0, 1.0, 1.7, 2.5])
N = 4000


def samples(values):
    """X and the signal of each cell at the last time, with the score in their derivatives."""
    process = JumpProcess(DOSED.set(values))
    legs = Leg(np.append(0.0, ENDS[:-1]), ENDS, *np.zeros((2, len(ENDS)), int))
    first = process.begin(Population.of(None), N, KEY)
    last, _ = jax.lax.scan(lambda known, leg: (travel(process, known, leg), None), first, legs)
    found = jnp.stack([last.amounts[:, 0], last.regime.parameters["signal"]])
    return (found * jnp.exp(last.log_weight)).reshape(2, 20, -1).mean(axis=2)


@pytest.mark.slow
def test_resumed_runs_remember_events_and_keep_their_derivatives():
    values = {"dose": 3.0, "b": 0.5, "gain": 2.0, "next": 1.0, "k": 0.0}
    both = jax.jit(lambda values: jax.jacrev(lambda v: (samples(v),) * 2, has_aux=True)(values))
    slopes, means = both(values)

    def check(batches, exact):
        stderr = batches.std(axis=1, ddof=1) / np.sqrt(batches.shape[1])
        assert_within(batches.mean(axis=1), stderr, exact, precision=0.2)

    per_dose, exposure = 2 - np.exp(-1.5) - np.exp(-0.5), 2.5**2 / 2
    waiting = np.exp(-0.5 * exposure)
    check(means, [3 * per_dose, 2 * (1 - waiting)])
    check(slopes["dose"], [per_dose, 0])
    check(slopes["gain"], [0, 1 - waiting])
    check(slopes["b"], [0, 2 * exposure * waiting])
    assert np.isnan(slopes["next"]).all()
    assert np.isnan(slopes["k"]).all()
