"""Finite state projection: solve on a set of states, and widen it until the error is small."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.errors import SolveError, TooLargeError
from mesokin.master import initial
from mesokin.master.condition import satisfied
from mesokin.master.events.plan import EventPlan
from mesokin.master.events.rules import Rules
from mesokin.master.events.search import search
from mesokin.master.events.timeline import chain_with_events, event_links
from mesokin.master.generator import Chain
from mesokin.master.result import Distribution
from mesokin.master.solvers import breakpoints as clock
from mesokin.master.solvers.classes import classify, fixed_points, misses_mode
from mesokin.master.solvers.stationary import narrowed, solve_stationary
from mesokin.master.solvers.transient import ChainSolution, Stepping, solve_transient
from mesokin.master.solvers.uniformisation import terms_needed
from mesokin.master.space.bounds import CountBounds, mean_path
from mesokin.master.space.graph import (
    ALTERNATIVES,
    Graph,
    adjacency,
    explore,
    padded_size,
    reach,
    reachable,
)
from mesokin.master.space.transitions import Transitions
from mesokin.master.truncation import Truncation
from mesokin.master.visible import solve_visibly
from mesokin.network.expression import Expr
from mesokin.network.kinetics import Kinetics
from mesokin.numerics.compiled import jit
from mesokin.process.arguments import times_valid
from mesokin.process.population import Population
from mesokin.process.status import Status, first_failure
from mesokin.results.result import Result

# While a solve takes less work than this, the truncation is pushed down to the deep bound.
_CHEAP_WORK = 2e7
_DEEP_BOUND = 1e-30
_LONG_WORK = 2e9
# Rates can grow this many times over before a series outgrows the room kept under a transform.
_HEADROOM = 16
_MOST_STORED = 2e8
_MOST_SUBSTEPS = 2**16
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

    Much `work`, which is known only for concrete values, is done in visible pieces.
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
        capacity = states.terms if differentiable else None
        depth = np.array(states.depth)
        stepping = Stepping(
            depth, states.mesh, states.switches, substeps, capacity, states.variants
        )
        if work > _LONG_WORK:
            solved = solve_visibly(chain, task.ts, stepping, work / _work_per_term(states))
        else:
            solved = solve_transient(chain, task.ts, stepping)
    error, status = _judge(task, chain, solved, goal.tol, goal.resolved, goal.relative)
    return Projection(chain, solved, error, status)


@jit
def _beyond_reach(task: Task, sides: Float[Array, "2 species"]) -> Float[Array, ""]:
    """The error bound that a mode outside the states calls for."""
    task = jax.lax.stop_gradient(task)
    modes = fixed_points(task.kinetics, task.transitions, _starting_counts(task)[1], thorough=False)
    return jnp.where(misses_mode(modes, sides), jnp.inf, 0.0)


@jit
def _chain(task: Task, graph: Graph, plan: EventPlan | None) -> Chain:
    kinetics, transitions = task.kinetics, task.transitions
    fixed = initial.rounded(kinetics, initial.mean_molecules(kinetics, task.start))
    if task.rules is not None:
        assert plan is not None
        assert task.ts is not None
        start, end = task.start, task.ts[-1]
        return chain_with_events(kinetics, transitions, task.rules, graph, plan, fixed, start, end)
    p = initial.initial_probabilities(kinetics, transitions, graph, task.start)
    return Chain.of(kinetics, transitions, graph, fixed, p, task.until)


@functools.partial(jit, static_argnums=5)
def _judge(
    task: Task, chain: Chain, solved: ChainSolution, tol: Array, resolved: Array, relative: bool
) -> tuple[Array, Array]:
    chain, solved = jax.lax.stop_gradient((chain, solved))
    missing = 1 - chain.initial.sum()
    stepping = solved.passing if relative else solved.stepping
    error = solved.lost.sum(axis=1) + solved.tail + stepping
    error += jnp.where(jnp.abs(missing) < _ROUNDING, 0.0, jnp.abs(missing))
    error = jnp.where(solved.unresolved & resolved, jnp.inf, error)
    scale = jnp.sum(solved.probabilities[-1] * chain.passed) if relative else 1.0
    broken = False if chain.timeline is None else solved.lost[-1] @ chain.timeline.broken > 0
    status = first_failure(
        _validity(task),
        (broken, Status.OVERFLOW),
        (solved.invalid, Status.BAD_PROPENSITY),
        (~(error.max() <= tol * scale), Status.TRUNCATED),
    )
    return error, status


@jit
def _validity(task: Task) -> Int[Array, ""]:
    molecules = initial.mean_molecules(task.kinetics, task.start)
    valid = dataclasses.replace(task.kinetics, initial=molecules).valid
    reacting = jnp.where(task.transitions.counted, molecules, 0.0)
    return first_failure(
        (~valid | (False if task.ts is None else ~times_valid(task.ts)), Status.INVALID_VALUES),
        (jnp.any(reacting > 2.0**53), Status.OVERFLOW),
    )


def project(
    task: Task, goal: Goal, toward: Float[np.ndarray, " species"] | None = None
) -> tuple[Truncation, Projection]:
    """Choose states for concrete values, and solve. The first box reaches as far as `toward`."""
    if status := int(_validity(task)):
        raise SolveError(Status(status).message)
    transitions, host = task.transitions, jax.tree.map(np.asarray, task.kinetics)
    mean, fixed = map(np.asarray, _starting_counts(task))

    def stopped(counts: np.ndarray) -> Any:
        with np.errstate(all="ignore"):
            return satisfied(task.until, host, np.where(transitions.counted, counts, fixed), np)

    seeds = initial.starting_states(task.kinetics, transitions, task.start, goal.most_states)
    end = None if task.ts is None else float(np.asarray(task.ts)[-1])
    path = mean_path(task.kinetics, transitions, mean, end, stopped)
    modes = path[:0]
    if task.ts is None:
        counts, steady = map(np.asarray, fixed_points(task.kinetics, transitions, fixed))
        modes = counts[steady]
    box = CountBounds.around(
        np.concatenate([path, modes, np.floor(fixed * transitions.counted)[None]])
    )
    for corner in (seeds.min(axis=0), seeds.max(axis=0), *([] if toward is None else [toward])):
        box = box.including(corner * transitions.counted)
    if task.rules is not None:
        box = box.with_axes(len(task.rules.registers))
        if isinstance(start := task.start.start, Result) and not isinstance(start, Distribution):
            # The seeds only sample a Gaussian start, and no transition leads to a starting state.
            seeds = reach(transitions, seeds, CountBounds.around(seeds).contains, goal.most_states)

    def states_in(box: CountBounds) -> dict[str, Any]:
        if task.rules is not None:
            limits = (box.contains, end or 0.0, goal.most_states)
            graph, plan = search(task.rules, transitions, task.kinetics, fixed, seeds, *limits)
            return {"graph": graph, "plan": plan}
        inside = lambda x: box.contains(x) if task.until is None else box.contains(x) & ~stopped(x)  # noqa: E731
        graph = explore(transitions, seeds, inside, goal.most_states)
        return {"graph": narrowed(transitions, graph) if task.ts is None else graph}

    posed = {"until": task.until, "stationary": task.ts is None, "rules": task.rules}
    states = _timed(
        task, Truncation(task.kinetics.structure, transitions, **states_in(box), **posed), fixed
    )
    enough = None
    while True:
        try:
            states, work = _prepared(task, states, goal, path[-1], len(modes))
            found = solve(task, states, goal, differentiable=False, work=work)
            if int(found.status) not in (Status.OK, Status.TRUNCATED):
                raise SolveError(Status(int(found.status)).message)
            enough = (states, found) if int(found.status) == Status.OK else None
            if goal.relative and _never_passes(task, states, found):
                return states, found._replace(error=found.error * 0, status=found.status * 0)
            wider, finer = _refined(box, states, found, goal, work)
            if wider is box and finer is states:
                return states, found
            states = finer if wider is box else dataclasses.replace(finer, **states_in(wider))
            states = states if wider is box else _timed(task, states, fixed)
            box = wider
        except TooLargeError:
            if enough is None:
                raise
            return enough


def _timed(task: Task, states: Truncation, fixed: np.ndarray) -> Truncation:
    """The states with the stops that their rates need."""
    if task.ts is None:
        return states
    structure, places, variants = task.kinetics.structure, None, None
    read = structure.reads(rate for rate in structure.rates if "t" in structure.reads([rate]))
    if not read.isdisjoint([*structure.species, *structure.assigned]):
        chain = _chain(task, states.graph, states.plan)
        every = _variants(chain, np.arange(len(states.graph.real)))
        values = np.asarray(every.array)[:, [name in read for name in every]]
        (inner,) = np.nonzero(states.graph.inner)
        places = inner[np.unique(values[inner], axis=0, return_index=True)[1]]
        places = np.resize(places, padded_size(len(places)))
        variants = _variants(chain, places)
    mesh, switches = clock.choose_breakpoints(
        task.kinetics, fixed + 1, np.asarray(task.ts), variants
    )
    return dataclasses.replace(states, mesh=mesh, switches=switches, variants=places)


_variants = jit(Chain.variants)


@jit
def _starting_counts(task: Task) -> tuple[Array, Array]:
    molecules = initial.mean_molecules(task.kinetics, task.start)
    return molecules, initial.rounded(task.kinetics, molecules)


def _prepared(
    task: Task, states: Truncation, goal: Goal, near: np.ndarray, modes: int
) -> tuple[Truncation, float]:
    """The states with their closed classes or their room for terms, and the work of one solve."""
    chain, size = _chain(task, states.graph, states.plan), len(states.graph.inner)
    if task.ts is None:
        work, stored = size * float(states.bandwidth) ** 2, 4 * size * states.bandwidth
    else:
        means = np.asarray(_mean_firings(chain, task.ts, states.mesh, states.switches))
        parts = 1 if clock.is_stepwise(task.kinetics) else 2 * states.substeps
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
        multimodal = modes > 1 and work <= _MOST_STORED / 4
        graph, closed = classify(states.graph, np.asarray(_rates(chain)), near, multimodal)
        states = dataclasses.replace(states, graph=graph, closed=closed)
    return states, work


def _work_per_term(states: Truncation) -> int:
    """However few the states, a term costs about as much as a thousand multiplications."""
    if (plan := states.plan) is None:
        return len(states.graph.inner) * (len(states.transitions.change) + 1) + 1000
    relayed = plan.sudden.depth * (plan.width + 4 * plan.sudden.places.shape[1])
    return plan.width * (len(states.transitions.change) + 1) + relayed + 1000


@jit
def _rates(chain: Chain) -> Array:
    return chain.rates().values


@functools.partial(jit, static_argnums=3)
def _mean_firings(chain: Chain, ts: Array, mesh: Array, switches: int) -> Array:
    """For each span between stops, roughly the most firings to expect from any one state."""
    times, epochs, *_ = clock.stops(chain.kinetics, ts, mesh, switches, chain.changes)
    spans = jnp.diff(times)

    def fastest(t: Array, epoch: Array) -> Array:
        return jnp.max(chain.rates(t).values.sum(axis=0) * chain.during(epoch))

    if not chain.kinetics.structure.clocks and chain.timeline is None:
        return spans * fastest(times[0], epochs[0])
    samples = times[:-1, None] + spans[:, None] * jnp.array([0.1, 0.5, 0.9])
    rates = jax.lax.map(lambda x: fastest(*x), (samples.ravel(), jnp.repeat(epochs[:-1], 3)))
    return spans * rates.reshape(-1, 3).max(axis=1)


def _never_passes(task: Task, states: Truncation, found: Projection) -> bool:
    """Whether no firings lead from the start to the condition, or out of the truncation."""
    graph, chain = states.graph, found.chain
    if np.asarray(found.solved.probabilities)[-1, np.asarray(chain.passed)].any():
        return False
    possible = np.True_ if task.kinetics.structure.clocks else np.asarray(_rates(chain)) > 0
    links, ordinary = adjacency(graph, possible), graph.inner  # pyright: ignore[reportArgumentType]
    if chain.timeline is not None:
        links, ordinary = links + event_links(chain), ordinary | chain.timeline.opening.member
    return not np.any(reachable(links, np.asarray(chain.initial) > 0) & ~ordinary)


def _refined(
    box: CountBounds, states: Truncation, found: Projection, goal: Goal, work: float
) -> tuple[CountBounds, Truncation]:
    """A remedy for each source of error that is too large. They are unchanged if there is none."""
    solved, graph = jax.tree.map(np.asarray, found.solved), states.graph
    passed = solved.probabilities[-1, np.asarray(found.chain.passed)].sum()
    # Staying well inside the tolerance leaves room for other values on the same states.
    allowed = goal.tol / 10 * (max(passed, _UNDERFLOW) if goal.relative else 1.0)
    lossless = allowed if goal.relative or work > _CHEAP_WORK else min(allowed, _DEEP_BOUND)
    wider, finer, lost = box, states, solved.lost[-1]
    if lost.sum() > lossless:
        extent = graph.counts if states.plan is None else np.c_[graph.counts, states.plan.ages]
        wider = box.grown(extent[lost > 0], lost[lost > 0], lossless)
        if wider is box and states.stationary:  # the loss is to a dead end inside the box
            wider = box._replace(margins=2 * box.margins)
    if states.stationary and solved.tail[-1] > 0 and graph.inner.any():
        raise TooLargeError(
            "the network stays in one mode for so long that the chance of leaving it underflows, "
            "so no cell ever reaches the stationary distribution: pass ts for a time course"
        )
    if (
        wider is box
        and solved.tail[-1] > allowed
        and states.depth < (depth := 20 - np.log(allowed))
    ):
        finer = dataclasses.replace(finer, depth=min(depth, 4 * states.depth))
    excess = (solved.passing[-1] if goal.relative else solved.stepping.max()) / allowed
    if excess > 1 and wider is box and finer is states:
        substeps = 2 * int(np.ceil(states.substeps / 2 * min(1.2 * excess**0.25, 16)))
        if substeps > _MOST_SUBSTEPS:
            raise TooLargeError(f"the rates change too abruptly for the tolerance: {ALTERNATIVES}")
        finer = dataclasses.replace(finer, substeps=substeps)
    if wider is box and finer is states:
        if goal.relative and passed < _UNDERFLOW:
            raise TooLargeError(
                f"the probability is below {_UNDERFLOW:g}: sample it with Steered()"
            )
        if int(found.status) != Status.OK:
            raise TooLargeError(
                f"the error bound stays at {float(found.error.max()):.1e}, for the start has a "
                f"heavy tail or the rates have very brief pulses: raise tol, or {ALTERNATIVES}"
            )
    return wider, finer
