"""Bursts, draws, variation and division in the rate equations, each by its mean."""

import jax
import numpy as np
import pytest
from helpers import parse

import mesokin as mk


def test_bursts_draws_and_variation_count_by_their_means():
    net = parse("""
        G -> G + geometric(b) A, k;  A -> 0, 1e6;  G = 2;  b = 5e6
        0 => (piecewise(3, t < 1, 1)) B, 2
        k ~ lognormal(1.5, 0.3)
        species C;  C = 10;  when t >= 1: C = binomial(C, 0.3) + poisson(2)
    """)
    found = mk.ode(net, [2.0], max_steps=1000)

    np.testing.assert_allclose([found[name][0] for name in "ABC"], [15, 8, 5], 1e-7)


def test_a_steady_state_has_bursts_whose_mean_reads_the_state():
    reactions = [
        mk.Reaction("M", "M + geometric(b / (1 + P)) P", lambda v: 2 * v["k"]),
        mk.Reaction("P", "0", 1.0),
    ]
    net = mk.Network(reactions, {"b": 3.0, "k": 1.0}, {"M": 2})
    value, slope = jax.value_and_grad(lambda b: mk.steady_state(net.set(b=b))["P"])(3.0)

    # P (1 + P) = 4 b
    np.testing.assert_allclose([value, slope], [3, 4 / 7], 1e-9)


@pytest.mark.slow
def test_bursts_that_feed_back_give_several_steady_states():
    net = parse("0 -> poisson(5 + 100 * P^4 / (30^4 + P^4)) P, 1; P -> 0, 1")

    assert [state.stable for state in mk.steady_states(net)] == [True, False, True]
