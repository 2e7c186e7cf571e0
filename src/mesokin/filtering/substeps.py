"""Choosing sub-steps, and checking that they still suffice.

A pilot EKF is run with more and more sub-steps until its log-likelihood settles. That follows all
that moves the mean and the covariance. Where noise meets curvature, as in the UKF and the RBPF, a
sub-step must also be short beside the timescales of the nonlinear species.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.errors import ModelError, SolveError
from mesokin.filtering.filter import FilterPlan, Record
from mesokin.filtering.forward_pass import ForwardPass, forward_pass, status_of
from mesokin.filtering.individuals import Individual, room_of
from mesokin.filtering.kalman import EKF
from mesokin.filtering.problem import FilterProblem
from mesokin.noise.stepping import Euler, FixedSteps, Substeps, steps_needed
from mesokin.numerics.compiled import filter_jit, jit
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process.driver import is_plain
from mesokin.process.schedule import Leg
from mesokin.process.state_space import StateSpace
from mesokin.process.status import Status, raise_if_concrete

# The error allowed in a log-likelihood of N values is this times √N, and more for a poor fit.
_TOLERANCE = 1e-3
_PER_MISFIT = 1e-5
# The error allowed in a state's mean and sd, as a fraction of that sd.
_STATE_TOLERANCE = 5e-3
# In multiples of them: what the noise of a particle filter hides, and what counts as a failure.
_PARTICLE_SLACK = 5.0
_FAILURE = 20.0

# The errors of these steps are of second order, so twice as many leave this much less.
_GAIN = 4
# A state with no spread is judged against this share of its largest value.
_LEAST_SCALE = 0.02

# Fewer leave a bias in the UKF and the RBPF that exceeds the tolerances above.
_STEPS_PER_TIMESCALE = 4
# A timescale that needs more sub-steps than this is averaged over, unless it is the slowest.
_MOST_TO_RESOLVE = 256
# A mode slower than this share of the fastest is a conserved total, but for rounding.
_STILL = 1e-6
# The search gives up at these counts; the second if the filter has yet to give a finite state.
_MOST_SUBSTEPS, _MOST_WHILE_DIVERGING = 2**14, 2**10
# The series of the exponential is accurate for a Jacobian times a span up to this norm.
_SERIES_NORM = 1 / 8
# Beyond this, the shortest span is lost in the rounding of the step.
_MOST_DOUBLINGS = 48
# Spare doublings: for rates that a coarse run did not reach, and for a fit to move to faster ones.
_SPARE_IN_SEARCH, _SPARE_FOR_FITS = 4, 2


class CheckedPass(NamedTuple):
    """A forward pass, the sub-steps that it took, and the verdict on it."""

    substeps: Substeps | Euler | None
    done: ForwardPass
    status: Int[Array, ""]


def checked_pass(
    plan: FilterPlan, problem: FilterProblem, given: int | Substeps | Euler | None
) -> CheckedPass:
    """Sub-steps that were `given` are tested, as those that are chosen have been."""
    steps, coarse = steps_for(plan, problem, given), False
    if isinstance(steps, Substeps) and not plan.method.random and is_plain(problem):
        # With no derivative to give, it can share the compilation of the search for sub-steps.
        done = forward_pass(plan, problem, steps.flexible())
    else:
        done = forward_pass(plan, problem, steps.fixed() if steps else FixedSteps())
    if isinstance(steps, Substeps) and given is not None:
        coarse = _too_coarse(plan, problem, steps, done)
    return CheckedPass(steps, done, status_of(problem, done, steps, coarse))


def steps_for(
    plan: FilterPlan, problem: FilterProblem, given: int | Substeps | Euler | None
) -> Substeps | Euler | None:
    """The steps that were `given`, with all that they leave open chosen."""
    model, ts = problem.model, problem.data.ts
    if plan.method.exact:
        if given is not None:
            raise ModelError("JumpFilter simulates every firing, so it takes no substeps")
        return None
    if isinstance(model, StateSpace) and model.dt is not None:
        given = Euler(model.dt) if given is None else given
        if not (isinstance(given, Euler) and given.dt == model.dt):
            raise ModelError("a model with transition= makes its own steps: leave substeps out")
    if given is None:
        if (known := concrete(problem)) is None:
            raise _needs_concrete("values")
        return _choose(plan, known)
    steps = given if isinstance(given, Substeps | Euler) else Substeps(given)
    if isinstance(steps, Euler) and steps.count is None:
        if is_traced(ts):
            raise _needs_concrete("times")
        gaps = np.diff(np.asarray(ts), axis=-1, prepend=0.0)
        steps = replace(steps, count=int(np.nanmax(steps_needed(gaps, steps.dt), initial=1)))
    return replace(steps, jumps=room_of(problem, steps.jumps))


def _needs_concrete(what: str) -> ModelError:
    return ModelError(
        f"choosing sub-steps needs concrete {what}: under jit or vmap pass substeps=, for example "
        "substeps=run_filter(...).substeps from a call outside the transform"
    )


def _pilot(plan: FilterPlan, problem: FilterProblem) -> FilterPlan:
    """The EKF that stands in for this filter."""
    if plan.method == EKF(plan.method.fast_species):
        return plan
    rough = any(channel.noise != "normal" for channel in problem.observation.channels)
    return EKF().plan(problem)._replace(rough=rough)


@jit
def _error(coarse: Float[Array, "individuals rows"], fine: Record) -> Float[Array, ""]:
    """Of the `coarse` terms, in tolerances. With twice the steps, `fine` has a quarter of it."""
    # Passes that are cut into different blocks end in different numbers of empty rows.
    rows = min(coarse.shape[1], fine.log_likelihood.shape[1])
    coarse, better = coarse[:, :rows], fine.log_likelihood[:, :rows]
    change = jnp.where(coarse == better, 0.0, coarse - better) * _GAIN / (_GAIN - 1)
    count, misfit = jnp.sum(~jnp.isnan(fine.residuals)), jnp.nansum(fine.residuals**2)
    allowed = _TOLERANCE * jnp.sqrt(jnp.maximum(count, 1)) + _PER_MISFIT * misfit
    return jnp.maximum(jnp.abs(change.sum()), jnp.sqrt(jnp.sum(change**2))) / allowed


def _state_error(coarse: Record, fine: Record) -> float:
    """Likewise for the filtered states, whose error the likelihood hides where data are few."""
    (mean, variance), (rough_mean, rough_variance) = jax.device_get(
        (fine.filtered, coarse.filtered)
    )
    with np.errstate(invalid="ignore", over="ignore"):
        sd = np.sqrt(variance)
        change = np.maximum(np.abs(rough_mean - mean), np.abs(np.sqrt(rough_variance) - sd))
        change *= _GAIN / (_GAIN - 1)
        largest = np.nan_to_num(np.abs(mean) + sd).max(axis=1, keepdims=True)
        return float(np.nan_to_num(change / (sd + _LEAST_SCALE * largest)).max()) / _STATE_TOLERANCE


def _too_coarse(
    plan: FilterPlan, problem: FilterProblem, steps: Substeps, done: ForwardPass
) -> Bool[Array, ""]:
    """Whether `done` has an error that matters, as half as many sub-steps reveal, or twice one."""
    problem, records = lax.stop_gradient((problem, done.records))
    pilot, count = _pilot(plan, problem), steps.count

    def run(count: int) -> Record:
        return forward_pass(pilot, problem, replace(steps, count=count).flexible()).records

    own = records if pilot == plan else run(count)
    if count == 1:
        return ~(_error(own.log_likelihood, run(2)) <= _FAILURE)
    return ~(_error(run(count // 2).log_likelihood, own) / _GAIN <= _FAILURE)


@filter_jit
def _scaled_jacobians(plan: FilterPlan, problem: FilterProblem, done: ForwardPass) -> Array:
    """The Jacobian of the states' drift at both ends of each row, times the row's length."""

    def each(individual: Individual, visited: Array) -> Array:
        system = plan.system(problem, FixedSteps(), individual)
        slopes = jax.vmap(jax.jacfwd(system.transition.drift), (0, 0, None))

        def along(leg: Leg, ends: Array) -> Array:
            both = slopes(ends, jnp.stack([leg.start, leg.end]), leg.epoch)
            return both[:, : system.states, : system.states] * (leg.end - leg.start)

        return jax.vmap(along)(individual.rows.leg, visited)

    jacobians = jax.vmap(each)(done.individuals, done.records.visited)
    return jacobians.reshape(-1, *jacobians.shape[-2:])


def _by_timescales(jacobians: np.ndarray, nonlinear: np.ndarray) -> int:
    """The sub-steps that resolve the nonlinear species' turnover, and every slower mode."""
    if not nonlinear.any():
        return 1
    turnover = np.abs(np.diagonal(jacobians, axis1=1, axis2=2)[:, nonlinear])
    modes = np.abs(np.linalg.eigvals(jacobians))
    slower = modes[modes <= turnover.max(axis=1, keepdims=True)]
    needed = _STEPS_PER_TIMESCALE * np.append(turnover, slower)
    slowest = np.where(modes > _STILL * modes.max(axis=1, keepdims=True), modes, np.inf).min(axis=1)
    least = _STEPS_PER_TIMESCALE * slowest[np.isfinite(slowest)].max(initial=0.0)
    count = max(needed[needed <= _MOST_TO_RESOLVE].max(initial=1.0), min(least, _MOST_SUBSTEPS))
    return 2 ** math.ceil(math.log2(count))


