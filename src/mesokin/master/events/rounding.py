"""Every way in which `process/rounding` can round what an event assigns, with its chance.

Counts that are rounded together have their running totals rounded by one uniform draw, so the
totals with the largest fractions go up first.
"""

import functools
from collections.abc import Collection
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from mesokin.master.events.rules import Rules
from mesokin.network.draws import is_draw
from mesokin.network.expression import Call, Expr
from mesokin.process.rounding import shares

# A total this close to a whole number, for its size, differs by rounding error alone.
_SAME_COUNT = 1e-13


class Group(NamedTuple):
    """Species that an event rounds together, and whether a parameter moves their new counts."""

    event: int
    species: tuple[int, ...]
    movable: bool


class Outcomes(NamedTuple):
    """Whole counts and their chances. Those that are `near` have a derivative but no chance."""

    counts: Float[Any, "outcomes states species"]
    chances: Float[Any, "outcomes states"]
    near: Bool[Any, "outcomes states"]

    @property
    def valid(self) -> Bool[Any, "outcomes states"]:
        """Whether all counts are in the range in which they are exact."""
        return ((self.counts >= 0) & (self.counts < 2.0**53)).all(axis=-1)


@functools.lru_cache(maxsize=128)
def groups_of(rules: Rules) -> tuple[Group, ...]:
    structure, groups = rules.structure, []
    numbers = {*structure.constants, *structure.inputs, *rules.registers, "t"}
    numbers.update(np.array(structure.species)[~structure.whole].tolist())
    for i, event in enumerate(rules.events):
        for places in shares(structure, event):
            values = [_undrawn(dict(event.assignments)[structure.species[k]]) for k in places]
            groups.append(Group(i, tuple(places), not numbers.isdisjoint(structure.reads(values))))
    return tuple(groups)


def _undrawn(expr: Expr) -> Expr:
    """Without its draws, whose arguments move chances and not counts."""
    if not isinstance(expr, Call):
        return expr
    return 0.0 if is_draw(expr) else Call(expr.op, tuple(map(_undrawn, expr.args)))


def is_whole(molecules: Any, xp: ModuleType) -> Any:
    return xp.isclose(molecules, xp.round(molecules), rtol=_SAME_COUNT, atol=_SAME_COUNT)


def outcomes(
    molecules: Float[Any, "states species"],
    chosen: Bool[Any, "states events"],
    groups: Collection[Group],
    xp: ModuleType,
) -> Outcomes:
    """The outcomes for each state's `chosen` event. Counts outside these `groups` must be whole."""
    certain = xp.ones((1, len(molecules)))
    found = plain = Outcomes(xp.round(molecules)[None], certain, certain == 0)
    for event in sorted({group.event for group in groups}):
        own, members = plain, [group for group in groups if group.event == event]
        for group in members:
            own = _combined(own, _rounded(molecules, group, xp))
        if movable := [group for group in members if group.movable]:
            own = _combined(own, _nudged(molecules, movable, xp))
        size, fires = max(len(own.chances), len(found.chances)), chosen[:, event]
        own, found = _padded(own, size, xp), _padded(found, size, xp)
        masks = (fires[:, None], fires, fires)
        found = Outcomes(*(xp.where(*parts) for parts in zip(masks, own, found, strict=True)))
    return found


def _totals(molecules: Any, group: Group, xp: ModuleType) -> tuple[Any, np.ndarray]:
    """The running totals, and what one more in each of them does to the counts."""
    places = np.eye(molecules.shape[1])[list(group.species)]
    totals = xp.cumsum(molecules[:, list(group.species)], axis=1)
    return totals, -np.diff(places, axis=0, append=0)


def _rounded(molecules: Any, group: Group, xp: ModuleType) -> Outcomes:
    """The changes from the nearest whole counts to each outcome for one group."""
    totals, steps = _totals(molecules, group, xp)
    whole = is_whole(totals, xp)
    below = xp.where(whole, xp.round(totals), xp.floor(totals))
    fractions = xp.where(whole, 0.0, totals - below).T
    cuts = xp.concatenate([xp.zeros_like(fractions[:1]), xp.sort(fractions, axis=0)])
    chances = xp.diff(cuts, axis=0, append=1.0)
    # Ranks keep equal fractions apart, as their derivatives need.
    ranks = xp.argsort(xp.argsort(fractions, axis=0, stable=True), axis=0).T
    up = ranks >= np.arange(len(cuts))[:, None, None]
    nearest = _totals(xp.round(molecules), group, xp)[0]
    tied = (chances == 0) & (cuts > 0) & group.movable
    return Outcomes((below + up - nearest) @ steps, chances, tied)


def _nudged(molecules: Any, groups: list[Group], xp: ModuleType) -> Outcomes:
    """No change, but with the derivative of the totals that are whole.

    A distribution has a corner there. It gets the mean of the slopes on its two sides, as `max`
    does, or the one slope that leaves no count negative.
    """
    parts = [_totals(molecules, group, xp) for group in groups]
    totals = xp.concatenate([part[0] for part in parts], axis=1).T
    steps = np.concatenate([part[1] for part in parts])[:, None]
    sides = xp.stack([(molecules + s * steps > -_SAME_COUNT).all(axis=-1) for s in (1, -1)])
    near = sides & is_whole(totals, xp)
    motion = totals - (totals if xp is np else lax.stop_gradient(totals))
    chances = near * xp.stack([motion, -motion]) / xp.maximum(near.sum(axis=0), 1)
    chances, near = (x.reshape(-1, len(molecules)) for x in (chances, near))
    return Outcomes(
        np.concatenate([0 * steps[:1], steps, -steps]),
        xp.concatenate([1 - chances.sum(axis=0)[None], chances]),
        xp.concatenate([xp.zeros_like(near[:1]), near]),
    )


def _combined(first: Outcomes, second: Outcomes) -> Outcomes:
    """Every outcome of the first, changed by every one of the second."""
    chances = first.chances[:, None] * second.chances
    near = first.near[:, None] & (second.chances > 0) | (first.chances > 0)[:, None] & second.near
    parts = (first.counts[:, None] + second.counts, chances, near)
    return Outcomes(*(x.reshape(-1, *x.shape[2:]) for x in parts))


def _padded(found: Outcomes, size: int, xp: ModuleType) -> Outcomes:
    more = [(0, size - len(found.chances)), (0, 0), (0, 0)]
    return Outcomes(*(xp.pad(x, more[: x.ndim]) for x in found))
