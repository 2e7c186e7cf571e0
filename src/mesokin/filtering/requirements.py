"""What each filter needs of a problem, with the refusal that names the obstacle."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.filtering.filter import Filter
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.split import drives_mean
from mesokin.network.expression import names_in
from mesokin.network.network import Network
from mesokin.network.structure import Structure
from mesokin.noise.reduction import reduction
from mesokin.numerics.tracing import is_traced
from mesokin.observation.wiring import parameters_of
from mesokin.process import features
from mesokin.process.state_space import StateSpace
from mesokin.process.switches import event_switches, random_names, rate_switches


def require_suitable(problem: FilterProblem, method: Filter, process_noise: Any) -> None:
    """Refuse a problem that `method` would get wrong. The noise is as the user gave it."""
    model, fast = problem.model, method.fast_species
    langevin = isinstance(model, Network) and process_noise is None
    if not langevin and (fast or method.exact):
        what = "fast=" if fast else "JumpFilter"
        raise ModelError(f"{what} needs a network with its own noise, and no process_noise=")
    if isinstance(model, StateSpace):
        _require_whole_steps(problem, model.dt)
    else:
        family = features.JUMP_FILTER if method.exact else features.GAUSSIAN_FILTERS
        varied = problem.start.varied(model.structure)
        if not langevin:
            family = features.ADDED_NOISE_FILTERS
            varied += _noisy(process_noise, model.species)
        features.require(model.structure, family, varied)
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
    if name in problem.states:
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
