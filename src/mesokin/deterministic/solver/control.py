"""Whether a step is good enough, and how long the next is to be."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.deterministic.flow import Flow, Vector
from mesokin.deterministic.solver.depletion import Landing
from mesokin.deterministic.solver.discontinuities import Discontinuities
from mesokin.deterministic.solver.stepper import DEPTH, Interpolant, Position, advance, finish
from mesokin.network.state import Regime
from mesokin.numerics.rosenbrock import Step, error_ratio, step_factor
from mesokin.process.status import Status, first_failure

# Crossings count as one instant while they are within this fraction of the time.
_INSTANT = 1e-7
_MOST_CROSSINGS = 200


class Tolerances(NamedTuple):
    rtol: Float[Array, ""]
    atol: Float[Array, ""] | None


class Memory(NamedTuple):
    """What the error control keeps from one accepted step to the next.

    Attributes:
        probe: In a solve for a derivative, a generic tangent whose error is controlled too. Without
            it, a start at equilibrium takes steps that are far too long for the derivatives.
        crossings: How many discontinuities have followed each other `since` a time just past.
    """

    peak: Vector
    probe: Vector | None
    since: Float[Array, ""] | None
    crossings: Float[Array, ""] | None

    @classmethod
    def at_start(cls, jumps: Discontinuities, y: Vector) -> "Memory":
        probe = jnp.asarray(jumps.flow.mass * np.cos(1.0 + np.arange(len(y)) ** 2))
        zero = jnp.zeros(()) if jumps.follow_state else None
        return cls(jumps.flow.magnitude(y), probe if jumps.differentiated else None, zero, zero)


class Pace(NamedTuple):
    """The next step runs from `t` to `end`. The errors alone would allow a length of `wanted`."""

    t: Float[Array, ""]
    end: Float[Array, ""]
    wanted: Float[Array, ""]

    @classmethod
    def at_start(cls, t: Array, horizon: Array, until: Array) -> "Pace":
        end = jnp.minimum(t + 1e-6 * (horizon - t) + 1e-14 * t, jnp.minimum(until, horizon))
        return cls(t, end, end - t)


class Attempt(NamedTuple):
    """A step that was tried. The position and the memory count only if it was accepted."""

    accepted: Bool[Array, ""]
    position: Position
    memory: Memory
    interpolant: Interpolant
    pace: Pace
    status: Int[Array, ""]


def attempt(
    jumps: Discontinuities,
    tolerances: Tolerances,
    pace: Pace,
    position: Position,
    memory: Memory,
    next_output: Array,
) -> Attempt:
    """Try the step that `pace` proposes."""
    span = t0, t1 = pace.t, pace.end
    position, branch = position.with_negligible(tolerances.rtol), position.branch
    step, landing, probe, ratio = _probed(jumps, span, position, memory.probe, tolerances.rtol)
    peak, tolerance = _tolerance(jumps, tolerances, t0, position, step.end, memory.peak)
    interpolates = jumps.follow_state | (next_output < t1)
    defect = jnp.where(interpolates, jnp.abs(step.defect) / 3, 0.0)
    error = jnp.maximum(jnp.maximum(jnp.abs(step.error), landing.error), defect)
    blind = jumps.too_coarse(t0, t1, position.y, branch) | jumps.skips_bump(t0, step, branch)
    ratio = jnp.maximum(jnp.maximum(ratio, 100.0 * blind), error_ratio(error, tolerance))

    memory = memory._replace(peak=peak, probe=probe)
    accepted, limit, endless = ratio <= 1, jumps.horizon, False
    if jumps.follow_state:
        flip = jumps.first_flip(t0, t1, step, branch, accepted)
        # A switch that has flipped back by the end of the step may be on for less than the slack.
        lasts = jumps.flipped_by_state(t1, landing.end, branch)
        # A good step that overshot a switch is tried again, to end just past it.
        overshot = accepted & ~(flip >= t1 - _slack(t0, t1, jumps.horizon, lasts))
        limit = jnp.where(overshot, flip + _slack(t0, flip, jumps.horizon, lasts) / 2, limit)
        accepted &= ~overshot
        memory, endless = _counting(memory, t1, lasts)
    position, interpolant, status = finish(jumps, span, position, (step, landing), accepted)
    pace = _next_pace(pace, ratio, accepted, jnp.minimum(limit, position.branch.until))
    stuck = ~(pace.wanted > 1e-15 * pace.t + 1e-100) & (pace.t < jumps.horizon)
    status = first_failure(status, (endless, Status.ENDLESS_EVENTS), (stuck, Status.NOT_FINITE))
    return Attempt(accepted, position, memory, interpolant, pace, status)


def _probed(
    jumps: Discontinuities,
    span: tuple[Array, Array],
    position: Position,
    probe: Vector | None,
    rtol: Array,
) -> tuple[Step, Landing, Vector | None, Array | float]:
    """A step, the probe after it, and the ratio of the probe's error to its tolerance."""

    def step_from(y: Vector) -> tuple[Step, Landing]:
        return advance(jumps, *span, position._replace(y=y), checked=True)

    if probe is None:
        return *step_from(position.y), None, 0.0
    (step, landing), (tangent, landed) = jax.jvp(step_from, (position.y,), (probe,))
    length = jnp.abs(tangent.end).max(initial=1.0)
    return step, landing, landed.end / length, error_ratio(tangent.error, 30 * rtol * length)


