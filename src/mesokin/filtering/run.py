"""The one call that runs any filter."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from mesokin.errors import MesokinWarning, ModelError
from mesokin.filtering.filter import Filter
from mesokin.filtering.forward_pass import Plan, Sweep, sweep, sweep_visibly
from mesokin.filtering.kalman import EKF, UKF
from mesokin.filtering.particle.cloud import ParticleFilter
from mesokin.filtering.particle.jump import JumpFilter
from mesokin.filtering.particle.rbpf import RBPF
from mesokin.filtering.priors import as_priors, is_bounded
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.requirements import require_suitable
from mesokin.filtering.result import Filtered, assemble, stepper_of
from mesokin.filtering.split import find_split
from mesokin.filtering.substeps import choose_substeps, flexible, gaussian_split, too_coarse
from mesokin.network.network import Network
from mesokin.noise.slow_scale.timescales import TOLERANCE
from mesokin.noise.stepping import Euler, Substeps, steps_needed
from mesokin.numerics.compiled import jit
from mesokin.numerics.tracing import concrete, is_traced, require_float64
from mesokin.observation.baseline import require_resting_start, with_first_inputs
from mesokin.observation.data import Data
from mesokin.observation.faults import data_faults, locate, require_usable_data
from mesokin.observation.observables import Observation
from mesokin.observation.tables.read import as_data
from mesokin.observation.wiring import wire
from mesokin.process.arguments import as_key, require_network
from mesokin.process.population import Population, Start
from mesokin.process.state_space import StateSpace, as_covariance
from mesokin.process.status import Status, first_failure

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
    problem = pose(net, observation, table, method, key, start, process_noise, estimate, inputs)
    if problem.wiring.baseline:
        require_resting_start(with_first_inputs(net, table, problem.wiring), start, table)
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
    if isinstance(model, StateSpace):
        if start is not None or process_noise is not None:
            raise ModelError("a StateSpace has its own mean=, covariance= and noise=: set those")
    else:
        require_network(model)
        if process_noise is not None:
            process_noise = as_covariance(process_noise, model.species, "process_noise")
    priors = as_priors(estimate)
    problem = FilterProblem(
        model=model,
        observation=observation,
        data=data,
        key=as_key(key) if isinstance(method, ParticleFilter) else None,
        start=Population.of(start),
        process_noise=process_noise,
        priors=tuple(priors.values()),
        estimated=tuple(priors),
        wiring=wire(model, observation, data, inputs),
    )
    require_suitable(problem, method)
    require_usable_data(problem.observation, data, problem.wiring)
    return problem


def substeps_for(
    problem: FilterProblem, method: Filter, given: int | Substeps | Euler | None
) -> Substeps | Euler | None:
    """The sub-steps that `solve` would take."""
    return _substeps(_plan(problem, method), problem, given)


def solve(
    problem: FilterProblem, method: Filter, substeps: int | Substeps | Euler | None
) -> Filtered:
    """`run_filter` on a checked problem."""
    plan = _plan(problem, method)
    steps = _substeps(plan, problem, substeps)
    stepper, eager = stepper_of(steps), not is_traced(problem) and concrete(()) is not None
    if not eager:
        done = sweep(plan, problem, stepper)
    elif isinstance(plan.method, ParticleFilter):
        done = sweep_visibly(plan, problem, stepper)
    else:
        shared = flexible(steps.count, steps.doublings) if isinstance(steps, Substeps) else stepper
        done = sweep(plan, problem, shared)

    coarse: ArrayLike = False
    if isinstance(steps, Substeps) and substeps is not None:
        coarse = too_coarse(plan, problem, steps, done)
    status = _status(problem, done, steps, coarse)
    result = assemble(plan, problem, method, steps, done, status)
    if eager:
        _report(result if int(status) == Status.IMPOSSIBLE_DATA else result.checked())
    return result


def _plan(problem: FilterProblem, method: Filter) -> Plan:
    if not isinstance(method, ParticleFilter):
        return Plan(method, gaussian_split(problem))
    sampled = method.sampled if isinstance(method, RBPF) else "all"
    names = (*problem.states, *problem.estimated) if sampled == "all" else sampled
    split = find_split(
        problem.model,
        problem.observation,
        problem.estimated,
        None if names is None else tuple(names),
        [
            k
            for k, prior in zip(problem.estimated, problem.priors, strict=True)
            if is_bounded(prior)
        ],
    )
    if isinstance(method, JumpFilter):
        return Plan(method, split._replace(linear_readings=False))
    if split.sampled or any(channel.counts for channel in problem.observation.channels):
        return Plan(method, split)
    # With nothing to sample, every particle would be the same Kalman filter.
    return Plan(EKF(), gaussian_split(problem)._replace(linear=split.linear))


def _substeps(
    plan: Plan, problem: FilterProblem, given: int | Substeps | Euler | None
) -> Substeps | Euler | None:
    model, ts = problem.model, problem.data.ts
    if isinstance(plan.method, JumpFilter):
        if given is not None:
            raise ModelError("JumpFilter simulates every firing, so it takes no substeps")
        return None
    if isinstance(model, StateSpace) and model.dt is not None:
        given = Euler(model.dt) if given is None else given
        if not (isinstance(given, Euler) and given.dt == model.dt):
            raise ModelError("a model with transition= makes its own steps: leave substeps out")
    if isinstance(given, Euler) and given.count is None:
        if is_traced(ts):
            raise ModelError(_needs_concrete("times"))
        gaps = np.diff(np.asarray(ts), axis=-1, prepend=0.0)
        return Euler(given.dt, int(np.nanmax(steps_needed(gaps, given.dt), initial=1)))
    if given is not None:
        return given if isinstance(given, Substeps | Euler) else Substeps(given)
    known = concrete(problem)
    if known is None:
        raise ModelError(_needs_concrete("values"))
    nonlinear = plan.split.sampled
    if isinstance(plan.method, UKF):
        nonlinear = find_split(model, problem.observation).sampled
    return choose_substeps(plan, known, nonlinear)


def _needs_concrete(what: str) -> str:
    return (
        f"choosing sub-steps needs concrete {what}: under jit or vmap pass substeps=, for example "
        "substeps=run_filter(...).substeps from a call outside the transform"
    )


@jit
def _status(
    problem: FilterProblem, done: Sweep, steps: Substeps | Euler | None, coarse: ArrayLike
) -> Int[Array, ""]:
    terms, blocks = done.records.log_likelihood, done.courses.blocks
    faults = data_faults(problem.observation, problem.data, problem.wiring)
    unusable = jnp.array([mask.any() for mask, _ in faults]).any()
    short = False
    if isinstance(steps, Euler):
        short = jnp.any(steps_needed(blocks.end - blocks.start, steps.dt) > (steps.count or 1))
    return first_failure(
        (unusable | ~done.valid.all(), Status.INVALID_VALUES),
        (short, Status.TOO_FEW_SUBSTEPS),
        (~jnp.all(terms < jnp.inf), Status.DIVERGED),
        (coarse, Status.TOO_FEW_SUBSTEPS),
        (jnp.any(terms == -jnp.inf), Status.IMPOSSIBLE_DATA),
    )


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
        warnings.warn(message, MesokinWarning, stacklevel=4)
