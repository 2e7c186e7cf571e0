"""Delayed steps in the master equation, against closed forms and simulation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, assert_moments, parse
from scipy import integrate, stats

import mesokin as mk

exhaustive = pytest.mark.exhaustive


def nascent_variance(tau, kon=0.6, koff=1.4, k=20.0):
    on, speed = kon / (kon + koff), kon + koff
    return (
        k * on * tau + 2 * k**2 * on * (1 - on) * (speed * tau + jnp.expm1(-speed * tau)) / speed**2
    )


@pytest.mark.slow
def test_bursts_that_wait_for_a_fixed_time():
    found = mk.master_equation(parse("0 -> geometric(3.46) N, 0.0282, then N -> 0 after 130"))
    values = found["N"], found.fano["N"], found.marginal("N")[0]

    np.testing.assert_allclose(values, [12.68436, 7.92, 0.0581909], rtol=1e-6)
    with pytest.raises(mk.ModelError, match="does not hold the steps"):
        mk.master_equation(parse("N -> 0, 1"), [1.0], start=found)


@pytest.mark.slow
def test_nascent_rna_at_rest_with_the_gradient_by_its_delay():
    net = mk.models.nascent_rna()
    found = mk.master_equation(net, keep="N")
    expected = [0.24141769, 0.03069006, 0.03009874, 0.02750031, 0.01052912]
    np.testing.assert_allclose(found.marginal("N")[np.array([0, 1, 5, 10, 30])], expected, 1e-6)

    def variance(tau):
        return mk.master_equation(net.set(tau=tau), keep="N", states=found.states).variance["N"]

    expected = jax.value_and_grad(nascent_variance)(1.7)
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(variance))(1.7), expected, rtol=1e-7)


@pytest.mark.slow
@exhaustive
def test_nascent_and_mature_rna_are_correlated_through_the_gene():
    found = mk.master_equation(mk.models.nascent_rna())
    # The gene's covariance, integrated over the last delay and over the decay of all before it.
    covariance = 400 * 0.21 * -np.expm1(-2 * 2.0) / 2 / (2 + 1)

    np.testing.assert_allclose([found.cov("N", "M"), found.fano["M"]], [covariance, 1 + 14 / 3])


@pytest.mark.slow
@exhaustive
def test_a_time_course_through_two_delays_in_a_row_agrees_with_simulation():
    net = parse(
        "off <-> on, 1, 2; on -> on + N, k * (1 + t), then N -> M after tau; N -> 0, 0.3\n"
        "M -> 0, 1; M -> M + Q, 0.5, then Q -> 0 after 0.4; when t >= 1.2: k = 1\n"
        "k = 3; tau = 0.7; off = 1; M = 3; N = 1"
    )
    ts = np.array([0.0, 0.3, 0.9, 1.5, 2.5])
    found, runs = mk.master_equation(net, ts, tol=1e-6), mk.simulate(net, ts, key=KEY, n=40_000)

    for at in range(1, len(ts)):
        for name in ("on", "N", "M", "Q"):
            assert_moments(runs, name, found[name][at], found.variance[name][at], at)
    joint = found.marginal("N", "M")[-1]
    assert_distributed(runs["N"][:, -1] * joint.shape[1] + runs["M"][:, -1], joint.ravel())


@pytest.mark.slow
@exhaustive
def test_a_time_course_has_the_gradient_by_its_delay_at_any_volume():
    net = parse("0 -> geometric(2) N, 1, then N -> M after tau; M -> 0, 1; tau = 1; volume = 2")
    ts = jnp.array([0.5, 2.0])

    def means(tau):
        found = mk.master_equation(net.set(tau=tau), ts)
        return jnp.stack([found["N"], found["M"]])

    def expected(tau):
        return 2 * jnp.stack([jnp.minimum(ts, tau), -jnp.expm1(-jnp.maximum(ts - tau, 0))])

    found, wanted = (jax.jvp(f, (1.0,), (1.0,)) for f in (means, expected))
    np.testing.assert_allclose(found, wanted, atol=1e-7)


@pytest.mark.slow
@exhaustive
def test_gamma_delays_are_stages_that_no_result_shows():
    net = parse("0 -> N, 1.5, then N -> M after gamma(tau, cv); M -> 0, 1; tau = 1; cv = 0.5")
    found = mk.master_equation(net, [1.0], start={"N": 2})
    waiting = 1.5 * integrate.quad(stats.gamma(4, scale=0.25).sf, 0, 1)[0]

    assert found.species == found.molecules.names == ("N", "M")
    assert "#" not in repr(found)
    np.testing.assert_allclose(
        found.marginal("N")[0, 2:9], stats.poisson(waiting).pmf(range(7)), 1e-5
    )
    np.testing.assert_allclose(found.probability("N >= 3")[0], -np.expm1(-waiting), rtol=1e-7)

    net = net.set(cv=3**-0.5)
    settled = mk.master_equation(net, keep="N")

    def mean(tau, cv):
        return mk.master_equation(net.set(tau=tau, cv=cv), keep="N", states=settled.states)["N"]

    value, (by_tau, by_cv) = jax.jit(jax.value_and_grad(mean, (0, 1)))(0.9, 3**-0.5)
    np.testing.assert_allclose([value, by_tau], [1.35, 1.5], rtol=1e-7)
    assert np.isnan(by_cv)


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        ("N -> N + X, 1", "reads N, which waits"),
        ("N + X -> X, 1; X = 1", "removes molecules that wait"),
        ("on -> on + M, 1", "also tied to what lies upstream"),
        ("when t >= 1: M = 0", "also follows the time"),
        ("divide after 1", "cannot share the steps"),
    ],
)
def test_what_a_fixed_delay_cannot_shift_is_refused(more, complaint):
    net = parse(f"off <-> on, 1, 1; on -> on + N, 5, then N -> M after 1; off = 1; {more}")

    with pytest.raises(mk.ModelError, match=complaint):
        mk.master_equation(net, [2.0])
