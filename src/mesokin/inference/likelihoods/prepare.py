"""From the user's experiments to checked cases, each with the term that its method needs."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.filtering.filter import Filter
from mesokin.filtering.kalman import EKF
from mesokin.filtering.particle.jump import JumpFilter
from mesokin.filtering.run import pose
from mesokin.inference.likelihoods.condition import (
    Condition,
    Experiment,
    PreEquilibration,
    assigned,
    settable,
)
from mesokin.inference.likelihoods.forward import LNA, SSLNA, ForwardModel, RateEquations
from mesokin.inference.likelihoods.linear_noise import LinearNoiseTerm
from mesokin.inference.likelihoods.master_equation import MasterEquationTerm, Tally, corner_of
from mesokin.inference.likelihoods.preequilibration import (
    as_at_start,
    common_inputs,
    starting_inputs,
    switched_by_events,
)
from mesokin.inference.likelihoods.projected import Projected, bound_for
from mesokin.inference.likelihoods.rate_equations import RateEquationTerm, tolerance_for
from mesokin.inference.likelihoods.rows import DataRows, species_read
from mesokin.inference.likelihoods.statistics import Statistics, StatisticsTerm
from mesokin.inference.likelihoods.term import LikelihoodTerm
from mesokin.inference.likelihoods.time_series import TimeSeriesTerm
from mesokin.master.equation import MasterEquation
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.subsystem import accumulating, non_accumulating
from mesokin.observation.baseline import (
    SHIFT,
    require_resting_rates,
    require_resting_start,
    with_first_inputs,
)
from mesokin.observation.data import Data
from mesokin.observation.faults import require_usable_data
from mesokin.observation.observables import Observation
from mesokin.observation.tables.read import as_data
from mesokin.observation.wiring import Wiring, wire
from mesokin.process.arguments import require_network
from mesokin.process.population import Population, Start, is_distribution

_CHOICES = """method= must name the likelihood, since the data alone do not tell it:
  population averages                  RateEquations()
  time courses of single cells         EKF(), EKF(fast=[...]), UKF(), RBPF(), JumpFilter()
  snapshots of different cells         MasterEquation() for counts, LNA() or SSLNA() for large ones
  Statistics (means, variances, ...)   LNA(), SSLNA(), MasterEquation(), RateEquations()"""


class LikelihoodOptions(NamedTuple):
    """The arguments that all experiments share."""

    method: Any
    start: Start
    inputs: Mapping[str, str] | None
    process_noise: Any
    substeps: Any


def require_method(options: LikelihoodOptions) -> None:
    method = options.method
    if not isinstance(method, ForwardModel | Filter | MasterEquation):
        raise ModelError(_CHOICES if method is None else f"{_CHOICES}\nIt cannot be {method!r}.")
    if isinstance(method, MasterEquation) and method.states is not None:
        raise ModelError("a likelihood chooses its own states: pass MasterEquation() without any")
    for name in ("process_noise", "substeps"):
        if getattr(options, name) is not None and not isinstance(method, Filter):
            raise ModelError(f"{name}= applies to the filters only, such as method=EKF()")


def prepare(
    model: Any, observation: Any, experiment: Experiment, options: LikelihoodOptions
) -> Condition:
    """The case of one experiment, with its choices still to be made."""
    data, method = as_data(experiment.data), options.method
    observation = experiment.observation or observation
    _require_kinds(model, observation, data, method)
    conditions, before = dict(experiment.conditions or {}), dict(experiment.before or {})
    for name in conditions.keys() - {*settable(model), *settable(observation)}:
        raise unknown_name(name, (*settable(model), *settable(observation)), "condition")
    model, observation = assigned(model, conditions), assigned(observation, conditions)
    start = options.start if experiment.start is None else experiment.start
    stationary = _is_stationary(start, experiment.before is not None)
    find_start = start if callable(start) and not is_distribution(start) else None
    start = None if stationary or find_start else Population.of(start).start

    driven: dict[str, Any] = {}
    if isinstance(data, Statistics):
        if data.ts is None and (before or start is not None or find_start):
            raise ModelError("stationary statistics have no start: give them ts= for a time course")
        stationary = stationary and data.ts is not None
        term = StatisticsTerm(_theory(method, _species_of(model, data)), data.ts, False, data)
    elif isinstance(method, Filter):
        term = _courses(model, observation, data, start, stationary, options)
        driven = dict(term.wiring.inputs)
    else:
        if not isinstance(method, RateEquations):
            observation = _with_zero_sds(observation, data, model)
            if not (stationary or find_start) and start is None and np.nanmax(data.ts) <= 0:
                raise ModelError(
                    "every cell is measured at t = 0, where all have the initial values: for cells "
                    'at rest, pass start="stationary"'
                )
        data = _as_replicates(data)
        wiring = wire(model, observation, data, options.inputs)
        require_usable_data(observation, data, wiring)
        driven = dict(wiring.inputs)
        if not isinstance(method, RateEquations):
            model = model.set(common_inputs(model, data, driven, strict=True))
        changing = model.structure.clocks or model.structure.events or accumulating(model.structure)
        settled = stationary and not (before or driven or changing)
        term = _rows(model, observation, data, wiring, method, settled)

    held = (*conditions, *driven)
    if stationary:
        held += switched_by_events(model)
        start = _rest(model, term, method, held, before)
    if term.baseline:
        _require_rest_until_zero(model, term, start if find_start is None else find_start(model))
    return Condition(term, model, observation, start, find_start, held)


def _rest(
    model: Network, term: LikelihoodTerm, method: Any, held: tuple[str, ...], before: dict[str, Any]
) -> PreEquilibration:
    resting = model.set(starting_inputs(term.data, term.driven, before) | before)
    if changed := [k for k in before if k in model.species and resting[k] != model[k]]:
        raise ModelError(
            f"cells keep their molecules at t = 0, so {listing(changed)} cannot change there by "
            "before=: make it a parameter, or add it with an event such as `when t >= 0: ...`"
        )
    timed = (*model.species, *model.inputs, *term.driven)
    stepped = tuple(name for name in before if term.baseline and name not in timed)
    held = (*held, *before)
    return PreEquilibration(
        as_at_start(resting, held), _resting_theory(model, term, method), held, stepped
    )


def _require_rest_until_zero(model: Any, term: Any, start: Any) -> None:
    """Refuse data from before t = 0 that would be compared with the wrong state."""
    model = with_first_inputs(model, term.data, term.wiring)
    if isinstance(term, MasterEquationTerm) and model.structure.events:
        raise ModelError(
            f"with events, MasterEquation() takes no time before 0: use LNA(), {SHIFT}"
        )
    if isinstance(term, TimeSeriesTerm) and isinstance(start, PreEquilibration):
        require_resting_rates(start.preceding(model, {}), start.net, term.data)
    elif isinstance(term, TimeSeriesTerm):
        require_resting_start(model, start, term.data)
    elif isinstance(start, PreEquilibration):
        ts = np.asarray(term.data.ts)
        for name, course in model.inputs.items():
            if name in model.structure.clocks and np.any(
                jax.vmap(course)(ts[ts < 0]) != start.net[name]
            ):
                raise ModelError(
                    f"cells rest until t = 0, so keep {name} constant until then, {SHIFT}"
                )


def _require_kinds(model: Any, observation: Any, data: Any, method: Any) -> None:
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
    for kind, name in (label.split() for label in data.values if isinstance(data, Statistics)):
        if name not in model.structure.outputs:
            raise unknown_name(name, model.structure.outputs, "species or formula")
        lacking = kind != "mean" if isinstance(method, RateEquations) else kind == "spectrum"
        if lacking and isinstance(method, RateEquations | MasterEquation):
            raise ModelError(f"{type(method).__name__}() gives no {kind}: use LNA() or SSLNA()")


def _is_stationary(start: Start, has_before: bool) -> bool:
    if isinstance(start, str) and start != "stationary":
        raise unknown_name(start, ["stationary"], "start")
    if has_before and not isinstance(start, str | None):
        raise ModelError("with before= the cells start stationary: leave start= out")
    return has_before or isinstance(start, str)


def _species_of(net: Network, statistics: Statistics) -> tuple[str, ...]:
    read = net.structure.reads(label.split()[1] for label in statistics.values)
    return tuple(name for name in net.species if name in read)


def _theory(method: Any, keep: tuple[str, ...], *options: Any) -> Any:
    if not isinstance(method, MasterEquation):
        return method
    if not keep:
        raise ModelError("the master equation needs an observable that reads a species")
    return Projected(keep, *options)


def _resting_theory(net: Network, term: Any, method: Any) -> ForwardModel:
    if isinstance(method, Filter):
        if isinstance(method, JumpFilter):
            return Projected(non_accumulating(net.structure))
        return SSLNA(method.fast) if isinstance(method, EKF) and method.fast else LNA()
    if isinstance(term.forward, Projected) and accumulating(net.structure):
        return Projected(non_accumulating(net.structure))
    if isinstance(term.forward, Projected):
        # Its error adds to that of the time course.
        return dataclasses.replace(term.forward, bound=term.forward.bound / 10)
    return term.forward


def _courses(
    model: Any,
    observation: Observation,
    data: Data,
    start: Start,
    stationary: bool,
    options: LikelihoodOptions,
) -> TimeSeriesTerm:
    method, _, inputs, noise, substeps = options
    langevin = isinstance(model, Network) and noise is None
    if stationary and not langevin:
        raise ModelError(
            "a stationary start needs a network with its own noise: give a distribution"
        )
    problem = pose(model, observation, data, method, jax.random.key(0), start, noise, None, inputs)
    given = substeps is not None
    return TimeSeriesTerm(
        data, problem.process_noise, problem.wiring, method, substeps, given, langevin
    )


def _as_replicates(data: Data) -> Data:
    """Rows are independent here, so an individual may well repeat a time."""
    return Data(data.ts, data.values, data.individuals, replicates=True)


def _with_zero_sds(observation: Observation, data: Data, net: Network) -> Observation:
    """Snapshots scatter by themselves, so one with no sd is measured exactly."""
    known = {*observation.parameters, *settable(net)}
    sds = (f"{c.name}_sd" for c in observation.channels if c.spread == f"{c.name}_sd")
    lacking = tuple(name for name in sds if name not in known and data.find(name) is None)
    values = jnp.append(observation.parameters.array, jnp.zeros(len(lacking)))
    new = copy.copy(observation)
    object.__setattr__(new, "parameters", Named((*observation.parameters, *lacking), values))
    return new


def _rows(
    net: Network, observation: Observation, data: Data, wiring: Wiring, method: Any, settled: bool
) -> LikelihoodTerm:
    """The term for data whose rows are independent."""
    rows, ts = DataRows.of(data, wiring, settled)
    read = {name for channel in observation.channels for name in channel.reads}
    if moved := sorted(read.intersection(net.structure.assigned)):
        raise ModelError(f"events change {listing(moved)}: observe it through a formula")
    if isinstance(method, RateEquations):
        if observation.measurement.has("binomial").any():
            raise ModelError(
                "binomial noise needs whole counts: use MasterEquation() or JumpFilter()"
            )
        return RateEquationTerm(method, ts, settled, rows, tolerance_for(net, observation, rows))
    if not isinstance(method, MasterEquation):
        return LinearNoiseTerm(method, ts, settled, rows)
    keep, channels = species_read(net, observation), observation.channels
    forward = _theory(method, keep, bound_for(data.ts.size), corner_of(net, observation, rows))
    clocks = {"t", *net.structure.inputs}
    timed = any(callable(c.signal) for c in channels) or bool(clocks & net.structure.reads(read))
    zeros = [name for name, value in observation.parameters.items() if value == 0]
    exact = all(c.noise == "normal" and c.spread in zeros for c in channels)
    return MasterEquationTerm(forward, ts, settled, rows, Tally.of(rows, timed), exact)
