"""Which bins of a weighted ensemble lie on the routes to the event, from its paths' family tree."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.numerics.compiled import jit
from mesokin.rare.splitting.bins import SLOTS

# A bin is on a route if the paths that meet the event spend this share of their time in it.
_ON_ROUTE = 1e-3
# The paths go to the binnings that foretell the event, by this power of how well they do.
_PREFERENCE = 3


class Generation(NamedTuple):
    """The ensemble at one time, just before it is resampled.

    Attributes:
        slots: Each lane's bin in each binning.
        origins: The lane of the last generation that each descends from.
        hits: For each lane of the last generation, the weight of its descendants' hits since.
    """

    slots: Int[Any, "*generations binnings lanes"]
    weights: Float[Any, "*generations lanes"]
    origins: Int[Any, "*generations lanes"]
    hits: Float[Any, "*generations lanes"]


def occupancy(history: Generation) -> Float[Array, "3 binnings slots"]:
    """For each bin: the weight that was in it, the part of that which went on to meet the event,
    and what that part would have been if the bin made no difference."""

    def back(reactive: Array, generation: Generation) -> tuple[Array, Array]:
        return generation.hits.at[generation.origins].add(reactive), reactive

    weights = history.weights
    _, reactive = lax.scan(back, jnp.zeros_like(weights[0]), history, reverse=True)
    chance = reactive.sum(axis=1) / (weights.sum(axis=1) + 1e-300)
    amounts = jnp.stack([weights, reactive, weights * chance[:, None]], axis=-1)
    tables = jax.vmap(lambda slots: jnp.zeros((SLOTS, 3)).at[slots].add(amounts), 1)(history.slots)
    return jnp.moveaxis(tables, -1, 0)


@jit
def emphasis(halves: Float[Array, "2 3 binnings slots"]) -> Float[Array, "binnings slots"]:
    """Shares of the paths for the bins, from the occupancy in two sets of replicas.

    They add up to 1, or are all 0 if nothing was learnt.
    """
    weight, reactive, _ = halves.sum(axis=0) + 1e-300
    # Paths that are sure to meet the event need no copies.
    undecided = jnp.maximum(1 - reactive / weight, 0.0)
    # Each half is judged by the other, or a binning with a bin for each path would seem the best.
    enrichment = jnp.log(jnp.maximum(halves[:, 1] / (halves[:, 2] + 1e-300), 1.0))
    information = jnp.sum(halves[::-1, 1] * undecided * enrichment, axis=(0, 2))
    preference = (information / information.max()) ** _PREFERENCE
    time = reactive / reactive.sum(axis=1, keepdims=True)
    shares = jnp.sqrt(jnp.minimum(time / _ON_ROUTE, 1.0)) * undecided
    shares *= (preference / preference.sum() / shares.sum(axis=1))[:, None]
    return jnp.nan_to_num(shares, posinf=0.0)
