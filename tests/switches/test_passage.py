"""Mean passage times against closed forms and a solve that uses none of the library's code."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import KEY, assert_within, parse
from numpy.testing import assert_allclose

import mesokin as mk

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
BIRTH_DEATH = parse("0 -> X, k; X -> 0, g; k = 5; g = 1; X = 5")
TOGGLE = parse(
    "0 => A, a / (1 + (B / 12)^2); 0 => B, a / (1 + (A / 12)^2); A -> 0, 1; B -> 0, 1"
    "; a = 50; A = 47; B = 3"
)
SWITCHED = "B - A >= 30"


def climb(k, start, end, g=1):
    """The mean time of a birth-death process from one count up to another, in exact fractions."""
    k, step, total = Fraction(k), 0, 0
    for count in range(end):
        step = (1 + Fraction(g) * count * step) / k
        total += step * (count >= start)
    return total


def elasticity(k, start, end):
    """Its d ln / d ln k."""
    h = Fraction(1, 10**20)
    return float((climb(k * (1 + h), start, end) / climb(k, start, end) - 1) / h)


def dense(states, moves):
    """The mean time to leave the `states`, given each one's list of (next state, rate)."""
    index = {state: i for i, state in enumerate(states)}
    matrix = np.zeros((len(index),) * 2)
    for state, i in index.items():
        for target, rate in moves(state):
            matrix[i, i] += rate
            if target in index:
                matrix[i, index[target]] -= rate
    return dict(zip(index, np.linalg.solve(matrix, np.ones(len(index))), strict=True))


def log_time(net, condition, **options):
    return jnp.log(mk.mean_passage_time(net, condition, **options).time)


@pytest.mark.parametrize("end", [12, 120])
def test_an_exact_time_and_its_gradient_keep_their_digits_however_long_it_is(end):
    found = mk.mean_passage_time(BIRTH_DEATH, f"X >= {end}", key=KEY)
    assert (found.method, found.stderr) == ("master equation", 0)
    assert_allclose(found.time, float(climb(5, 5, end)), 1e-12)
    gradient = jax.grad(log_time)(BIRTH_DEATH, f"X >= {end}")
    by_k = elasticity(5, 5, end)
    assert_allclose(gradient.parameters.array * np.array([5, 1]), [by_k, -1 - by_k], 1e-11)
    assert np.isnan(gradient.initial["X"])


def test_the_truncation_is_widened_as_needed_and_fails_values_that_outgrow_it():
    def extinction(k):
        """From one molecule, by Kac's formula for the time to come back to none."""
        return np.expm1(k) / k

    net = BIRTH_DEATH.set(k=60, X=1)
    assert_allclose(mk.mean_passage_time(net, "X <= 0").time, extinction(60), 1e-7)
    choice = mk.mean_passage_time(net.set(k=5), "X <= 0").choice
    solve = jax.jit(jax.vmap(lambda k: mk.mean_passage_time(net.set(k=k), "X <= 0", method=choice)))
    batch = solve(np.array([4.0, 5.0, 60.0]))
    assert_allclose(batch.time, [*extinction(np.array([4, 5])), np.nan], 1e-7)
    assert list(batch.status) == [mk.Status.OK, mk.Status.OK, mk.Status.TRUNCATED]
    with pytest.raises(mk.SolveError, match="do not suffice"):
        mk.mean_passage_time(net, "X <= 0", method=choice)


def test_a_time_is_zero_if_the_condition_holds_and_infinite_if_some_cells_never_meet_it():
    assert mk.mean_passage_time(BIRTH_DEATH, "X >= 5").time == 0
    assert mk.mean_passage_time(BIRTH_DEATH.set(k=0), "X >= 6").time == np.inf
    mortal = parse("X -> 2 X, 2; X -> 0, 1; X = 1")
    found = mk.mean_passage_time(mortal, "X >= 3")
    assert found.time == np.inf
    assert "never meet the condition" in repr(found)
    exact = dense([1, 2], lambda x: [(x + 1, 2 * x), (x - 1, x)])[1]
    assert_allclose(mk.mean_passage_time(mortal, "X >= 3 or X <= 0").time, exact, 1e-12)


