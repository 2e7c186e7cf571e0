"""Delayed steps in the rate equations, against closed forms and plain quadrature."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse
from scipy import integrate, stats

import mesokin as mk
from mesokin.process.status import Status

REPRESSION = "0 => 0, 400 / (1 + (X / 200)^4), then 0 -> X after tau; X -> 0, 1; tau = 0.6"


def differences(function, values, step=1e-5):
    """Central differences by each named value."""

    def by(name):
        up, down = (function(**values | {name: values[name] + h}) for h in (step, -step))
        return (np.asarray(up) - np.asarray(down)) / (2 * step)

    return {name: by(name) for name in values}


def assert_slopes(found, expected, tolerance=2e-6):
    for name, slope in expected.items():
        scale = np.abs(slope).max() + 1e-3
        np.testing.assert_allclose(found[name], slope, 0, tolerance * scale, err_msg=name)


GROWTH = parse("X -> X, k, then 0 -> X after tau; X = 1; k = 1.3; tau = 0.7")


def grown(t, k, tau):
    """By the method of steps."""
    terms = (n for n in range(100) if n * tau <= t)
    return sum((k * (t - n * tau)) ** n / math.factorial(n) for n in terms)


@pytest.mark.slow
def test_a_fixed_delay_of_any_length_follows_the_method_of_steps():
    ts = [0.0, 0.5, 0.7, 2.0, 5.0]
    for tau in (0.7, 0.05, 1e-4, 0.0, 9.0):
        found = mk.ode(GROWTH.set(tau=tau), ts)

        np.testing.assert_allclose(found["X"], [grown(t, 1.3, tau) for t in ts], 5e-8)
    assert list(found.to_dataframe().columns) == ["X"]


@pytest.mark.slow
def test_a_derivative_by_a_delay_has_the_term_of_the_first_jump():
    slopes = jax.jit(jax.jacfwd(lambda x: mk.ode(GROWTH.set(x), [5.0])["X"][0]))
    for tau in (0.7, 1e-4):
        values = {"k": 1.3, "tau": tau}

        assert_slopes(slopes(values), differences(lambda **x: grown(5, **x), values))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_derivatives_by_a_delay_to_second_order():
    def last(values):
        return mk.ode(GROWTH.set(values), [5.0])["X"][0]

    def slopes(**values):
        return list(differences(lambda **x: grown(5, **x), values).values())

    both = jax.jit(lambda x: (jax.grad(last)(x), jax.hessian(last)(x)))
    for tau in (0.7, 0.05, 1e-4):
        first, second = both(values := {"k": 1.3, "tau": tau})
        rows = {name: [row["k"], row["tau"]] for name, row in second.items()}

        assert_slopes(first, differences(lambda **x: grown(5, **x), values))
        assert_slopes(rows, differences(slopes, values, 1e-4), 1e-4)


PULSE = parse("""
    0 => geometric(2) N, k * (t < off), then N -> P + (3) F after tau
    N => 0, mu * N;  F -> 0, 1e7
    0 => 0, exp(-((t - 30) / 0.01)^2), then 0 -> Q after 100
    k = 1.5;  off = 1.1;  tau = 2.3;  mu = 0.4;  volume = 7
""")
PULSE_TIMES = np.array([0.6, 2.0, 2.9, 4.0, 300.0])


def pulsed(k, off, tau, mu):
    t, flux = PULSE_TIMES, 2 * k * np.exp(-mu * tau)
    first, last = np.clip(t - tau, 0, off), np.minimum(t, off)
    waiting = 2 * k * (np.exp(-mu * (t - last)) - np.exp(-mu * (t - first))) / mu
    return np.array([waiting, flux * first, 3 * flux * ((t > tau) & (t < tau + off))])


def pulse_solved(values):
    found = mk.ode(PULSE.set(values), PULSE_TIMES)
    return jnp.stack([found["N"], found["P"], 1e7 * found["F"]])


@pytest.mark.slow
def test_pulses_come_back_less_what_was_removed_while_it_waited():
    values = {"k": 1.5, "off": 1.1, "tau": 2.3, "mu": 0.4}

    np.testing.assert_allclose(pulse_solved(values), pulsed(**values), 1e-7, 1e-8)
    np.testing.assert_allclose(mk.ode(PULSE, PULSE_TIMES)["Q"][-1], 0.01 * np.pi**0.5, 1e-6)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_derivatives_by_the_time_of_a_jump_and_by_the_delay(mode):
    slopes = jax.jit(mode(pulse_solved))
    # In the second, the start of the pulse comes back just as the pulse ends.
    for tau in (2.3, 1.1):
        values = {"k": 1.5, "off": 1.1, "tau": tau, "mu": 0.4}

        assert_slopes(slopes(values), differences(pulsed, values))


DIVIDING = parse("""
    0 -> N, 3, then N -> P after tau;  0 -> 0, 3, then 0 -> Q after tau
    divide after T;  T = 1;  tau = 1.5
