"""What only the rate equations can follow, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse

import mesokin as mk

TS = np.array([0.0, 0.5, 1.5, 3.0])

GROWING = """
    V' = g * V
    C' = -C
    X => 0, k * X * V
    0 => (b * t) Y, 2
    when t >= 1: V = V / 2
    when t >= 2: X = 5
    unit X C: relative_volume = V, amount = V
    readout loss := k * X * V
    V = 2; g = 0.3; X = 4; k = 0.7; b = 3; C = -1
"""


def test_rate_rules_dilution_and_a_computed_stoichiometry():
    course = mk.ode(parse(GROWING), TS)
    size = 2 * np.exp(0.3 * TS) / np.where(TS >= 1, 2, 1)
    amount = np.where(TS >= 2, 5 * np.exp(0.6 - 0.7 * (TS - 2)), 8 * np.exp(-0.7 * TS))
    expected = {
        "V": size,
        "X": amount / size,
        "C": -np.exp(-TS) * np.where(TS >= 1, 2, 1),
        "Y": 3 * TS**2,
        "loss": 0.7 * amount,
        "k": np.full(4, 0.7),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(course[name], values, rtol=1e-7, err_msg=name)
    np.testing.assert_allclose(course.amounts()["X"], amount, rtol=1e-7)
    np.testing.assert_allclose(course.amounts().concentrations()["loss"], 0.7 * amount, rtol=1e-7)


def test_delays_keep_every_firing_and_the_values_of_its_trigger():
    net = parse(
        """
        0 -> X, 1
        species Then Now Never
        when X >= 1: X = 0
        when X >= 0.5, delay = 2.25, values_at_trigger = true: Then = t
        when X >= 0.5, delay = 2.25: Now = Now + X
        when X >= 0.5, delay = 0.75, persistent = false: Never = 1
        """
    )
    course = mk.ode(net, [2.7, 2.8, 4.9])
    np.testing.assert_allclose(course["Then"], [0, 0.5, 2.5], rtol=1e-7)
    np.testing.assert_allclose(course["Now"], [0, 0.75, 2.25], rtol=1e-7)
    assert course["Never"].tolist() == [0, 0, 0]


ORDERED = """
    0 -> Y, 0
    species X Old Cancelled
    when t >= 1, priority = 1: X = X + 1
    when t >= 1, priority = 2: X = 10 * X
    when t >= 1, values_at_trigger = true: Old = X
    when t >= 1 and X < 5, persistent = false: Cancelled = 1
    X = 2
"""


@pytest.mark.parametrize("method", ["ode", pytest.param("simulate", marks=pytest.mark.slow)])
def test_priorities_persistence_and_values_of_events_at_one_instant(method):
    net, options = parse(ORDERED), {"key": jax.random.key(0), "n": 1} if method != "ode" else {}
    result = getattr(mk, method)(net, [2.0], **options)
    assert [result[name].item() for name in ("X", "Old", "Cancelled")] == [21, 2, 0]


@pytest.mark.slow
def test_equal_priorities_draw_lots():
    net = parse(
        """
        when t >= next, priority = 1, persistent = false: next = next + 1, a = a + 1
        when t >= next, priority = 1, persistent = false: next = next + 1, b = b + 1
        next = 0.5; a = 0; b = 0
        """
    )
    course = mk.ode(net, [400.0])
    assert course["a"] + course["b"] == 400
    assert abs(course["a"] - 200) < 4 * 10


@pytest.mark.slow
def test_a_firing_that_finds_no_place_is_an_error():
    net = parse("species N; when mod(t, 1) > 0.5, delay = D: N = N + 1; D = 250")
    assert mk.ode(net, [300.0])["N"] == 50
    for delay in (290, -1):
        with pytest.raises(mk.SolveError, match="events"):
            mk.ode(net.set(D=delay), [300.0])


@pytest.mark.slow
def test_derivatives_pass_through_a_delay_and_a_remembered_value():
    net = parse(
        "0 -> X, k; Y -> 0, 1; when X >= 2, delay = D, values_at_trigger = true: Y = 3 * t"
        "; k = 4; D = 1"
    )

    def exact(p):
        return 3 * 2 / p[0] * jnp.exp(-(3 - 2 / p[0] - p[1]))

    def solved(p):
        return mk.ode(net.set(k=p[0], D=p[1]), [3.0])["Y"][0]

    point = jnp.array([4.0, 1.0])
    np.testing.assert_allclose(jax.grad(solved)(point), jax.grad(exact)(point), 1e-6)


@pytest.mark.slow
def test_a_tiny_size_keeps_its_accuracy_beside_large_counts():
    net = parse("V' = 5 * V * cos(5 * t); 0 -> X, 1e18; V = 1e-15")
    np.testing.assert_allclose(mk.ode(net, TS)["V"], 1e-15 * np.exp(np.sin(5 * TS)), rtol=1e-6)


@pytest.mark.slow
def test_a_steady_state_with_a_rule_a_readout_and_a_batch():
    net = parse("V' = 4 - V; 0 => X, k; X => 0, X; unit X: relative_volume = V, amount = V"
                "; readout twice := 2 * X + k; V = 1; k = 3")  # fmt: skip
    rests = jax.vmap(lambda k: mk.steady_state(net.set(k=k)))(jnp.array([3.0, 5.0]))
    np.testing.assert_allclose(rests.amounts()["X"], [12, 20], rtol=1e-9)
    np.testing.assert_allclose(rests["twice"], [9, 15], rtol=1e-9)


@pytest.mark.slow
def test_an_event_on_a_species_that_rises_from_zero_fires_at_once():
    net = parse("0 -> A, k; A -> B, k; B -> C, k; when C > 0: k = 0; k = 1")
    course = mk.ode(net, [100.0], max_steps=500)
    assert course["k"] == 0
    assert course["A"] < 1e-12
