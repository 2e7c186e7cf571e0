"""What a solution can give by name besides its species and formulas."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure


class Readings(eqx.Module):
    """Parameters and readouts. They are worked out when asked for, so a solve pays nothing.

    Attributes:
        constants: The parameters at t = 0, and the volume.
        changing: At each output time: `t`, the inputs and the parameters that events assign.
        unconverted: The solution's values in model units, once its own have been converted.
    """

    constants: Named
    changing: Named
    unconverted: Named | None
    structure: Structure = eqx.field(static=True)

    @classmethod
    def of(cls, kinetics: Kinetics, changing: Named) -> Self:
        names, values = kinetics.constants.names, kinetics.constants.array
        constants = Named((*names, "volume"), jnp.append(values, kinetics.volume))
        return cls(constants, changing, None, kinetics.structure)

    @property
    def names(self) -> tuple[str, ...]:
        structure = self.structure
        return (*structure.constants, *structure.inputs, *structure.running)

    def read(self, name: str, values: Named) -> Array:
        """The value of `name` at each of the points at which the solution has these `values`."""
        values = values if self.unconverted is None else self.unconverted
        constants = self.constants.array
        if constants.ndim < values.array.ndim:
            constants = constants[..., None, :]
        sources = (values, self.changing, self.constants.like(constants))
        found = Scope(sources, self.structure.running)[name]
        return jnp.broadcast_to(found, values.array.shape[:-1])
