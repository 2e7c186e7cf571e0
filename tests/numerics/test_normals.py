import jax
import numpy as np
from scipy import stats

from mesokin.numerics import streams
from mesokin.numerics.normals import normal

SIZE = 200_000


def test_numbers_are_standard_normal_and_unrelated_to_their_neighbours():
    draws = np.asarray(jax.jit(normal)(streams.seeds(jax.random.key(0), np.arange(SIZE))))
    assert stats.kstest(draws, "norm").pvalue > 1e-4
    assert abs(np.mean(draws**4) - 3) < 4 * stats.sem(draws**4)
    cells, *_ = np.histogram2d(*stats.norm.cdf(draws.reshape(-1, 2).T), 32, [[0, 1], [0, 1]])
    assert stats.chisquare(cells.ravel()).pvalue > 1e-4
