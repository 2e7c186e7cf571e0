"""Information criteria against least squares, and the likelihoods that cannot be compared."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import mesokin as mk
from mesokin.inference.likelihoods.condition import LikelihoodOptions
from mesokin.inference.likelihoods.likelihood import pose
from mesokin.inference.measured import mismatch, sample_size

STILL = mk.StateSpace(["x"], transition=lambda x, t, p: x, noise=0.0)
LINE = mk.Observation({"y": "a * t + b"}, sd=0.5, parameters={"a": 1.0, "b": 0.0})
TS = np.arange(1.0, 13.0)
YS = 2 * TS + 0.7 + 0.5 * np.random.default_rng(0).normal(size=12)
GENE = mk.Network.parse("0 -> M, 5; M -> 0, 1; 0 -> N, 1; N -> 0, 1")
COUNTS = mk.Data([1, 1, 2, 2], {"M": [3, 4, 5, 2], "N": [0, 1, np.nan, 1]})


def line(free, ys=YS):
    return mk.fit(STILL, LINE, mk.Data(TS, {"y": ys}), free=free, method=mk.EKF())


def test_the_criteria_are_those_of_least_squares():
    fits = {"slope": line("a"), "both": line(["a", "b"])}
    curves = [np.polyval(np.polyfit(TS, YS, 1), TS), TS * (TS @ YS) / (TS @ TS)]
    deviance = np.array([-2 * stats.norm.logpdf(YS, curve, 0.5).sum() for curve in curves])
    ranking = mk.compare(fits)
    table = ranking.to_dataframe()
    assert (list(table.index), ranking.best, ranking["both"]) == (
        [*fits][::-1],
        "both",
        fits["both"],
    )
    np.testing.assert_allclose(table.aic, deviance + np.array([4, 2]), atol=1e-4)
    np.testing.assert_allclose(table.bic, deviance + np.log(12) * np.array([2, 1]), atol=1e-4)
    assert table.weight["slope"] == pytest.approx(1 / (1 + np.exp(table.delta_aic["slope"] / 2)))
    assert "AIC and BIC prefer both" in repr(ranking)
    assert [label.get_text() for label in ranking.plot().get_yticklabels()] == ["both", "slope"]
    plt.close("all")
    assert mk.compare([*fits.values()]).best == 1
    with pytest.raises(mk.ModelError, match="'slope' and 'other' cannot be compared: they are of"):
        mk.compare({**fits, "other": line("a", YS + 1)})
    for slip in ([], fits["both"], [fits["both"], GENE]):
        with pytest.raises(mk.ModelError, match="compare takes"):
            mk.compare(slip)


def posed(data=COUNTS, method=None, name="M", **noise):
    seen = None if isinstance(data, mk.Statistics) else mk.Observation(name, **noise)
    return pose(GENE, seen, data, LikelihoodOptions(method or mk.MasterEquation()))


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"data": mk.Data([1, 1, 2], {"M": [3, 4, 5]})}, "4 values of M against 3"),
        ({"data": mk.Data([1, 1, 2, 2], {"M": [5, 2, 3, 4]})}, "the times of M differ"),
        ({"name": "N"}, "different observables (M against N)"),
        ({"method": mk.LNA()}, "density"),
        ({"method": mk.LNA(), "noise": "poisson"}, "density"),
        ({"sd": 0.5}, "density"),
        ({"data": mk.Statistics(mean={"M": (3.5, 0.6)})}, "statistics"),
    ],
)
def test_likelihoods_of_other_things_are_told_apart(other, reason):
    assert reason in mismatch(posed(), posed(**other))


def test_order_splitting_and_the_kind_of_counting_do_not_matter():
    halves = [mk.Data([2, 2, 2], {"M": [2, np.nan, 5]}), mk.Data([1, 1], {"M": [4, 3]})]
    assert mismatch(posed(), posed(halves, noise="binomial", probability=0.5)) is None
    assert mismatch(posed(sd=1.0), posed(method=mk.RateEquations(), sd=2.0)) is None
    assert sample_size(posed(halves)) == sample_size(posed(name=["M", "N"])) == 4
