"""The likelihoods of linear noise, for bursts, delays, division and cells that differ."""

import numpy as np
import pytest
from helpers import KEY, assert_within, parse
from numpy.testing import assert_allclose
from scipy import integrate, stats

import mesokin as mk

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
SEEN = mk.Observation({"y": "M"})


def snapshot(ys, t=0.0):
    return mk.Data(np.full(len(ys), t), {"y": np.array(ys, float)}, replicates=True)


@exhaustive
def test_a_snapshot_of_dividing_cells_has_the_moments_of_its_sampling():
    net, ys, options = (
        mk.models.dividing_gene(),
        [7, 12, 19],
        {"method": mk.LNA(), "start": "stationary"},
    )
    found = mk.likelihood(net, SEEN, snapshot(ys), sampling="population", **options)

    assert_allclose(
        found(), stats.norm.logpdf(ys, 11.25610, (11.25610 * 1.69331) ** 0.5).sum(), 1e-6
    )
    seen = mk.Observation({"y": "M / (1 + age)"})
    with pytest.raises(mk.ModelError, match="all ages"):
        mk.likelihood(net, seen, snapshot(ys), sampling="population", **options)()


@exhaustive
def test_statistics_of_dividing_cells_give_back_the_age_of_replication():
    # The Fano factor has its peak near here, so that it would fit two ages by itself.
    measured = mk.Statistics(
        mean={"M": (11.80764, 0.01), "G": (1.6, 0.01)}, fano={"M": (1.71582, 0.001)}
    )
    guess = mk.models.dividing_gene(k=18.0, replication=0.3)
    fit = mk.fit(
        guess, None, measured, free=["k", "replication"], method=mk.LNA(), sampling="lineage"
    )

    assert_allclose([fit["k"], fit["replication"]], [20, 0.4], 1e-3)


def test_a_snapshot_of_cells_that_differ_is_a_mixture():
    net, ys = parse("0 -> M, k; k ~ gamma(200, 0.5)"), [90, 350, 1200]
    found = mk.likelihood(net, SEEN, snapshot(ys, 2.0), method=mk.LNA())

    def density(y):
        def given(mean):
            return stats.norm.pdf(y, mean, mean**0.5) * stats.gamma.pdf(mean, 4, scale=100)

        return integrate.quad(given, y / 3, 3 * y, epsabs=0)[0]

    assert_allclose(found(), np.log(list(map(density, ys))).sum(), 1e-5)


@exhaustive
def test_without_the_mixture_it_is_one_gaussian():
    net, ys = parse("0 -> M, k; k ~ gamma(200, 0.5)"), [90, 350, 1200]
    found = mk.likelihood(net, SEEN, snapshot(ys, 2.0), method=mk.LNA(mixture=False))

    assert_allclose(found(), stats.norm.logpdf(ys, 400, 40_400**0.5).sum(), 1e-7)


@exhaustive
def test_a_fit_finds_the_spread_of_resting_cells_with_a_delay():
    net = parse(
        "0 -> M, k, then M -> 0 after gamma(1, spread); spread = 0.5;"
        "k ~ lognormal(m, cv); m = 500; cv = 0.3"
    )
    data = snapshot(mk.simulate(net, [12.0], key=KEY, n=500)["M"][:, 0])
    guess = net.set(m=400.0, cv=0.4)
    fit = mk.fit(guess, SEEN, data, free=["m", "cv"], method=mk.LNA(), start="stationary")

    assert_within([fit["m"], fit["cv"]], [fit.stderr[k] for k in ("m", "cv")], [500, 0.3])
    assert 0.007 < fit.stderr["cv"] < 0.014
