"""Resampling within each replica of a block: mostly as the guide says, and partly in spite of it.

A guide that underrates some states drops the paths in them and steers the others away. The route
through them is then missing from the estimate, and leaves no trace in its spread. So some lanes go
to parents that are drawn without asking the guide. They come in pairs: one ignores the guide in the
next stage too, and the other tries what the guide makes of such a state.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import ops
from jaxtyping import Array, Bool, Float, Int

from mesokin.rare.estimator.paths import Defence
from mesokin.rare.estimator.tally import grouped_logsumexp
from mesokin.rare.estimator.weights import Vector

Index = Int[Array, " lanes"]

# XLA sorts one array of integers several times faster than it finds the order of floats. So keys
# keep this many bits after the point, and are cut off at a size that no useful one reaches.
_KEY_BITS, _KEY_LIMIT = 16, 2.0**12


class Replicas(NamedTuple):
    """A block in which each run of `size` lanes is a replica of its own."""

    size: Int[Array, ""]
    alive: Bool[Array, " lanes"]

    @property
    def lanes(self) -> Index:
        return jnp.arange(len(self.alive))

    @property
    def number(self) -> Index:
        return self.lanes // self.size

    def total(self, values: Vector) -> Vector:
        """For each lane, the sum over its replica."""
        return ops.segment_sum(values, self.number, len(values))[self.number]

    def shares(self, logs: Vector, groups: Index) -> Vector:
        """Each lane's share of its group."""
        return jnp.where(self.alive, jnp.exp(logs - grouped_logsumexp(logs, groups)[groups]), 0.0)

    def order(self, keys: Vector) -> Index:
        """The lanes of each replica by their keys, with the dead ones last."""
        keys = jnp.where(self.alive, keys.clip(1 - _KEY_LIMIT, _KEY_LIMIT - 2), _KEY_LIMIT - 1)
        ranks = ((2 * _KEY_LIMIT * self.number + keys) * 2**_KEY_BITS).astype(int)
        return jnp.sort(ranks * len(keys) + self.lanes) % len(keys)

    def quantiles(self, order: Index, chances: Vector, points: Vector) -> Index:
        """The lane at each point from 0 to 1, with its replica's chances laid end to end."""
        first, ends = self.number * self.size, jnp.cumsum(chances[order])
        points += (ends - chances[order])[first]
        chosen = jnp.searchsorted(ends, points, side="right", method="scan_unrolled")
        last = first + jnp.maximum(self.total(self.alive.astype(int)) - 1, 0)
        return order[jnp.clip(chosen, first, last)]


def resample(
    log_importance: Vector,
    strata: Vector,
    coverage: Vector,
    size: Int[Array, ""],
    shares: tuple[Float[Array, ""], Float[Array, ""]],
    uniforms: Vector,
) -> tuple[Index, Vector, Defence]:
    """Each lane's parent, the log of that parent's expected number of copies, and the defence.

    Both kinds of parent are drawn systematically and in order, which adds the least noise.

    Args:
        log_importance: Of each lane's weight times h, by which most copies go.
        strata: How far each lane is from the event. Whole numbers tell the strata apart.
        coverage: What the defensive pairs go by.
        shares: That of the other copies which is divided equally among the occupied strata, and
            that of the lanes which goes to the pairs.
    """
    replicas = Replicas(size, log_importance > -jnp.inf)
    evenness, defence = shares
    by_stratum = replicas.order(strata)
    labels = 2 * _KEY_LIMIT * replicas.number + jnp.where(replicas.alive, jnp.round(strata), -1)
    changes = jnp.diff(labels[by_stratum], prepend=labels[by_stratum[0]]) != 0
    even = replicas.shares(log_importance, replicas.lanes.at[by_stratum].set(jnp.cumsum(changes)))
    chances = (1 - evenness) * replicas.shares(log_importance, replicas.number)
    chances += evenness * even / jnp.maximum(replicas.total(even), 1.0)
    coverage /= replicas.total(coverage) + 1e-300

    pairs = jnp.floor(defence * size / 2)
    singles = size - 2 * pairs
    copies = jnp.where(replicas.alive, singles * chances + 2 * pairs * coverage, 1.0)
    log_copies = jnp.log(copies)

    place = replicas.lanes % size
    first = replicas.lanes - place
    # The offset spans two lanes, so that each of the two kinds is a systematic sample by itself.
    turn = ((place - singles) / 2 + uniforms[first + 1]) / pairs % 1
    by_importance = replicas.order(log_importance - log_copies)
    parents = jnp.where(
        place < singles,
        replicas.quantiles(by_stratum, chances, (place + uniforms[first]) / singles),
        replicas.quantiles(by_importance, coverage, turn),
    )
    unbiased = (place >= singles) & ((place - singles) % 2 == 1)
    return parents, log_copies[parents], Defence(unbiased, (pairs * coverage / copies)[parents])
