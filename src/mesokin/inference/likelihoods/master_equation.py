"""Snapshots of small numbers: each cell is a draw from the master equation, on chosen states."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.inference.likelihoods.rows import DataRows, RowTerm, Table, names_read
from mesokin.inference.likelihoods.term import ForwardModel, Outcome, Setting, Times, scatter_root
from mesokin.master.equation import describe, pose, solve_or_project
from mesokin.master.projection import project
from mesokin.master.result import Distribution
from mesokin.master.solution import solve
from mesokin.master.solvers.breakpoints import choose_mesh, is_stepwise
from mesokin.master.task import Goal, Task
from mesokin.master.truncation import Truncation
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import UNCHANGED, Regime, State
from mesokin.network.subsystem import accumulating, non_accumulating
from mesokin.observation.data import Data
from mesokin.observation.measurement import matches
from mesokin.observation.observables import Observation
from mesokin.process.population import Start
from mesokin.process.rounding import warn_if_totals_round
from mesokin.process.schedule import Leg, Schedule, room_for
from mesokin.process.status import Status, blank_unless_ok, first_failure

# Away from where the states were chosen, a solve fails at this multiple of the error bound.
_SLACK = 5.0
# Up to this error a solution on too few states still serves a search.
_ROUGH = 0.02
# Losing a probability ε lowers the log-likelihood of N cells by up to ε N. These bound ε and ε N.
_MOST_LOST, _MOST_LOST_CELLS = 2e-4, 2.0
# A batch takes a table of this many rows by all the states.
_OUTCOMES_AT_ONCE = 256
# For the Fisher information, the noise on each state is sampled this many times.
_NOISE_DRAWS = 32
# Its doublings stay just below the powers of two to which a set of states is padded.
_LEAST_CORNER = 29
# Where an observable responds less than this fraction of its best, it shows mostly noise.
_WEAKEST_RESPONSE = 0.1


@dataclasses.dataclass(frozen=True)
class _Alike:
    """States that equal any others with the same content, so that they share a compilation."""

    content: tuple
    states: Truncation = dataclasses.field(compare=False)

    @classmethod
    def of(cls, states: Truncation) -> "_Alike":
        leaves = jax.tree.leaves([getattr(states, f.name) for f in dataclasses.fields(states)])
        return cls(tuple(x.tobytes() if isinstance(x, np.ndarray) else x for x in leaves), states)


class FiniteStateProjection(ForwardModel):
    """For the names `keep`, to an error `bound`, on states that reach at least to `corner`."""

    keep: tuple[str, ...] = eqx.field(static=True, default=())
    bound: float = eqx.field(static=True, default=1e-7)
    corner: Float[np.ndarray, " species"] | None = None
    choice: _Alike | None = eqx.field(static=True, default=None)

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
            bound=min(_MOST_LOST, _MOST_LOST_CELLS / rows.data.ts.size),
            corner=corner_of(net, observation, rows),
        )
        zeros = [name for name, value in observation.parameters.items() if value == 0]
        exact = all(c.noise == "normal" and c.spread in zeros for c in observation.channels)
        # In a baseline, any parameter may have its value from before.
        timed = rows.wiring.baseline or not read.isdisjoint({"t", *net.inputs})
        tally = Tally.of(rows, rows.distinct_times(settled)[1], timed)
        return MasterEquationTerm.of(forward, rows, settled, tally=tally, exact=exact)

    def at_equilibrium(self, net: Network) -> Self:
        if accumulating(net.structure) or not self.keep:
            return type(self)(non_accumulating(net.structure))
        # A stimulus can make species matter that have no effect on the kept ones until then.
        followed = pose(net, np.zeros(1), None, None, self.keep).transitions.known
        keep = tuple(itertools.compress(net.species, followed))
        # Its error adds to that of the time course.
        return dataclasses.replace(self, keep=keep, bound=self.bound / 10)

    def solve(self, net: Network, ts: Times, start: Start) -> Distribution:
        """Its status fails well before its values turn NaN, as a search can use them."""
        task, states = pose(net, ts, start, None, self.keep), self.choice and self.choice.states
        goal = Goal(_ROUGH, resolved=False)
        states, found = solve_or_project(task, goal, states, "a chosen likelihood")
        error = jnp.maximum(found.error.max(), 1 - found.solved.probabilities[-1].sum())
        found = found._replace(
            status=first_failure(found.status, (error > _ROUGH, Status.TRUNCATED))
        )
        status = first_failure(
            found.status,
            (error > _SLACK * self.bound, Status.TRUNCATED),
            (found.solved.unresolved, Status.TOO_FEW_SUBSTEPS),
        )
        return dataclasses.replace(describe(task, found), states=states, status=status).checked()

    def chosen(self, net: Network, ts: Times, start: Start) -> Self:
        """New states hold the old ones, so that they still suffice where those did."""
        task, goal = pose(net, ts, start, None, self.keep), Goal(self.bound, repeated=True)
        old, corner = self.choice and self.choice.states, self.corner
        if old is not None:
            corner = np.maximum(
                old.graph.counts[old.graph.inner].max(axis=0), 0 if corner is None else corner
            )
        states = project(task, goal, corner)[0]
        if not (ts is None or states.implicit or is_stepwise(reacting := task.reacting)):
            mesh = _mesh(reacting, np.asarray(ts), np.zeros(0) if old is None else old.mesh)
            finer = dataclasses.replace(task, ts=jnp.asarray(np.union1d(ts, mesh)))
            states = project(finer, goal, corner)[0]
            if not states.implicit:
                states = dataclasses.replace(states, mesh=np.append(states.mesh, mesh))
                states = _trimmed(task, states, goal)
        if old is not None and _suffice(old, task, goal, states):
            return self
        return dataclasses.replace(self, choice=_Alike.of(states))

    def review(self, net: Network, ts: Times, start: Start) -> None:
        if start is None:
            warn_if_totals_round(net)


def _mesh(kinetics: Kinetics, ts: np.ndarray, mesh: np.ndarray) -> np.ndarray:
    """Stops between which no quarter may hide a pulse, which is what a solve checks."""
    # One molecule more of everything, so that no rate is zero for want of it.
    values = kinetics.initial + 1 / kinetics.molecules_per_unit
    cell = Named(kinetics.structure.species, values[None])
    while True:
        stops = np.unique([0.0, *ts, *mesh])
        quarters = np.unique(np.linspace(stops[:-1], stops[1:], 5))
        spans = Leg(quarters[:-1], quarters[1:], None, None)
        places = np.unique(np.searchsorted(stops, choose_mesh(kinetics, cell, spans)))
        if not len(places):
            return mesh
        mesh = np.append(mesh, (stops[places - 1] + stops[places]) / 2)


def _suffice(old: Truncation, task: Task, goal: Goal, new: Truncation) -> bool:
    """Whether the old states lose little, are accurate, and have room for terms as the new do."""
    found = solve(task, old, goal)
    lost = float(found.solved.lost.sum())
    roomy = new.terms * new.substeps <= 2 * old.terms * old.substeps
    return roomy and int(found.status) == Status.OK and lost <= goal.tol / 5


def _trimmed(task: Task, states: Truncation, goal: Goal) -> Truncation:
    """With no more time steps and terms than the goal needs: a fit pays for them many times."""
    # A third of the room for terms still lets the rates grow several times over.
    states = dataclasses.replace(states, depth=12 - math.log(goal.tol), terms=states.terms // 3)
    counts = (j * 2**i for i in itertools.count(1) for j in (2, 3))
    for substeps in itertools.takewhile(lambda count: count < states.substeps, counts):
        terms = states.terms * states.substeps // substeps
        fewer = dataclasses.replace(states, substeps=substeps, terms=terms)
        if solve(task, fewer, goal).error.max() < goal.tol / 2:
            return fewer
    return states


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
        total = jnp.sum(tally.cells * jnp.where(tally.cells > 0, logs, 0.0))
        return Outcome(total, status, roots=(scatter_root(logs, tally.cells),))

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
