"""The units of a result's values."""

from collections.abc import Sequence
from typing import Self

import equinox as eqx
from jaxtyping import Array, Float

from mesokin.network.kinetics import Kinetics, stack_values
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.structure import Unit


class Units(eqx.Module):
    """What one unit of each value is in molecules, as an amount, and as a concentration."""

    molecules: Named
    amount: Named
    concentration: Named

    @classmethod
    def of(cls, kinetics: Kinetics, names: Sequence[str], scope: Scope | None = None) -> Self:
        """The model's own units for these species and formulas, at the start or in `scope`."""
        scope = kinetics.scope(kinetics.initial) if scope is None else scope
        units = [kinetics.structure.units.get(name, Unit()) for name in names]
        relative_volume, amount, concentration = (
            stack_values([unit[i] for unit in units], scope) for i in range(3)
        )
        molecules = kinetics.volume * relative_volume
        return cls(*(Named(names, x) for x in (molecules, amount, concentration)))

    def after(self, factors: Named) -> Self:
        """The units once each value has been multiplied by its factor."""
        parts = (self.molecules, self.amount, self.concentration)
        return type(self)(*(part.like(part.array / factors.array) for part in parts))


class Convertible:
    """Conversions for a result that has `units` and can rescale its values."""

    units: Units

    def _rescaled(self, factors: Named) -> Self:
        raise NotImplementedError

    def counts(self) -> Self:
        """The same result in molecules."""
        return self._rescaled(self.units.molecules)

    def amounts(self) -> Self:
        """The same result as amounts: in an SBML file's substance units, otherwise molecules."""
        return self._rescaled(self.units.amount)

    def concentrations(self) -> Self:
        """The same result as concentrations."""
        return self._rescaled(self.units.concentration)


def scaled(values: Named, factors: Named, power: int = 1) -> Named:
    """`values` times the factors of the same names. Only the factors' axes may be batch axes."""
    return values.like(values.array * aligned(factors, values.names, values.array.ndim) ** power)


def aligned(factors: Named, names: Sequence[str], ndim: int) -> Float[Array, "*batch names"]:
    """The factors for `names`, with axes inserted before the last to make `ndim` in all."""
    array = factors.select(names).array
    return array.reshape(*array.shape[:-1], *[1] * (ndim - array.ndim), len(names))
