"""Finite state projection: solve on a set of states, and widen it until the error is small."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from mesokin.errors import TooLargeError
from mesokin.master.condition import satisfied
from mesokin.master.effort import prepared, solve_again, solve_prepared
from mesokin.master.events.search import search
from mesokin.master.events.timeline import event_links
from mesokin.master.solution import Projection, Survey, survey
from mesokin.master.solvers import breakpoints, classes
from mesokin.master.solvers.implicit import Tolerance
from mesokin.master.space.band import narrowed
from mesokin.master.space.bounds import CountBounds, mean_path
from mesokin.master.space.graph import ALTERNATIVES, adjacency, explore, padded_size, reachable
from mesokin.master.task import Goal, Task, starting
from mesokin.master.truncation import Truncation
from mesokin.numerics.padding import padded, rounded_up
from mesokin.process.schedule import room_for
from mesokin.process.status import Status, raise_if_concrete

# While a solve takes less work than this, it is pushed down to the deep bound, which gives a
# likelihood its tails. A single course of implicit steps is never that quick, and may take more.
_CHEAP_WORK, _CHEAP_IMPLICIT_WORK, _DEEP_BOUND = 2e7, 1e9, 1e-30
# Staying this many times inside the tolerance leaves room for other values on the same states.
_MARGIN = 10
# Rates that need more than this are as good as discontinuous.
_MOST_SUBSTEPS = 2**16
# The error of an implicit step cannot be told from rounding error below this.
_LEAST_STEP_ERROR = 2e-15
# Other values may take this many times the implicit steps.
_SPARE_STEPS = 2
# A probability below this would lose digits to underflow.
_UNDERFLOW = 1e-290
# Fewer output times are padded to this number, so that they share one compiled program.
_FEWEST_TIMES = 128


def project(
    task: Task, goal: Goal, toward: Float[np.ndarray, " species"] | None = None
) -> tuple[Truncation, Projection]:
    """Choose states for concrete values, and solve. The first bounds reach as far as `toward`.

    The solution is on the host, and repeats the last time to make their number a round one.
    """
    task = _with_round_times(task)
    transitions, counted, rules = task.transitions, task.transitions.counted, task.rules
    untimed = dataclasses.replace(task, ts=None)
    host, (mean, fixed, status) = task.kinetics, jax.device_get(starting(untimed))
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
        return _with_switches(task, states)

    path, modes = mean_path(task.kinetics, transitions, mean, end, stopped), seeds[:0]
    if end is None:
        counts, steady = jax.device_get(classes.fixed_points(host, transitions, fixed))
        modes = counts[steady]
    bounds = CountBounds.around(np.vstack([path, modes, fixed * counted]))
    for corner in (seeds.min(axis=0), seeds.max(axis=0), *([] if toward is None else [toward])):
        bounds = bounds.including(corner * counted)
    bounds = bounds if rules is None else bounds.with_axes(len(rules.registers))

    plain, enough = within(bounds), None
    while True:
        try:
            states, surveyed, effort = prepared(task, plain, goal, path[-1], len(modes))
            found = solve_prepared(states, surveyed, effort, goal)
            if (status := int(found.status)) != Status.TRUNCATED:
                raise_if_concrete(found.status, ())
            states = _with_room_for_steps(states, found, goal)
            enough = (states, found) if status == Status.OK else None
            if goal.relative and _never_passes(states, surveyed, found):
                return states, found._replace(error=0 * found.error, status=np.int32(Status.OK))  # pyright: ignore[reportArgumentType]
            if (wider := _widened(bounds, states, found, goal, effort.work)) is not bounds:
                bounds, plain = wider, _with_steps_of(states, within(wider))
            elif (finer := _refined(states, found, goal)) is not states:
                plain = _with_steps_of(finer, plain)
            else:
                _require_success(found, goal)
                return states, found
        except TooLargeError:
            if enough is None:
                raise
            return enough


def solve_as_chosen(task: Task, states: Truncation, goal: Goal) -> Projection:
    """On the host, for concrete values, with nothing new to compile after `project`."""
    return solve_again(_with_round_times(task), states, goal)


def _with_round_times(task: Task) -> Task:
    task = jax.device_get(task)
    if task.ts is None:
        return task
    size = min(rounded_up(len(task.ts), _FEWEST_TIMES), padded_size(len(task.ts)))
    return dataclasses.replace(task, ts=padded(task.ts, size))  # pyright: ignore[reportArgumentType]


def _with_switches(task: Task, states: Truncation) -> Truncation:
    """The states with room for the switches of their rates, and those at which to seek pulses."""
    if task.ts is None or breakpoints.is_stepwise(reacting := task.reacting):
        return states
    switches = room_for(reacting, reacting.initial_levels, task.ts[-1])
    states = dataclasses.replace(states, switches=switches)
    read, structure = breakpoints.read_by_pulses(reacting), states.structure
    if read.isdisjoint((*structure.species, *structure.assigned)):
        return states
    chain = jax.device_get(survey(task, states).chain)
    return dataclasses.replace(states, variants=chain.differing_in(read))


def _with_steps_of(other: Truncation, states: Truncation) -> Truncation:
    implicit = other.implicit and other.implicit._replace(band=None)
    return dataclasses.replace(
        states, depth=other.depth, substeps=other.substeps, implicit=implicit
    )


def _with_room_for_steps(states: Truncation, found: Projection, goal: Goal) -> Truncation:
    """With room for the implicit steps of other values, which a derivative has to record."""
    if states.implicit is None:
        return states
    if found.solved.tail[-1] > 0:
        raise TooLargeError(
            f"on {len(states):,} states the master equation needs over {states.implicit.most:,} "
            f"time steps, and so over {goal.most_work:.0e} operations: {ALTERNATIVES}"
        )
    most = rounded_up(_SPARE_STEPS * int(found.solved.steps))  # pyright: ignore[reportArgumentType]
    return dataclasses.replace(states, implicit=states.implicit._replace(most=most))


def _passed(found: Projection) -> float:
    """The probability of having passed by the last time."""
    return np.asarray(found.solved.probabilities)[-1, np.asarray(found.chain.passed)].sum()


def _never_passes(states: Truncation, surveyed: Survey, found: Projection) -> bool:
    """Whether no firings lead from the start to the condition, or out of the truncation."""
    graph, chain = states.graph, found.chain
    if _passed(found) > 0:
        return False
    links, ordinary = adjacency(graph, surveyed.active[:, : len(graph.real)]), graph.inner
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
    solved, graph, allowed = found.solved, states.graph, _allowed(found, goal)
    if states.stationary and solved.tail[-1] > 0 and graph.inner.any():
        raise TooLargeError(
            "the network stays in one mode for so long that the chance of leaving it underflows, "
            "so no cell ever reaches the stationary distribution: pass ts for a time course"
        )
    cheap = _CHEAP_IMPLICIT_WORK if states.implicit and not goal.repeated else _CHEAP_WORK
    if work <= cheap and not goal.relative:
        allowed = min(allowed, _DEEP_BOUND)
    lost = np.asarray(solved.lost)
    if not lost.sum() > allowed:
        return bounds
    extent = graph.counts if states.plan is None else np.c_[graph.counts, states.plan.ages]
    wider = bounds.grown(extent[lost > 0], lost[lost > 0], allowed)
    if wider is bounds and states.stationary:  # the loss is to a dead end inside the bounds
        return bounds._replace(margins=2 * bounds.margins)
    return wider


def _refined(states: Truncation, found: Projection, goal: Goal) -> Truncation:
    """With longer series or shorter time steps if their error is too large, or else the same."""
    solved, allowed = found.solved, _allowed(found, goal)
    if (implicit := states.implicit) is not None:
        tolerance = _tightened(implicit.tolerance, found, goal)
        finer = dataclasses.replace(states, implicit=implicit._replace(tolerance=tolerance))
        return states if tolerance is implicit.tolerance else finer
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


def _tightened(tolerance: Tolerance, found: Projection, goal: Goal) -> Tolerance:
    """One that meets the goal. Implicit steps adapt to other values, so they need less margin."""
    allowed, (total, relative, floor) = _allowed(found, goal) * _MARGIN / 2, tolerance
    excess = (found.solved.passing[-1] if goal.relative else found.solved.stepping[-1]) / allowed
    if not excess > 1:
        return tolerance
    if goal.relative and floor > max(negligible := allowed / len(found.solved.lost), _UNDERFLOW):
        # The probability is not known until the floor is below it, so go by stages.
        return tolerance._replace(floor=np.maximum(negligible / 10, floor**2))
    # Steps of the fifth order grow in number with the sixth root of what each is allowed.
    factor = max(1.3 * excess, 2) ** -1.2
    tighter = Tolerance(total * factor, relative * factor if goal.relative else relative, floor)
    if min(tighter[:2]) < _LEAST_STEP_ERROR:
        raise TooLargeError(
            "the time steps cannot meet the tolerance, for rounding error or for rates that change "
            f"too abruptly: raise tol, or {ALTERNATIVES}"
        )
    return tighter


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
