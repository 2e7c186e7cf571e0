import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

from mesokin.numerics import streams

SIZE = 200_000


def test_splitmix64_test_vector():
    first = streams.bits(jnp.array(1234567, jnp.uint64), 1)
    assert int(first) == 6457827717110365317


def test_logarithm_over_the_whole_range():
    x = np.concatenate([np.geomspace(2.0**-53, 1, 5000), 1 - np.geomspace(2.0**-53, 0.5, 5000)])
    np.testing.assert_allclose(streams.log(jnp.array(x)), np.log(x), rtol=2e-13)


def test_numbers_are_uniform_and_unrelated_across_runs_steps_keys_and_pairs():
    seeds, others = (streams.seeds(jax.random.key(k), jnp.arange(SIZE)) for k in (0, 1))
    first, companion = streams.uniform_pair(streams.bits(seeds))
    partners = (companion, jnp.roll(first, 1), streams.uniform(seeds, 2), streams.uniform(others))
    for partner in partners:
        cells, *_ = np.histogram2d(first, partner, 32, [[0, 1], [0, 1]])
        assert 1e-4 < scipy.stats.chisquare(cells.ravel()).pvalue < 1 - 1e-4


def test_distance_counts_the_numbers_skipped():
    seeds = streams.seeds(jax.random.key(0), jnp.arange(2))
    later = streams.skip(seeds, 10**15, jnp.array([True, False]))
    assert streams.distance(later, seeds).tolist() == [10**15, 0]
