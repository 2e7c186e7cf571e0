"""A flow solved along time, and its derivatives.

diffrax chooses the steps. For a derivative the accepted steps are then replayed in a plain scan,
which serves both modes and any order, compiles in a fraction of the time that an adjoint through
the adaptive loop takes, and keeps the NaN of rejected steps out of the gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.deterministic.flow import Flow, Vector
from mesokin.deterministic.solver.discontinuities import Branch, Discontinuities, Resumption
from mesokin.deterministic.solver.stepper import (
    Controller,
    Interpolant,
    Memory,
    RodasStepper,
    advance,
    negligible_after,
)
from mesokin.network.named import Named
from mesokin.numerics.tracing import in_any_member
from mesokin.process.arguments import times_valid
from mesokin.process.status import Status, blank_unless_ok, first_failure

RTOL = 1e-8
_MAX_STEPS = 200_000
# The replay goes in blocks of steps and in rounds of blocks, and skips those that it does not
# need. Reverse mode keeps the start of each, and works out the rest again.
_BLOCK = 64
_ROUND = 32

Carry = tuple[Vector, Branch, Vector]
Problem = tuple[Flow, Vector, Array, Resumption | None]
Outputs = tuple[Float[Array, "times size"], Named]


class Course(NamedTuple):
    """A flow's state and the parameters that events assign, at each output time."""

    states: Float[Array, "times size"]
    parameters: Named
    status: Int[Array, ""]


def integrate(
    flow: Flow,
    start: Vector,
    ts: Float[Array, " times"],
    *,
    resume: Resumption | None = None,
    rtol: float = RTOL,
    atol: float | None = None,
    max_steps: int | None = None,
) -> Course:
    """Solve from t = 0, or `resume` from a later time with the assigned parameters of that time.

    Without `atol`, each component gets one from its own largest value.
    """
    valid = flow.kinetics.valid & times_valid(ts)
    invalid = first_failure((~valid, Status.INVALID_VALUES))
    flow, start = blank_unless_ok((flow, start), invalid)
    problem = (flow, start, jnp.where(valid, ts, _origin(resume)), resume)
    outputs, status = _integrate(problem, rtol, atol, max_steps)
    return Course(outputs[0], outputs[1], first_failure(invalid, status))


def _origin(resume: Resumption | None) -> Array:
    return jnp.zeros(()) if resume is None else lax.stop_gradient(resume[0])


@eqx.filter_custom_jvp
def _integrate(problem: Problem, rtol: float, atol: Any, max_steps: Any) -> Any:
    stepper = RodasStepper(rtol, atol, probing=False)
    return _solve(*problem, stepper, max_steps or _MAX_STEPS)[:2]


@_integrate.def_jvp
def _integrate_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    problem, rtol, atol, max_steps = primals
    stepper = RodasStepper(rtol, atol, probing=True)
    flow, start, ts, resume = lax.stop_gradient(problem)
    (states, _), status, step_ends = _solve(
        flow, start, ts, resume, stepper, max_steps or _MAX_STEPS
    )
    count = jnp.where(status == Status.OK, jnp.searchsorted(step_ends, jnp.inf), 0)

    def replay(problem: Problem) -> Outputs:
        # A failed solve replays no step, which on its own would give a gradient of zero.
        return _replay(*blank_unless_ok(problem, status), step_ends, count, rtol)

    outputs, change = eqx.filter_jvp(replay, (problem,), tangents[:1])
    # Rounding could flip a switch a step later in the replay; that must not pass unnoticed.
    gap, size = (jnp.abs(x).max(initial=0.0) for x in (outputs[0] - states, states))
    strayed = ~(gap <= 1e-4 * size)
    return (outputs, first_failure(status, (strayed, Status.NOT_FINITE))), (change, None)


def _solve(
    flow: Flow,
    start: Vector,
    ts: Array,
    resume: Resumption | None,
    stepper: RodasStepper,
    max_steps: int,
) -> tuple[Outputs, Int[Array, ""], Float[Array, " steps"]]:
    jumps, t0 = Discontinuities(flow, ts[-1], differentiated=stepper.probing), _origin(resume)
    start, branch, status = jumps.begin(start, resume)
    saves = [diffrax.SubSaveAt(ts=ts)]
    saves += [diffrax.SubSaveAt(steps=True, fn=_time)] if stepper.probing else []
    solution: Any = diffrax.diffeqsolve(
        # The stepper takes the equations from `args`, since it needs more than a vector field.
        diffrax.ODETerm(_placeholder),
        stepper,
        t0=t0,
        t1=ts[-1],
        dt0=jnp.minimum(1e-6 * (ts[-1] - t0) + 1e-14 * t0, branch.until - t0),
        y0=(start, branch.parameters),
        args=(jumps, ts),
        saveat=diffrax.SaveAt(subs=saves, controller_state=True),
        stepsize_controller=Controller(),
        solver_state=Memory.at_start(flow, start, branch),
        adjoint=diffrax.ForwardMode(),
        max_steps=max_steps,
        throw=False,
    )
    status = first_failure(
        status,
        solution.controller_state[1],
        (solution.result != diffrax.RESULTS.successful, Status.TOO_MANY_STEPS),
        (~jnp.isfinite(solution.ys[0][0]).all(), Status.NOT_FINITE),
    )
    return solution.ys[0], status, solution.ys[-1]


