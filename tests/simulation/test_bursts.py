"""Bursts, values that differ between cells, and draws in events."""

import jax
import numpy as np
import pytest
from helpers import KEY, assert_distributed, assert_moments, assert_within, parse, poisson
from scipy import stats

import mesokin as mk
from mesokin.process.status import Status

KINDS = """
0 -> geometric(b) A, 4; 0 -> poisson(b) B, 4; 0 -> binomial(n, 0.5) C, 4; 0 -> (n) D, 4
A -> 0, 1; B -> 0, 1; C -> 0, 1; D -> 0, 1; b = 5; n = 10
"""


@pytest.mark.slow
def test_each_kind_of_burst_has_its_mean_and_fano_factor_in_any_volume():
    runs = mk.simulate(parse(KINDS, volume=2.0), [15.0], key=KEY, n=20_000).counts()
    assert_distributed(runs["A"][:, 0], stats.nbinom.pmf(np.arange(300), 8, 1 / 6))
    for name, mean, square in [("B", 5, 30), ("C", 5, 27.5), ("D", 10, 100)]:
        assert_moments(runs, name, 8 * mean, 8 * (mean + square) / 2)


@pytest.mark.parametrize("n", [2.5, -1.0])
def test_a_constant_burst_must_be_whole(n):
    with pytest.raises(mk.ModelError, match="whole number that is not negative"):
        mk.simulate(parse("0 -> (n) D, 4", {"n": n}), [1.0], key=KEY)


@pytest.mark.slow
def test_under_a_transform_a_burst_that_is_not_whole_fails_its_member():
    net = parse("0 -> (n) D, 4; n = 1")
    runs = jax.vmap(lambda n: mk.simulate(net.set(n=n), [5.0], key=KEY, n=3))(np.array([2, 2.5]))
    np.testing.assert_array_equal(runs.status, [Status.OK, Status.BAD_DRAW])
    np.testing.assert_array_equal(runs["D"][0, :, 0], 2 * runs.firings[0])
    assert np.isnan(runs.mean["D"][1]).all()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("sparse", [False, True])
def test_spliced_bursts(sparse):
    net = parse("0 -> geometric(5) U, 1; U -> M, 2; M -> 0, 0.5")
    runs = mk.simulate(net, [30.0], key=KEY, n=200_000, method=mk.Exact(sparse))
    assert_moments(runs, "U", 2.5, 15)
    assert_moments(runs, "M", 10, 50)
    products = (runs["U"] - 2.5) * (runs["M"] - 10)
    assert_within(runs.cov("U", "M"), products.std() / runs.n**0.5, 10)
    assert_within(runs.probability("U + M == 0"), (0.0175 / runs.n) ** 0.5, 0.01746966)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_mean_that_changes_is_read_just_before_the_firing():
    net = parse("G -> poisson(3 * G) A, 1; G = 1; 0 -> poisson(t) B, 2")
    runs = mk.simulate(net, [20.0], key=KEY, n=20_000)
    assert_distributed(runs["A"][:, 0], poisson(3))
    assert_moments(runs, "B", 400, 400 + 2 * 20**3 / 3)


VARIED = """
0 -> A, r; A -> 0, 1; r = 2 * k; k ~ gamma(10, 0.5); species B; B ~ poisson(k); share := A / r
when t >= 1: B = binomial(B, 0.25)
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_each_run_draws_its_own_values_and_formulas_follow():
    net = parse(VARIED, volume=3.0)
    runs = mk.simulate(net, [0.0, 12.0], key=KEY, n=20_000, keep=["A", "B", "k", "share"])
    assert stats.kstest(runs["k"][:, 0], stats.gamma(4, scale=2.5).cdf).pvalue > 1e-4
    np.testing.assert_allclose(runs["share"], runs["A"] / (2 * runs["k"]))
    assert_moments(runs.counts(), "A", 60, 60 + 60**2 / 4)
    for at, mean in enumerate([30, 7.5]):
        chances = stats.nbinom.pmf(np.arange(300), 4, 4 / (4 + mean))
        assert_distributed(runs.counts()["B"][:, at], chances)
    few = mk.simulate(net, [0.0, 12.0], key=KEY, n=50, keep=["A", "B", "k", "share"])
    np.testing.assert_array_equal(few["A"], runs["A"][:50])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_vary_and_start_replace_a_draw_and_a_trajectory_is_one_of_the_runs():
    net, given = parse(VARIED), {"vary": {"k": np.arange(1.0, 9)}, "start": {"B": 7}}
    runs = mk.simulate(net, [0.0], key=KEY, n=8, keep=["r", "B"], **given)
    np.testing.assert_array_equal(runs["r"][:, 0], 2 * np.arange(1.0, 9))
    np.testing.assert_array_equal(runs["B"], 7)
    runs = mk.simulate(net, [2.0], key=KEY, n=8)
    path = mk.trajectory(net, t_max=2.0, key=KEY, run=5)
    np.testing.assert_allclose(np.asarray(path.values)[-1], np.asarray(runs.values)[5, 0])


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("method", [mk.TauLeap(), mk.Langevin()])
def test_approximate_methods_take_variation_and_division(method):
    net = parse("0 -> A, k; k ~ gamma(2000, 0.02); A = 2000; divide after 1")
    runs = mk.simulate(net, [20.5], key=KEY, n=10_000, method=method)
    assert_moments(runs, "A", 3000, 3000 + 60**2)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_tau_leaping_fires_bursts_singly():
    net = parse("0 -> geometric(b) P, 4; P -> 0, 1; b = 5")
    for b in (5, 2000):
        runs = mk.simulate(net.set(b=b), [12.0], key=KEY, n=10_000, method=mk.TauLeap())
        assert_moments(runs, "P", 4 * b, 4 * b * (1 + b))


def test_a_draw_cannot_be_remembered_from_a_trigger():
    net = parse("A -> 0, 1; when t >= 1, delay = 1, values_at_trigger = true: A = poisson(3)")
    with pytest.raises(mk.ModelError, match="remember a draw"):
        mk.simulate(net, [3.0], key=KEY)
