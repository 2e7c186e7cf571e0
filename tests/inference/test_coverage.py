"""Intervals of approximate likelihoods, on data drawn from the exact distributions."""

import jax
import numpy as np
import pytest
from helpers import KEY, parse
from scipy import stats

import mesokin as mk

pytestmark = pytest.mark.slow

GENE = parse(
    "off <-> on, kon, koff; on -> on + M, kr; M -> 0, 1; kon = 0.1; koff = 10; kr = 300; off = 1"
)
AT_REST = {"method": mk.LNA(), "start": "stationary"}


def bursty_cells(rng, cells=500):
    """A two-state gene's counts are Poisson about a beta-distributed mean."""
    return mk.Data(np.zeros(cells), {"M": rng.poisson(300 * rng.beta(0.1, 10, cells))})


def assert_covers(net, fits, name):
    """Between 90% and 99% of the time, and with intervals no wider than that takes."""
    low, high = np.log([found.interval[name] for found in fits]).T
    truth, count = np.log(net[name]), len(fits)
    covered = np.sum((low < truth) & (truth < high))
    assert stats.binom.ppf(0.01, count, 0.95) <= covered
    error = np.sqrt(np.mean((np.log([found[name] for found in fits]) - truth) ** 2))
    assert np.median(high - low) / 2 < 1.5 * 1.96 * error


@pytest.mark.parametrize("free", [["kr"], ["kon", "kr"]])
def test_the_lna_covers_for_skewed_cells(free):
    rng, seen = np.random.default_rng(0), mk.Observation("M")
    fits = [mk.fit(GENE, seen, bursty_cells(rng), free=free, **AT_REST) for _ in range(80)]
    for name in free:
        assert_covers(GENE, fits, name)


@pytest.mark.exhaustive
def test_the_ekf_covers_at_half_a_molecule():
    net, rng = parse("0 -> P, k; P -> 0, g; k = 0.5; g = 1"), np.random.default_rng(0)
    ts, kept = np.arange(1, 31) / 10, np.exp(-0.1)

    def fitted():
        counts = [np.zeros(20, int)]
        for _ in ts:
            counts.append(rng.binomial(counts[-1], kept) + rng.poisson(0.5 * (1 - kept), 20))
        data = mk.Data(ts, {"P": np.transpose(counts[1:]) + 0.2 * rng.normal(size=(20, 30))})
        return mk.fit(net, mk.Observation("P", sd=0.2), data, free=["k", "g"], method=mk.EKF())

    fits = [fitted() for _ in range(80)]
    for name in ("k", "g"):
        assert_covers(net, fits, name)


def test_a_posterior_is_as_wide_as_the_estimates_scatter():
    """The scatter is that of the Gaussian estimate of kr, found on a grid from exact moments."""
    rng, rates = np.random.default_rng(1), np.geomspace(150, 600, 400)
    mean = rates * 0.1 / 10.1
    variance = mean * (1 + rates * 10 / (10.1 * 11.1))

    def estimate(y):
        return rates[np.argmin(np.log(variance) + (y.var() + (y.mean() - mean) ** 2) / variance)]

    scatter = np.std([estimate(np.asarray(bursty_cells(rng, 20_000)["M"])) for _ in range(200)])
    options = {"priors": {"kr": (100, 1000)}, "key": jax.random.fold_in(KEY, 1), "chains": 1}
    data = bursty_cells(rng, 20_000)
    found = mk.posterior(
        GENE, mk.Observation("M"), data, draws=300, warmup=50, **options, **AT_REST
    )
    # The likelihood's own curvature gives a fifth of it.
    assert found.sd["kr"] == pytest.approx(scatter, rel=0.4)
