"""When events fire and what they do: one rule for every method."""

import functools
from collections.abc import Callable, Mapping
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.network.division import Division
from mesokin.network.draws import Drawer, draws_in, realised
from mesokin.network.event import Event
from mesokin.network.expression import Expr, holds
from mesokin.network.input import Input
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.stacking import stack_values
from mesokin.network.state import Queue, Regime, State, Triggers
from mesokin.network.structure import Structure

# A stimulus at t = 0 has not yet begun at this time, whether it is written with > or with >=.
JUST_BEFORE = -1e-300
# More firings than this at one instant are taken to go on for ever.
MOST_AT_ONCE = 10_000
# The places in the queue for each event, with and without delays in the network.
_MOST_DELAYED, _MOST_UNDELAYED = 256, 8
# A trigger time plus a delay is meant to meet other times, which it can miss by rounding.
_SAME_INSTANT = 1e-13


class Model(Protocol):
    """A network's numbers, in the form that some method computes with."""

    @property
    def structure(self) -> Structure: ...

    @property
    def inputs(self) -> Mapping[str, Input]: ...

    def scope(self, state: State) -> Scope:
        """Every name at this state."""
        ...

    def per_unit(self, species: str) -> Array:
        """What one model unit of a species is in a state's amounts."""
        ...


def before_start(model: Model, amounts: Float[Array, " species"]) -> State:
    """The state at t = 0, with its triggers as they stood an instant earlier."""
    structure, start = model.structure, State.initial(amounts)
    events, assigned = structure.events, structure.assigned
    parameters = Named(assigned, stack_values(assigned, model.scope(start)))
    stated = np.array([event.held_before_start is not None for event in events], bool)
    held = np.array([bool(event.held_before_start) for event in events], bool)
    evaluated = _conditions(structure, model.scope(State(JUST_BEFORE, amounts, Regime(parameters))))
    triggers = Triggers(
        held=jnp.where(stated, held, evaluated),
        pending=jnp.zeros(len(events), bool),
        queue=_empty_queue(structure),
        fired=jnp.zeros((), jnp.int32) if can_tie(structure) else None,
    )
    return start.changed(parameters=parameters, triggers=triggers)


def look(model: Model, state: State) -> Triggers:
    """The triggers, with the events whose condition has just turned true marked as due."""
    structure, scope, triggers = model.structure, model.scope(state), state.regime.memory
    now, queue = _conditions(structure, scope), triggers.queue
    triggered = now & ~triggers.held
    cancelled = ~now & np.array([not event.persistent for event in structure.events], bool)
    pending = (triggers.pending | triggered) & ~cancelled
    if queue is not None:
        rows = np.array(queued(structure))
        queue = queue._replace(times=jnp.where(cancelled[rows, None], jnp.inf, queue.times))
        queue = _enqueue(queue, structure, triggered[rows], scope)
        pending = pending.at[rows].set(due(queue, state.t))
    return triggers._replace(held=now, pending=pending, queue=queue)


