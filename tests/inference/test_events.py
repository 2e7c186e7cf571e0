"""Events and inputs mean the same in every likelihood. Here counts stay Poisson through them."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import KEY, parse
from scipy import stats

import mesokin as mk

pytestmark = pytest.mark.slow

NET = parse(
    """0 -> P, k * u; P -> 0, g; sig := gain * P; k = 2; g = 0.5; gain = 1; u = 1
    when t >= 0: gain = 3, k = 5
    when t >= 2: gain = 2"""
).set(u=mk.Input([0.0, 1.0], [1.0, 2.0], "step"))
TS, GAINS = np.array([-1.0, 0.0, 1.0, 2.0, 3.0]), np.array([1, 3, 3, 2, 2])
Y = GAINS * np.array([5.0, 3.0, 7.0, 9.0, 17.0])
# One cell at each time, read both through the formula and directly.
CELLS = mk.Data(TS[:, None], {"a": Y[:, None], "b": Y[:, None]})
READ = {"a": "sig", "b": "gain * P"}


def counts(g):
    """The mean, from rest at a birth rate of 2, which steps to 5 at t = 0 and to 10 at t = 1."""
    rises = 1 - np.exp(-g * np.maximum(TS[:, None] - [0, 1], 0))
    return (2 + rises @ [3, 5]) / g


def averages(g):
    return 2 * stats.norm.logpdf(Y, GAINS * counts(g), 2.0).sum()


def gaussian(g):
    laws = (
        stats.multivariate_normal([x * n] * 2, x**2 * n + 4 * np.eye(2))
        for x, n in zip(GAINS, counts(g), strict=True)
    )
    return sum(law.logpdf([y, y]) for law, y in zip(laws, Y, strict=True))


def poisson(g):
    n = np.arange(100)[:, None]
    return np.log(
        np.sum(stats.poisson.pmf(n, counts(g)) * stats.norm.pdf(Y, GAINS * n, 2) ** 2, 0)
    ).sum()


@pytest.mark.parametrize(
    ("method", "exact", "tolerance"),
    [
        (mk.RateEquations(), averages, 1e-5),
        (mk.LNA(), gaussian, 1e-5),
        (mk.MasterEquation(), poisson, 1e-5),
        (mk.EKF(), gaussian, 1e-3),
    ],
)
def test_observables_follow_events_and_inputs_from_a_stationary_start(method, exact, tolerance):
    seen = mk.Observation(READ, sd=2.0)
    found = mk.likelihood(NET, seen, CELLS, method=method, start="stationary")
    assert found({"g": 0.6}) == pytest.approx(exact(0.6), rel=tolerance)


@pytest.mark.parametrize("method", [mk.RateEquations(), mk.LNA(), mk.MasterEquation()])
def test_statistics_and_their_information_follow_events(method):
    def means(g):
        return (GAINS * counts(g))[1:]

    data = mk.Statistics(mean={"sig": (means(0.5), 0.5)}, ts=TS[1:])
    found = mk.fisher_information(NET, None, data, free="g", method=method, start="stationary")
    slopes = (means(0.5001) - means(0.4999)) / 0.0002
    assert found.matrix[0, 0] == pytest.approx(4 * slopes @ slopes, rel=1e-4)


def test_a_fit_and_its_curves_follow_events():
    data = mk.Data(TS, dict.fromkeys(READ, GAINS * counts(0.6)))
    options = {"free": "g", "method": mk.RateEquations(), "start": "stationary"}
    found = mk.fit(NET, mk.Observation(READ, sd=2.0), data, **options)
    assert found["g"] == pytest.approx(0.6, rel=1e-4)
    for ax in found.plot().axes:
        ts, curve = ax.lines[-1].get_data()
        np.testing.assert_allclose(curve[np.searchsorted(ts, TS)], data["a"], rtol=1e-4)
    plt.close("all")


def test_simulated_time_courses_follow_events():
    seen = mk.Observation({"a": "gain", "b": "sig - gain * P"}, sd=1e-3)
    found = mk.likelihood(NET, seen, CELLS, method=mk.JumpFilter(2), start="stationary")
    drawn = found.sample(key=KEY)
    np.testing.assert_allclose([drawn["a"][:, 0], drawn["b"][:, 0]], [GAINS, 0 * TS], atol=0.01)


def test_a_species_that_only_the_stimulus_brings_into_play_has_come_to_rest_too():
    net = parse("0 -> M, 3; M -> 0, 1; 0 -> P, k * M; P -> 0, 1; k = 2")
    data = mk.Experiment(mk.Statistics(mean={"P": ([0.0], 1.0)}, ts=[1.0]), before={"k": 0.0})
    found = mk.likelihood(net, None, data, method=mk.MasterEquation())
    assert found.residuals()["mean P"][0] == pytest.approx(-6 * (1 - np.exp(-1)), rel=1e-5)
