"""The variance of a function of several draws, shared out among them.

Draws that act together, as the factors of a product do, have more variance than each has alone.
Shapley's rule gives each its gain on joining the others, averaged over all orders of joining.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

# The square of a smaller weight, which a derivative divides by, would underflow.
_NO_WEIGHT = 1e-100


def shapley_effects(
    points: Float[np.ndarray, "cells draws"],
    weights: Float[Array, " cells"],
    values: Float[Array, "cells *times"],
) -> Float[Array, "*times draws"]:
    """For the `values` at the `points` of a grid. They add up to the variance."""
    cells, draws = points.shape
    subsets = np.array(list(itertools.product([False, True], repeat=draws))[1:])
    groups = [
        np.unique(points[:, kept], axis=0, return_inverse=True)[1].ravel() for kept in subsets
    ]
    offsets = jnp.moveaxis(values - jnp.tensordot(weights, values, 1), 0, -1)

    def explained(group: Array) -> Array:
        """The variance of the mean of each group."""
        mass = jax.ops.segment_sum(weights, group, cells)
        total = jax.ops.segment_sum((offsets * weights).T, group, cells).T
        return jnp.sum(total**2 / jnp.maximum(mass, _NO_WEIGHT), axis=-1)

    def orders(before: int) -> float:
        """The share of the orders in which just these others come before a draw."""
        return 1 / (draws * math.comb(draws - 1, before))

    credit = [[orders(sum(x) - 1) if inside else -orders(sum(x)) for inside in x] for x in subsets]
    return jnp.tensordot(lax.map(explained, np.stack(groups)), np.array(credit), (0, 0))
