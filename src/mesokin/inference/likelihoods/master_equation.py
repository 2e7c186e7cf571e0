"""Snapshots of small numbers: each cell is a draw from the master equation's solution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.inference.likelihoods.rows import DataRows, RowTerm, Table, names_read
from mesokin.inference.likelihoods.term import Outcome, Setting
from mesokin.master.result import Distribution
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network
from mesokin.network.state import UNCHANGED, Regime, State
from mesokin.observation.data import Data
from mesokin.observation.measurement import matches
from mesokin.observation.observables import Observation
from mesokin.process.schedule import Schedule, room_for
from mesokin.process.status import blank_unless_ok

# A batch takes a table of this many rows by all the states.
_OUTCOMES_AT_ONCE = 256
# For the Fisher information, the noise on each state is sampled this many times.
_NOISE_DRAWS = 32
# Its doublings stay just below the powers of two to which a set of states is padded.
_LEAST_CORNER = 29
# Where an observable responds less than this fraction of its best, it shows mostly noise.
_WEAKEST_RESPONSE = 0.1


class Tally(NamedTuple):
    """The distinct rows of the data, and how many cells show each at each time.

    Attributes:
        times: The time of each, if an observable reads it.
        outcomes: Which of them each row of the data is.
    """

    measured: Float[Array, "outcomes observables"]
    times: Float[Array, " outcomes"]
    covariates: Float[Array, "outcomes covariates"]
    cells: Float[Array, "times outcomes"]
    outcomes: Int[Array, " rows"]

    @classmethod
    def of(cls, rows: DataRows, places: Int[Array, " rows"], timed: bool) -> "Tally":
        parts = [rows.measured, rows.times[:, None] * timed, rows.covariates]
        table = np.nan_to_num(np.hstack(parts), nan=np.inf)
        distinct, outcomes = np.unique(table, axis=0, return_inverse=True)
        # Padded, so that other data of the same shape seldom need another compilation.
        size = min(max(64, 2 ** (len(distinct) - 1).bit_length()), len(table))
        distinct = np.pad(distinct, ((0, size - len(distinct)), (0, 0)), "edge")
        distinct[np.isinf(distinct)] = np.nan
        cells, count = np.zeros((np.asarray(places).max() + 1, size)), rows.measured.shape[1]
        np.add.at(cells, (np.asarray(places), outcomes), ~np.isnan(rows.measured).all(axis=1))
        parts = (distinct[:, :count], distinct[:, count], distinct[:, count + 1 :], cells, outcomes)
        return cls(*map(jnp.asarray, parts))


class MasterEquationTerm(RowTerm):
    """The measurement noise is summed over all states. It is `exact` if there is none."""

    tally: Tally
    exact: bool = eqx.field(static=True)

    def _solved(self, setting: Setting) -> tuple[Float[Array, "places states"], Callable, Array]:
        """The probabilities, what gives the signals and spreads of states, and the status."""
        found: Distribution = self.solve(setting)
        kinetics = setting.model.kinetics()

        def read(t: Array, covariates: Array, among: Any = slice(None)) -> tuple[Array, Array]:
            def one(state: State) -> tuple[Array, Array]:
                return self.rows.signals(setting.observation, kinetics.scope(state), covariates)

            return jax.vmap(one)(jax.tree.map(lambda x: x[among], found.states_at(t)))

        p = self.by_place(found.probabilities, lambda: found.initial)
        # With all the data in a baseline, no row is at t = 0.
        return p[: len(self.tally.cells)], read, found.status

    def _log_chance(self, setting: Setting, p: Array, y: Array, *given: Array) -> Array:
        """Of the row `y`, for each distribution in `p`, `given` the states' signals and spreads."""
        if self.exact:
            chance, shift = jnp.all(matches(y, given[0]) | jnp.isnan(y), axis=1), 0.0
        else:
            logs = setting.observation.measurement.log_density(y, *given)
            shift = jnp.nan_to_num(lax.stop_gradient(logs.max()), neginf=0.0)
            chance = jnp.exp(logs - shift)
        total = p @ chance
        return jnp.where(total == 0, -jnp.inf, jnp.log(jnp.where(total == 0, 1.0, total)) + shift)

    def evaluate(self, setting: Setting, key: PRNGKeyArray) -> Outcome:
        (p, read, status), tally = self._solved(setting), self.tally

        @jax.checkpoint
        def outcome(row: tuple[Array, Array, Array]) -> Float[Array, " times"]:
            return self._log_chance(setting, p, row[0], *read(*row[1:]))

        logs = lax.map(outcome, tally[:3], batch_size=_OUTCOMES_AT_ONCE).T
        return Outcome(jnp.sum(tally.cells * jnp.where(tally.cells > 0, logs, 0.0)), status)

    def moments(self, setting: Setting) -> tuple[Table, Table]:
        p, read, _ = self._solved(setting)

        def outcome(row: tuple[Array, Array]) -> tuple[Array, Array]:
            mean, variance = setting.observation.measurement.moments(*read(*row))
            return p @ mean, p @ (variance + mean**2) - (p @ mean) ** 2

        found = lax.map(outcome, self.tally[1:3], batch_size=_OUTCOMES_AT_ONCE)
        mean, variance = (x[self.tally.outcomes, self.places] for x in found)
        return mean, variance

    def sample(self, setting: Setting, key: PRNGKeyArray) -> Data:
        (p, read, status), rows = self._solved(setting), self.rows
        first, second = jax.random.split(key)
        # One search serves all times, since each one's probabilities add up to one more.
        ladder = jnp.cumsum(p / p.sum(axis=1, keepdims=True))
        heights = self.places + jax.random.uniform(first, self.places.shape)
        states = jnp.searchsorted(ladder, heights)[:, None] % p.shape[1]
        signal, spread = jax.vmap(read)(rows.times, rows.covariates, states)
        drawn = setting.observation.measurement.draw(second, signal[:, 0], spread[:, 0])
        return rows.filled(blank_unless_ok(drawn, status))

    def root(self, setting: Setting, key: PRNGKeyArray) -> Float[Array, " entries"]:
        """The score of a cell in each state, weighted by how many are expected there."""
        (p, read, _), rows = self._solved(setting), self.rows
        draws = 1 if self.exact else _NOISE_DRAWS
        cells = jnp.zeros(len(p)).at[self.places].add(rows.wanted.any(axis=1))
        typical = jnp.argmax(
            (self.places == jnp.arange(len(p))[:, None]) * rows.wanted.sum(axis=1), axis=1
        )

        def at_time(moment: tuple[Array, ...]) -> Array:
            p, cells, row, key = moment
            given = read(rows.times[row], rows.covariates[row])
            repeated = (jnp.tile(x, (draws, 1)) for x in lax.stop_gradient(given))
            ys = setting.observation.measurement.draw(key, *repeated)
            ys = jnp.where(rows.wanted[row], ys, jnp.nan)
            logs = lax.map(
                lambda y: self._log_chance(setting, p, y, *given), ys, batch_size=_OUTCOMES_AT_ONCE
            )
            weights = jnp.tile(lax.stop_gradient(p), draws) * cells / draws
            return jnp.sqrt(weights) * jnp.where(weights < 1e-30, 0.0, logs)

        return lax.map(at_time, (p, cells, typical, jax.random.split(key, len(p)))).ravel()


