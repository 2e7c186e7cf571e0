"""The optimiser and the intervals, on curves whose answers are known."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import KEY
from numpyro.distributions import Normal, TransformedDistribution, Uniform, transforms
from scipy import optimize, stats

import mesokin as mk
from mesokin.inference import objective
from mesokin.inference.intervals import quantiles

# A state that stands still makes the filter's likelihood that of a plain regression.
STILL = mk.StateSpace(["x"], transition=lambda x, t, p: x, noise=0.0)
TS = np.arange(1.0, 13.0)
NOISE = np.random.default_rng(0).normal(size=12)
Z = stats.norm.ppf(0.975)
LINE = mk.Observation({"y": "a * t + b"}, sd=0.5, parameters={"a": 1.0, "b": -1.0})
RISE = mk.Observation({"y": "a * t / (b + t)"}, sd=0.5, parameters={"a": 1.0, "b": 1.0})
FREE = ["a", "b"]


def fit(seen, y, free=FREE, **options):
    return mk.fit(STILL, seen, mk.Data(TS, {"y": y}), free=free, method=mk.EKF(), **options)


@pytest.fixture
def evaluations(monkeypatch):
    """The points at which the likelihood has been evaluated."""
    points, evaluate = [], objective.Objective._evaluated

    def counted(self, forward, x, key):
        points.append(x)
        return evaluate(self, forward, x, key)

    monkeypatch.setattr(objective.Objective, "_evaluated", counted)
    return points


def printed(found, name):
    """The row of a parameter in the summary: estimate, stderr, low, high and their source."""
    return next(row[1:] for line in repr(found).splitlines() if (row := line.split())[0] == name)


@pytest.mark.parametrize("seed", range(4))
def test_a_line_has_the_least_squares_answer(seed):
    rng = np.random.default_rng(seed)
    y = rng.uniform(0.5, 50) * TS + rng.normal(0, 20) + 0.5 * rng.normal(size=12)
    found, design = fit(LINE, y), np.column_stack([TS, np.ones(12)])
    best, covariance = np.linalg.lstsq(design, y)[0], np.linalg.inv(design.T @ design) / 4
    sd = np.sqrt(np.diag(covariance))
    assert np.all(np.abs(np.asarray(found.parameters) - best) < 0.01 * sd)
    np.testing.assert_allclose(found.covariance, covariance, rtol=5e-3)
    ends = (np.array([found.interval[name] for name in FREE]) - best[:, None]) / sd[:, None]
    np.testing.assert_allclose(ends, [[-Z, Z]] * 2, atol=0.01)
    exact = stats.norm.logpdf(y, design @ best, 0.5).sum()
    assert found.log_likelihood == pytest.approx(exact, abs=1e-5)
    assert found.aic == pytest.approx(4 - 2 * exact, abs=1e-4)
    assert found.observation.parameters["a"] == found.parameters["a"]


def test_new_data_of_about_the_same_size_compile_nothing():
    def wells(labels, slope, times):
        y = slope * TS + NOISE * np.ones((len(labels), 1))
        return mk.Data(TS[:times], {"y": y[:, :times]}, labels)

    options, compiled = {"free": FREE, "method": mk.EKF()}, []
    mk.fit(STILL, LINE, wells("ABCD", 2.0, 12), **options)
    data = wells("EFG", 3.0, 10)
    listen = lambda event, *_, **__: compiled.append("backend_compile" in event)  # noqa: E731
    jax.monitoring.register_event_duration_secs_listener(listen)
    found = mk.fit(STILL, LINE.set(a=5.0), data, **options)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not any(compiled)
    assert found.likelihood.conditions[0].term.data.individuals == ("E", "F", "G")
    line = np.polyval(np.polyfit(TS[:10], np.asarray(data["y"])[0], 1), TS[:10])
    assert found.log_likelihood == pytest.approx(stats.norm.logpdf(data["y"], line, 0.5).sum())


def profile_drop(y, b):
    """Of the rising curve, whose height enters linearly."""

    def cost(b):
        shape = TS / (b + TS)
        return np.sum((y - shape * (shape @ y) / (shape @ shape)) ** 2) * 2

    return cost(b) - optimize.minimize_scalar(lambda x: cost(np.exp(x)), bounds=(-14, 14)).fun


def test_a_skewed_interval_follows_the_profile():
    y = 5 * TS / (6 + TS) + 0.5 * NOISE
    found = fit(RISE, y)
    low, high = found.interval["b"]
    assert high - found.parameters["b"] > 2 * (found.parameters["b"] - low)
    np.testing.assert_allclose([profile_drop(y, low), profile_drop(y, high)], Z**2 / 2, atol=0.02)
    values, heights = found.profile("b")
    drops = [profile_drop(y, b) for b in values]
    np.testing.assert_allclose(found.log_likelihood - heights, drops, atol=0.01)
    assert len(found.plot_profiles().axes) == 2
    plt.close("all")


def test_least_squares_take_few_evaluations(evaluations):
    y = 50 * TS / (3 + TS) + 0.5 * NOISE
    found = fit(RISE.set(a=20.0, b=10.0), y)
    assert profile_drop(y, found["b"]) < 1e-6
    assert len(evaluations) < 16


def test_many_coordinates_are_fitted_without_the_information(monkeypatch):
    monkeypatch.setattr(objective, "_MOST_INFORMED", 1)
    y = 5 * TS / (6 + TS) + 0.5 * NOISE
    found = fit(RISE, y)
    drops = [profile_drop(y, b) for b in (found["b"], *found.interval["b"])]
    np.testing.assert_allclose(drops, [0, Z**2 / 2, Z**2 / 2], atol=0.02)


def test_printing_shows_what_is_at_hand_and_starts_no_work(evaluations):
    found = fit(RISE, 20 * TS / (3 + TS) + 0.5 * NOISE)
    evaluations.clear()
    *_, low, high, source = printed(found, "b")
    assert (source, evaluations) == ("curvature", [])
    assert 'fit.interval["a"]' in repr(found)
    assert (float(low), float(high)) == pytest.approx(found.interval["b"], rel=0.01)
    assert evaluations
    assert printed(found, "b")[-1] == "profile"


def test_a_narrow_curvature_is_not_printed_for_an_open_interval():
    """The decay is over by the first time, but for 1.5 sd: any faster one fits nearly as well."""
    seen = mk.Observation({"y": "1000 * exp(-a * t)"}, sd=0.5, parameters={"a": 5.0})
    found = fit(seen, 0.75 * (TS == 1), "a")
    assert found.information[0, 0] ** -0.5 < 0.1 * found["a"]
    assert printed(found, "a")[3] in ("inf", "?")
    assert found.interval["a"][1] == np.inf


def test_a_symmetric_start_leaves_its_saddle():
    seen = mk.Observation({"y": "exp(-a * t) + exp(-b * t)"}, 0.01, {"a": 0.3, "b": 0.3})
    found = fit(seen, np.exp(-0.1 * TS) + np.exp(-TS))
    assert sorted(np.asarray(found.parameters)) == pytest.approx([0.1, 1.0], rel=1e-4)


def test_a_curve_that_never_bends_bounds_its_constant_from_below():
    y = 0.4 * TS + 0.01 * TS**2 + 0.1 * NOISE
    found = fit(RISE, y)
    assert found.converged
    assert found.interval["b"][1] == found.stderr["b"] == np.inf
    assert profile_drop(y, found.interval["b"][0]) == pytest.approx(Z**2 / 2, abs=0.02)
    assert found.combinations == ("a / b",)
    assert "b is bounded only from below" in repr(found)


@pytest.mark.parametrize(
    ("law", "high", "combinations"), [("a * b", np.inf, ("a * b",)), ("(a + b)", 3.0, ())]
)
def test_parameters_that_act_together_get_no_tight_interval(law, high, combinations):
    """The ridge of a sum is curved on the log scale, and is steep with such precise data."""
    seen = mk.Observation({"y": f"{law} * t + c"}, sd=0.01, parameters={"a": 1, "b": 0.5, "c": 1})
    found = fit(seen, 3 * TS + 2 + 0.01 * NOISE, ["a", "b", "c"])
    assert not {"curvature"} & {printed(found, name)[-1] for name in FREE}
    assert found.undetermined == ("a", "b")
    assert found.interval["a"] == pytest.approx((0, high), rel=0.01)
    assert found.stderr["c"] == pytest.approx(0.01 * (np.mean(TS**2) / TS.var() / 12) ** 0.5, 0.01)
    assert found.combinations == combinations


def test_a_stride_onto_a_worse_branch_does_not_close_an_interval():
    """A power law fits these data too, and the Hill curve tends to one as a and b grow."""
    ts, rng = np.arange(1.0, 25.0), np.random.default_rng(19)
    y = 5 * ts**2 / (100 + ts**2) + 1.5 * rng.normal(size=24)
    start = dict(zip("anb", [5, 2, 10] * np.exp(rng.uniform(-1.5, 1.5, 3)), strict=True))
    seen = mk.Observation({"y": "a * t^n / (b^n + t^n)"}, sd=1.5, parameters=start)
    found = mk.fit(STILL, seen, mk.Data(ts, {"y": y}), free=list(start), method=mk.EKF())
    height, power = optimize.curve_fit(lambda t, height, power: height * t**power, ts, y)[0]
    assert stats.norm.logpdf(y, height * ts**power, 1.5).sum() > found.log_likelihood - Z**2 / 2
    assert found.interval["a"][1] == found.interval["b"][1] == np.inf


@pytest.mark.parametrize("level", [0.5, 0.95, 0.999])
def test_student_s_quantiles(level):
    freedom = [1, 1.3, 2, 7.5, 60, 1e6]
    found = [quantiles.student_reach(level, x) for x in freedom]
    np.testing.assert_allclose(found, stats.t.ppf((1 + level) / 2, freedom), rtol=1e-5)


def test_a_bound_holds_and_ends_the_interval():
    y = 2 * TS + 0.5 * NOISE
    found = fit(LINE, y, bounds={"a": (0.5, 1.9)})
    assert found.parameters["a"] == pytest.approx(1.9)
    assert found.parameters["b"] == pytest.approx(np.mean(y - 1.9 * TS), abs=1e-3)
    assert found.interval["a"][0] < found.interval["a"][1] == 1.9


def test_a_normal_prior_is_one_more_measurement():
    y = TS + 3 + 0.5 * NOISE
    found = fit(LINE, y, "b", priors={"b": Normal(0.0, 0.25)})
    assert found.parameters["b"] == pytest.approx(4 * np.sum(y - TS) / (48 + 16), abs=1e-3)
    assert found.stderr["b"] == pytest.approx(1 / 8, rel=1e-2)


def test_a_transformed_prior_keeps_its_bounds():
    prior = TransformedDistribution(Uniform(0.0, np.log(2)), transforms.ExpTransform())
    found = fit(LINE, 10 * TS - 1, "a", priors={"a": prior})
    assert found.parameters["a"] == pytest.approx(2.0)
    assert found.converged


def test_the_starts_hold_an_optimum_that_lay_beyond_a_plateau():
    y = 5 * TS / (2 + TS) + 0.5 * NOISE
    found = fit(RISE.set(b=1e-5), y, starts=2, key=KEY)
    assert profile_drop(y, found["b"]) < 1e-4
    assert found.starts[0] == found.log_likelihood


def test_only_a_column_of_a_parameter_s_own_name_replaces_it():
    model = mk.StateSpace(
        "x", transition=lambda x, t, p: x, noise=0.0, parameters={"g": 2, "dose": 1}
    )
    seen = mk.Observation({"y": "a * g * dose"}, sd=0.5, parameters={"a": 1.0})

    def with_column(name):
        table = pd.DataFrame({"time": TS, "y": 6 + 0 * TS, name: 3.0})
        return mk.fit(model, seen, table, free="a", method=mk.EKF())

    unused, followed = with_column("other"), with_column("g")
    assert (unused["a"], followed["a"]) == pytest.approx((3, 2), rel=1e-4)
    assert "Inputs from the data: g." in repr(followed)
    assert "Inputs" not in repr(unused)
    with pytest.raises(mk.ModelError, match=r'inputs=\{"dose": "Dose"'):
        with_column("Dose")
    with pytest.raises(mk.ModelError, match="differ only in letter case"):
        with_column("G")


def test_an_unused_column_leaves_a_rate_constant_alone():
    net = mk.Network.parse("0 -> R, k; R -> 0, g; k = 20; g = 0.5")
    table = pd.DataFrame({"cell": 1, "time": TS, "R": 40 * (1 - np.exp(-TS / 2)), "G": 3.0})
    found = mk.likelihood(net, mk.Observation("R", sd=1.0), table, method=mk.RateEquations())
    assert found() == pytest.approx(12 * stats.norm.logpdf(0))


def test_a_data_frame_is_data_and_a_likelihood_can_be_jitted():
    y = TS + NOISE
    table, options = pd.DataFrame({"time": TS, "y": y}), {"method": mk.EKF()}
    exact = stats.norm.logpdf(y, TS - 1, 0.5).sum()
    assert mk.run_filter(STILL, LINE, table, **options).log_likelihood == pytest.approx(exact)
    twice = mk.likelihood(STILL, LINE, [table, mk.Experiment(table)], **options)
    assert jax.jit(twice)({"a": 1.0}) == pytest.approx(2 * exact)


def test_several_starts_find_the_frequency_that_one_misses():
    seen = mk.Observation({"y": "sin(a * t)"}, sd=0.2, parameters={"a": 0.3})
    y, options = np.sin(2 * TS) + 0.2 * NOISE, {"bounds": {"a": (0.2, 3.0)}}
    assert fit(seen, y, "a", **options).parameters["a"] < 1
    found = fit(seen, y, "a", starts=30, key=KEY, **options)
    assert found.parameters["a"] == pytest.approx(2.0, abs=4 * found.stderr["a"])
    assert "of 30 starts reached" in repr(found)


def test_a_failed_point_is_only_a_step_too_long():
    seen = mk.Observation({"y": "sqrt(2 - a) * t"}, sd=0.5, parameters={"a": 1.0})
    y = 0.2 * TS + 0.5 * NOISE
    assert fit(seen, y, "a").parameters["a"] == pytest.approx(2 - (y @ TS / (TS @ TS)) ** 2, 1e-4)


@pytest.mark.parametrize(
    ("y", "options", "cause"),
    [(9 * TS, {"max_steps": 1}, "ran out"), (1e8 * TS, {}, "moved by a factor")],
)
def test_a_fit_that_did_not_converge_says_so(y, options, cause):
    with pytest.warns(mk.MesokinWarning, match=cause):
        found = fit(LINE, y, **options)
    assert not found.converged
    assert np.isnan(found.interval["a"]).all()
    assert "did not converge" in repr(found)
