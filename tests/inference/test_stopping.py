"""A fit that is cut short keeps its best point, and goes on to the answer of one that is not."""

import itertools
import signal
import types

import numpy as np
import pytest
from helpers import KEY
from scipy import optimize, stats

import mesokin as mk
from mesokin.inference import estimation, objective

STILL = mk.StateSpace(["x"], transition=lambda x, t, p: x, noise=0.0)
RISE = mk.Observation({"y": "a * t / (b + t)"}, sd=0.5, parameters={"a": 1.0, "b": 1.0})
TS = np.arange(1.0, 13.0)
YS = 50 * TS / (3 + TS) + 0.5 * np.random.default_rng(0).normal(size=12)
BEST = optimize.curve_fit(lambda t, a, b: a * t / (b + t), TS, YS)[0]


def fit(**options):
    return mk.fit(STILL, RISE, mk.Data(TS, {"y": YS}), free=["a", "b"], method=mk.EKF(), **options)


def log_likelihood(a, b):
    return stats.norm.logpdf(YS, a * TS / (b + TS), 0.5).sum()


@pytest.fixture
def ticking(monkeypatch):
    """A clock on which each evaluation takes a second."""
    clock = types.SimpleNamespace(monotonic=itertools.count().__next__)
    monkeypatch.setattr(objective, "time", clock)
    monkeypatch.setattr(estimation, "time", clock)


@pytest.fixture(autouse=True)
def as_in_a_terminal():
    """A process that was started in the background ignores Ctrl-C."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def interrupt_at(monkeypatch, number):
    """Press Ctrl-C in this evaluation. The list gains the points before it."""
    points, evaluate, count = [], objective.Objective.__call__, itertools.count(1)

    def interrupted(self, *args):
        if next(count) == number:
            signal.raise_signal(signal.SIGINT)
        points.append(evaluate(self, *args))
        return points[-1]

    monkeypatch.setattr(objective.Objective, "__call__", interrupted)
    return points


def test_ctrl_c_returns_the_best_point_which_resumes(monkeypatch):
    points = interrupt_at(monkeypatch, 4)
    with pytest.warns(mk.MesokinWarning, match="did not converge: it was interrupted"):
        found = fit()
    assert found.log_likelihood == max(point.log_likelihood for point in points)
    assert found.log_likelihood == pytest.approx(log_likelihood(found["a"], found["b"]))
    assert (found.converged, len(points)) == (False, 3)
    assert np.isnan([*found.interval["a"], *found.covariance.ravel()]).all()
    assert "fit.resume()" in repr(found)
    assert "Not converged" in repr(mk.compare([found]))
    whole = found.resume()
    np.testing.assert_array_equal(points[3].x, found.estimate.intervals.best.x)
    np.testing.assert_allclose(np.asarray(whole.parameters), BEST, rtol=1e-5)
    assert whole.interval["b"] == pytest.approx(fit().interval["b"], rel=1e-3)


def test_ctrl_c_before_any_point_raises(monkeypatch):
    interrupt_at(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        fit()


@pytest.mark.filterwarnings("ignore:the fit did not converge. its time ran out")
@pytest.mark.parametrize(("starts", "seconds"), [(1, 6), (4, 16)])
def test_short_budgets_add_up_to_the_whole_fit(ticking, starts, seconds):
    fits = [fit(max_seconds=seconds, starts=starts, key=KEY)]
    while not fits[-1].converged and len(fits) < 12:
        fits.append(fits[-1].resume(max_seconds=seconds))
    assert (fits[0].converged, fits[-1].converged, len(fits[-1].starts)) == (False, True, starts)
    assert np.all(np.diff([found.log_likelihood for found in fits]) >= 0)
    np.testing.assert_allclose(np.asarray(fits[-1].parameters), BEST, rtol=1e-5)
    # The deadline has long passed on this clock, and must not stop a profile.
    assert len(fits[-1].profile("b").values) > seconds


@pytest.mark.filterwarnings("ignore:the fit did not converge. its time ran out")
def test_the_best_point_keeps_to_the_bounds(ticking):
    found = [fit(max_seconds=seconds, bounds={"a": (1, 45)}) for seconds in range(1, 16)]
    assert max(each["a"] for each in found) == pytest.approx(45, rel=1e-12)


def test_a_fit_that_ran_out_of_steps_resumes():
    with pytest.warns(mk.MesokinWarning, match="ran out of its 1 steps"):
        found = fit(max_steps=1)
    assert found.resume(max_steps=100)["b"] == pytest.approx(BEST[1], rel=1e-5)


@pytest.mark.parametrize("seconds", [0, -1, np.nan, "1 min"])
def test_a_budget_is_a_positive_number(seconds):
    with pytest.raises(mk.ModelError, match="max_seconds must be a positive number"):
        fit(max_seconds=seconds)
