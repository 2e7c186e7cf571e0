"""Choosing sub-steps, and checking that they still suffice.

A pilot EKF is run with more and more sub-steps until its log-likelihood settles. That follows all
that moves the mean and the covariance. Where noise meets curvature, as in the UKF and the RBPF, a
sub-step must also be short beside the timescales of the nonlinear species.
"""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool

from mesokin.errors import ModelError, SolveError
from mesokin.filtering.adaptive import ORDERS
from mesokin.filtering.filter import FilterPlan, Keep
from mesokin.filtering.forward_pass import ForwardPass, both_passes, forward_pass
from mesokin.filtering.individuals import Individual, room_of
from mesokin.filtering.kalman import is_own_pilot, pilot_of
from mesokin.filtering.problem import FilterProblem
from mesokin.noise.cells import as_quadrature, sufficient, usual_quadrature
from mesokin.noise.stepping import Euler, FixedSteps, Substeps, steps_needed
from mesokin.numerics.compiled import filter_jit
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process.driver import is_plain
from mesokin.process.quadrature import Quadrature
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
    """A forward pass over a `problem`, which is padded if it is plain.

    Attributes:
        coarse: Whether the `substeps` that were given proved too few.
    """

    problem: FilterProblem
    substeps: Substeps | Euler | None
    steps: FixedSteps
    done: ForwardPass
    coarse: Bool[ArrayLike, ""]


def checked_pass(
    plan: FilterPlan, problem: FilterProblem, given: int | Substeps | Euler | None
) -> CheckedPass:
    """Sub-steps that were `given` are tested, as those that are chosen have been."""
    plain, random = is_plain(problem), plan.method.random
    posed = problem.padded(random) if plain else problem
    if plain and is_own_pilot(plan) and _is_open(plan, problem, given):
        substeps, done = _search(plan, posed)
        return CheckedPass(posed, substeps, substeps.fixed().flexible(), done, np.False_)
    substeps = steps_for(plan, problem, given)
    steps = substeps.fixed() if substeps else FixedSteps()
    if plain:
        # With no derivative to give, spare rows can be skipped. Only a guide needs a fixed count.
        steps = replace(steps, reversible=False) if random else steps.flexible()
    done, coarse = forward_pass(plan, posed, steps), np.False_
    if given is not None and isinstance(substeps, Substeps):
        coarse = too_coarse(plan, problem.padded() if plain and random else posed, steps, done)
    return CheckedPass(posed, substeps, steps, done, coarse)


def _is_open(plan: FilterPlan, problem: FilterProblem, given: object) -> bool:
    """Whether it takes a search to find the steps."""
    stepped = isinstance(problem.model, StateSpace) and problem.model.dt is not None
    return given is None and not (plan.method.exact or stepped)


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
        return _search(plan, known.padded())[0]
    steps = given if isinstance(given, Substeps | Euler) else Substeps(given)
    if isinstance(steps, Euler) and steps.count is None:
        if is_traced(ts):
            raise _needs_concrete("times")
        gaps = np.diff(np.asarray(ts), axis=-1, prepend=0.0)
        steps = replace(steps, count=int(np.nanmax(steps_needed(gaps, steps.dt), initial=1)))
    steps = replace(steps, jumps=room_of(problem, steps.jumps), stages=problem.stages)
    if not problem.mixes(plan.method.exact):
        return steps
    net: Any = problem.model
    if (quadrature := as_quadrature(steps.quadrature, net.structure)) is not None:
        return replace(steps, quadrature=quadrature)
    steps = replace(steps, quadrature=usual_quadrature(net, ORDERS))
    if (known := concrete(problem)) is None:
        return steps
    return _with_enough_nodes(pilot_of(plan, known), known.padded(), steps)[0]


def _with_enough_nodes(
    pilot: FilterPlan, problem: FilterProblem, steps: Any
) -> tuple[Any, ForwardPass]:
    """The `steps`, with as many nodes as it takes if the cells differ, and the pass with them."""

    @functools.cache
    def run(quadrature: Quadrature) -> ForwardPass:
        taken = replace(steps, quadrature=quadrature).fixed().flexible()
        return jax.device_get(forward_pass(pilot, problem, taken))

    if (quadrature := steps.quadrature) is not None:
        net: Any = problem.model
        quadrature = sufficient(net, quadrature, lambda x: run(x).records)[0]
    return replace(steps, quadrature=quadrature), run(quadrature)


