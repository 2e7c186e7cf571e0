"""Snapshots of small numbers: each cell is a draw from the master equation, on chosen states."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.inference.likelihoods.residuals import ranked
from mesokin.inference.likelihoods.rows import DataRows, RowTerm, Table, names_read
from mesokin.inference.likelihoods.term import ForwardModel, Outcome, Setting, Times, scatter_root
from mesokin.master.description import describe
from mesokin.master.equation import solve_or_project
from mesokin.master.events.rules import rules_of
from mesokin.master.independence import merged
from mesokin.master.posing import Stages, pose_parts
from mesokin.master.projection import solve_as_chosen
from mesokin.master.result import Distribution
from mesokin.master.reuse import states_for_reuse
from mesokin.master.solution import Projection, holds_modes
from mesokin.master.task import Goal, Task
from mesokin.master.truncation import Packed, Truncation
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network, kinetics_of
from mesokin.network.state import UNCHANGED, Regime, State
from mesokin.network.subsystem import accumulating, non_accumulating
from mesokin.numerics.compiled import jit
from mesokin.numerics.padding import padded, rounded_up
from mesokin.numerics.tracing import is_traced
from mesokin.observation.data import Data
from mesokin.observation.measurement import matches
from mesokin.observation.observables import Observation
from mesokin.observation.padding import round_size
from mesokin.observation.wiring import Wiring
from mesokin.process.driver import is_plain
from mesokin.process.population import Start
from mesokin.process.rounding import warn_if_totals_round
from mesokin.process.schedule import Schedule, room_for
from mesokin.process.status import Status, blank_unless_ok, first_failure

# Away from where the states were chosen, a solve fails at this multiple of the error bound.
_SLACK = 5.0
# Up to this error a solution on too few states still serves a search.
_ROUGH = 0.02
# Losing a probability ε lowers the log-likelihood of N cells by up to ε N. These bound ε and ε N.
_MOST_LOST, _MOST_LOST_CELLS = 2e-4, 2.0
# A batch takes a table of this many rows by all the states.
_OUTCOMES_AT_ONCE, _FEWEST_OUTCOMES = 256, 64
# For the Fisher information, the noise on each state is sampled this many times.
_NOISE_DRAWS = 32
# Its doublings stay just below the powers of two to which a set of states is padded.
_LEAST_CORNER = 29
# Where an observable responds less than this fraction of its best, it shows mostly noise.
_WEAKEST_RESPONSE = 0.1


class FiniteStateProjection(ForwardModel):
    """For the names `keep`, to an error `bound`, on states that reach at least to `corner`."""

    keep: tuple[str, ...] = eqx.field(static=True, default=())
    bound: Float[Any, ""] = dataclasses.field(default_factory=lambda: np.float64(1e-7))
    corner: Float[np.ndarray, " species"] | None = None
    choice: tuple[Packed, ...] | None = None
    stages: Stages | None = eqx.field(static=True, default=None)

    title: ClassVar[str] = "master equation"
    statistics: ClassVar[tuple[str, ...]] = ("mean", "variance", "fano", "cv")

    def watching(self, net: Network, names: Iterable[str]) -> Self:
        read = net.structure.reads(names)
        if read.isdisjoint(net.species):
            raise ModelError("the master equation needs an observable that reads a species")
        keep = tuple(name for name in (*net.species, *net.structure.assigned) if name in read)
        return dataclasses.replace(self, keep=keep)

    def term(self, net: Network, observation: Observation, rows: DataRows, settled: bool) -> Any:
        read = names_read(net, observation)
        forward = dataclasses.replace(
            self.watching(net, read),
            bound=np.minimum(_MOST_LOST, _MOST_LOST_CELLS / rows.data.ts.size),
            corner=corner_of(net, observation, rows),
        )
        zeros = [name for name, value in observation.parameters.items() if value == 0]
        exact = all(c.noise == "normal" and c.spread in zeros for c in observation.channels)
        # In a baseline, any parameter may have its value from before.
        timed = rows.wiring.baseline or not read.isdisjoint({"t", *net.inputs})
        tally = Tally.of(rows, rows.distinct_times(settled)[1], timed)
        return MasterEquationTerm.of(forward, rows, settled, tally=tally, exact=exact)

    def at_equilibrium(self, net: Network) -> Self:
        # Its error adds to that of the time course.
        structure, bound = net.structure, self.bound / 10
        if self.keep and (structure.steps or structure.division or structure.varied):
            return dataclasses.replace(self, bound=bound)  # Such a result can start no time course.
        if accumulating(structure) or not self.keep:
            return type(self)(non_accumulating(structure))
        # A stimulus can make species matter that have no effect on the kept ones until then.
        followed = rules_of(structure, self.keep, None)[0].known
        keep = tuple(itertools.compress(net.species, followed))
        return dataclasses.replace(self, keep=keep, bound=bound)

    def solve(self, net: Network, ts: Times, start: Start) -> Distribution:
        """Its status fails well before its values turn NaN, as a search can use them."""
        tasks, goal = self._tasks(net, ts, start), Goal(_ROUGH, resolved=False)
        pairs = zip(tasks, self._states(tasks), strict=True)
        states, found = zip(*(_solve_part(task, goal, own) for task, own in pairs), strict=True)
        error = sum(map(_error_of, found))
        rough = (error > _ROUGH, Status.TRUNCATED)
        found = [x._replace(status=first_failure(x.status, rough)) for x in found]
        result = describe(tasks, found, None if is_traced(self.choice) else states)
        status = first_failure(
            result.status,
            (error > _SLACK * self.bound, Status.TRUNCATED),
            *((x.solved.unresolved, Status.TOO_FEW_SUBSTEPS) for x in found),
        )
        return dataclasses.replace(result, status=status).checked()

    def _tasks(self, net: Network, ts: Times, start: Start) -> list[Task]:
        return pose_parts(net, ts, start, None, self.keep, self.sampling, self.stages)

    def _states(self, tasks: list[Task]) -> list[Truncation | None]:
        return [None] * len(tasks) if self.choice is None else [x.states for x in self.choice]

    def chosen(self, net: Network, ts: Times, start: Start) -> Self:
        tasks = self._tasks(net, ts, start)
        goal, old = Goal(float(self.bound) / len(tasks), repeated=True), self._states(tasks)
        pairs = zip(tasks, old, strict=True)
        new = [states_for_reuse(task, goal, self.corner, own) for task, own in pairs]
        if new == old:
            return self
        return dataclasses.replace(self, choice=tuple(map(Packed.of, new)), stages=tasks[0].stages)

    def review(self, net: Network, ts: Times, start: Start) -> None:
        if start is None:
            warn_if_totals_round(net)


def _solve_part(task: Task, goal: Goal, states: Truncation | None) -> tuple[Truncation, Projection]:
    plain = states is not None and not task.composite and is_plain(task, states.graph)
    if states is not None and plain and states.stationary and holds_modes(task, states):
        return states, solve_as_chosen(task, states, goal)
    return solve_or_project(task, goal, states, "a chosen likelihood")


def _error_of(found: Projection) -> Float[Array, ""]:
    return jnp.maximum(found.error.max(), 1 - found.solved.probabilities[-1].sum())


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
        distinct, outcomes = _distinct(np.hstack(parts), _FEWEST_OUTCOMES)
        size = len(distinct)
        cells, count = np.zeros((np.asarray(places).max() + 1, size)), rows.measured.shape[1]
        np.add.at(cells, (np.asarray(places), outcomes), ~np.isnan(rows.measured).all(axis=1))
        parts = (distinct[:, :count], distinct[:, count], distinct[:, count + 1 :], cells, outcomes)
        return cls(*jax.device_put(parts))


def _distinct(table: np.ndarray, least: int) -> tuple[np.ndarray, Int[np.ndarray, " rows"]]:
    """The distinct rows, padded so that other data seldom compile anew, and which each row is."""
    distinct, places = np.unique(np.nan_to_num(table, nan=np.inf), axis=0, return_inverse=True)
    size = max(round_size(len(distinct)), min(rounded_up(len(distinct), least), _OUTCOMES_AT_ONCE))
    return padded(np.where(np.isinf(distinct), np.nan, distinct), size), places


class Seen(NamedTuple):
    """Some observables, and the states of the parts that they read, which no others do.

    Attributes:
        read: What gives the signals and spreads of states, for a time and covariates.
    """

    p: Float[Array, "places states"]
    read: Callable[..., tuple[Array, Array]]
    columns: Bool[np.ndarray, " observables"]

    def own(self, values: Array, elsewhere: Any = np.nan) -> Array:
        return values if self.columns.all() else jnp.where(self.columns, values, elsewhere)


class MasterEquationTerm(RowTerm):
    """The measurement noise is summed over all states. It is `exact` if there is none."""

    tally: Tally
    exact: bool = eqx.field(static=True)

    def padded(self) -> Self:
        term, tally = super().padded(), self.tally
        more = 0 if self.ts is None else len(term.ts) - len(self.ts)  # pyright: ignore[reportArgumentType]
        cells = np.pad(np.asarray(tally.cells), ((0, more), (0, 0)))
        outcomes = self.padded_rows(tally.outcomes)
        return dataclasses.replace(term, tally=tally._replace(cells=cells, outcomes=outcomes))

    def _solved(self, setting: Setting) -> tuple[list[Seen], Array]:
        """The groups of observables that are independent of each other, and the status."""
        found: Distribution = self.solve(setting)
        kinetics, channels = setting.model.kinetics(), setting.observation.channels
        found.require_in_states(names_read(setting.model, setting.observation), "an observable")

        def seen(group: set[Any]) -> Seen:
            within = found.over(group)

            def read(t: Array, covariates: Array, among: Any = slice(None)) -> tuple[Array, Array]:
                def one(state: State) -> tuple[Array, Array]:
                    return self.rows.signals(setting.observation, kinetics.scope(state), covariates)

                return jax.vmap(one)(jax.tree.map(lambda x: x[among], within.states_at(t)))

            p = self.by_place(within.probabilities, lambda: within.initial)
            columns = np.array([i in group for i in range(len(channels))])
            # With all the data in a baseline, no row is at t = 0.
            return Seen(p[: len(self.tally.cells)], read, columns)

        # An observable, given by its number, links the parts that it reads.
        links: list[Any] = [part.varying for part in found.parts]
        varying = {name for link in links for name in link}
        for i, channel in enumerate(channels):
            read = setting.model.structure.reads(channel.reads) & varying
            links.append({i, *(varying if callable(channel.signal) else read or links[0])})
        groups = [seen(group) for group in merged(links) if not group <= varying]
        return groups, found.status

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
        (groups, status), tally = self._solved(setting), self.tally

        @jax.checkpoint
        def outcome(row: tuple[Array, Array, Array]) -> Float[Array, " times"]:
            first, *others = (
                self._log_chance(setting, x.p, x.own(row[0]), *x.read(*row[1:])) for x in groups
            )
            return sum(others, first)

        logs = lax.map(outcome, tally[:3], batch_size=_OUTCOMES_AT_ONCE).T
        total = jnp.sum(tally.cells * jnp.where(tally.cells > 0, logs, 0.0))
        unmeasured = jnp.isnan(self.rows.measured).all(axis=1, keepdims=True)
        pointwise = jnp.where(unmeasured, 0.0, logs[self.places, tally.outcomes, None])
        residuals = functools.partial(ranked, self, setting.observation.measurement, groups)
        return Outcome(total, status, (pointwise,), (scatter_root(logs, tally.cells),), residuals)

    def moments(self, setting: Setting) -> tuple[Table, Table]:
        groups, _ = self._solved(setting)

        def outcome(row: tuple[Array, Array]) -> tuple[Any, Any]:
            means, variances = 0.0, 0.0
            for seen in groups:
                p, (mean, variance) = (
                    seen.p,
                    setting.observation.measurement.moments(*seen.read(*row)),
                )
                means = seen.own(p @ mean, means)
                variances = seen.own(p @ (variance + mean**2) - (p @ mean) ** 2, variances)
            return means, variances

        found = lax.map(outcome, self.tally[1:3], batch_size=_OUTCOMES_AT_ONCE)
        mean, variance = (x[self.tally.outcomes, self.places] for x in found)
        return mean, variance

    def sample(self, setting: Setting, key: PRNGKeyArray) -> Data:
        (groups, status), rows, drawn = self._solved(setting), self.rows, np.nan
        for seen, own in zip(groups, _keys(key, len(groups)), strict=True):
            p, (first, second) = seen.p, jax.random.split(own)
            # One search serves all times, since each one's probabilities add up to one more.
            ladder = jnp.cumsum(p / p.sum(axis=1, keepdims=True))
            heights = self.places + jax.random.uniform(first, self.places.shape)
            states = jnp.searchsorted(ladder, heights)[:, None] % p.shape[1]
            signal, spread = jax.vmap(seen.read)(rows.times, rows.covariates, states)
            values = setting.observation.measurement.draw(second, signal[:, 0], spread[:, 0])
            drawn = seen.own(values, drawn)
        return rows.filled(blank_unless_ok(drawn, status))

    def root(self, setting: Setting, key: PRNGKeyArray) -> Float[Array, " entries"]:
        groups, _ = self._solved(setting)
        pairs = zip(groups, _keys(key, len(groups)), strict=True)
        return jnp.concatenate([self._root(setting, seen, own) for seen, own in pairs])

    def _root(self, setting: Setting, seen: Seen, key: PRNGKeyArray) -> Float[Array, " entries"]:
        """The score of a cell in each state, weighted by how many are expected there."""
        (p, read, columns), rows = seen, self.rows
        wanted = jnp.asarray(rows.wanted) & columns
        draws = 1 if self.exact else _NOISE_DRAWS
        cells = jnp.zeros(len(p)).at[self.places].add(wanted.any(axis=1))
        typical = jnp.argmax(
            (self.places == jnp.arange(len(p))[:, None]) * wanted.sum(axis=1), axis=1
        )

        def at_time(moment: tuple[Array, ...]) -> Array:
            p, cells, row, key = moment
            given = read(rows.times[row], rows.covariates[row])
            repeated = (jnp.tile(x, (draws, 1)) for x in lax.stop_gradient(given))
            ys = setting.observation.measurement.draw(key, *repeated)
            ys = jnp.where(wanted[row], ys, jnp.nan)
            logs = lax.map(
                lambda y: self._log_chance(setting, p, y, *given), ys, batch_size=_OUTCOMES_AT_ONCE
            )
            weights = jnp.tile(lax.stop_gradient(p), draws) * cells / draws
            return jnp.sqrt(weights) * jnp.where(weights < 1e-30, 0.0, logs)

        return lax.map(at_time, (p, cells, typical, jax.random.split(key, len(p)))).ravel()


def _keys(key: PRNGKeyArray, count: int) -> list[PRNGKeyArray]:
    return [key] if count == 1 else list(jax.random.split(key, count))


def corner_of(net: Network, observation: Observation, rows: DataRows) -> np.ndarray:
    """Molecule counts that would give the largest measurements, however unlikely they are."""
    read, structure = names_read(net, observation), net.structure
    timed = not read.isdisjoint({"t", *net.inputs, *structure.assigned})
    distinct, places = _distinct(np.column_stack([rows.times * timed, rows.covariates]), 1)
    times, covariates, kinetics = distinct[:, 0], distinct[:, 1:], kinetics_of(net)
    regimes = UNCHANGED if read.isdisjoint(structure.assigned) else _scheduled(kinetics, times)
    initial, volume, relative = map(
        np.asarray, (kinetics.initial, kinetics.volume, kinetics.relative_volumes)
    )
    base, one = initial * volume * relative + 1, np.eye(len(initial))
    probes = base + np.vstack([np.zeros(len(base)), one, 2 * one])
    cells = (times, regimes, covariates)
    means = np.asarray(_responses(rows.wiring, kinetics, observation, probes, cells))[:, places]
    # The axes of these are species, rows and observables.
    at_base, once, twice = np.split(means, [1, len(base) + 1])
    slopes = once - at_base
    linear = (slopes > 0) & np.isclose(twice - once, slopes, rtol=1e-6, atol=0)
    slopes = np.maximum(slopes, _WEAKEST_RESPONSE * slopes.max(axis=1, keepdims=True))
    more = np.nan_to_num(np.asarray(rows.measured) - at_base) / np.where(linear, slopes, np.inf)
    needed = base + np.where(linear, more, -np.inf).max(axis=(1, 2))
    # In coarse steps, so that similar data get the same states.
    steps = np.ceil(2 * np.log2(np.maximum(needed / _LEAST_CORNER, 1.0)))
    return np.where(linear.any(axis=(1, 2)), np.ceil(_LEAST_CORNER * 2 ** (steps / 2)), 0.0)


@functools.partial(jit, static_argnums=0)
def _responses(
    wiring: Wiring, kinetics: Kinetics, observation: Observation, probes: Array, cells: tuple
) -> Float[Array, "probes cells observables"]:
    """The mean measurements at these counts, in cells with their times, regimes and covariates."""
    rows = DataRows(None, wiring)  # pyright: ignore[reportArgumentType]

    def mean(counts: Array, t: Array, regime: Regime, covariates: Array) -> Array:
        scope = kinetics.scope(State(t, counts / kinetics.volume, regime))
        signal, spread = rows.signals(observation, scope, covariates)
        return signal * jnp.where(observation.measurement.has("binomial"), spread, 1.0)

    return jax.vmap(lambda counts: jax.vmap(mean, (None, 0, 0, 0))(counts, *cells))(probes)


def _scheduled(kinetics: Kinetics, times: Float[Any, " rows"]) -> Regime:
    """The parameters at each time, as far as the clock decides them."""
    levels, end = kinetics.initial_levels, times.max()
    schedule = Schedule.of(kinetics, levels, end, room_for(kinetics, levels, end))
    return Regime(schedule.regime(np.searchsorted(schedule.times, times, "right")).parameters)
