"""The check of a fit: its residuals, its size and power, and the intervals of a rejected model."""

import contextlib

import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import KEY
from scipy import stats

import mesokin as mk
from mesokin.inference.checks import series, tests
from mesokin.inference.intervals.quantiles import chi_square_tail
from mesokin.inference.likelihoods.condition import Condition
from mesokin.inference.likelihoods.residuals import Residuals, _cumulative
from mesokin.observation.measurement import Measurement

STILL = mk.StateSpace(["x"], transition=lambda x, t, p: x, noise=0.0)
LINE = mk.Observation({"y": "a * t + b"}, sd=0.5, parameters={"a": 1.0, "b": -1.0})
TS = np.arange(1.0, 13.0)
GENE = mk.Network.parse("0 -> M, k; M -> 0, 1; k = 8")
AT_REST = {"free": "k", "method": mk.MasterEquation(), "start": "stationary"}


def rejecting(fit):
    return set(fit.check().to_dataframe().query("rejected").test)


@pytest.mark.parametrize("freedom", [0.3, 1, 7.5, 400, 1e5])
def test_the_tails_of_chi_square(freedom):
    for chance in (1e-12, 1e-3, 0.3):
        above = chi_square_tail(stats.chi2.isf(chance, freedom), freedom)
        below = chi_square_tail(stats.chi2.ppf(chance, freedom), freedom, lower=True)
        assert (above, below) == pytest.approx((chance, chance), rel=5e-3, abs=0)


@pytest.mark.parametrize("kind", ["normal", "skewed", "counts"])
def test_no_test_rejects_right_residuals_too_often(kind, monkeypatch):
    """Nothing is fitted here, which is the least favourable case."""
    rng, sets, chances = np.random.default_rng(0), 200, []
    condition = Condition(None, None, LINE, None, ())
    style = series.Kind.SNAPSHOTS if kind == "counts" else series.Kind.COURSES
    monkeypatch.setattr(series, "_kind", lambda _: style)
    ts = np.tile(TS[:6], (40, 1))
    for _ in range(sets):
        z = rng.normal(size=ts.shape) if kind == "normal" else rng.exponential(size=ts.shape) - 1
        ranks = stats.poisson.cdf(rng.poisson(30, (*ts.shape, 1)) - np.array([1, 0]), 30)
        residuals = Residuals(ts, ranks=ranks) if kind == "counts" else Residuals(ts, z)
        (own,) = series.series_of(condition, residuals)
        chances.append([finding.p_value for finding in tests.findings(own, 0, True)])
    rejected = np.sum(np.array(chances) < 0.05, axis=0)
    assert len(rejected) == 4
    assert np.all((rejected <= stats.binom.ppf(0.999, sets, 0.05)) & (rejected.sum() > 8))


def test_cells_that_differ_reject_a_line_and_get_the_errors_of_their_own_estimates():
    rng = np.random.default_rng(1)
    noise, offsets = 0.5 * rng.normal(size=(8, 12)), rng.normal(size=(8, 1))
    alike, differing = (
        mk.fit(STILL, LINE, mk.Data(TS, {"y": TS + y}), free="b", method=mk.EKF())
        for y in (noise, noise + offsets)
    )
    assert alike.check().ok
    assert "The data are consistent with the model" in repr(alike)
    assert alike.stderr["b"] == pytest.approx(0.5 / 96**0.5, rel=1e-3)
    assert {"cells", "correlation", "spread"} == rejecting(differing)
    assert "The data reject the model (p < 1e-06)" in repr(differing)
    assert "sandwich" in repr(differing)
    assert "Rejected by the data, however they rank: 0." in repr(mk.compare([differing]))
    means = (noise + offsets).mean(axis=1)
    assert differing.stderr["b"] == pytest.approx(stats.sem(means), rel=1e-3)
    assert np.ptp(differing.interval["b"]) > 0.99 * 2 * stats.t.ppf(0.975, 7) * stats.sem(means)
    assert len(differing.check().plot().axes) == 4
    plt.close("all")