def _needs_concrete(what: str) -> ModelError:
    return ModelError(
        f"choosing sub-steps needs concrete {what}: under jit or vmap pass substeps=, for example "
        "substeps=run_filter(...).substeps from a call outside the transform"
    )


def _error(coarse: ForwardPass, fine: ForwardPass) -> Any:
    """Of the `coarse` terms, in tolerances. With twice the steps, `fine` has a quarter of it."""
    xp = jnp if is_traced(coarse, fine) else np
    coarse, fine = (coarse, fine) if xp is jnp else jax.device_get((coarse, fine))
    rough, better = coarse.records.log_likelihood, fine.records.log_likelihood
    # Passes that are cut into different blocks end in different numbers of empty rows.
    rows = min(rough.shape[1], better.shape[1])
    rough, better = rough[:, :rows], better[:, :rows]
    with np.errstate(invalid="ignore", over="ignore"):
        change = xp.where(rough == better, 0.0, rough - better) * _GAIN / (_GAIN - 1)
        counts = (~xp.isnan(fine.individuals.rows.measured)).sum(axis=-1)
        misfits = xp.nansum(fine.records.innovations[0] ** 2, axis=-1)
        # One sum of all four compiles sooner than four sums.
        by_row = xp.stack([change, change**2, counts[:, :rows], misfits[:, :rows]])
        total, squares, count, misfit = by_row.reshape(4, -1).sum(axis=1)
        allowed = _TOLERANCE * xp.sqrt(xp.maximum(count, 1)) + _PER_MISFIT * misfit
        return xp.maximum(xp.abs(total), xp.sqrt(squares)) / allowed


def _state_error(coarse: ForwardPass, fine: ForwardPass) -> float:
    """Likewise for the filtered states, whose error the likelihood hides where data are few."""
    spare = fine.individuals.rows.spare
    used = tuple(slice(places.max(initial=0) + 1) for places in np.nonzero(~spare))
    moments = (*fine.records.filtered, *coarse.records.filtered)
    mean, variance, rough_mean, rough_variance = (
        np.where(spare[used][..., None], np.nan, x[used]) for x in moments
    )
    with np.errstate(invalid="ignore", over="ignore"):
        sd = np.sqrt(variance)
        change = np.maximum(np.abs(rough_mean - mean), np.abs(np.sqrt(rough_variance) - sd))
        change *= _GAIN / (_GAIN - 1)
        largest = np.nan_to_num(np.abs(mean) + sd).max(axis=1, keepdims=True)
        return float(np.nan_to_num(change / (sd + _LEAST_SCALE * largest)).max()) / _STATE_TOLERANCE


def too_coarse(
    plan: FilterPlan, problem: FilterProblem, steps: FixedSteps, done: ForwardPass
) -> Bool[ArrayLike, ""]:
    """Whether `done` has an error that matters, as half as many sub-steps reveal, or twice one."""
    if plan.method.exact or steps.dt is not None:
        return np.False_
    pilot, other = pilot_of(plan, problem), steps.for_comparison()
    if not is_plain(problem, done):
        problem, done = lax.stop_gradient((problem, done))
        pilot = pilot._replace(keep=Keep.LIKELIHOOD)
        if not is_own_pilot(plan):
            return disagree(steps, *both_passes(pilot, problem, steps.flexible(), other))
    elif not is_own_pilot(plan):
        # Apart, the two passes share the compilation of the search.
        done = forward_pass(pilot, problem, steps.flexible())
    return disagree(steps, done, forward_pass(pilot, problem, other))


def disagree(steps: FixedSteps, done: ForwardPass, other: ForwardPass) -> Bool[ArrayLike, ""]:
    """Whether the `other` pass, with the steps `for_comparison`, shows these to be too coarse."""
    # One step is the coarser of the two, and has all of the error.
    return ~(_error(other, done) <= _FAILURE * (1 + (_GAIN - 1) * (steps.count > 1)))


