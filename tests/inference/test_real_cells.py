"""Fits of snapshots by the master equation, with bursts, delays, division and variation."""

import numpy as np
import pytest
from helpers import KEY, parse, sampled_in_ci
from scipy import stats

import mesokin as mk

AT_REST = {"method": mk.MasterEquation(), "start": "stationary"}
CELLS = 3000
# A network, what to estimate, and the sampling.
MODELS = {
    "bursts": ("0 -> geometric(b) M, k; M -> 0, 1; k = 2; b = 4", ["k", "b"], None),
    "a fixed delay": (
        "off <-> on, 0.6, 1.4; on -> on + M, k, then M -> 0 after tau; k = 10; tau = 1; off = 1",
        ["k", "tau"],
        None,
    ),
    "a gamma delay": (
        "0 -> geometric(b) N, k, then N -> M after gamma(0.2, cv); M -> 0, 1; k = 2; b = 1; cv = 1",
        ["k", "b"],
        None,
    ),
    "variation": ("0 -> M, k; M -> 0, 1; k ~ gamma(m, cv); m = 8; cv = 0.4", ["m", "cv"], None),
    "division": ("0 -> M, k; divide after gamma(1, cv); k = 12; cv = 0.3", ["k", "cv"], "lineage"),
}


def snapshot(counts):
    return mk.Data(np.zeros(len(counts)), {"M": counts})


@pytest.mark.slow
@pytest.mark.parametrize("model", sampled_in_ci(MODELS, "bursts"))
def test_parameters_are_recovered_from_simulated_cells(model):
    text, free, sampling = MODELS[model]
    net, seen = parse(text), mk.Observation({"M": "M"}, noise="binomial", probability=0.7)
    counts = np.asarray(mk.simulate(net, [40.0], key=KEY, n=CELLS)["M"][:, 0], int)
    data = snapshot(np.random.default_rng(0).binomial(counts, 0.7))
    guess = net.set({name: 1.2 * net[name] for name in free})
    fit = mk.fit(guess, seen, data, free=free, sampling=sampling, **AT_REST)

    assert fit.ok
    for name in free:
        assert abs(fit.parameters[name] - net[name]) < 4 * fit.stderr[name] < 0.8 * net[name]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_each_experiment_has_its_own_sampling():
    net, counts = parse("0 -> M, 8; divide after 1"), np.array([5, 9, 14, 30])
    experiments = [mk.Experiment(snapshot(counts), sampling="population"), snapshot(counts[:2])]
    found = mk.likelihood(net, mk.Observation("M"), experiments, sampling="lineage", **AT_REST)()

    ages, weights = np.polynomial.legendre.leggauss(40)
    by_age, young = stats.poisson.pmf(counts[:, None], 12 + 4 * ages), weights * 2 ** (-ages / 2)
    chances = np.append(by_age @ young / young.sum(), by_age[:2] @ weights / 2)
    np.testing.assert_allclose(found, np.log(chances).sum(), rtol=1e-7)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_time_course_of_snapshots_tells_a_delay():
    net = parse("0 -> N, k, then N -> M after tau; M -> 0, 1; k = 6; tau = 0.8")
    ts, random = np.repeat([0.5, 1.5, 3.0], 500), np.random.default_rng(0)
    means = {"N": 6 * np.minimum(ts, 0.8), "M": -6 * np.expm1(-np.maximum(ts - 0.8, 0))}
    data = mk.Data(ts, {name: random.poisson(mean) for name, mean in means.items()})
    seen, free = mk.Observation(["N", "M"]), ["k", "tau"]
    fit = mk.fit(net.set(k=5.0, tau=1.0), seen, data, free=free, method=mk.MasterEquation())

    for name in free:
        assert abs(fit.parameters[name] - net[name]) < 4 * fit.stderr[name] < 0.1 * net[name]


def test_dividing_cells_at_rest_need_their_sampling():
    net = parse("0 -> M, 8; divide after 1")

    with pytest.raises(mk.ModelError, match="pass sampling="):
        mk.likelihood(net, mk.Observation("M"), snapshot([3, 4]), **AT_REST)
