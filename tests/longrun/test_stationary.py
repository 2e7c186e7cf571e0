"""Stationary runs on networks that they cannot explore by themselves."""

import jax
import numpy as np
import pytest
from helpers import KEY, assert_within, parse
from scipy import stats

import mesokin as mk
from mesokin.longrun import exact
from mesokin.longrun.excursions import whole_counts

SWITCH = parse("0 => P, 5 + 100 * P^4 / (K^4 + P^4); P -> 0, 1; K = 30")
TOGGLE = parse("0 => A, 50/(1+(B/12)^2); 0 => B, 50/(1+(A/12)^2); A -> 0, 1; B -> 0, 1")
PROMOTER = parse(
    "off <-> on, kon, 1; on -> on + M, 100; 0 -> M, b; M -> 0, 1", {"kon": 2e-5, "b": 0}, {"off": 1}
)


@pytest.fixture
def no_master_equation(monkeypatch):
    """As if the network were too large for it."""
    monkeypatch.setattr(exact, "_MOST_STATES", 1)


def switch_moments(threshold):
    """By detailed balance."""
    n = np.arange(400.0)
    weights = np.cumprod(np.append(1, (5 + 100 * n**4 / (threshold**4 + n**4))[:-1] / n[1:]))
    mean = np.average(n, weights=weights)
    return mean, np.average((n - mean) ** 2, weights=weights)


@pytest.mark.slow
def test_a_switch_that_runs_do_not_cross_is_solved_exactly():
    for threshold, mean in ((30, 104.25), (40, 101.45)):
        rest = mk.stationary(SWITCH.set(K=threshold), key=KEY)
        assert (rest["P"], rest.variance["P"]) == pytest.approx(switch_moments(threshold))
        assert rest["P"] == pytest.approx(mean, abs=0.005)
        assert rest.stderr.mean["P"] == 0
    assert "Solved exactly, since runs do not mix" in repr(rest)
    assert rest.probability("P >= 0") == pytest.approx(1)
    assert rest.counts().fano["P"] == pytest.approx(rest.fano["P"])
    with pytest.raises(mk.SolveError, match="no sample spectrum"):
        rest.spectrum()


@pytest.mark.usefixtures("no_master_equation")
@pytest.mark.slow
def test_a_switch_that_is_too_large_is_refused_with_its_states():
    with pytest.raises(mk.UnreliableError, match=r"2 stable states, \(P = 5.025\), \(P = 102.8\)"):
        mk.stationary(SWITCH.set(K=40), key=KEY, timing=(40.0, 40.0))


@pytest.mark.slow
@pytest.mark.usefixtures("no_master_equation")
def test_runs_go_on_until_they_have_left_a_shallow_state():
    rest = mk.stationary(SWITCH.set(K=22), key=KEY)
    assert len([state for state in mk.steady_states(SWITCH.set(K=22)) if state.stable]) == 2
    mean, variance = switch_moments(22)
    assert_within(rest["P"], rest.stderr.mean["P"], mean, precision=0.005)
    assert_within(rest.variance["P"], rest.stderr.variance["P"], variance)


@pytest.mark.slow
def test_a_switch_under_transforms():
    def mean(threshold, **options):
        return mk.stationary(SWITCH.set(K=threshold), key=KEY, **options)["P"]

    slope = (switch_moments(40.001)[0] - switch_moments(39.999)[0]) / 0.002
    assert jax.grad(mean)(40.0) == pytest.approx(slope, rel=1e-5)
    batch = jax.jit(
        jax.vmap(lambda x: mk.stationary(SWITCH.set(K=x), key=KEY, timing=(20.0, 40.0)))
    )
    rest = batch(np.array([40.0, 5.0]))
    assert rest.status.tolist() == [mk.Status.SEVERAL_STATES, mk.Status.OK]
    assert np.isnan(rest["P"][0])
    assert_within(rest["P"][1], rest.stderr.mean["P"][1], switch_moments(5)[0], precision=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("start", [{"A": 47, "B": 3}, {}])
def test_a_toggle_that_some_runs_cross(start):
    rest = mk.stationary(TOGGLE.set(start), key=KEY, n=64)
    assert (rest["A"], rest.fano["A"]) == pytest.approx((24.2349, 19.0003), abs=1e-4)


@pytest.mark.slow
def test_a_promoter_that_no_run_finds_on():
    rest = mk.stationary(PROMOTER, key=KEY)
    assert rest["M"] == pytest.approx(100 * 2e-5 / (1 + 2e-5), rel=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("no_master_equation")
@pytest.mark.parametrize("basal", [0.0, 5.0])
def test_error_bars_allow_for_rare_excursions(basal):
    # The LNA is exact here. Most ensembles have no burst, and bursts add 0.1 to the variance.
    net, scores = PROMOTER.set(b=basal), []
    noise = mk.lna(net)
    for key in jax.random.split(KEY, 8):
        rest = mk.stationary(net, key=key)
        for statistic in ("mean", "variance"):
            error = getattr(rest, statistic).array - getattr(noise, statistic).array
            scores.append(error / getattr(rest.stderr, statistic).array)
    assert np.abs(scores).max() < 4
    assert np.abs(scores).mean(axis=0).min() > 0.05


@pytest.mark.slow
@pytest.mark.usefixtures("no_master_equation")
def test_a_rare_state_behind_another_is_found():
    net = parse("a <-> b, 1e-4, 1; b <-> c, 1e-3, 1; c -> c + M, 100; M -> 0, 1; a = 1")
    rest = mk.stationary(net, key=KEY)
    assert rest["M"] == 0 < mk.lna(net)["M"] < rest.stderr.mean["M"] < 0.1
    hidden = jax.jit(lambda net: mk.stationary(net, key=KEY, timing=rest.timing))(net)
    assert hidden.stderr.mean["M"] == np.inf


def test_starts_in_other_states_keep_totals_and_parities():
    net = parse("0 <-> 2 X, 1, 1; E + X <-> C, 1, 1; E = 3; X = 1")
    x, e, c = whole_counts(net, np.array([40.6, 1.6, 1.4]))
    assert (e + c, (x + c) % 2) == (3, 1)
    assert abs(x - 40.6) < 2


@pytest.mark.slow
def test_the_exact_result_reads_a_condition_in_its_own_units():
    net = parse("0 <-> X, 1, 1; X -> X + Y, 1; volume = 10")
    sampled = mk.stationary(net, key=KEY, n=8, timing=(10.0, 40.0))
    solved = exact.ExactStationary.instead_of(sampled, exact.solve_if_cheap(net), "")
    found = [solved.counts().probability("X >= 10"), solved.probability("X >= 1")]
    np.testing.assert_allclose(found, stats.poisson.sf(9, 10), rtol=1e-6)
