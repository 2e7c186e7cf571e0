"""When events fire and what they do: one rule for the rate equations and for simulation."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.network.agenda import Agenda, empty_agenda, enter, queued
from mesokin.network.expression import holds
from mesokin.network.kinetics import stack_values
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure

MOST_AT_ONCE = 10_000


class Model(Protocol):
    """What events need of a network."""

    @property
    def structure(self) -> Structure: ...

    def scope(self, values: Any, t: ArrayLike = 0.0, overrides: Any = None) -> Scope: ...


class Triggers(NamedTuple):
    """What events remember.

    Attributes:
        parameters: The current values of the parameters that events assign.
        held: Whether each condition was true when last looked at.
        pending: The events that are due and have yet to fire.
        agenda: The firings that wait, if any event can have such.
        fired: The number of firings so far, if priorities can be equal.
    """

    parameters: Named
    held: Bool[Array, " events"]
    pending: Bool[Array, " events"]
    agenda: Agenda | None
    fired: Int[Array, ""] | None

    @property
    def failed(self) -> Bool[Array, ""]:
        """Whether a firing has been lost."""
        return jnp.array(False) if self.agenda is None else self.agenda.failed


def conditions(structure: Structure, scope: Scope) -> Bool[Array, " events"]:
    """Whether each event's condition holds."""
    return jnp.array([holds(event.condition, scope) for event in structure.events], bool)


def can_tie(structure: Structure) -> bool:
    """Whether two events can have the same priority."""
    priorities = [event.priority for event in structure.events if event.priority is not None]
    distinct = {priority for priority in priorities if isinstance(priority, float)}
    return len(priorities) > max(1, len(distinct))


def before_start(model: Model, values: Float[Array, " species"]) -> Triggers:
    """The triggers an instant before t = 0."""
    structure = model.structure
    events, assigned = structure.events, structure.assigned
    parameters = Named(assigned, stack_values(assigned, model.scope(values)))
    stated = np.array([event.held_before_start is not None for event in events], bool)
    held = np.array([bool(event.held_before_start) for event in events], bool)
    evaluated = conditions(structure, model.scope(values, -1e-300, parameters))
    return Triggers(
        parameters,
        held=jnp.where(stated, held, evaluated),
        pending=jnp.zeros(len(events), bool),
        agenda=empty_agenda(structure),
        fired=jnp.zeros((), jnp.int32) if can_tie(structure) else None,
    )


def look(
    model: Model,
    values: Float[Array, " species"] | Mapping[str, Array],
    t: ArrayLike,
    triggers: Triggers,
) -> Triggers:
    """Note the events whose condition has just turned true, and mark those that are due."""
    structure, scope = model.structure, model.scope(values, t, triggers.parameters)
    now, agenda = conditions(structure, scope), triggers.agenda
    triggered = now & ~triggers.held
    cancelled = ~now & np.array([not event.persistent for event in structure.events], bool)
    pending = (triggers.pending | triggered) & ~cancelled
    if agenda is not None:
        rows = np.array(queued(structure))
        agenda = enter(agenda.without(cancelled[rows]), structure, triggered[rows], scope)
        pending = pending.at[rows].set(agenda.due(t))
    return triggers._replace(held=now, pending=pending, agenda=agenda)


def fire_first(
    model: Model, values: Float[Array, " species"], t: ArrayLike, triggers: Triggers
) -> tuple[Float[Array, " species"], Triggers]:
    """Carry out the first pending event, if there is one. Follow it with `look`."""
    structure, (parameters, held, pending, agenda, fired) = model.structure, triggers
    scope = model.scope(values, t, parameters)
    chosen = pending & (jnp.arange(len(pending)) == _first_in_line(structure, scope, triggers))
    earlier = {}
    if agenda is not None:
        agenda, rows = agenda.after_firing(chosen[np.array(queued(structure))])
        earlier = dict(zip(queued(structure), rows, strict=True))
    assigned = parameters.array
    for i, event in enumerate(structure.events):
        for k, (target, expr) in enumerate(event.assignments):
            new = earlier[i][k] if event.values_at_trigger and i in earlier else scope.value(expr)
            if target in structure.dilution:
                new = new / scope.value(structure.dilution[target])
            if target in structure.index:
                here = np.arange(len(values)) == structure.index[target]
                values = jnp.where(here & chosen[i], new, values)
            else:
                here = np.arange(len(assigned)) == parameters.position(target)
                assigned = jnp.where(here & chosen[i], new, assigned)
    parameters = parameters.like(assigned)
    # A rate rule follows a concentration, but a sudden change of size keeps the amount.
    for name in (name for name in structure.ruled if name in structure.resized):
        size, after = structure.units[name].relative_volume, model.scope(values, t, parameters)
        values = values.at[structure.index[name]].multiply(scope.value(size) / after.value(size))
    fired = None if fired is None else fired + chosen.any()
    return values, Triggers(parameters, held, pending & ~chosen, agenda, fired)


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
