"""Concrete data are padded to round sizes, which must save compilations and change no number."""

import jax
import numpy as np
import pytest
from filtering import cases

import mesokin as mk

KEY = jax.random.key(0)
NET = mk.Network.parse("0 -> P, 20; 2 P -> 0, 0.025; P = 20")
SEEN = mk.Observation("P", sd=3.0)


def courses(cells, times):
    values = 20 + 4 * np.random.default_rng(times).normal(size=(cells, times))
    return mk.Data(np.arange(1, times + 1) / 4, {"P": values}, [f"c{i}" for i in range(cells)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"method": mk.EKF()}, {"method": mk.RBPF(50), "key": KEY, "substeps": mk.Euler(0.125)}],
    ids=["EKF", "RBPF"],
)
def test_other_numbers_of_times_and_cells_compile_nothing(options):
    mk.run_filter(NET, SEEN, courses(2, 5), **options)
    others, compiled = [courses(7, 5), courses(3, 41)], []

    def listen(event, *_, **__):
        compiled.append("backend_compile" in event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        results = [mk.run_filter(NET, SEEN, data, **options) for data in others]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not any(compiled)
    assert [result.terms.shape for result in results] == [(7, 5), (3, 41)]
    assert all(np.isfinite(result["P"]).all() for result in results)


def test_padding_leaves_particles_their_blocks_and_so_their_numbers():
    """The 41 rows make two blocks, and the shorter course ends in the first."""
    ts = np.where(np.arange(41) < [[41], [9], [41]], np.arange(1, 42) / 4, np.nan)
    data = mk.Data(ts, {"P": np.asarray(courses(3, 41)["P"])})

    def run(key):
        options = {"method": mk.RBPF(50), "key": key, "substeps": mk.Euler(0.125)}
        result = mk.run_filter(NET, SEEN, data, **options)
        return result.log_likelihoods, result.terms, result["P"], result.ess

    for plain, traced in zip(run(KEY), jax.jit(run)(KEY), strict=True):
        np.testing.assert_allclose(plain, traced, rtol=1e-8)


def test_a_cell_with_no_times_leaves_the_later_ones_their_likelihoods():
    ts, ys = np.array([[0.5, 1.0], [np.nan, np.nan], [0.2, np.nan]]), np.full((3, 2), 23.0)
    result = mk.run_filter(NET, SEEN, mk.Data(ts, {"P": ys}), method=mk.EKF())
    rates = lambda x, t: [20 + 0 * x[0], 0.025 * x[0] ** 2]  # noqa: E731
    exact = [
        cases.restarted_lna(rates, [[1, -2]], [20], times, ys[0, : len(times)], [[1]], 3.0)
        for times in ([0.5, 1.0], [0.2])
    ]
    np.testing.assert_allclose(result.log_likelihoods, [exact[0], 0, exact[1]], atol=0.003)