def test_the_result_prints_tabulates_and_draws():
    found = mk.mean_passage_time(BIRTH_DEATH, "X >= 12")
    assert "Mean time until X >= 12, by master equation" in repr(found)
    assert found.to_dataframe()["value"]["time"] == found.time
    assert found.plot().lines[0].get_xdata() == [found.time]
    plt.close("all")


def test_bad_arguments_and_features_are_named():
    pulsed = parse("0 -> X, 1 + (t > 1)")
    varied = parse("0 -> X, k; k ~ gamma(1, 0.1)")
    for net, condition, options, message in (
        (BIRTH_DEATH, "X", {}, "not a condition"),
        (BIRTH_DEATH, "t > 3", {}, "depends on time"),
        (BIRTH_DEATH, "X > 9", {"method": mk.Steered()}, "method must be"),
        (BIRTH_DEATH, "X > 9", {"method": mk.WeightedEnsemble(-1.0)}, "positive time"),
        (BIRTH_DEATH, "X > 9", {"method": mk.Exact()}, "pass key="),
        (pulsed, "X > 9", {"method": mk.MasterEquation()}, "follow the time.*pass a key"),
        (varied, "X > 9", {"method": mk.WeightedEnsemble()}, "differ between cells.*Exact"),
        (parse("0 -> 0.5 X, 1"), "X > 9", {}, "not whole"),
    ):
        with pytest.raises(mk.ModelError, match=message):
            mk.mean_passage_time(net, condition, **options)
    with pytest.raises(mk.ModelError, match=r"method=result\.choice"):
        jax.jit(lambda net: mk.mean_passage_time(net, "X > 9", key=KEY))(BIRTH_DEATH)


@slow
def test_the_toggle_switches_in_its_known_time_with_its_known_gradient():
    value, slope = jax.value_and_grad(lambda a: log_time(TOGGLE.set(a=a), SWITCHED))(50.0)
    assert_allclose(np.exp(value), 872.74994, 1e-8)
    assert_allclose(50 * slope, 10.4755, 2e-5)


@slow
@exhaustive
def test_bursts_gamma_delays_volume_and_a_random_start_are_solved():
    from numpyro import distributions

    bursty = parse("0 -> geometric(2) X, 1; X -> 0, 1")
    exact = dense(
        range(25), lambda x: [(x - 1, x), *((x + n, (2 / 3) ** n / 3) for n in range(1, 200))]
    )
    assert_allclose(mk.mean_passage_time(bursty, "X >= 25").time, exact[0], 1e-6)
    delayed = parse("G -> N, 2, then N -> M after gamma(3, 0.5); G = 1")
    assert_allclose(mk.mean_passage_time(delayed, "M >= 1").time, 3.5, 1e-10)
    dilute = parse("0 -> X, 0.5; X -> 0, 1; X = 0.5; volume = 10")
    assert_allclose(mk.mean_passage_time(dilute, "X >= 1.2").time, float(climb(5, 5, 12)), 1e-10)
    start = distributions.Poisson(5.0)
    exact = sum(np.exp(start.log_prob(x)) * float(climb(5, x, 12)) for x in range(12))
    found = mk.mean_passage_time(BIRTH_DEATH, "X >= 12", start={"X": start})
    assert_allclose(found.time, exact, 1e-8)


def test_plain_simulation_takes_what_cannot_be_solved():
    # The first firing comes at the rate 2 t, which makes its time a Rayleigh variable.
    found = mk.mean_passage_time(parse("0 -> X, 2 * t"), "X >= 1", key=KEY, rtol=0.02)
    assert found.method == "simulation"
    assert_within(found.time, found.stderr, np.sqrt(np.pi) / 2, precision=0.011)