def fire_first(model: Model, state: State, drawer: Drawer | None = None) -> State:
    """Carry out the first pending event, if there is one. Follow it with `look`.

    Args:
        drawer: What each draw comes to, if not its mean. They are numbered through all the events.
    """
    structure, scope = model.structure, model.scope(state)
    held, pending, queue, fired = triggers = state.regime.memory
    chosen = pending & (jnp.arange(len(pending)) == _first_in_line(structure, scope, triggers))
    earlier = {}
    if queue is not None:
        queue, rows = _dequeue(queue, chosen[np.array(queued(structure))])
        earlier = dict(zip(queued(structure), rows, strict=True))
    amounts, parameters = state.amounts, state.regime.assigned
    assigned, drawn = parameters.array, 0
    for i, event in enumerate(structure.events):
        for k, (target, expr) in enumerate(event.assignments):
            if event.values_at_trigger and i in earlier:
                new = earlier[i][k]
            elif drawer is None:
                new = scope.value(expr)
            else:
                new = realised(structure.as_drawn(target, expr), scope, drawer, drawn)
            drawn += len(draws_in(expr))
            if target in structure.dilution:
                new = new / scope.value(structure.dilution[target])
            if target in structure.index:
                here = np.arange(len(amounts)) == structure.index[target]
                amounts = jnp.where(here & chosen[i], new * model.per_unit(target), amounts)
            else:
                here = np.arange(len(assigned)) == parameters.position(target)
                assigned = jnp.where(here & chosen[i], new, assigned)
    if structure.division:
        # A daughter that still meets the condition divides again.
        held &= ~(chosen & np.array([isinstance(event, Division) for event in structure.events]))
    fired = None if fired is None else fired + chosen.any()
    triggers = Triggers(held, pending & ~chosen, queue, fired)
    state = state.holding(amounts).changed(parameters=parameters.like(assigned), triggers=triggers)
    # A rate rule follows a concentration, but a sudden change of size keeps the amount.
    for name in (name for name in structure.ruled if name in structure.resized):
        size = structure.units[name].relative_volume
        shrinkage = scope.value(size) / model.scope(state).value(size)
        state = state.holding(state.amounts.at[structure.index[name]].multiply(shrinkage))
    return state


def fire_all(
    model: Model,
    state: State,
    *,
    differentiated: bool,
    seen_at: ArrayLike | None = None,
    drawers: Callable[[ArrayLike], Drawer] | None = None,
) -> State:
    """Carry out the events that are due, and those that they trigger. See also `unfinished`.

    Args:
        differentiated: Whether to take a fixed number of rounds, as reverse mode needs. That
            allows fewer firings.
        seen_at: The time at which to read conditions, if not the state's own.
        drawers: The `drawer` of `fire_first`, for each round.
    """
    now = state.t if seen_at is None else seen_at

    def seen(state: State) -> State:
        return state.changed(triggers=look(model, state._replace(t=now)))

    def round_(number: ArrayLike, changing: tuple[Array, Regime]) -> tuple[Array, Regime]:
        drawer = None if drawers is None else drawers(number)
        return seen(fire_first(model, State(state.t, *changing), drawer))[1:]

    def going(loop: tuple[Array, tuple[Array, Regime]]) -> Array:
        count, (_, regime) = loop
        return regime.memory.pending.any() & (count < MOST_AT_ONCE)

    first = seen(state)[1:]
    if differentiated:
        return State(state.t, *lax.fori_loop(0, 2 * len(model.structure.events) + 8, round_, first))
    _, last = lax.while_loop(
        going, lambda loop: (loop[0] + 1, round_(*loop)), (jnp.array(0), first)
    )
    return State(state.t, *last)


def count_draws(structure: Structure) -> int:
    """How many draws the events have, which is how a `Drawer` numbers them."""
    return sum(len(draws_in(value)) for event in structure.events for _, value in event.assignments)


def unfinished(state: State) -> Bool[Array, ""]:
    """Whether an event is still due, or a firing has been lost."""
    triggers = state.regime.memory
    return triggers.pending.any() | lost_a_firing(triggers)


def lost_a_firing(triggers: Triggers) -> Bool[Array, ""]:
    return jnp.array(False) if triggers.queue is None else triggers.queue.failed


def conditions(model: Model, state: State) -> Bool[Array, " events"]:
    """Whether each holds."""
    return _conditions(model.structure, model.scope(state))


def _conditions(structure: Structure, scope: Scope) -> Bool[Array, " events"]:
    return jnp.array([holds(event.condition, scope) for event in structure.events], bool)


def can_tie(structure: Structure) -> bool:
    """Whether two events can have the same priority."""
    priorities = [event.priority for event in structure.events if event.priority is not None]
    distinct = {priority for priority in priorities if isinstance(priority, float)}
    return len(priorities) > max(1, len(distinct))


