"""Whether a step is good enough, and how long and of which kind the next is to be.

Stiffness is not estimated. Now and then the other kind of step is tried, at the length at which it
would cost the same for its time, and it takes over if it is good enough.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.deterministic.flow import Flow, Vector
from mesokin.deterministic.solver.depletion import Landing, can_run_out
from mesokin.deterministic.solver.discontinuities import Discontinuities
from mesokin.deterministic.solver.stepper import (
    Interpolant,
    Position,
    advance,
    can_be_explicit,
    finish,
)
from mesokin.network.state import Regime
from mesokin.numerics.rosenbrock import Step, error_ratio, step_factor
from mesokin.process.status import Status, first_failure

Stepped = TypeVar("Stepped", bound=tuple)

# Crossings count as one instant while they are within this fraction of the time.
_INSTANT = 1e-7
_MOST_CROSSINGS = 200
_FIRST_TRIAL, _BETWEEN_TRIALS = 11, 32
# A trace is less than this share of the largest species.
_TRACE, _MOST_LEEWAY = 1e-2, 1e3


class Tolerances(NamedTuple):
    rtol: Float[Array, ""]
    atol: Float[Array, ""] | None
    depth: Float[Array, ""]
    max_steps: int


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
        probe = jnp.asarray(_generic(jumps.flow))
        zero = jnp.zeros(()) if jumps.follow_state else None
        return cls(jumps.flow.magnitude(y), probe if jumps.differentiated else None, zero, zero)


def _generic(flow: Flow) -> np.ndarray:
    return flow.mass * np.cos(1.0 + np.arange(len(flow.mass)) ** 2)


class Pace(NamedTuple):
    """The next step runs from `t` to `end`. The errors alone would allow a length of `wanted`."""

    t: Float[Array, ""]
    end: Float[Array, ""]
    wanted: Float[Array, ""]
    explicit: Bool[Array, ""]
    attempts: Int[Array, ""]

    @classmethod
    def at_start(cls, jumps: Discontinuities, t: Array, until: Array) -> "Pace":
        first = 1e-6 * jnp.abs(jumps.span - t) + 1e-14 * t
        end = jnp.minimum(t + first, jnp.minimum(until, jumps.horizon))
        return cls(t, end, end - t, jnp.array(can_be_explicit(jumps)), jnp.array(0))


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
    span, position = (pace.t, pace.end), position.with_negligible(tolerances.rtol)
    interpolates = jumps.follow_state | (next_output < pace.end)

    def step_from(y: Vector) -> tuple[Step, Landing]:
        with_defect = can_run_out(jumps.smooth) or interpolates
        return advance(jumps, span, pace.explicit, position._replace(y=y), with_defect)

    taken, memory, ratio = probed(step_from, jumps, tolerances, pace, position.y, memory)
    return judged(jumps, tolerances, pace, position, memory, taken, ratio, interpolates)


def probed(
    step_from: Callable[[Vector], Stepped],
    jumps: Discontinuities,
    tolerances: Tolerances,
    pace: Pace,
    y: Vector,
    memory: Memory,
) -> tuple[Stepped, Memory, Array | float]:
    """A `Step`, a `Landing` and whatever follows them; and any probe after it, with its error."""
    if (probe := memory.probe) is None:
        return step_from(y), memory, 0.0
    allowed = 30 * tolerances.rtol
    # An explicit step must be stable even in the modes that have died out of the probe.
    probe += jnp.where(pace.explicit, allowed, 0.0) * _generic(jumps.flow)
    taken, (tangent, landed, *_) = jax.jvp(step_from, (y,), (probe,))
    length = jnp.abs(tangent.end).max(initial=1.0)
    memory = memory._replace(probe=landed.end / length)
    return taken, memory, error_ratio(tangent.error, allowed * length)


def judged(
    jumps: Discontinuities,
    tolerances: Tolerances,
    pace: Pace,
    position: Position,
    memory: Memory,
    taken: tuple[Step, Landing],
    ratio: Array | float,
    interpolates: Bool[Array, ""],
) -> Attempt:
    """The outcome of a step. `ratio` is that of any other error to its tolerance."""
    span = t0, t1 = pace.t, pace.end
    (step, landing), branch = taken, position.branch
    peak, tolerance = _tolerance(jumps, tolerances, span, position, step, memory.peak)
    defect = jnp.where(interpolates, jnp.abs(step.defect) / 3, 0.0)
    error = jnp.maximum(jnp.maximum(jnp.abs(step.error), landing.error), defect)
    blind = jumps.too_coarse(t0, t1, position.y, branch) | jumps.skips_bump(t0, step, branch)
    ratio = jnp.maximum(jnp.maximum(ratio, 100.0 * blind), error_ratio(error, tolerance))

    memory = memory._replace(peak=peak)
    accepted, limit, endless = ratio <= 1, jumps.horizon, False
    if jumps.follow_state:
        flip = jumps.first_flip(t0, t1, step, branch, accepted)
        # A switch that has flipped back by the end of the step may be on for less than the slack.
        lasts = jumps.flipped_by_state(t1, landing.end, branch)
        # A good step that overshot a switch is tried again, to end just past it.
        overshot = accepted & ~(flip >= t1 - _slack(t0, t1, jumps.span, lasts))
        limit = jnp.where(overshot, flip + _slack(t0, flip, jumps.span, lasts) / 2, limit)
        accepted &= ~overshot
        memory, endless = _counting(memory, t1, lasts)
    position, interpolant, status = finish(jumps, span, position, (step, landing), accepted)
    t = jnp.where(accepted, t1, t0)
    explicit, wanted = _next_step(jumps, pace, ratio, tolerances.max_steps)
    end = jnp.minimum(t + wanted, jnp.minimum(limit, position.branch.until))
    pace = Pace(t, end, wanted, explicit, pace.attempts + 1)
    stuck = ~(pace.wanted > 1e-15 * pace.t + 1e-100) & (pace.t < jumps.horizon)
    status = first_failure(status, (endless, Status.ENDLESS_EVENTS), (stuck, Status.NOT_FINITE))
    return Attempt(accepted, position, memory, interpolant, pace, status)


def _tolerance(
    jumps: Discontinuities,
    tolerances: Tolerances,
    span: tuple[Array, Array],
    position: Position,
    step: Step,
    peak: Vector,
) -> tuple[Vector, Vector]:
    """The largest magnitudes so far, and the error that a step may have."""
    flow, (rtol, atol, depth, _), y, end = jumps.smooth, tolerances, step.start, step.end
    size = jnp.maximum(flow.magnitude(y), flow.magnitude(end))
    seen, peak = peak > 0, jnp.maximum(peak, size)
    largest, rounding = flow.largest(peak), flow.rounding(y, end - y)
    if flow.can_leak:
        # Rounding error leaks into a species that stays at zero, however short the step.
        leak = 1e-14 * largest
        faint = ~seen & (size > 0) & (size <= leak)
        dormant = _dormant(flow, faint, seen, y, *jumps.within(position.branch, span[0]))
        peak, rounding = jnp.where(dormant, 0.0, peak), rounding + leak * dormant
    if atol is not None:
        return peak, rtol * size + atol + rounding
    size *= jnp.where(size < peak, 1.0, _leeway(span, step, jnp.divide(largest, size)))
    return peak, rtol * (size + depth * (peak + 1e-8 * largest)) + rounding


def _leeway(span: tuple[Array, Array], step: Step, scarcity: Vector) -> Vector:
    """How much more relative error a trace may have while it rises like a high power of time.

    So do the late members of a cascade. They soon outgrow their errors, as an exponential does not.
    """
    rise, bend = step.end - step.start, step.curvature[0] + step.curvature[1] / 2
    middle = step.start + rise / 2 + bend / 4
    # For the power k of time, y y'' / y'² is 1 - 1 / k and t y' / y is k. Where growth feeds on
    # itself, the first gives a higher power than the second.
    power = 1 / (1 + 2 * bend * middle / rise**2)
    log_slope = (span[0] + span[1]) / 2 * rise / ((span[1] - span[0]) * middle)
    leeway = jnp.clip(jnp.minimum((power / 2) ** 6, _TRACE * scarcity), 1.0, _MOST_LEEWAY)
    return jnp.where((power > 2) & (power < jnp.minimum(1.1 * log_slope, 50)), leeway, 1.0)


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


def _next_step(
    jumps: Discontinuities, pace: Pace, ratio: Array, max_steps: int
) -> tuple[Bool[Array, ""], Float[Array, ""]]:
    """Whether it is explicit, and the length that the errors allow."""
    taken = pace.end - pace.t
    wanted = taken * step_factor(ratio)
    # A step that was cut short for a discontinuity says little about the next one.
    cut_short = (ratio <= 1) & (taken < 0.99 * pace.wanted)
    wanted = jnp.where(cut_short, jnp.maximum(wanted, pace.wanted), wanted)
    if not can_be_explicit(jumps):
        return pace.explicit, wanted
    phase = lax.rem(pace.attempts, _BETWEEN_TRIALS)
    failed = (phase == _FIRST_TRIAL) & (ratio > 1)
    changes = failed | (phase == _FIRST_TRIAL - 1)
    # When steps grow scarce, their number counts and not their cost.
    cost = jnp.where(pace.attempts < max_steps // 8, jumps.flow.implicit_cost, 1.0)
    other = jnp.where(failed, pace.wanted, wanted) * jnp.where(pace.explicit, cost, 1 / cost)
    return pace.explicit ^ changes, jnp.where(changes, other, wanted)
