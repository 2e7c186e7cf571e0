import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse
from jax.scipy.special import logsumexp

import mesokin as mk

SWITCH = parse("0 => P, 10 + top * P^4 / (K^4 + P^4); P -> 0, 1; top = 1000; K = 200")


def switch_mean(K, top=1000.0):
    """By detailed balance."""
    n = jnp.arange(4000.0)
    logs = jnp.append(0, jnp.cumsum(jnp.log((10 + top * n**4 / (K**4 + n**4)) / (n + 1)))[:-1])
    return jnp.exp(logs - logsumexp(logs)) @ n


@pytest.mark.slow
@pytest.mark.parametrize(("K", "start"), [(200, 0), (400, 1000), (500, 1000)])
def test_every_mode_is_covered(K, start):
    found = mk.master_equation(SWITCH.set(K=K, P=start))
    assert found["P"] == pytest.approx(float(switch_mean(float(K))), rel=1e-9)


@pytest.mark.slow
def test_the_gradient_where_two_long_lived_modes_share_the_probability():
    K = next(K for K in np.arange(300.0, 500.0, 0.25) if switch_mean(K) < 600)
    slope = jax.grad(lambda K: mk.master_equation(SWITCH.set(K=K))["P"])(K)
    assert 100 < switch_mean(K) < 600
    assert slope == pytest.approx(float(jax.grad(switch_mean)(K)), rel=1e-7)


@pytest.mark.slow
def test_states_that_lack_a_mode_of_other_values_fail():
    states = mk.master_equation(SWITCH.set(K=1e5)).states
    found = jax.vmap(lambda K: mk.master_equation(SWITCH.set(K=K), states=states))(
        jnp.array([2e5, 200.0])
    )
    assert found.status.tolist() == [mk.Status.OK, mk.Status.TRUNCATED]
    assert found.error_bound[1] == 1


@pytest.mark.slow
def test_a_mode_behind_a_step_that_is_rarer_than_any_bound():
    net = parse("off <-> on, 1e-45, 1e-44; 0 => X, 300 * on^8; X -> 0, 1; off = 1")
    assert mk.master_equation(net)["X"] == pytest.approx(300 / 11)


EPIDEMIC = parse("H + J -> 2 J, b; J -> 0, 0.8; H = 80; J = 2; b = 0.02")


def healthy_at_the_end(b):
    """The chances of each (H, J), passed on in the order in which a path can meet them."""
    ill, mean = np.eye(84)[2].astype(type(b)), 0
    for healthy in range(80, -1, -1):
        infects = b * healthy / (b * healthy + 0.8)
        for j in range(83, 0, -1):
            ill[j - 1] += ill[j] * (1 - infects)
        mean += healthy * ill[0]
        ill = np.r_[0, 0, ill[1:-1] * infects]
    return mean


@pytest.mark.slow
def test_where_an_epidemic_ends():
    found = mk.master_equation(EPIDEMIC)
    assert found["H"] == pytest.approx(healthy_at_the_end(0.02), rel=1e-10)
    assert found["J"] == 0


@pytest.mark.slow
def test_the_gradient_of_where_it_ends():
    slope = jax.grad(lambda b: mk.master_equation(EPIDEMIC.set(b=b))["H"])(0.02)
    assert slope == pytest.approx(healthy_at_the_end(0.02 + 1e-20j).imag / 1e-20, rel=1e-9)


@pytest.mark.slow
def test_closed_classes_are_weighted_by_the_chance_of_ending_in_them():
    net = parse("S -> A, 1; S -> B, 3; A -> A + X, 200; B -> B + X, 4; X -> 0, 1; S = 1")
    found = mk.master_equation(net)
    np.testing.assert_allclose([found["A"], found["X"], found.variance["X"]], [0.25, 53, 7256])
