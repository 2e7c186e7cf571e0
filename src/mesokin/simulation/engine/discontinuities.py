"""Where a segment ends: at an event, a knot of an input, or the end of a window or of a step."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from mesokin.network.state import State
from mesokin.numerics import streams
from mesokin.numerics.interval import Interval, enclose
from mesokin.numerics.streams import Stream
from mesokin.process import events
from mesokin.process.schedule import known_jumps, next_jump, on_pieces
from mesokin.process.status import Status, first_failure
from mesokin.simulation.engine import pair, rules
from mesokin.simulation.engine.assignments import Fired, fire_first
from mesokin.simulation.engine.lanes import (
    Lanes,
    Segment,
    Widening,
    select,
    shortest_step,
    state_of,
)
from mesokin.simulation.engine.model import MOST_MOLECULES, Counts, JumpModel
from mesokin.simulation.engine.score import Score

# A window may waste as many candidates as a new one would cost, and this share of its firings.
_WINDOW_COST, _WASTED_SHARE = 8, 0.5


def first_segment(model: JumpModel, counts: Counts) -> Segment:
    """One lane's segment before t = 0. It is halted, so that the first service completes it."""
    state, endless = on_pieces(model, events.before_start(model, counts)), jnp.array(jnp.inf)
    if ruled := model.structure.ruled:
        state = rules.standing(model, state, rules.in_counts(model, counts))
    stride = endless if ruled else None
    segment = Segment(jnp.zeros(()), jnp.array(True), state.regime, endless, jnp.array(0), stride)
    now = segment.until
    return rules.with_ranges(model, segment, now, now) if model.layout.timed else segment


def halt(lanes: Lanes, which: Bool[Array, " lanes"]) -> Lanes:
    """Stop these lanes where they stand, so that a new segment starts."""
    assert lanes.segment is not None
    segment = lanes.segment._replace(halted=lanes.segment.halted | which)
    return lanes._replace(segment=segment, stop=jnp.where(which, lanes.t, lanes.stop))


def watch(model: JumpModel, lanes: Lanes, moved: Bool[Array, " lanes"]) -> Lanes:
    """After the counts have changed, halt the lanes in which an event is due."""
    if not model.layout.watches_state:
        return lanes
    assert lanes.segment is not None
    if model.layout.stepwise_in(model.layout.clocked_switches):
        # The time at which such a condition turns true moves with every firing.
        return halt(lanes, moved)
    regime = lanes.segment.regime
    if model.layout.delays_events:
        # A trigger moves the end of the segment, so the service is left to note it.
        now = model.per_lane(events.conditions, State(lanes.t, lanes.counts, regime))
        return halt(lanes, moved & (now != regime.memory.held).any(axis=0))
    seen = model.per_lane(events.look, State(lanes.t, lanes.counts, regime))
    triggers = select(moved, seen, regime.triggers)
    lanes = lanes._replace(
        segment=lanes.segment._replace(regime=regime._replace(triggers=triggers))
    )
    return halt(lanes, moved & triggers.pending.any(axis=0))


def watch_rules(model: JumpModel, lanes: Lanes, before: Counts) -> Lanes:
    """Halt the lanes in which a count has changed that a rate rule reads."""
    if not (read := model.layout.stepwise_in(model.layout.rules)):
        return lanes
    return halt(
        lanes, functools.reduce(jnp.logical_or, (lanes.counts[i] != before[i] for i in read))
    )


def propensity_bounds(
    model: JumpModel, counts: Counts, segment: Segment, start: Array, end: Array
) -> Interval:
    """Bounds on one lane's total unrolled propensity over a window of time."""

    def total(state: State) -> Array:
        return sum((jnp.maximum(a, 0.0).sum() for a in model.unrolled(state)), jnp.zeros(()))

    end = jnp.maximum(start, end)
    if model.structure.ruled:
        return rules.enclosed(model, total, state_of(counts, start, segment), segment, end)
    return enclose(lambda t: total(state_of(counts, t, segment)), start, end).bounds


class Crossing(NamedTuple):
    """One lane after a stop: also whether its run `ends` and whether it has just `divided`."""

    counts: Counts
    segment: Segment
    score: Score | None
    ends: Bool[Array, ""]
    divided: Bool[Array, ""] | None
    status: Int[Array, ""]


