import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import CASES, parse, reference
from scipy.integrate import solve_ivp

import mesokin as mk

TOGGLE = parse("0 => U, 10 / (1 + V^2); U -> 0, 1; 0 => V, b / (1 + U^2); V -> 0, 1; b = 8")


def test_a_bistable_network_keeps_to_its_basin():
    starts = np.random.default_rng(0).uniform(0, 10, (300, 2))
    found = jax.vmap(lambda x: mk.steady_state(TOGGLE.set(U=x[0], V=x[1])).values.array)(starts)

    def drift(t, x):
        u, v = x.reshape(2, -1)
        return np.concatenate([10 / (1 + v**2) - u, 8 / (1 + u**2) - v])

    expected = solve_ivp(drift, (0, 200), starts.T.ravel(), rtol=1e-10, atol=1e-12).y[:, -1]
    assert 50 < np.sum(found[:, 0] > found[:, 1]) < 250
    np.testing.assert_allclose(found, expected.reshape(2, -1).T, rtol=1e-7)


def test_a_start_that_flows_to_a_saddle_is_refused():
    with pytest.raises(mk.SolveError, match="unstable"):
        mk.steady_state(TOGGLE.set(b=10))


def test_an_oscillator_says_so_and_a_damped_one_settles():
    brusselator = parse("0 -> X, 1; 2 X + Y -> 3 X, 1; X -> Y, b; X -> 0, 1; b = 3")
    with pytest.raises(mk.SolveError, match="oscillates"):
        mk.steady_state(brusselator)
    np.testing.assert_allclose(mk.steady_state(brusselator.set(b=1.95)).values, [1, 1.95], 1e-12)


@pytest.mark.parametrize(
    "text",
    [
        "0 -> X, 1",
        "X -> 2 X, 1; X = 1",
        "2 X -> 3 X, 1; X = 1",
        "0 -> A, 1; A <-> B, 1e6, 1e6",
        "0 -> S, 2; S + E <-> C, 1, 1; C -> E + P, 1; E = 1",
    ],
)
def test_an_unbounded_network_says_so(text):
    with pytest.raises(mk.SolveError, match="unbounded"):
        mk.steady_state(parse(text))


def test_a_slow_leak_beside_a_fast_exchange_is_not_taken_for_rest():
    rest = mk.steady_state(parse("0 -> A, 3e-4; A <-> B, 1e6, 1e6; B -> 0, 1e-4; A = 1; B = 1"))
    np.testing.assert_allclose(rest.values, 3, rtol=1e-5)


def test_species_that_die_out_end_at_zero():
    rest = mk.steady_state(parse("S + E <-> C, 1, 1; C -> E + P, 1; S = 5; E = 1"))
    np.testing.assert_allclose(rest.values, [0, 1, 0, 5], rtol=1e-12)


def test_a_substrate_stops_at_zero_however_sharply_its_law_does():
    net = parse("S => P, 4 * S^a / (K + S^a); S = 100; K = 1; a = 1")
    for values in ({"K": 1e-7}, {"a": 0.5}, {"a": 4.0, "K": 1e-9}):
        np.testing.assert_allclose(mk.steady_state(net.set(values)).values, [0, 100], atol=1e-9)


def test_a_continuum_of_steady_states_has_a_value_but_no_derivative_or_noise():
    net = parse("S + I -> 2 I, 2; I -> R, 1; S = 0.99; I = 0.01")
    susceptible = mk.steady_state(net)["S"]
    assert susceptible == pytest.approx(0.99 * np.exp(-2 * (1 - susceptible)), rel=1e-4)
    assert np.isnan(jax.grad(lambda net: mk.steady_state(net)["S"])(net).parameters["k1"])
    with pytest.raises(mk.SolveError, match="continuum"):
        mk.lna(net)


def test_a_rate_law_that_drives_a_species_negative_is_named():
    with pytest.raises(mk.SolveError, match="negative"):
        mk.steady_state(parse("X => 0, 5; X = 3"))


def test_accumulating_species_are_left_out_with_the_reason():
    rest = mk.steady_state(reference("enzyme_mm"))
    assert (rest.accumulating, "P" in rest) == (("P",), False)
    assert "accumulate: P" in repr(rest)
    with pytest.raises(KeyError, match="P only accumulates"):
        rest["P"]


@pytest.mark.slow
def test_implicit_derivatives_to_third_order_by_a_rate_and_a_total():
    net = parse("2 A <-> B, k, 1; k = 2; A = 3")

    def exact(k, total):
        return (jnp.sqrt(1 + 8 * k * total) - 1) / (4 * k)

    def solved(k, total):
        return mk.steady_state(net.set(k=k, A=total))["A"]

    def derivative(f):
        return jax.jacfwd(jax.jacfwd(jax.grad(f, 1), 0), 0)(2.0, 3.0)

    assert derivative(solved) == pytest.approx(float(derivative(exact)), rel=1e-9)


@pytest.mark.parametrize("name", ["enzyme_hill", "enzyme_hill_stiff"])
def test_stiff_sweeps_find_every_steady_state(name):
    net, p = reference(name), CASES[name]["parameters"]
    feeds = p["kin"] * np.linspace(0.05, 1.95, 200)
    rest = jax.vmap(lambda kin: mk.steady_state(net.set(kin=kin)))(feeds)
    np.testing.assert_allclose(p["k3"] * rest["EES"] + p["k4"] * rest["SEES"], feeds, rtol=1e-9)


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (parse("0 => X, t; X -> 0, 1"), "the time t"),
        (parse("0 -> X, u; X -> 0, 1", {"u": mk.Input([0, 1], [1, 2])}), "the input u"),
        (parse("0 <-> X, 1, 1; when t > 1: X = 0"), "the event `when t > 1"),
    ],
)
def test_stationary_methods_refuse_what_changes_with_time(net, cause):
    for method in (mk.steady_state, mk.lna, lambda net: mk.stationary(net, key=jax.random.key(0))):
        with pytest.raises(mk.ModelError, match=cause):
            method(net)
