import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_within, parse
from rare_helpers import CASES, network, solve
from scipy import stats

import mesokin as mk

BIRTH_DEATH = "birth_death_105"


def assert_matches(net, event, t_max, exact=None, **options):
    """Steered sampling against a known probability or, without one, the master equation."""
    if exact is None:
        exact = mk.rare_event(
            net, event, t_max=t_max, method=mk.MasterEquation(), **options
        ).probability
    found = mk.rare_event(net, event, t_max=t_max, key=KEY, method=mk.Steered(), **options)
    assert_within(found.probability, found.stderr, exact)
    assert found.diagnostics.converged


def assert_calibrated(found, exact):
    """The intervals cover, and the errors have the centre and the spread that their bars claim."""
    count, freedom = len(found), np.array([x.diagnostics.runs - 1 for x in found])
    low, high = np.array([x.interval for x in found]).T
    covered = np.sum((low <= exact) & (exact <= high))
    assert covered >= stats.binom.ppf(1e-3, count, 0.95)
    estimates, stderrs = np.array([(x.probability, x.stderr) for x in found]).T
    errors = (estimates - exact) / stderrs
    normal = stats.norm.ppf(stats.t.cdf(errors, freedom))
    assert abs(normal.mean()) <= 3.5 / np.sqrt(count)
    assert 1e-3 < stats.chi2.cdf(np.sum(normal**2), count) < 1 - 1e-3


@pytest.fixture(scope="module")
def steered():
    return solve(BIRTH_DEATH, key=KEY, method=mk.Steered())


@pytest.mark.slow
def test_a_probability_of_1e_minus_16(steered):
    assert_within(steered.probability, steered.stderr, CASES[BIRTH_DEATH]["probability"])
    width = stats.t.ppf(0.975, steered.diagnostics.runs - 1) * steered.stderr
    np.testing.assert_allclose(
        steered.interval, steered.probability + np.array([-1, 1]) * width, rtol=1e-6
    )
    assert width <= 0.05 * steered.probability
    assert steered.method == "steered sampling"


@pytest.mark.slow
def test_the_guide_can_be_passed_back(steered):
    again = solve(BIRTH_DEATH, key=KEY, method=steered.choice, check=False)
    assert again.probability == steered.probability
    assert again.firings < steered.firings


@pytest.mark.slow
def test_error_bars_are_calibrated_within_a_small_budget(steered):
    def estimate(key):
        options = {"method": steered.choice, "rtol": 0, "budget": 1e5, "check": False}
        return solve(BIRTH_DEATH, key=key, **options)

    found = [estimate(key) for key in jax.random.split(KEY, 100)]
    assert_calibrated(found, CASES[BIRTH_DEATH]["probability"])
    assert max(x.firings for x in found) <= 1e5
    assert not found[0].diagnostics.converged


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_route_eight_unlikely_steps_deep():
    chain = "; ".join(f"G{i} -> G{i + 1}, 0.04" for i in range(8))
    net = parse(f"0 -> X, 10; X -> 0, 1; {chain}; G8 -> G8 + X, 30; X = 10; G0 = 1")
    assert_matches(net, "X >= 42", 10.0)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_seeded_sample_of_the_coverage_study():
    ratios, repeats = [], []
    for name in ("futile_25", "sirs", "hidden_switch"):
        exact, options = CASES[name]["probability"], {"rtol": 0, "budget": 4e6}
        found = solve(name, key=KEY, method=mk.Steered(), **options)
        assert found.method == "steered sampling"
        ratios.append(found.probability / exact)
        options |= {"method": found.choice, "check": False}
        again = [solve(name, key=key, **options) for key in jax.random.split(KEY, 12)]
        repeats += [(x, exact) for x in again]
    assert np.abs(np.array(ratios) - 1).max() <= 0.05
    assert_calibrated(*zip(*repeats, strict=True))


@pytest.mark.slow
def test_sampled_sensitivities(steered):
    def probability(net, key):
        options = {"method": steered.choice, "budget": 3e5, "check": False}
        return solve(BIRTH_DEATH, net, key=key, **options).probability

    found = mk.sensitivity(probability, network(BIRTH_DEATH), key=KEY)
    exact = list(CASES[BIRTH_DEATH]["dlogp_dlogk"].values())
    assert_within(found.parameters.array, found.stderr.array, exact)
    assert (found.stderr.array < 0.5).all()
    assert np.isnan(found["X"])


@pytest.mark.slow
def test_jit_gives_the_same_numbers(steered):
    traced = jax.jit(lambda net: solve(BIRTH_DEATH, net, key=KEY, method=steered.choice))
    assert traced(network(BIRTH_DEATH)).log_probability == pytest.approx(steered.log_probability)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_both_alternatives_of_an_event_count():
    net = parse("0 -> A, 10; 0 -> B, 4")
    exact = stats.poisson.sf(44, 20) + stats.poisson.sf(24, 8)
    assert_matches(net, "A >= 45 or B >= 25", 2.0, exact)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_threshold_thousands_of_counts_away():
    # What an empty first-order network makes is Poisson, and B never falls.
    exact = stats.poisson.sf(3299, 2000 * (2 + np.expm1(-4) / 2))
    assert_matches(parse("0 -> A, 2000; A -> B, 2"), "B >= 3300", 2.0, exact)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_far_peak_that_can_come_early_or_late():
    assert_matches(parse("A -> B, 1; B -> 0, 1; A = 700"), "B >= 325", 10.0)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_route_that_counts_one_species_up_to_a_step():
    net = parse("0 -> G, 0.02; 0 => X, 10 + piecewise(30, G >= 7, 0); X -> 0, 1; X = 10")
    assert_matches(net, "X >= 45", 10.0)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("event", ["D >= 27", "M >= 42"])
def test_dimers_near_1e_minus_15(event):
    net = parse("0 -> M, 10; M -> 0, 1; 2 M <-> D, 0.05, 1; D -> 0, 0.2; M = 9; D = 3")
    assert_matches(net, event, 10.0)


@pytest.mark.slow
def test_time_dependent_rates_events_and_a_random_start():
    net = parse("0 => X, k * t; k = 2; when t >= 2: k = 6")
    assert_matches(net, "X >= 55", 3.0, stats.poisson.sf(54, 20), start={"X": dist.Poisson(1.0)})


@pytest.mark.slow
def test_the_default_samples_what_is_too_large_to_solve():
    found = solve("pipeline", key=KEY, rtol=0.1)
    assert found.method == "steered sampling"
    assert_within(found.probability, found.stderr, CASES["pipeline"]["probability"])
