"""Where a segment ends: at an event, a knot of an input, or the end of a window of rate bounds."""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Int

from mesokin.errors import ModelError
from mesokin.network.state import State
from mesokin.network.structure import Structure
from mesokin.numerics import streams
from mesokin.numerics.interval import Interval, enclose
from mesokin.numerics.streams import Stream
from mesokin.process import events
from mesokin.process.rounding import round_assigned
from mesokin.process.schedule import next_jump, on_pieces
from mesokin.process.status import Status, first_failure
from mesokin.simulation.engine.lanes import Lanes, Segment, select, shortest_step, state_of
from mesokin.simulation.engine.model import MOST_MOLECULES, Counts, JumpModel
from mesokin.simulation.engine.score import Score

# A window may waste as many candidates as a new one would cost, and this share of its firings.
_WINDOW_COST, _WASTED_SHARE = 8, 0.5


def first_segment(model: JumpModel, counts: Counts) -> Segment:
    """One lane's segment before t = 0. It is halted, so that the first service completes it."""
    regime = on_pieces(model, events.before_start(model, counts)).regime
    return Segment(jnp.zeros(()), jnp.array(True), regime, jnp.array(jnp.inf), jnp.array(0))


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
    structure = model.structure
    if not structure.reads(model.layout.clocked_switches).isdisjoint(structure.species):
        # The time at which such a condition turns true moves with every firing.
        return halt(lanes, moved)
    regime = lanes.segment.regime
    seen = model.per_lane(events.look, State(lanes.t, lanes.counts, regime))
    triggers = select(moved, seen, regime.triggers)
    lanes = lanes._replace(
        segment=lanes.segment._replace(regime=regime._replace(triggers=triggers))
    )
    return halt(lanes, moved & triggers.pending.any(axis=0))


def propensity_bounds(
    model: JumpModel, counts: Counts, segment: Segment, start: Array, end: Array
) -> Interval:
    """Bounds on one lane's total unrolled propensity over a window of time."""

    def total(t: Array) -> Array:
        propensities = model.unrolled(state_of(counts, t, segment))
        return sum((jnp.maximum(a, 0.0).sum() for a in propensities), jnp.zeros(()))

    return enclose(total, start, jnp.maximum(start, end)).bounds


def next_segment(
    horizon: Array,
    model: JumpModel,
    counts: Counts,
    t: Array,
    segment: Segment,
    score: Score | None,
    stream: Stream,
) -> tuple[Counts, Segment, Score | None, Bool[Array, ""], Int[Array, ""]]:
    """One lane's counts, segment and score after a stop at `t`; whether its run ends; a status.

    It does one piece of work, and leaves the lane halted if there is more.
    """
    structure, state = model.structure, on_pieces(model, State(t, counts, segment.regime))
    ends, status = jnp.array(False), jnp.array(Status.OK, jnp.int32)
    triggers = state.regime.memory
    if structure.events:
        triggers = events.look(model, state)
        ends = model.layout.halts & triggers.pending[-1] & ~triggers.pending[:-1].any()
        # The Langevin equation can leave a species below zero, which is not the event's fault.
        lowest = jnp.where(counts < 0, -jnp.inf, 0.0)
        # No step comes between the events of one instant, so their number tells their draws apart.
        stream = streams.bits(stream) + segment.rounds.astype(stream.dtype)
        state, score = _fire_first(model, state.changed(triggers=triggers), score, stream)
        counts, triggers = state.amounts, events.look(model, state)
        endless = (segment.rounds > events.MOST_AT_ONCE) | events.lost_a_firing(triggers)
        status = first_failure(
            (~jnp.all((counts >= lowest) & (counts < MOST_MOLECULES)), Status.OVERFLOW),
            (endless, Status.ENDLESS_EVENTS),
        )
    more, state = triggers.pending.any(), state.changed(triggers=triggers)
    segment = segment._replace(regime=state.regime, rounds=jnp.where(more, segment.rounds + 1, 0))
    # Thinning takes care of the switches in rates, and no queued firing here has a delay.
    until = next_jump(model, state.changed(triggers=None), model.layout.clocked_switches, horizon)
    if structure.clocks:
        present = jnp.maximum(counts, 0.0)
        # A filter's baseline has a negative horizon.
        latest = jnp.minimum(until, horizon + jnp.abs(horizon))
        fits, until, window = _try_window(model, present, t, segment, latest)
        segment, more = segment._replace(window=window), more | ~fits
    if score is not None:
        score = score._replace(since=jnp.where(ends, horizon, score.since))
    segment = segment._replace(until=jnp.where(ends, jnp.inf, until), halted=more & ~ends)
    return counts, segment, score, ends, status


def _fire_first(
    model: JumpModel, state: State, score: Score | None, stream: Stream
) -> tuple[State, Score | None]:
    after, parameters = events.fire_first(model, state), state.regime.assigned
    if score is not None and len(parameters):
        _require_values_of_the_moment(model.structure)
        vector, unflatten = ravel_pytree(model)

        def assigned(vector: Array, earlier: Array) -> Array:
            before = state.changed(parameters=parameters.like(earlier))
            return events.fire_first(unflatten(vector), before).regime.assigned.array

        direct, carried = jax.jacrev(assigned, (0, 1))(vector, parameters.array)
        score = score._replace(assigned=direct + carried @ score.assigned)
    if model.layout.continuous:
        return after, score
    untouched = jnp.isclose(after.amounts, state.amounts, rtol=1e-14, atol=0)
    molecules = jnp.where(untouched, state.amounts, after.amounts)
    fired = state.regime.memory.pending & ~after.regime.memory.pending
    return after.holding(round_assigned(model.structure, molecules, fired, stream)), score


def _require_values_of_the_moment(structure: Structure) -> None:
    """The score follows an assigned parameter through its firing, and not from an earlier time."""
    for event in (structure.events[i] for i in events.queued(structure)):
        values = (value for target, value in event.assignments if target not in structure.index)
        if event.values_at_trigger and structure.reads(values):
            raise ModelError(
                f"a simulation cannot be differentiated through `{event}`, which sets a parameter "
                "from values that another event may have changed since its trigger"
            )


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
    for state in (counts, livelier):
        lo, hi = propensity_bounds(model, state, segment, t, end)
        defined = (state is counts) | ~jnp.isnan(propensity_bounds(model, state, segment, t, t).hi)
        waste += jnp.where(defined, hi - lo, 0.0)
        work += jnp.where(defined, lo, 0.0)
    fits = (waste * width <= _WINDOW_COST + _WASTED_SHARE * work * width) | (width <= shortest)
    # A window cut short by a knot or an event says nothing against a longer one.
    return fits, end, jnp.where(fits, jnp.maximum(2 * width, segment.window), width / 4)
