"""The units of a result's values."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import equinox as eqx
import jax
from jaxtyping import Array, Float

from mesokin.errors import ModelError
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.stacking import stack_values
from mesokin.numerics.lattice import snapped

FIELDS = ("molecules", "amount", "concentration")


class Units(eqx.Module):
    """What one unit of each value is in molecules, as an amount, and as a concentration.

    Attributes:
        unknown: Pairs of a field that means nothing for this result, and the reason.
    """

    molecules: Named
    amount: Named
    concentration: Named
    unknown: tuple[tuple[str, str], ...] = eqx.field(static=True, default=())

    @classmethod
    def of(cls, kinetics: Kinetics, names: Sequence[str], scope: Scope | None = None) -> Self:
        """The model's own units for these species and formulas, at the start or in `scope`."""
        structure, unknown = kinetics.structure, {}
        if structure.uncounted:
            unknown["molecules"] = f"{structure.uncounted}: set volume=, the molecules per unit"
        if scope is None:
            scope = kinetics.scope(kinetics.at_start)
            if resized := [name for name in structure.resized if name in names]:
                unknown["concentration"] = (
                    f"the compartment of {resized[0]} changes size, which this result does not "
                    "record: divide by a formula for the size"
                )
        units = [structure.unit_of(name) for name in names]
        relative_volume, amount, concentration = (
            stack_values([unit[i] for unit in units], scope) for i in range(3)
        )
        molecules = kinetics.volume * relative_volume
        molecules, amount, concentration = (
            Named(names, x) for x in (molecules, amount, concentration)
        )
        return cls(molecules, amount, concentration, tuple(unknown.items()))

    def after(self, factors: Named) -> Self:
        """The units once each value has been multiplied by its factor."""
        return jax.tree.map(lambda part: part / factors.array, self)

    def lost(self, reason: str, fields: Sequence[str] = FIELDS) -> Self:
        """NaN for these units, so that each conversion to them is refused for this reason."""
        blank = {k: jax.tree.map(lambda x: x * math.nan, getattr(self, k)) for k in fields}
        unknown = dict(self.unknown) | dict.fromkeys(fields, reason)
        return dataclasses.replace(self, unknown=tuple(unknown.items()), **blank)

    def factors(self, field: str) -> Named:
        """One of the three, unless it is unknown."""
        if reason := dict(self.unknown).get(field):
            raise ModelError(reason)
        return getattr(self, field)


class Convertible:
    """Conversions for a result that has `units` and can rescale its values."""

    units: Units

    def _rescaled(self, factors: Named) -> Self:
        raise NotImplementedError

    def _in_units(self, field: str) -> Self:
        return self._rescaled(self.units.factors(field))

    def counts(self) -> Self:
        """The same result in molecules."""
        return self._in_units("molecules")

    def amounts(self) -> Self:
        """The same result as amounts: in an SBML file's substance units, otherwise molecules."""
        return self._in_units("amount")

    def concentrations(self) -> Self:
        """The same result as concentrations."""
        return self._in_units("concentration")


def scaled(values: Named, factors: Named, power: int = 1) -> Named:
    """`values` times the factors of the same names. Only the factors' axes may be batch axes."""
    return values.like(values.array * aligned(factors, values.names, values.array.ndim) ** power)


def scaled_paths(values: Named, factors: Named) -> Named:
    """`scaled`, for paths: those that come to whole molecules do so to the last digit."""
    return values.like(snapped(scaled(values, factors).array))


def aligned(factors: Named, names: Sequence[str], ndim: int) -> Float[Array, "*batch names"]:
    """The factors for `names`, with axes inserted before the last to make `ndim` in all."""
    array = factors.select(names).array
    return array.reshape(*array.shape[:-1], *[1] * (ndim - array.ndim), len(names))
