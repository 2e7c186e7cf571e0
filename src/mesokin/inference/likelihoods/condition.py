"""An experiment in the form that a likelihood computes with, and the checks that lead to it."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from mesokin.errors import MesokinWarning, ModelError, unknown_name
from mesokin.filtering.filter import Filter
from mesokin.filtering.run import pose
from mesokin.inference.likelihoods.experiment import Experiment, Values, settable, with_values
from mesokin.inference.likelihoods.master_equation import FiniteStateProjection
from mesokin.inference.likelihoods.periods import PeriodsTerm
from mesokin.inference.likelihoods.rate_equations import RateEquations
from mesokin.inference.likelihoods.residuals import when
from mesokin.inference.likelihoods.rows import DataRows, names_read
from mesokin.inference.likelihoods.start import Own, PreEquilibration, StartRule, read_start
from mesokin.inference.likelihoods.statistics import Statistics, StatisticsTerm
from mesokin.inference.likelihoods.term import ForwardModel, LikelihoodTerm, Outcome, Setting
from mesokin.inference.likelihoods.time_series import TimeSeriesTerm
from mesokin.master.equation import MasterEquation
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.subsystem import accumulating
from mesokin.observation.baseline import with_first_inputs
from mesokin.observation.data import Data
from mesokin.observation.faults import require_usable_data
from mesokin.observation.observables import Observation
from mesokin.observation.tables.read import as_data
from mesokin.observation.wiring import wire
from mesokin.process.arguments import Sampling, as_sampling, require_network
from mesokin.process.cycles import follows_the_clock, recurring_events
from mesokin.process.population import Start
from mesokin.process.status import Status, first_failure
from mesokin.results.result import Result

_CHOICES = """method= must name the likelihood, since the data alone do not tell it:
  population averages                  RateEquations()
  time courses of single cells         EKF(), EKF(fast=[...]), UKF(), RBPF(), JumpFilter()
  snapshots of different cells         MasterEquation() for counts, LNA() or SSLNA() for large ones
  Statistics (means, variances, ...)   LNA(), SSLNA(), MasterEquation(), RateEquations()"""


class LikelihoodOptions(NamedTuple):
    """The arguments that all experiments share."""

    method: Any
    start: Start = None
    inputs: Mapping[str, str] | None = None
    process_noise: Any = None
    substeps: Any = None
    sampling: Sampling | None = None


class Condition(eqx.Module):
    """An experiment under its conditions, whose names are `held`."""

    term: LikelihoodTerm
    model: Any
    observation: Observation | None
    rule: StartRule
    held: tuple[str, ...] = eqx.field(static=True)

    @property
    def names(self) -> set[str]:
        """Those that values can be given for."""
        return {*settable(self.model), *settable(self.observation)}.difference(self.held)

    @property
    def rugged(self) -> bool:
        """Whether its log-likelihood can jump between values for which no choices were made."""
        return False

    def part(self, number: int, count: int) -> Self | None:
        """One of so many of one shape whose outcomes add up to its own, if that saves time."""
        return None

    def setting(self, values: Values) -> Setting:
        model, start = self.rule.at(with_values(self.model, values, self.held), values)
        return Setting(model, with_values(self.observation, values, self.held), start)

    def of_one_cell(self, values: Values, own: Own) -> "Condition":
        """A plain condition with the `values` and a cell's `own`, which it also had at rest."""
        model, observation = (
            with_values(x, values, self.held) for x in (self.model, self.observation)
        )
        return Condition(self.term, own(model), observation, self.rule.of_one_cell(values, own), ())

    def typical(self, values: Values) -> tuple[LikelihoodTerm, Setting]:
        """A term and a setting that show the usual state of the cells."""
        return self.term, self.setting(values)

    def residuals(self, values: Values, key: PRNGKeyArray) -> dict[str, Array]:
        return self.term.residuals(self.setting(values), key)

    def sample(self, values: Values, key: PRNGKeyArray, **options: Any) -> Any:
        return self.term.sample(self.setting(values), key, **options)

    def root(self, values: Values, key: PRNGKeyArray) -> Array:
        return self.term.root(self.setting(values), key)

    def notes(self) -> list[str]:
        """What a summary must say of how its data were read."""
        return []

    def chosen(self, values: Values) -> Self:
        condition = dataclasses.replace(self, rule=self.rule.chosen(values))
        if not self.term.chooses:
            return condition
        # An approximation may well be poor at a guess: `review` judges it at the optimum.
        with warnings.catch_warnings(action="ignore", category=MesokinWarning):
            term = self.term.chosen(condition.setting(values))
        return dataclasses.replace(condition, term=term)

    def for_search(self) -> Self:
        """With the choices that a search needs at its start, which may be far from the optimum."""
        return self.chosen({})

    def chosen_for(self, values: Values, own: Own) -> Self:
        """With choices that also suffice for a cell that has its `own` values."""
        cell, rule = self.of_one_cell(values, own).chosen({}), self.rule
        if isinstance(cell.rule, PreEquilibration):
            rule = dataclasses.replace(rule, forward=cell.rule.forward)
        return dataclasses.replace(self, term=cell.term, rule=rule)

    def review(self, values: Values, key: Any) -> None:
        self.rule.review(values)
        if self.term.chooses:
            self.term.review(self.setting(values), key)

    def evaluate(self, values: Values, key: PRNGKeyArray, checking: Any = None) -> Outcome:
        setting = self.setting(values)
        outcome = self.term.evaluate(setting, key)
        status = first_failure(
            setting.start.status if isinstance(setting.start, Result) else Status.OK,
            outcome.status,
            (~(outcome.log_likelihood < jnp.inf), Status.NOT_FINITE),
            (outcome.log_likelihood == -jnp.inf, Status.IMPOSSIBLE_DATA),
        )
        return outcome._replace(status=status, residuals=when(checking, outcome.residuals))


