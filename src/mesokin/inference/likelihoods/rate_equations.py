"""Population averages: the rate equations, with measurement noise."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.deterministic.ode import ode
from mesokin.deterministic.solver.integrate import RTOL
from mesokin.inference.likelihoods.rows import DataRows, RowTerm, Table, signals
from mesokin.inference.likelihoods.term import Outcome, Setting, normal_root
from mesokin.network.input import Input
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import UNCHANGED, State
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.observation.wiring import column_input
from mesokin.process.population import Population

# By default a solution has its digits down to this fraction of its peak.
_RESOLVED = 1e-6


class RateEquationTerm(RowTerm):
    """Individuals are replicates of one solution, unless each has inputs of its own."""

    atol: Float[Array, ""] | None

    def solve(self, setting: Setting) -> Any:
        if self.atol is None or self.ts is None:
            return super().solve(setting)
        return ode(setting.model, self.ts, start=setting.start, atol=self.atol)  # pyright: ignore[reportArgumentType]

    def signals(self, setting: Setting) -> tuple[Table, Table, Int[Array, ""]]:
        """The signal and the spread of each row, and the status."""
        rows, data = self.rows, self.data
        rows = (rows.places, rows.times, rows.covariates)
        if not self.rows.wiring.inputs:
            return self._course(setting, *rows)

        def individual(ts: Array, columns: Named, *rows: Array) -> tuple[Table, Table, Array]:
            kinds = {name: course.kind for name, course in setting.model.inputs.items()}
            inputs: dict[str, Input] = {
                name: column_input(ts, columns[column], kinds.get(name, "linear"))
                for name, column in self.rows.wiring.inputs
            }
            return self._course(setting._replace(model=setting.model.set(inputs)), *rows)

        if data.ts.ndim == 1:
            return individual(data.ts, data.values, *rows)
        rows = tuple(x.reshape(*data.ts.shape, *x.shape[1:]) for x in rows)
        signal, spread, status = jax.lax.map(
            lambda x: individual(*x), (data.ts, data.values, *rows)
        )
        return jnp.concatenate(signal), jnp.concatenate(spread), status.max()

    def _course(
        self, setting: Setting, places: Array, times: Array, covariates: Array
    ) -> tuple[Table, Table, Int[Array, ""]]:
        found, kinetics = self.solve(setting), setting.model.kinetics()

        def row(values: Array, t: Array, covariates: Array) -> tuple[Array, Array]:
            scope = kinetics.scope(State(t, found.values.like(values), UNCHANGED))
            return signals(setting.observation, self.rows.wiring, covariates, scope)

        values = jnp.atleast_2d(found.values.array)[places]
        if self.baseline and not self.settled:
            # The solution at t = 0 already shows any event or step at that time.
            levels = Population.of(setting.start).mean(kinetics)
            before = jnp.minimum(times, 0.0)
            first = jax.vmap(
                lambda t: kinetics.read(found.values.names, State(t, levels, UNCHANGED))
            )(before)
            values = jnp.where(times[:, None] < 0, first, values)
        return *jax.vmap(row)(values, times, covariates), found.status

    def densely(self) -> "RateEquationTerm":
        """The design with many more times, for drawing curves. Inputs keep their own knots."""
        data, wiring = self.data, self.rows.wiring
        ts = np.atleast_2d(data.ts)[: None if wiring.inputs or wiring.covariates else 1]
        grid = np.linspace(np.nanmin(data.ts, initial=0.0), np.nanmax(data.ts), 300)
        times = np.hstack([ts, np.tile(grid, (len(ts), 1))])
        order, columns = np.argsort(times, axis=1, kind="stable"), {}
        for name in data.columns:
            old = np.atleast_2d(data[name])[: len(ts)]
            new = np.full((len(ts), len(grid)), np.nan)
            for i, known in enumerate(~np.isnan(old + ts)):
                if known.any() and name not in self.driven.values():
                    new[i] = np.interp(grid, ts[i, known], old[i, known])
            columns[name] = np.take_along_axis(np.hstack([old, new]), order, axis=1)
        dense = Data(np.take_along_axis(times, order, axis=1), columns)
        rows, ts = DataRows.of(dense, wiring, self.settled)
        return RateEquationTerm(self.forward, ts, self.settled, rows, self.atol)

    def evaluate(self, setting: Setting, key: PRNGKeyArray) -> Outcome:
        signal, spread, status = self.signals(setting)
        terms = setting.observation.measurement.log_density(self.rows.measured, signal, spread)
        return Outcome(terms.sum(), status)

    def _moments(self, setting: Setting) -> tuple[Table, Table]:
        return setting.observation.measurement.moments(*self.signals(setting)[:2])

    def residuals(self, setting: Setting, key: PRNGKeyArray) -> dict[str, Array]:
        return self.rows.residuals(setting.observation, *self._moments(setting))

    def sample(self, setting: Setting, key: PRNGKeyArray) -> Data:
        measurement = setting.observation.measurement
        return self.rows.filled(measurement.draw(key, *self.signals(setting)[:2]))

    def root(self, setting: Setting, key: PRNGKeyArray) -> Float[Array, " entries"]:
        mean, variance = self._moments(setting)
        counted = self.rows.wanted & (variance != 0)
        shifts, scales = normal_root(mean, jnp.where(counted, variance, 1.0))
        # A Poisson count's variance tells nothing that its mean does not.
        scales *= np.invert(setting.observation.measurement.has("poisson"))
        return jnp.append(shifts * counted, scales)


def tolerance_for(net: Network, observation: Observation, rows: DataRows) -> Array | None:
    """An absolute tolerance, if log-normal data lie so far below the peak that they need one."""
    logged = observation.measurement.has("lognormal")
    if not logged.any():
        return None
    kinetics, ys = net.kinetics(), np.asarray(rows.measured)[:, logged]

    def signal(values: Array) -> Array:
        scope = kinetics.scope(State.initial(values * kinetics.relative_volumes))
        return signals(observation, rows.wiring, rows.covariates[0], scope)[0][logged]

    least = np.nanmin(ys, axis=0, initial=np.inf)
    depth = least / np.fmax(np.nanmax(ys, axis=0, initial=1e-300), signal(kinetics.initial))
    if not depth.min() < 100 * _RESOLVED:
        return None
    gain = np.nan_to_num(np.abs(jax.jacfwd(signal)(kinetics.initial)), posinf=0.0).max(axis=1)
    # As many decades again serve the rates that a search tries on its way.
    floor = least / np.where(gain > 0, gain, 1.0) * np.minimum(depth, _RESOLVED)
    return jnp.asarray(max(RTOL * floor.min(), 1e-290))
