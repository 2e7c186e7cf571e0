"""The sparse method: rejection against a table of propensity bounds.

Each species has a ceiling a little above its count and, if laws are in the table, a floor below.
Within those brackets each propensity has a bound, so a candidate can be drawn from the running sum
of the bounds and accepted with the ratio of the two (after Thanh, Priami and Zunino's rejection
SSA). A firing then touches only its own species, however many reactions depend on them. The table
is rebuilt when a count leaves its brackets or too many candidates are rejected, which is rare
enough to cost O(1) a firing.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.numerics.interval import enclose
from mesokin.numerics.sparse import with_entry
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.model import NEGLIGIBLE_FIRINGS, JumpModel, times
from mesokin.simulation.exact.search import Index, Place, Sums, Vector, look_up, pick

Matrix = Float[Array, "species lanes"]
Reactions = Int[Array, " lanes"]
Mask = Bool[Array, " lanes"]

# With this headroom no count has any room, so the bounds are the propensities themselves.
_LEAST_HEADROOM = 1e-16


class Brackets(NamedTuple):
    """A lane's brackets, how generous they are, and the rejections that it may still afford."""

    floors: Matrix | None
    ceilings: Matrix
    headroom: Vector
    credit: Vector


def _allowance(layout: ReactionLayout) -> float:
    """The rejections that cost about as much as a rebuild."""
    laws = sum(len(form.reactions) for form in layout.forms)
    return 16 + len(layout.tabled) / 16 + laws


def fresh_brackets(layout: ReactionLayout, counts: Matrix) -> Brackets:
    floors = counts if layout.forms else None
    return Brackets(floors, counts, jnp.ones(counts.shape[1]), jnp.zeros(counts.shape[1]))


def renewed_brackets(layout: ReactionLayout, counts: Matrix, old: Brackets) -> Brackets:
    """Brackets for the present counts: tighter if the old ones wasted candidates, else looser."""
    headroom = jnp.where(old.credit < 0, old.headroom / 2, jnp.minimum(1.25 * old.headroom, 1.0))
    headroom = jnp.maximum(headroom, _LEAST_HEADROOM)
    room = jnp.floor(headroom * (4 + 2 * _rough_root(counts) + counts / 16))
    room = jnp.where(layout.whole[:, None], room, 0.0)
    floors = None
    if layout.forms:
        in_a_law = np.zeros((len(counts), 1), bool)
        for form in layout.forms:
            in_a_law[form.species] = True
        floors = jnp.where(in_a_law, counts - jnp.minimum(room, counts), -jnp.inf)
    return Brackets(floors, counts + room, headroom, jnp.full_like(headroom, _allowance(layout)))


def _rough_root(x: Array) -> Array:
    """√x to 6%, by halving the exponent. The real one would be a third of a rebuild's time."""
    halved = (lax.bitcast_convert_type(x, np.uint64) >> 1) + np.uint64(1023 << 51)
    return lax.bitcast_convert_type(halved, np.float64)


def bounds(model: JumpModel, brackets: Brackets, horizon: Array) -> Float[Array, "tabled lanes"]:
    """Those on the propensities. NaN where a law may be negative or infinite in the brackets."""
    combinations = model.table_combinations(brackets.ceilings)
    if brackets.floors is None:
        return combinations

    def laws(model: JumpModel, floors: Array, ceilings: Array) -> tuple[Array, Array]:
        return enclose(model.table_laws, floors, ceilings).bounds

    lo, hi = (times(combinations, x) for x in model.per_lane(laws, *brackets[:2]))
    valid = (lo * jnp.abs(horizon) >= -NEGLIGIBLE_FIRINGS) & (hi < jnp.inf)
    return jnp.where(valid, jnp.maximum(hi, 0.0), jnp.nan)


def choose(
    model: JumpModel, counts: Matrix, place: Place
) -> tuple[Reactions, Mask, Bool[ArrayLike, "*lanes"]]:
    """The reaction there, whether its true propensity reaches that far, and if that is valid."""
    layout, (row, rest) = model.layout, place
    real = row < len(layout.tabled)
    row = jnp.minimum(row, len(layout.tabled) - 1)
    propensity = _combinations(model, counts, row)
    if layout.forms:
        propensity = times(propensity, _law(model, counts, row))
    valid = ~jnp.isnan(propensity) if layout.forms else True
    return (row + len(layout.unrolled)).astype(int), real & (rest < propensity), valid


def _own(model: JumpModel, numbers: Array, row: Index) -> Vector:
    """Each lane's entry of some of the model's numbers."""
    return pick(numbers, row) if model.varied else look_up(numbers, row)