""")


def divided(T, tau, ts=(0.8, 1.7, 3.3, 6.2)):
    def made(first, last, t):
        births = np.clip(T * np.arange(t // T + 2), max(first, 0), max(last, 0))
        return 3 * np.diff(births) @ 2.0 ** (np.arange(t // T + 1) - t // T)

    return np.array([[made(t - tau, t, t), made(0, t - tau, t), made(0, t - tau, t)] for t in ts])


def division_solved(values):
    return mk.ode(DIVIDING.set(values), [0.8, 1.7, 3.3, 6.2]).values.select(list("NPQ")).array


@pytest.mark.slow
def test_division_shares_the_steps_under_way():
    for tau in (1.5, 1.0, 0.01):
        found = division_solved({"tau": tau})

        np.testing.assert_allclose(found, divided(1.0, tau), 1e-7, 1e-9)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_derivatives_by_a_cycle_with_steps_under_way():
    slopes = jax.jit(jax.jacfwd(division_solved))
    for tau in (1.5, 1.0):
        values = {"T": 1.0, "tau": tau}

        assert_slopes(slopes(values), differences(divided, values))


DISTRIBUTIONS = {
    "gamma(m, c)": lambda m, c: stats.gamma(c**-2, scale=m * c**2),
    "lognormal(m, c)": lambda m, c: stats.lognorm(np.log1p(c**2) ** 0.5, scale=m / np.hypot(1, c)),
    "uniform(c, m)": lambda m, c: stats.uniform(c, m - c),
    "normal(m, c / 4)": lambda m, c: stats.norm(m, c / 4),
}


def drawn(delay):
    text = f"0 => N, 3 * (t < off), then N -> P after {delay}; N -> 0, 0.4; N = 2"
    return parse(f"{text}; m = 1.5; c = 0.6; off = 1.2")


def still_waiting(delay, m, c, off, ts=(0.9, 1.9, 2.4, 5.0)):
    survival = DISTRIBUTIONS[delay](m, c).sf

    def at(t):
        ends = max(t - off, 0), t
        kinks = [x for x in (c, m) if ends[0] < x < t] or None
        return integrate.quad(
            lambda u: 3 * survival(u) * np.exp(-0.4 * u), *ends, points=kinks, epsabs=1e-13
        )[0]

    return np.array([at(t) + 2 * np.exp(-0.4 * t) for t in ts])


@pytest.mark.slow
@pytest.mark.parametrize(
    "delay",
    [x if x[0] == "g" else pytest.param(x, marks=pytest.mark.exhaustive) for x in DISTRIBUTIONS],
)
def test_a_drawn_delay_is_a_distributed_one(delay):
    for c in (0.6, 1.1, 0.01):
        found = mk.ode(drawn(delay).set(c=c), [0.9, 1.9, 2.4, 5.0])["N"]

        np.testing.assert_allclose(found, still_waiting(delay, 1.5, c, 1.2), 2e-7)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("delay", ["gamma(m, c)", "uniform(c, m)"])
def test_derivatives_by_the_mean_and_spread_of_a_delay(delay):
    mode = jax.jacrev if "gamma" in delay else jax.jacfwd
    slopes = jax.jit(mode(lambda x: mk.ode(drawn(delay).set(x), [0.9, 1.9, 2.4, 5.0])["N"]))
    for c in (0.6, 1.3, 0.02):
        values = {"m": 1.5, "c": c, "off": 1.2}
        expected = differences(lambda **x: still_waiting(delay, **x), values)

        assert_slopes(slopes(values), expected, 1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_stages_and_the_history_agree_on_feedback_through_a_gamma_delay():
    text = (
        "0 => N, 400 / (1 + (X / 200)^4), then N -> X after gamma(2, {}); X -> 0, 1; 2 N -> 0, 1e-4"
    )
    staged, summed = (mk.ode(parse(text.format(cv) + "; c = 0.5"), [1, 5, 12]) for cv in (0.5, "c"))

    assert staged.values.names == ("N", "X")
    np.testing.assert_allclose(staged.values.array, summed.values.array, 1e-7)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_failures_are_not_passed_off_as_solutions():
    with pytest.raises(mk.SolveError, match="raise max_steps"):
        mk.ode(parse(REPRESSION).set(tau=2), [100.0], max_steps=200)
    with pytest.raises(mk.SolveError, match="normal delay"):
        mk.ode(drawn("normal(m, c / 4)").set(c=3), [1.0])
    found = jax.vmap(lambda tau: mk.ode(GROWTH.set(tau=tau), [1.0]))(jnp.array([0.7, -1]))

    assert list(found.status) == [Status.OK, Status.INVALID_VALUES]
    np.testing.assert_allclose(found["X"][:, 0], [grown(1, 1.3, 0.7), np.nan])


def test_a_delay_that_changes_is_refused():
    with pytest.raises(mk.ModelError, match="delays that change"):
        mk.ode(parse("0 -> N, 1, then N -> 0 after 1 + N"), [1.0])


RECYCLED = parse("""
    G -> N, k, then N -> G + P after tau;  N -> G, mu;  P -> 0, 1
    A -> 0, k, then 0 -> A after tau;  0 -> B, 1, then B -> 0 after tau
    G = 10;  A = 6;  B = 2;  k = 2;  tau = 1.5;  mu = 0.4
