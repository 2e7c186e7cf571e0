"""Whole-number draws that follow a Gaussian."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.numerics.linalg import psd_factor

_MOST_TRIES = 1000


def whole_gaussian(
    key: PRNGKeyArray, mean: Float[Array, " n"], covariance: Float[Array, "n n"]
) -> Float[Array, " n"]:
    """A rounded draw with no negative entry, in which every sum that has no variance is kept.

    Entries are drawn from the smallest up, each given the rounded ones before it, so that the
    largest take up the rounding. Draws with a negative entry are rejected; NaN if all are.
    """
    centre, spread = lax.stop_gradient((mean, covariance))
    order = jnp.argsort(centre)
    factor = psd_factor(spread[order][:, order])

    def entry(expected: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        k, column, normal = row
        free = column[k] > 0
        value = jnp.where(free, jnp.floor(expected[k] + column[k] * normal + 0.5), expected[k])
        return expected + column * (value - expected[k]) / jnp.where(free, column[k], 1.0), value

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        normals = jax.random.normal(jax.random.fold_in(key, state[1]), centre.shape)
        rows = (jnp.arange(len(centre)), factor.T, normals)
        return lax.scan(entry, centre[order], rows)[1], state[1] + 1

    def rejected(state: tuple[Array, Array]) -> Array:
        return jnp.any(state[0] < -1e-3) & (state[1] < _MOST_TRIES)

    values, tries = lax.while_loop(rejected, attempt, (-jnp.ones_like(centre), jnp.array(0)))
    values = jnp.where(tries < _MOST_TRIES, jnp.maximum(values, 0.0), jnp.nan)[jnp.argsort(order)]
    # Whole numbers have no derivative, and the dependence shown here lets callers say so.
    dependence = mean + covariance.sum(axis=1)
    return values + (dependence - lax.stop_gradient(dependence))
