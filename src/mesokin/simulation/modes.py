"""Changes of mode: events, the knots of inputs, and the windows over which rates are bounded."""

import functools

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from mesokin.errors import ModelError
from mesokin.network import triggers as events
from mesokin.network.agenda import queued
from mesokin.network.expression import COMPARISONS, Call, Expr
from mesokin.network.structure import Structure
from mesokin.network.triggers import Triggers
from mesokin.numerics import streams
from mesokin.numerics.interval import Interval, enclose, next_jump
from mesokin.numerics.streams import Stream
from mesokin.results.status import Status, first_failure
from mesokin.simulation.lanes import Lanes, Mode, overrides_at, select
from mesokin.simulation.model import Counts, Model
from mesokin.simulation.rounding import round_assigned
from mesokin.simulation.score import Score


def fresh_mode(model: Model, counts: Counts) -> Mode:
    """One lane's mode before t = 0. It is halted, so that the first service completes it."""
    triggers = events.before_start(model, counts / _sizes(model))
    pieces = {name: course.piece_at(0.0) for name, course in model.inputs.items()}
    return Mode(jnp.zeros(()), jnp.array(True), triggers, pieces, jnp.array(jnp.inf), jnp.array(0))


def halt(lanes: Lanes, which: Bool[Array, " lanes"]) -> Lanes:
    """Stop these lanes where they stand, for a change of mode."""
    assert lanes.mode is not None
    mode = lanes.mode._replace(halted=lanes.mode.halted | which)
    return lanes._replace(mode=mode, stop=jnp.where(which, lanes.t, lanes.stop))


def watch(model: Model, lanes: Lanes, moved: Bool[Array, " lanes"]) -> Lanes:
    """After the counts have changed, halt the lanes in which an event is due."""
    if not model.layout.watches_state:
        return lanes
    assert lanes.mode is not None
    if any(switch.reads_species for switch in model.layout.clocked_switches):
        # The time at which such a condition turns true moves with every firing.
        return halt(lanes, moved)

    def look(model: Model, counts: Counts, t: Array, triggers: Triggers) -> Triggers:
        return events.look(model, model.values(counts), t, triggers)

    seen = model.per_lane(look, lanes.counts, lanes.t, lanes.mode.triggers)
    triggers = select(
        moved, seen._replace(parameters=lanes.mode.triggers.parameters), lanes.mode.triggers
    )
    lanes = lanes._replace(mode=lanes.mode._replace(triggers=triggers))
    return halt(lanes, moved & triggers.pending.any(axis=0))


def propensity_bounds(
    model: Model, counts: Counts, mode: Mode, start: Array, end: Array
) -> Interval:
    """Bounds on one lane's total unrolled propensity over a window of time."""

    def total(t: Array) -> Array:
        propensities = model.unrolled(counts, t, overrides_at(mode, t))
        return sum((jnp.maximum(a, 0.0) for a in propensities), jnp.zeros(()))

    return enclose(total, start, jnp.maximum(start, end)).bounds


def change_mode(
    horizon: Array,
    model: Model,
    counts: Counts,
    t: Array,
    mode: Mode,
    score: Score | None,
    stream: Stream,
) -> tuple[Counts, Mode, Score | None, Bool[Array, ""], Int[Array, ""]]:
    """One lane's counts, mode and score after a stop at `t`; whether its run ends; a status.

    It does one piece of work, and leaves the lane halted if there is more.
    """
    structure, triggers = model.structure, mode.triggers
    ends, status = jnp.array(False), jnp.array(Status.OK, jnp.int32)
    if structure.events:
        triggers = events.look(model, model.values(counts), t, triggers)
        ends = model.layout.halts & triggers.pending[-1] & ~triggers.pending[:-1].any()
        # The Langevin equation can leave a species below zero, which is not the event's fault.
        lowest = jnp.where(counts < 0, -jnp.inf, 0.0)
        # No step comes between the events of one instant, so their number tells their draws apart.
        stream = streams.bits(stream) + mode.rounds.astype(stream.dtype)
        counts, triggers, score = _fire_first(model, counts, t, triggers, score, stream)
        triggers = events.look(model, model.values(counts), t, triggers)
        status = first_failure(
            (~jnp.all((counts >= lowest) & (counts < 2.0**53)), Status.OVERFLOW),
            ((mode.rounds > events.MOST_AT_ONCE) | triggers.failed, Status.ENDLESS_EVENTS),
        )
    more = triggers.pending.any()
    pieces = {name: course.piece_at(t) for name, course in model.inputs.items()}
    mode = mode._replace(
        triggers=triggers, pieces=pieces, rounds=jnp.where(more, mode.rounds + 1, 0)
    )
    until = functools.reduce(
        jnp.minimum, (piece.end for piece in pieces.values()), jnp.array(jnp.inf)
    )
    until = jnp.minimum(until, _next_trigger(model, counts, t, mode, jnp.minimum(until, horizon)))
    if structure.clocks:
        present = jnp.maximum(counts, 0.0)
        fits, end, window = _try_window(model, present, t, mode, jnp.minimum(until, 2 * horizon))
        mode, until, more = mode._replace(window=window), end, more | ~fits
    if score is not None:
        score = score._replace(since=jnp.where(ends, horizon, score.since))
    mode = mode._replace(until=jnp.where(ends, jnp.inf, until), halted=more & ~ends)
    return counts, mode, score, ends, status


