"""A flow solved along time, in one loop. Its derivatives replay the accepted steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.deterministic.delays import control as delay_control
from mesokin.deterministic.delays import stepper as delay_stepper
from mesokin.deterministic.delays.flow import DelayFlow
from mesokin.deterministic.flow import Flow, Vector
from mesokin.deterministic.solver.control import Memory, Pace, Tolerances, attempt
from mesokin.deterministic.solver.discontinuities import FOREVER, Discontinuities, Resumption
from mesokin.deterministic.solver.rest import has_settled
from mesokin.deterministic.solver.stepper import DEPTH, Interpolant, Position, advance, finish
from mesokin.network.named import Named
from mesokin.numerics.kernel import in_one_kernel
from mesokin.numerics.log import Log, Sum, logged
from mesokin.numerics.replay import Carry, Outputs, Record, Scheme, differentiable, write_outputs
from mesokin.numerics.sparse import entry
from mesokin.process.arguments import times_valid
from mesokin.process.status import Status, first_failure

RTOL = 1e-8
_MAX_STEPS = 200_000
# With delays each step has a row in the history, whose room is cleared before every solve.
_MAX_STEPS_WITH_DELAYS = 50_000


class Course(NamedTuple):
    """A flow's state and the parameters that events assign, at each output time."""

    states: Float[Array, "times size"]
    parameters: Named
    status: Int[Array, ""]


class _Problem(NamedTuple):
    flow: Flow
    start: Vector
    ts: Float[Array, " times"]
    resume: Resumption | None
    rtol: Float[Array, ""]
    atol: Float[Array, ""] | None
    depth: Float[Array, ""]


def integrate(
    flow: Flow,
    start: Vector,
    ts: Float[Array, " times"],
    *,
    resume: Resumption | None = None,
    rtol: ArrayLike = RTOL,
    atol: ArrayLike | None = None,
    depth: ArrayLike = DEPTH,
    max_steps: int | None = None,
    settles: bool = False,
) -> Course:
    """Solve from t = 0, or `resume` from a later time with the assigned parameters of that time.

    Without `atol`, each component gets one from the fraction `depth` of its own largest value. If
    it `settles`, the last of the `ts` may be infinite, for the steady state of a `RateFlow`.
    """
    valid = flow.kinetics.valid & times_valid(jnp.minimum(ts, FOREVER) if settles else ts)
    invalid = first_failure((~valid, Status.INVALID_VALUES))
    allowed = jax.tree.map(lambda x: lax.stop_gradient(jnp.asarray(x, float)), (rtol, atol, depth))
    problem = _Problem(flow, start, ts, resume, *allowed)
    default = _MAX_STEPS_WITH_DELAYS if isinstance(flow, DelayFlow) else _MAX_STEPS
    outputs, status = _integrate(problem, invalid, max_steps or default, settles)
    parameters = Named(flow.kinetics.structure.assigned, outputs[:, len(start) :])
    return Course(outputs[:, : len(start)], parameters, status)


@eqx.filter_custom_jvp
def _integrate(
    problem: _Problem, status: Array, max_steps: int, settles: bool
) -> tuple[Outputs, Array]:
    found = in_one_kernel(lambda: _solve(problem, status, max_steps, settles, differentiated=False))
    return found[:2]


@_integrate.def_jvp
def _integrate_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    problem, given, max_steps, settles = primals
    fixed = lax.stop_gradient(problem)
    found = in_one_kernel(lambda: _solve(fixed, given, max_steps, settles, differentiated=True))
    outputs, status, record = found
    record = record._replace(length=jnp.where(status == Status.OK, record.length, 0))

    def replayed(problem: _Problem) -> Outputs:
        jumps, _, position, _ = _beginning(problem, differentiated=True)
        carry, unpack = ravel_pytree(position)
        fixed = (jumps, problem.rtol)
        ts = problem.ts
        if settles:
            ts = jnp.where(ts < jnp.inf, ts, jnp.abs(entry(record.knots, record.length)))
        return differentiable(_scheme(unpack), fixed, carry, ts, record, outputs)

    outputs, change = eqx.filter_jvp(replayed, (problem,), tangents[:1])
    return (outputs, status), (change, None)


def _beginning(
    problem: _Problem, differentiated: bool
) -> tuple[Discontinuities, Array, Position, Int[Array, ""]]:
    flow, start, ts, resume, *_ = problem
    t = jnp.zeros(()) if resume is None else lax.stop_gradient(resume[0])
    # Outputs come from a step, so there is one even if they are all at the start.
    last = lax.stop_gradient(jnp.where(ts[-1] < jnp.inf, ts[-1], FOREVER))
    horizon = jnp.maximum(last, t * (1 + 1e-14) + 1e-30)
    jumps = Discontinuities(flow, horizon, differentiated)
    y, branch, status = jumps.begin(start, resume)
    past = delay_stepper.Past.none(flow) if isinstance(flow, DelayFlow) else None
    return jumps, t, Position(y, branch, jnp.zeros_like(y), past), status


