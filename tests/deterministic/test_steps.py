"""The choice of steps, and what compiles for them."""

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from helpers import parse

import mesokin as mk


def test_other_times_and_tolerances_compile_nothing(compilations):
    net = parse("0 -> X, k; X -> 0, 0.5; k = 3")
    mk.ode(net, [1.0, 2.0])["X"], mk.lna(net, [1.0, 2.0]).variance["X"]
    compilations.clear()
    for count, rtol in ((1, 1e-8), (7, 1e-9), (101, 1e-10)):
        ts = np.linspace(1, 5, count)
        course, noise = mk.ode(net, ts, rtol=rtol), mk.lna(net, ts, rtol=rtol)
        exact = 6 * (1 - np.exp(-ts / 2))
        np.testing.assert_allclose([course["X"], noise.variance["X"]], [exact, exact], 10 * rtol)
        np.testing.assert_array_equal([course.ts, noise.ts], [ts, ts])
    assert not compilations
    traced = jax.eval_shape(lambda net: (mk.ode(net, ts), mk.lna(net, ts)), net)
    for plain, shaped in zip(*map(jax.tree.leaves, ((course, noise), traced)), strict=True):
        assert plain.shape == shaped.shape


@pytest.mark.parametrize("fast", [1.0, 30.0, 1e7])
def test_derivatives_hold_in_a_mode_that_the_solution_never_excites(fast):
    """A and B stay in balance, so only a derivative would show that explicit steps are unstable."""
    net, ts = (
        parse("A -> B, up; B -> A, down; 0 -> C, 1; C -> 0, 0.1; A = 1; B = 1; up = 1; down = 1"),
        [0.1, 60.0],
    )

    def share(up):
        return mk.ode(net.set(up=up, down=fast), ts, max_steps=5000)["B"]

    exact = (1 - np.exp(-2 * fast * np.array(ts))) / (2 * fast)
    np.testing.assert_allclose(jax.jacfwd(share)(fast), exact, 1e-5)


def test_a_network_that_turns_stiff_and_back_takes_few_steps():
    net = parse(
        "A <-> B, k, k; 0 -> A, 1; B -> 0, 1; k = 1; when t >= 2: k = 1e6; when t >= 4: k = 1"
    )
    state = np.array([0.0, 0.0, 1.0])
    for k in (1, 1e6, 1):
        state = scipy.linalg.expm(2 * np.array([[-k, k, 1], [k, -k - 1, 0], [0, 0, 0]])) @ state
    np.testing.assert_allclose(mk.ode(net, [6.0], max_steps=1000).values.array[0], state[:2], 1e-7)


def test_the_traces_at_the_end_of_a_cascade_keep_their_digits():
    steps = "; ".join(f"X{i} -> X{i + 1}, 1" for i in range(12))
    ts = np.array([0.5, 1.0, 3.0, 10.0])
    course = mk.ode(parse(f"{steps}; X0 = 1"), ts)
    exact = scipy.stats.poisson.pmf(np.arange(12), ts[:, None])
    np.testing.assert_allclose(course.values.array[:, :12], exact, 1e-5)
    np.testing.assert_allclose(course.values.array[-1, 3:12], exact[-1, 3:], 1e-7)


def test_a_trace_that_grows_by_itself_keeps_its_timing():
    course = mk.ode(parse("0 -> X, 1e-6; X -> 2 X, 1; Y -> 0, 1e-3; Y = 1e6"), [30.0])
    np.testing.assert_allclose(course["X"], 1e-6 * np.expm1(30), 1e-7)


@pytest.mark.slow
def test_derivatives_of_a_solve_longer_than_its_record():
    """Thousands of steps, of which the way back has to take all but the last stretch again."""
    net = parse("0 => X, -w * (Y - 2); 0 => Y, w * (X - 2); X = 3; Y = 2; w = 1")

    def final(w):
        return mk.ode(net.set(w=w), [300.0])["X"][0]

    with pytest.raises(mk.SolveError, match="ran out of steps"):
        mk.ode(net, [300.0], max_steps=2100)
    np.testing.assert_allclose(jax.grad(final)(1.0), -300 * np.sin(300), 1e-5)
