"""The sparse method: rejection against a table of propensity bounds.

Each species has a ceiling a little above its count. The propensities at the ceilings bound the
true ones, so a candidate can be drawn from their running sum by binary search and accepted with
the ratio of the two (after Thanh, Priami and Zunino's rejection SSA). A firing then touches only
its own species, however many reactions depend on them. The table is rebuilt when a count passes
its ceiling or too many candidates are rejected, which is rare enough to cost O(1) a firing.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.model import JumpModel

Matrix = Float[Array, "species lanes"]
Vector = Float[Array, " lanes"]
Index = Int[Array, " lanes"]


class Ceilings(NamedTuple):
    """A lane's ceilings, how generous they are, and the rejections that it may still afford."""

    counts: Matrix
    headroom: Vector
    credit: Vector


class Sums(NamedTuple):
    """The running sum of the bounds in two levels, each padded to a power of two."""

    before_group: Float[Array, "groups lanes"]
    within_group: Float[Array, "members groups lanes"]
    total: Vector


def _allowance(layout: ReactionLayout) -> float:
    """The rejections that cost about as much as a rebuild."""
    return 16 + len(layout.tabled) / 16


def fresh_ceilings(counts: Matrix) -> Ceilings:
    return Ceilings(counts, jnp.ones(counts.shape[1]), jnp.zeros(counts.shape[1]))


def raise_ceilings(layout: ReactionLayout, counts: Matrix, old: Ceilings) -> Ceilings:
    """Ceilings for the present counts: tighter if the old ones wasted candidates, else looser."""
    headroom = jnp.where(old.credit < 0, old.headroom / 2, jnp.minimum(1.25 * old.headroom, 1.0))
    headroom = jnp.maximum(headroom, 1e-12)
    room = jnp.floor(headroom * (4 + 2 * jnp.sqrt(counts) + counts / 16))
    ceilings = jnp.where(layout.whole[:, None], counts + room, counts)
    return Ceilings(ceilings, headroom, jnp.full_like(headroom, _allowance(layout)))


def running_sums(model: JumpModel, ceilings: Ceilings) -> Sums:
    """Sum the bounds. Two levels make it √reactions vector additions, not one per reaction."""
    bounds = model.tabled(ceilings.counts)
    members = 2 ** math.ceil(math.log2(len(bounds)) / 2)
    groups = -(-len(bounds) // members)
    padded = jnp.pad(bounds, ((0, members * groups - len(bounds)), (0, 0)))
    group_totals, within = _sum_before(padded.reshape(members, groups, -1))
    total, before = _sum_before(group_totals)
    spare = 2 ** math.ceil(math.log2(groups)) - groups
    return Sums(jnp.pad(before, ((0, spare), (0, 0)), constant_values=jnp.inf), within, total)


def _sum_before(terms: Array) -> tuple[Array, Array]:
    return lax.scan(lambda total, term: (total + term, total), jnp.zeros_like(terms[0]), terms)


def _pick(table: Array, row: Index) -> Vector:
    """From each lane's column of `table`, the entry in that lane's row."""
    lanes = table.shape[-1]
    return (
        table.ravel()
        .at[row * lanes + np.arange(lanes, dtype=np.int32)]
        .get(mode="promise_in_bounds", wrap_negative_indices=False)
    )


def _look_up(table: np.ndarray | Array, row: Index) -> Array:
    return (
        jnp.asarray(table)
        .at[row.astype(jnp.int32)]
        .get(mode="promise_in_bounds", wrap_negative_indices=False)
    )


def _search(
    table: Array, first: Index, stride: int, size: int, target: Vector
) -> tuple[Index, Vector]:
    """The last of `size` rows, `stride` apart, that is not above `target`; and what is left."""

    # Unrolled, each level would repeat all the earlier ones; a `where` would become a branch.
    def halve(level: Array, row: Index) -> Index:
        step = jnp.int32(stride * size) >> jnp.int32(level + 1)
        return row + step * (_pick(table, row + step) <= target)

    row = lax.fori_loop(0, size.bit_length() - 1, halve, first)
    return row, target - _pick(table, row)


def choose(model: JumpModel, sums: Sums, counts: Matrix, target: Vector) -> Index:
    """The reaction at `target` in the running sum, or none if its true propensity falls short."""
    layout, tables = model.layout, model.structure.tables
    members, groups, lanes = sums.within_group.shape
    group, rest = _search(
        sums.before_group, jnp.zeros(lanes, jnp.int32), 1, len(sums.before_group), target
    )
    row, rest = _search(sums.within_group, jnp.minimum(group, groups - 1), groups, members, rest)
    real = row < len(layout.tabled)
    row = jnp.where(real, row, 0)
    scales = model.numbers.table_scales
    propensity = _pick(scales, row) if model.varied else _look_up(scales, row)
    for column, offset in zip(
        tables.factors[layout.tabled].T, tables.offsets[layout.tabled].T, strict=True
    ):
        species = _look_up(column, row)
        factor = _pick(counts, jnp.minimum(species, len(counts) - 1))
        factor = jnp.maximum(factor - _look_up(offset, row), 0) if offset.any() else factor
        propensity *= jnp.where(species < len(counts), factor, 1.0)
    return jnp.where(real & (rest < propensity), row + len(layout.unrolled), layout.none)


def _changes(layout: ReactionLayout) -> tuple[np.ndarray, np.ndarray]:
    """The species and changes of each reaction, gains first, with a last row for none."""
    tables = layout.structure.tables
    changed, change = tables.changed[layout.order], tables.change[layout.order]
    order = np.argsort(-change, axis=1, kind="stable")
    # Padding becomes a change of zero in the first species.
    columns = (np.take_along_axis(x, order, axis=1) for x in (changed * (change != 0), change))
    changed, change = (np.pad(x, ((0, 1), (0, 0))) for x in columns)
    return changed, change


def fire(layout: ReactionLayout, counts: Matrix, reaction: Index) -> Matrix:
    """The counts after each lane's reaction."""
    changed, change = _changes(layout)
    lanes = counts.shape[1]
    places = _look_up(changed, reaction) * lanes + np.arange(lanes, dtype=np.int32)[:, None]
    flat = counts.ravel().at[places.ravel()]
    steps = _look_up(change, reaction).ravel()
    return flat.add(steps, mode="promise_in_bounds", wrap_negative_indices=False).reshape(
        counts.shape
    )


def review(
    layout: ReactionLayout,
    ceilings: Ceilings,
    counts: Matrix,
    reaction: Index,
    active: Bool[Array, " lanes"],
) -> tuple[Ceilings, Bool[Array, " lanes"]]:
    """Account for a candidate, and say which lanes need new ceilings."""
    changed, change = _changes(layout)
    gain = jnp.where(reaction == layout.none, -1.0, 1.0)
    credit = jnp.minimum(ceilings.credit + jnp.where(active, gain, 0.0), _allowance(layout))
    stale = credit < 0
    for column in changed.T[(change > 0).any(axis=0)]:
        species = _look_up(column, reaction)
        stale |= _pick(counts, species) > _pick(ceilings.counts, species)
    return ceilings._replace(credit=credit), active & stale
