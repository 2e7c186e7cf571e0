"""Finite state projection: solve on a set of states, and widen it until the error is small."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mesokin.errors import TooLargeError
from mesokin.master.effort import prepared, solve_again, solve_prepared
from mesokin.master.events.timeline import event_links
from mesokin.master.region import Region
from mesokin.master.solution import Projection, Survey, survey
from mesokin.master.solvers import breakpoints
from mesokin.master.solvers.implicit import Tolerance
from mesokin.master.space.bounds import CountBounds
from mesokin.master.space.bursts import with_wider_ranges
from mesokin.master.space.graph import (
    ALTERNATIVES,
    Counts,
    adjacency,
    padded_size,
    reachable,
)
from mesokin.master.space.transitions import Transitions
from mesokin.master.task import Goal, Task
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


class Cover(NamedTuple):
    """What new states must hold, besides all that their task needs.

    Attributes:
        toward: The counts, of the species that the user wrote, to which the first bounds reach.
        states: Earlier states, so that the new ones suffice wherever those did.
        seeds: Further states to start from.
    """

    toward: Float[np.ndarray, " species"] | None = None
    states: Truncation | None = None
    seeds: Counts | None = None


def project(task: Task, goal: Goal, cover: Cover) -> tuple[Truncation, Projection]:
    """Choose states for concrete values, and solve.

    The solution is on the host, and repeats the last time to make their number a round one.
    """
    task = _with_round_times(task)
    region = Region.of(task, goal.most_states, *cover)
    bounds, transitions = region.first_bounds(), region.first_transitions()

    def within(
        bounds: CountBounds, transitions: Transitions, like: Truncation | None
    ) -> Truncation:
        states = _with_switches(task, region.states(bounds, transitions))
        return states if like is None else _with_steps_of(like, states)

    plain, enough = within(bounds, transitions, cover.states), None
    while True:
        try:
            states, surveyed, effort = prepared(
                task, plain, goal, region.path[-1], len(region.modes)
            )
            found = solve_prepared(states, surveyed, effort, goal)
            if (status := int(found.status)) != Status.TRUNCATED:
                raise_if_concrete(found.status, ())
            states = _with_room_of(cover.states, _with_room_for_steps(states, found, goal))
            enough = (states, found) if status == Status.OK else None
            if goal.relative and _never_passes(states, surveyed, found):
                return states, found._replace(error=0 * found.error, status=np.int32(Status.OK))  # pyright: ignore[reportArgumentType]
            if (wider := _widened(region, bounds, states, found, goal, effort.work)) is not bounds:
                bounds, plain = wider, within(wider, transitions, states)
            elif (finer := _refined(states, found, goal)) is not states:
                plain = _with_steps_of(finer, plain)
            elif any(transitions.ranges) and found.solved.tail[-1] > _allowed(found, goal):
                transitions = with_wider_ranges(transitions, [2 * n for n in transitions.ranges])
                plain = within(bounds, transitions, states)
            else:
                _require_success(states, found, goal)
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
    # With delays each time has work of its own, and a cycle has but one.
    if task.ts is None or task.layers or task.cycling:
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


def _with_room_of(other: Truncation | None, states: Truncation) -> Truncation:
    if other is None:
        return states
    terms, switches = max(states.terms, other.terms), max(states.switches, other.switches)
    generations = max(states.generations, other.generations)
    return dataclasses.replace(states, terms=terms, switches=switches, generations=generations)


def _with_room_for_steps(states: Truncation, found: Projection, goal: Goal) -> Truncation:
    """With room for the implicit steps of other values, which a derivative has to record."""
    if states.generations:
        return _with_room_for_generations(states, found)
    if states.implicit is None:
        return states
    if found.solved.tail[-1] > 0:
        raise TooLargeError(
            f"on {len(states):,} states the master equation needs over {states.implicit.most:,} "
            f"time steps, and so over {goal.most_work:.0e} operations: {ALTERNATIVES}"
        )
    most = rounded_up(_SPARE_STEPS * int(found.solved.steps))  # pyright: ignore[reportArgumentType]
    return dataclasses.replace(states, implicit=states.implicit._replace(most=most))


def _with_room_for_generations(states: Truncation, found: Projection) -> Truncation:
    taken = int(found.solved.steps)  # pyright: ignore[reportArgumentType]
    if taken >= states.generations and found.solved.tail[-1] == np.inf:
        raise TooLargeError(
            f"the cells do not come to rest within {taken:,} cycles, as when a state is inherited "
            "for very long or swings from one cycle to the next: pass ts, or use stationary"
        )
    return dataclasses.replace(states, generations=rounded_up(_SPARE_STEPS * taken, 64))


def _passed(found: Projection) -> float:
    """The probability of having passed by the last time."""
    return np.asarray(found.solved.probabilities)[-1, np.asarray(found.chain.passed)].sum()


def _never_passes(states: Truncation, surveyed: Survey, found: Projection) -> bool:
    """Whether no firings lead from the start to the condition, or out of the truncation."""
    graph, chain = states.graph, found.chain
    if _passed(found) > 0 or states.transitions.bursts:
        return False
    links, ordinary = adjacency(graph, surveyed.active[:, : len(graph.real)]), graph.inner
    if chain.timeline is not None:
        links, ordinary = links + event_links(chain), ordinary | chain.timeline.opening.member
    return not np.any(reachable(links, np.asarray(chain.initial) > 0) & ~ordinary)


def _allowed(found: Projection, goal: Goal) -> float:
    """How large each source of error may be."""
    return goal.tol / _MARGIN * (max(_passed(found), _UNDERFLOW) if goal.relative else 1.0)


def _widened(
    region: Region,
    bounds: CountBounds,
    states: Truncation,
    found: Projection,
    goal: Goal,
    work: float,
) -> CountBounds:
    """Wider bounds if too much probability crossed these, and otherwise the same."""
    solved, graph, allowed = found.solved, states.graph, _allowed(found, goal)
    if states.stationary and solved.tail[-1] == np.inf and graph.inner.any():
        raise TooLargeError(
            "the network stays in one mode for so long that the chance of leaving it underflows, "
            "so no cell ever reaches the stationary distribution: pass ts for a time course"
        )
    cheap = _CHEAP_IMPLICIT_WORK if states.implicit and not goal.repeated else _CHEAP_WORK
    if work * goal.cells <= cheap and not goal.relative:
        allowed = min(allowed, _DEEP_BOUND)
    lost = np.asarray(solved.lost)
    if not lost.sum() > allowed:
        return bounds
    wider = bounds.grown(region.extent_of(states)[lost > 0], lost[lost > 0], allowed)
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
    if solved.tail[-1] > allowed and not states.stationary and depth > states.depth:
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


def _require_success(states: Truncation, found: Projection, goal: Goal) -> None:
    """Name the error that neither wider bounds nor finer steps can mend."""
    if goal.relative and _passed(found) < _UNDERFLOW:
        raise TooLargeError(f"the probability is below {_UNDERFLOW:g}: sample it with Steered()")
    if int(found.status) == Status.OK:
        return
    cause = "the start has negative values or a heavy tail"
    cause = "a cycle can be negative, or for rounding error" if states.generations else cause
    cause = "the rates have very brief pulses" if found.solved.unresolved else cause
    raise TooLargeError(
        f"the error bound stays at {min(float(found.error.max()), 1):.1e}, for {cause}: "
        f"raise tol, or {ALTERNATIVES}"
    )
