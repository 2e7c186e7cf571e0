import jax
import numpy as np
import pytest
from helpers import KEY, assert_distributed
from scipy import stats

from mesokin.numerics import streams, variates
from mesokin.numerics.distributions import Binomial, Gamma, Geometric, LogNormal, Normal, Uniform

STREAMS = streams.seeds(KEY, np.arange(100_000))
sample = jax.jit(variates.sample)


def test_counts_have_their_distributions():
    for n, p in [(1, 0.5), (7, 0.9), (19, 0.5), (20, 0.5), (400, 0.02), (400, 0.7), (9000, 0.5)]:
        counts = sample(Binomial(float(n), p), STREAMS)
        assert_distributed(counts, stats.binom.pmf(np.arange(n + 1), n, p))
    for mean in (0.05, 30.0):
        counts = sample(Geometric(mean), STREAMS)
        assert_distributed(counts, stats.nbinom.pmf(np.arange(900), 1, 1 / (1 + mean)))


def test_a_count_with_no_spread_is_its_mean_and_one_with_no_distribution_is_nan():
    for source in (Binomial(0.0, 0.5), Binomial(50.0, 0.0), Binomial(50.0, 1.0), Geometric(0.0)):
        np.testing.assert_array_equal(sample(source, STREAMS), source.mean)
    for source in (Binomial(2.5, 0.5), Binomial(3.0, 1.5), Geometric(-1.0)):
        assert np.isnan(sample(source, STREAMS)).all()


@pytest.mark.slow
def test_times_have_their_distributions():
    sigma = np.sqrt(np.log1p(0.6**2))
    pairs = [(Gamma(2.0, cv), stats.gamma(cv**-2, scale=2 * cv**2)) for cv in (1e-3, 0.5, 1.0, 3.0)]
    pairs += [
        (LogNormal(2.0, 0.6), stats.lognorm(sigma, scale=2 * np.exp(-(sigma**2) / 2))),
        (Normal(2.0, 0.6), stats.norm(2, 0.6)),
        (Uniform(2.0, 5.0), stats.uniform(2, 3)),
    ]
    for source, reference in pairs:
        assert stats.kstest(sample(source, STREAMS), reference.cdf).pvalue > 1e-4, source
    np.testing.assert_array_equal(sample(Gamma(2.0, 0.0), STREAMS), 2.0)
