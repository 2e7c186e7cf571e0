"""The firings that have been triggered and wait, for a delay or for their turn.

Most events need only a flag that says they are pending. One that can wait in several copies, or
that remembers values from its trigger, gets a row of places here.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from mesokin.network.event import Event
from mesokin.network.expression import Expr
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure

MOST_DELAYED = 256
_MOST_UNDELAYED = 8
# A trigger time plus a delay is meant to meet other times, which it can miss by rounding.
_SAME_INSTANT = 1e-13


class Agenda(NamedTuple):
    """The waiting firings of each event in `queued(structure)`.

    Attributes:
        times: When each is due. A free place holds infinity.
        values: What its assignments came to at the trigger.
        failed: Whether a firing has found no free place, or had a delay that is no time span.
    """

    times: Float[Array, "queued places"]
    values: Float[Array, "queued places assignments"]
    failed: Bool[Array, ""]

    def due(self, t: ArrayLike) -> Bool[Array, " queued"]:
        """Which events have a firing whose time has come."""
        return self.times.min(axis=1) <= t * (1 + _SAME_INSTANT)

    def without(self, cancelled: Bool[Array, " queued"]) -> "Agenda":
        return self._replace(times=jnp.where(cancelled[:, None], jnp.inf, self.times))

    def after_firing(
        self, fired: Bool[Array, " queued"]
    ) -> tuple["Agenda", Float[Array, "queued assignments"]]:
        """The agenda less the earliest firing of each event that `fired`, and their values."""
        earliest = _first(self.times == self.times.min(axis=1, keepdims=True))
        values = jnp.where(earliest[..., None], self.values, 0.0).sum(axis=1)
        return self._replace(
            times=jnp.where(earliest & fired[:, None], jnp.inf, self.times)
        ), values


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
    """The events that need a row in the agenda."""
    at_risk = set(exposed(structure))
    return tuple(
        i
        for i, event in enumerate(structure.events)
        if event.delay is not None
        or (
            i in at_risk
            and (event.priority is not None or any(map(_can_change, remembered(event))))
        )
    )


def remembered(event: Event) -> list[Expr]:
    """The expressions whose values an event carries from its trigger to its firing."""
    return [value for _, value in event.assignments] if event.values_at_trigger else []


def _can_change(value: Expr) -> bool:
    return not isinstance(value, float)


def empty_agenda(structure: Structure) -> Agenda | None:
    """An agenda with nothing on it, or None if the network needs none."""
    if not (events := [structure.events[i] for i in queued(structure)]):
        return None
    places = MOST_DELAYED if any(e.delay is not None for e in events) else _MOST_UNDELAYED
    shape = (len(events), places, max(len(remembered(event)) for event in events))
    return Agenda(jnp.full(shape[:2], jnp.inf), jnp.zeros(shape), jnp.array(False))


def enter(
    agenda: Agenda, structure: Structure, triggered: Bool[Array, " queued"], scope: Scope
) -> Agenda:
    """The agenda with one more firing of each event that has just been `triggered`."""
    events, width = [structure.events[i] for i in queued(structure)], agenda.values.shape[-1]
    delays = jnp.array([scope.value(event.delay or 0.0) for event in events], float)
    rows = ([*remembered(event), *[0.0] * width][:width] for event in events)
    values = jnp.array([[scope.value(value) for value in row] for row in rows], float)
    free = agenda.times == jnp.inf
    place = _first(free) & triggered[:, None]
    return Agenda(
        jnp.where(place, (scope["t"] + delays)[:, None], agenda.times),
        jnp.where(place[..., None], values[:, None], agenda.values),
        agenda.failed | jnp.any(triggered & ~(free.any(axis=1) & (delays >= 0))),
    )


def _first(flags: Bool[Array, "queued places"]) -> Bool[Array, "queued places"]:
    return flags & (np.arange(flags.shape[1]) == jnp.argmax(flags, axis=1, keepdims=True))
