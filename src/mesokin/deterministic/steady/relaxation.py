"""The steady state that a subsystem flows to, differentiated implicitly.

Newton's method and pseudo-transient continuation both leave the basin of attraction, so the search
follows the rate equations with error control until nothing moves, and only then polishes.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.deterministic import jacobian
from mesokin.deterministic.bursts import with_mean_bursts
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import State
from mesokin.network.structure import Structure
from mesokin.network.subsystem import Subsystem
from mesokin.numerics.kernel import in_one_kernel
from mesokin.numerics.linalg import inverse
from mesokin.numerics.lyapunov import is_stable
from mesokin.numerics.product import product
from mesokin.numerics.rosenbrock import error_ratio, rosenbrock_step, step_factor
from mesokin.numerics.sparse import times
from mesokin.process.status import Status, first_failure

Levels = Float[Array, " species"]

_RTOL = 1e-4
# The search goes on for another round of steps as long as its oscillations shrink by this factor.
_ROUND, _SHRINKING, _MOST_STEPS = 2500, 0.98, 250_000
# An error ratio that about halves the step.
_HALVING = 20.0
# A species below this fraction of its own peak, and still falling, is taken to die out.
EXTINCT = 1e-14
# Growth that outlasts the fastest timescale by this factor, or reaches this level, never ends.
_FOREVER = 1e40


def is_linear(structure: Structure) -> bool:
    """Whether no reaction is above first order, which allows one isolated steady state at most."""
    orders = (sum(count for _, count in r.reactants) for r in structure.reactions)
    constant = not (structure.varying or any(map(structure.changes, structure.sizes)))
    return constant and all(order <= 1 for order in orders)


class Balance(eqx.Module):
    """The rate equations at a fixed time, with the levels that set their conserved totals."""

    kinetics: Kinetics
    state: State

    def __init__(self, kinetics: Kinetics, state: State) -> None:
        self.kinetics, self.state = with_mean_bursts(kinetics), state

    @property
    def start(self) -> Levels:
        return self.state.amounts

    def rates(self, levels: Levels) -> Float[Array, " reactions"]:
        return self.kinetics.rates(self.state.holding(levels))

    def drift(self, levels: Levels) -> Levels:
        return self.kinetics.drift(self.state.holding(levels))

    def turnover(self, levels: Levels) -> Levels:
        return jacobian.turnover(self.kinetics, self.state.holding(levels))

    def slopes(self, levels: Levels) -> Float[Array, "species species"]:
        """The Jacobian, as a dense matrix."""
        return product(self.kinetics.structure.stoichiometry, jax.jacfwd(self.rates)(levels))


def relax_to_steady_state(
    kinetics: Kinetics, moving: Subsystem, start: State
) -> tuple[Levels, Int[Array, ""]]:
    """The levels at which the `moving` species stop, the others and the clock standing still.

    With the status `NOT_ISOLATED` the levels are right but have no derivative.
    """
    if not moving.rank:
        return start.amounts, jnp.array(Status.OK, jnp.int32)
    start = start._replace(t=jnp.asarray(start.t, float))
    fixed = lax.stop_gradient(Balance(kinetics, start))

    def find() -> tuple[Levels, Int[Array, ""]]:
        search = _relax(moving, fixed)
        levels, status, _ = polish(moving, fixed, search.levels, search.peak)
        return levels, first_failure(_why_not_steady(moving, fixed, search), status)

    levels, status = in_one_kernel(find)
    return held_steady(kinetics, moving, start, levels, status), status


def held_steady(
    kinetics: Kinetics, moving: Subsystem, start: State, levels: Levels, status: ArrayLike
) -> Levels:
    """`levels`, a steady state, with the derivative that keeps it one if the status is OK."""
    if not moving.rank:
        return start.amounts
    balance = Balance(kinetics, start._replace(t=jnp.asarray(start.t, float)))
    return _in_balance(moving, balance, levels, jnp.where(status == Status.OK, 1.0, jnp.nan))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_balance(moving: Subsystem, balance: Balance, levels: Levels, defined: Array) -> Levels:
    return levels


@_in_balance.defjvp
def _in_balance_jvp(moving: Subsystem, primals: tuple, tangents: tuple) -> tuple[Levels, Levels]:
    (balance, _, defined), change = primals, tangents[0]
    levels = _in_balance(moving, *primals)
    pick, link = moving.coordinates_at(levels)
    # First the eliminated species absorb the change in the totals; then the rest restore balance.
    carried = change.start - link @ (pick @ change.start)
    _, imbalance = jax.jvp(Balance.drift, (balance, levels), (change, carried))
    response = defined * inverse(product(product(pick, balance.slopes(levels)), link))
    return levels, carried - link @ (response @ (pick @ imbalance))


class _Search(NamedTuple):
    levels: Levels
    peak: Levels
    t: Array
    h: Array
    steps: Array
    steady: Bool[Array, ""]
    runaway: Bool[Array, ""]
    # The lowest and highest levels in this round of steps, and their span in the round before.
    low: Levels
    high: Levels
    span: Levels
    undamped: Bool[Array, ""]


def _relax(moving: Subsystem, balance: Balance) -> _Search:
    pick, link = moving.coordinates
    fastest = jnp.abs(product(product(pick, balance.slopes(balance.start)), link)).max()
    speed = balance.drift(balance.start)
    # A saturated law has no slope to show how soon it uses up its substrate.
    falling = moving.mask & (speed < 0) & (balance.start > 1e-6 * balance.start.max())
    fastest = jnp.maximum(fastest, jnp.where(falling, -speed / balance.start, 0.0).max())
    first_step = 0.1 / jnp.where(fastest > 0, fastest, 1e3)
    # Species that rise from zero cannot meet a purely relative tolerance. The floor for them stays
    # fixed, or a species that grows without bound would end the error control of all the others.
    scale = jnp.abs(balance.start) + first_step * jnp.abs(speed)
    floor = 1e-12 * jnp.max(scale * moving.mask)

    # A whole law, such as S / (K + S) or a root, can have a pole or no value just below zero.
    structure = balance.kinetics.structure
    guarded = moving.mask & ~structure.signed & bool(structure.varying)

    def drift(_: Array, levels: Levels) -> Levels:
        return balance.drift(jnp.where(guarded & (levels < 0), 0.0, levels))

    def advance(search: _Search) -> _Search:
        levels, t, h = search.levels, search.t, search.h
        state = balance.state.holding(levels)
        linear_solver = jacobian.linear_solver(balance.kinetics, state, moving, moving.mask)
        step = rosenbrock_step(drift, linear_solver, t, levels, h, with_defect=False)
        size = jnp.maximum(jnp.abs(levels), jnp.abs(step.end))
        peak = jnp.maximum(search.peak, size)
        ratio = error_ratio(step.error, _RTOL * (size + 1e-6 * peak + floor))
        if guarded.any():
            overshot = guarded & (step.end < 0) & (levels >= 0) & (drift(t, step.end) >= 0)
            too_far = jnp.any(overshot & (step.end < -EXTINCT * jnp.max(peak * moving.mask)))
            ratio = jnp.where(too_far, jnp.maximum(ratio, _HALVING), ratio)
            step = step._replace(end=jnp.where(overshot, 0.0, step.end))
        accepted = ratio <= 1

        # Each test alone can be fooled: stillness by a slow mode that has not begun to move,
        # balance by slow growth beside a fast exchange.
        still = (h >= t / 4) & (jnp.abs(step.end - levels) <= 1e-6 * size)
        extinct = size <= EXTINCT * peak
        # What has died out need not reach zero for the species that it feeds to be in balance.
        turnover = jacobian.turnover(balance.kinetics, state, jnp.where(extinct, 2e13, 1.0))
        # An eliminated species inherits the rounding of those that it is computed from.
        turnover = jnp.maximum(turnover, times(abs(link) @ pick, turnover))
        balanced = jnp.abs(balance.drift(levels)) <= 1e-13 * turnover
        steady = accepted & jnp.all((still & balanced) | extinct | ~moving.mask)
        levels = jnp.where(accepted, step.end, levels)
        round_ends, span = (search.steps + 1) % _ROUND == 0, search.high - search.low
        swings = span > _RTOL * search.high
        undamped = jnp.any(swings & (span > _SHRINKING * search.span)) | ~swings.any()
        return _Search(
            levels=levels,
            peak=jnp.where(accepted, peak, search.peak),
            t=jnp.where(accepted, t + h, t),
            h=h * step_factor(ratio),
            steps=search.steps + 1,
            steady=steady,
            runaway=(t > _FOREVER * first_step) | (jnp.abs(levels).max() > _FOREVER),
            low=jnp.where(round_ends, levels, jnp.minimum(search.low, levels)),
            high=jnp.where(round_ends, levels, jnp.maximum(search.high, levels)),
            span=jnp.where(round_ends, span, search.span),
            undamped=round_ends & undamped | (search.steps >= _MOST_STEPS),
        )

    def going(search: _Search) -> Array:
        stuck = ~(search.h > 1e-15 * search.t + 1e-40 * first_step)
        return ~(search.steady | search.runaway | search.undamped | stuck)

    levels, no = balance.start, jnp.array(False)
    progress = (jnp.abs(levels), jnp.zeros(()), first_step, jnp.array(0), no, no)
    start = _Search(levels, *progress, levels, levels, jnp.full_like(levels, jnp.inf), no)
    return in_one_kernel(lambda: lax.while_loop(going, advance, start))


def polish(
    moving: Subsystem, balance: Balance, levels: Levels, peak: Levels
) -> tuple[Levels, Int[Array, ""], Bool[Array, ""]]:
    """A steady state to full precision, its status, and whether it is isolated.

    `peak` is the size against which each species counts as extinct.
    """
    levels = jnp.where(moving.mask & (jnp.abs(levels) <= EXTINCT * peak), 0.0, levels)
    pick, link = moving.coordinates_at(levels)
    reduced = product(product(pick, balance.slopes(levels)), link)
    response = product(product(link, inverse(reduced)), pick)

    # A Jacobian that is singular but for rounding would amplify that rounding without limit.
    turnover = balance.turnover(levels)
    doubt = jnp.abs(response) @ (1e-16 * turnover)
    isolated = jnp.all(doubt <= 1e-4 * jnp.abs(levels) + EXTINCT * peak.max())
    levels = jnp.where(isolated, levels - response @ balance.drift(levels), levels)
    margin = jnp.where(isolated, 0.0, 1e-9 * jnp.abs(reduced).max() + 1e-60)
    stable = is_stable(reduced - margin * jnp.eye(moving.rank))

    substances = _substances(moving, balance)
    status = first_failure(
        (jnp.any(substances & (levels < -1e-6 * peak - 1e-12 * peak.max())), Status.NEGATIVE),
        (~isolated & _loses_a_flux(moving, balance, levels, turnover), Status.UNBOUNDED),
        (~stable, Status.UNSTABLE),
        (~isolated, Status.NOT_ISOLATED),
    )
    levels = jnp.where(substances, jnp.maximum(levels, 0.0), levels)
    return jnp.where(moving.mask, levels, balance.start), status, isolated


def _substances(moving: Subsystem, balance: Balance) -> Bool[np.ndarray, " species"]:
    """The moving species that cannot be negative, as a variable with a rate rule can."""
    structure = balance.kinetics.structure
    return moving.mask & ~np.isin(structure.species, structure.ruled)


def _why_not_steady(moving: Subsystem, balance: Balance, search: _Search) -> Int[Array, ""]:
    levels = jnp.where(moving.mask, search.levels, 0.0)
    largest = jnp.abs(levels).max()
    growing = (search.t > 0) & (largest >= (1 - 1e-6) * jnp.max(search.peak * moving.mask))
    cause = first_failure(
        (jnp.min(levels * _substances(moving, balance)) < -1e-3 * largest, Status.NEGATIVE),
        (search.runaway | growing, Status.UNBOUNDED),
        (search.undamped, Status.NO_REST),
        Status.NOT_FINITE,
    )
    return jnp.where(search.steady, Status.OK, cause)


def _loses_a_flux(moving: Subsystem, balance: Balance, levels: Levels, turnover: Levels) -> Array:
    """Whether a reaction runs but vanishes in rounding, as a feed does after enough growth."""
    stoichiometry = balance.kinetics.structure.stoichiometry[moving.members]
    fluxes = jnp.abs(balance.rates(levels) * stoichiometry)
    return jnp.any((fluxes > 0) & (fluxes < 1e-12 * turnover[moving.members, None]))
