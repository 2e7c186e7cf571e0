"""The Rosenbrock step and its error control, as a diffrax solver and controller."""

from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mesokin.deterministic.flow import Flow, Vector
from mesokin.deterministic.solver.depletion import Landing, as_laws_see, land, lifted
from mesokin.deterministic.solver.discontinuities import Branch, Discontinuities
from mesokin.deterministic.solver.powers import straightened
from mesokin.network.named import Named
from mesokin.numerics.compiled import filter_jit
from mesokin.numerics.rosenbrock import Step, error_ratio, rosenbrock_step, step_factor
from mesokin.process.status import Status, first_failure

# Without `atol`, a species is followed to `rtol` times this fraction of its largest value so far.
_DEPTH = 1e-6
# Crossings count as one instant while they are within this fraction of the time.
_INSTANT = 1e-7
_MOST_CROSSINGS = 200


def advance(
    jumps: Discontinuities, t0: Array, t1: Array, y: Vector, branch: Branch, negligible: Vector
) -> tuple[Step, Landing]:
    """One step under the equations of one branch."""
    t, regime = jumps.within(branch, t0)
    flow = straightened(jumps.smooth, t, y, negligible, regime)

    def velocity(t: Array, stage: Vector) -> Vector:
        t, regime = jumps.within(branch, t)
        return flow.velocity(t, as_laws_see(flow, stage, y), regime)

    solver = flow.linear_solver(t, y, regime)
    autonomous = not jumps.flow.kinetics.structure.clocks
    step = rosenbrock_step(velocity, solver, t0, y, t1 - t0, mass=flow.mass, autonomous=autonomous)
    return step, land(flow, step, (t0, t1), jumps.within(branch, t1))


def negligible_after(negligible: Vector, y: Vector, rtol: float) -> Vector:
    """The level of each species that is as good as zero, once the solve has passed `y`."""
    return jnp.maximum(negligible, _DEPTH * rtol * jax.lax.stop_gradient(y))


class Interpolant(diffrax.AbstractLocalInterpolation):
    """The state and the assigned parameters within a step, and just `after` its end.

    The components that are `held` stay at or above zero.
    """

    t0: Any
    t1: Any
    step: Step
    held: Bool[Array, " size"]
    parameters: Named
    after: tuple[Vector, Named]

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> tuple[Vector, Named]:
        span = jnp.where(self.t1 > self.t0, self.t1 - self.t0, 1.0)
        inside = self.step.at((t0 - self.t0) / span)
        # An output at the very time of an event shows its effect.
        over = t0 >= self.t1
        parameters = jnp.where(over, self.after[1].array, self.parameters.array)
        state = inside + jnp.where(over, self.after[0] - self.step.end, 0.0)
        # diffrax hands the flags back as numbers.
        held = (self.held > 0) & (~over | (self.after[0] >= 0))
        return lifted(state, held), self.parameters.like(parameters)


class Memory(NamedTuple):
    """What the stepper keeps from one accepted step to the next.

    Attributes:
        crossings: How many discontinuities have followed each other `since` a time just past.
    """

    branch: Branch
    peak: Vector
    negligible: Vector
    probe: Vector
    since: Float[Array, ""]
    crossings: Int[Array, ""]

    @classmethod
    def at_start(cls, flow: Flow, y: Vector, branch: Branch) -> "Memory":
        generic = np.cos(1.0 + np.arange(len(y)) ** 2)
        probe, none = jnp.asarray(flow.mass * generic), jnp.zeros((), int)
        return cls(branch, flow.magnitude(y), jnp.zeros_like(y), probe, jnp.zeros(()), none)


class _Verdict(NamedTuple):
    """The stepper's error estimate, in the form that the controller acts on."""

    accepted: Bool[Array, ""]
    ratio: Float[Array, ""]
    limit: Float[Array, ""]
    status: Int[Array, ""]