def _combinations(model: JumpModel, counts: Matrix, row: Index) -> Vector:
    """`table_combinations`, in one row for each lane."""
    factors, offsets, changed, _, needed = (
        x[model.layout.tabled].T for x in model.structure.tables
    )
    product = _own(model, model.numbers.table_scales, row)
    for column, offset in zip(factors.astype(np.uint32), offsets, strict=True):
        species = look_up(column, row)
        factor = pick(counts, jnp.minimum(species, len(counts) - 1))
        factor = jnp.maximum(factor - look_up(offset, row), 0) if offset.any() else factor
        product *= jnp.where(species < len(counts), factor, 1.0)
    for column, least in zip((changed * (needed > 0)).astype(np.uint32), needed, strict=True):
        if least.any():
            least = look_up(np.where(least, least, -np.inf), row)
            product = jnp.where(pick(counts, look_up(column, row)) < least, 0.0, product)
    return product


def _law(model: JumpModel, counts: Matrix, row: Index) -> Vector:
    """`table_laws`, in one row for each lane."""
    forms, numbers = model.layout.forms, model.numbers
    assert numbers.all_sizes is not None
    law = jnp.ones(len(row))
    first = len(model.layout.tabled) - sum(len(form.reactions) for form in forms)
    for form, constants in zip(forms, numbers.form_constants, strict=True):
        member = jnp.clip(row, first, first + len(form.reactions) - 1) - first
        species = [look_up(column, member) for column in form.species.astype(np.uint32)]
        values = [pick(counts, i) / _own(model, numbers.all_sizes, i) for i in species]
        own = form.value(values, [_own(model, column, member) for column in constants])
        law, first = jnp.where(row >= first, own, law), first + len(form.reactions)
    return law


@functools.lru_cache(maxsize=128)
def _changes(layout: ReactionLayout) -> tuple[np.ndarray, np.ndarray]:
    """The species and changes of each reaction, gains first, with a last row for none."""
    tables = layout.structure.tables
    changed, change = tables.changed[layout.order], tables.change[layout.order]
    order = np.argsort(-change, axis=1, kind="stable")
    changed, change = (np.take_along_axis(x, order, axis=1) for x in (changed, change))
    # Padding is a change of zero in a species of the reaction's own, or all would wait for one.
    own = np.where(change, changed, 0).max(axis=1, keepdims=True, initial=0)
    changed, change = (
        np.pad(x, ((0, 1), (0, 0))) for x in (np.where(change, changed, own), change)
    )
    return changed.astype(np.uint32), change


def fire(layout: ReactionLayout, counts: Matrix, candidate: Reactions, fires: Mask) -> Matrix:
    """The counts after each lane's candidate, if it fires.

    Which counts are written does not depend on that, so the CPU can go on before it is known.
    """
    species, steps = (look_up(table, candidate.astype(np.uint32)) for table in _changes(layout))
    steps, lanes = steps * fires[:, None], counts.shape[1]
    if lanes == 1:
        for i, step in zip(species.T, steps.T, strict=True):
            counts = with_entry(counts, i.reshape(()), pick(counts, i) + step)
        return counts
    places = species * lanes + np.arange(lanes, dtype=np.uint32)[:, None]
    flat = counts.ravel().at[places.ravel()]
    return flat.add(steps.ravel(), mode="promise_in_bounds", wrap_negative_indices=False).reshape(
        counts.shape
    )


def review(
    layout: ReactionLayout,
    brackets: Brackets,
    sums: Sums,
    counts: Matrix,
    candidate: Reactions,
    fired: Mask,
    active: Mask,
) -> tuple[Brackets, Mask]:
    """Account for a candidate, and say which lanes need new brackets."""
    changed, change = _changes(layout)
    gain = jnp.where(fired, 1.0, -1.0)
    credit = jnp.minimum(brackets.credit + jnp.where(active, gain, 0.0), _allowance(layout))
    if layout.forms:
        credit = jnp.where(active & jnp.isnan(sums.total), -1.0, credit)
    stale = credit < 0
    moved = look_up(changed, candidate.astype(np.uint32))
    for species, steps in zip(moved.T, change.T, strict=True):
        if (steps > 0).any():
            stale |= pick(counts, species) > pick(brackets.ceilings, species)
        if brackets.floors is not None and (steps < 0).any():
            stale |= pick(counts, species) < pick(brackets.floors, species)
    structure = layout.structure
    for name in {name: None for r in structure.reactions if r.sizes for name in r.changed}:
        i = structure.index[name]
        stale |= counts[i] > brackets.ceilings[i]
        if brackets.floors is not None:
            stale |= counts[i] < brackets.floors[i]
    return brackets._replace(credit=credit), active & stale


def is_invalid(brackets: Brackets, sums: Sums) -> Mask:
    """Whether a law has no valid bounds though they are as tight as can be."""
    return jnp.isnan(sums.total) & (brackets.headroom <= _LEAST_HEADROOM)