""")


def recycled(k, tau, mu):
    wait = -np.expm1(-mu * tau) / mu
    free = 10 / (1 + k * wait)
    return np.array([free, 10 - free, k * free * np.exp(-mu * tau), 6 / (1 + k * tau), 2 + tau])


@pytest.mark.slow
def test_at_rest_the_totals_count_the_steps_under_way():
    def solved(values):
        return (mk.steady_state(RECYCLED.set(values)).values.select(list("GNPAB")).array,) * 2

    both = jax.jit(jax.jacfwd(solved, has_aux=True))
    for tau in (1.5, 1e4, 1e-7, 1e-11, 1e-14, 1e-17, 0.0):
        slopes, found = both(values := {"k": 2.0, "tau": tau, "mu": 0.4})

        np.testing.assert_allclose(found, recycled(**values), 1e-9, 1e-12)
        assert_slopes(slopes, differences(recycled, values))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_delay_makes_a_steady_state_unstable_and_is_no_start():
    net = parse(REPRESSION)
    (before,), (after,) = (mk.steady_states(net.set(tau=tau)) for tau in (1.2091, 1.2093))

    assert (before.stable, after.stable) == (True, False)
    np.testing.assert_allclose([before["X"], after["X"], mk.steady_state(net)["X"]], 200)
    with pytest.raises(mk.SolveError, match="oscillates"):
        mk.steady_state(net.set(tau=1.2093))
    with pytest.raises(mk.ModelError, match="steps under way"):
        mk.ode(net, [1.0], start=before)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_basin_is_that_of_the_delay_equations():
    net = parse("0 => 0, 5 + 100 * P^4 / (30^4 + P^4), then 0 -> P after 3; P -> 0, 1")
    starts = [net.set(P=level) for level in (30, 60, 120, 250, 500)]
    found = [mk.steady_state(start)["P"] for start in starts]

    np.testing.assert_allclose(found, [mk.ode(start, [500.0])["P"][0] for start in starts], 1e-7)
    assert min(found) < 10 < max(found)
    assert [state.stable for state in mk.steady_states(net)] == [True, False, True]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_rate_functions_and_an_event_on_the_state_meet_a_delay():
    reactions = [
        mk.Reaction("G", "G + N", lambda v: v["k"], then="N -> P after 1"),
        mk.Reaction("N", "0", law=lambda v: 0.5 * v["N"]),
    ]
    net = mk.Network(reactions, {"k": 2.0}, {"G": 1}, events=[mk.Event("P >= 3", {"k": 0})])
    solved = jax.jacfwd(lambda k: (mk.ode(net.set(k=k), [9.0])["P"][0],) * 2, has_aux=True)

    # What is under way at the event still arrives.
    np.testing.assert_allclose(solved(2.0), [np.exp(-0.5), 3 + 2 * np.exp(-0.5)], 1e-6)