def corner_of(net: Network, observation: Observation, rows: DataRows) -> np.ndarray:
    """Molecule counts that would give the largest measurements, however unlikely they are."""
    kinetics = net.kinetics()
    base = kinetics.initial * kinetics.molecules_per_unit + 1
    probes = base + jnp.vstack([jnp.zeros(len(base)), jnp.eye(len(base)), 2 * jnp.eye(len(base))])

    def mean(counts: Array, t: Array, regime: Regime, covariates: Array) -> Array:
        scope = kinetics.scope(State(t, counts / kinetics.volume, regime))
        signal, spread = rows.signals(observation, scope, covariates)
        return signal * jnp.where(observation.measurement.has("binomial"), spread, 1.0)

    reads_assigned = not names_read(net, observation).isdisjoint(net.structure.assigned)
    regimes = _scheduled(kinetics, rows.times) if reads_assigned else UNCHANGED
    of_rows = jax.vmap(mean, (None, 0, 0, 0))
    means = jax.vmap(lambda counts: of_rows(counts, rows.times, regimes, rows.covariates))(probes)
    # The axes of these are species, rows and observables.
    at_base, once, twice = np.split(np.asarray(means), [1, len(base) + 1])
    slopes = once - at_base
    linear = (slopes > 0) & np.isclose(twice - once, slopes, rtol=1e-6, atol=0)
    slopes = np.maximum(slopes, _WEAKEST_RESPONSE * slopes.max(axis=1, keepdims=True))
    more = np.nan_to_num(np.asarray(rows.measured) - at_base) / np.where(linear, slopes, np.inf)
    needed = np.asarray(base) + np.where(linear, more, -np.inf).max(axis=(1, 2))
    # In coarse steps, so that similar data get the same states.
    steps = np.ceil(2 * np.log2(np.maximum(needed / _LEAST_CORNER, 1.0)))
    return np.where(linear.any(axis=(1, 2)), np.ceil(_LEAST_CORNER * 2 ** (steps / 2)), 0.0)


def _scheduled(kinetics: Kinetics, times: Float[Array, " rows"]) -> Regime:
    """The parameters at each time, as far as the clock decides them."""
    levels, end = kinetics.initial_levels, times.max()
    schedule = Schedule.of(kinetics, levels, end, room_for(kinetics, levels, end))
    return Regime(schedule.regime(np.searchsorted(schedule.times, times, "right")).parameters)
