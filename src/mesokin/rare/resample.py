"""Resampling within each replica of a block of lanes."""

import jax.numpy as jnp
from jax import ops
from jaxtyping import Array, Float, Int

from mesokin.rare.guide import RUNGS

Vector = Float[Array, " lanes"]
Index = Int[Array, " lanes"]


def replica_logsumexp(logs: Vector, replica: Index) -> Vector:
    """The log of the sum over each replica, by its number."""
    top = ops.segment_max(logs, replica, len(logs))
    top = jnp.where(top > -jnp.inf, top, 0.0)
    return top + jnp.log(ops.segment_sum(jnp.exp(logs - top[replica]), replica, len(logs)))


def resample(
    log_worth: Vector, rungs: Vector, size: Int[Array, ""], evenness: Array, uniforms: Vector
) -> tuple[Index, Vector]:
    """Each lane's parent, and the log of that parent's expected number of copies.

    Each run of `size` lanes is a replica of its own. Most copies go by worth, and a share
    `evenness` is divided equally among the occupied rungs, in case the worth is misjudged.
    Drawing them systematically, in the order of the rungs, adds the least noise.
    """
    lanes = jnp.arange(len(rungs))
    replica, alive = lanes // size, log_worth > -jnp.inf
    rungs = jnp.where(alive, rungs, RUNGS)
    order = jnp.argsort(replica * (RUNGS + 2.0) + rungs)
    log_worth, alive = log_worth[order], alive[order]
    label = replica * (RUNGS + 2) + jnp.round(rungs[order]).astype(int)
    rung = jnp.cumsum(jnp.diff(label, prepend=label[0]) != 0)

    def shares(groups: Index) -> Vector:
        within = jnp.exp(log_worth - replica_logsumexp(log_worth, groups)[groups])
        return jnp.where(alive, within, 0.0)

    def total(x: Vector) -> Vector:
        return ops.segment_sum(x, replica, len(x))[replica]

    even = shares(rung)
    chances = (1 - evenness) * shares(replica) + evenness * even / jnp.maximum(total(even), 1.0)
    first, ends = replica * size, jnp.cumsum(chances)
    points = (ends - chances)[first] + (lanes - first + uniforms[first]) / size
    living = total(alive.astype(int))
    chosen = jnp.searchsorted(ends, points, side="right", method="scan_unrolled")
    chosen = jnp.clip(chosen, first, first + jnp.maximum(living - 1, 0))
    return order[chosen], jnp.where(living > 0, jnp.log(size * chances[chosen]), 0.0)
