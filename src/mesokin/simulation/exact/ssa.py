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
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.network.structure import Structure
from mesokin.numerics import streams
from mesokin.numerics.padding import rounded_up
from mesokin.numerics.sparse import entry
from mesokin.numerics.streams import Stream
from mesokin.process import events
from mesokin.process.arguments import as_count
from mesokin.process.status import Status
from mesokin.simulation.engine import pair
from mesokin.simulation.engine.aftermath import aftermath
from mesokin.simulation.engine.discontinuities import halt, propensity_bounds, watch, watch_rules
from mesokin.simulation.engine.lanes import Lanes, Segment, select, state_of
from mesokin.simulation.engine.layout import ReactionLayout, layout_of
from mesokin.simulation.engine.model import NEGLIGIBLE_FIRINGS, Counts, JumpModel
from mesokin.simulation.engine.score import accrue
from mesokin.simulation.engine.simulator import Simulator
from mesokin.simulation.engine.steps import or_completion
from mesokin.simulation.exact import rejection
from mesokin.simulation.exact.paired import draw_together
from mesokin.simulation.exact.search import Place, Sums, locate, running_sums

# The random numbers of one step: for its time and reaction, and for the score.
_WORDS = 2
# The candidates that a lone lane draws at once. Those left when it stops are wasted.
_DRAWN_AHEAD = 64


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
        sparse: Whether to keep mass action, and laws that share a form, in a table of bounds,
            whose cost per firing hardly grows with their number. By default, large networks do.
        queue: How many copies of a delayed step can be under way in one run. A plain call makes
            more room if it needs to; under a transform the runs fail. No run depends on it.
        control_variates: Whether gradients use them. Without, they are plain likelihood ratios,
            which compile sooner and are far noisier.
    """

    sparse: bool | None = None
    queue: int = dataclasses.field(default=4095, kw_only=True)
    control_variates: bool = dataclasses.field(default=True, kw_only=True)

    title: ClassVar[str] = "Exact simulation"
    fires_singly: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "queue", as_count(self.queue, "queue"))

    def layout(self, structure: Structure, halts: bool) -> ReactionLayout:
        grouped, room = self.sparse is not False, rounded_up(self.queue + 1)
        return layout_of(structure, self.sparse, halts, groups_laws=grouped, room=room)

    def run(
        self,
        model: JumpModel,
        lanes: Lanes,
        horizon: Float[Array, ""],
        steps: int | Int[Array, ""],
        bias: Bias | None = None,
    ) -> Lanes:
        layout, sums = model.layout, lanes.memory.sums
        if layout.sparse and sums is None:
            sums = running_sums(rejection.bounds(model, lanes.memory.brackets, horizon))
        step = functools.partial(jump, model, sums, horizon, bias)
        return _run_side_by_side(step, layout, pair.in_step(layout, lanes), steps)

    def run_alone(
        self, model: JumpModel, lane: Lanes, horizon: Float[Array, ""], steps: Int[Array, ""]
    ) -> Lanes:
        step = functools.partial(jump, model, lane.memory.sums, horizon, None)
        return _run_alone(step, model.layout, lane, steps)

    def fresh_memory(self, model: JumpModel, lanes: Lanes) -> Any:
        layout, bits = model.layout, lanes.stream if lanes.memory is None else lanes.memory.bits
        if not layout.sparse:
            return _Memory(bits, thinning=(lanes.t, lanes.t) if layout.timed else None)
        sums = lanes.memory and lanes.memory.sums
        if sums is None and len(lanes.t) == 1:
            shapes = jax.eval_shape(running_sums, np.zeros((len(layout.tabled), 1)))
            sums = jax.tree.map(jnp.zeros_like, shapes)
        return _Memory(bits, rejection.fresh_brackets(layout, lanes.counts), sums, lanes.reaction)

    def renewed_memory(self, model: JumpModel, lanes: Lanes, horizon: Float[Array, ""]) -> Any:
        memory = lanes.memory
        if not model.layout.sparse:
            return memory
        brackets = rejection.renewed_brackets(model.layout, lanes.counts, memory.brackets)
        sums = memory.sums and running_sums(rejection.bounds(model, brackets, horizon))
        return memory._replace(brackets=brackets, sums=sums)

    def service_cost(self, layout: ReactionLayout) -> float:
        structure = layout.structure
        draws, rules = events.count_draws(structure), len(structure.ruled)
        return 3.0 + len(layout.tabled) / 30 + 10 * draws + 30 * bool(rules)


class _Memory(NamedTuple):
    # No later step reads the random bits. Keeping them makes XLA compute them once, in a short
    # loop of their own, where it would otherwise repeat them at the head of two long ones.
    bits: Stream
    brackets: rejection.Brackets | None = None
    # Of many lanes some have new brackets at nearly every service, so only a lone one keeps these.
    sums: Sums | None = None
    # With a table, the reaction that is pending unless it has been rejected.
    candidate: Int[Array, " lanes"] | None = None
    weight: Any = None
    # The rate of candidates and the time of the next. Like the bits, they are kept for speed.
    thinning: tuple[Array, Array] | None = None


class _Chance(NamedTuple):
    """All of a candidate that does not depend on the counts."""

    wait: Float[Array, " lanes"]
    choice: Float[Array, " lanes"]
    place: Place | None


def _chance(layout: ReactionLayout, sums: Sums | None, bits: Stream) -> _Chance:
    waiting, choice = streams.uniform_pair(bits)
    place = None
    if sums is not None:
        place = locate(sums, (streams.uniform(bits) if layout.unrolled else choice) * sums.total)
    return _Chance(-streams.log(waiting), choice, place)


def _run_side_by_side(
    step: Callable[..., Lanes], layout: ReactionLayout, lanes: Lanes, steps: int | Array
) -> Lanes:
    # Inside the loop a reaction that is not due yet is held as its complement, a negative number.
    # One array then tells each species all it needs, which is a third faster.
    def marked(lanes: Lanes) -> Array:
        return jnp.where(lanes.t < lanes.stop, lanes.reaction, ~lanes.reaction)

    def one(_: Array, before: Lanes) -> Lanes:
        active = before.reaction >= 0
        after = step(before, active)
        return after._replace(reaction=jnp.where(active, marked(after), before.reaction))

    start = lanes._replace(reaction=marked(lanes))
    end = lax.fori_loop(0, steps, one, start)
    if not layout.thinned:
        # Every step but a run's first fired something, and the stream has counted them.
        taken = streams.distance(end.stream, start.stream) // _WORDS
        end = end._replace(firings=end.firings + taken - (start.reaction == layout.none))
    return end._replace(reaction=jnp.maximum(end.reaction, ~end.reaction))


def _run_alone(
    step: Callable[..., Lanes], layout: ReactionLayout, lane: Lanes, steps: Array
) -> Lanes:
    """About `steps` steps of a lone lane. Its table holds still, so it draws many at a time."""

    def repeat(body: Callable[[Lanes, Any], Lanes], lane: Lanes, limit: Any, stride: int) -> Lanes:
        return lax.while_loop(
            lambda loop: (loop[0].t < loop[0].stop)[0] & (loop[1] < limit),
            lambda loop: (body(*loop), loop[1] + stride),
            (lane, np.int64(0)),
        )[0]

    def batch(lane: Lanes, _: Array) -> Lanes:
        bits = streams.bits(streams.upcoming(lane.stream, _WORDS, _DRAWN_AHEAD))
        drawn = _chance(layout, lane.memory.sums, bits)

        def one(lane: Lanes, i: Array) -> Lanes:
            return step(lane, np.ones(1, bool), jax.tree.map(lambda x: entry(x, i)[None], drawn))

        return repeat(one, lane, _DRAWN_AHEAD, 1)

    return repeat(batch, lane, steps, _DRAWN_AHEAD)


def jump(
    model: JumpModel,
    sums: Sums | None,
    horizon: Array,
    bias: Bias | None,
    lanes: Lanes,
    active: Bool[Any, " lanes"],
    chance: _Chance | None = None,
) -> Lanes:
    """Fire the pending reaction of each lane that is `active`, and draw the next.

    The other lanes stay as they are, except that their `reaction` is arbitrary.
    """
    layout = model.layout
    before, acted = lanes.counts, jnp.where(active, lanes.reaction, layout.none)
    # The completion of a delayed step changes the counts, but is no firing.
    fired = acted if lanes.queues is None else jnp.minimum(acted, layout.none)
    fires = fired != layout.none
    if lanes.score is not None:
        score = select(active, accrue(model, lanes, lanes.t, fired), lanes.score)
        lanes = lanes._replace(score=score)
    if layout.thinned:
        lanes = lanes._replace(firings=lanes.firings + fires)
    lanes = lanes._replace(stream=streams.skip(lanes.stream, _WORDS, active))
    candidate = lanes.memory.candidate if layout.sparse else fired
    if layout.sparse or layout.stacked:
        lanes = lanes._replace(counts=rejection.fire(layout, lanes.counts, candidate, fires))
    else:
        lanes = lanes._replace(counts=_fire(layout, lanes.counts, lanes.reaction))
    if layout.structure.sizes:
        lanes = aftermath(model, lanes, before, acted)
    if sums is not None:
        brackets, stale = rejection.review(
            layout, lanes.memory.brackets, sums, lanes.counts, candidate, fires, active
        )
        lanes = halt(lanes._replace(memory=lanes.memory._replace(brackets=brackets)), stale)
    lanes = watch(model, lanes, fires if lanes.queues is None else acted != layout.none)
    lanes = watch_rules(model, lanes, before)

    if chance is None:
        lanes = lanes._replace(memory=lanes.memory._replace(bits=streams.bits(lanes.stream)))
        chance = _chance(layout, sums, lanes.memory.bits)
    added = None if bias is None else bias.added(model, lanes, horizon)
    if layout.paired:
        t, reaction, drawn, thinning = draw_together(model, horizon, lanes, *chance[:2])
    else:
        t, reaction, drawn, thinning = _draw(model, sums, horizon, lanes, chance, added)
    if lanes.memory.thinning is not None:
        lanes = lanes._replace(memory=lanes.memory._replace(thinning=thinning))
    if lanes.queues is not None:
        t, reaction = or_completion(layout, lanes.queues, lanes.t, t, reaction)
    if bias is not None and added is not None:
        weight = bias.weigh(model, lanes, added, t, reaction)
        lanes = lanes._replace(memory=lanes.memory._replace(weight=weight))
    if layout.sparse:
        lanes = lanes._replace(
            memory=lanes.memory._replace(candidate=jnp.where(active, drawn, candidate))
        )
    t = jnp.where(active if lanes.segment is None else active & ~lanes.segment.halted, t, lanes.t)
    if sums is not None and layout.forms:
        t = jnp.where(active & rejection.is_invalid(lanes.memory.brackets, sums), jnp.nan, t)
    if lanes.fault is not None:
        # Its queue may no longer agree with its counts, so a run that has failed does no more.
        t = jnp.where(lanes.fault != Status.OK, jnp.inf, t)
    lanes = lanes._replace(t=t, reaction=reaction)
    # A pair draws one time, so only a stop, a delayed step or a failure can part it.
    return pair.in_step(layout, lanes) if layout.has_segments or layout.structure.sizes else lanes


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
    model: JumpModel,
    sums: Sums | None,
    horizon: Array,
    lanes: Lanes,
    chance: _Chance,
    added: Array | None,
) -> tuple[Float[Array, " lanes"], Int[Array, " lanes"], Int[Array, " lanes"], tuple[Array, Array]]:
    """The time of each lane's next candidate, what then fires, what is tried, and `thinning`."""
    layout, structure = model.layout, model.structure

    def running_sum(t: Array) -> tuple[Any, Array]:
        one = functools.partial(_running_sum, horizon)
        return model.per_lane(one, lanes.counts, lanes.segment, t, added)

    if layout.timed:
        assert lanes.segment is not None
        window = (lanes.t, jnp.minimum(lanes.segment.until, horizon))
        bound = model.per_lane(propensity_bounds, lanes.counts, lanes.segment, *window).hi
        bound = bound if added is None else bound + added.sum(axis=0)
    else:
        bound = running_sum(lanes.t)[0][-1]
    total = bound if sums is None else bound + sums.total
    t, target = lanes.t + chance.wait / total, chance.choice * total

    thinning = (total, t)
    # With rates that depend on time, the candidate's own time decides what fires.
    cumulative, valid = running_sum(t if layout.timed else lanes.t)
    ends = cumulative[1:] if layout.thinned else cumulative[1:-1]
    passed = [jnp.sum(ends <= target, axis=0)] if layout.stacked else [x <= target for x in ends]
    reaction = tried = sum(passed, jnp.zeros_like(lanes.reaction))
    if chance.place is not None:
        tried, fires, defined = rejection.choose(model, lanes.counts, chance.place)
        if layout.unrolled:
            outside = reaction < len(layout.unrolled)
            tried, fires = jnp.where(outside, reaction, tried), outside | fires & (target >= bound)
        reaction, valid = jnp.where(fires, tried, layout.none), valid & defined
    if structure.varying or structure.ruled:
        if layout.timed:
            assert lanes.segment is not None
            now_valid = running_sum(lanes.t)[1]
            valid = now_valid & (valid | (t >= jnp.minimum(lanes.segment.until, horizon)))
        t = jnp.where(valid & (total < jnp.inf), t, jnp.nan)
    return t, reaction, tried, thinning


def _running_sum(
    horizon: Array,
    model: JumpModel,
    counts: Counts,
    segment: Segment | None,
    t: Array,
    added: Array | None,
) -> tuple[list[Array] | Array, Array]:
    """The running sum of the unrolled propensities from 0, and whether all are valid."""
    varying, valid = set(model.structure.varying), jnp.array(True)
    propensities = model.unrolled(state_of(counts, t, segment))
    if model.layout.stacked:
        (all_of_them,) = propensities
        terms = jnp.append(0.0, jnp.maximum(all_of_them, 0.0))
        # Summed as a tree, they could rise by rounding at a reaction that cannot fire.
        sums = lax.cummax(jnp.where(terms > 0, jnp.cumsum(terms), 0.0))
        return sums, jnp.all(all_of_them * jnp.abs(horizon) >= -NEGLIGIBLE_FIRINGS)
    for place, j in enumerate(model.layout.unrolled):
        if j in varying or model.structure.ruled:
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
