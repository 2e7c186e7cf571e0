"""The jump step of exact simulation.

Candidates arrive at a rate that bounds the total propensity, and each picks a reaction or none.
For a small network with constant rates the bound is the total itself, and this is Gillespie's
direct method. Rates that depend on time, and the table of a large network, make it thinning.
"""

import dataclasses
import functools
import itertools
import math
import operator
from typing import Any, ClassVar, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.network.structure import Structure
from mesokin.numerics import streams
from mesokin.numerics.streams import Stream
from mesokin.simulation.engine.discontinuities import halt, propensity_bounds, watch
from mesokin.simulation.engine.lanes import Lanes, Segment, select, state_of
from mesokin.simulation.engine.layout import ReactionLayout, layout_of
from mesokin.simulation.engine.model import NEGLIGIBLE_FIRINGS, Counts, JumpModel
from mesokin.simulation.engine.score import accrue
from mesokin.simulation.engine.simulator import Simulator
from mesokin.simulation.exact import rejection

# The random numbers of one step: for its time and reaction, and for the score.
_WORDS = 2


class Bias(Protocol):
    """The hook for weighted simulation, on a layout that is not sparse."""

    def added(
        self, model: JumpModel, lanes: Lanes, horizon: Array
    ) -> Float[Array, "reactions lanes"]:
        """What to add to each propensity until the next candidate."""
        ...

    def weigh(self, model: JumpModel, lanes: Lanes, added: Array, t: Array, reaction: Array) -> Any:
        """`memory.weight` once the candidate is drawn, with the lanes as they were before it."""
        ...


@dataclasses.dataclass(frozen=True)
class Exact(Simulator):
    """Exact simulation, the default.

    Args:
        sparse: Whether to keep mass-action reactions in a table of bounds, whose cost per firing
            hardly grows with their number. By default, large networks do.
    """

    sparse: bool | None = None

    title: ClassVar[str] = "Exact simulation"
    fires_singly: ClassVar[bool] = True

    def layout(self, structure: Structure, halts: bool) -> ReactionLayout:
        return layout_of(structure, self.sparse, halts)

    def run(
        self,
        model: JumpModel,
        lanes: Lanes,
        horizon: Float[Array, ""],
        steps: int | Int[Array, ""],
        bias: Bias | None = None,
    ) -> Lanes:
        layout, due = model.layout, lanes.t < lanes.stop
        sums = rejection.running_sums(model, lanes.memory.ceilings) if layout.sparse else None
        # Inside the loop a reaction that is not due yet is held as its complement, a negative
        # number. One array then tells each species all it needs, which is a third faster.
        start = lanes._replace(reaction=jnp.where(due, lanes.reaction, ~lanes.reaction))
        end = lax.fori_loop(0, steps, lambda _, x: jump(model, sums, horizon, x, bias), start)
        if not layout.thinned:
            # Every step but a run's first fired something, and the stream has counted them.
            taken = streams.distance(end.stream, start.stream) // _WORDS
            end = end._replace(firings=end.firings + taken - (start.reaction == layout.none))
        return end._replace(reaction=jnp.maximum(end.reaction, ~end.reaction))

    def fresh_memory(self, model: JumpModel, lanes: Lanes) -> Any:
        ceilings = rejection.fresh_ceilings(lanes.counts) if model.layout.sparse else None
        return _Memory(lanes.stream, ceilings)

    def renewed_memory(self, model: JumpModel, lanes: Lanes) -> Any:
        if not model.layout.sparse:
            return lanes.memory
        ceilings = rejection.raise_ceilings(model.layout, lanes.counts, lanes.memory.ceilings)
        return lanes.memory._replace(ceilings=ceilings)

    def service_cost(self, layout: ReactionLayout) -> float:
        return 3.0 + len(layout.tabled) / 30


class _Memory(NamedTuple):
    # No later step reads the random bits. Keeping them makes XLA compute them once, in a short
    # loop of their own, where it would otherwise repeat them at the head of two long ones.
    bits: Stream
    ceilings: rejection.Ceilings | None
    weight: Any = None


def jump(
    model: JumpModel, sums: rejection.Sums | None, horizon: Array, lanes: Lanes, bias: Bias | None
) -> Lanes:
    """Fire each lane's pending reaction, if it is due, and draw the next."""
    layout, active = model.layout, lanes.reaction >= 0
    fired = jnp.where(active, lanes.reaction, layout.none)
    if lanes.score is not None:
        score = select(active, accrue(model, lanes, lanes.t, fired), lanes.score)
        lanes = lanes._replace(score=score)
    if layout.thinned:
        lanes = lanes._replace(firings=lanes.firings + (fired != layout.none))
    lanes = lanes._replace(stream=streams.skip(lanes.stream, _WORDS, active))
    if not layout.sparse:
        lanes = lanes._replace(counts=_fire(layout, lanes.counts, lanes.reaction))
    else:
        counts = rejection.fire(layout, lanes.counts, fired)
        ceilings, stale = rejection.review(layout, lanes.memory.ceilings, counts, fired, active)
        lanes = halt(
            lanes._replace(counts=counts, memory=lanes.memory._replace(ceilings=ceilings)), stale
        )
    lanes = watch(model, lanes, fired != layout.none)

    lanes = lanes._replace(memory=lanes.memory._replace(bits=streams.bits(lanes.stream)))
    added = None if bias is None else bias.added(model, lanes, horizon)
    t, reaction = _draw(model, sums, horizon, lanes, added)
    if bias is not None and added is not None:
        weight = bias.weigh(model, lanes, added, t, reaction)
        lanes = lanes._replace(memory=lanes.memory._replace(weight=weight))
    t = jnp.where(active if lanes.segment is None else active & ~lanes.segment.halted, t, lanes.t)
    reaction = jnp.where(t < lanes.stop, reaction, ~reaction)
    return lanes._replace(t=t, reaction=jnp.where(active, reaction, lanes.reaction))