def test_a_bend_rejects_a_line_and_checking_starts_no_work(compilations):
    y = TS + 0.15 * (TS - 6.5) ** 2
    fit = mk.fit(STILL, LINE, mk.Data(TS, {"y": y}), free=["a", "b"], method=mk.EKF())
    compilations.clear()
    row = fit.check().to_dataframe().set_index("test").loc["spread"]
    assert (row.rejected, compilations) == (True, [])
    squares = np.polyfit(TS, y, 1, full=True)[1][0] / 0.25
    assert row.value == pytest.approx(squares / 12)
    assert fit.stderr["a"] > 2 * 0.5 / (12 * TS.var()) ** 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "law"),
    [
        ({}, stats.poisson),
        ({"noise": "binomial", "probability": 0.5}, lambda k: stats.poisson(k / 2)),
    ],
)
def test_snapshots_are_ranked_in_the_model_s_distribution(noise, law):
    """Five cells at each of 61 times, which are padded along both axes."""
    rng, ts = np.random.default_rng(0), np.arange(61.0)
    rates = {"alike": 8.0, "differing": rng.gamma(4, 2, (5, 61))}
    for name, k in rates.items():
        y = law(k).rvs((5, 61), rng).astype(float)
        y[0, 0] = np.nan
        fit = mk.fit(GENE, mk.Observation("M", **noise), mk.Data(ts, {"M": y}), **AT_REST)
        best = fit.estimate.intervals
        (found,) = best.objective.residuals(best.best.x)
        exact = law(float(fit["k"])).cdf(y[..., None] - np.array([1, 0]))
        np.testing.assert_allclose(found.ranks[:5, :61, 0], exact, atol=3e-4)
        assert fit.check().rejected == (name == "differing")
    assert {"spread", "tail"} <= rejecting(fit)
    error = stats.sem(y.ravel(), nan_policy="omit") / law(1).mean()
    assert fit.stderr["k"] == pytest.approx(error, rel=0.01)
    if not noise:
        *histograms, mean, variance = fit.plot().axes
        ranges = {(ax.get_xlabel(), ax.get_xlim(), ax.get_ylim()) for ax in histograms}
        assert (len(ranges), mean.get_ylabel()) == (1, "mean of M")
        np.testing.assert_allclose(variance.lines[-1].get_ydata(), fit["k"], rtol=0.1)
        assert variance.lines[0].get_ydata()[0] == pytest.approx(np.nanvar(y[:, :3], ddof=1))
        plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["normal", "lognormal", "poisson"])
def test_the_chance_of_no_more_than_a_value(noise):
    signal, y = np.array([[0.5], [3.0], [9.0]]), np.array([3.0])
    law = {"normal": stats.norm(signal, 0.7), "lognormal": stats.lognorm(0.7, scale=signal)}
    exact = law.get(noise, stats.poisson(signal)).cdf([3 - 1e-12, 3])
    found = _cumulative(Measurement((noise,)), y, signal, 0.7 + 0 * signal)
    np.testing.assert_allclose(found[..., 0], exact, atol=1e-9)


@pytest.mark.slow
def test_the_one_experiment_that_misfits_is_named():
    rng, seen = np.random.default_rng(0), mk.Observation("M", sd=0.2)

    def course(ts, wobble=0.0):
        y = 8 * (1 - np.exp(-ts)) + wobble * np.sin(ts) + 0.2 * rng.normal(size=len(ts))
        return mk.Data(ts, {"M": y})

    data = [course(TS), course(np.arange(1, 49) / 4), course(TS, wobble=1.0)]
    fit = mk.fit(GENE, seen, data, free="k", method=mk.RateEquations())
    assert set(fit.check().to_dataframe().query("rejected").experiment) == {3}
    assert "M in experiment 3" in repr(fit)


@pytest.mark.slow
def test_statistics_get_the_chi_square_test():
    measured = mk.Statistics(mean={"M": (10.0, 0.5)}, variance={"M": (12.0, 0.5)})
    check = mk.fit(GENE, None, measured, free="k", method=mk.LNA()).check()
    assert check.p_value == pytest.approx(stats.chi2.sf(8, 1), rel=1e-3)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("method", [mk.EKF(), mk.JumpFilter(200)])
def test_filters_tell_cells_that_differ(method):
    rng, seen = np.random.default_rng(0), mk.Observation("M", sd=2.0)
    for cv in (0.0, 0.5):
        runs = mk.simulate(GENE, TS, key=KEY, n=12, vary={"k": 8 * rng.lognormal(0, cv, 12)})
        # The particles of a wrong model miss its outlying cells, and say so.
        missing = pytest.warns(mk.MesokinWarning, match="collapsed")
        with missing if cv and method.random else contextlib.nullcontext():
            fit = mk.fit(GENE, seen, seen.sample(runs, key=KEY), free="k", method=method, key=KEY)
        assert ("cells" in rejecting(fit), fit.check().rejected) == (cv > 0, cv > 0)