@filter_jit
def _scaled_jacobians(
    plan: FilterPlan, problem: FilterProblem, individuals: Individual, visited: Array
) -> Array:
    """The Jacobian of the states' drift at both ends of each row, times the row's length."""

    def each(individual: Individual, visited: Array) -> Array:
        system = plan.system(problem, FixedSteps(), individual)

        def along(leg: Leg, ends: Array) -> Array:
            sde = system.transition.equations(leg.epoch)
            slope = jax.vmap(lambda z, t: jax.jacfwd(sde.drift)(sde.nearest(z), t))
            both = slope(ends, jnp.stack([leg.start, leg.end]))
            return both[:, : system.states, : system.states] * (leg.end - leg.start)

        return jax.vmap(along)(individual.rows.leg, visited)

    return jax.vmap(each)(individuals, visited)


def _jacobians_met(plan: FilterPlan, problem: FilterProblem, done: ForwardPass) -> np.ndarray:
    """Those of the rows that are not spare, along one axis."""
    found = np.asarray(_scaled_jacobians(plan, problem, done.individuals, done.records.visited))
    return found[~done.individuals.rows.spare].reshape(-1, *found.shape[-2:])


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
    norm = np.abs(jacobians).sum(axis=-1).max(initial=0.0) / count
    return min(math.ceil(math.log2(max(norm / _SERIES_NORM, 2))), _MOST_DOUBLINGS)


def _search(plan: FilterPlan, problem: FilterProblem) -> tuple[Substeps, ForwardPass]:
    """The fewest sub-steps that suffice for a padded problem, and the pilot's pass with them."""
    pilot, room = pilot_of(plan, problem), room_of(problem, None)
    allowed = _PARTICLE_SLACK if plan.method.random else 1.0

    net: Any = problem.model
    quadrature = usual_quadrature(net, ORDERS) if problem.mixes(plan.method.exact) else None

    @functools.cache
    def taken(count: int, doublings: int) -> tuple[Substeps, ForwardPass]:
        nonlocal quadrature
        steps = Substeps(count, doublings, room, stages=problem.stages, quadrature=quadrature)
        steps, done = _with_enough_nodes(pilot, problem, steps)
        quadrature = steps.quadrature
        return steps, done

    def run(count: int, doublings: int) -> ForwardPass:
        return taken(count, doublings)[1]

    def error(coarse: ForwardPass, fine: ForwardPass) -> float:
        return np.maximum(_error(coarse, fine), _state_error(coarse, fine)) / allowed

    count, finest = 1, run(1, _MOST_DOUBLINGS // 2)
    raise_if_concrete(np.max(finest.statuses), ())
    # Of a quarter as many sub-steps as the finest, and of half as many.
    errors = np.inf, np.inf
    while True:
        jacobians = _jacobians_met(pilot, problem, finest)
        finite = np.isfinite(jacobians).all()
        # One agreement could be chance, so the one before must bear it out.
        if finite and errors[1] <= 1 and errors[0] <= _GAIN:
            break
        if count >= (_MOST_SUBSTEPS if finite else _MOST_WHILE_DIVERGING):
            raise SolveError((Status.TOO_FEW_SUBSTEPS if finite else Status.DIVERGED).message)
        count *= 2
        doublings = _doublings(jacobians, count) + _SPARE_IN_SEARCH if finite else _MOST_DOUBLINGS
        earlier, finest = finest, run(count, doublings)
        errors = errors[1], error(earlier, finest)

    fewest = count // 4 if errors[0] <= 1 else count // 2
    count = max(fewest, _by_timescales(jacobians, np.isin(problem.states, plan.curved)))
    # Spare doublings cost a Kalman filter little, but particles much.
    doublings = _doublings(jacobians, count) + (0 if plan.method.random else _SPARE_FOR_FITS)
    # The fastest rates may lie between the rows, where they were not seen.
    while doublings < _MOST_DOUBLINGS and not error(run(count, doublings), finest) <= 2:
        doublings += 3
    return taken(count, doublings)