def _sizes(model: Model) -> Float[Array, " species"]:
    """Molecules per unit, and 1 for the species that no event touches."""
    sizes = model.numbers.sizes
    places = jnp.array([model.structure.index[name] for name in sizes], int)
    return jnp.ones(len(model.structure.species)).at[places].set(jnp.array(list(sizes.values())))


def _fire_first(
    model: Model, counts: Counts, t: Array, triggers: Triggers, score: Score | None, stream: Stream
) -> tuple[Counts, Triggers, Score | None]:
    def fire(model: Model, assigned: Array) -> tuple[Array, Triggers]:
        current = triggers._replace(parameters=triggers.parameters.like(assigned))
        values, after = events.fire_first(model, counts / _sizes(model), t, current)
        return values * _sizes(model), after

    molecules, after = fire(model, triggers.parameters.array)
    if score is not None and len(triggers.parameters):
        _require_values_of_the_moment(model.structure)
        vector, unflatten = ravel_pytree(model)
        direct, carried = jax.jacrev(
            lambda vector, assigned: fire(unflatten(vector), assigned)[1].parameters.array, (0, 1)
        )(vector, triggers.parameters.array)
        score = score._replace(assigned=direct + carried @ score.assigned)
    untouched = jnp.isclose(molecules, counts, rtol=1e-14, atol=0)
    molecules = jnp.where(untouched, counts, molecules)
    fired = triggers.pending & ~after.pending
    return round_assigned(model.layout, molecules, fired, stream), after, score


def _require_values_of_the_moment(structure: Structure) -> None:
    """The score follows an assigned parameter through its firing, and not from an earlier time."""
    for event in (structure.events[i] for i in queued(structure)):
        values = (value for target, value in event.assignments if target not in structure.index)
        if event.values_at_trigger and structure.reads(values):
            raise ModelError(
                f"a simulation cannot be differentiated through `{event}`, which sets a parameter "
                "from values that another event may have changed since its trigger"
            )


def _next_trigger(model: Model, counts: Counts, t: Array, mode: Mode, horizon: Array) -> Array:
    """The first time after `t` at which the clock alone may change an event's condition."""
    structure = model.structure
    clocks = {"t", *structure.inputs}
    scope = model.scope(model.values(counts), t, overrides_at(mode, t))
    times, searched = [jnp.array(jnp.inf)], []
    for event in structure.events:
        for part in _comparisons(event.condition):
            timed = [not clocks.isdisjoint(structure.reads([side])) for side in part.args]
            if part.op in COMPARISONS and "t" in part.args and sum(timed) == 1:
                # `t >= T` changes at T, and `t > T` one representable time later.
                threshold = jnp.asarray(scope.value(part.args[timed.index(False)]), float)
                after = jnp.maximum(jnp.nextafter(threshold, jnp.inf), threshold + 1e-300)
                times += [jnp.where(x > t, x, jnp.inf) for x in (threshold, after)]
            elif any(timed):
                searched.append(part)

    def outcomes(t: Array) -> Array:
        scope = model.scope(model.values(counts), t, overrides_at(mode, t))
        return jnp.array([scope.value(part) for part in searched])

    if searched:
        times.append(next_jump(outcomes, t, horizon))
    return functools.reduce(jnp.minimum, times)


def _comparisons(condition: Expr) -> list[Call]:
    """The parts that `and`, `or` and `not` join into a condition, each as a comparison."""
    if isinstance(condition, Call) and condition.op in ("and", "or", "xor", "not"):
        return [part for arg in condition.args for part in _comparisons(arg)]
    if isinstance(condition, Call) and condition.op in COMPARISONS:
        return [condition]
    return [Call("!=", (condition, 0.0))]


def _try_window(
    model: Model, counts: Counts, t: Array, mode: Mode, latest: Array
) -> tuple[Bool[Array, ""], Array, Array]:
    """Whether bounds over the proposed window waste few candidates; its end; the next to try."""
    shortest = 4e-16 * t + 1e-100
    width = jnp.maximum(jnp.minimum(mode.window, latest - t), shortest)
    end = jnp.where(mode.window >= latest - t, jnp.maximum(latest, t + shortest), t + width)
    # One more of each species shows what the reactions that are idle now would waste later.
    livelier = counts + model.layout.whole
    waste, work = jnp.zeros(()), jnp.zeros(())
    for state in (counts, livelier):
        lo, hi = propensity_bounds(model, state, mode, t, end)
        defined = (state is counts) | ~jnp.isnan(propensity_bounds(model, state, mode, t, t).hi)
        waste += jnp.where(defined, hi - lo, 0.0)
        work += jnp.where(defined, lo, 0.0)
    fits = (waste * width <= 8 + 0.5 * work * width) | (width <= shortest)
    # A window cut short by a knot or an event says nothing against a longer one.
    return fits, end, jnp.where(fits, jnp.maximum(2 * width, mode.window), width / 4)
