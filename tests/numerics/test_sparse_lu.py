import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mesokin.numerics.sparse_lu import SparseLU


def random_system(seed, size, pivoted):
    """Terms with repeats, a dominant diagonal, and a first unknown whose diagonal may vanish."""
    rng = np.random.default_rng(seed)
    rows, columns = np.hstack([rng.integers(size, size=(2, 3 * size)), [[0, 1], [1, 0]]])
    off = rows != columns
    rows, columns = (np.append(x[off], np.arange(size)) for x in (rows, columns))
    terms = np.append(rng.normal(size=off.sum()), np.full(size, 8.0))
    terms[-size] *= not pivoted
    plan = SparseLU.of(rows, columns, (np.arange(size) == 0) & pivoted, np.zeros(size, bool))
    return plan, rows, columns, terms, rng.normal(size=size)


@pytest.mark.parametrize(("seed", "size", "pivoted"), [(0, 4, False), (1, 40, False), (2, 9, True)])
def test_a_solve_and_its_derivatives_are_the_dense_ones(seed, size, pivoted):
    plan, rows, columns, terms, b = random_system(seed, size, pivoted)
    matrix, weights = np.zeros((size, size)), np.cos(np.arange(size))
    np.add.at(matrix, (rows, columns), terms)
    x, adjoint = np.linalg.solve(matrix, b), np.linalg.solve(matrix.T, weights)

    @jax.jit
    def found(terms, b):
        solution, back = jax.vjp(lambda terms, b: plan.solver(terms)(b), terms, b)
        return solution, *back(jnp.asarray(weights)), jax.vmap(plan.solver(terms))(jnp.eye(size)).T

    expected = x, -adjoint[rows] * x[columns], adjoint, np.linalg.inv(matrix)
    for ours, theirs in zip(found(terms, b), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-11 * np.abs(theirs).max())
