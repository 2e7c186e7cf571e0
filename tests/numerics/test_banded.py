import numpy as np
import pytest

from mesokin.numerics.banded import eliminate, occupation


@pytest.mark.parametrize("seed", range(3))
def test_occupation_times_solve_the_balance_equations(seed):
    rng, size, width = np.random.default_rng(seed), 12, 3
    rates = np.triu(np.tril(rng.exponential(size=(size, size)), width), -width) * (1 - np.eye(size))
    exits, entering = rng.exponential(size=(2, size))
    bands = [
        np.stack([np.pad(np.diag(x, d), (0, d)) for d in range(1, width + 1)], axis=1)
        for x in (rates, rates.T)
    ]
    factors, matrix = eliminate(*bands, exits), np.diag(rates.sum(axis=1) + exits) - rates
    assert np.allclose(occupation(factors, entering), np.linalg.solve(matrix.T, entering))
    assert np.allclose(occupation(factors.transposed, entering), np.linalg.solve(matrix, entering))
