"""The jump step of exact simulation.

Candidates arrive at a rate that bounds the total propensity, and each picks a reaction or none.
For a small network with constant rates the bound is the total itself, and this is Gillespie's
direct method. Rates that depend on time, and the table of a large network, make it thinning.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.network.structure import Structure
from mesokin.numerics import streams
from mesokin.simulation import table
from mesokin.simulation.lanes import Lanes, Mode, overrides_at, select
from mesokin.simulation.layout import Layout, layout_of
from mesokin.simulation.method import Method
from mesokin.simulation.model import Counts, Model
from mesokin.simulation.modes import halt, propensity_bounds, watch
from mesokin.simulation.score import accrue

# A negative propensity worth fewer firings than this over the whole span is rounding error.
_NEGLIGIBLE = 1e-6


@dataclasses.dataclass(frozen=True)
class Exact(Method):
    """Exact simulation, the default.

    Args:
        sparse: Whether to keep mass-action reactions in a table of bounds, whose cost per firing
            hardly grows with their number. By default, large networks do.
    """

    sparse: bool | None = None

    title: ClassVar[str] = "Exact simulation"
    fires_singly: ClassVar[bool] = True

    def layout(self, structure: Structure, halts: bool) -> Layout:
        return layout_of(structure, self.sparse, halts)

    def stepper(
        self, model: Model, lanes: Lanes, horizon: Float[Array, ""]
    ) -> Callable[[Lanes], Lanes]:
        sums = table.running_sums(model, lanes.memory) if model.layout.sparse else None
        return functools.partial(jump, model, sums, horizon)

    def fresh_memory(self, model: Model, lanes: Lanes) -> Any:
        return table.fresh_ceilings(jnp.asarray(lanes.counts)) if model.layout.sparse else None

    def renewed_memory(self, model: Model, lanes: Lanes) -> Any:
        if not model.layout.sparse:
            return None
        return table.raise_ceilings(model.layout, jnp.asarray(lanes.counts), lanes.memory)

    def service_cost(self, layout: Layout) -> float:
        return 2.0 + len(layout.tabled) / 30


def jump(model: Model, sums: table.Sums | None, horizon: Array, lanes: Lanes) -> Lanes:
    """Fire each lane's pending reaction, if it is due before the stop, and draw the next."""
    layout, active = model.layout, lanes.t < lanes.stop
    fired = jnp.where(active, lanes.reaction, layout.none)
    if lanes.score is not None:
        lanes = lanes._replace(
            score=select(active, accrue(model, lanes, lanes.t, fired), lanes.score)
        )
    lanes = lanes._replace(
        counts=_fire(layout, lanes.counts, fired),
        firings=lanes.firings + (fired != layout.none),
        stream=streams.skip(lanes.stream, 3, active),
    )
    if layout.sparse:
        ceilings, stale = table.review(
            layout, lanes.memory, jnp.asarray(lanes.counts), fired, active
        )
        lanes = halt(lanes._replace(memory=ceilings), stale)
    lanes = watch(model, lanes, active)
    t, reaction = _draw(model, sums, horizon, lanes)
    going = lanes.t < lanes.stop
    return lanes._replace(
        t=jnp.where(going, t, lanes.t), reaction=jnp.where(going, reaction, lanes.reaction)
    )


def _fire(layout: Layout, counts: Counts, fired: Int[Array, " lanes"]) -> Counts:
    if not isinstance(counts, tuple):
        return table.fire(layout, counts, fired)

    def change(row: np.ndarray) -> Any:
        total: Any = 0.0
        for amount in np.unique(row[row != 0]):
            causes = (fired == int(j) for j in np.nonzero(row == amount)[0])
            total = jnp.where(functools.reduce(operator.or_, causes), amount, total)
        return total

    rows = layout.structure.stoichiometry
    return tuple(n + change(row) if row.any() else n for n, row in zip(counts, rows, strict=True))


def _draw(
    model: Model, sums: table.Sums | None, horizon: Array, lanes: Lanes
) -> tuple[Float[Array, " lanes"], Int[Array, " lanes"]]:
    """The time and the reaction of each lane's next candidate."""
    layout, structure = model.layout, model.structure

    def running_sum(t: Array) -> tuple[list[Array], Array]:
        return model.per_lane(functools.partial(_running_sum, horizon), lanes.counts, lanes.mode, t)

    if structure.clocks:
        assert lanes.mode is not None
        window = (lanes.t, jnp.minimum(lanes.mode.until, horizon))
        bound = model.per_lane(propensity_bounds, lanes.counts, lanes.mode, *window).hi
    else:
        bound = running_sum(lanes.t)[0][-1]
    total = bound if sums is None else bound + sums.total
    t = lanes.t + streams.exponential(lanes.stream, 0) / total
    target = streams.uniform(lanes.stream, 1) * total

    # With rates that depend on time, the candidate's own time decides what fires.
    cumulative, valid = running_sum(t if structure.clocks else lanes.t)
    thinned = bool(structure.clocks) or layout.sparse
    passed = [
        (part <= target).astype(jnp.int32) for part in cumulative[1 : None if thinned else -1]
    ]
    reaction = sum(passed, jnp.zeros_like(lanes.reaction))
    if sums is not None:
        tabled = table.choose(
            model, sums, jnp.asarray(lanes.counts), jnp.maximum(target - bound, 0)
        )
        beyond = jnp.where(target >= bound, tabled, layout.none)
        reaction = jnp.where(reaction < len(layout.unrolled), reaction, beyond)
    if structure.varying:
        if structure.clocks:
            assert lanes.mode is not None
            now_valid = running_sum(lanes.t)[1]
            valid = now_valid & (valid | (t >= jnp.minimum(lanes.mode.until, horizon)))
        t = jnp.where(valid & (total < jnp.inf), t, jnp.nan)
    return t, reaction


def _running_sum(
    horizon: Array, model: Model, counts: Counts, mode: Mode | None, t: Array
) -> tuple[list[Array], Array]:
    """The running sum of the unrolled propensities from 0, and whether all are valid."""
    varying, valid = set(model.structure.varying), jnp.array(True)
    propensities = model.unrolled(counts, t, overrides_at(mode, t))
    for place, j in enumerate(model.layout.unrolled):
        if j in varying:
            valid &= propensities[place] * horizon >= -_NEGLIGIBLE
            propensities[place] = jnp.maximum(propensities[place], 0.0)
    return [jnp.zeros(()), *itertools.accumulate(propensities)], valid