def prepare(
    model: Any, observation: Any, experiment: Experiment, options: LikelihoodOptions
) -> Condition:
    """The checked condition of one experiment, with its choices still to be made."""
    method, data = _checked_method(options), as_data(experiment.data)
    observation = experiment.observation or observation
    _require_kinds(model, observation, data, method)
    if experiment.periods is not None and not (
        isinstance(method, RateEquations) and isinstance(data, Data)
    ):
        raise ModelError(
            "periods= needs a table and method=RateEquations(): otherwise use conditions= and "
            "before=, and write later changes as events, `when t >= 5: ...`"
        )
    given, before = dict(experiment.conditions or {}), dict(experiment.before or {})
    known = (*settable(model), *settable(observation))
    for name in given.keys() - {*known}:
        raise unknown_name(name, known, "condition")
    model, observation = with_values(model, given), with_values(observation, given)
    start = options.start if experiment.start is None else experiment.start
    rule, stationary = read_start(start, experiment.before)
    at_rest = stationary or getattr(data, "ts", 0) is None  # as stationary statistics are
    sampling = _checked_sampling(experiment.sampling or options.sampling, model, method, at_rest)
    method = method if isinstance(method, Filter) else method.sampled(sampling)

    if isinstance(method, Filter):
        key = jax.random.key(0) if method.random else None
        rest = (key, rule.start, options.process_noise, None, options.inputs)
        problem = pose(model, observation, data, method, *rest)
        term = TimeSeriesTerm.of(problem, method, options.substeps)
    elif isinstance(data, Statistics):
        if data.ts is None and (before or not (stationary or start is None)):
            raise ModelError("stationary statistics have no start: give them ts= for a time course")
        stationary = stationary and data.ts is not None
        term = StatisticsTerm.of(method, model, data)
    else:
        if method.snapshots and not stationary and start is None and np.nanmax(data.ts) <= 0:
            raise ModelError(
                "every cell is measured at t = 0, where all have the initial values: for cells "
                'at rest, pass start="stationary"'
            )
        observation = with_zero_sds(observation, data, model) if method.snapshots else observation
        averages = isinstance(method, RateEquations)
        rows = _independent_rows(model, observation, data, options.inputs, averages)
        if experiment.periods is not None or np.isinf(data.ts).any():
            if stationary or start is not None:
                raise ModelError(
                    "periods and measurements at t = inf take no start= or before=: give the "
                    "earlier conditions as a period from -inf, and initial values in the first"
                )
            term = PeriodsTerm.through(experiment.periods, method, model, observation, rows)
            return Condition(term, model, observation, rule, tuple(given))
        model = model.set(rows.common_inputs(model, strict=True)) if method.snapshots else model
        structure = model.structure
        changing = before or rows.wiring.inputs or follows_the_clock(structure)
        settled = stationary and not (changing or _accumulates(model, observation))
        term = method.term(model, observation, rows, settled)

    held = (*given, *dict(term.wiring.inputs))
    if stationary:
        # What is zero until an event sets it can switch a reaction off, and must then stay zero.
        held += tuple(name for name in _set_by_stimuli(model) if model[name] == 0)
        rule = PreEquilibration.of(model, term, held, before, sampling)
    if term.wiring.baseline:
        rule.require_rest(with_first_inputs(model, term.data, term.wiring), term)
    return Condition(term, model, observation, rule, held)


