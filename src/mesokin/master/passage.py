"""The mean time until a condition holds, from the time that a path spends in each state before.

That is one linear solve. Elimination without subtraction keeps all its digits however long the time
is, and so does differentiating the elimination itself, which an adjoint solve would not.

Paths that leave the truncation end there. The error is their chance times the longest time to go.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.errors import ModelError, TooLargeError
from mesokin.master import posing
from mesokin.master.condition import satisfied
from mesokin.master.description import threshold_factor
from mesokin.master.effort import require_affordable
from mesokin.master.equation import require_match
from mesokin.master.generator import Chain, arrivals, inflow
from mesokin.master.region import Region
from mesokin.master.solution import survey
from mesokin.master.solvers.stationary import factors_of
from mesokin.master.space.band import bandwidth_of
from mesokin.master.space.bursts import with_wider_ranges
from mesokin.master.task import Goal, Task, starting
from mesokin.master.truncation import Truncation
from mesokin.network.expression import Expr
from mesokin.network.network import Network
from mesokin.numerics.banded import occupation
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import no_derivative_by
from mesokin.numerics.kernel import in_one_kernel
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process import features
from mesokin.process.population import Population
from mesokin.process.status import Status, blank_unless_ok, first_failure, raise_if_concrete

TOLERANCE = 1e-6
# The states are chosen this many times inside the tolerance, so that other values fit them too.
_MARGIN = 1e3
# Starting probabilities add up to 1 only this closely.
_ROUNDING = 1e-11


class MeanPassage(NamedTuple):
    """The mean time, and how far the truncation may have lowered it.

    Attributes:
        lost: The relative error that each state of the rim stands for.
        dropped: That of the bursts that are larger than their range.
    """

    time: Float[Array, ""]
    error: Float[Array, ""]
    status: Int[Array, ""]
    lost: Float[Array, " states"]
    dropped: Float[Array, ""]


def pose(net: Network, start: Population, condition: Expr, states: Truncation | None) -> Task:
    """A task with no end in time. It raises a `ModelError` if the counts are no simple chain."""
    features.require(net.structure, features.SOLVED_PASSAGE)
    task = posing.pose(
        net, np.ones(1), start, condition, (), stages=getattr(states, "stages", None)
    )
    return dataclasses.replace(task, ts=None, written=None)


def mean_passage(
    task: Task, goal: Goal, states: Truncation | None, toward: np.ndarray | None
) -> tuple[Truncation, MeanPassage]:
    """Solve on the `states` given or, if the values are known, on those that they need."""
    if states is not None:
        require_match(task, states)
        return states, _solve(task, states)
    if (known := concrete(task)) is None:
        raise ModelError(
            "the states depend on the values, which jit and vmap hide: "
            "solve once outside them and pass method=result.choice"
        )
    states, found = _project(jax.device_get(known), goal, toward)
    return states, _solve(task, states) if is_traced(task) else found


def _project(task: Task, goal: Goal, toward: np.ndarray | None) -> tuple[Truncation, MeanPassage]:
    region = Region.of(task, goal.most_states, toward, None, None)
    with np.errstate(all="ignore"):
        modes = np.where(task.transitions.counted, region.modes, region.fixed)
        beyond = satisfied(task.until, task.kinetics, modes, np)
    region = region._replace(modes=region.modes[~beyond])
    bounds, transitions = region.first_bounds(), region.first_transitions()
    allowed, enough = goal.tol / _MARGIN, None
    while True:
        try:
            states = region.states(bounds, transitions)
            states = dataclasses.replace(states, bandwidth=bandwidth_of(states.graph))
            size = len(states.graph.real) * float(states.bandwidth)
            require_affordable(states, size * states.bandwidth, 4 * size, goal)
        except TooLargeError:
            if enough is None:
                raise
            return enough
        found = _solve(task, states)
        if int(found.status) != Status.TRUNCATED:
            raise_if_concrete(found.status, ())
            enough = states, found
        lost = np.asarray(found.lost)
        rim, wider = region.extent_of(states)[lost > 0], bounds
        if lost.sum() > allowed:
            wider = bounds.grown(rim, lost[lost > 0], allowed)
        if wider is not bounds:
            bounds = wider
        elif float(found.dropped) > allowed:
            transitions = with_wider_ranges(transitions, [2 * n for n in transitions.ranges])
        elif enough is None:
            raise TooLargeError(
                "the start has negative values or a heavy tail: pass a key to sample"
            )
        else:
            return enough


def _solve(task: Task, states: Truncation) -> MeanPassage:
    chain = survey(task, states).chain
    return _solved(chain, starting(task)[2], task.until, states.bandwidth)


@functools.partial(jit, static_argnums=(2, 3))
def _solved(chain: Chain, valid: Int[Array, ""], until: Expr, bandwidth: int) -> MeanPassage:
    graph, (rates, invalid) = chain.graph, chain.rates(0.0)
    waiting = graph.inner & ~chain.passed
    factors = factors_of(graph, rates, waiting, bandwidth)
    times = in_one_kernel(lambda: occupation(factors, chain.initial * waiting))
    time = times.sum() * threshold_factor(chain.kinetics, until)

    source = chain.kinetics
    chain, rates, factors, times = lax.stop_gradient((chain, rates, factors, times))
    arrived = inflow(graph.sources, arrivals(graph.sources, rates), times) + chain.initial
    to_go = in_one_kernel(lambda: occupation(factors.transposed, waiting * 1.0))
    weight = jnp.max(to_go * (times > 0)) / (times.sum() + 1e-300)
    weight = jnp.where(weight > 1, weight, 1.0)
    lost, dropped = arrived * chain.lost * weight, times @ chain.dropped(0.0) * weight
    missing = jnp.abs(1 - chain.initial.sum())
    error = lost.sum() + dropped + jnp.where(missing < _ROUNDING, 0.0, missing * weight)

    # A trap that is rarer than this is no different from one beyond the truncation.
    trapped = arrived @ (factors.pivots == jnp.inf) > TOLERANCE / _MARGIN
    endless = trapped | (times.sum() == jnp.inf)
    status = first_failure(
        valid,
        (jnp.any(invalid & (arrived > 0)), Status.BAD_PROPENSITY),
        (~endless & ~(error <= TOLERANCE), Status.TRUNCATED),
    )
    # An infinite time has no derivative, which a `where` alone would make zero.
    unknown = no_derivative_by(jax.tree.map(lambda x: jnp.where(endless, x, 0.0), source))
    time = blank_unless_ok(jnp.where(endless, jnp.inf, time) + unknown, status, source)
    lost, dropped, error = (jnp.where(endless, 0.0, x) for x in (lost, dropped, error))
    return MeanPassage(time, error, status, lost, dropped)
