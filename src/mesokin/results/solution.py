"""Solutions of the rate equations."""

import dataclasses
from typing import TYPE_CHECKING, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mesokin.errors import listing
from mesokin.network.named import Named
from mesokin.results import plots, tables
from mesokin.results.result import Result
from mesokin.results.units import Convertible, Units, scaled

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Solution(Result, Convertible):
    """A time course of the rate equations, or their steady state. Index it by name.

    Attributes:
        ts: The output times, or None for a steady state.
        values: The species and formulas.
        species: The names in `values` that are species.
        accumulating: The species that a steady state leaves out because they only accumulate.
    """

    ts: Float[Array, " times"] | None
    values: Named
    units: Units
    status: Int[Array, ""]
    species: tuple[str, ...] = eqx.field(static=True)
    accumulating: tuple[str, ...] = eqx.field(static=True, default=())

    def __getitem__(self, name: str) -> Array:
        return self.values[name]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def as_start(self) -> tuple[Named, Float[Array, "species species"], Units]:
        if self.ts is not None:
            return super().as_start()
        return self.values.select(self.species), jnp.zeros((len(self.species),) * 2), self.units

    def _rescaled(self, factors: Named) -> Self:
        values = scaled(self.values, factors)
        return dataclasses.replace(self, values=values, units=self.units.after(factors))

    def _title(self) -> str:
        return "Steady state" if self.ts is None else "Rate equations"

    def _table(self) -> "pd.DataFrame":
        if self.ts is None:
            return tables.statistics(None, {"value": self.values})
        return tables.by_time(self.ts, self.values)

    def _notes(self) -> list[str]:
        return accumulation_note(self.accumulating)

    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None) -> "Axes":
        """Draw the time course, or bars of the steady state."""
        self._require_single()
        values = {name: self[name] for name in plots.chosen(names, self.values.names)}
        if self.ts is None:
            return plots.bars(values, ax, "steady state")
        return plots.time_course(self.ts, values, ax, "value")


def accumulation_note(accumulating: tuple[str, ...]) -> list[str]:
    """The line under a stationary table that says which species are missing from it."""
    return [f"Left out, as they only accumulate: {listing(accumulating)}"] if accumulating else []
