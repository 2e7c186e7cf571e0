"""Finite state projection: solve on a set of states, and widen it until the error is small."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.errors import TooLargeError
from mesokin.master.condition import satisfied
from mesokin.master.events.plan import EventPlan
from mesokin.master.events.rules import Rules
from mesokin.master.events.search import search
from mesokin.master.events.timeline import chain_with_events, event_links
from mesokin.master.generator import Chain, ChainSolution
from mesokin.master.solvers import breakpoints, classes
from mesokin.master.solvers.stationary import narrowed, solve_stationary
from mesokin.master.solvers.transient import Stepping, solve_transient
from mesokin.master.solvers.uniformisation import terms_needed
from mesokin.master.space.bounds import CountBounds, mean_path
from mesokin.master.space.graph import ALTERNATIVES, Graph, adjacency, explore, reachable
from mesokin.master.space.transitions import Transitions
from mesokin.master.truncation import Truncation
from mesokin.network.expression import Expr
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.numerics.compiled import jit
from mesokin.process.arguments import times_valid
from mesokin.process.driver import Visible, drive_traced
from mesokin.process.population import Population
from mesokin.process.status import Status, first_failure, raise_if_concrete

# Work is counted in multiplications. While a solve takes less than this, it is pushed down to the
# deep bound, which gives a likelihood its tails.
_CHEAP_WORK, _DEEP_BOUND = 2e7, 1e-30
# Some seconds, from which on a solve shows its progress and Ctrl-C can stop it.
_LONG_WORK = 2e9
# However few the states, a term of a series costs about this much.
_WORK_PER_TERM = 1000
# Rates can grow this many times over before a series outgrows the room kept under a transform.
_HEADROOM = 16
# Staying this many times inside the tolerance leaves room for other values on the same states.
_MARGIN = 10
# The numbers in 1.6 GB.
_MOST_STORED = 2e8
# Rates that need more than this are as good as discontinuous.
_MOST_SUBSTEPS = 2**16
# A probability below this would lose digits to underflow.
_UNDERFLOW = 1e-290
# Starting probabilities add up to 1 only this closely.
_ROUNDING = 1e-11


class Task(eqx.Module):
    """A master equation as the user posed it. Without `ts` it is stationary."""

    kinetics: Kinetics
    ts: Float[Array, " times"] | None
    start: Population
    transitions: Transitions = eqx.field(static=True)
    until: Expr | None = eqx.field(static=True)
    rules: Rules | None = eqx.field(static=True, default=None)


class Goal(NamedTuple):
    """When a solution is good enough, and when to give up.

    Attributes:
        relative: Whether `tol` is a fraction of the probability of having passed by the last time.
        most_work: The most multiplications in one solve.
        resolved: Whether a solution that is `unresolved` fails.
    """

    tol: float
    relative: bool = False
    most_states: int = 2_000_000
    most_work: float = 5e10
    resolved: bool = True


class Projection(NamedTuple):
    """A solution with its error bound at each time."""

    chain: Chain
    solved: ChainSolution
    error: Float[Array, " times"]
    status: Int[Array, ""]


def solve(
    task: Task, states: Truncation, goal: Goal, *, differentiable: bool, work: float = 0.0
) -> Projection:
    """The solution on these states. Its status says whether they sufficed.

    Much `work`, which is known only for concrete values, is done visibly.
    """
    chain = _chain(task, states.graph, states.plan)
    if task.ts is None:
        assert states.closed is not None
        solved = solve_stationary(chain, states.closed, states.bandwidth)
        # The states were chosen to hold the modes, but those move with the values.
        if differentiable and np.isfinite(states.closed.sides).any():
            solved = solved._replace(tail=solved.tail + _beyond_reach(task, states.closed.sides))
    else:
        substeps = states.substeps if differentiable else np.array(states.substeps)
        capacity, depth = states.terms if differentiable else None, np.array(states.depth)
        steps = Stepping(depth, states.mesh, states.switches, substeps, capacity, states.variants)
        if work > _LONG_WORK:
            with Visible("solving", work / _work_per_term(states), threads=1) as driver:
                solved = solve_transient(driver, chain, task.ts, steps)
        else:
            solved = drive_traced(solve_transient, chain, task.ts, steps)
    error, status = _judge(task, chain, solved, goal.tol, goal.resolved, goal.relative)
    return Projection(chain, solved, error, status)


@jit
def _beyond_reach(task: Task, sides: Float[Array, "2 species"]) -> Float[Array, ""]:
    """The error bound that a mode outside the states calls for."""
    kinetics, start = jax.lax.stop_gradient((task.kinetics, task.start))
    modes = classes.fixed_points(kinetics, task.transitions, start.counts(kinetics), thorough=False)
    return jnp.where(modes.any_beyond(sides), jnp.inf, 0.0)


@jit
def _chain(task: Task, graph: Graph, plan: EventPlan | None) -> Chain:
    kinetics, transitions = task.kinetics, task.transitions
    counts = jnp.where(transitions.counted, graph.counts, task.start.counts(kinetics))
    initial = task.start.probabilities(kinetics, graph.counts, transitions.known) * graph.real
    passed = graph.real & satisfied(task.until, kinetics, counts)
    chain = Chain(kinetics, graph, counts, initial, passed, Named((), counts[:, :0]), transitions)
    if task.rules is None or plan is None or task.ts is None:
        return chain
    return chain_with_events(chain, task.rules, plan, task.ts[-1])


@functools.partial(jit, static_argnums=5)
def _judge(
    task: Task, chain: Chain, solved: ChainSolution, tol: Array, resolved: Array, relative: bool
) -> tuple[Array, Array]:
    chain, solved = jax.lax.stop_gradient((chain, solved))
    missing = jnp.abs(1 - chain.initial.sum())
    error = (
        solved.lost.sum(axis=1) + solved.tail + (solved.passing if relative else solved.stepping)
    )
    error += jnp.where(missing < _ROUNDING, 0.0, missing)
    error = jnp.where(solved.unresolved & resolved, jnp.inf, error)
    allowed = tol * (jnp.sum(solved.probabilities[-1] * chain.passed) if relative else 1.0)
    broken = 0.0 if chain.timeline is None else solved.lost[-1] @ chain.timeline.broken
    return error, first_failure(
        _starting(task)[2],
        (broken > allowed, Status.OVERFLOW),
        (solved.invalid, Status.BAD_PROPENSITY),
        (~(error.max() <= allowed), Status.TRUNCATED),
    )


@jit
def _starting(task: Task) -> tuple[Array, Array, Int[Array, ""]]:
    """The mean starting counts, the same in whole molecules, and whether the task is valid."""
    molecules = task.start.molecules(task.kinetics)
    valid = dataclasses.replace(task.kinetics, initial=molecules).valid
    valid &= task.ts is None or times_valid(task.ts)
    too_many = jnp.any(task.transitions.counted & (molecules > 2.0**53))
    status = first_failure((~valid, Status.INVALID_VALUES), (too_many, Status.OVERFLOW))
    return molecules, task.start.counts(task.kinetics), status


def project(
    task: Task, goal: Goal, toward: Float[np.ndarray, " species"] | None = None
) -> tuple[Truncation, Projection]:
    """Choose states for concrete values, and solve. The first bounds reach as far as `toward`."""
    transitions, counted, rules = task.transitions, task.transitions.counted, task.rules
    host, (mean, fixed, status) = jax.device_get((task.kinetics, _starting(task)))
    raise_if_concrete(status, ())
    end = None if task.ts is None else float(np.asarray(task.ts)[-1])
    seeds = task.start.support(host, transitions.known, goal.most_states)

    def stopped(counts: np.ndarray) -> Any:
        if task.until is None:
            return np.False_
        with np.errstate(all="ignore"):
            return satisfied(task.until, host, np.where(counted, counts, fixed), np)

    def within(bounds: CountBounds) -> Truncation:
        plan, most = None, goal.most_states
        if rules is None:
            graph = explore(transitions, seeds, lambda x: bounds.contains(x) & ~stopped(x), most)
            graph = narrowed(transitions, graph) if end is None else graph
        else:
            graph, plan = search(rules, transitions, host, fixed, seeds, bounds, end or 0.0, most)
        states = Truncation(
            host.structure, transitions, graph, task.until, end is None, rules, plan
        )
        return _with_breakpoints(task, states)

    path, modes = mean_path(task.kinetics, transitions, mean, end, stopped), seeds[:0]
    if end is None:
        counts, steady = jax.device_get(classes.fixed_points(task.kinetics, transitions, fixed))
        modes = counts[steady]
    bounds = CountBounds.around(np.vstack([path, modes, fixed * counted]))
    for corner in (seeds.min(axis=0), seeds.max(axis=0), *([] if toward is None else [toward])):
        bounds = bounds.including(corner * counted)
    bounds = bounds if rules is None else bounds.with_axes(len(rules.registers))

    states, enough = within(bounds), None
    while True:
        try:
            states, work = _prepared(task, states, goal, path[-1], len(modes))
            found = solve(task, states, goal, differentiable=False, work=work)
            if (status := int(found.status)) != Status.TRUNCATED:
                raise_if_concrete(found.status, ())
            enough = (states, found) if status == Status.OK else None
            if goal.relative and _never_passes(states, found):
                exact = found._replace(error=jnp.zeros_like(found.error), status=first_failure())
                return states, exact
            if (wider := _widened(bounds, states, found, goal, work)) is not bounds:
                steps = {"depth": states.depth, "substeps": states.substeps}
                bounds, states = wider, dataclasses.replace(within(wider), **steps)
            elif (finer := _refined(states, found, goal)) is not states:
                states = finer
            else:
                _require_success(found, goal)
                return states, found
        except TooLargeError:
            if enough is None:
                raise
            return enough


def _reacting(task: Task) -> Kinetics:
    return task.transitions.part_of(jax.device_get(task.kinetics))


def _with_breakpoints(task: Task, states: Truncation) -> Truncation:
    """The states with the stops that their rates need."""
    reacting = _reacting(task)
    if task.ts is None or breakpoints.is_stepwise(reacting):
        return states
    chain = jax.device_get(_chain(task, states.graph, states.plan))
    places = chain.differing_in(breakpoints.read_by_pulses(reacting))
    mesh, switches = breakpoints.choose_breakpoints(
        reacting, chain.variants(places), np.asarray(task.ts)
    )
    return dataclasses.replace(states, mesh=mesh, switches=switches, variants=places)


def _prepared(
    task: Task, states: Truncation, goal: Goal, near: np.ndarray, modes: int
) -> tuple[Truncation, float]:
    """The states with their closed classes or their room for terms, and the work of one solve."""
    chain, size = _chain(task, states.graph, states.plan), len(states.graph.inner)
    if task.ts is None:
        work, stored = size * float(states.bandwidth) ** 2, 4 * size * states.bandwidth
    else:
        means = np.asarray(_mean_firings(chain, task.ts, states.mesh, states.switches))
        parts = 1 if breakpoints.is_stepwise(_reacting(task)) else 2 * states.substeps
        terms = parts * terms_needed(means / parts, states.depth, np).sum()
        work, stored = terms * _work_per_term(states), size * len(means)
        room = terms_needed(_HEADROOM * means.max() / parts, states.depth, np)
        states = dataclasses.replace(states, terms=int(room))
    if not (work <= goal.most_work and stored <= _MOST_STORED):
        raise TooLargeError(
            f"on {len(states):,} states the master equation needs {work:.0e} operations and "
            f"{stored:.0e} numbers in memory, and the limits are {goal.most_work:.0e} and "
            f"{_MOST_STORED:.0e}: {ALTERNATIVES}"
        )
    if task.ts is None:
        # A derivative through the elimination stores about four numbers for each multiplication.
        multimodal = modes > 1 and 4 * work <= _MOST_STORED
        graph, closed = classes.classify(states.graph, np.asarray(_active(chain)), near, multimodal)
        states = dataclasses.replace(states, graph=graph, closed=closed)
    return states, work


def _work_per_term(states: Truncation) -> int:
    per_state = len(states.transitions.change) + 1
    if (plan := states.plan) is None:
        return len(states.graph.inner) * per_state + _WORK_PER_TERM
    relayed = plan.sudden.depth * (plan.width + 4 * plan.sudden.places.shape[1])
    return plan.width * per_state + relayed + _WORK_PER_TERM


@jit
def _active(chain: Chain) -> Array:
    """Which transitions can fire from each state, at some time or other."""
    rates = chain.rates(0.0).values
    return (rates > 0) | bool(chain.reacting.structure.clocks)


@functools.partial(jit, static_argnums=3)
def _mean_firings(chain: Chain, ts: Array, mesh: Array, switches: int) -> Float[Array, " legs"]:
    """For each leg, roughly the most firings to expect from any one state."""
    cut = breakpoints.legs_of(chain.reacting, ts, chain.changes, mesh, switches)[0]
    spans = cut.end - cut.start

    def fastest(t: Array, epoch: Array) -> Array:
        return jnp.max(chain.rates(t).values.sum(axis=0) * chain.during(epoch))

    if not chain.reacting.structure.clocks and chain.timeline is None:
        return spans * fastest(cut.start[0], cut.epoch[0])
    samples = cut.start[:, None] + spans[:, None] * jnp.array([0.1, 0.5, 0.9])
    rates = jax.lax.map(lambda x: fastest(*x), (samples.ravel(), jnp.repeat(cut.epoch, 3)))
    return spans * rates.reshape(samples.shape).max(axis=1)


def _passed(found: Projection) -> float:
    """The probability of having passed by the last time."""
    return np.asarray(found.solved.probabilities)[-1, np.asarray(found.chain.passed)].sum()


def _never_passes(states: Truncation, found: Projection) -> bool:
    """Whether no firings lead from the start to the condition, or out of the truncation."""
    graph, chain = states.graph, found.chain
    if _passed(found) > 0:
        return False
    links, ordinary = adjacency(graph, np.asarray(_active(chain))), graph.inner
    if chain.timeline is not None:
        links, ordinary = links + event_links(chain), ordinary | chain.timeline.opening.member
    return not np.any(reachable(links, np.asarray(chain.initial) > 0) & ~ordinary)


def _allowed(found: Projection, goal: Goal) -> float:
    """How large each source of error may be."""
    return goal.tol / _MARGIN * (max(_passed(found), _UNDERFLOW) if goal.relative else 1.0)


def _widened(
    bounds: CountBounds, states: Truncation, found: Projection, goal: Goal, work: float
) -> CountBounds:
    """Wider bounds if too much probability crossed these, and otherwise the same."""
    solved, graph, allowed = jax.device_get(found.solved), states.graph, _allowed(found, goal)
    if states.stationary and solved.tail[-1] > 0 and graph.inner.any():
        raise TooLargeError(
            "the network stays in one mode for so long that the chance of leaving it underflows, "
            "so no cell ever reaches the stationary distribution: pass ts for a time course"
        )
    if work <= _CHEAP_WORK and not goal.relative:
        allowed = min(allowed, _DEEP_BOUND)
    lost = solved.lost[-1]
    if not lost.sum() > allowed:
        return bounds
    extent = graph.counts if states.plan is None else np.c_[graph.counts, states.plan.ages]
    wider = bounds.grown(extent[lost > 0], lost[lost > 0], allowed)
    if wider is bounds and states.stationary:  # the loss is to a dead end inside the bounds
        return bounds._replace(margins=2 * bounds.margins)
    return wider


def _refined(states: Truncation, found: Projection, goal: Goal) -> Truncation:
    """With longer series or shorter time steps if their error is too large, or else the same."""
    solved, allowed = jax.device_get(found.solved), _allowed(found, goal)
    # Each of up to exp(20) series adds its own tail. A relative goal may yet rise, so go by stages.
    depth = min(20 - np.log(allowed), 4 * states.depth)
    if solved.tail[-1] > allowed and depth > states.depth:
        return dataclasses.replace(states, depth=depth)
    excess = (solved.passing[-1] if goal.relative else solved.stepping.max()) / allowed
    if not excess > 1:
        return states
    # The error falls with the fourth power of the step. The check needs an even number of them.
    substeps = 2 * int(np.ceil(states.substeps / 2 * min(1.2 * excess**0.25, 16)))
    if substeps > _MOST_SUBSTEPS:
        raise TooLargeError(f"the rates change too abruptly for the tolerance: {ALTERNATIVES}")
    return dataclasses.replace(states, substeps=substeps)


def _require_success(found: Projection, goal: Goal) -> None:
    """Name the error that neither wider bounds nor finer steps can mend."""
    if goal.relative and _passed(found) < _UNDERFLOW:
        raise TooLargeError(f"the probability is below {_UNDERFLOW:g}: sample it with Steered()")
    if int(found.status) == Status.OK:
        return
    cause = "the start has negative values or a heavy tail"
    cause = "the rates have very brief pulses" if found.solved.unresolved else cause
    raise TooLargeError(
        f"the error bound stays at {min(float(found.error.max()), 1):.1e}, for {cause}: "
        f"raise tol, or {ALTERNATIVES}"
    )
