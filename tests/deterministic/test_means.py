"""Bursts, draws, variation and division in the rate equations, each by its mean."""

import jax
import numpy as np
import pytest
from helpers import parse

import mesokin as mk
from mesokin.process.schedule import Schedule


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


REPLICATING = """
    G -> G + P, 10;  G = 1;  T = 1
    divide after {}: G = 1;  when age >= 0.4 * T: G = 2 * G
"""


def newborn(cycles, T):
    return 16 * T * (1 - 0.5**cycles)


def test_an_output_at_a_division_shows_its_effect_however_the_cycles_round():
    net, cycles = parse(REPLICATING.format("gamma(T, 0.3)")), np.arange(1, 101)
    for length in (1.0, 0.5, 0.1, 0.7):
        found = mk.ode(net.set(T=length), length * cycles)

        np.testing.assert_allclose(found["P"], newborn(cycles, length), 1e-8)
        np.testing.assert_allclose(found["age"], 0, atol=1e-12)
        assert (found["age"] >= 0).all()


@pytest.mark.slow
def test_a_derivative_by_the_cycle_moves_every_birth_and_replication():
    def solved(length):
        return mk.ode(parse(REPLICATING.format("T")).set(T=length), [3.6])["P"][0]

    # P is newborn(3, T) + 20 (3.6 - 3 T) - 4 T.
    np.testing.assert_allclose(jax.grad(solved)(1.0), newborn(3, 1) - 64, 1e-8)


@pytest.mark.slow
def test_cells_divide_on_reaching_a_size():
    net = parse("L' = g * L; L = 1; g = 0.5; 0 -> P, 1; divide when L >= 2")
    solved = jax.jacfwd(lambda g: (mk.ode(net.set(g=g), [3.0])["P"][0],) * 2, has_aux=True)
    cycle = np.log(2) / 0.5

    # P is 3 - 5 / 4 of a cycle.
    np.testing.assert_allclose(solved(0.5), [1.25 * cycle / 0.5, 3 - 1.25 * cycle], 1e-7)


@pytest.mark.slow
def test_a_schedule_has_the_births_and_replications_with_their_derivatives():
    def times(length):
        kinetics = parse(REPLICATING.format("T")).set(T=length).kinetics()
        return Schedule.of(kinetics, kinetics.initial_levels, 3.0, 8).times[:7]

    expected = [0, 0.4, 1, 1.4, 2, 2.4, 3]
    found, slopes = jax.jit(lambda x: jax.jvp(times, (x,), (1.0,)))(1.0)

    np.testing.assert_allclose([found, slopes], [expected] * 2, 1e-14)


def test_dividing_cells_have_no_steady_state():
    with pytest.raises(mk.ModelError, match=r"lna\(net, sampling="):
        mk.steady_state(parse(REPLICATING.format("T")))
