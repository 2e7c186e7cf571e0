"""Species that run out, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse
from scipy.special import wrightomega

import mesokin as mk

TS = np.array([6.0, 30.0, 100.0])
NET = parse(
    """
    S => P, V * S^h / (K^h + S^h)
    0 -> S, supply
    R => Q, k * R^n
    Gut -> R, 1
    0 => X, sqrt(5 - X)
    Y' = -4 * Y / (1e-7 + Y)
    Z' = -(1 + Z^2) / (2 + 2 * Z^2)
    S = 100; V = 4; K = 1e-7; h = 1; supply = 0; R = 9; k = 0.5; n = 0.5; Y = 100; Z = 1
    """
)


def left_of_root(n, k=0.5, start=9.0):
    return np.maximum(start ** (1 - n) - (1 - n) * k * TS, 0) ** (1 / (1 - n))


@pytest.mark.parametrize("half", [1.0, 1e-3, 1e-7, 1e-12, 1e-25])
def test_a_saturated_enzyme_stops_when_its_substrate_is_gone(half):
    course = mk.ode(NET.set(K=half), TS)
    left = half * wrightomega(np.log(100 / half) + (100 - 4 * TS) / half)
    np.testing.assert_allclose(course["S"], left, rtol=1e-6, atol=1e-10)
    np.testing.assert_allclose(course["S"] + course["P"], 100, rtol=1e-12)
    assert (course["S"] >= 0).all()


@pytest.mark.parametrize("hill", [0.8, 2, 2.5])
@pytest.mark.parametrize("supply", [0, 0.5])
def test_so_does_a_hill_law_and_then_it_passes_on_its_supply(hill, supply):
    course = mk.ode(NET.set(h=hill, K=1e-9, supply=supply), TS)
    np.testing.assert_allclose(course["P"], np.minimum(4 * TS, 100 + supply * TS), rtol=1e-7)


@pytest.mark.parametrize("power", [0.1, 0.3, 0.5, 0.9])
def test_a_root_runs_out_in_finite_time(power):
    course = mk.ode(NET.set(n=power), TS)
    np.testing.assert_allclose(course["Q"], 9 - left_of_root(power), rtol=1e-7)
    assert mk.ode(NET.set(n=power, Gut=1), TS)["Q"][-1] == pytest.approx(10, rel=1e-9)


def test_rules_and_other_bases_stop_too_but_what_should_turn_negative_does():
    course = mk.ode(NET, TS)
    np.testing.assert_allclose(course["X"], 5, rtol=1e-7)
    np.testing.assert_allclose(course["Y"], [76, 0, 0], rtol=1e-7, atol=1e-10)
    np.testing.assert_allclose(course["Z"], 1 - TS / 2, rtol=1e-7)


def test_the_root_of_what_is_driven_below_zero_is_an_error():
    with pytest.raises(mk.SolveError, match="root"):
        mk.ode(parse("S => 0, 1; S => P, sqrt(S); S = 1"), [10.0])


@pytest.mark.slow
def test_derivatives_pass_to_the_products():
    net = parse(
        "S => P, V * S / (K + S); S => W, 1 * S / (K + S); R => P, k * R^n"
        "; S = 100; V = 4; K = 1e-7; R = 9; k = 0.5; n = 0.5"
    )
    for half, power in [(1e-7, 0.5), (1e-14, 0.1)]:
        slopes = jax.jacfwd(lambda net: mk.ode(net, TS)["P"][-1])(net.set(K=half, n=power))
        found = [slopes.parameters[k] for k in "Vkn"] + [slopes.initial[k] for k in "SR"]
        # In the end P is 100 V / (V + 1) + 9.
        np.testing.assert_allclose(found, [4, 0, 0, 0.8, 1], atol=1e-6)


@pytest.mark.slow
def test_the_noise_ends_with_the_substrate():
    net = parse("S => P, 4 * S / (1e-7 + S); R => Q, 0.5 * R^n; S = 100; R = 9; n = 0.5")
    for power in (0.5, 0.3):
        noise = mk.lna(net.set(n=power), TS)
        np.testing.assert_allclose(noise.mean["P"], [24, 100, 100], rtol=1e-6)
        np.testing.assert_allclose(noise.variance["P"], [24, 0, 0], rtol=1e-6, atol=1e-8)
        np.testing.assert_allclose(noise.mean["Q"], 9 - left_of_root(power), rtol=1e-6)
        np.testing.assert_allclose(noise.variance["Q"][1:], 0, atol=1e-8)


@pytest.mark.slow
def test_a_root_in_a_rate_function():
    reaction = mk.Reaction("R", "Q", law=lambda v: 0.5 * jnp.sqrt(v["R"]))
    course = mk.ode(mk.Network([reaction], initial={"R": 9}), TS)
    np.testing.assert_allclose(course["Q"], 9 - left_of_root(0.5), rtol=1e-7)
