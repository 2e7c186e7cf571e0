"""Resampling within each replica of a block of lanes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import ops
from jaxtyping import Array, Bool, Float, Int

Vector = Float[Array, " lanes"]
Index = Int[Array, " lanes"]

# Keys are sorted as integers, which XLA does several times faster, to this many bits after the
# point. Beyond the largest key all count as equal.
_KEY_BITS, _LARGEST_KEY = 16, 2.0**12


class Offspring(NamedTuple):
    """What each lane is after resampling.

    Attributes:
        log_copies: The log of its parent's expected number of copies.
        unguided: Whether it follows the network's own dynamics through the next stage.
        unguided_share: The expected share of its parent's copies that do.
    """

    parents: Index
    log_copies: Vector
    unguided: Bool[Array, " lanes"]
    unguided_share: Vector


def replica_logsumexp(logs: Vector, replica: Index) -> Vector:
    """The log of the sum over each replica, by its number."""
    top = ops.segment_max(logs, replica, len(logs))
    top = jnp.where(top > -jnp.inf, top, 0.0)
    return top + jnp.log(ops.segment_sum(jnp.exp(logs - top[replica]), replica, len(logs)))


def resample(
    log_worth: Vector,
    rungs: Vector,
    coverage: Vector,
    size: Int[Array, ""],
    evenness: Array,
    defence: Array,
    uniforms: Vector,
) -> Offspring:
    lanes = jnp.arange(len(rungs))
    replica, place = jnp.divmod(lanes, size)
    alive, first = log_worth > -jnp.inf, replica * size

    def shares(groups: Index) -> Vector:
        within = jnp.exp(log_worth - replica_logsumexp(log_worth, groups)[groups])
        return jnp.where(alive, within, 0.0)

    def total(x: Vector) -> Vector:
        return ops.segment_sum(x, replica, len(x))[replica]

    def ordered(keys: Vector) -> Index:
        keys = jnp.where(alive, jnp.clip(keys, 1 - _LARGEST_KEY, _LARGEST_KEY - 2), _LARGEST_KEY - 1)
        ranks = ((2 * replica * _LARGEST_KEY + keys) * 2**_KEY_BITS).astype(int)
        return jnp.sort(ranks * len(lanes) + lanes) % len(lanes)

    def drawn(order: Index, chances: Vector, points: Vector) -> Index:
        ends = jnp.cumsum(chances[order])
        points += (ends - chances[order])[first]
        chosen = jnp.searchsorted(ends, points, side="right", method="scan_unrolled")
        return order[jnp.clip(chosen, first, first + jnp.maximum(living - 1, 0))]

    living = total(alive.astype(int))
    by_rung = ordered(rungs)
    label = (replica * 2 * _LARGEST_KEY + jnp.where(alive, jnp.round(rungs), -1))[by_rung]
    rung = lanes.at[by_rung].set(jnp.cumsum(jnp.diff(label, prepend=label[0]) != 0))
    even = shares(rung)
    chances = (1 - evenness) * shares(replica) + evenness * even / jnp.maximum(total(even), 1.0)
    coverage = jnp.where(alive, coverage, 0.0)
    coverage /= total(coverage) + 1e-300

    pairs = jnp.floor(defence * size / 2)
    steered = size - 2 * pairs
    copies = steered * chances + 2 * pairs * coverage
    log_copies = jnp.log(jnp.where(alive, copies, 1.0))
    main = drawn(by_rung, chances, (place + uniforms[first]) / steered)
    # Each defensive parent has two copies, of which one is unguided.
    pair, twin = jnp.divmod(place - steered, 2)
    spare = drawn(ordered(log_worth - log_copies), coverage, (pair + uniforms[first + 1]) / pairs)
    defensive = place >= steered
    parents = jnp.where(defensive, spare, main)
    share = jnp.where(alive, pairs * coverage / copies, 0.0)
    return Offspring(parents, log_copies[parents], defensive & (twin == 1), share[parents])