def _doublings(jacobians: np.ndarray, count: int) -> int:
    """Enough to make the shortest span one that the series can cross."""
    norm = np.abs(jacobians).sum(axis=-1).max() / count
    return min(math.ceil(math.log2(max(norm / _SERIES_NORM, 2))), _MOST_DOUBLINGS)


def _choose(plan: FilterPlan, problem: FilterProblem) -> Substeps:
    """The fewest sub-steps that suffice for a concrete problem."""
    pilot, room = _pilot(plan, problem), room_of(problem, None)
    allowed = _PARTICLE_SLACK if plan.method.random else 1.0

    @functools.cache
    def run(count: int, doublings: int) -> ForwardPass:
        return forward_pass(pilot, problem, Substeps(count, doublings, room).flexible())

    def within(coarse: ForwardPass, fine: ForwardPass, factor: float = 1.0) -> bool:
        of_likelihood = _error(coarse.records.log_likelihood, fine.records)
        error = np.maximum(of_likelihood, _state_error(coarse.records, fine.records))
        return bool(error <= factor * allowed)

    count, runs = 1, [run(1, _MOST_DOUBLINGS // 2)]
    raise_if_concrete(np.max(runs[0].statuses), ())
    while True:
        jacobians = np.asarray(_scaled_jacobians(pilot, problem, runs[-1]))
        finite = np.isfinite(jacobians).all()
        agree = finite and len(runs) > 2 and within(runs[-2], runs[-1])
        # One agreement could be chance, so the one before must bear it out.
        if agree and within(runs[-3], runs[-2], _GAIN):
            break
        if count >= (_MOST_SUBSTEPS if finite else _MOST_WHILE_DIVERGING):
            raise SolveError((Status.TOO_FEW_SUBSTEPS if finite else Status.DIVERGED).message)
        count *= 2
        doublings = _doublings(jacobians, count) + _SPARE_IN_SEARCH if finite else _MOST_DOUBLINGS
        runs.append(run(count, doublings))

    fewest = count // 4 if within(runs[-3], runs[-2]) else count // 2
    count = max(fewest, _by_timescales(jacobians, np.isin(problem.states, plan.curved)))
    # Spare doublings cost a Kalman filter little, but particles much.
    doublings = _doublings(jacobians, count) + (0 if plan.method.random else _SPARE_FOR_FITS)
    # The fastest rates may lie between the rows, where they were not seen.
    while doublings < _MOST_DOUBLINGS and not within(run(count, doublings), runs[-1], 2):
        doublings += 3
    return Substeps(count, doublings, room)
