"""Bursts in the master equation, against generating functions and a plain dense solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from helpers import parse
from scipy import stats

import mesokin as mk

exhaustive = pytest.mark.exhaustive
BURSTY = mk.models.bursty_gene()


def dense(sizes, rate, decay, t, top, stop=np.inf):
    """The distribution of one species from 0, with `sizes(k, count)` the chance of a burst of k."""
    n = np.arange(top)
    q = rate * np.where(n > n[:, None], sizes(np.abs(n - n[:, None]), n[:, None]), 0.0)
    q = (q + np.diag(decay * n[1:], -1)) * (n < stop)[:, None]
    return scipy.linalg.expm((q - np.diag(q.sum(axis=1))) * t)[0]


def geometric(mean):
    return lambda k, _: stats.nbinom.pmf(k, 1, 1 / (1 + mean))


def test_geometric_bursts_at_rest_are_negative_binomial_far_into_the_tail():
    found, n = mk.master_equation(BURSTY), np.arange(300)

    np.testing.assert_allclose(found.marginal("P")[n], stats.nbinom.pmf(n, 4, 1 / 6), rtol=1e-9)
    assert found.error_bound < 1e-29


@pytest.mark.slow
def test_geometric_bursts_have_gradients_and_fail_beyond_their_states():
    states = mk.master_equation(BURSTY, [1.0]).states

    def variance(b):
        found = mk.master_equation(BURSTY.set(b=b), [1.0], states=states)
        return found.variance["P"][0], found.error_bound

    (values, bounds), slopes = jax.jit(jax.vmap(jax.value_and_grad(variance, has_aux=True)))(
        jnp.array([3.0, 80.0])
    )
    once, twice = 4 * -np.expm1(-1), 4 * -np.expm1(-2)
    np.testing.assert_allclose([values[0], slopes[0]], [3 * once + 9 * twice, once + 6 * twice])
    assert np.isnan([values[1], slopes[1]]).all()
    assert bounds[1] >= 1 - dense(geometric(80), 4, 1, 1, 1200)[: len(states)].sum() > 0.01


@pytest.mark.slow
@exhaustive
def test_bursts_that_are_spliced():
    found = mk.master_equation(parse("0 -> geometric(5) U, 1; U -> M, 2; M -> 0, 0.5"))
    values = found.variance["U"], found.variance["M"], found.cov("U", "M")

    np.testing.assert_allclose(values, [15, 50, 10], rtol=1e-6)
    np.testing.assert_allclose(found.marginal("U", "M")[0, 0], 0.01746966, rtol=1e-6)


@pytest.mark.slow
@exhaustive
def test_all_kinds_of_burst_add_their_moments_at_any_volume():
    net = parse(
        "0 -> poisson(b) P, 1; 0 -> (n) P, 0.5; 0 -> P + binomial(6, p) P, 1.5; P -> 0, 1\n"
        "0 -> geometric(c) P + geometric(1) P, 0.25; b = 3; n = 4; p = 0.25; c = 2; volume = 2"
    )

    def variance(b, p, c):
        first = 2 * b + 4 + 3 * (1 + 6 * p) + (c + 1) / 2
        second = 2 * (b + b**2) + 16 + 3 * (6 * p * (1 - p) + (1 + 6 * p) ** 2)
        return (first + second + (c * (1 + c) + 2 + (c + 1) ** 2) / 2) / 2

    for ts in (None, [30.0]):
        found, slopes = jax.value_and_grad(
            lambda net, ts=ts: mk.master_equation(net, ts).counts().variance["P"].sum()
        )(net)
        np.testing.assert_allclose(found, variance(3, 0.25, 2), rtol=1e-6)
        expected = jax.grad(variance, (0, 1, 2))(3.0, 0.25, 2.0)
        np.testing.assert_allclose([slopes[k] for k in "bpc"], expected, rtol=1e-6)
        assert np.isnan(slopes["n"])


@pytest.mark.slow
@exhaustive
def test_a_burst_can_overshoot_where_paths_stop():
    found = mk.master_equation(BURSTY, [2.0], until="P >= 40")
    expected = dense(geometric(5), 4, 1, 2, 400, stop=40)

    np.testing.assert_allclose(found.marginal("P")[0, :100], expected[:100], rtol=1e-7)
    np.testing.assert_allclose(found.passed[0], expected[40:].sum(), rtol=1e-8)


@pytest.mark.slow
@exhaustive
def test_the_mean_of_a_burst_can_follow_the_state_and_the_time():
    net = parse("0 -> geometric(b / (1 + P / 10)) P, 4; P -> 0, 1; b = 3")
    expected = dense(lambda k, n: geometric(3 / (1 + n / 10))(k, n), 4, 1, 40, 150)
    np.testing.assert_allclose(mk.master_equation(net).marginal("P")[:40], expected[:40], rtol=1e-7)

    ramp = mk.master_equation(parse("0 -> poisson(t) P, 2"), [3.0])
    np.testing.assert_allclose([ramp["P"][0], ramp.variance["P"][0]], [9, 9 + 18], rtol=1e-6)


def test_a_size_that_is_not_whole_is_refused():
    with pytest.raises(mk.ModelError, match=r"`n` is no whole number"):
        mk.master_equation(parse("0 -> (n) P, 1; P -> 0, 1; n = 2.5"), [1.0])
