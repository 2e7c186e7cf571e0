import jax
import numpy as np
import pytest

from mesokin.numerics.product import product, spread


@pytest.mark.parametrize("inner", [1, 3, 7, 13])
def test_a_product_is_the_matrix_product_under_every_transform(inner):
    rng = np.random.default_rng(inner)
    a, b, weights = (rng.normal(size=shape) for shape in [(5, 2, inner), (inner, 4), (5, 2, 4)])

    def each(a, b):
        return jax.vmap(product, (0, None))(a, b)

    @jax.jit
    def found(a, b):
        slopes = jax.grad(lambda a, b: (each(a, b) * weights).sum(), (0, 1))(a, b)
        return *jax.jvp(each, (a, b), (a, b)), product(a[0], b[:, 0]), *slopes

    slopes = weights @ b.T, np.einsum("pnm,pnk->mk", a, weights)
    expected = a @ b, 2 * a @ b, a[0] @ b[:, 0], *slopes
    for ours, theirs in zip(found(a, b), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_the_derivative_of_a_spread():
    slope, turn, first, second = np.random.default_rng(0).normal(size=(4, 3, 3))
    covariance, growth = first @ first.T, second + second.T
    value, change = jax.jit(lambda *x: jax.jvp(spread, *x))((slope, covariance), (turn, growth))
    np.testing.assert_allclose(value, slope @ covariance @ slope.T, atol=1e-12)
    moved = slope + 1e-20j * turn
    expected = np.imag(moved @ (covariance + 1e-20j * growth) @ moved.T) / 1e-20
    np.testing.assert_allclose(change, expected, atol=1e-12)
