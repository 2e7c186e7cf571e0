"""Gradients with control variates, against exact ones."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.linalg
from helpers import KEY, assert_within, parse, sampled_in_ci

import mesokin as mk
from mesokin.simulation.controls.course import _flow

PLAIN = mk.Exact(control_variates=False)


def by_logs(statistics, net):
    """The function of a key that gives d `statistics(net, key)` / d ln k for each parameter k."""

    def of_logs(logs, key):
        return statistics(net.set(dict(zip(net.parameters, jnp.exp(logs), strict=True))), key)

    slopes = jax.jit(jax.jacrev(of_logs))
    return lambda key: np.asarray(slopes(jnp.log(net.parameters.array), key))


def estimates(statistics, net, count):
    slopes = by_logs(statistics, net)
    return np.array([slopes(key) for key in jax.random.split(KEY, count)])


def differences(statistics, net, step=1e-4):
    def at(name, factor):
        return np.asarray(statistics(net.set({name: net[name] * factor})))

    found = [(at(k, np.exp(step)) - at(k, np.exp(-step))) / (2 * step) for k in net.parameters]
    return np.stack(found, axis=-1)


def assert_unbiased(samples, exact, precision):
    """Each statistic's errors are at most `precision` of its largest derivative."""
    stderr = samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    for row in np.ndindex(exact.shape[:-1]):
        assert_within(samples.mean(axis=0)[row], stderr[row], exact[row], 4.5, precision)


