"""The one call that runs any filter: its refusals, and its warnings."""

import itertools
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import PRNGKeyArray

from mesokin.errors import MesokinWarning, ModelError, listing, unknown_name
from mesokin.filtering.filter import Filter
from mesokin.filtering.priors import as_priors
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.result import Filtered, result_of
from mesokin.filtering.split import drives_mean
from mesokin.network.expression import names_in
from mesokin.network.network import Network
from mesokin.network.structure import Structure
from mesokin.noise.draws import require_affine_draws
from mesokin.noise.reduction import reduction
from mesokin.noise.slow_scale.timescales import TOLERANCE
from mesokin.noise.stepping import Euler, Substeps
from mesokin.numerics.tracing import is_traced, require_float64
from mesokin.observation.baseline import require_resting_start, with_first_inputs
from mesokin.observation.data import Data
from mesokin.observation.faults import locate, require_usable_data
from mesokin.observation.observables import Observation
from mesokin.observation.tables.read import as_data
from mesokin.observation.wiring import parameters_of, wire
from mesokin.process import features
from mesokin.process.arguments import as_key, require_network
from mesokin.process.driver import is_plain
from mesokin.process.population import Population, Start
from mesokin.process.stages import Stages
from mesokin.process.state_space import StateSpace, as_covariance
from mesokin.process.status import Status
from mesokin.process.switches import event_switches, random_names, rate_switches
from mesokin.simulation.exact.room import with_enough_room

if TYPE_CHECKING:
    import pandas as pd


def run_filter(
    net: Network | StateSpace,
    observation: Observation,
    data: "Data | pd.DataFrame",
    *,
    method: Filter,
    key: PRNGKeyArray | None = None,
    start: Start = None,
    process_noise: Any = None,
    estimate: Mapping[str, Any] | None = None,
    inputs: Mapping[str, str] | None = None,
    substeps: int | Substeps | Euler | None = None,
) -> Filtered:
    """The hidden states behind time courses, and their log-likelihood, which has a gradient.

    Args:
        net: A network, or a model written as functions.
        observation: What was measured.
        data: The measurements, or a DataFrame that `read_data` can read.
        method: `EKF()`, `UKF()`, `RBPF()` or `JumpFilter()`.
        key: A JAX random key, for a particle filter.
        start: Where every individual starts at t = 0, if not sharply at the initial values.
        process_noise: A covariance per unit time, in place of the network's Langevin noise: a
            matrix, or variances as one number, a vector or a mapping from species.
        estimate: Parameters to estimate along with the state, each with its prior: a range
            `(low, high)` or a NumPyro distribution. All individuals share them.
        inputs: The column of the data that each of some parameters follows. By default, every
            parameter that has a column of its name.
        substeps: `result.substeps` of an earlier call, a number for each gap, or `Euler(dt)`. By
            default they are chosen, which needs concrete values.
    """
    table = as_data(data)
    options = key, start, process_noise, estimate, inputs, getattr(substeps, "stages", None)
    problem = pose(net, observation, table, method, *options)
    if problem.wiring.baseline:
        model = with_first_inputs(problem.model, table, problem.wiring)
        require_resting_start(model, problem.start, table)
    return solve(problem, method, substeps)


def pose(
    model: Network | StateSpace,
    observation: Observation,
    data: Data,
    method: Filter,
    key: PRNGKeyArray | None,
    start: Start,
    process_noise: Any,
    estimate: Mapping[str, Any] | None,
    inputs: Mapping[str, str] | None,
    stages: Stages = None,
) -> FilterProblem:
    """The checked arguments of `run_filter`."""
    require_float64()
    for value, kind, remedy in (
        (observation, Observation, 'Observation({"signal": "P"}, sd=1.0)'),
        (data, Data, "a DataFrame, or the result of read_data or Observation.sample"),
        (method, Filter, "method=EKF(), UKF(), RBPF() or JumpFilter()"),
    ):
        if not isinstance(value, kind):
            given = "a class without ()" if isinstance(value, type) else type(value).__name__
            raise ModelError(f"expected {remedy}, not {given}")
    covariance = None
    if isinstance(model, StateSpace):
        if start is not None or process_noise is not None:
            raise ModelError("a StateSpace has its own mean=, covariance= and noise=: set those")
    else:
        require_network(model)
        if process_noise is not None:
            covariance = as_covariance(process_noise, model.species, "process_noise")
    priors = as_priors(estimate)
    problem = FilterProblem(
        model=model,
        observation=observation,
        data=data,
        key=as_key(key) if method.random else None,
        start=Population.of(None),
        process_noise=covariance,
        priors=tuple(priors.values()),
        estimated=tuple(priors),
        wiring=wire(model, observation, data, inputs),
    )
    if isinstance(model, Network):
        # First as it was written, so that no message names a stage.
        features.require(model.structure, _family(method, process_noise))
    problem = problem.starting(start, method.exact, stages)
    _require_suitable(problem, method, process_noise)
    require_usable_data(problem.observation, data, problem.wiring)
    return problem


def _family(method: Filter, process_noise: Any) -> features.Family:
    if method.exact:
        return features.JUMP_FILTER
    return features.GAUSSIAN_FILTERS if process_noise is None else features.ADDED_NOISE_FILTERS