class RodasStepper(diffrax.AbstractSolver):
    """Steps a state and its parameters. `args` holds the `Discontinuities` and the output times.

    Attributes:
        probing: Whether to control the error of a generic tangent too. Without that, a start at
            equilibrium takes steps that are far too long for its derivatives.
    """

    rtol: float
    atol: float | None
    probing: bool = eqx.field(static=True)

    term_structure: ClassVar = diffrax.ODETerm
    interpolation_cls: ClassVar = Interpolant

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> None:
        return None

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        jumps, ts = args
        return *self._step(jumps, ts, t0, t1, y0[0], solver_state), diffrax.RESULTS.successful

    # diffrax traces a step three times, and this makes the later two free.
    @filter_jit
    def _step(
        self, jumps: Discontinuities, ts: Array, t0: Array, t1: Array, y: Vector, memory: Memory
    ) -> Any:
        branch = memory.branch
        step, landing, memory, ratio = self._try(jumps, ts, t0, t1, y, memory)
        flip = jumps.first_flip(t0, t1, step, branch, ratio <= 1)
        # A switch that has flipped back by the end of the step may be on for less than the slack.
        lasts = jumps.flipped_by_state(t1, landing.end, branch)
        accepted = (ratio <= 1) & (flip >= t1 - _slack(t0, t1, jumps.horizon, lasts))
        y1, new_branch, status = jumps.finish_step(t1, landing.end, branch, accepted)
        if jumps.follow_state:
            memory = _counting(memory, t1, lasts)
            endless = memory.crossings > _MOST_CROSSINGS
            status = first_failure(status, (endless, Status.ENDLESS_EVENTS))
        # A good step that overshot a switch is tried again, to end just past it.
        retry = (ratio <= 1) & ~accepted
        limit = jnp.where(
            retry, flip + _slack(t0, flip, jumps.horizon, lasts) / 2, new_branch.until
        )
        end, parameters = (y1, new_branch.parameters), branch.parameters
        dense = {"step": step, "held": landing.held, "parameters": parameters, "after": end}
        verdict = _Verdict(accepted, ratio, limit, status)
        return end, verdict, dense, memory._replace(branch=new_branch)

    def _try(
        self, jumps: Discontinuities, ts: Array, t0: Array, t1: Array, y: Vector, memory: Memory
    ) -> tuple[Step, Landing, Memory, Array]:
        flow, branch, peak, probe = jumps.flow, memory.branch, memory.peak, memory.probe
        negligible = negligible_after(memory.negligible, y, self.rtol)
        ratios = []

        def attempt(y: Vector) -> tuple[Step, Landing]:
            return advance(jumps, t0, t1, y, branch, negligible)

        if self.probing:
            (step, landing), (tangent, landed) = jax.jvp(attempt, (y,), (probe,))
            length = jnp.abs(tangent.end).max(initial=1.0)
            probe = landed.end / length
            ratios.append(error_ratio(tangent.error, 30 * self.rtol * length))
        else:
            step, landing = attempt(y)
        blind = jumps.too_coarse(t0, t1, y, branch) | jumps.skips_bump(t0, step, branch)
        ratios.append(jnp.where(blind, 100.0, 0.0))
        size = jnp.maximum(flow.magnitude(y), flow.magnitude(step.end))
        # Pivoting leaks rounding error into a species that stays at zero, however short the step.
        leak = 1e-14 * flow.largest(jnp.maximum(peak, size))
        t, regime = jumps.within(branch, t0)
        dormant = jumps.smooth.dormant(t, y, peak > 0, regime) & (size <= leak)
        peak = jnp.where(dormant, 0.0, jnp.maximum(peak, size))
        floor = self.rtol * (_DEPTH * peak + 1e-14 * flow.largest(peak))
        tolerance = self.rtol * size + (floor if self.atol is None else self.atol)
        tolerance += flow.rounding(y, step.end - y) + leak * dormant
        interpolates = jumps.follow_state | jnp.any((ts > t0) & (ts < t1))
        ratios.append(error_ratio(jnp.maximum(jnp.abs(step.error), landing.error), tolerance))
        ratios.append(jnp.where(interpolates, error_ratio(step.defect, 3 * tolerance), 0.0))
        memory = memory._replace(peak=peak, negligible=negligible, probe=probe)
        return step, landing, memory, jnp.max(jnp.array(ratios))


def _counting(memory: Memory, t: Array, crossed: Bool[Array, ""]) -> Memory:
    recent = t - memory.since <= _INSTANT * t
    since, crossings = jnp.where(recent, memory.since, t), jnp.where(recent, memory.crossings, 0)
    return memory._replace(since=since, crossings=crossings + crossed)


def _slack(t0: Array, t1: Array, horizon: Array, lasts: Bool[Array, ""]) -> Array:
    """How far past a switch a step may end.

    The last term is for `X > 0` where X rises from zero at t = 0, which has no first time.
    """
    return jnp.where(lasts, 1e-10, 1e-13) * (t1 - t0) + 1e-14 * t1 + 1e-20 * horizon


class Controller(diffrax.AbstractStepSizeController):
    """Acts on the stepper's verdict. Its state is the step that errors allow, and the status."""

    def wrap(self, direction: Any) -> "Controller":
        return self

    def init(
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: Any,
        dt0: Any,
        args: Any,
        func: Any,
        error_order: Any,
    ) -> Any:
        return t0 + dt0, (jnp.asarray(dt0), jnp.array(Status.OK, jnp.int32))

    def adapt_step_size(
        self,
        t0: Any,
        t1: Any,
        y0: Any,
        y1_candidate: Any,
        args: Any,
        y_error: Any,
        error_order: Any,
        controller_state: Any,
    ) -> Any:
        # On its way here the verdict has been cast to floating point.
        accepted, ratio, limit, status = y_error.accepted > 0, *y_error[1:]
        wanted, h = controller_state[0], (t1 - t0) * step_factor(ratio)
        # A step that was cut short for a discontinuity says little about the next one.
        h = jnp.where((ratio <= 1) & (t1 - t0 < 0.99 * wanted), jnp.maximum(h, wanted), h)
        t = jnp.where(accepted, t1, t0)
        stuck = ~(h > 1e-15 * t + 1e-100)
        status = first_failure(status.astype(jnp.int32), (stuck, Status.NOT_FINITE))
        results = diffrax.RESULTS
        result = results.where(status == Status.OK, results.successful, results.dt_min_reached)
        return accepted, t, jnp.minimum(t + h, limit), False, (h, status), result
