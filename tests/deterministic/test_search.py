import jax
import numpy as np
import pytest
from helpers import parse

import mesokin as mk

SWITCH = parse("0 => P, b + v * P^4 / (K^4 + P^4); P -> 0, 1; b = 5; v = 100; K = 30")


def test_the_states_of_a_switch_are_the_roots_of_its_polynomial():
    rng, counts = np.random.default_rng(0), set()
    for _ in range(40):
        b, k, unit = rng.uniform(0.01, 0.2), rng.uniform(0.1, 0.7), 10 ** rng.uniform(-9, 9)
        roots = np.roots([1, -(b + 1), 0, 0, k**4, -b * k**4])
        roots = np.sort(roots.real[(roots.imag == 0) & (roots.real > 0)])
        states = mk.steady_states(SWITCH.set(b=b * unit, v=unit, K=k * unit))
        assert [state["P"] / unit for state in states] == pytest.approx(roots, rel=1e-9)
        assert [state.stable for state in states] == [True, False, True][: len(roots)]
        counts.add(len(roots))
    assert counts == {1, 3}


def test_the_states_print_plot_and_have_derivatives():
    states = mk.steady_states(SWITCH)
    assert states.to_dataframe()["stable"].tolist() == [True, False, True]
    assert "19.0923" in repr(states)
    assert repr(states[1]).startswith("Unstable")
    assert [line.get_fillstyle() for line in states.plot().lines] == ["full", "none", "full"]

    def saddle(threshold):
        return mk.steady_states(SWITCH.set(K=threshold))[1]["P"]

    slope = (saddle(30.001) - saddle(29.999)) / 0.002
    assert jax.grad(saddle)(30.0) == pytest.approx(float(slope), rel=1e-6)
    with pytest.raises(mk.ModelError, match="jit and vmap hide"):
        jax.jit(saddle)(30.0)


def test_the_lna_says_when_its_state_is_one_of_several():
    noise = mk.lna(SWITCH)
    assert noise.stable_states == 2
    assert "first of 2 stable states, (P = 5.082), (P = 104.3)" in repr(noise)
    assert "stable states" not in repr(mk.lna(SWITCH.set(K=5)))


@pytest.mark.slow
def test_weakly_damped_predators_and_prey():
    net = parse(
        "X -> 2 X, 1; X + Y -> 2 Y, 0.01; Y -> 0, 1; X => 0, c * X^2",
        {"c": 2e-5},
        {"X": 150, "Y": 60},
    )
    np.testing.assert_allclose(mk.steady_state(net).values, [100, 99.8])
    states = mk.steady_states(net)
    np.testing.assert_allclose([s.values.array for s in states], [[0, 0], [100, 99.8], [5e4, 0]])
    assert [state.stable for state in states] == [False, True, False]
    with pytest.raises(mk.SolveError, match="oscillates"):
        mk.steady_state(net.set(c=0))


@pytest.mark.slow
def test_three_switches_have_eight_stable_states():
    lines = (f"0 => {x}, 5 + 100 * {x}^4 / (30^4 + {x}^4); {x} -> 0, 1" for x in "ABC")
    states = mk.steady_states(parse("\n".join(lines)))
    assert (len(states), sum(state.stable for state in states)) == (27, 8)


@pytest.mark.slow
def test_a_published_switch_within_its_conserved_totals(data_dir):
    net = mk.load(data_dir / "biomodels/BIOMD0000000026.xml")
    states = mk.steady_states(net)
    assert [state.stable for state in states] == [True, False, True]
    for state in states:
        values = dict(state.values.items())
        assert np.abs(net.stoichiometry @ net.rates(values)).max() < 1e-10
        for law in net.conservation_laws:
            assert sum(w * (values[k] - net[k]) for k, w in law.items()) == pytest.approx(
                0, abs=1e-9
            )