def _require_suitable(problem: FilterProblem, method: Filter, process_noise: Any) -> None:
    """Refuse a problem that `method` would get wrong. The noise is as the user gave it."""
    model, fast = problem.model, method.fast_species
    langevin = isinstance(model, Network) and process_noise is None
    if not langevin and (fast or method.exact):
        what = "fast=" if fast else "JumpFilter"
        raise ModelError(f"{what} needs a network with its own noise, and no process_noise=")
    if isinstance(model, StateSpace):
        _require_whole_steps(problem, model.dt)
    else:
        varied = problem.start.varied(model.structure)
        if not langevin:
            varied += _noisy(process_noise, model.species)
        features.require(model.structure, _family(method, process_noise), varied)
        if not method.exact:
            require_affine_draws(model.structure)
        if fast:
            reduction(model.structure, "ssLNA", fast, False)
    for channel in problem.observation.channels:
        if channel.noise == "binomial" and not method.exact:
            raise ModelError(f"binomial noise on {channel.name} needs whole counts: use JumpFilter")
        if channel.counts and not method.random:
            raise ModelError(f"Poisson noise on {channel.name} needs RBPF or JumpFilter")
    for name in problem.estimated:
        _require_estimable(problem, method, name)


def _noisy(noise: Any, species: tuple[str, ...]) -> tuple[str, ...]:
    """The species that added noise may reach, so that they cannot count doses."""
    if isinstance(noise, Mapping):
        return tuple(name for name, variance in noise.items() if is_traced(variance) or variance)
    variances = np.diag(np.asarray(1.0 if is_traced(noise) else noise) * np.eye(len(species)))
    return tuple(itertools.compress(species, variances))


def _require_whole_steps(problem: FilterProblem, dt: float | None) -> None:
    if dt is not None and not is_traced(problem.data.ts):
        steps = np.asarray(problem.data.ts) / dt
        if (off := np.abs(steps - steps.round()) > 1e-7).any():
            raise ModelError(f"the time {steps[off][0] * dt:g} is not a multiple of dt = {dt:g}")


def _require_estimable(problem: FilterProblem, method: Filter, name: str) -> None:
    model, observation = problem.model, problem.observation
    if method.exact:
        raise ModelError("JumpFilter takes no estimate=: use RBPF, or maximise its likelihood")
    if problem.mixes(method.exact):
        raise ModelError(
            "where cells differ, estimate= cannot share a value between them: use fit, or give "
            "each `~` one value with net.set"
        )
    if name in problem.shown:
        raise ModelError(
            f"{name} is part of the state: make its initial value uncertain with start="
        )
    if name not in (known := (*parameters_of(model), *observation.parameters)):
        raise unknown_name(name, known, "parameter")
    if name in dict(problem.wiring.inputs) or (isinstance(model, Network) and name in model.inputs):
        raise ModelError(f"{name} is an input, so it cannot be estimated")
    remedy = "so this filter cannot learn it: maximise the likelihood instead"
    if isinstance(model, Network):
        structure = model.structure
        reached = _reached_by(structure, name)
        if reached & structure.reads(event_switches(structure) + rate_switches(structure)):
            raise ModelError(f"{name} decides when a rate switches or an event fires, {remedy}")
        if moved := reached.intersection(structure.assigned):
            raise ModelError(f"events set {listing(sorted(moved))} and involve {name}, {remedy}")
    if not method.random and not drives_mean(model, observation, name):
        raise ModelError(f"{name} moves neither the state nor an observable, {remedy}")


def _reached_by(structure: Structure, parameter: str) -> frozenset[str]:
    """The names that would be certain but for this parameter, itself included."""
    names, definitions = [parameter], {**structure.derived, **structure.formulas}
    for name in structure.evaluation_order:
        if not {*names}.isdisjoint(names_in(definitions[name])):
            names.append(name)
    return random_names(structure, tuple(names)) - random_names(structure)


def solve(
    problem: FilterProblem, method: Filter, substeps: int | Substeps | Euler | None
) -> Filtered:
    """`run_filter` on a checked problem."""
    return with_enough_room(lambda method: _solved(problem, method, substeps), method)


def _solved(
    problem: FilterProblem, method: Filter, substeps: int | Substeps | Euler | None
) -> Filtered:
    result = result_of(method.plan(problem), problem, method, substeps)
    if is_plain(problem):
        _report(result if int(result.status) == Status.IMPOSSIBLE_DATA else result.checked())
    return result


def _report(result: Filtered) -> None:
    """Warn of what makes a concrete result poor."""
    data, message = result._problem.data, None
    if result.ess is not None and result.collapsed:
        ess = np.asarray(result.ess)
        place = tuple(map(int, np.unravel_index(np.nanargmin(ess), ess.shape)))
        message = (
            f"the particle cloud collapsed {locate(data, place)}, to an effective size of "
            f"{ess[place]:.1f}: use more particles, or look for an outlier, too small an sd or "
            "parameters far from the data"
        )
        message = message if result.ok else f"{message}; the log-likelihood is -inf"
    elif not result.ok:
        message = Status.IMPOSSIBLE_DATA.message
    elif (measures := result.separation) and not max(measures) < TOLERANCE:
        message = (
            "the timescales of the fast and slow species are poorly separated "
            f"(ε1 = {measures.eps1:.2g}, ε2 = {measures.eps2:.2g}): leave fast= out"
        )
    if message:
        warnings.warn(message, MesokinWarning, stacklevel=7)
