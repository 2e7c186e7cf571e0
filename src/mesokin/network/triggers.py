"""When events fire and what they do: one rule for the rate equations and for simulation."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from mesokin.network.expression import holds
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named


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
    kinetics: Kinetics,
    values: Float[Array, " species"] | Mapping[str, Array],
    t: ArrayLike,
    parameters: Mapping[str, Array],
) -> Bool[Array, " events"]:
    """Whether each event's condition holds, given the species in model units."""
    scope = kinetics.scope(values, t, parameters)
    return jnp.array([holds(event.condition, scope) for event in kinetics.structure.events], bool)


def before_start(kinetics: Kinetics, values: Float[Array, " species"]) -> Triggers:
    """The triggers an instant before t = 0."""
    events = kinetics.structure.events
    parameters = kinetics.constants.select(kinetics.structure.assigned)
    stated = np.array([event.held_before_start is not None for event in events], bool)
    held = np.array([bool(event.held_before_start) for event in events], bool)
    evaluated = conditions(kinetics, values, -1e-300, parameters)
    return Triggers(parameters, jnp.where(stated, held, evaluated), jnp.zeros(len(events), bool))


def look(
    kinetics: Kinetics, values: Float[Array, " species"], t: ArrayLike, triggers: Triggers
) -> Triggers:
    """Mark as pending the events whose condition has just turned true."""
    now = conditions(kinetics, values, t, triggers.parameters)
    return triggers._replace(held=now, pending=triggers.pending | (now & ~triggers.held))


def fire_first(
    kinetics: Kinetics, values: Float[Array, " species"], t: ArrayLike, triggers: Triggers
) -> tuple[Float[Array, " species"], Triggers]:
    """Carry out the first pending event, if there is one. Follow it with `look`."""
    structure, parameters = kinetics.structure, triggers.parameters
    scope = kinetics.scope(values, t, parameters)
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
