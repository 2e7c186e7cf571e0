"""Dense linear algebra that is safe to batch and to differentiate on any device."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Inexact

from mesokin.numerics.product import product

# Batched LAPACK calls can deadlock XLA's CPU thread pool. Small matrices avoid LAPACK, which is
# also faster; larger ones go through it one at a time.
_LARGEST_WITHOUT_LAPACK = 24


def congruence(a: Float[Array | np.ndarray, "n m"], c: Float[Array, "m m"]) -> Float[Array, "n n"]:
    """`a @ c @ a.T`."""
    return product(product(a, c), a.T)


@jax.custom_jvp
def inverse(matrix: Inexact[Array, "n n"]) -> Inexact[Array, "n n"]:
    """The inverse, with partial pivoting. A singular matrix gives infinities or NaN."""
    if len(matrix) <= 1:
        return 1 / matrix
    if len(matrix) <= _LARGEST_WITHOUT_LAPACK:
        return _gauss_jordan(matrix)
    return lax.platform_dependent(
        matrix, cpu=sequential_vmap(jnp.linalg.inv), default=jnp.linalg.inv
    )


@inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = inverse(primals[0])
    return result, -result @ tangents[0] @ result


def _gauss_jordan(matrix: Inexact[Array, "n n"]) -> Inexact[Array, "n n"]:
    size = len(matrix)
    rows = jnp.arange(size)

    def eliminate(k: Array, table: Array) -> Array:
        column = table[:, k]
        best = jnp.argmax(jnp.where(rows >= k, jnp.abs(column), -1))
        pivot_row = table[best] / column[best]
        swapped = jnp.where((rows == best)[:, None], table[k], table)
        cleared = swapped - jnp.where(rows == best, column[k], column)[:, None] * pivot_row
        return jnp.where((rows == k)[:, None], pivot_row, cleared)

    table = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], axis=1)
    return lax.fori_loop(0, size, eliminate, table)[:, size:]


def expm(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The matrix exponential, accurate in its slow modes however fast the others are.

    It squares exp(A) - I rather than exp(A), in which a slow mode would round away against 1.
    """
    most = 80
    norm = lax.stop_gradient(jnp.abs(matrix).sum())
    squarings = jnp.clip(jnp.ceil(jnp.log2(norm)) + 3, 0, most)
    scaled = matrix * jnp.where(squarings < most, 2.0**-squarings, jnp.nan)
    identity = jnp.eye(len(matrix))
    series = identity / math.factorial(11)
    for k in range(10, 0, -1):
        series = identity / math.factorial(k) + scaled @ series

    def square(i: Array, excess: Array) -> Array:
        return jnp.where(i < squarings, 2 * excess + excess @ excess, excess)

    return identity + lax.fori_loop(0, most, square, scaled @ series)


def psd_factor(covariance: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """A lower-triangular L with L Lᵀ = `covariance`, which may be singular.

    A direction with no variance left gets a zero column. Jitter would instead leak noise into
    conserved totals.
    """
    floor = 1e-12 * jnp.diag(covariance)

    def column(rest: Array, k: Array) -> tuple[Array, Array]:
        alive = rest[k, k] > jnp.maximum(floor[k], 0.0)
        scaled = rest[:, k] / jnp.sqrt(jnp.where(alive, rest[k, k], 1.0))
        entries = jnp.where(alive & (jnp.arange(len(rest)) >= k), scaled, 0.0 * scaled)
        return rest - jnp.outer(entries, entries), entries

    if not len(covariance):
        return covariance
    return lax.scan(column, covariance, jnp.arange(len(covariance)))[1].T