def _fire(layout: ReactionLayout, counts: Counts, fired: Int[Array, " lanes"]) -> Counts:
    """The counts after each lane's reaction, in one pass with no gather.

    For each amount of change, a species has a word with one bit for each of 64 reactions. Shifting
    the word by the reaction's number brings that bit to the sign; a shift out of range gives 0.
    """
    stoichiometry, change = layout.structure.stoichiometry, jnp.zeros_like(counts)
    for amount in np.unique(stoichiometry[stoichiometry != 0]):
        causes = np.pad(stoichiometry == amount, ((0, 0), (0, -layout.none % 64)))
        words = np.packbits(causes, axis=1).view(">i8").astype(np.int64)
        shifted = (
            lax.shift_left(*jnp.broadcast_arrays(word[:, None], fired - 64 * i))
            for i, word in enumerate(words.T)
            if word.any()
        )
        change = jnp.where(functools.reduce(operator.or_, shifted) < 0, amount, change)
    return counts + change


def _draw(
    model: JumpModel, sums: rejection.Sums | None, horizon: Array, lanes: Lanes, added: Array | None
) -> tuple[Float[Array, " lanes"], Int[Array, " lanes"]]:
    """The time and the reaction of each lane's next candidate."""
    layout, structure = model.layout, model.structure

    def running_sum(t: Array) -> tuple[list[Array], Array]:
        one = functools.partial(_running_sum, horizon)
        return model.per_lane(one, lanes.counts, lanes.segment, t, added)

    if structure.clocks:
        assert lanes.segment is not None
        window = (lanes.t, jnp.minimum(lanes.segment.until, horizon))
        bound = model.per_lane(propensity_bounds, lanes.counts, lanes.segment, *window).hi
        bound = bound if added is None else bound + added.sum(axis=0)
    else:
        bound = running_sum(lanes.t)[0][-1]
    total = bound if sums is None else bound + sums.total
    waiting, choice = streams.uniform_pair(lanes.memory.bits)
    t, target = lanes.t - streams.log(waiting) / total, choice * total

    # With rates that depend on time, the candidate's own time decides what fires.
    cumulative, valid = running_sum(t if structure.clocks else lanes.t)
    ends = cumulative[1:] if layout.thinned else cumulative[1:-1]
    passed = [(end <= target).astype(int) for end in ends]
    reaction = sum(passed, jnp.zeros_like(lanes.reaction))
    if sums is not None:
        tabled = rejection.choose(model, sums, lanes.counts, jnp.maximum(target - bound, 0))
        beyond = jnp.where(target >= bound, tabled, layout.none)
        reaction = jnp.where(reaction < len(layout.unrolled), reaction, beyond)
    if structure.varying:
        if structure.clocks:
            assert lanes.segment is not None
            now_valid = running_sum(lanes.t)[1]
            valid = now_valid & (valid | (t >= jnp.minimum(lanes.segment.until, horizon)))
        t = jnp.where(valid & (total < jnp.inf), t, jnp.nan)
    return t, reaction


def _running_sum(
    horizon: Array,
    model: JumpModel,
    counts: Counts,
    segment: Segment | None,
    t: Array,
    added: Array | None,
) -> tuple[list[Array], Array]:
    """The running sum of the unrolled propensities from 0, and whether all are valid."""
    varying, valid = set(model.structure.varying), jnp.array(True)
    propensities = model.unrolled(state_of(counts, t, segment))
    for place, j in enumerate(model.layout.unrolled):
        if j in varying:
            valid &= propensities[place] * jnp.abs(horizon) >= -NEGLIGIBLE_FIRINGS
            propensities[place] = jnp.maximum(propensities[place], 0.0)
    if added is not None:
        propensities = [a + more for a, more in zip(propensities, added, strict=True)]
    # Summing in groups keeps the chain of dependent additions short, and it limits the speed.
    sums, size = [jnp.zeros(())], max(4, math.isqrt(len(propensities)))
    for first in range(0, len(propensities), size):
        before, within = sums[-1], itertools.accumulate(propensities[first : first + size])
        sums += [before + part if first else part for part in within]
    return sums, valid
