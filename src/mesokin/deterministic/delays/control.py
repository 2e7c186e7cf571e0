"""Whether a step of the delay equations is good enough, beyond what the ordinary solver checks."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mesokin.deterministic.delays.breakpoints import Lags, latest_end, resolving_end
from mesokin.deterministic.delays.flow import NODES, WEIGHTS, fitted
from mesokin.deterministic.delays.history import Reading, Row
from mesokin.deterministic.delays.stepper import (
    Setting,
    Taken,
    concluded,
    flow_of,
    remembered,
    sums,
    take,
)
from mesokin.deterministic.solver.control import Attempt, Memory, Pace, Tolerances, judged, probed
from mesokin.deterministic.solver.discontinuities import Discontinuities
from mesokin.deterministic.solver.stepper import DEPTH, Position
from mesokin.numerics.log import Log
from mesokin.numerics.rosenbrock import combined, error_ratio

# The largest value that x⁵ adds to the nearest polynomial of a lower degree.
_LAST_TERM = 1 / 16
# The checks compare values that each have the solver's error, so they allow several times that.
_SLACK = 10.0


def shortened(jumps: Discontinuities, pace: Pace, position: Position, log: Log) -> Pace:
    """With a step that ends on the next breakpoint at the latest."""
    flow, (passed, *_, row) = flow_of(jumps), position.past
    following = jnp.minimum(passed.following(log, row.place), row.place)
    rows, lags = jax.vmap(Row.unpacked)(log[following]), Lags.of(flow)
    stop = jnp.minimum(position.branch.until, jumps.horizon)
    end = jnp.minimum(pace.end, latest_end(lags, passed, rows, pace.t, stop))
    if jumps.differentiated:
        end = jnp.minimum(end, resolving_end(flow, lags, passed, pace.t, stop))
    return pace._replace(end=end)


def attempt(
    jumps: Discontinuities,
    tolerances: Tolerances,
    pace: Pace,
    position: Position,
    memory: Memory,
    log: Log,
) -> Attempt:
    """Try the step that `pace` proposes."""
    span, position = (pace.t, pace.end), position.with_negligible(tolerances.rtol)
    totals = [terms.total((jumps,), log) for terms in sums(jumps, position, log, span)]
    setting = Setting.of(jumps, span, position, totals)
    step_from = functools.partial(take, setting, pace.explicit, probing=True)
    taken, memory, ratio = probed(step_from, jumps, tolerances, pace, position.y, memory)
    jumps, position, reading = concluded(setting, taken)
    ratio = jnp.maximum(ratio, _history_error(setting, taken, reading, tolerances.rtol))
    missed = (pace.end - pace.t) * jnp.abs(jnp.sum(taken.miss * WEIGHTS, axis=1))
    error = taken.landing.error + combined(missed, flow_of(jumps).waiting_rows)
    step = taken.step, taken.landing._replace(error=error)
    tried = judged(jumps, tolerances, pace, position, memory, step, ratio, jnp.array(True))
    crossed = jumps.is_due(pace.end, taken.landing.end, position.branch)
    past = remembered(setting, taken, crossed, jnp.zeros(()))
    return tried._replace(position=tried.position._replace(past=past))


def _history_error(setting: Setting, taken: Taken, reading: Reading, rtol: Array) -> Array:
    """The largest error in writing and reading the history, as a multiple of its tolerance."""
    (t0, t1), past, nodes = setting.span, setting.position.past, len(NODES)

    def size(flux: Float[Array, "steps nodes"]) -> Float[Array, " steps"]:
        return jnp.abs(flux).max(axis=1) + DEPTH * past.peak

    # Nothing else need follow the starts. In a very short step their rounding would decide.
    means = jnp.stack([kernel.mean for kernel in flow_of(setting.jumps).kernels])
    long = t1 - t0 > 1e-6 * jnp.minimum(means, setting.jumps.horizon) + 1e-9 * t0
    unwritten = long * _LAST_TERM * fitted(taken.starts)[:, -1]
    written = error_ratio(unwritten, rtol * size(taken.starts))

    miss = jnp.abs(taken.miss).max(axis=1)
    settled = error_ratio(miss, _SLACK * rtol * (size(reading.alive) + 1e-6 * size(taken.starts)))

    # A pulse that falls between the nodes still shows in the number that have come due.
    sampled = (t1 - t0) * jnp.sum(reading.due[:, :nodes] * WEIGHTS, axis=1)
    before, after = reading.pending[:, nodes:].T
    amount = jnp.abs(sampled) + jnp.abs(before) + DEPTH * past.peak * (means + t1 - t0)
    allowed = _SLACK * rtol * amount + 1e-14 * past.row.started + 1e-9 * t1 * size(reading.due)
    whole = error_ratio(long * (before - after - sampled), allowed)
    return jnp.max(jnp.stack([written, settled, whole]))
