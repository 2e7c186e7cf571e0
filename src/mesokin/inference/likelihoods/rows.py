"""A table of measurements as rows, and what the observation makes of the state in each."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.inference.likelihoods.term import ForwardModel, Setting, SolvedTerm, Times
from mesokin.network.input import Input
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import Regime
from mesokin.numerics.tracing import is_traced
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.observation.padding import padded, padded_data
from mesokin.observation.wiring import Wiring

Table = Float[Array, "rows observables"]


class DataRows(NamedTuple):
    """The rows of all individuals together, with NaN in their padding."""

    data: Data
    wiring: Wiring

    @property
    def _xp(self) -> Any:
        """NumPy for concrete data, since JAX would compile each operation."""
        return jnp if is_traced(self.data) else np

    @property
    def _padding(self) -> Bool[Array, "rows 1"]:
        return self._xp.isnan(self._xp.asarray(self.data.ts)).reshape(-1, 1)

    def columns(self, names: tuple[str, ...]) -> Float[Array, "rows names"]:
        values, xp = self.data.values, self._xp
        table = values.like(xp.asarray(values.array)).select(names).array
        return xp.where(self._padding, np.nan, table.reshape(self.data.ts.size, len(names)))

    @property
    def times(self) -> Float[Array, " rows"]:
        return self._xp.nan_to_num(self._xp.asarray(self.data.ts).ravel())

    @property
    def measured(self) -> Table:
        return self.columns(self.wiring.measured)

    @property
    def covariates(self) -> Float[Array, "rows covariates"]:
        return self.columns(tuple(column for _, column in self.wiring.covariates))

    @property
    def wanted(self) -> Bool[Array, "rows observables"]:
        """Where the design has a measurement. A column with no value at all is to be measured."""
        present = ~self._xp.isnan(self.measured)
        return (present | ~present.any(axis=0)) & ~self._padding

    def distinct_times(self, settled: bool) -> tuple[Times, Int[Array, " rows"]]:
        """The times to solve at, of which `settled` cells need none, and the place of each row."""
        times = np.nan_to_num(np.ravel(self.data.ts), nan=np.nanmin(self.data.ts))
        ts, places = np.unique(np.maximum(times, 0.0), return_inverse=True)
        places = np.where(settled | (times < 0), 0, places + self.wiring.baseline)
        return jax.device_put((None if settled else ts, places))

    def filled(self, measured: Table | float) -> Data:
        """The data with other measurements."""
        data = self.data
        places = np.array([data.values.position(name) for name in self.wiring.measured])
        values = jnp.where(self.wanted, measured, jnp.nan).reshape(*data.ts.shape, -1)
        table = data.values.array.at[..., places].set(values)
        return eqx.tree_at(lambda data: data.values.array, data, table)

    def signals(
        self, observation: Observation, scope: Mapping[str, Any], covariates: Array
    ) -> tuple[Array, Array]:
        """The signals and spreads of one row, given the model's names at its state."""
        return observation.evaluate(self.known(covariates), scope)

    def known(self, covariates: Array) -> Named:
        """Those of one row. NaN must go before any arithmetic, or it would reach the gradients."""
        return Named(tuple(dict(self.wiring.covariates)), jnp.nan_to_num(covariates, nan=1.0))

    def common_inputs(self, net: Network, *, strict: bool) -> dict[str, Input]:
        """The input columns that have one value at each time. If `strict`, all must."""
        inputs = {}
        for name, column in self.wiring.inputs:
            points = np.column_stack([np.ravel(self.data.ts), np.ravel(self.data[column])])
            ts, values = np.unique(points[~np.isnan(points).any(axis=1)], axis=0).T
            if np.all(np.diff(ts) > 0):
                kind: Any = net.inputs[name].kind if name in net.inputs else "linear"
                inputs[name] = Input(ts, values, kind)
            elif strict:
                raise ModelError(
                    f"the input {name} differs between cells of one time: make an "
                    f'Experiment(data, {{"{name}": value}}) of each condition, without that column'
                )
        return inputs


def names_read(net: Network, observation: Observation) -> set[str]:
    """All that the observables depend on. A function may read whatever changes."""
    structure, channels = net.structure, observation.channels
    if any(callable(channel.signal) for channel in channels):
        return {"t", *structure.species, *structure.assigned}
    return structure.reads(name for channel in channels for name in channel.reads)


class RowTerm(SolvedTerm):
    """A term whose rows are independent, given the solution at their times.

    Attributes:
        places: Where each row's time stands among the `ts`. If there is a baseline, place 0 comes
            before those: it is of cells as they start, before any event or step at t = 0.
    """

    places: Int[Array, " rows"]

    @classmethod
    def of(cls, forward: ForwardModel, rows: DataRows, settled: bool, **more: Any) -> Self:
        ts, places = rows.distinct_times(settled)
        return cls(*rows, forward, ts, settled, places, **more)

    @property
    def rows(self) -> DataRows:
        return DataRows(self.data, self.wiring)

    def padded(self) -> Self:
        data = padded_data(self.data, self.wiring)
        return dataclasses.replace(
            super().padded(), data=data, places=self.padded_rows(self.places)
        )

    def padded_rows(self, values: Int[Array, " rows"]) -> np.ndarray:
        """One for each row of the padded data."""
        shape = padded_data(self.data, self.wiring).ts.shape
        return padded(np.asarray(values).reshape(self.data.ts.shape), shape).ravel()

    def by_place(self, solved: Any, initial: Callable[[], Any]) -> Any:
        """What is `solved` for, with a first axis of places. Only a baseline asks for `initial`."""
        if self.settled:
            return jax.tree.map(lambda x: x[None], solved)
        if not self.wiring.baseline:
            return solved
        return jax.tree.map(lambda x, rest: jnp.concatenate([x[None], rest]), initial(), solved)

    def by_row(self, solved: Any, initial: Callable[[], Any]) -> Any:
        return jax.tree.map(lambda x: x[self.places], self.by_place(solved, initial))

    def regimes(self, kinetics: Kinetics, solved: Regime) -> Regime:
        """The parameters that events assign, in each row."""
        assigned = kinetics.structure.assigned
        return self.by_row(solved, lambda: Regime(kinetics.constants.select(assigned)))

    @abc.abstractmethod
    def moments(self, setting: Setting) -> tuple[Table, Table]:
        """The mean and variance of each row, on the scale on which its noise is normal."""

    def residuals(self, setting: Setting, key: PRNGKeyArray) -> dict[str, Array]:
        y, (mean, variance) = self.rows.measured, self.moments(setting)
        distance = setting.observation.measurement.scaled(y) - mean
        table = distance / jnp.sqrt(jnp.where(variance <= 0, jnp.inf, variance))
        table = jnp.where(jnp.isnan(y), jnp.nan, table).reshape(*self.data.ts.shape, -1)
        return dict(Named(setting.observation.names, table))