def _first_in_line(structure: Structure, scope: Scope, triggers: Triggers) -> Int[Array, ""]:
    priorities = [event.priority for event in structure.events]
    ranked = np.array([priority is not None for priority in priorities], bool)
    if not ranked.any():
        return jnp.argmax(triggers.pending)
    contenders = triggers.pending & ranked
    ranks = jnp.nan_to_num(stack_values([priority or 0.0 for priority in priorities], scope))
    best = contenders & (ranks == jnp.max(jnp.where(contenders, ranks, -jnp.inf)))
    if triggers.fired is not None:
        # SBML has equal priorities draw lots. A fixed sequence of lots keeps a solve repeatable.
        key = jax.random.fold_in(jax.random.key(0), triggers.fired)
        best = best * jax.random.uniform(key, best.shape, minval=1.0, maxval=2.0)
    return jnp.where(contenders.any(), jnp.argmax(best), jnp.argmax(triggers.pending))


@functools.lru_cache(maxsize=128)
def exposed(structure: Structure) -> tuple[int, ...]:
    """The events that read or assign something that another event assigns.

    Only for these can it matter in which order the events of one instant fire.
    """
    events = structure.events
    setters: dict[str, set[int]] = {}
    for i, event in enumerate(events):
        for target, _ in event.assignments:
            setters.setdefault(target, set()).add(i)
    return tuple(
        i
        for i, event in enumerate(events)
        if any(setters.get(name, {i}) != {i} for name in structure.reads(event.expressions))
    )


@functools.lru_cache(maxsize=128)
def queued(structure: Structure) -> tuple[int, ...]:
    """The events that need a row in the queue. For the others, a flag says that they are due."""

    def needs_row(i: int, event: Event) -> bool:
        can_change = any(not isinstance(value, float) for value in _remembered(event))
        order_matters = i in exposed(structure) and (event.priority is not None or can_change)
        return event.delay is not None or order_matters

    return tuple(i for i, event in enumerate(structure.events) if needs_row(i, event))


def _remembered(event: Event) -> list[Expr]:
    """The expressions whose values an event carries from its trigger to its firing."""
    return [value for _, value in event.assignments] if event.values_at_trigger else []


def due(queue: Queue, t: ArrayLike) -> Bool[Array, " queued"]:
    """Which events have a firing whose time has come."""
    return queue.times.min(axis=1) <= t * (1 + _SAME_INSTANT)


def _empty_queue(structure: Structure) -> Queue | None:
    if not (events := [structure.events[i] for i in queued(structure)]):
        return None
    places = _MOST_DELAYED if any(e.delay is not None for e in events) else _MOST_UNDELAYED
    shape = (len(events), places, max(len(_remembered(event)) for event in events))
    return Queue(jnp.full(shape[:2], jnp.inf), jnp.zeros(shape), jnp.array(False))


def _enqueue(
    queue: Queue, structure: Structure, triggered: Bool[Array, " queued"], scope: Scope
) -> Queue:
    """With one more firing of each event that has just been `triggered`."""
    events, width = [structure.events[i] for i in queued(structure)], queue.values.shape[-1]
    delays = jnp.array([scope.value(event.delay or 0.0) for event in events], float)
    rows = ([*_remembered(event), *[0.0] * width][:width] for event in events)
    values = jnp.array([[scope.value(value) for value in row] for row in rows], float)
    free = queue.times == jnp.inf
    place = _first(free) & triggered[:, None]
    return Queue(
        jnp.where(place, (scope["t"] + delays)[:, None], queue.times),
        jnp.where(place[..., None], values[:, None], queue.values),
        queue.failed | jnp.any(triggered & ~(free.any(axis=1) & (delays >= 0))),
    )


def _dequeue(
    queue: Queue, fired: Bool[Array, " queued"]
) -> tuple[Queue, Float[Array, "queued assignments"]]:
    """Less the earliest firing of each event that `fired`; and the values of the earliest."""
    earliest = _first(queue.times == queue.times.min(axis=1, keepdims=True))
    values = jnp.where(earliest[..., None], queue.values, 0.0).sum(axis=1)
    return queue._replace(times=jnp.where(earliest & fired[:, None], jnp.inf, queue.times)), values


def _first(flags: Bool[Array, "queued places"]) -> Bool[Array, "queued places"]:
    return flags & (np.arange(flags.shape[1]) == jnp.argmax(flags, axis=1, keepdims=True))
