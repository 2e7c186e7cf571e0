"""Population averages: the rate equations, with measurement noise."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.deterministic.ode import ode
from mesokin.deterministic.solver.integrate import RTOL
from mesokin.deterministic.steady.state import steady_state
from mesokin.errors import ModelError
from mesokin.inference.likelihoods.residuals import Residuals, standardised
from mesokin.inference.likelihoods.rows import DataRows, RowTerm, Table
from mesokin.inference.likelihoods.term import ForwardModel, Outcome, Setting, Times
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import State
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.observation.wiring import column_input
from mesokin.process.population import Population, Start
from mesokin.results.solution import Solution

# By default a solution has its digits down to this fraction of its peak.
_RESOLVED = 1e-6
# So many times make a curve look smooth.
_CURVE_POINTS = 300


class RateEquations(ForwardModel):
    """The likelihood of population averages: all that scatters them is measurement noise.

    Args:
        rtol: The relative tolerance of each step of the solver.
    """

    rtol: float = eqx.field(static=True, default=RTOL)

    title: ClassVar[str] = "rate equations"
    statistics: ClassVar[tuple[str, ...]] = ("mean",)
    snapshots: ClassVar[bool] = False
    chooses: ClassVar[bool] = False

    def __check_init__(self) -> None:
        if not (isinstance(self.rtol, float) and 0 < self.rtol < 1):
            raise ModelError(f"rtol must be a number between 0 and 1, not {self.rtol!r}")

    def solve(self, net: Network, ts: Times, start: Start, atol: Any = None) -> Solution:
        if ts is None:
            return steady_state(net)
        return ode(net, ts, start=start, rtol=self.rtol, atol=atol)

    def require_fit_for(self, observation: Observation) -> None:
        if observation.measurement.has("binomial").any():
            raise ModelError(
                "binomial noise needs whole counts: use MasterEquation() or JumpFilter()"
            )

    def term(self, net: Network, observation: Observation, rows: DataRows, settled: bool) -> Any:
        self.require_fit_for(observation)
        atol = _tolerance(net, observation, rows, self.rtol)
        return RateEquationTerm.of(self, rows, settled, atol=atol)


class RateEquationTerm(RowTerm):
    """Individuals are replicates of one solution, unless each has inputs of its own."""

    atol: Float[Array, ""] | None

    def solve(self, setting: Setting) -> Solution:
        if self.atol is None or self.ts is None:
            return super().solve(setting)
        assert isinstance(self.forward, RateEquations)
        return self.forward.solve(setting.model, self.ts, setting.start, self.atol)

    def signals(self, setting: Setting) -> tuple[Table, Table, Int[Array, ""]]:
        """The signal and the spread of each row, and the status."""
        if not self.wiring.inputs or self.data.ts.ndim == 1:
            return self._from_one_solve(setting)

        def individual(own: tuple[Data, Array]) -> tuple[Table, Table, Array]:
            return dataclasses.replace(self, data=own[0], places=own[1])._from_one_solve(setting)

        places = self.places.reshape(self.data.ts.shape)
        signal, spread, status = lax.map(individual, (self.data, places))
        return jnp.concatenate(signal), jnp.concatenate(spread), status.max()

    def _from_one_solve(self, setting: Setting) -> tuple[Table, Table, Int[Array, ""]]:
        net, rows = setting.model, self.rows
        kinds = {name: course.kind for name, course in net.inputs.items()}
        inputs = {
            name: column_input(self.data.ts, self.data.values[column], kinds.get(name, "linear"))
            for name, column in self.wiring.inputs
        }
        net = net.set(inputs) if inputs else net
        found, kinetics = self.solve(setting._replace(model=net)), net.kinetics()

        def initial() -> Array:
            levels = Population.of(setting.start).mean(kinetics)
            return kinetics.read(found.species, State.initial(levels))

        def row(state: State, covariates: Array) -> tuple[Array, Array]:
            return rows.signals(setting.observation, kinetics.scope(state), covariates)

        values = self.by_row(found.values.select(found.species).array, initial)
        regimes = self.regimes(kinetics, found.regime)
        states = State(rows.times, Named(found.species, values), regimes)
        return *jax.vmap(row)(states, rows.covariates), found.status

    def densely(self, stepped: Sequence[str] = ()) -> Self:
        """The design with many more times, for curves. The `stepped` columns are choices."""
        ts, wiring = np.atleast_2d(self.data.ts), self.wiring
        curves = np.ones(len(ts) if wiring.inputs or wiring.covariates else 1)
        ends = curves * np.nanmin(ts, initial=0.0), curves * np.nanmax(ts)
        dense = self.with_times_between(*ends, stepped)
        return self.of(self.forward, dense, self.settled, atol=self.atol)

    def with_times_between(self, firsts: Any, lasts: Any, stepped: Sequence[str]) -> DataRows:
        """The first individuals, each with further times. Inputs keep their own knots."""
        data, wiring = self.data, self.wiring
        ts = np.atleast_2d(data.ts)[: len(firsts)]
        grid = np.linspace(firsts, lasts, _CURVE_POINTS, axis=1)
        times = np.hstack([ts, grid])
        order, columns = np.argsort(times, axis=1, kind="stable"), {}
        for name in data.columns:
            old = np.atleast_2d(data[name])[: len(ts)]
            new = np.full(grid.shape, np.nan)
            for i, known in enumerate(~np.isnan(old + ts)):
                if known.any() and name in stepped:
                    later = np.searchsorted(ts[i, known], grid[i])
                    new[i] = old[i, known].take(later, mode="clip")
                elif known.any() and name not in dict(wiring.inputs).values():
                    new[i] = np.interp(grid[i], ts[i, known], old[i, known])
            columns[name] = np.take_along_axis(np.hstack([old, new]), order, axis=1)
        return DataRows(Data(np.take_along_axis(times, order, axis=1), columns), wiring)

    def evaluate(self, setting: Setting, key: PRNGKeyArray) -> Outcome:
        signal, spread, status = self.signals(setting)
        measurement, y = setting.observation.measurement, self.rows.measured
        root = measurement.root(signal, spread, ~jnp.isnan(y))
        pointwise = measurement.log_density(y, signal, spread).reshape(-1, self.data.ts.shape[-1])

        def residuals() -> Residuals:
            return standardised(self.data, measurement, y, *measurement.moments(signal, spread))

        return Outcome(pointwise.sum(), status, (pointwise,), (root,), residuals)

    def moments(self, setting: Setting) -> tuple[Table, Table]:
        return setting.observation.measurement.moments(*self.signals(setting)[:2])

    def sample(self, setting: Setting, key: PRNGKeyArray) -> Data:
        signal, spread, _ = self.signals(setting)
        return self.rows.filled(setting.observation.measurement.draw(key, signal, spread))

    def root(self, setting: Setting, key: PRNGKeyArray) -> Float[Array, " entries"]:
        signal, spread, _ = self.signals(setting)
        return setting.observation.measurement.root(signal, spread, self.rows.wanted)


def _tolerance(net: Network, observation: Observation, rows: DataRows, rtol: float) -> Array | None:
    """An absolute tolerance, if log-normal data lie so far below the peak that they need one."""
    logged = observation.measurement.logged
    if not logged.any():
        return None
    kinetics, ys = net.kinetics(), np.asarray(rows.measured)[:, logged]

    def signal(values: Array) -> Array:
        scope = kinetics.scope(State.initial(values * kinetics.relative_volumes))
        return rows.signals(observation, scope, rows.covariates[0])[0][logged]

    least = np.nanmin(ys, axis=0, initial=np.inf)
    depth = least / np.fmax(np.nanmax(ys, axis=0, initial=1e-300), signal(kinetics.initial))
    if not depth.min() < 100 * _RESOLVED:
        return None
    gain = np.nan_to_num(np.abs(jax.jacfwd(signal)(kinetics.initial)), posinf=0.0).max(axis=1)
    # As many decades again serve the rates that a search tries on its way.
    floor = least / np.where(gain > 0, gain, 1.0) * np.minimum(depth, _RESOLVED)
    return jnp.asarray(max(rtol * floor.min(), 1e-290))
