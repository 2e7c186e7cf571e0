"""The Gaussian filters on bursts, delays, draws, division and cells that differ."""

import jax
import numpy as np
import pytest
from helpers import KEY, assert_within, parse, sampled_in_ci
from numpy.testing import assert_allclose
from scipy import integrate, stats

import mesokin as mk
from mesokin.process.status import Status

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
SEEN = mk.Observation({"y": "P"}, sd=2.0)


def kalman(ys, predicted, mean=0.0, variance=0.0):
    """The log-likelihood and the last moments of one species that `SEEN` measures."""
    total = 0.0
    for i, y in enumerate(ys):
        mean, variance = predicted(i, mean, variance)
        total += stats.norm.logpdf(y, mean, np.sqrt(variance + 4))
        gain = variance / (variance + 4)
        mean, variance = mean + gain * (y - mean), variance * (1 - gain)
    return total, mean, variance


@pytest.mark.parametrize("method", sampled_in_ci(["EKF", "UKF", "RBPF"], "EKF"))
def test_bursts_and_division_have_the_kalman_filter_of_their_moments(method):
    net = parse("0 -> geometric(b) P, 10; b = 2; divide after T; T = 1; volume = 2")
    ts, ys = np.array([0.7, 1.4, 2.1, 2.8]), np.array([15.0, 17, 16, 31])

    def exact(b=2.0, period=1.0):
        def predicted(i, mean, variance):
            division = period * (ts[i] // period)
            before = max(division - ts[i] + 0.7, 0)
            mean, variance = mean + 10 * b * before, variance + 5 * (b + 2 * b**2) * before
            if before:
                mean, variance = mean / 2, variance / 4 + mean / 8
            return mean + 10 * b * (0.7 - before), variance + 5 * (b + 2 * b**2) * (0.7 - before)

        return kalman(ys, predicted)[0]

    def run(net, **options):
        return mk.run_filter(net, SEEN, mk.Data(ts, {"y": ys}), **options)

    if method == "RBPF":
        particles = mk.RBPF(2000, sampled="P")
        found = [run(net, method=particles, key=k).log_likelihood for k in jax.random.split(KEY, 8)]
        assert_within(np.mean(found), stats.sem(found), exact(), precision=0.002)
        return
    found = run(net, method=getattr(mk, method)())
    slopes = jax.grad(lambda x: run(x, method=found.method, substeps=found.substeps).log_likelihood)
    differences = [exact(b=2.0001) - exact(b=1.9999), exact(period=1.0001) - exact(period=0.9999)]

    assert_allclose(found.log_likelihood, exact(), 1e-9)
    assert_allclose([slopes(net)[k] for k in ("b", "T")], np.divide(differences, 2e-4), 1e-6)
    assert "#" not in repr(found)


@exhaustive
def test_a_gamma_delay_is_the_chain_that_one_would_write():
    delayed = parse("0 -> P, 20, then P -> M after gamma(2, cv); M -> 0, 1; cv = 0.7071068")
    chain = parse("0 -> A, 20; A -> B, 1; B -> M, 1; M -> 0, 1; P := A + B")
    data = mk.Data([1.0, 2, 3], {"y": [38.0, 45, 41]})
    ours, theirs = (
        mk.run_filter(net, SEEN, data, method=mk.EKF(), start=mk.lna(net))
        for net in (delayed, chain)
    )

    def again(net):
        return mk.run_filter(
            net, SEEN, data, method=mk.EKF(), start=start, substeps=ours.substeps
        ).log_likelihood

    start = mk.lna(delayed)
    assert_allclose([ours.log_likelihood, jax.jit(again)(delayed)], theirs.log_likelihood, 1e-6)
    assert_allclose(ours.smoothed.variance["M"], theirs.smoothed.variance["M"], 1e-6)
    assert (ours.linear, ours.mean.names) == (("P", "M"), ("P", "M", "y"))


VARIED = "0 -> P, k; k ~ lognormal(m, cv); m = 50; cv = 0.5"


def course(k, seed, times=40):
    rng = np.random.default_rng(seed)
    return rng.poisson(k, times).cumsum() + rng.normal(0, 2, times)


def mixed(ys, m=50.0, cv=0.5):
    """The log-likelihood, and the mean and variance of k, by brute force."""
    sigma, ks = np.log1p(cv**2) ** 0.5, np.geomspace(1, 2000, 20_001)
    logs = kalman(ys, lambda _, mean, variance: (mean + ks, variance + ks))[0]
    density = np.exp(logs - logs.max()) * stats.lognorm.pdf(ks, sigma, scale=m / (1 + cv**2) ** 0.5)
    mass, first, second = (
        integrate.trapezoid(density * ks ** (n + 1), np.log(ks)) for n in range(3)
    )
    return np.log(mass) + logs.max(), first / mass, second / mass - (first / mass) ** 2


def test_each_individual_is_a_mixture_over_its_own_values():
    ys = np.stack([course(k, seed) for seed, k in enumerate((12, 50, 200))])
    found = mk.run_filter(
        parse(VARIED), SEEN, mk.Data(np.arange(1.0, 41), {"y": ys}), method=mk.EKF()
    )

    assert_allclose(found.log_likelihoods, [mixed(y)[0] for y in ys], atol=1e-4)
    for n in (1, 5, 40):
        moments = np.column_stack([found["k"][:, n - 1], found.variance["k"][:, n - 1]])
        assert_allclose(moments, [mixed(y[:n])[1:] for y in ys], 1e-3)


@exhaustive
def test_the_mixture_has_gradients_is_smoothed_and_fails_with_too_few_nodes():
    net, data = parse(VARIED), mk.Data(np.arange(1.0, 41), {"y": (ys := course(90, 0))})
    found = mk.run_filter(net, SEEN, data, method=mk.UKF())

    def run(net, substeps=found.substeps):
        return mk.run_filter(net, SEEN, data, method=mk.EKF(), substeps=substeps)

    slopes = jax.jit(jax.grad(lambda net: run(net).log_likelihood))(net)
    by_mean = mixed(ys, m=50.01)[0] - mixed(ys, m=49.99)[0]
    by_cv = mixed(ys, cv=0.5001)[0] - mixed(ys, cv=0.4999)[0]

    assert_allclose([slopes["m"], slopes["cv"]], [by_mean / 0.02, by_cv / 2e-4], 1e-3, 1e-4)
    assert_allclose(found.smoothed["k"], mixed(ys)[1], 1e-5)
    assert jax.jit(run)(net, mk.Substeps(1, quadrature=5)).status == Status.TOO_FEW_NODES


@exhaustive
def test_particles_are_mixed_too():
    net, data = parse(VARIED), mk.Data(np.arange(1.0, 7), {"y": (ys := course(90, 0, 6))})
    particles = mk.RBPF(200, sampled="P")
    runs = [
        mk.run_filter(net, SEEN, data, method=particles, key=k) for k in jax.random.split(KEY, 8)
    ]
    found = [run.log_likelihood for run in runs]

    assert_within(np.mean(found), stats.sem(found), mixed(ys)[0], precision=0.002)


@exhaustive
def test_a_fit_finds_the_spread_of_cells_that_start_at_their_own_rest():
    net = parse("0 -> geometric(2) P, k; P -> 0, 1; k ~ gamma(m, cv); m = 100; cv = 0.3")
    runs = mk.simulate(net, np.linspace(10, 20, 11), key=KEY, n=60)
    data = mk.Data(np.linspace(0, 10, 11), {"y": SEEN.sample(runs, key=KEY)["y"]})
    guess = net.set(m=70.0, cv=0.5)
    fit = mk.fit(guess, SEEN, data, free=["m", "cv"], method=mk.EKF(), start="stationary")

    assert_within([fit["m"], fit["cv"]], [fit.stderr[k] for k in ("m", "cv")], [100, 0.3])
    assert 0.02 < fit.stderr["cv"] < 0.04