def test_a_linear_network_with_bursts_and_a_conserved_gene_has_exact_gradients():
    net = parse(
        """off <-> on, a, b; on -> on + geometric(size) P, k; P -> 0, g
        off = 1; a = 40; b = 60; size = 3; k = 5; g = 0.5"""
    )
    ts = [0.0, 0.3, 2.0, 2.0, 9.0]

    def moments(result):
        return jnp.stack([result.mean["P"], result.variance["P"], result.cov("on", "P")])

    found = by_logs(lambda net, key: moments(mk.simulate(net, ts, key=key, n=500)), net)(KEY)
    exact = differences(lambda net: moments(mk.lna(net, ts, rtol=1e-11)), net)
    np.testing.assert_allclose(found, exact, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_fano_factor_of_two_stage_expression_after_a_long_run():
    net = parse("0 -> M, 2; M -> 0, 1; M -> M + P, ks; P -> 0, 0.01; ks = 10")

    def fano(net, key):
        return mk.simulate(net, [100.0], key=key, n=2000).fano["P"][0]

    slopes = estimates(fano, net, 8)[:, 0] / 10
    exact = differences(lambda net: mk.lna(net, [100.0]).fano["P"][0], net)[0] / 10
    assert_within(slopes.mean(), slopes.std(ddof=1) / 8**0.5, exact, precision=0.02)


@pytest.mark.parametrize("rate", [0.0, 1.0, 1e4])
def test_the_flow_across_a_bin_is_that_of_the_matrix_exponential(rate):
    rng = np.random.default_rng(1)
    matrix = (rng.normal(size=(3, 3)) - 3 * np.eye(3)) * [rate, min(rate, 1), min(rate, 1)]
    start, kicks, source = rng.normal(size=(4, 3)), rng.normal(size=(4, 3)), rng.normal(size=3)
    ages = np.array([0.0, 1e-5, 0.37, 0.999])
    whole = scipy.linalg.expm(np.block([[matrix, source[:, None]], [np.zeros(4)]]))
    kicked = [scipy.linalg.expm(matrix * age) @ x for age, x in zip(ages, kicks, strict=True)]
    exact = start @ whole[:3, :3].T + whole[:3, 3] + kicked
    np.testing.assert_allclose(jax.jit(_flow)(matrix, start, source, kicks, ages), exact, atol=1e-7)


def noisy_power(net, key):
    """Its sensitivities are 2, 0.5 and 0, and one estimate of each has a spread of about 0.3."""
    logs = jnp.log(net.parameters.array)
    return 1 + (jnp.array([2, 0.5, 0]) + 0.3 * jax.random.normal(key, (3,))) @ logs


ONES = parse("0 -> X, a; X -> 0, b; 0 -> Y, c; a = 1; b = 1; c = 1")


def test_sensitivity_samples_until_its_intervals_are_within_rtol():
    found = mk.sensitivity(jax.jit(noisy_power), ONES, key=KEY, rtol=0.25)
    assert_within(found.parameters.array, found.stderr.array, [2, 0.5, 0])
    # The sensitivity of zero counts as a tenth of the largest.
    assert (1.96 * found.stderr.array <= 0.25 * 0.1 * found["a"]).any()
    assert found.replicas == pytest.approx((1.96 * 0.3 / (0.25 * 0.2)) ** 2, rel=0.5)
    again = mk.sensitivity(jax.jit(noisy_power), ONES, key=KEY, replicas=found.replicas)
    np.testing.assert_array_equal(again.parameters.array, found.parameters.array)


def test_an_rtol_that_cannot_be_met_says_so():
    with pytest.warns(mk.MesokinWarning, match="20 replicas give the sensitivities to"):
        mk.sensitivity(jax.jit(noisy_power), ONES, key=KEY, rtol=0.01, budget=20)
    with pytest.raises(mk.ModelError, match="rtol must be a fraction"):
        mk.sensitivity(noisy_power, ONES, key=KEY, rtol=5)
    with pytest.raises(mk.ModelError, match="pass replicas="):
        jax.jit(lambda net: mk.sensitivity(noisy_power, net, key=KEY, replicas=2, rtol=0.1))(ONES)


FEEDBACK = parse(
    """0 => M, k / (1 + (P / 100)^2); M -> M + P, ks; M -> 0, gm; P -> 0, gp
    k = 2; ks = 2; gm = 0.2; gp = 0.02"""
)
# By the master equation: the derivatives of P's mean and variance by ln k, ks, gm and gp.
FEEDBACK_SLOPES = np.array(
    [[77.44018, 79.78213, -79.60565, -77.61665], [230.8671, 978.1534, -918.3538, -290.6667]]
)


def mean_and_variance(result, name="P"):
    return jnp.stack([result.mean[name], result.variance[name]])


@pytest.mark.slow
def test_the_feedback_gene_at_rest():
    timing = mk.stationary_timing(FEEDBACK)
    found = estimates(
        lambda net, key: mean_and_variance(mk.stationary(net, key=key, timing=timing)), FEEDBACK, 12
    )
    assert_unbiased(found, FEEDBACK_SLOPES, precision=2e-3)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_master_equation_of_the_feedback_gene_at_rest():
    def moments(net):
        return mean_and_variance(mk.master_equation(net, tol=1e-12))

    np.testing.assert_allclose(moments(FEEDBACK), [202.651835, 813.499807], rtol=1e-7)
    slopes = jax.jacrev(moments)(FEEDBACK).parameters.array * FEEDBACK.parameters.array
    np.testing.assert_allclose(slopes, FEEDBACK_SLOPES, rtol=1e-6)


class Case(NamedTuple):
    """The mean and variance of X, and the chance of X >= `high`, at two times."""

    text: str
    ts: list
    high: float
    gain: float
    n: int = 400
    options: dict = {}  # noqa: RUF012
    keys: int = 100
    precision: float = 0.1
    chance_gain: float = 0.7


DIMER = "0 -> X, k; X -> 0, g; 2 X -> 0, c; k = 6; g = 0.5; c = 0.1"
CASES = {
    "few molecules": Case(DIMER, [0.5, 4.0], 5, 100),
    "few runs": Case(DIMER, [0.5, 4.0], 5, 10, n=35, chance_gain=0.4),
    "a table": Case(DIMER, [0.5, 4.0], 5, 100, options={"method": mk.Exact(sparse=True)}),
    "a drawn start": Case(DIMER, [0.5, 4.0], 5, 50, options={"start": {"X": dist.Poisson(9.0)}}),
    "an event": Case(f"{DIMER}; f = 3; when t >= 1.1: k = f * k", [1.3, 4.0], 8, 1.5),
    "a fast input": Case(
        "0 => X, k * (1 + sin(25 * t)); 2 X -> 0, c; k = 20; c = 0.05",
        [0.5, 4.0],
        8,
        0.7,
        keys=1000,
    ),
    "bursts with feedback": Case(
        "0 => geometric(b) X, k / (1 + X / K); X -> 0, g; b = 4; k = 6; K = 10; g = 1",
        [0.5, 4.0],
        10,
        10,
    ),
    "a rare species": Case(
        "0 -> Y, r; Y -> Y + X, k; Y -> 0, 1; 2 X -> 0, c; 0 -> X, 1; r = 0.005; k = 20; c = 0.5",
        [0.5, 4.0],
        2,
        0.7,
        keys=1500,
    ),
    "two modes": Case(
        "0 => X, a + b * X^4 / (15^4 + X^4); X -> 0, g; a = 4; b = 26; g = 1; X = 14",
        [2.0, 15.0],
        15,
        1.5,
    ),
    "fast binding": Case(
        "0 -> S, k; S + E <-> X, on, off; X -> E, c; k = 3; on = 50; off = 300; c = 1; E = 6",
        [1.0, 5.0],
        3,
        1.0,
        keys=400,
        # The scores of the two fast reactions leave a variance's gradient by them this noisy.
        precision=0.7,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled_in_ci(CASES, "bursts with feedback"))
def test_gradients_along_time_are_unbiased_and_sharper(name):
    text, ts, high, gain, n, options, keys, precision, chance_gain = CASES[name]
    net, method = parse(text), options.get("method", mk.Exact())

    def statistics(result):
        chance = result.probability(f"X >= {high}")
        return jnp.vstack([mean_and_variance(result, "X"), chance])

    def sampled(method):
        given = options | {"method": method, "n": n}
        return estimates(lambda x, key: statistics(mk.simulate(x, ts, key=key, **given)), net, keys)

    start = options.get("start")
    exact = differences(
        lambda x: statistics(mk.master_equation(x, ts, start=start, tol=1e-9)), net, 1e-3
    )
    sharp, plain = sampled(method), sampled(dataclasses.replace(method, control_variates=False))
    gains = plain.var(axis=0).sum(axis=-1) / sharp.var(axis=0).sum(axis=-1)
    assert_unbiased(sharp, exact, precision)
    assert gains[:2].min() > gain
    assert gains[2].min() > chance_gain
