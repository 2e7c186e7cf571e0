"""The result that every filter returns."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.errors import ModelError, listing
from mesokin.filtering.estimates import Estimates
from mesokin.filtering.filter import Filter, FilterPlan, Keep
from mesokin.filtering.forward_pass import ForwardPass, forward_pass
from mesokin.filtering.gradients import doubting_thresholds
from mesokin.filtering.individuals import Individual, at_times
from mesokin.filtering.likelihood import likelihood_of
from mesokin.filtering.priors import bounds_of
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.substeps import checked_pass
from mesokin.network.named import ByName, Named
from mesokin.noise.slow_scale.timescales import Separation, separation
from mesokin.noise.stepping import Euler, FixedSteps, Substeps
from mesokin.numerics.compiled import filter_jit
from mesokin.numerics.tracing import is_traced
from mesokin.observation.data import Data
from mesokin.observation.wiring import inputs_note
from mesokin.process.arguments import as_times
from mesokin.process.schedule import Leg
from mesokin.process.status import blank_unless_ok
from mesokin.results import plots
from mesokin.results.batch import over_members
from mesokin.results.result import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Filtered(Result, ByName):
    """States, parameters and the likelihood of time courses. Arrays are shaped as `data.ts` is.

    Attributes:
        log_likelihood: Of all the data. It is −∞ for a failure.
        log_likelihoods: Of each individual.
        terms: Of each time's data, given the earlier ones.
        predicted: Each noiseless observable, given the data before each time.
        residuals: The data less that prediction, in standard deviations with the noise included.
        ess: A particle filter's effective sample size at each time, or None.
        method: The filter.
        substeps: The sub-steps taken. Pass them back as `substeps=` under `jit` or `vmap`.
    """

    log_likelihood: Float[Array, ""]
    log_likelihoods: Float[Array, "*individuals"]
    predicted: Estimates
    residuals: Named
    ess: Float[Array, "*individuals times"] | None
    status: Int[Array, ""]
    terms: Float[Array, "*individuals times"]
    _states: Estimates
    _signals: Estimates
    _path: tuple[Individual, Float[Array, "individuals rows size"]] | None
    _problem: FilterProblem
    method: Filter = eqx.field(static=True)
    substeps: Substeps | Euler | None = eqx.field(static=True)
    _plan: FilterPlan = eqx.field(static=True)

    @property
    def ts(self) -> Float[Array, "*individuals times"]:
        return self._problem.data.ts

    @property
    def filtered(self) -> Estimates:
        """Species, formulas, parameters and observables, given the data up to each time."""
        return _merged(self._states, self._signals)

    @property
    def smoothed(self) -> Estimates:
        """The same given the later data too. Each access runs the filter again."""
        self._require_single()
        steps = self.substeps.fixed() if self.substeps else FixedSteps()
        return _smoothed(self._plan._replace(keep=Keep.HISTORY), self._problem, steps, self.status)

    @property
    def mean(self) -> Named:
        return self.filtered.mean

    @property
    def variance(self) -> Named:
        return self.filtered.variance

    @property
    def sd(self) -> Named:
        return self.filtered.sd

    @property
    def _by_name(self) -> Named:
        return self.mean

    def band(self, name: str, level: float = 0.95) -> tuple[Array, Array]:
        """The lower and upper end of a central interval about the filtered mean."""
        return self.filtered.band(name, level)

    @property
    def parameters(self) -> Named:
        """The estimated parameters after all the data. `result[name]` follows one over time."""
        self._require_single()
        names, last = self._problem.estimated, jnp.sum(~jnp.isnan(jnp.atleast_2d(self.ts)[-1])) - 1
        means = self._states.mean.select(names).array
        return Named(names, (means if self.ts.ndim == 1 else means[-1])[last])

    @property
    def sampled(self) -> tuple[str, ...]:
        """The species and estimated parameters that particles sample."""
        shown, sampled = self._problem.shown, set(self._plan.split.sampled)
        species = (name for name, parts in shown.items() if not sampled.isdisjoint(parts))
        return (*species, *(name for name in self._problem.estimated if name in sampled))

    @property
    def linear(self) -> tuple[str, ...]:
        """Those that a Gaussian describes."""
        names = (*self._problem.shown, *self._problem.estimated)
        return tuple(name for name in names if name not in self.sampled)

    @property
    def collapsed(self) -> Bool[Array, ""]:
        """Whether at some time so few particles mattered that the results cannot be trusted."""
        if self.ess is None:
            return jnp.zeros(self.status.shape, bool)
        ess = self.ess if is_traced(self.ess) else np.asarray(self.ess)
        few = ess < self.method.fewest_particles
        return jax.device_put(few.reshape(*self.status.shape, -1).any(axis=-1))

    @property
    def separation(self) -> Separation | None:
        """For an EKF with fast species, the worst separation of timescales that it met."""
        self._require_single()
        if self._path is None:
            return None
        met = _linearisations(self._plan, self._problem.padded(), *self._path)
        return separation(*(np.asarray(x)[~np.asarray(self._path[0].rows.spare)] for x in met))

    def forecast(self, ts: ArrayLike) -> Estimates:
        """What `filtered` gives, at times from the last of the data on. Inputs keep their value."""
        self._require_single()
        data, times = self._problem.data, np.asarray(as_times(ts))
        past, values = np.asarray(data.ts), np.asarray(data.values)
        last = np.nanmax(past, axis=-1, keepdims=True)
        if times[0] < last.max():
            raise ModelError(
                f"a forecast starts at the end of the data, t = {last.max():g}, or later"
            )
        future = np.broadcast_to(times, (*past.shape[:-1], len(times)))
        unseen = np.full((*future.shape, len(data.columns)), np.nan)
        longer = Data(
            np.concatenate([np.where(np.isnan(past), last, past), future], axis=-1),
            data.values.like(jnp.asarray(np.concatenate([values, unseen], axis=-2))),
            data.individuals,
            replicates=True,
        )
        problem = dataclasses.replace(self._problem, data=longer)
        substeps = Euler(self.substeps.dt) if isinstance(self.substeps, Euler) else None
        whole = result_of(self._plan, problem, self.method, substeps).checked().filtered
        ends = np.arange(-len(times), 0)
        return jax.tree.map(lambda x: jnp.take(x, ends, past.ndim - 1) if x.ndim else x, whole)

    def _title(self) -> str:
        return f"{self.method.title}: log-likelihood {float(self.log_likelihood):.6g}"

    def _table(self) -> "pd.DataFrame":
        table = self.filtered.to_dataframe()
        return table.set_index(list(table.columns[: self.ts.ndim]))

    def _notes(self) -> list[str]:
        notes = []
        if self.ess is not None:
            roles = (listing(names) or "none" for names in (self.sampled, self.linear))
            notes.append("Sampled: {}. Linear: {}.".format(*roles))
            verdict = ": the cloud collapsed" if self.collapsed else ""
            notes.append(f"Smallest effective sample size {np.nanmin(self.ess):.1f}{verdict}.")
        if self._problem.estimated:
            notes.append(f"Estimates after all the data: {self.parameters!r}")
        notes += inputs_note(self._problem.wiring.inputs)
        if measures := self.separation:
            notes.append("Separation of timescales: ε1 = {:.2g}, ε2 = {:.2g}.".format(*measures))
        return notes + ([] if self.substeps is None else [f"Steps: {self.substeps}."])

    @over_members
    def plot(
        self,
        names: plots.Names = None,
        *,
        individual: Any = None,
        ax: "Axes | None" = None,
        **style: Any,
    ) -> "Axes":
        """Draw one individual's filtered means and 95% bands, by default of the observables.

        The data are drawn over each observable.
        """
        problem, signals = self._problem, self._signals
        names = plots.chosen(names, signals.mean.names)
        ax = _merged(signals, self._states).plot(names, individual=individual, ax=ax, **style)
        columns = dict(zip(signals.mean, problem.wiring.measured, strict=True))
        row = signals.row_of(individual)
        for name, line in zip(names, list(ax.lines)[-len(names) :], strict=True):
            if name in columns:
                points = (np.asarray(x)[row] for x in (self.ts, problem.data[columns[name]]))
                ax.plot(*points, ".", color=line.get_color())
        return ax


def _merged(first: Estimates, second: Estimates) -> Estimates:
    """The names of both. An observable may have a species' name, and then the first's counts."""
    more = [name for name in second.mean if name not in first.mean]
    places = np.array([second.mean.position(name) for name in more], int)
    xp = jnp if is_traced(first, second) else np

    def joined(a: Named, b: Named) -> Named:
        both = xp.concatenate([xp.asarray(a.array), xp.asarray(b.array)[..., places]], axis=-1)
        return Named((*a.names, *more), jax.device_put(both))

    mean, variance = joined(first.mean, second.mean), joined(first.variance, second.variance)
    return dataclasses.replace(first, mean=mean, variance=variance)


@filter_jit
def _estimates(
    plan: FilterPlan, problem: FilterProblem, done: ForwardPass, moments: tuple, status: Array
) -> tuple[Estimates, Estimates]:
    """Of the problem's outputs, and of its observables."""
    moments = blank_unless_ok(moments, status)
    mean, variance = (at_times(problem, done.individuals, x) for x in moments)
    priors = zip(problem.estimated, problem.priors, strict=True)
    bounds = {name: bounds_of(prior) for name, prior in priors if name not in plan.split.linear}
    data, cut = problem.data, len(problem.outputs)

    def part(names: tuple[str, ...], which: slice) -> Estimates:
        moments = Named(names, mean[..., which]), Named(names, variance[..., which])
        return Estimates(data.ts, *moments, data.individuals, bounds)

    return part(problem.outputs, slice(cut)), part(problem.observation.names, slice(cut, None))


