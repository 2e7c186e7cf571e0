"""One step of a flow, as the solve takes it and as its derivatives take it again."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.deterministic.flow import Vector
from mesokin.deterministic.solver.depletion import Landing, as_laws_see, land, lifted
from mesokin.deterministic.solver.discontinuities import Branch, Discontinuities
from mesokin.deterministic.solver.powers import straightened
from mesokin.numerics.kernel import on_cpu
from mesokin.numerics.rosenbrock import Step, rosenbrock_step
from mesokin.numerics.runge_kutta import explicit_step

# Without `atol`, a species is followed to `rtol` times this fraction of its largest value so far.
DEPTH = 1e-6


class Position(NamedTuple):
    """Where a solve stands between two steps.

    Attributes:
        negligible: The level of each species that is as good as zero.
        past: What it knows of its history, if there are delayed steps.
    """

    y: Vector
    branch: Branch
    negligible: Vector
    past: Any = None

    def with_negligible(self, rtol: Array) -> "Position":
        """Once the solve has passed `y`."""
        negligible = jnp.maximum(self.negligible, DEPTH * rtol * self.y)
        return self._replace(negligible=lax.stop_gradient(negligible))


def can_be_explicit(jumps: Discontinuities) -> bool:
    """Not with algebraic equations, nor where a brief change could fall between the stages.

    Off the CPU a batch of solves would take both kinds of step each time.
    """
    return on_cpu() and bool(jumps.flow.mass.all()) and not jumps.can_hide


def advance(
    jumps: Discontinuities,
    span: tuple[Array, Array],
    explicit: Bool[Array, ""],
    position: Position,
    with_defect: Bool[Array, ""] | bool,
) -> tuple[Step, Landing]:
    """One step under the equations of one branch."""
    (t0, t1), (y, branch, negligible, _) = span, position
    t, regime = jumps.within(branch, t0)
    flow = straightened(jumps.smooth, t, y, negligible, regime)

    # On the way back it is quicker to evaluate the laws again than to keep each of their terms.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def velocity(t: Array, stage: Vector) -> Vector:
        t, regime = jumps.within(branch, t)
        return flow.velocity(t, as_laws_see(flow, stage, y), regime)

    def implicit() -> Step:
        return rosenbrock_step(
            velocity,
            flow.linear_solver(t, y, regime),
            t0,
            y,
            t1 - t0,
            mass=flow.mass,
            autonomous=not jumps.flow.kinetics.structure.clocks,
            with_defect=with_defect,
        )

    if can_be_explicit(jumps):
        step = lax.cond(explicit, lambda: explicit_step(velocity, t0, y, t1 - t0), implicit)
    else:
        step = implicit()
    return step, land(flow, step, (t0, t1), jumps.within(branch, t1))


class Interpolant(NamedTuple):
    """The state and then the assigned parameters, within a step and just `after` its end.

    Attributes:
        held: 1 for the components that stay at or above zero.
    """

    t0: Float[Array, ""]
    t1: Float[Array, ""]
    step: Step
    held: Vector
    parameters: Float[Array, " assigned"]
    after: tuple[Vector, Float[Array, " assigned"]]

    def __call__(self, t: Array) -> Float[Array, " width"]:
        inside = self.step.at((t - self.t0) / (self.t1 - self.t0))
        # An output at the very time of an event shows its effect.
        over, (y, parameters) = t >= self.t1, self.after
        state = inside + jnp.where(over, y - self.step.end, 0.0)
        state = lifted(state, (self.held > 0) & (~over | (y >= 0)))
        return jnp.concatenate([state, jnp.where(over, parameters, self.parameters)])


def finish(
    jumps: Discontinuities,
    span: tuple[Array, Array],
    position: Position,
    taken: tuple[Step, Landing],
    wanted: Bool[Array, ""],
) -> tuple[Position, Interpolant, Int[Array, ""]]:
    """Past the discontinuity at the end of a step, if there is one and the step is `wanted`."""
    (step, landing), before = taken, position.branch
    y, branch, status = jumps.finish_step(span[1], landing.end, before, wanted)
    after = (y, branch.parameters.array)
    interpolant = Interpolant(*span, step, 1.0 * landing.held, before.parameters.array, after)
    return position._replace(y=y, branch=branch), interpolant, status