def next_segment(
    horizon: Array,
    model: JumpModel,
    counts: Counts,
    t: Array,
    segment: Segment,
    score: Score | None,
    stream: Stream,
) -> Crossing:
    """One lane after a stop at `t`. It does one piece of work, and halts if there is more."""
    structure, layout = model.structure, model.layout
    state = on_pieces(model, State(t, counts, segment.regime))
    if structure.ruled:
        values = rules.on_courses(model, State(t, counts, segment.regime))
        state = rules.standing(model, state, values).holding(
            rules.counts_with(model, counts, values)
        )
    ends, divided, status = jnp.array(False), None, jnp.array(Status.OK, jnp.int32)
    if structure.events:
        state = state.changed(triggers=events.look(model, state))
        pending = state.regime.memory.pending
        ends = layout.halts & pending[-1] & ~pending[:-1].any()
        # No step comes between the events of one instant, so their number tells their draws apart.
        stream = streams.bits(stream) + segment.rounds.astype(stream.dtype)
        fired, status = _fired(model, state, score, stream, segment.widening)
        state, score, segment = fired.state, fired.score, segment._replace(widening=fired.widening)
        if layout.halts and layout.paired:
            # A run that has arrived, and has noted when, keeps the other company until it has too.
            arrival = state.regime.parameters[structure.events[-1].assignments[0][0]]
            ends = pair.both(layout, arrival >= 0)
        endless = (segment.rounds > events.MOST_AT_ONCE) | events.lost_a_firing(state.regime.memory)
        status = first_failure(status, (endless, Status.ENDLESS_EVENTS))
        if structure.division:
            divided = fired.event[structure.events.index(structure.division)]
    more = state.regime.memory.pending.any()
    segment = segment._replace(rounds=jnp.where(more, segment.rounds + 1, 0))

    def following(state: State) -> Array:
        # Thinning takes care of the switches in rates. Only a delay makes a queued firing wait.
        state = state if layout.delays_events else state.changed(triggers=None)
        ruled = [x for x in layout.clocked_switches if structure.reads([x]) & {*structure.ruled}]
        others = [switch for switch in layout.clocked_switches if switch not in ruled]
        until = next_jump(model, state, others, horizon)
        return rules.first_flip(model, state, ruled, until) if ruled else until

    # A filter's baseline has a negative horizon.
    beyond = horizon + jnp.abs(horizon)
    if segment.stride is not None:
        latest = functools.reduce(jnp.minimum, known_jumps(state.changed(triggers=None)), beyond)
        state, accurate, stride = rules.stepped(model, state, segment.stride, latest, horizon)
        segment, more = segment._replace(stride=stride), more | ~accurate
        status = first_failure(status, (jnp.isnan(stride), Status.NOT_FINITE))
    segment, until = segment._replace(regime=state.regime), following(state)
    if layout.timed:
        present = jnp.maximum(state.amounts, 0.0)
        fits, until, window = _try_window(model, present, t, segment, jnp.minimum(until, beyond))
        segment = rules.with_ranges(model, segment._replace(window=window), t, until)
        more |= ~fits
    if score is not None:
        score = score._replace(since=jnp.where(ends, horizon, score.since))
    segment = segment._replace(until=jnp.where(ends, jnp.inf, until), halted=more & ~ends)
    return Crossing(state.amounts, segment, score, ends, divided, status)


def _fired(
    model: JumpModel, before: State, score: Score | None, stream: Stream, widening: Widening | None
) -> tuple[Fired, Int[Array, ""]]:
    """The first pending event carried out, with the conditions looked at again; and a status."""
    structure = model.structure
    # The Langevin equation can leave a species below zero, which is not the event's fault.
    lowest = jnp.where(before.amounts < 0, -jnp.inf, 0.0)
    if structure.ruled:
        # Without their courses the variables are read from the counts, which the event changes.
        fired = fire_first(model, on_pieces(model, before), score, stream, widening)
        counts, places = fired.state.amounts, rules.places(structure)
        kept = counts[places] == before.amounts[places]
        values = jnp.where(kept, rules.on_courses(model, before), rules.in_counts(model, counts))
        fired = fired._replace(state=rules.standing(model, fired.state, values))
        lowest = jnp.where(structure.signed, -jnp.inf, lowest)
    else:
        fired = fire_first(model, before, score, stream, widening)
    after = fired.state.changed(triggers=events.look(model, fired.state))
    highest = np.where(structure.whole, MOST_MOLECULES, np.inf)
    in_range = jnp.all((after.amounts >= lowest) & (after.amounts < highest))
    checks = [] if fired.valid is True else [(jnp.logical_not(fired.valid), Status.BAD_DRAW)]
    return fired._replace(state=after), first_failure(*checks, (~in_range, Status.OVERFLOW))


def _try_window(
    model: JumpModel, counts: Counts, t: Array, segment: Segment, latest: Array
) -> tuple[Bool[Array, ""], Array, Array]:
    """Whether bounds over the proposed window waste few candidates; its end; the next to try."""
    shortest = shortest_step(t)
    width = jnp.maximum(jnp.minimum(segment.window, latest - t), shortest)
    end = jnp.where(segment.window >= latest - t, jnp.maximum(latest, t + shortest), t + width)
    # One more of each species shows what the reactions that are idle now would waste later.
    livelier = counts + model.layout.whole
    waste, work = jnp.zeros(()), jnp.zeros(())
    within, now = (rules.with_ranges(model, segment, t, x) for x in (end, t))
    for state in (counts, livelier):
        lo, hi = propensity_bounds(model, state, within, t, end)
        defined = (state is counts) | ~jnp.isnan(propensity_bounds(model, state, now, t, t).hi)
        waste += jnp.where(defined, hi - lo, 0.0)
        work += jnp.where(defined, lo, 0.0)
    fits = (waste * width <= _WINDOW_COST + _WASTED_SHARE * work * width) | (width <= shortest)
    # A window cut short by a knot or an event says nothing against a longer one.
    return fits, end, jnp.where(fits, jnp.maximum(2 * width, segment.window), width / 4)
