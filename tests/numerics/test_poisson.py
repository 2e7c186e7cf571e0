import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import special, stats

from mesokin.numerics import streams
from mesokin.numerics.poisson import log_probability, poisson

N = 400_000
sample = jax.jit(poisson)


@pytest.fixture(scope="module")
def sources():
    return streams.branch(streams.seeds(jax.random.key(0), jnp.arange(N // 4)), 4).ravel()


@pytest.mark.parametrize("mean", [1e-3, 0.3, 4.0, 9.999, 10.0, 17.5, 300.0, 1e5, 1e8 + 0.5, 1e12])
def test_draws_follow_the_distribution(sources, mean):
    draws = np.asarray(sample(sources, jnp.full(N, mean)))
    assert np.all(draws == np.floor(draws))
    assert abs(draws.mean() - mean) < 4 * np.sqrt(mean / N)
    cuts = np.unique(np.floor(mean + np.sqrt(mean) * np.linspace(-3.5, 3.5, 57)).clip(0))
    # SciPy's tails lose accuracy at huge means, where the normal limit is good to 1e-5.
    below = (
        special.pdtr(cuts, mean) if mean < 1e6 else special.ndtr((cuts + 0.5 - mean) / mean**0.5)
    )
    seen = np.bincount(np.searchsorted(cuts, draws), minlength=len(cuts) + 1)
    assert stats.chisquare(seen, N * np.diff(below, prepend=0, append=1)).pvalue > 1e-4


def test_last_digits_are_uniform_at_a_huge_mean(sources):
    draws = np.asarray(sample(sources, jnp.full(N, 1e12))).astype(int)
    assert stats.chisquare(np.bincount(draws % 64, minlength=64)).pvalue > 1e-4


@pytest.mark.parametrize(("u", "expected"), [(0.999e-12, 1), (1.001e-12, 0)])
def test_a_tiny_mean_fires_with_its_own_probability(monkeypatch, u, expected):
    monkeypatch.setattr(streams, "uniform", lambda stream, word=0: jnp.full(stream.shape, u))
    with jax.disable_jit():
        assert poisson(jnp.zeros(1, jnp.uint64), jnp.array([1e-12])) == expected


def test_log_probability_is_accurate_where_the_plain_formula_cancels():
    means = np.repeat([10.0, 33.3, 1e3, 1e7, 1e12], 15)
    ks = np.floor(means + np.sqrt(means) * np.tile(np.linspace(-7, 7, 15), 5)).clip(0)
    with mpmath.workdps(40):
        pairs = zip(map(mpmath.mpf, ks), map(mpmath.mpf, means), strict=True)
        exact = [float(k * mpmath.log(m) - m - mpmath.loggamma(k + 1)) for k, m in pairs]
    np.testing.assert_allclose(jax.jit(log_probability)(ks, means), exact, rtol=0, atol=1e-9)


def test_a_draw_does_not_depend_on_its_neighbours(sources):
    means = jnp.tile(jnp.array([2.0, 50.0, 1e9, 0.0]), N // 4)
    mixed = sample(sources, means)
    for i in range(4):
        np.testing.assert_array_equal(mixed[i::4], sample(sources, jnp.full(N, means[i]))[i::4])
    assert not mixed[3::4].any()


def test_an_invalid_mean_gives_nan(sources):
    assert jnp.isnan(sample(sources, jnp.resize(jnp.array([-1, jnp.nan, jnp.inf]), N))).all()
