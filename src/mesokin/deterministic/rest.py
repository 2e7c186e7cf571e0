"""The state of rest that a subsystem flows to, differentiated implicitly.

Newton's method and pseudo-transient continuation both leave the basin of attraction, so the search
follows the rate equations with error control until nothing moves, and only then polishes.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.network.kinetics import Kinetics
from mesokin.network.subsystem import Subsystem
from mesokin.numerics.linalg import inverse
from mesokin.numerics.lyapunov import is_stable
from mesokin.numerics.rosenbrock import error_ratio, rosenbrock_step, step_factor
from mesokin.results.status import Status, first_failure

Levels = Float[Array, " species"]

_RTOL = 1e-4
_MOST_STEPS = 5000
# A species below this fraction of its own peak, and still falling, is taken to die out.
_EXTINCT = 1e-14
# Growth that outlasts the fastest timescale by this factor, or reaches this level, never ends.
_FOREVER = 1e40


class _Problem(eqx.Module):
    kinetics: Kinetics
    start: Levels
    t: ArrayLike
    overrides: Mapping[str, Array] | None

    def rates(self, levels: Levels) -> Float[Array, " reactions"]:
        return self.kinetics.rates(levels, self.t, self.overrides)

    def drift(self, levels: Levels) -> Levels:
        return self.kinetics.drift(levels, self.t, self.overrides)


def come_to_rest(
    kinetics: Kinetics,
    moving: Subsystem,
    start: Levels,
    t: ArrayLike = 0.0,
    overrides: Mapping[str, Array] | None = None,
) -> tuple[Levels, Int[Array, ""]]:
    """The levels at which the `moving` species stop, the others and the clock standing still.

    With the status `NOT_ISOLATED` the levels are right but have no derivative.
    """
    if not moving.rank:
        return start, jnp.array(Status.OK, jnp.int32)
    levels, status = _rest(moving, _Problem(kinetics, start, jnp.asarray(t, float), overrides))
    return levels, status.astype(jnp.int32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rest(moving: Subsystem, problem: _Problem) -> tuple[Levels, Array]:
    levels, status = _polish(moving, problem, _relax(moving, problem))
    return levels, status.astype(float)


@_rest.defjvp
def _rest_jvp(
    moving: Subsystem, primals: tuple[_Problem], tangents: tuple[_Problem]
) -> tuple[tuple[Levels, Array], tuple[Levels, Array]]:
    (problem,), (change,) = primals, tangents
    levels, status = _rest(moving, problem)
    pick, link = moving.coordinates_at(levels)
    # First the eliminated species absorb the change in the totals; then the rest restore balance.
    carried = change.start - link @ (pick @ change.start)
    _, imbalance = jax.jvp(_Problem.drift, (problem, levels), (change, carried))
    response = inverse(pick @ jax.jacfwd(problem.drift)(levels) @ link)
    response = response * jnp.where(status == Status.OK, 1.0, jnp.nan)
    tangent = carried - link @ (response @ (pick @ imbalance))
    return (levels, status), (tangent, jnp.zeros_like(status))


class _Search(NamedTuple):
    levels: Levels
    peak: Levels
    t: Array
    h: Array
    steps: Array
    at_rest: Bool[Array, ""]
    runaway: Bool[Array, ""]


def _turnover(problem: _Problem, levels: Levels, jacobian: Array) -> Levels:
    """The size of the terms that cancel in each species' drift, which sets its rounding error."""
    gross = jnp.abs(problem.kinetics.structure.stoichiometry) @ jnp.abs(problem.rates(levels))
    return gross + jnp.abs(jacobian) @ jnp.abs(levels)