@slow
@exhaustive
def test_plain_simulation_has_a_gradient_runs_under_jit_and_refuses_an_endless_wait():
    options = {"key": KEY, "method": mk.Exact()}
    found = mk.mean_passage_time(BIRTH_DEATH, "X >= 9", **options)
    again = jax.jit(lambda net: mk.mean_passage_time(net, "X >= 9", key=KEY, method=found.choice))
    assert_allclose(again(BIRTH_DEATH).time, found.time, 1e-12)
    slopes = mk.sensitivity(
        lambda x: mk.mean_passage_time(x, "X >= 9", **options).time, BIRTH_DEATH
    )
    assert_within(slopes["k"], slopes.stderr["k"], elasticity(5, 5, 9))
    with pytest.raises(mk.UnreliableError, match="had not met the condition"):
        mk.mean_passage_time(parse("X -> 2 X, 2; X -> 0, 1; X = 1"), "X >= 3", **options)
    with pytest.raises(mk.UnreliableError, match=r"decide the mean|had not met"):
        mk.mean_passage_time(parse("0 -> X, k; k ~ gamma(1, 1.3)"), "X >= 1", key=KEY)


@slow
def test_a_weighted_ensemble_gives_a_time_that_no_simulation_could_wait_for():
    method = mk.WeightedEnsemble()
    found = mk.mean_passage_time(BIRTH_DEATH, "X >= 28", key=KEY, method=method, rtol=0.08)
    assert found.method == "weighted ensemble"
    assert_within(found.time, found.stderr, float(climb(5, 5, 28)))
    assert found.firings < 1e-3 * found.time


@slow
@exhaustive
def test_a_weighted_ensemble_has_a_gradient_also_under_jit_and_vmap():
    found = mk.mean_passage_time(BIRTH_DEATH, "X >= 20", key=KEY, method=mk.WeightedEnsemble())

    def read(k, key):
        return log_time(BIRTH_DEATH.set(k=k), "X >= 20", key=key, method=found.choice, n=32)

    keys = jax.random.split(KEY, 8)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(read), (None, 0)))(5.0, keys)
    for sample, exact in (
        (values, np.log(float(climb(5, 5, 20)))),
        (5 * slopes, elasticity(5, 5, 20)),
    ):
        assert_within(sample.mean(), sample.std(ddof=1) / 8**0.5, exact)
    assert_allclose(jax.grad(read)(5.0, keys[0]), slopes[0], 1e-9)


@slow
@exhaustive
@pytest.mark.parametrize("k", [1e-5, 1e-7])
def test_a_weighted_ensemble_refuses_cells_that_get_stuck_long_after_its_horizon(k):
    # The gene seldom shuts off, for as long again. That changes the time, and no rate.
    net = parse("On <-> Off, k, k; On -> On + X, 5; X -> 0, 1; On = 1; X = 5", {"k": k})
    options = {"key": KEY, "method": mk.WeightedEnsemble()}
    with pytest.raises(mk.UnreliableError, match="can get stuck elsewhere"):
        mk.mean_passage_time(net, "X >= 22", **options)
    with pytest.raises(mk.UnreliableError, match="the budget does not cover 32 replicas"):
        mk.mean_passage_time(net, "X >= 22", budget=1e8, **options)


@slow
@exhaustive
def test_dividing_cells_are_split_and_agree_with_the_chain_of_their_births():
    from scipy import stats

    # From one birth to the next: a Poisson number is added, and then half are kept.
    counts = np.arange(36)
    added = stats.poisson.pmf(counts - counts[:, None], 6)
    cycle = added @ stats.binom.pmf(counts, counts[:, None], 0.5)
    ages = (np.arange(2000) + 0.5) / 2000
    within = stats.poisson.cdf(35 - counts[:, None], 6 * ages).mean(axis=1)
    exact = np.linalg.solve(np.eye(36) - cycle, within)[0]
    found = mk.mean_passage_time(parse("0 -> X, 6; divide after 1"), "X >= 36", key=KEY)
    assert found.method == "weighted ensemble"
    assert_within(found.time, found.stderr, exact)