def _placeholder(t: Any, y: Any, args: Any) -> Any:
    return y


def _time(t: Any, y: Any, args: Any) -> Any:
    # `solution.ts` has the same times, but as a second copy of a long array.
    return t


def _replay(
    flow: Flow,
    start: Vector,
    ts: Array,
    resume: Resumption | None,
    step_ends: Float[Array, " steps"],
    count: Int[Array, ""],
    rtol: float,
) -> Outputs:
    """Take the steps that end at the first `count` of `step_ends`."""
    jumps = Discontinuities(flow, lax.stop_gradient(ts[-1]), differentiated=True)
    start, branch, _ = jumps.begin(start, resume)
    origin, holders = _origin(resume), jnp.searchsorted(step_ends, lax.stop_gradient(ts))
    count = jnp.where(step_ends[0] > origin, count, 0)

    def step(carry: Carry, span: tuple[Array, Array, Array]) -> tuple[Carry, Interpolant]:
        (y, branch, negligible), (t0, t1, live) = carry, span
        # The padding in the last block takes a harmless step, which is thrown away.
        t0, t1 = jnp.where(live, t0, 0.0), jnp.where(live, t1, 1e-30)
        negligible = negligible_after(negligible, y, rtol)
        taken, landing = advance(jumps, t0, t1, y, branch, negligible)
        y1, new_branch, _ = jumps.finish_step(t1, landing.end, branch, live)
        after = (y1, new_branch.parameters)
        interpolant = Interpolant(t0, t1, taken, landing.held, branch.parameters, after)
        return (jnp.where(live, y1, y), new_branch, negligible), interpolant

    def block(knots: Array, carry: Carry, first: Array) -> tuple[Carry, Outputs]:
        knots = lax.dynamic_slice_in_dim(knots, first % (_BLOCK * _ROUND), _BLOCK + 1)
        starts, ends = knots[:-1], knots[1:]
        live = (first + jnp.arange(_BLOCK) < count) & (ends > starts)
        carry, interpolants = lax.scan(step, carry, (starts, ends, live))

        def output(t: Array, place: Array) -> tuple[Vector, Named]:
            held = jax.tree.map(lambda x: x[jnp.clip(place, 0, _BLOCK - 1)], interpolants)
            here = (place >= 0) & (place < _BLOCK)
            return jax.tree.map(lambda x: jnp.where(here, x, 0.0), held.evaluate(t))

        return carry, jax.vmap(output)(ts, holders - first)

    initial = jax.tree.map(lambda x: jnp.tile(x, (len(ts), 1)), (start, branch.parameters))
    blank = jax.tree.map(jnp.zeros_like, initial)

    def round_(carry: Carry, first: Array) -> tuple[Carry, Outputs]:
        # Reverse mode copies what the blocks read, so they get the times of their round only.
        places = first + jnp.arange(-1, _BLOCK * _ROUND)
        knots = jnp.where(places < 0, origin, step_ends[places])
        firsts = first + _BLOCK * jnp.arange(_ROUND)
        return _in_parts(functools.partial(block, knots), carry, firsts, count, blank)

    firsts = jnp.arange(0, len(step_ends), _BLOCK * _ROUND)
    _, outputs = _in_parts(round_, (start, branch, jnp.zeros_like(start)), firsts, count, blank)
    return jax.tree.map(lambda a, b: jnp.where(count > 0, a, b), outputs, initial)


def _in_parts(
    run: Callable[[Carry, Array], tuple[Carry, Outputs]],
    carry: Carry,
    firsts: Int[Array, " parts"],
    count: Int[Array, ""],
    blank: Outputs,
) -> tuple[Carry, Outputs]:
    """Run the parts whose first step is among the `count` taken, and add up their outputs."""

    @jax.checkpoint
    def run_if_needed(carry: Carry, first: Array) -> tuple[Carry, Outputs]:
        needed = in_any_member(first < count)
        return lax.cond(needed, run, lambda carry, _: (carry, blank), carry, first)

    def part(state: tuple[Carry, Outputs], first: Array) -> tuple[tuple[Carry, Outputs], None]:
        carry, found = run_if_needed(state[0], first)
        return (carry, jax.tree.map(jnp.add, state[1], found)), None

    return lax.scan(part, (carry, blank), firsts)[0]
