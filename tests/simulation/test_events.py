"""Rates that depend on time, inputs and events."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import KEY, assert_distributed, assert_moments, assert_within, parse, poisson

import mesokin as mk

N = 20_000
METHODS = [
    pytest.param(mk.Exact(), id="direct"),
    pytest.param(mk.Exact(sparse=True), id="sparse", marks=pytest.mark.slow),
]


def test_a_rate_in_time_gives_the_same_runs_on_any_grid():
    net = parse("0 => X, 2 * t")
    coarse, fine = (mk.simulate(net, np.linspace(0, 5, size), key=KEY, n=N) for size in (2, 101))
    assert_distributed(coarse["X"][:, -1], poisson(25))
    np.testing.assert_array_equal(coarse["X"][:, -1], fine["X"][:, -1])
    np.testing.assert_array_equal(fine.firings, fine["X"][:, -1])


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_pulses_inputs_and_state_dependent_clocks(method):
    inputs = {
        "u": mk.Input([0, 7, 7.001], [0, 5000, 0], "step"),
        "v": mk.Input([9, 9.001, 9.002], [0, 7000, 0]),
    }
    net = parse(
        """
        0 => Smooth, 3000 * exp(-((t - 5) / 0.001)^2)
        0 => Periodic, piecewise(1000, mod(t, 3) < 0.001, 0)
        0 -> Measured, u
        0 -> Ramp, v
        Fading -> 0, 0.1 * (1 + sin(3 * t));  Fading = 20
        0 -> Plain, 0.5
        """,
        inputs,
    )
    runs = mk.simulate(net, [10.0], key=KEY, n=N, method=method)
    means = {"Smooth": 3 * np.sqrt(np.pi), "Periodic": 4, "Measured": 5, "Ramp": 7, "Plain": 5}
    for name, mean in means.items():
        assert_distributed(runs[name][:, 0], poisson(mean))
    survival = np.exp(-1 - 0.1 * (1 - np.cos(30)) / 3)
    assert_distributed(runs["Fading"][:, 0], scipy.stats.binom.pmf(np.arange(21), 20, survival))


def test_a_pulse_in_a_rate_function():
    law = lambda v: jnp.where(jnp.abs(v["t"] - 7) < 1e-4, 1e4, 0.0)  # noqa: E731
    runs = mk.simulate(mk.Network([mk.Reaction("0", "X", law=law)]), [100.0], key=KEY, n=N)
    assert_distributed(runs["X"][:, 0], poisson(2))


def test_a_rate_that_turns_negative_in_time_is_an_error():
    with pytest.raises(mk.SolveError, match="propensity became negative"):
        mk.simulate(parse("0 => X, 5 * sin(t)"), [7.0], key=KEY, n=N)


@pytest.mark.parametrize("method", METHODS)
def test_events_that_other_simulators_get_wrong(method):
    net = parse(
        """
        0 -> X, 10;  species C;  when X >= 5: X = 0, C = C + 1      # resets its own trigger
        D -> 0, 1;  when t >= 1: D = 100                            # a dose into an idle system
        0 -> Y, 0.5;  species Z                                     # must not fire with an event
        when t >= 0.2: Z = Z + 1;  when t > 0.4: Z = Z + 1
        when t == 0.6: Z = Z + 1;  when 0.8 <= t: Z = Z + 1
        """
    )
    runs = mk.simulate(net, [0.4, 1.0, 2.0], key=KEY, n=N, method=method)
    assert_distributed(5 * runs["C"][:, 2] + runs["X"][:, 2], poisson(20))
    assert_moments(runs, "C", 3.600)
    assert runs["X"].max() == 4
    assert (runs["D"][:, :2] == jnp.array([0, 100])).all()
    assert_distributed(runs["D"][:, 2], scipy.stats.binom.pmf(np.arange(101), 100, np.exp(-1)))
    assert_distributed(runs["Y"][:, 2], poisson(1))
    assert (runs["Z"] == jnp.array([1, 4, 4])).all()


def test_events_on_parameters_cascades_and_repeats_in_model_units():
    net = parse(
        """
        0 -> X, k;  k = 1;  start = 10 * k;  volume = 10
        species Doses Echo Early
        when mod(t, 2) >= 1.999: k = 2 * k, Doses = Doses + 1
        when Doses >= 2: Echo = Doses + start
        when t >= 0: Early = 1
        when Early >= 0: Early = 5
        rate := k
        """
    )
    runs = mk.simulate(net, [0.0, 5.0], key=KEY, n=N)
    assert_distributed(runs.counts()["X"][:, 1], poisson(10 * (1.999 + 2 * 2 + 4 * 1.001)))
    final = {name: runs[name][:, 1] for name in ("Doses", "Echo", "rate", "Early")}
    assert {name: set(values.tolist()) for name, values in final.items()} == {
        "Doses": {2}, "Echo": {12}, "rate": {4}, "Early": {1},
    }  # fmt: skip
    assert (runs["Early"][:, 0] == 1).all()


def test_a_timer_started_by_one_event_and_a_condition_in_both_state_and_time():
    net = parse(
        """
        A -> B, 1;  A = 1;  species Late Caught;  since = 1e9
        when B >= 1: since = t
        when t - since >= 0.5: Late = 1
        when t >= 1 + 10 * A: Caught = t
        """
    )
    runs = mk.simulate(net, [2.0], key=KEY, n=N, keep=["Late", "Caught", "since"])
    since = np.asarray(runs["since"][:, 0])
    assert scipy.stats.kstest(since[since < 2], scipy.stats.truncexpon(2).cdf).pvalue > 1e-4
    np.testing.assert_array_equal(runs["Late"][:, 0], since <= 1.5)
    np.testing.assert_allclose(runs["Caught"][:, 0], np.where(since < 2, np.maximum(since, 1), 0))


def test_events_that_go_wrong():
    net = parse("X -> 0, 0; when t >= 1 and X < 1: X = up; when X > 1: X = 0; up = 2")
    with pytest.raises(mk.SolveError, match="triggering each other"):
        mk.simulate(net, [2.0], key=KEY)
    with pytest.raises(mk.SolveError, match="what events assign"):
        mk.simulate(net.set(up=-1), [2.0], key=KEY)


DIVIDING = """
    0 -> P, 0.1;  species D;  when t >= 10 * (D + 1): P = P / 2, D = D + 1
    A + B + M + R -> 0, 0;  A = 0.5;  M = 0.1;  R = 0.1;  volume = 10
    when t >= 1: A = A / 2, M = M / 2, B = B + A / 2, R = R / 4
    Twice -> 0, 0;  Twice = 0.1
    when t >= 2: Twice = Twice / 2;  when t >= 2: Twice = Twice / 2