def _relax(moving: Subsystem, problem: _Problem) -> _Search:
    pick, link = moving.coordinates
    fastest = jnp.abs(pick @ jax.jacfwd(problem.drift)(problem.start) @ link).max()
    first_step = 0.1 / jnp.where(fastest > 0, fastest, 1e3)
    # Species that rise from zero cannot meet a purely relative tolerance. The floor for them stays
    # fixed, or a species that grows without bound would end the error control of all the others.
    scale = jnp.abs(problem.start) + first_step * jnp.abs(problem.drift(problem.start))
    floor = 1e-12 * jnp.max(scale * moving.mask)

    def advance(search: _Search) -> _Search:
        levels, t, h = search.levels, search.t, search.h
        jacobian = jax.jacfwd(problem.drift)(levels)

        def linear_solver(shift: Array) -> Callable[[Levels], Levels]:
            reduced = shift * jnp.eye(moving.rank) - pick @ jacobian @ link
            solution = link @ inverse(reduced) @ pick
            return lambda b: solution @ b

        step = rosenbrock_step(lambda _, y: problem.drift(y), linear_solver, t, levels, h)
        size = jnp.maximum(jnp.abs(levels), jnp.abs(step.end))
        peak = jnp.maximum(search.peak, size)
        ratio = error_ratio(step.error, _RTOL * (size + 1e-6 * peak + floor))
        accepted = ratio <= 1

        # Each test alone can be fooled: stillness by a slow mode that has not begun to move,
        # balance by slow growth beside a fast exchange.
        still = (h >= t / 4) & (jnp.abs(step.end - levels) <= 1e-6 * size)
        turnover = _turnover(problem, levels, jacobian)
        # An eliminated species inherits the rounding of those that it is computed from.
        turnover = jnp.maximum(turnover, abs(link) @ pick @ turnover)
        balanced = jnp.abs(problem.drift(levels)) <= 1e-13 * turnover
        extinct = size <= _EXTINCT * peak
        at_rest = accepted & jnp.all((still & balanced) | extinct | ~moving.mask)
        levels = jnp.where(accepted, step.end, levels)
        return _Search(
            levels=levels,
            peak=jnp.where(accepted, peak, search.peak),
            t=jnp.where(accepted, t + h, t),
            h=h * step_factor(ratio),
            steps=search.steps + 1,
            at_rest=at_rest,
            runaway=(t > _FOREVER * first_step) | (jnp.abs(levels).max() > _FOREVER),
        )

    def going(search: _Search) -> Array:
        stuck = ~(search.h > 1e-15 * search.t + 1e-40 * first_step)
        return ~(search.at_rest | search.runaway | stuck) & (search.steps < _MOST_STEPS)

    zero, no = jnp.zeros(()), jnp.array(False)
    start = _Search(problem.start, jnp.abs(problem.start), zero, first_step, jnp.array(0), no, no)
    return lax.while_loop(going, advance, start)


def _polish(moving: Subsystem, problem: _Problem, search: _Search) -> tuple[Levels, Array]:
    extinct = moving.mask & (jnp.abs(search.levels) <= _EXTINCT * search.peak)
    levels = jnp.where(extinct, 0.0, search.levels)
    pick, link = moving.coordinates_at(levels)
    jacobian = jax.jacfwd(problem.drift)(levels)
    reduced = pick @ jacobian @ link
    response = link @ inverse(reduced) @ pick

    # A Jacobian that is singular but for rounding would amplify that rounding without limit.
    turnover = _turnover(problem, levels, jacobian)
    doubt = jnp.abs(response) @ (1e-16 * turnover)
    isolated = jnp.all(doubt <= 1e-4 * jnp.abs(levels) + _EXTINCT * search.peak.max())
    levels = jnp.where(isolated, levels - response @ problem.drift(levels), levels)
    margin = jnp.where(isolated, 0.0, 1e-9 * jnp.abs(reduced).max() + 1e-100)
    stable = is_stable(reduced - margin * jnp.eye(moving.rank))

    status = first_failure(
        _why_no_rest(moving, search),
        (
            jnp.any(moving.mask & (levels < -1e-6 * search.peak - 1e-12 * search.peak.max())),
            Status.NEGATIVE,
        ),
        (~isolated & _loses_a_flux(moving, problem, levels, turnover), Status.UNBOUNDED),
        (~stable, Status.UNSTABLE),
        (~isolated, Status.NOT_ISOLATED),
    )
    return jnp.where(moving.mask, jnp.maximum(levels, 0.0), problem.start), status


def _why_no_rest(moving: Subsystem, search: _Search) -> Int[Array, ""]:
    levels = jnp.where(moving.mask, search.levels, 0.0)
    largest = jnp.abs(levels).max()
    growing = (search.t > 0) & (largest >= (1 - 1e-6) * jnp.max(search.peak * moving.mask))
    cause = first_failure(
        (levels.min() < -1e-3 * largest, Status.NEGATIVE),
        (search.runaway | growing, Status.UNBOUNDED),
        (search.steps >= _MOST_STEPS, Status.NO_REST),
        Status.NOT_FINITE,
    )
    return jnp.where(search.at_rest, Status.OK, cause)


def _loses_a_flux(moving: Subsystem, problem: _Problem, levels: Levels, turnover: Levels) -> Array:
    """Whether a reaction runs but vanishes in rounding, as a feed does after enough growth."""
    stoichiometry = problem.kinetics.structure.stoichiometry[moving.members]
    fluxes = jnp.abs(problem.rates(levels) * stoichiometry)
    return jnp.any((fluxes > 0) & (fluxes < 1e-12 * turnover[moving.members, None]))
