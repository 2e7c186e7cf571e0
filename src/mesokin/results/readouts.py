"""What a result can give by name besides the species and formulas that it holds."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from mesokin.network.expression import call
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure


class Readouts(eqx.Module):
    """Parameters and readouts. They are worked out when asked for, so a solve pays nothing.

    Attributes:
        clock: The time and the inputs at each output.
        parameters: Those that events assign or that differ between runs, shaped to broadcast.
        constants: The parameters at t = 0, and the volume.
        unconverted: The result's values in model units, once its own have been converted.
    """

    structure: Structure = eqx.field(static=True)
    clock: dict[str, Array]
    parameters: Mapping[str, Array]
    constants: Named = eqx.field(default_factory=lambda: Named((), jnp.zeros(0)))
    unconverted: Named | None = None

    @classmethod
    def of(cls, kinetics: Kinetics, ts: Array | None, parameters: Mapping[str, Array]) -> Self:
        names, values = kinetics.constants.names, kinetics.constants.array
        constants = Named((*names, "volume"), jnp.append(values, kinetics.volume))
        courses = {} if ts is None else {"t": lambda t: t, **kinetics.inputs}
        clock = {name: jax.vmap(course)(ts) for name, course in courses.items()}
        return cls(kinetics.structure, clock, parameters, constants)

    @property
    def names(self) -> tuple[str, ...]:
        structure = self.structure
        return (*structure.constants, *structure.inputs, *structure.running)

    def before_converting(self, values: Named) -> Self:
        return dataclasses.replace(self, unconverted=self.unconverted or values)

    def scope(self, values: Named) -> Scope:
        """The result's `values` in its own units, and every other name in the model's."""
        constants = self.constants.array
        if constants.ndim < values.array.ndim:
            constants = constants[..., None, :]
        known = (self.parameters, self.clock, self.constants.like(constants))
        model = Scope((self.unconverted or values, *known), self.structure.running)
        return Scope((values, model), {})

    def in_units(self, field: str) -> tuple[Named, Named]:
        """The `unconverted` values, and for each of them the factor to one field of `Units`."""
        values = self.unconverted
        assert values is not None
        scope, factors = self.scope(values), []
        for name in values:
            unit = self.structure.unit_of(name)
            molecules = call("*", "volume", unit.relative_volume)
            factor = scope.value(molecules if field == "molecules" else getattr(unit, field))
            factors.append(jnp.broadcast_to(factor, values.array.shape[:-1]))
        return values, values.like(jnp.stack(factors, axis=-1))
