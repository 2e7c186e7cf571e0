"""Choosing sub-steps, and checking that they still suffice.

A pilot EKF is run with more and more sub-steps until its log-likelihood settles. That follows all
that moves the mean and the covariance. Where noise meets curvature, as in the UKF and the RBPF, a
sub-step must also be short beside the timescales of the nonlinear species.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mesokin.errors import SolveError
from mesokin.filtering.filter import Record
from mesokin.filtering.forward_pass import Course, Plan, Sweep, sweep, system_of
from mesokin.filtering.kalman import EKF
from mesokin.filtering.particle.cloud import ParticleFilter
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.split import Split
from mesokin.filtering.stepping import Stepper
from mesokin.noise.stepping import Substeps
from mesokin.numerics.compiled import filter_jit, jit
from mesokin.process.status import Status

# The error allowed in a log-likelihood of N values is this times √N, and more for a poor fit.
_TOLERANCE = 1e-3
_PER_MISFIT = 1e-5
# The error allowed in a state's mean and sd, as a fraction of that sd.
_STATE_TOLERANCE = 5e-3
# In multiples of them: what the noise of a particle filter hides, and what counts as a failure.
_PARTICLE_SLACK = 5.0
_FAILURE = 20.0

_STEPS_PER_TIMESCALE = 4
# A timescale that needs more sub-steps than this is averaged over, unless it is the slowest.
_MOST_TO_RESOLVE = 256
_MOST_SUBSTEPS = 2**14
_MOST_WHILE_DIVERGING = 2**10
_MOST_DOUBLINGS = 48


def pilot_of(plan: Plan, problem: FilterProblem) -> Plan:
    """The EKF that stands in for this filter."""
    if isinstance(plan.method, EKF):
        return plan
    rough = any(channel.noise != "normal" for channel in problem.observation.channels)
    return Plan(EKF(), gaussian_split(problem), rough)


def gaussian_split(problem: FilterProblem) -> Split:
    """A Gaussian filter samples nothing, and holds each parameter as its logarithm."""
    return Split((), problem.states, False, False)


def flexible(count: int, doublings: int) -> Stepper:
    """Sub-steps that share one compilation, at the price of having no reverse-mode derivative."""
    return Stepper(jnp.asarray(np.int64(count)), jnp.asarray(np.int64(doublings)))


@jit
def _error(coarse: Float[Array, "individuals rows"], fine: Record) -> Float[Array, ""]:
    """Of the `coarse` terms, in tolerances. With twice the steps, `fine` has a quarter of it."""
    # Sweeps that are cut into different blocks end in different numbers of empty rows.
    rows = min(coarse.shape[1], fine.log_likelihood.shape[1])
    coarse, better = coarse[:, :rows], fine.log_likelihood[:, :rows]
    change = jnp.where(coarse == better, 0.0, coarse - better) * 4 / 3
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
        change = np.maximum(np.abs(rough_mean - mean), np.abs(np.sqrt(rough_variance) - sd)) * 4 / 3
        largest = np.nan_to_num(np.abs(mean) + sd).max(axis=1, keepdims=True)
        return float(np.nan_to_num(change / (sd + 0.02 * largest)).max()) / _STATE_TOLERANCE


def too_coarse(
    plan: Plan, problem: FilterProblem, substeps: Substeps, done: Sweep
) -> Bool[Array, ""]:
    """Whether `done` has an error that matters, as half as many sub-steps reveal, or twice one."""
    problem, records = lax.stop_gradient((problem, done.records))
    pilot, count = pilot_of(plan, problem), substeps.count

    def run(count: int) -> Record:
        return sweep(pilot, problem, flexible(count, substeps.doublings)).records

    own = records if pilot == plan else run(count)
    if count == 1:
        return ~(_error(own.log_likelihood, run(2)) <= _FAILURE)
    return ~(_error(run(count // 2).log_likelihood, own) / 4 <= _FAILURE)


@filter_jit
def _scaled_jacobians(plan: Plan, problem: FilterProblem, done: Sweep) -> Array:
    """The Jacobian of the states' drift at both ends of each row, times the row's length."""

    def individual(course: Course, ends: Array) -> Array:
        system, rows = system_of(plan, problem, course), course.rows
        slopes = jax.vmap(jax.vmap(jax.jacfwd(system.drift)))(
            ends, jnp.stack([rows.start, rows.end])
        )
        return (
            slopes[..., : system.states, : system.states] * (rows.end - rows.start)[:, None, None]
        )

    jacobians = jax.vmap(individual)(done.courses, jnp.stack(done.records.extra, axis=1))
    return jacobians.reshape(-1, *jacobians.shape[-2:])


def _by_timescales(jacobians: np.ndarray, nonlinear: np.ndarray) -> int:
    """The sub-steps that resolve the nonlinear species' turnover, and every slower mode."""
    if not nonlinear.any():
        return 1
    turnover = np.abs(np.diagonal(jacobians, axis1=1, axis2=2)[:, nonlinear])
    modes = np.abs(np.linalg.eigvals(jacobians))
    slower = modes[modes <= turnover.max(axis=1, keepdims=True)]
    needed = _STEPS_PER_TIMESCALE * np.append(turnover, slower)
    slowest = np.where(modes > 1e-6 * modes.max(axis=1, keepdims=True), modes, np.inf).min(axis=1)
    least = _STEPS_PER_TIMESCALE * slowest[np.isfinite(slowest)].max(initial=0.0)
    count = max(needed[needed <= _MOST_TO_RESOLVE].max(initial=1.0), min(least, _MOST_SUBSTEPS))
    return 2 ** math.ceil(math.log2(count))


