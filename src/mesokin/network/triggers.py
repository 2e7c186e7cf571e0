"""When events fire and what they do: one rule for the rate equations and for simulation."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from mesokin.network.expression import holds
from mesokin.network.kinetics import stack_values
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure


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
        pending: The events whose condition has turned true and that have yet to fire.
    """

    parameters: Named
    held: Bool[Array, " events"]
    pending: Bool[Array, " events"]


def conditions(
    model: Model,
    values: Float[Array, " species"] | Mapping[str, Array],
    t: ArrayLike,
    parameters: Mapping[str, Array],
) -> Bool[Array, " events"]:
    """Whether each event's condition holds, given the species in model units."""
    scope = model.scope(values, t, parameters)
    return jnp.array([holds(event.condition, scope) for event in model.structure.events], bool)


def before_start(model: Model, values: Float[Array, " species"]) -> Triggers:
    """The triggers an instant before t = 0."""
    events, assigned = model.structure.events, model.structure.assigned
    parameters = Named(assigned, stack_values(assigned, model.scope(values)))
    stated = np.array([event.held_before_start is not None for event in events], bool)
    held = np.array([bool(event.held_before_start) for event in events], bool)
    evaluated = conditions(model, values, -1e-300, parameters)
    return Triggers(parameters, jnp.where(stated, held, evaluated), jnp.zeros(len(events), bool))


def look(
    model: Model,
    values: Float[Array, " species"] | Mapping[str, Array],
    t: ArrayLike,
    triggers: Triggers,
) -> Triggers:
    """Mark as pending the events whose condition has just turned true."""
    now = conditions(model, values, t, triggers.parameters)
    return triggers._replace(held=now, pending=triggers.pending | (now & ~triggers.held))


def fire_first(
    model: Model, values: Float[Array, " species"], t: ArrayLike, triggers: Triggers
) -> tuple[Float[Array, " species"], Triggers]:
    """Carry out the first pending event, if there is one. Follow it with `look`."""
    structure, parameters = model.structure, triggers.parameters
    scope = model.scope(values, t, parameters)
    chosen = triggers.pending & (jnp.arange(len(structure.events)) == jnp.argmax(triggers.pending))
    assigned = parameters.array
    for i, event in enumerate(structure.events):
        for target, expr in event.assignments:
            if target in structure.index:
                here = np.arange(len(values)) == structure.index[target]
                values = jnp.where(here & chosen[i], scope.value(expr), values)
            else:
                here = np.arange(len(assigned)) == parameters.position(target)
                assigned = jnp.where(here & chosen[i], scope.value(expr), assigned)
    return values, Triggers(parameters.like(assigned), triggers.held, triggers.pending & ~chosen)
