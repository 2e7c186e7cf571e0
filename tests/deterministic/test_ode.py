import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse, random_network
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import mesokin as mk

BIRTH_DEATH = parse("0 -> X, k; X -> 0, g; k = 1; g = 0.025; X = 40")
TS = np.array([10.0, 100.0, 1000.0])


def test_time_starts_at_zero_and_units_do_not_matter():
    for unit in (1.0, 1e-15, 1e15):
        course = mk.ode(BIRTH_DEATH.set(k=unit, X=0), TS)
        np.testing.assert_allclose(course["X"], 40 * unit * -np.expm1(-0.025 * TS), rtol=1e-7)
    assert mk.ode(BIRTH_DEATH, [0, 0, 0])["X"].tolist() == [40, 40, 40]


def test_derivatives_are_right_from_a_start_at_equilibrium():
    jacobian = jax.jacrev(lambda net: mk.ode(net, TS)["X"])(BIRTH_DEATH)
    np.testing.assert_allclose(jacobian.parameters["k"], -40 * np.expm1(-0.025 * TS), rtol=1e-6)
    np.testing.assert_allclose(jacobian.initial["X"], np.exp(-0.025 * TS), atol=1e-6)


def test_robertson_keeps_its_total_and_matches_published_values():
    net = parse("A -> B, 0.04; 2 B -> B + C, 3e7; B + C -> A + C, 1e4; A = 1; total := A + B + C")
    course = mk.ode(net, [40.0, 4e10])
    np.testing.assert_allclose(
        course.values.array[0, :3], [0.7158271, 9.185535e-6, 0.2841637], 1e-6
    )
    np.testing.assert_allclose(course["A"][1], 5.208345e-8, rtol=1e-5)
    np.testing.assert_allclose(course["total"], 1, rtol=1e-13)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_random_networks_agree_with_scipy(seed):
    net, ts = random_network(seed), np.linspace(0, 5, 11)
    drift = jax.jit(lambda t, x: net.stoichiometry @ net.rates(x))
    expected = solve_ivp(drift, (0, 5), np.zeros(4), "LSODA", ts, rtol=1e-11, atol=1e-13).y.T
    np.testing.assert_allclose(mk.ode(net, ts).values, expected, rtol=1e-6)


@pytest.mark.slow
def test_the_derivative_by_an_exponent_is_finite_at_base_zero():
    net = parse("0 -> U, 1; 0 => P, U^n / (1 + U^n); n = 2")
    value, gradient = jax.value_and_grad(lambda net: mk.ode(net, [1.0])["P"][0])(net)
    assert (value, gradient.parameters["n"]) == pytest.approx((0.214602, -0.065284), abs=1e-6)


@pytest.mark.slow
def test_a_failed_solve_raises_or_is_nan_beside_good_members():
    net = parse("2 X -> 3 X, k; k = 1; X = 1")
    with pytest.raises(mk.SolveError, match="blow up"):
        mk.ode(net, [2.0])
    with pytest.raises(mk.SolveError, match="max_steps"):
        mk.ode(net, [0.99], max_steps=3)

    def final(k):
        course = mk.ode(net.set(k=k), [2.0])
        return course["X"][0], course.status

    (values, status), slopes = jax.vmap(jax.value_and_grad(final, has_aux=True))(
        jnp.array([0.25, 1, -1])
    )
    assert status.tolist() == [mk.Status.OK, mk.Status.NOT_FINITE, mk.Status.INVALID_VALUES]
    np.testing.assert_allclose([values, slopes], [[2, np.nan, np.nan], [8, np.nan, np.nan]], 1e-6)


@pytest.mark.parametrize("ts", [5.0, [], [2, 1], [-1, 1], [0, np.nan], [[0, 1]]])
def test_bad_times(ts):
    with pytest.raises(mk.ModelError, match="times"):
        mk.ode(BIRTH_DEATH, ts)


def test_start_from_values_or_another_steady_state():
    rest = mk.steady_state(BIRTH_DEATH.set(k=2, volume=3))
    for start in ({"X": 80}, rest, rest.counts()):
        np.testing.assert_allclose(
            mk.ode(BIRTH_DEATH, TS, start=start)["X"], 40 + 40 * np.exp(-0.025 * TS), 1e-7
        )
    with pytest.raises(mk.ModelError, match="not a stationary result"):
        mk.ode(BIRTH_DEATH, TS, start=mk.ode(BIRTH_DEATH, TS))


def test_brief_pulses_are_never_stepped_over():
    net = parse(
        """
        0 => Smooth, 1 + 1000 * exp(-((t - 5) / 0.001)^2)
        0 => Periodic, piecewise(1, mod(t, 3) < 0.001, 0)
        0 -> Measured, u
        0 -> Ramp, v
        """,
        {
            "u": mk.Input([0, 70, 70.001], [0, 5, 0], "step"),
            "v": mk.Input([9, 9.001, 9.002], [0, 7, 0]),
        },
    )
    expected = [100 + np.sqrt(np.pi), 0.034, 0.005, 0.007]
    np.testing.assert_allclose(mk.ode(net, [100.0]).values.array[0], expected, rtol=1e-6)


