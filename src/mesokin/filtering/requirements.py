"""What each filter needs of a problem, with the refusal that names the obstacle."""

import numpy as np

from mesokin.errors import ModelError, unknown_name
from mesokin.filtering.filter import Filter
from mesokin.filtering.kalman import EKF, GaussianFilter
from mesokin.filtering.particle.jump import JumpFilter
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.rows import switch_times
from mesokin.filtering.split import drives_mean
from mesokin.network.network import Network
from mesokin.noise.reduction import reduction
from mesokin.numerics.tracing import is_traced
from mesokin.observation.wiring import parameters_of
from mesokin.process import features
from mesokin.process.state_space import StateSpace


def require_suitable(problem: FilterProblem, method: Filter) -> None:
    """Refuse a problem that `method` would get wrong."""
    model = problem.model
    langevin = isinstance(model, Network) and problem.process_noise is None
    fast = tuple(method.fast) if isinstance(method, EKF) else ()
    if not langevin and (fast or isinstance(method, JumpFilter)):
        what = "fast=" if fast else "JumpFilter"
        raise ModelError(f"{what} needs a network with its own noise, and no process_noise=")
    if isinstance(model, StateSpace):
        _require_whole_steps(problem, model.dt)
    else:
        if model.structure.events:
            raise ModelError(
                f"the filters cannot follow the event `{model.structure.events[0]}`: write a "
                "change of rate as an Input or with piecewise, and a dose as a short inflow"
            )
        if langevin:
            features.require(
                model.structure,
                features.JUMP_FILTER
                if isinstance(method, JumpFilter)
                else features.GAUSSIAN_FILTERS,
            )
        if fast:
            reduction(model.structure, "ssLNA", fast, False)
    for channel in problem.observation.channels:
        if channel.noise == "binomial" and not isinstance(method, JumpFilter):
            raise ModelError(f"binomial noise on {channel.name} needs whole counts: use JumpFilter")
        if channel.counts and isinstance(method, GaussianFilter):
            raise ModelError(f"Poisson noise on {channel.name} needs RBPF or JumpFilter")
    for name in problem.estimated:
        _require_estimable(problem, method, name)


def _require_whole_steps(problem: FilterProblem, dt: float | None) -> None:
    if dt is not None and not is_traced(problem.data.ts):
        steps = np.asarray(problem.data.ts) / dt
        if (off := np.abs(steps - steps.round()) > 1e-7).any():
            raise ModelError(f"the time {steps[off][0] * dt:g} is not a multiple of dt = {dt:g}")


def _require_estimable(problem: FilterProblem, method: Filter, name: str) -> None:
    model, observation = problem.model, problem.observation
    if isinstance(method, JumpFilter):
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
        if any(name in structure.reads([time]) for time in switch_times(structure)):
            raise ModelError(f"{name} sets the time of a switch, {remedy}")
    if isinstance(method, GaussianFilter) and not drives_mean(model, observation, name):
        raise ModelError(f"{name} moves neither the state nor an observable, {remedy}")
