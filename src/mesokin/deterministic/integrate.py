"""A flow solved along time, and its derivatives.

diffrax chooses the steps. For a derivative the accepted steps are then replayed in a plain scan,
which serves both modes and any order, compiles in a fraction of the time that an adjoint through
the adaptive loop takes, and keeps the NaN of rejected steps out of the gradient.
"""

from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.deterministic.flow import Flow, State
from mesokin.deterministic.jumps import Jumps, Mode, Resumption
from mesokin.deterministic.stepper import Controller, Interpolant, Memory, Stepper, advance
from mesokin.network.named import Named
from mesokin.network.requirements import times_valid
from mesokin.numerics.tracing import in_any_member
from mesokin.results.status import Status, blank_unless_ok, first_failure

RTOL = 1e-8
_MAX_STEPS = 200_000
# A derivative stores the time of every step that it may take, for each member of a batch.
_MAX_DIFFERENTIATED_STEPS = 16_384
_BLOCK = 64

Carry = tuple[State, Mode]
Problem = tuple[Flow, State, Array, Resumption | None]
Outputs = tuple[Float[Array, "times size"], Named]


class Course(NamedTuple):
    """A flow's state and the parameters that events assign, at each output time."""

    states: Float[Array, "times size"]
    parameters: Named
    status: Int[Array, ""]


def integrate(
    flow: Flow,
    start: State,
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
    stepper = Stepper(rtol, atol, probing=False)
    return _solve(*problem, stepper, max_steps or _MAX_STEPS)[:2]


@_integrate.def_jvp
def _integrate_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    problem, rtol, atol, max_steps = primals
    stepper = Stepper(rtol, atol, probing=True)
    max_steps = -(-(max_steps or _MAX_DIFFERENTIATED_STEPS) // _BLOCK) * _BLOCK
    flow, start, ts, resume = lax.stop_gradient(problem)
    (states, _), status, step_ends = _solve(flow, start, ts, resume, stepper, max_steps)
    step_ends = jnp.where(status == Status.OK, step_ends, jnp.inf)

    def replay(problem: Problem) -> Outputs:
        # A failed solve replays no step, which on its own would give a gradient of zero.
        return _replay(*blank_unless_ok(problem, status), step_ends)

    outputs, change = eqx.filter_jvp(replay, (problem,), tangents[:1])
    # Rounding could flip a switch a step later in the replay; that must not pass unnoticed.
    gap, size = (jnp.abs(x).max(initial=0.0) for x in (outputs[0] - states, states))
    strayed = ~(gap <= 1e-4 * size)
    return (outputs, first_failure(status, (strayed, Status.NOT_FINITE))), (change, None)


def _solve(
    flow: Flow, start: State, ts: Array, resume: Resumption | None, stepper: Stepper, max_steps: int
) -> tuple[Outputs, Int[Array, ""], Float[Array, " steps"]]:
    jumps, t0 = Jumps(flow, ts[-1], differentiated=stepper.probing), _origin(resume)
    start, mode, status = jumps.begin(start, resume)
    saves = [diffrax.SubSaveAt(ts=ts)]
    saves += [diffrax.SubSaveAt(steps=True, fn=_nothing)] if stepper.probing else []
    solution: Any = diffrax.diffeqsolve(
        # The stepper takes the equations from `args`, since it needs more than a vector field.
        diffrax.ODETerm(_placeholder),
        stepper,
        t0=t0,
        t1=ts[-1],
        dt0=jnp.minimum(1e-6 * (ts[-1] - t0) + 1e-14 * t0, mode.until - t0),
        y0=(start, mode.triggers.parameters),
        args=(jumps, ts),
        saveat=diffrax.SaveAt(subs=saves, controller_state=True),
        stepsize_controller=Controller(),
        solver_state=Memory.at_start(flow, start, mode),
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
    return solution.ys[0], status, solution.ts[-1]


def _placeholder(t: Any, y: Any, args: Any) -> Any:
    return y


def _nothing(t: Any, y: Any, args: Any) -> None:
    return None


def _replay(
    flow: Flow,
    start: State,
    ts: Array,
    resume: Resumption | None,
    step_ends: Float[Array, " steps"],
) -> Outputs:
    """Take the steps that end at `step_ends`, which is padded with infinity."""
    jumps = Jumps(flow, lax.stop_gradient(ts[-1]), differentiated=True)
    start, mode, _ = jumps.begin(start, resume)
    step_starts = jnp.append(_origin(resume), step_ends[:-1])
    taken = jnp.isfinite(step_ends) & (step_ends > step_starts)
    holders = jnp.searchsorted(step_ends, lax.stop_gradient(ts))

    def step(carry: Carry, span: tuple[Array, Array, Array]) -> tuple[Carry, Interpolant]:
        (y, mode), (t0, t1, live) = carry, span
        # The padding in the last block takes a harmless step, which is thrown away.
        t0, t1 = jnp.where(live, t0, 0.0), jnp.where(live, t1, 1e-30)
        taken = advance(jumps, t0, t1, y, mode)
        y1, new_mode, _ = jumps.finish_step(t1, taken.end, mode, live)
        after = (y1, new_mode.triggers.parameters)
        interpolant = Interpolant(t0, t1, taken, mode.triggers.parameters, after)
        return (jnp.where(live, y1, y), new_mode), interpolant

    def run_block(carry: Carry, first: Array, spans: Any) -> tuple[Carry, Outputs]:
        carry, interpolants = lax.scan(step, carry, spans)

        def output(t: Array, place: Array) -> tuple[State, Named]:
            held = jax.tree.map(lambda x: x[jnp.clip(place, 0, _BLOCK - 1)], interpolants)
            here = (place >= 0) & (place < _BLOCK)
            return jax.tree.map(lambda x: jnp.where(here, x, 0.0), held.evaluate(t))

        return carry, jax.vmap(output)(ts, holders - first)

    initial = jax.tree.map(lambda x: jnp.tile(x, (len(ts), 1)), (start, mode.triggers.parameters))
    blank = jax.tree.map(jnp.zeros_like, initial)

    @jax.checkpoint
    def block_if_needed(carry: Carry, first: Array, spans: tuple[Array, ...]) -> Any:
        needed = in_any_member(spans[2][0])
        return lax.cond(needed, run_block, lambda carry, *_: (carry, blank), carry, first, spans)

    def block(state: tuple[Carry, Outputs], xs: tuple) -> tuple[tuple[Carry, Outputs], None]:
        carry, found = block_if_needed(state[0], *xs)
        return (carry, jax.tree.map(jnp.add, state[1], found)), None

    spans = tuple(x.reshape(-1, _BLOCK) for x in (step_starts, step_ends, taken))
    firsts = jnp.arange(0, len(step_ends), _BLOCK)
    (_, outputs), _ = lax.scan(block, ((start, mode), blank), (firsts, spans))
    return jax.tree.map(lambda a, b: jnp.where(taken[0], a, b), outputs, initial)