@filter_jit
def _smoothed(
    plan: FilterPlan, problem: FilterProblem, steps: FixedSteps, status: Array
) -> Estimates:
    def each(individual: Individual, history: Any) -> tuple[Array, Array]:
        system = plan.system(problem, steps, individual)
        return plan.method.smooth(system, history, individual.rows)

    done = forward_pass(plan, problem, steps)
    moments = done.records.history
    if not problem.mixes(plan.method.exact):
        moments = lax.map(lambda own: each(*own), (done.individuals, moments))
    moments = doubting_thresholds(problem.model, moments)
    return _merged(*_estimates(plan, problem, done, moments, status))


@filter_jit
def _linearisations(
    plan: FilterPlan, problem: FilterProblem, individuals: Individual, means: Array
) -> tuple[Array, Array, Array]:
    """What `separation` takes, at the end of each row."""

    def at(individual: Individual, leg: Leg, z: Array) -> tuple[Array, Array, Array]:
        transition = plan.system(problem, FixedSteps(), individual).transition
        sde, state = transition.at(z, leg.end, leg.following)
        local = sde.linearise(state)
        return local.jacobian, local.fast_jacobian, local.storage

    return jax.vmap(jax.vmap(at, (None, 0, 0)))(individuals, individuals.rows.leg, means)


