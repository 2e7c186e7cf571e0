"""Fits and posteriors come back from a file whole, and a bad file says what is wrong with it."""

import inspect
import json
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import KEY
from numpyro import distributions
from scipy import stats

import mesokin as mk
from mesokin.formats.results import values
from mesokin.inference import objective
from mesokin.process.quadrature import Quadrature

STORED = Path(__file__).parent / "stored"
NET = mk.Network.parse("0 -> P, k; P -> 0, g; k = 5; g = 1")
SEEN = mk.Observation({"GFP (a.u.)": "P"}, sd=0.5)
TS = np.arange(1.0, 7.0)
YS = np.array([7.5, 13.1, np.nan, 17.0, 18.9, 18.6])
TABLE = pd.DataFrame({"time": TS, "GFP (a.u.)": YS})
AVERAGES = {"free": ["k", "g"], "method": mk.RateEquations()}


def through_json(value):
    return values.decoded(json.loads(json.dumps(values.encoded(value, "it"), allow_nan=False)))


@pytest.mark.parametrize(
    "value",
    [
        mk.Observation(
            {"a b": "gain * P^2", "n": "P", "m": "M", "l": "P + 1"},
            sd={"a b": 0.1, "l": "0.1 + c * P"},
            parameters={"gain": 1 / 3, "c": 0.0},
            noise={"n": "poisson", "m": "binomial", "l": "lognormal"},
            probability=0.3,
        ),
        mk.Data(
            [[0, 1], [2, np.nan]], {"@type": [[np.inf, 0.1], [3, np.nan]]}, [("a", 1), ("b", 2)]
        ),
        mk.Data([1, 1], {"y": [[1, 2], [3, 4]]}, replicates=True),
        mk.Statistics(mean={"P": ([1, np.nan], 0.1)}, cv={"P": ([1, 2], [0.1, 0.2])}, ts=[1, 2]),
        mk.Statistics(fano={"P": (2, 0.1)}, spectrum={"P": ([1, 2], 0.1)}, omega=[1, 2]),
        mk.Input([0, 1], [2, 3], "step"),
        mk.models.dividing_gene(),
        mk.RBPF(
            70,
            sampled=["P"],
            adapted=False,
            guided=True,
            discount=0.7,
            alpha=0.5,
            resample_below=0.3,
        ),
        mk.JumpFilter(9, queue=512),
        mk.EKF("C"),
        mk.HLNA(["C"]),
        mk.SSLNA(mixture=False),
        mk.Substeps(3, 4, 5, stages=(2, 3), quadrature=Quadrature((5,))),
        mk.Euler(0.1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_argument_comes_back_as_it_was(value):
    ours, theirs = jax.tree.flatten(value), jax.tree.flatten(through_json(value))
    assert ours[1] == theirs[1]
    np.testing.assert_equal(*([np.asarray(x) for x in leaves] for leaves, _ in (ours, theirs)))


def test_the_table_has_every_method_and_all_that_it_takes():
    methods = (mk.filtering.filter.Filter, mk.inference.likelihoods.term.ForwardModel)
    public = [x for name in mk.__all__ if isinstance(x := getattr(mk, name), type)]
    examples = [kind() for kind in public if issubclass(kind, methods)]
    for x in (*examples, mk.Experiment(None), mk.Substeps(1), mk.Euler(1.0)):
        # A method's own `sampling` is set by the fit.
        taken = {*inspect.signature(type(x).__init__).parameters} - {"self", "sampling"}
        assert values.encoded(x, "it").keys() >= taken


@pytest.mark.slow
def test_every_distribution_comes_back():
    normal = distributions.Normal(1.0, 2.0)
    given = {"base_dist": normal, "low": 0.5, "high": 3.0, "probs": 0.3, "total_count": 4}
    for name, entry in values._distributions().items():
        arguments = entry.arguments(type("Numbers", (), {"__getattr__": lambda *_: None})())
        arguments = {k: given.get(k, 1.5 + i) for i, k in enumerate(arguments)}
        if name == "MultivariateNormal":
            arguments = {"loc": np.ones(2), "covariance_matrix": np.array([[2, 1], [1, 3.0]])}
        law = entry.kind(**arguments)
        again = through_json(law)
        assert type(again) is type(law)
        assert values.encoded(again, "it") == values.encoded(law, "it")
        assert all(np.all(getattr(again, k) == x) for k, x in arguments.items() if np.isscalar(x))


def curve_log_likelihood(k, g):
    return np.nansum(stats.norm.logpdf(YS, k / g * (1 - np.exp(-g * TS)), 0.5))


def test_the_stored_fit_of_version_1_loads_whole(monkeypatch):
    fit = mk.load(STORED / "fit-version-1.json")
    stated = json.loads((STORED / "fit-version-1.json").read_text())["result"]
    assert (fit.converged, dict(fit.parameters)) == (True, stated["estimates"])
    assert fit.log_likelihood == pytest.approx(curve_log_likelihood(fit["k"], fit["g"]), abs=1e-4)
    assert fit.resume()["k"] == pytest.approx(stated["estimates"]["k"], rel=1e-4)
    assert fit.interval["g"][0] < fit["g"] < fit.interval["g"][1]
    monkeypatch.setattr(objective.Objective, "_run", None)
    ends = [stated["intervals"]["k"][side]["end"] for side in ("below", "above")]
    assert fit.interval["k"] == pytest.approx(ends, rel=1e-12)
    assert "consistent with the model" in repr(fit)


def test_a_fit_comes_back_as_it_was_though_its_arguments_change(tmp_path):
    table, bounds = TABLE.copy(), {"g": (0.55, np.inf)}
    fit = mk.fit(NET, SEEN, [mk.Experiment(table, {"P": 0})], bounds=bounds, **AVERAGES)
    table["GFP (a.u.)"], bounds["g"] = 0.0, (1, 2)
    mk.save(fit, tmp_path / "fit.json")
    again = mk.load(tmp_path / "fit.json")
    assert repr(again) == repr(fit)
    np.testing.assert_array_equal(again.parameters, fit.parameters)
    np.testing.assert_allclose(again.to_dataframe(), fit.to_dataframe(), rtol=1e-6)
    assert mk.compare([fit, again]).to_dataframe().delta_aic.max() == 0
    with pytest.raises(mk.ModelError, match=r"must end in \.json"):
        mk.save(fit, tmp_path / "fit.xml")


@pytest.mark.slow
def test_a_stopped_fit_resumes_from_its_file():
    with pytest.warns(mk.MesokinWarning, match="its time ran out"):
        stopped = mk.fit(NET, SEEN, TABLE, max_seconds=1e-9, starts=3, key=KEY, **AVERAGES)
    again = mk.loads(mk.dumps(stopped, "json"), "json")
    assert repr(again) == repr(stopped)
    whole, direct = again.resume(), mk.fit(NET, SEEN, TABLE, starts=3, key=KEY, **AVERAGES)
    np.testing.assert_array_equal(whole.starts, direct.starts)
    assert len(mk.loads(mk.dumps(whole, "json"), "json").plot_profiles().axes) == 2
    plt.close("all")


@pytest.mark.slow
def test_the_stored_posterior_of_version_1_loads_whole():
    text = (STORED / "posterior-version-1.json").read_text()
    found = mk.loads(text, "json")
    assert found["k"].tolist() == json.loads(text)["result"]["draws"]["k"]
    assert json.loads(mk.dumps(found, "json"))["result"] == json.loads(text)["result"]
    assert "Posterior by NUTS on the rate equations: 2 chains of 40 draws" in repr(found)
    replicates = found.predictive(key=KEY, n=50)["GFP (a.u.)"]
    np.testing.assert_allclose(replicates.mean(axis=0), YS, atol=1)


def edited(change):
    entries = json.loads((STORED / "fit-version-1.json").read_text())
    change(entries)
    return json.dumps(entries)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (lambda: edited(lambda x: None)[:300], "damaged or cut short"),
        (lambda: "[1]", "not a fit or a posterior"),
        (lambda: edited(lambda x: x.update(version=2)), "newer mesokin"),
        (lambda: edited(lambda x: x.update(version="1")), "its version is '1'"),
        (lambda: edited(lambda x: x.pop("data")), "the entry 'data' is missing"),
        (lambda: edited(lambda x: x["data"].update(values=3)), "damaged"),
        (lambda: edited(lambda x: x["model"].update({"@type": "Path"})), "unknown type 'Path'"),
        (lambda: edited(lambda x: x["result"]["estimates"].update(k=-1)), "outside the bounds"),
        (lambda: edited(lambda x: x["result"].update(information=[1])), "damaged"),
    ],
)
def test_a_bad_file_says_what_is_wrong(tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text())
    with pytest.raises(mk.ModelError, match=rf"bad\.json: .*{cause}"):
        mk.load(tmp_path / "bad.json")


def test_a_fit_that_its_data_do_not_give_has_not_converged():
    fit = mk.loads(edited(lambda x: x["data"]["values"][0].__setitem__(0, 9.5)), "json")
    assert not fit.converged
    assert "which its model and data do not give" in repr(fit)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"observation": mk.Observation({"y": lambda x: x["P"]})}, "the observable y is a Python"),
        ({"data": mk.Experiment(None, start=lambda net: {})}, "start in the data is a Python"),
        ({"model": mk.StateSpace("x", transition=lambda x, t, p: x, noise=0.0)}, "StateSpace"),
        ({"priors": {"k": distributions.Gumbel()}}, "k in the priors is a Gumbel"),
    ],
)
def test_what_no_file_can_hold_is_named_and_the_old_file_stays(tmp_path, change, cause):
    fit, path = mk.load(STORED / "fit-version-1.json"), tmp_path / "fit.json"
    path.write_text("old")
    fit.problem = fit.problem._replace(**change)
    with pytest.raises(mk.ModelError, match=cause):
        mk.save(fit, path)
    assert ([*tmp_path.iterdir()], path.read_text()) == ([path], "old")
