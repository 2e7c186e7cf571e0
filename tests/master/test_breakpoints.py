import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse
from scipy import stats

import mesokin as mk


@pytest.mark.slow
def test_a_rate_that_depends_on_time():
    found = mk.master_equation(parse("0 => X, 2 * t"), [1.0, 5.0])
    exact = stats.poisson.pmf(np.arange(80), [[1.0], [25.0]])
    np.testing.assert_allclose(found.marginal("X")[1, :80], exact[1], rtol=1e-7)
    np.testing.assert_allclose(found.marginal("X")[0, :20], exact[0, :20], rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["step", pytest.param("linear", marks=pytest.mark.slow)])
def test_inputs_match_the_rate_equations(kind):
    net = parse("0 -> X, u; X -> 0, 1", {"u": mk.Input([0, 1, 1.1, 2], [1, 30, 2, 0], kind)})
    found, mean = mk.master_equation(net, [1.0, 3.0]), mk.ode(net, [1.0, 3.0])["X"]
    np.testing.assert_allclose(found.mean["X"], mean, rtol=1e-5)
    np.testing.assert_allclose(found.fano["X"], 1, rtol=1e-7)


@pytest.mark.slow
def test_a_brief_pulse_is_not_missed():
    net = parse("0 => X, 500 * exp(-((t - 3.21) / 0.01)^2)")
    assert mk.master_equation(net, [10.0])["X"][0] == pytest.approx(5 * np.sqrt(np.pi), rel=1e-7)


@pytest.mark.slow
def test_the_time_of_a_switch_has_a_derivative():
    net = parse("0 => X, piecewise(k, t > T, 0); X -> 0, 1; k = 5; T = 1")
    gradient = jax.grad(lambda net: mk.master_equation(net, [1.0, 3.0])["X"][1])(net).parameters
    np.testing.assert_allclose(
        [gradient["k"], gradient["T"]], [1 - np.exp(-2), -5 * np.exp(-2)], rtol=1e-7
    )


@pytest.mark.slow
def test_a_pulse_and_a_switch_that_only_some_states_feel():
    pulse = "piecewise(500 * exp(-((t - 3.21) / 0.01)^2), on < 1, 0)"
    net = parse(f"on -> 0, 1; on = 1; 0 => X, {pulse} + piecewise(1, t > 0.01 * on, 0)")
    pulsed = 5 * np.sqrt(np.pi) * (1 - np.exp(-3.21 + 0.01**2 / 4))
    exact = pulsed + 4 - (1 - np.exp(-0.01))
    assert mk.master_equation(net, [4.0])["X"][0] == pytest.approx(exact, rel=1e-7)


@pytest.mark.slow
def test_a_pulse_that_an_input_passes_through_is_not_missed():
    ramp = mk.Input([0, 10], [0, 10])
    net = parse("0 => X, 500 * exp(-((u - 3.21) / 0.01)^2)", {"u": ramp})
    assert mk.master_equation(net, [10.0])["X"][0] == pytest.approx(5 * np.sqrt(np.pi), rel=1e-7)


@pytest.mark.slow
def test_a_jump_inside_a_rate_function_is_found_and_its_time_has_no_derivative():
    def made(values):
        return jnp.where(values["t"] > values["T"], values["k"], 0.0)

    net = mk.Network([mk.Reaction({}, {"X": 1}, made)], {"k": 5.0, "T": 1.1})
    mean, slopes = jax.value_and_grad(lambda net: mk.master_equation(net, [2.0])["X"][0])(net)
    np.testing.assert_allclose([mean, slopes.parameters["k"]], [4.5, 0.9], rtol=1e-9)
    assert np.isnan(slopes.parameters["T"])


@pytest.mark.slow
def test_a_step_at_an_output_time_has_a_derivative():
    net = parse("0 -> X, u", {"u": mk.Input([0, 1], [2, 5], "step")})
    slopes = jax.grad(lambda net: mk.master_equation(net, [1.0, 3.0])["X"][1])(net)
    assert slopes.inputs["u"].ts[1] == pytest.approx(2 - 5)