def result_of(
    plan: FilterPlan, problem: FilterProblem, method: Filter, given: int | Substeps | Euler | None
) -> Filtered:
    """Run the filter."""
    posed, substeps, steps, done, coarse = checked_pass(plan, problem, given)
    result = _assemble(plan, posed, method, steps, done, coarse)
    result = dataclasses.replace(result, substeps=substeps)
    return result if posed is problem else _trimmed(result, problem)


@filter_jit
def _assemble(
    plan: FilterPlan,
    problem: FilterProblem,
    method: Filter,
    steps: FixedSteps,
    done: ForwardPass,
    coarse: Bool[ArrayLike, ""],
) -> Filtered:
    totals, terms, status, *_ = likelihood_of(problem, steps, done, coarse)
    records, shaped = done.records, functools.partial(at_times, problem, done.individuals)
    found = records.filtered, records.predicted, records.residuals
    filtered, predicted, residuals = doubting_thresholds(problem.model, found)
    states, signals = _estimates(plan, problem, done, filtered, status)
    sizes = method.effective_sizes(records)
    return Filtered(
        log_likelihood=totals.sum(),
        log_likelihoods=totals,
        predicted=_estimates(plan, problem, done, predicted, status)[1],
        residuals=Named(problem.observation.names, shaped(blank_unless_ok(residuals, status))),
        ess=None if sizes is None else shaped(sizes),
        status=status,
        terms=terms,
        _states=states,
        _signals=signals,
        _path=(done.individuals, records.visited[:, :, 1]) if method.fast_species else None,
        _problem=problem,
        method=method,
        substeps=None,
        _plan=plan,
    )


def _trimmed(result: Filtered, problem: FilterProblem) -> Filtered:
    """The result for padded data, cut on the host to that of the `problem` itself."""
    data = problem.data

    def cut(tree: Any, shape: tuple[int, ...] = data.ts.shape) -> Any:
        return jax.device_put(jax.tree.map(lambda x: np.asarray(x)[(*map(slice, shape),)], tree))

    def estimates(x: Estimates) -> Estimates:
        return Estimates(data.ts, cut(x.mean), cut(x.variance), data.individuals, x.bounds)

    return dataclasses.replace(
        result,
        log_likelihoods=cut(result.log_likelihoods, data.ts.shape[:-1]),
        predicted=estimates(result.predicted),
        residuals=cut(result.residuals),
        ess=cut(result.ess),
        terms=cut(result.terms),
        _states=estimates(result._states),
        _signals=estimates(result._signals),
        _problem=problem,
    )
