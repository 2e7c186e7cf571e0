"""Cells that rest until a stimulus at t = 0, and measurements from before it."""

import jax
import numpy as np
import pytest
from helpers import KEY, parse
from scipy import optimize, stats

import mesokin as mk

TS = np.array([-2.0, -0.5, 0.0, 1.0, 3.0])
Y = np.array([5.0, 3.0, 4.0, 11.0, 17.0])
DATA, SEEN = mk.Data(TS, {"P": Y}), mk.Observation("P", sd=2.0)
NET = parse("0 -> P, k; P -> 0, g; k = 10; g = 0.5")
RISE = 20 - 16 * np.exp(-0.5 * np.maximum(TS, 0))
STEPPED = mk.Experiment(DATA, before={"k": 2.0})


@pytest.mark.slow
def test_a_receptor_without_its_ligand_rests_where_it_starts():
    net, ts = parse("R -> Ra, k * L; Ra -> 0, g; R = 50; k = 1; g = 0.3; L = 1"), np.arange(1.0, 6)

    def active(ts, k, g):
        return 50 * k / (k - g) * (np.exp(-g * ts) - np.exp(-k * ts))

    y = active(ts, 1.0, 0.3) + np.array([1, -1, 0, 1, -1])
    data, seen = mk.Experiment(mk.Data(ts, {"Ra": y}), before={"L": 0}), mk.Observation("Ra", 1.0)
    found = mk.fit(net, seen, data, free=["k", "g"], method=mk.RateEquations())
    exact, _ = optimize.curve_fit(active, ts, y, [1, 0.3])
    np.testing.assert_allclose(found.parameters, exact, rtol=1e-4)


@pytest.mark.parametrize(
    "stimulus",
    [
        "B -> A, k * (t >= 0)",
        "B => A, piecewise(k * B, t > 0, 0)",
        "B -> A, k * L^2 / (1 + L^2); L = 0; when t >= 0: L = 1",
    ],
)
def test_what_only_the_stimulus_removes_piles_up_before_it(stimulus):
    net = parse(f"A -> B, 1; A = 7; k = 2; {stimulus}")
    seen, data = mk.Observation("B", sd=1.0), mk.Data([1.0], {"B": [3.0]})
    found = mk.likelihood(net, seen, data, method=mk.RateEquations(), start="stationary")
    assert found.conditions[0].setting({}).start["B"] == pytest.approx(7.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "seen", "law"),
    [
        (mk.RateEquations(), SEEN, stats.norm(RISE, 2).logpdf),
        (mk.LNA(), SEEN, stats.norm(RISE, (RISE + 4) ** 0.5).logpdf),
        (mk.MasterEquation(), mk.Observation("P"), stats.poisson(RISE).logpmf),
    ],
)
def test_snapshots_before_the_stimulus_are_of_cells_at_rest(method, seen, law):
    assert mk.likelihood(NET, seen, STEPPED, method=method)() == pytest.approx(law(Y).sum())


@pytest.mark.slow
@pytest.mark.parametrize(("method", "noisy"), [(mk.RateEquations(), 0), (mk.MasterEquation(), 1)])
def test_a_baseline_does_not_see_a_dose_or_a_condition_of_time_zero(method, noisy):
    net = parse("0 -> P, 2; P -> 0, 0.5; dye = 3; sig := dye * P; when t >= 0: P = P + 10")
    data, seen = mk.Experiment(DATA, before={"dye": 1.0}), mk.Observation({"P": "sig"}, sd=2.0)
    mean = np.where(TS < 0, 4, 3 * (4 + 10 * np.exp(-0.5 * TS)))
    kept = np.exp(-0.5 * TS)
    sd = np.sqrt(4 + noisy * np.where(TS < 0, 4, 9 * (4 + 10 * kept * (1 - kept))))
    found = mk.likelihood(net, seen, data, method=method)
    np.testing.assert_allclose(found.residuals()["P"], (Y - mean) / sd, atol=1e-6)


def kalman_filter():
    """Of birth and death from rest, whose birth rate steps from 2 to 10 at t = 0."""
    mean, variance, total = 4.0, 4.0, 0.0
    for t, gap, y in zip(TS, np.diff(TS, prepend=TS[0]), Y, strict=True):
        kept = np.exp(-0.5 * gap)
        born = (20 if t > 0 else 4) * (1 - kept)
        mean, variance = kept * mean + born, kept**2 * variance + kept * (1 - kept) * mean + born
        total += stats.norm.logpdf(y, mean, (variance + 4) ** 0.5)
        gain = variance / (variance + 4)
        mean, variance = mean + gain * (y - mean), (1 - gain) * variance
    return total


@pytest.mark.slow
def test_a_filter_follows_a_cell_through_its_baseline():
    options, exact = {"method": mk.EKF(), "substeps": 16}, pytest.approx(kalman_filter(), abs=1e-3)
    assert mk.likelihood(NET, SEEN, STEPPED, **options)() == exact
    switched, rest = parse("0 -> P, 2 + 8 * (t >= 0); P -> 0, 0.5"), mk.lna(NET.set(k=2.0))
    assert mk.run_filter(switched, SEEN, DATA, start=rest, **options).log_likelihood == exact


@pytest.mark.slow
def test_particles_move_before_the_stimulus():
    """Against the forward algorithm on counts, whose moves are a thinning and Poisson births."""
    n, belief = np.arange(80), stats.poisson.pmf(np.arange(80), 4)
    for t, gap, y in zip(TS, np.diff(TS, prepend=TS[0]), Y, strict=True):
        kept = np.exp(-0.5 * gap)
        born = stats.poisson.pmf(n, (20 if t > 0 else 4) * (1 - kept))
        belief = np.convolve(stats.binom.pmf(n[:, None], n, kept) @ belief, born)[:80]
        belief *= stats.norm.pdf(y, n, 2)
    total = np.log(belief.sum())
    found = mk.likelihood(NET, SEEN, STEPPED, method=mk.JumpFilter(500))
    values = [found(key=key) for key in jax.random.split(KEY, 30)]
    assert abs(np.mean(values) - total) < 4 * stats.sem(values)


@pytest.mark.parametrize(
    ("net", "data", "options", "message"),
    [
        (NET, DATA, {"method": mk.EKF()}, 'start="stationary"'),
        (
            parse("0 -> P, 9 + t; P -> 0, 1"),
            DATA,
            {"method": mk.EKF(), "start": "stationary"},
            "not at rest",
        ),
        (
            NET,
            mk.Data(TS, {"P": Y, "k": Y}),
            {"method": mk.RateEquations(), "start": "stationary"},
            "one value before",
        ),
        (
            parse("L + R -> L + P, 1; P -> R, 1; R = 5; L = 1"),
            mk.Experiment(DATA, before={"L": 0}),
            {"method": mk.RateEquations()},
            "make it a parameter",
        ),
    ],
)
def test_cells_that_would_not_rest_until_the_stimulus_are_refused(net, data, options, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.likelihood(net, SEEN, data, **options)
