"""A table of measurements as independent rows, and what the observation makes of each."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mesokin.inference.likelihoods.term import SolvedTerm
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.observation.wiring import Wiring

Table = Float[Array, "rows observables"]


def columns(data: Data, names: tuple[str, ...]) -> Float[Array, "rows names"]:
    """These columns with the rows of all individuals together, and NaN in their padding."""
    table = data.values.select(names).array.reshape(data.ts.size, len(names))
    return jnp.where(jnp.isnan(data.ts).reshape(-1, 1), jnp.nan, table)


def wanted(data: Data, wiring: Wiring) -> Bool[Array, "rows observables"]:
    """Where the design has a measurement. A column with no value at all is one to be measured."""
    present = ~jnp.isnan(columns(data, wiring.measured))
    return (present | ~present.any(axis=0)) & ~jnp.isnan(data.ts).reshape(-1, 1)


def filled(data: Data, wiring: Wiring, measured: Table | float) -> Data:
    """The data with other measurements."""
    places = np.array([data.values.position(name) for name in wiring.measured])
    values = jnp.where(wanted(data, wiring), measured, jnp.nan).reshape(*data.ts.shape, -1)
    return eqx.tree_at(
        lambda x: x.values.array, data, data.values.array.at[..., places].set(values)
    )


def signals(
    observation: Observation, wiring: Wiring, covariates: Array, scope: Mapping[str, Any]
) -> tuple[Array, Array]:
    """The signals and spreads of one row."""
    # NaN must go before any arithmetic, or it would reach the gradients.
    known = Named([name for name, _ in wiring.covariates], jnp.nan_to_num(covariates, nan=1.0))
    return observation.evaluate(known, scope)


def species_read(net: Network, observation: Observation) -> tuple[str, ...]:
    """The species that the observables depend on. A function may read any."""
    if any(callable(channel.signal) for channel in observation.channels):
        return net.species
    read = net.structure.reads(name for channel in observation.channels for name in channel.reads)
    return tuple(name for name in net.species if name in read)


class DataRows(eqx.Module):
    """The data, and where the time of each row stands among the distinct ones."""

    data: Data
    places: Int[Array, " rows"]
    wiring: Wiring = eqx.field(static=True)

    @classmethod
    def of(cls, data: Data, wiring: Wiring, settled: bool) -> tuple["DataRows", Array | None]:
        """The readings and their distinct times, of which there are none if all is stationary."""
        ts = np.maximum(np.asarray(data.ts).ravel(), 0.0)
        distinct, places = np.unique(np.nan_to_num(ts, nan=np.nanmin(ts)), return_inverse=True)
        rows = cls(data, jnp.asarray(places * (not settled)), wiring)
        return rows, None if settled else jnp.asarray(distinct)

    @property
    def times(self) -> Float[Array, " rows"]:
        return jnp.nan_to_num(self.data.ts.ravel())

    @property
    def measured(self) -> Table:
        return columns(self.data, self.wiring.measured)

    @property
    def covariates(self) -> Float[Array, "rows covariates"]:
        return columns(self.data, tuple(column for _, column in self.wiring.covariates))

    @property
    def wanted(self) -> Bool[Array, "rows observables"]:
        return wanted(self.data, self.wiring)

    def filled(self, measured: Table) -> Data:
        return filled(self.data, self.wiring, measured)

    def residuals(self, observation: Observation, mean: Table, variance: Table) -> dict[str, Array]:
        """Given the moments of each row, on the scale on which its noise is normal."""
        y = self.measured
        distance = observation.measurement.scaled(y) - mean
        table = distance / jnp.sqrt(jnp.where(variance <= 0, jnp.inf, variance))
        table = jnp.where(jnp.isnan(y), jnp.nan, table).reshape(*self.data.ts.shape, -1)
        return dict(Named(observation.names, table))


class RowTerm(SolvedTerm):
    """A term whose rows are independent, given the solution at their times.

    Cells that were measured before t = 0 are as they start.
    """

    rows: DataRows

    @property
    def data(self) -> Data:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.rows.data

    @property
    def wiring(self) -> Wiring:
        return self.rows.wiring

    @property
    def baseline(self) -> bool:
        return self.wiring.baseline

    @property
    def driven(self) -> dict[str, str]:
        return dict(self.rows.wiring.inputs)
