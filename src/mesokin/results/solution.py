"""Solutions of the rate equations."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.network.named import ByName, Named
from mesokin.network.state import Regime
from mesokin.results import plots, tables
from mesokin.results.batch import over_members
from mesokin.results.readouts import Readouts
from mesokin.results.result import Result
from mesokin.results.units import Convertible, Units, scaled

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Solution(Result, Convertible, ByName):
    """A time course of the rate equations, or their steady state.

    Index it by the name of a species, a formula, a parameter or a readout.

    Attributes:
        ts: The output times, or None for a steady state.
        values: The species and formulas.
        species: The names in `values` that are species.
        accumulating: The species that a steady state leaves out because they only accumulate.
    """

    ts: Float[Array, " times"] | None
    values: Named
    readouts: Readouts
    units: Units
    status: Int[Array, ""]
    species: tuple[str, ...] = eqx.field(static=True)
    accumulating: tuple[str, ...] = eqx.field(static=True, default=())

    @property
    def _by_name(self) -> Named:
        return self.values

    @property
    def regime(self) -> Regime:
        """The parameters that events assign, at each time: what a `State` needs of them."""
        return Regime(self.readouts.parameters)

    def __getitem__(self, name: str) -> Array:
        if not isinstance(name, str) or name in self.values or name in dict(self.values.absent):
            return self.values[name]
        if name not in self.readouts.names:
            raise unknown_name(name, (*self.values, *self.readouts.names))
        return jnp.broadcast_to(
            self.readouts.scope(self.values)[name], self.values.array.shape[:-1]
        )

    def __contains__(self, name: str) -> bool:
        if name in self.values:
            return True
        return name in self.readouts.names and name not in dict(self.values.absent)

    def as_start(self) -> tuple[Named, Float[Array, "species species"], Units]:
        if self.ts is not None:
            return super().as_start()
        if self.readouts.structure.steps:
            raise ModelError(
                "these cells rest with steps under way, which this start cannot carry over: start "
                "at the initial values, and let the cells settle before the stimulus"
            )
        return self.values.select(self.species), jnp.zeros((len(self.species),) * 2), self.units

    def _rescaled(self, factors: Named) -> Self:
        values, readouts = (
            scaled(self.values, factors),
            self.readouts.before_converting(self.values),
        )
        return dataclasses.replace(
            self, values=values, readouts=readouts, units=self.units.after(factors)
        )

    def _title(self) -> str:
        return "Steady state" if self.ts is None else "Rate equations"

    def _table(self) -> "pd.DataFrame":
        if self.ts is None:
            return tables.statistics(None, {"value": self.values})
        return tables.by_time(self.ts, self.values)

    def _notes(self) -> list[str]:
        return accumulation_note(self.accumulating)

    @over_members
    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw the time course, or bars of the steady state."""
        values = {name: self[name] for name in plots.chosen(names, self.values.names)}
        if self.ts is None:
            return plots.bars(values, ax, "steady state", style)
        return plots.time_course(self.ts, values, ax, "value", style)


def accumulation_note(accumulating: tuple[str, ...]) -> list[str]:
    """The line under a stationary table that says which species are missing from it."""
    return [f"Left out, as they only accumulate: {listing(accumulating)}"] if accumulating else []
