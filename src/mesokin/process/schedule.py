"""When the equations next jump: at the knot of an input, at a switch in a rate, or for an event.

A method that follows one cell asks `next_jump` as it goes, since the answer depends on the state.
One that follows a distribution needs all the times beforehand, and takes them from a `Schedule`.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.errors import TooLargeError
from mesokin.network.division import AGE, BIRTH
from mesokin.network.draws import Drawer
from mesokin.network.expression import COMPARISONS, Call, Expr
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure
from mesokin.numerics import interval
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import without_derivative
from mesokin.process import events
from mesokin.process.events import Model
from mesokin.process.switches import (
    Law,
    cause_of,
    event_switches,
    on_clock,
    random_names,
    rate_switches,
)

# Conditions are read this much after they change, where no rounding error can undo the change.
_CLEAR = 1 + 1e-13
# `t > 0` has no first time. It is given this fraction of the horizon, which a solver can step to.
_SOONEST = 1e-30
# A schedule is one array, and each of its entries costs a step of every method that follows it.
_MOST_JUMPS = 4096


def on_pieces(model: Model, state: State) -> State:
    """With each input held to the straight stretch that it follows from now on."""
    now = lax.stop_gradient(state.t)
    return state.changed(pieces={name: u.piece_at(now) for name, u in model.inputs.items()})


def known_jumps(state: State) -> list[Array]:
    """The times that take no search: the end of each piece, and then the first queued firing."""
    _, triggers, pieces = state.regime
    times = [piece.end for piece in (pieces or {}).values()]
    if triggers is not None and triggers.queue is not None:
        waiting = triggers.queue.times.ravel()
        times.append(waiting[jnp.argmin(waiting)])
    return times


def next_jump(model: Model, state: State, laws: Sequence[Law], horizon: Array) -> Float[Array, ""]:
    """The first of the `known_jumps`, or an earlier time at which one of the `laws` may jump.

    The amounts stand still, and the state must be `on_pieces`. It may be a batch of states at one
    time. The result has no derivative, and past the `horizon` it may be infinite.
    """
    times, searched = [jnp.array(jnp.inf), *known_jumps(state)], []
    scope = model.scope(state)
    for law in laws:
        if (threshold := _threshold(model.structure, law, model.inputs)) is None:
            searched.append(law)
            continue
        at = jnp.asarray(scope.value(threshold), float)
        if _clock_in(model.structure, law) == AGE:
            times.append(_at_age(model, state, law, scope[BIRTH] + at))
            continue
        after = jnp.maximum(jnp.nextafter(at, jnp.inf), at + _SOONEST * horizon)
        for x in _flipping_times(law, at, after):
            times.append(jnp.where(x > state.t, x, jnp.inf).min())
    first = functools.reduce(jnp.minimum, times)
    if not searched:
        return first

    def outcomes(t: Array) -> Array:
        return _values(model, searched, state._replace(t=t))

    now = jnp.asarray(state.t, float)
    return jnp.minimum(first, interval.next_jump(outcomes, now, jnp.minimum(first, horizon)))


def _clock_in(structure: Structure, law: Law) -> str | None:
    """`t` or `age`, if the law compares that with something."""
    if not (isinstance(law, Call) and law.op in COMPARISONS):
        return None
    ages = structure.division and AGE in law.args and law.op not in ("==", "!=")
    return "t" if "t" in law.args else AGE if ages else None


def _threshold(structure: Structure, law: Law, inputs: Collection[str]) -> Expr | None:
    """The `T` of a comparison such as `t >= T` or `age >= T`, whose time needs no search."""
    if (clock := _clock_in(structure, law)) is None:
        return None
    assert isinstance(law, Call)
    other = law.args[law.args[0] == clock]
    return other if structure.reads([other]).isdisjoint({"t", *inputs}) else None


def _at_age(model: Model, state: State, law: Law, near: Array) -> Float[Array, ""]:
    """When a comparison of the age flips, which rounding can put a time or two after `near`."""
    near = lax.stop_gradient(near)
    later = jnp.maximum(jnp.nextafter(near, jnp.inf), near + _SOONEST)

    def outcome(t: ArrayLike) -> Array:
        return model.scope(state._replace(t=t)).value(law)

    now, first = outcome(state.t), jnp.inf
    for t in (jnp.nextafter(later, jnp.inf), later, near):
        first = jnp.where((t > state.t) & (outcome(t) != now), t, first)
    return jnp.min(first)


def _flipping_times(comparison: Law, at: Array, after: Array) -> list[Array]:
    """`t >= T` changes at T, `t > T` one representable time later, and `t == T` at both."""
    assert isinstance(comparison, Call)
    if comparison.op in ("==", "!="):
        return [at, after]
    inclusive = (">=", "<") if comparison.args[0] == "t" else ("<=", ">")
    return [at if comparison.op in inclusive else after]


def _values(model: Model, laws: Sequence[Law], state: State) -> Float[Array, "*states laws"]:
    scope = model.scope(state)
    return jnp.stack(jnp.broadcast_arrays(*map(scope.value, laws)), axis=-1).astype(float)


def next_flip(
    kinetics: Kinetics,
    state: State,
    switches: tuple[Call, ...],
    end: Array,
    distinct: Bool[ArrayLike, "*states switches"] = True,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """When the clock next flips a switch, and a time to read it at; infinity if after the `end`.

    Unlike `next_jump`, this passes over knots that flip nothing, and the time has its derivative.
    In a batch of states, `distinct` marks the first to give each switch each of its values.
    """
    if not switches:
        return jnp.array(jnp.inf), jnp.array(jnp.inf)
    fixed, since, end = lax.stop_gradient((kinetics, state, end))
    read = kinetics.structure.reads(switches)
    inputs = {name: course for name, course in kinetics.inputs.items() if name in read}

    def outcomes(t: ArrayLike) -> Array:
        return _values(fixed, switches, since._replace(t=t))

    def flips(t: Array, former: Array) -> Array:
        return ~jnp.isclose(outcomes(t), former, rtol=0, atol=0, equal_nan=True)

    def advance(t: Array) -> Array:
        pieces = {name: fixed.inputs[name].piece_at(t) for name in inputs}
        return next_jump(
            fixed,
            State(t, since.amounts, Regime(since.regime.parameters, None, pieces)),
            switches,
            end,
        )

    former = outcomes(since.t)
    found = lax.while_loop(
        lambda t: (t <= end) & ~flips(t, former).any(), advance, jnp.asarray(since.t)
    )
    t, causes = jnp.minimum(found, end), list(map(cause_of, switches))
    clear = jnp.where(flips(t * _CLEAR, outcomes(t)).any(), t, t * _CLEAR)

    def levels(t: Array) -> Array:
        return _values(fixed, causes, since._replace(t=t))

    # By the implicit function theorem, for each switch whose cause passes smoothly through.
    level, speeds = jax.jvp(levels, (t,), (jnp.ones(()),))
    leap = jnp.abs(level - levels(t / _CLEAR))
    smooth = (speeds != 0) & (leap <= 1e-6 * jnp.abs(speeds) * (t + end))
    crossing = flips(t, former) & distinct & smooth
    crossing &= ~_repeats(crossing, causes)
    knots = [course.ts for course in inputs.values()]
    shifts = -_values(kinetics, causes, state._replace(t=t)) / jnp.where(crossing, speeds, 1.0)
    shifts = jnp.concatenate([shifts.ravel(), *knots])
    acting = jnp.concatenate([crossing.ravel(), *((ts == t) & ~crossing.any() for ts in knots)])
    moving = t + _common_motion(jnp.where(acting, shifts, 0.0), acting)
    # Where a switch crosses at a knot, moving the knot may or may not move the jump.
    for ts in knots:
        doubt = without_derivative(jnp.where((ts == t) & crossing.any(), ts, 0.0)).sum()
        moving += doubt - lax.stop_gradient(doubt)
    return jnp.where(found <= end, moving, jnp.inf), jnp.where(found <= end, clear, jnp.inf)


def _repeats(crossing: Bool[Array, "*states switches"], causes: list[Expr]) -> Array:
    """Where an earlier switch with the same cause crosses too, as `t < T` does with `t >= T`."""
    same = np.array([[first == second for second in causes] for first in causes])
    return crossing @ np.triu(same, 1)


def _common_motion(shifts: Float[Array, " causes"], acting: Bool[Array, " causes"]) -> Array:
    """0, with the derivative of the acting shifts; NaN for what would pull them apart."""
    first = jnp.arange(len(acting)) == jnp.argmax(acting)
    common = jnp.sum(shifts * first)
    motion = common + without_derivative(jnp.where(acting & ~first, shifts - common, 0.0)).sum()
    return motion - lax.stop_gradient(motion)


def timed_switches(structure: Structure) -> tuple[Call, ...]:
    """The switches in rates and conditions that flip at the same times in every cell."""
    random = random_names(structure)
    switches = on_clock(structure, (*rate_switches(structure), *event_switches(structure)))
    return tuple(switch for switch in switches if random.isdisjoint(structure.reads([switch])))


class Schedule(NamedTuple):
    """The jumps that the clock alone decides. Jump 0 is the start, where events may fire too.

    Epoch i lasts from jump i - 1 to jump i, so epoch 0 is before t = 0.

    Attributes:
        times: When each jump is, with its derivative; infinity for those after the end.
        clear: When to read its conditions.
        regimes: Of each epoch.
        complete: Whether there was room for every jump.
        endless: Whether the events of some jump kept triggering each other.
    """

    times: Float[Array, " jumps"]
    clear: Float[Array, " jumps"]
    regimes: Regime
    complete: Bool[Array, ""]
    endless: Bool[Array, ""]

    @classmethod
    def of(
        cls, kinetics: Kinetics, levels: Float[Array, " species"], end: Array, room: int
    ) -> "Schedule":
        """For cells that start at these `levels`, with `room` for so many jumps after the start."""
        switches = timed_switches(kinetics.structure)

        def jump(carry: tuple, _: None) -> tuple[tuple, tuple]:
            before, clear = carry
            reached = before.t < jnp.inf
            after = _fired(kinetics, before._replace(t=jnp.where(reached, before.t, 0.0)), clear)
            since = after._replace(t=jnp.where(reached, clear, end))
            t, next_clear = next_flip(kinetics, since, switches, end)
            endless = reached & events.unfinished(after)
            return (after._replace(t=t), next_clear), (before.t, clear, after.regime, endless)

        first = events.before_start(kinetics, levels)._replace(t=jnp.zeros(()))
        (last, _), found = lax.scan(jump, (first, jnp.zeros(())), length=room + 1)
        times, clear, regimes, endless = found
        regimes = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first.regime, regimes)
        return cls(times, clear, regimes, jnp.isinf(last.t), endless.any())

    def regime(self, epoch: Int[ArrayLike, ""]) -> Regime:
        return jax.tree.map(lambda x: x[epoch], self.regimes)

    def across(
        self,
        kinetics: Kinetics,
        jump: Int[ArrayLike, ""],
        before: State,
        drawer: Drawer | None = None,
    ) -> State:
        """A cell just after a jump, given its amounts and parameters just `before`."""
        triggers = self.regime(jump).triggers
        return _fired(kinetics, before.changed(triggers=triggers), self.clear[jump], drawer)


def _fired(kinetics: Kinetics, state: State, clear: Array, drawer: Drawer | None = None) -> State:
    if not kinetics.structure.events:
        return state
    seen_at = jnp.where(clear < jnp.inf, clear, state.t)
    drawers = None if drawer is None else lambda _: drawer
    return events.fire_all(kinetics, state, differentiated=True, seen_at=seen_at, drawers=drawers)


def certain_room(structure: Structure) -> int | None:
    """Room for the jumps at any values, if each switch compares the time with a constant."""
    if structure.division:
        return None
    room, targets = 0, {name for event in structure.events for name, _ in event.assignments}
    for switch in timed_switches(structure):
        threshold = _threshold(structure, switch, structure.inputs)
        if threshold is None or not targets.isdisjoint(structure.reads([threshold])):
            return None
        room += 2 if switch.op in ("==", "!=") else 1
    return room


def room_for(kinetics: Kinetics, levels: Float[Array, " species"], end: ArrayLike) -> int:
    """Room for the jumps at these concrete values, and to spare for others near them."""
    if (room := certain_room(kinetics.structure)) is not None:
        return room
    room = 16
    while not (schedule := _schedule(kinetics, levels, end, room)).complete:
        if (room := 16 * room) > _MOST_JUMPS:
            raise TooLargeError(f"the rates or events switch more than {_MOST_JUMPS:,} times")
    used = int(np.isfinite(schedule.times).sum())
    return used + used // 4 + 1


_schedule = jit(Schedule.of, static_argnums=3)


def knots_of(kinetics: Kinetics) -> Float[Array, " knots"]:
    """Where the inputs that rates read have a step or a corner."""
    read = [u.ts for name, u in kinetics.inputs.items() if name in kinetics.structure.clocks]
    return jnp.concatenate([jnp.zeros(0), *read])


class Leg(NamedTuple):
    """A stretch of time with smooth equations, its epoch, and the epoch from its end on."""

    start: Float[Array, "*legs"]
    end: Float[Array, "*legs"]
    epoch: Int[Array, "*legs"]
    following: Int[Array, "*legs"]


def legs(
    ts: Float[Array, " times"],
    jumps: Float[Array, " jumps"],
    stops: Float[Array, " stops"],
    origin: Float[ArrayLike, ""] = 0.0,
) -> tuple[Leg, Int[Array, " times"]]:
    """The time from the `origin` to the last output, cut up; and the leg that ends at each output.

    A new epoch starts at each of the `jumps`, but not at the other `stops`.
    """
    end = lax.stop_gradient(ts[-1])
    # The sort is stable, so an output at the very time of an event shows its effect. Cuts that
    # are too late come after the last output, which they then cost nothing.
    ends = jnp.concatenate([jumps, stops, ts])
    order = jnp.argsort(lax.stop_gradient(ends), stable=True)
    ends = jnp.where(ends < origin, origin, jnp.where(ends > end, end, ends))[order]
    opens = jnp.pad(jumps <= end, (0, len(ends) - len(jumps)))[order]
    following = jnp.cumsum(opens)
    leg = Leg(jnp.append(origin, ends[:-1]), ends, following - opens, following)
    return leg, jnp.argsort(order)[-len(ts) :]