class _Progress(NamedTuple):
    pace: Pace
    position: Position
    memory: Memory
    status: Int[Array, ""]
    written: Int[Array, ""]
    outputs: Outputs
    record: Record | None
    history: Log | None
    settled: Bool[Array, ""] | None


def _solve(
    problem: _Problem, status: Array, max_steps: int, settles: bool, differentiated: bool
) -> tuple[Outputs, Int[Array, ""], Any]:
    """The outputs, of which those after a failure are NaN; the status; and the record, if any."""
    jumps, t, position, begun = _beginning(problem, differentiated)
    ts, tolerances = problem.ts, Tolerances(problem.rtol, problem.atol, problem.depth, max_steps)

    def going(progress: _Progress) -> Array:
        unfinished = (progress.pace.t < jumps.horizon) & (progress.pace.attempts < max_steps)
        unfinished &= True if progress.settled is None else ~progress.settled
        return unfinished & (progress.status == Status.OK)

    def step(progress: _Progress) -> _Progress:
        pace, position, memory, _, written, outputs, record, history, settled = progress
        if history is None:
            tried = attempt(jumps, tolerances, pace, position, memory, entry(ts, written))
        else:
            # Were it written after it is read, the compiler would copy all of it at each step.
            history = logged(history, position.past.row.place, _row_of(position))
            pace = delay_control.shortened(jumps, pace, position, history)
            tried = delay_control.attempt(jumps, tolerances, pace, position, memory, history)
        position, memory = jax.tree.map(
            lambda new, old: jnp.where(tried.accepted, new, old),
            (tried.position, tried.memory),
            (position, memory),
        )
        reached = jnp.where(tried.accepted, pace.end, -1.0)
        written, outputs = write_outputs(tried.interpolant, ts, reached, written, outputs)
        if record is not None:
            carry = ravel_pytree(position)[0]
            record = record.after(pace.end, pace.explicit, tried.accepted, carry)
        if settles:
            settled = has_settled(jumps, pace, tried, entry(ts, written) == jnp.inf)
        kept = written, outputs, record, history, settled
        return _Progress(tried.pace, position, memory, tried.status, *kept)

    width = len(position.y) + len(position.branch.parameters)
    start = _Progress(
        pace=Pace.at_start(jumps, t, position.branch.until),
        position=position,
        memory=Memory.at_start(jumps, position.y),
        status=first_failure(status, begun),
        written=jnp.array(0),
        outputs=jnp.full((len(ts), width), jnp.nan),
        record=Record.starting(t, ravel_pytree(position)[0], max_steps) if differentiated else None,
        history=position.past and jnp.zeros((max_steps + 1, len(_row_of(position)))),
        settled=jnp.array(False) if settles else None,
    )
    end = lax.while_loop(going, step, start)
    if settles:
        end = _with_steady_outputs(end, ts)
    status = first_failure(
        end.status,
        (end.written < len(ts), Status.TOO_MANY_STEPS),
        (~jnp.isfinite(end.outputs[:, : len(position.y)]).all(), Status.NOT_FINITE),
    )
    return end.outputs, status, end.record and end.record._replace(log=end.history)


def _with_steady_outputs(end: _Progress, ts: Float[Array, " times"]) -> _Progress:
    """Those at t = ∞. A solve that has not settled has run out of time, or else of steps."""
    assert end.settled is not None
    awaited, last = ts[-1] == jnp.inf, end.position
    row = jnp.concatenate([last.y, last.branch.parameters.array])
    endless = jnp.where(end.pace.t >= FOREVER, Status.UNBOUNDED, Status.NO_REST)
    return end._replace(
        outputs=jnp.where(end.settled & (ts == jnp.inf)[:, None], row, end.outputs),
        written=jnp.where(end.settled, len(ts), end.written),
        status=first_failure(end.status, jnp.where(awaited & ~end.settled, endless, Status.OK)),
    )


def _row_of(position: Position) -> Float[Array, " width"]:
    return ravel_pytree(position.past.row)[0]


def _scheme(unpack: Callable[[Carry], Position]) -> Scheme:
    def step(
        fixed: tuple, carry: Carry, t0: Array, t1: Array, explicit: Array, totals: list
    ) -> tuple[Carry, Interpolant]:
        (jumps, rtol), position = fixed, unpack(carry)
        position = position._replace(branch=position.branch.settled()).with_negligible(rtol)
        if position.past is None:
            taken = advance(jumps, (t0, t1), explicit, position, with_defect=False)
            position, interpolant, _ = finish(jumps, (t0, t1), position, taken, jnp.array(True))
        else:
            moved = delay_stepper.replayed(jumps, (t0, t1), explicit, position, totals)
            position, interpolant = moved
        return ravel_pytree(position)[0], interpolant

    def sums(fixed: tuple, carry: Carry, history: Log, t0: Array, t1: Array) -> list[Sum]:
        return delay_stepper.sums(fixed[0], unpack(carry), history, (t0, t1))

    # Rounding could flip a switch a step later in the replay; that must not pass unnoticed.
    def alike(first: Carry, second: Carry) -> Array:
        switches = (unpack(carry).branch.switches.array for carry in (first, second))
        return jnp.array_equal(*switches, equal_nan=True)

    return Scheme(step, alike, sums)