@pytest.mark.slow
def test_a_pulse_in_a_rate_function_is_not_stepped_over():
    law = lambda v: jnp.where(jnp.abs(v["t"] - 7) < 1e-4, 1e4, 0.0)  # noqa: E731
    assert mk.ode(mk.Network([mk.Reaction("0", "X", law=law)]), [100.0])["X"][0] == pytest.approx(2)


def test_a_stiff_species_is_right_between_long_steps():
    ts = np.linspace(1, 30, 59)
    course = mk.ode(parse("0 => X, 1e9 * (2 + sin(t)); X -> 0, 1e9"), ts)
    np.testing.assert_allclose(course["X"], 2 + np.sin(ts), rtol=1e-6)


DOSE = parse("X -> 0, g; when t >= T: X = X + D, g = 2 * g; T = 1; D = 100; g = 0.5; rate := g")


def test_a_timed_event_shows_at_its_own_time_and_may_come_at_the_start():
    course = mk.ode(DOSE, [0.5, 1.0, 2.0])
    np.testing.assert_allclose(course["X"], [0, 100, 36.787944], rtol=1e-7)
    assert course["rate"].tolist() == [0.5, 1, 1]
    np.testing.assert_allclose(
        mk.ode(DOSE.set(T=0), [0.0, 1.0, 2.0])["X"], 100 * np.exp([0, -1, -2]), 1e-7
    )


@pytest.mark.slow
def test_the_gradient_through_an_event_that_resets_its_own_trigger():
    net = parse("0 -> X, k; X -> 0, 1; species C; when X >= H: X = 0, C = C + 1; k = 10; H = 5")

    def exact(k, threshold):
        return k * -jnp.expm1(-(2 - 2 * jnp.log(k / (k - threshold))))

    (value, resets), gradient = jax.value_and_grad(
        lambda net: tuple(mk.ode(net, [2.0]).values.array[0]), has_aux=True
    )(net)
    assert (value, resets) == pytest.approx((float(exact(10.0, 5.0)), 2), rel=1e-7)
    slopes = [gradient.parameters["k"], gradient.parameters["H"]]
    np.testing.assert_allclose(slopes, jax.grad(exact, (0, 1))(10.0, 5.0), rtol=1e-6)


@pytest.mark.slow
def test_first_and_second_derivatives_by_the_time_and_size_of_a_dose():
    def exact(p):
        return (7 * jnp.exp(-p[2] * p[0]) + p[1]) * jnp.exp(-2 * p[2] * (2 - p[0]))

    def solved(p):
        return mk.ode(DOSE.set(T=p[0], D=p[1], g=p[2], X=7), [2.0])["X"][0]

    point = jnp.array([1.0, 100.0, 0.5])
    np.testing.assert_allclose(jax.hessian(solved)(point), jax.hessian(exact)(point), 1e-5, 1e-7)


@pytest.mark.slow
def test_gradients_by_switching_times_in_rate_laws_and_inputs():
    net = parse(
        "0 => X, piecewise(3, t < T, 1) + u; 0 => Y, piecewise(2, Y < H, 1); T = 1; H = 1; u = 0"
    )

    def total(p):
        changed = net.set(
            T=p[0], H=p[1], u=mk.Input(jnp.array([0, p[2]]), jnp.array([0, p[3]]), "step")
        )
        return mk.ode(changed, [4.0]).values.array.sum()

    np.testing.assert_allclose(
        jax.grad(total)(jnp.array([1.0, 1.0, 3.0, 5.0])), [2, 0.5, -5, 1], 1e-6
    )


def test_events_that_cannot_be_followed_are_refused():
    with pytest.raises(mk.ModelError, match="equality"):
        mk.ode(parse("0 -> X, 1; when X == 5: X = 0"), [9.0])
    with pytest.raises(mk.SolveError, match="triggering each other"):
        mk.ode(parse("species X; when t >= 1 and X < 1: X = 2; when X > 1: X = 0"), [9.0])


@pytest.mark.slow
def test_growth_from_a_tiny_source_beside_a_large_species_is_followed():
    net = parse("0 -> X, 1e-16; X -> 2 X, 1; Y -> 0, 0.01; Y = 1")
    assert mk.ode(net, [30.0])["X"][0] == pytest.approx(1e-16 * np.expm1(30.0), rel=1e-4)


@pytest.mark.slow
def test_the_gradient_after_a_year_of_doses():
    net = parse(
        "Gut -> C, 1.5; C <-> B, 400, 900; C -> 0, e; e = 0.08"
        "; when t >= 24 * N and N < 365: Gut = Gut + 10, N = N + 1; N = 0"
    )

    def trough(e):
        day = expm(24 * np.array([[-1.5, 0, 0], [1.5, -400 - e, 900], [0, 400, -900]]))
        return np.linalg.solve(np.eye(3) - day, 10 * day[:, 0])[1]

    value, slope = jax.value_and_grad(lambda e: mk.ode(net.set(e=e), [365 * 24.0])["C"][0])(0.08)
    expected = trough(0.08), (trough(0.08001) - trough(0.07999)) / 2e-5
    assert (value, slope) == pytest.approx(expected, rel=1e-6)
