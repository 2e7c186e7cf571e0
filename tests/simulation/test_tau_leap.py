import jax
import numpy as np
import pytest
from scipy import special, stats
from simulation.approximate_checks import (
    DRIVEN,
    HILL,
    ISOMERS,
    KEY,
    RESET,
    TS,
    TURNOVER,
    N,
    assert_alike,
    assert_moments,
    isomer_moments,
    ring,
    run,
    turnover_moments,
)

import mesokin as mk

LEAP = mk.TauLeap()


@pytest.mark.parametrize(("k", "start"), [(2, 0), (200, 0), (1e4, 0), (0, 1e6), (1e12, 1e12)])
def test_moments_at_every_scale(k, start):
    runs = run(TURNOVER.set(k=k, X=start), LEAP)
    assert_moments(runs["X"], *turnover_moments(k, start), bias=0.002)
    assert np.all(runs["X"] == np.round(runs["X"]))


def test_long_gaps_at_equilibrium_do_not_inflate_the_variance():
    runs = run(TURNOVER.set(k=1e8, X=1e8), LEAP, np.array([10.0, 20.0, 30.0]))
    assert_moments(runs["X"].ravel(), 1e8, 1e8, bias=0.002)


def test_low_counts_have_the_exact_distribution():
    counts = np.asarray(run(TURNOVER.set(k=3.0), LEAP)["X"][:, 1], int)
    below = stats.poisson.cdf(np.arange(8), turnover_moments(3.0, 0)[0][1])
    expected = N * np.diff(below, prepend=0, append=1)
    assert stats.chisquare(np.bincount(counts.clip(0, 8)), expected).pvalue > 1e-3


def test_firings_count_leapt_and_single_reactions():
    runs = run(TURNOVER.set(k=0.0, X=5000), LEAP)
    np.testing.assert_array_equal(runs.firings, 5000 - runs["X"][:, -1])


@pytest.mark.parametrize("total", [3, 100, 10**6])
def test_a_conserved_total_is_exact(total):
    runs = run(ISOMERS.set(A=total), LEAP)
    assert np.all(runs["A"] + runs["B"] == total)
    assert runs.values.array.min() >= 0
    assert_moments(runs["A"], *isomer_moments(total, 1.0), bias=0.002)


@pytest.mark.slow
def test_reckless_leaps_are_retried_and_not_clipped():
    runs = run(ISOMERS.set(A=12, r=0.2), mk.TauLeap(0.99), np.linspace(0, 50, 11))
    assert np.all(runs["A"] + runs["B"] == 12)
    assert runs.values.array.min() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("k", "dose"), [(2, 0), (0, 5), (1e5, 0), (10, 1e6)])
def test_rates_that_depend_on_time(k, dose):
    mean = k * TS**2 / 2 + dose * (1 + special.erf((TS - 1.3) / 0.01)) / 2
    runs = run(DRIVEN.set(k=k, dose=dose), LEAP)
    assert_moments(runs["X"][:, 1:], mean[1:], mean[1:], bias=0.001)


def test_a_rate_that_turns_negative_is_an_error():
    with pytest.raises(mk.SolveError, match="propensity"):
        run(DRIVEN.set(k=1e5, dose=-1e4), LEAP)


def test_a_run_depends_only_on_the_key_and_its_number():
    net = TURNOVER.set(k=5000.0)
    many = run(net, LEAP)
    few = jax.jit(lambda net: run(net, LEAP, n=5))(net)
    np.testing.assert_array_equal(few["X"], many["X"][:5])
    np.testing.assert_array_equal(few.firings, many.firings[:5])


@pytest.mark.parametrize("epsilon", [0, 1, -0.1, float("nan"), "0.03", None])
def test_epsilon_is_checked(epsilon):
    with pytest.raises(mk.ModelError, match="between 0 and 1"):
        mk.TauLeap(epsilon)


@pytest.mark.slow
def test_a_steep_rate_law_sets_the_step():
    # The feedback relaxes 21 times faster than the turnover, and shrinks the variance as much.
    runs = run(HILL, LEAP, np.array([1.0, 2.0, 3.0]))
    assert_moments(runs["X"].ravel(), 1e5, 1e5 / 21, bias=0.002)


@pytest.mark.slow
@pytest.mark.parametrize(("k", "top"), [(10, 5), (20_000, 10_000)])
def test_a_leap_does_not_overshoot_an_event(k, top):
    runs = run(RESET.set(k=k, top=top), LEAP)
    np.testing.assert_array_equal((top * runs["C"] + runs["X"])[:, -1], runs.firings)
    assert_moments(top * runs["C"] + runs["X"], k * TS, k * TS)


@pytest.mark.slow
def test_a_leap_does_not_overshoot_a_rounding():
    net = mk.Network.parse("0 -> X, 20000; seen = 0; when floor(X / 5000) >= 1: seen = X")
    np.testing.assert_array_equal(run(net, LEAP, [1.0], n=64, keep="seen")["seen"], 5000)


@pytest.mark.slow
def test_scarce_and_abundant_species_together_match_exact_simulation():
    net = mk.Network.parse(
        """
        G -> G + P, 4000
        P -> 0, 1
        2 P <-> D, 1e-4, 1
        G + D <-> H + D, 0.002, 0.002
        H -> G, 0.5
        G = 2
        """
    )
    leapt, exact = (np.asarray(run(net, m, TS[:2] * 2).values.array) for m in (LEAP, mk.Exact()))
    assert_alike(leapt, exact, bias=0.005)


@pytest.mark.slow
def test_a_large_network():
    counts = np.asarray(run(ring(200, 1e4), LEAP, np.array([1.0]), n=64).values.array)
    assert np.all(counts.sum(axis=-1) == 200 * 1e4)
    # Each molecule moves a Poisson number of places on, independently of the others.
    assert_moments(counts[..., ::5].ravel(), 1e4, 1e4 * (1 - special.i0e(2.0)), bias=0.005)


@pytest.mark.slow
def test_varied_parameters_with_an_input_and_a_dose():
    net = mk.Network.parse("0 -> X, k\n X -> 0, g\n when t >= 1: X = X + 5000", {"k": 0, "g": 1})
    net = net.set(k=mk.Input([0, 1.5], [0.0, 1e4], kind="step"))
    runs = run(net, LEAP, np.array([2.0]), vary={"g": np.tile([1.0, 2.0], N // 2)})
    for i, g in enumerate([1.0, 2.0]):
        p, born = np.exp(-g), 1e4 / g * (1 - np.exp(-g / 2))
        assert_moments(runs["X"][i::2], 5000 * p + born, 5000 * p * (1 - p) + born, bias=0.002)


@pytest.mark.slow
def test_it_lowers_for_cuda():
    function = jax.jit(lambda net, key: mk.simulate(net, TS, key=key, n=8, method=LEAP).mean.array)
    for net in (DRIVEN, HILL):
        module = jax.export.export(function, platforms=["cuda"])(net, KEY)
        assert "callback" not in module.mlir_module()