def _tolerance(
    jumps: Discontinuities,
    tolerances: Tolerances,
    t0: Array,
    position: Position,
    end: Vector,
    peak: Vector,
) -> tuple[Vector, Vector]:
    """The largest magnitudes so far, and the error that a step to `end` may have."""
    flow, (rtol, atol), y = jumps.smooth, tolerances, position.y
    size = jnp.maximum(flow.magnitude(y), flow.magnitude(end))
    seen, peak = peak > 0, jnp.maximum(peak, size)
    largest, rounding = flow.largest(peak), flow.rounding(y, end - y)
    if flow.can_leak:
        # Rounding error leaks into a species that stays at zero, however short the step.
        leak = 1e-14 * largest
        faint = ~seen & (size > 0) & (size <= leak)
        dormant = _dormant(flow, faint, seen, y, *jumps.within(position.branch, t0))
        peak, rounding = jnp.where(dormant, 0.0, peak), rounding + leak * dormant
    floor = rtol * (DEPTH * peak + 1e-14 * largest) if atol is None else atol
    return peak, rtol * size + floor + rounding


def _dormant(flow: Flow, faint: Array, seen: Array, y: Vector, t: Array, regime: Regime) -> Array:
    return lax.cond(faint.any(), lambda: faint & flow.dormant(t, y, seen, regime), lambda: faint)


def _counting(memory: Memory, t: Array, crossed: Bool[Array, ""]) -> tuple[Memory, Array]:
    """With one more crossing, if there was one; and whether they seem to have no end."""
    assert memory.since is not None and memory.crossings is not None  # noqa: PT018
    recent = t - memory.since <= _INSTANT * t
    since = jnp.where(recent, memory.since, t)
    crossings = jnp.where(recent, memory.crossings, 0) + crossed
    return memory._replace(since=since, crossings=crossings), crossings > _MOST_CROSSINGS


def _slack(t0: Array, t1: Array, horizon: Array, lasts: Bool[Array, ""]) -> Array:
    """How far past a switch a step may end.

    The last term is for `X > 0` where X rises from zero at t = 0, which has no first time.
    """
    return jnp.where(lasts, 1e-10, 1e-13) * (t1 - t0) + 1e-14 * t1 + 1e-20 * horizon


def _next_pace(pace: Pace, ratio: Array, accepted: Bool[Array, ""], limit: Array) -> Pace:
    taken = pace.end - pace.t
    wanted = taken * step_factor(ratio)
    # A step that was cut short for a discontinuity says little about the next one.
    cut_short = (ratio <= 1) & (taken < 0.99 * pace.wanted)
    wanted = jnp.where(cut_short, jnp.maximum(wanted, pace.wanted), wanted)
    t = jnp.where(accepted, pace.end, pace.t)
    return Pace(t, jnp.minimum(t + wanted, limit), wanted)