def _doublings(jacobians: np.ndarray, count: int) -> int:
    """Enough to bring the norm of the Jacobian times the shortest span below 1/8."""
    norm = np.abs(jacobians).sum(axis=-1).max() / count
    return min(max(1, math.ceil(math.log2(8 * norm + 1e-300))), _MOST_DOUBLINGS)


def choose_substeps(plan: Plan, problem: FilterProblem, nonlinear: tuple[str, ...]) -> Substeps:
    """The fewest sub-steps that suffice for a concrete problem."""
    pilot = pilot_of(plan, problem)
    particles = isinstance(plan.method, ParticleFilter)
    allowed = _PARTICLE_SLACK if particles else 1.0

    @functools.cache
    def run(count: int, doublings: int) -> Sweep:
        return sweep(pilot, problem, flexible(count, doublings))

    def error(coarse: Sweep, fine: Sweep) -> float:
        of_likelihood = _error(coarse.records.log_likelihood, fine.records)
        return float(np.maximum(of_likelihood, _state_error(coarse.records, fine.records)))

    count, doublings = 1, _MOST_DOUBLINGS // 2
    runs = [run(count, doublings)]
    if not np.all(runs[0].valid):
        raise SolveError(Status.INVALID_VALUES.message)
    while True:
        jacobians = np.asarray(_scaled_jacobians(pilot, problem, runs[-1]))
        finite = np.isfinite(jacobians).all()
        # One agreement could be chance, so the next must bear it out.
        if finite and len(runs) > 2 and error(*runs[-3:-1]) <= 4 * allowed >= 4 * error(*runs[-2:]):
            break
        if count >= (_MOST_SUBSTEPS if finite else _MOST_WHILE_DIVERGING):
            raise SolveError((Status.TOO_FEW_SUBSTEPS if finite else Status.DIVERGED).message)
        count *= 2
        doublings = _doublings(jacobians, count) + 4 if finite else _MOST_DOUBLINGS
        runs.append(run(count, doublings))

    fewest = count // 4 if error(*runs[-3:-1]) <= allowed else count // 2
    count = max(fewest, _by_timescales(jacobians, np.isin(problem.states, nonlinear)))
    # Spare doublings let a fit move to faster rates. They cost a Gaussian filter little.
    doublings = _doublings(jacobians, count) + (0 if particles else 2)
    # The fastest rates may lie between the rows, where they were not seen.
    while doublings < _MOST_DOUBLINGS and not error(run(count, doublings), runs[-1]) <= 2 * allowed:
        doublings += 3
    return Substeps(count, doublings)