def _accumulates(net: Network, observation: Observation) -> bool:
    """Whether cells at rest need a time course.

    Delays and own values rule one out, so there only what is measured counts.
    """
    structure = net.structure
    if structure.steps or structure.varied:
        return not names_read(net, observation).isdisjoint(accumulating(structure))
    return bool(accumulating(structure))


def _checked_sampling(
    sampling: Sampling | None, model: Any, method: ForwardModel | Filter, at_rest: bool
) -> Sampling | None:
    """None unless the cells divide."""
    if not isinstance(model, Network):
        return None
    follows_cells = isinstance(method, Filter)
    sampling = as_sampling(sampling, model.structure, at_rest=at_rest and not follows_cells)
    if follows_cells and sampling == "population":
        raise ModelError("a filter follows one cell, which is a lineage: leave sampling= out")
    return sampling if model.structure.division else None


def _set_by_stimuli(model: Any) -> list[str]:
    """The parameters that no event assigns while cells rest."""
    if not isinstance(model, Network):
        return []
    cycling = {name for x in recurring_events(model.structure) for name, _ in x.assignments}
    return [name for name in model.structure.assigned if name not in cycling]


def _checked_method(options: LikelihoodOptions) -> ForwardModel | Filter:
    method = options.method
    if isinstance(method, Filter):
        return method
    if not isinstance(method, ForwardModel | MasterEquation):
        raise ModelError(_CHOICES if method is None else f"{_CHOICES}\nIt cannot be {method!r}.")
    for name in ("process_noise", "substeps"):
        if getattr(options, name) is not None:
            raise ModelError(f"{name}= applies to the filters only, such as method=EKF()")
    if isinstance(method, ForwardModel):
        return method
    if method.states is not None:
        raise ModelError("a likelihood chooses its own states: pass MasterEquation() without any")
    return FiniteStateProjection()


def _require_kinds(model: Any, observation: Any, data: Any, method: ForwardModel | Filter) -> None:
    if not isinstance(data, Data | Statistics):
        raise ModelError(
            "data must be a DataFrame, the result of read_data or Observation.sample, Statistics, "
            f"or a list of Experiment, not {type(data).__name__}"
        )
    if isinstance(data, Statistics):
        if observation is not None:
            raise ModelError(
                "statistics name species and formulas directly: pass None for the observation, and "
                "write a gain as a formula such as `signal := gain * P`"
            )
        if isinstance(method, Filter):
            raise ModelError(f"a filter needs time courses, not statistics. The {_CHOICES}")
    elif not isinstance(observation, Observation):
        raise ModelError(
            f'expected Observation({{"signal": "P"}}, sd=1.0), not {type(observation).__name__}'
        )
    if not isinstance(method, Filter):
        require_network(model)


def _independent_rows(
    net: Network, observation: Observation, data: Data, inputs: Any, averages: bool
) -> DataRows:
    """Among these an individual may well repeat a time."""
    data = Data(data.ts, data.values, data.individuals, replicates=True)
    wiring = wire(net, observation, data, inputs)
    require_usable_data(observation, data, wiring, averages)
    return DataRows(data, wiring)


def with_zero_sds(observation: Observation, data: Data, net: Network) -> Observation:
    """Snapshots scatter by themselves, so one with no sd is measured exactly."""
    known = {*observation.parameters, *settable(net)}
    sds = (f"{c.name}_sd" for c in observation.channels if c.spread == f"{c.name}_sd")
    lacking = tuple(name for name in sds if name not in known and data.find(name) is None)
    values = jax.device_put(np.append(np.asarray(observation.parameters), np.zeros(len(lacking))))
    parameters = Named((*observation.parameters, *lacking), values)
    return eqx.tree_at(lambda x: x.parameters, observation, parameters)
