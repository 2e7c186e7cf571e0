"""The running sum of a table of weights in each lane, and the search in it for a random target.

A block of one lane reads single numbers, which the CPU compiles to a scalar loop.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

from mesokin.numerics.padding import rounded_up
from mesokin.numerics.sparse import entry

Vector = Float[Array, " lanes"]
# Unsigned, so that XLA checks one end of the range and not two.
Index = UInt32[Array, " lanes"]


class Place(NamedTuple):
    """The row in whose weight a target falls, and how far in. It can be a row of the padding."""

    row: Index
    rest: Vector


class Sums(NamedTuple):
    """A running sum in two levels, each padded to a power of two."""

    before_group: Float[Array, "groups lanes"]
    within_group: Float[Array, "members groups lanes"]
    total: Vector


def running_sums(weights: Float[Array, "rows lanes"]) -> Sums:
    """Two levels make it √rows vector additions, not one for each row."""
    members = 2 ** math.ceil(math.log2(len(weights)) / 2)
    groups = -(-len(weights) // members)
    padded = lax.pad(weights, 0.0, [(0, members * groups - len(weights), 0), (0, 0, 0)])
    group_totals, within = _sum_before(padded.reshape(members, groups, -1))
    total, before = _sum_before(group_totals)
    before = lax.pad(before, np.inf, [(0, rounded_up(groups) - groups, 0), (0, 0, 0)])
    return Sums(before, within, total)


def _sum_before(terms: Array) -> tuple[Array, Array]:
    return lax.scan(lambda total, term: (total + term, total), jnp.zeros(terms.shape[1:]), terms)


def locate(sums: Sums, target: Vector) -> Place:
    """Where each lane's target falls; or each of many, in the sums of a lone lane."""
    groups, first = sums.within_group.shape[1], jnp.zeros(len(target), np.uint32)
    group, rest = _search(sums.before_group[:, None], first, target)
    return _search(sums.within_group, jnp.minimum(group, groups - 1), rest)


def _search(table: Float[Array, "size columns lanes"], column: Index, target: Vector) -> Place:
    """The last entry of a column that is not above `target`, as a flat row."""
    size, columns, _ = table.shape

    # Unrolled, each level would repeat all the earlier ones; a `where` would become a branch.
    def halve(level: Array, row: Index) -> Index:
        step = np.uint32(columns * size) >> (level + 1).astype(np.uint32)
        return row + step * (pick(table, row + step) <= target)

    row = lax.fori_loop(0, size.bit_length() - 1, halve, column)
    return Place(row, target - pick(table, row))


def pick(table: Float[Array, "*rows lanes"], row: Index) -> Vector:
    """From each lane's column of `table`, the entry in that lane's row."""
    lanes = table.shape[-1]
    if lanes == 1:
        return look_up(table.reshape(-1), row)
    return look_up(table.ravel(), row * lanes + np.arange(lanes, dtype=np.uint32))


def look_up(table: np.ndarray | Array, row: Index) -> Array:
    """Each lane's row of a table that all share."""
    if len(row) == 1:
        return entry(table, row.reshape(()))[None]  # pyright: ignore[reportArgumentType]
    return jnp.asarray(table).at[row].get(mode="promise_in_bounds", wrap_negative_indices=False)