"""


@pytest.mark.parametrize("method", [mk.Exact(), pytest.param(mk.TauLeap(), marks=pytest.mark.slow)])
def test_assignments_are_rounded_at_random_and_keep_their_means(method):
    runs = mk.simulate(parse(DIVIDING).set(k1=0.01), [150.0], key=KEY, n=N, method=method).counts()
    assert_moments(runs, "P", 1.0)  # at birth, m = (m + 1) / 2
    a, b, m, r, twice = (np.round(runs[name][:, 0]) for name in ("A", "B", "M", "R", "Twice"))
    assert (a + b == 5).all()
    assert_distributed(twice, [0.75, 0.25])
    # Assignments that share no species are independent.
    assert_distributed(4 * (a - 2) + 2 * m + r, np.tile([0.75, 0.25], 4) / 4)


@pytest.mark.slow
def test_random_rounding_holds_in_single_runs_and_first_passages():
    net = parse(DIVIDING)
    runs = mk.simulate(net, [30.0], key=KEY, n=N)
    for run in range(4):
        path = mk.trajectory(net, t_max=30.0, key=KEY, run=run)
        np.testing.assert_allclose(path.values.array[-1], runs.values.array[run, 0])
    net = parse("R -> 0, 0;  R = 1;  when t >= 1: R = R / 4")
    lost = mk.first_passage(net, "R <= 0", t_max=3.0, key=KEY, n=N)
    assert_within(lost.probability, lost.stderr, 0.75)
    unseen = mk.first_passage(net.set(k1=1e-6), "R <= 0", t_max=0.5, key=KEY, n=N)
    assert unseen.probability == 0
    assert unseen.stderr == pytest.approx(1 / N, rel=0.01)
