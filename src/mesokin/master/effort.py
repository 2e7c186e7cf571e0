"""What a solve will cost, and so which method takes it and on arrays of what size.

Work is counted in the multiplications of a series, of which a core does some 2e9 a second.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from mesokin.errors import TooLargeError
from mesokin.master.division.generations import pieces_of_a_leg
from mesokin.master.solution import Projection, Survey, solve_surveyed, survey
from mesokin.master.solvers import breakpoints, classes
from mesokin.master.solvers.implicit import Implicit, Tolerance
from mesokin.master.solvers.uniformisation import terms_needed
from mesokin.master.space.band import Band, bandwidth_of
from mesokin.master.space.graph import ALTERNATIVES, Graph
from mesokin.master.space.unfolding import unfolded, unfolded_rates
from mesokin.master.task import Goal, Task
from mesokin.master.truncation import Truncation
from mesokin.numerics.padding import rounded_up
from mesokin.process.driver import Visible

# Some seconds, from which on a solve shows its progress and Ctrl-C can stop it; and what it does
# between two looks at the keyboard.
_LONG_WORK, _SLICE_WORK = 2e9, 2.5e8
# However few the states, a term of a series and an implicit step cost about this much.
_WORK_PER_TERM, _WORK_PER_STEP = 500, 10_000
# What an implicit step costs for each state, besides the elimination.
_WORK_PER_ROW = 70
# The implicit steps of a usual course, alone and in a likelihood, and those after each jump.
_USUAL_STEPS, _REPEATED_STEPS, _STEPS_PER_JUMP = 4000, 1000, 60
# A series has a proven bound and exact tails, so it is kept unless it takes this many times as long
# as implicit steps would, and longer than this much work.
_SERIES_BONUS, _QUICK_WORK = 2, 2e8
# Smooth rates seldom need fewer steps of a series between neighbouring times.
_USUAL_SUBSTEPS = 8
# The rounding errors of implicit steps add up to about a tenth of this.
_LEAST_IMPLICIT_TOL = 1e-10
# The relative error of an implicit step, alone and in a likelihood, down to the floor.
_STEP_ERROR, _REPEATED_STEP_ERROR, _FLOOR = 1e-7, 1e-4, 1e-30
# Rates can grow this many times over before a series outgrows the room kept under a transform.
_HEADROOM = 16
# A cycle works out weights for all the terms that it has room for, so it keeps less.
_CYCLE_HEADROOM = 4
# Sharing halves what is left of the start, or a little less, with each generation.
_USUAL_GENERATIONS, _MOST_GENERATIONS = 40, 20_000
# Without division a cycle is two delays long, after a few of which little is left of it.
_USUAL_RELAXATIONS = 8
# The numbers in 1.6 GB.
_MOST_STORED = 2e8
# While a solve stays below this work on so many states, fewer are padded to that number: widening
# them would otherwise compile anew, which takes ten times as long.
_FREE_WORK, _ROOMY = 5e7, 1024


class Effort(NamedTuple):
    """The work of a solve, the terms or steps that make it up, and the work of its longest leg."""

    work: float
    rounds: float = 1.0
    longest: float = 0.0


def prepared(
    task: Task, states: Truncation, goal: Goal, near: np.ndarray, modes: int
) -> tuple[Truncation, Survey, Effort]:
    """The states with a method and its choices, the task on them, and the effort of one solve.

    The survey's arrays may have more padding than the states do.
    """
    surveyed, size = _surveyed_with_room(task, states), len(states.graph.real)
    if task.ts is None:
        graph, active = _with_bursts_under_way(states, surveyed.active[:, :size])
        bandwidth, rows = bandwidth_of(graph), len(graph.real)
        work, stored = rows * float(bandwidth) ** 2, 4 * rows * bandwidth
        require_affordable(states, work, stored, goal)
        # A derivative through the elimination stores about four numbers for each multiplication.
        multimodal = modes > 1 and 4 * work <= _MOST_STORED
        graph, closed = classes.classify(graph, active, near, multimodal)
        graph = states.graph._replace(inner=graph.inner[:: states.transitions.copies])
        bounded, effort = bool(np.isfinite(closed.sides).any()), Effort(work)
        states = dataclasses.replace(
            states, graph=graph, closed=closed, bandwidth=bandwidth, bounded=bounded
        )
        graph = graph.resized(len(surveyed.chain.passed))
        surveyed = surveyed._replace(chain=dataclasses.replace(surveyed.chain, graph=graph))
    else:
        choose = _with_method if task.cycling is None else _with_generations
        states, surveyed, effort = choose(task, states, surveyed, goal)
        assert surveyed.firings is not None
        require_affordable(states, effort.work, size * len(surveyed.firings), goal)
    return states, _with_free_padding(states, surveyed, effort), effort


def _with_bursts_under_way(states: Truncation, active: np.ndarray) -> tuple[Graph, np.ndarray]:
    if (copies := states.transitions.copies) == 1:
        return states.graph, active
    bursts = [(states.graph.inner, states.graph.inner)] * (copies - 1)
    return unfolded(states.graph, states.transitions, np), unfolded_rates(active, bursts, np)


def solve_again(task: Task, states: Truncation, goal: Goal) -> Projection:
    """At other values, by the programs that chose the states. No limit on terms holds here."""
    surveyed = _surveyed_with_room(task, states)
    if states.stationary:
        rows = len(states.graph.real) * states.transitions.copies
        effort = Effort(rows * float(states.bandwidth) ** 2)
    elif states.implicit:
        effort = _of_implicit_steps(states, surveyed, goal, states.implicit.band.width)
    else:
        effort = _of_series(states, surveyed, _parts_of_a_leg(task, states))
    require_affordable(states, effort.work, 0, goal)
    return solve_prepared(states, _with_free_padding(states, surveyed, effort), effort, goal)


def _surveyed_with_room(task: Task, states: Truncation) -> Survey:
    roomy = states.plan is None and len(states.graph.real) < _ROOMY
    roomy &= task.ts is None or len(task.ts) * _ROOMY <= _FREE_WORK / 100
    return jax.device_get(survey(task, states.resized(_ROOMY) if roomy else states))


def _with_free_padding(states: Truncation, surveyed: Survey, effort: Effort) -> Survey:
    """With no more padding than the states have, unless it costs next to nothing."""
    size, padded = len(states.graph.real), len(surveyed.chain.passed)
    if effort.work * padded / size <= (_LONG_WORK if states.implicit else _FREE_WORK):
        return surveyed
    return surveyed._replace(chain=surveyed.chain.resized(size))


def _parts_of_a_leg(task: Task, states: Truncation) -> int:
    return 1 if breakpoints.is_stepwise(task.reacting) else 2 * states.substeps


def _with_method(
    task: Task, states: Truncation, surveyed: Survey, goal: Goal
) -> tuple[Truncation, Survey, Effort]:
    """With implicit steps if they are cheaper than a series, which needs a mesh to be judged by."""
    smooth = not breakpoints.is_stepwise(task.reacting)
    if found := _with_implicit_steps(states, surveyed, goal, smooth):
        return found[0], surveyed, found[1]
    series, meshed = states, surveyed
    if smooth:
        series, meshed = _with_mesh(task, states, surveyed)
        if found := _with_implicit_steps(states, meshed, goal, smooth):
            return found[0], surveyed, found[1]
    parts = _parts_of_a_leg(task, states)
    room = terms_needed(_HEADROOM * np.max(meshed.firings) / parts, states.depth, np)  # pyright: ignore[reportCallIssue, reportArgumentType]
    return dataclasses.replace(series, terms=int(room)), meshed, _of_series(states, meshed, parts)


def _with_mesh(task: Task, states: Truncation, surveyed: Survey) -> tuple[Truncation, Survey]:
    assert surveyed.itinerary is not None
    variants = surveyed.chain.variants(states.variants)
    mesh = breakpoints.choose_mesh(task.reacting, variants, surveyed.itinerary.every_leg)
    states = dataclasses.replace(states, mesh=mesh)
    return states, jax.device_get(survey(task, states.resized(len(surveyed.chain.passed))))


def _with_generations(
    task: Task, states: Truncation, surveyed: Survey, goal: Goal
) -> tuple[Truncation, Survey, Effort]:
    """With as many generations as the goal allows work for."""
    if not (still := breakpoints.holds_between_switches(task.reacting)):
        states, surveyed = _with_mesh(task, states, surveyed)
    pieces = pieces_of_a_leg(still, states.substeps)
    one = _of_series(states, surveyed, pieces)
    terms = terms_needed(_CYCLE_HEADROOM * np.max(surveyed.firings) / pieces, states.depth, np)  # pyright: ignore[reportCallIssue, reportArgumentType]
    usual = _USUAL_GENERATIONS if task.shown.structure.division else _USUAL_RELAXATIONS
    most = int(np.clip(goal.most_work / goal.cells / one.work, usual, _MOST_GENERATIONS))
    states = dataclasses.replace(states, terms=rounded_up(int(terms)), generations=most)
    return states, surveyed, Effort(usual * one.work)


def _of_series(states: Truncation, surveyed: Survey, parts: int) -> Effort:
    transitions = states.transitions
    per_state = len(states.graph.sources) + 1 + (transitions.copies - 1) * transitions.doublings
    if (plan := states.plan) is None:
        per_term = len(states.graph.inner) * per_state + _WORK_PER_TERM
    else:
        relayed = plan.sudden.depth * (plan.width + 4 * plan.sudden.places.shape[1])
        per_term = plan.width * per_state + relayed + _WORK_PER_TERM
    assert surveyed.itinerary is not None
    legs, firings = surveyed.itinerary.every_leg, np.asarray(surveyed.firings)
    terms = parts * terms_needed(firings / parts, states.depth, np) * (legs.end > legs.start)
    return Effort(terms.sum() * per_term, terms.sum(), terms.max() * per_term)


def _with_implicit_steps(
    states: Truncation, surveyed: Survey, goal: Goal, smooth: bool
) -> tuple[Truncation, Effort] | None:
    """None if they are dearer than a series, or cannot take the network or meet the goal."""
    # A burst, or what a firing sets off, can land anywhere, far outside a band.
    sudden = states.plan is not None and states.plan.sudden.depth > 0
    assert surveyed.itinerary is not None
    if sudden or states.transitions.bursts or surveyed.itinerary.branches:
        return None
    if goal.tol < _LEAST_IMPLICIT_TOL and not goal.relative:
        return None
    # The check of a series' steps takes half as much again.
    parts = 3 * max(states.substeps, _USUAL_SUBSTEPS) if smooth else 1
    rival = _of_series(states, surveyed, parts).work
    if not goal.repeated:
        rival = rival / _SERIES_BONUS if rival > _QUICK_WORK else 0.0
    rival = np.inf if states.implicit else rival

    if not _of_implicit_steps(states, surveyed, goal, 1).work < rival:
        return None
    band = Band.of(states.graph)
    if not (effort := _of_implicit_steps(states, surveyed, goal, band.width)).work < rival:
        return None
    tolerance = states.implicit.tolerance if states.implicit else _first_tolerance(goal)
    implicit = Implicit(band, tolerance, int(goal.most_work / effort.work * effort.rounds))
    return dataclasses.replace(states, implicit=implicit), effort


def _of_implicit_steps(states: Truncation, surveyed: Survey, goal: Goal, width: int) -> Effort:
    itinerary = surveyed.itinerary
    assert itinerary is not None
    lasting = itinerary.legs.end > itinerary.legs.start
    steps = _REPEATED_STEPS if goal.repeated else _USUAL_STEPS
    steps += int(lasting.sum() + _STEPS_PER_JUMP * (lasting & itinerary.jumps).sum())
    work = steps * (states.graph.real.sum() * ((width + 1) ** 2 + _WORK_PER_ROW) + _WORK_PER_STEP)
    return Effort(work, steps, work / max(int(lasting.sum()), 1))


def _first_tolerance(goal: Goal) -> Tolerance:
    steps = _REPEATED_STEPS if goal.repeated else _USUAL_STEPS
    relative = _REPEATED_STEP_ERROR if goal.repeated else _STEP_ERROR
    relative = goal.tol / steps if goal.relative else relative
    return Tolerance(*map(np.float64, (min(goal.tol / steps, relative), relative, _FLOOR)))


def require_affordable(states: Truncation, work: float, stored: float, goal: Goal) -> None:
    """Refuse a solve with more operations, or more numbers in memory, than the limits."""
    work *= goal.cells
    if work <= goal.most_work and stored <= _MOST_STORED:
        return
    fine = not states.stationary and goal.tol < _LEAST_IMPLICIT_TOL
    remedy = f"raise tol to {_LEAST_IMPLICIT_TOL:g} if the network is stiff, or " if fine else ""
    raise TooLargeError(
        f"on {len(states):,} states the master equation needs {work:.0e} operations and "
        f"{stored:.0e} numbers in memory, and the limits are {goal.most_work:.0e} and "
        f"{_MOST_STORED:.0e}: {remedy}{ALTERNATIVES}"
    )


def solve_prepared(states: Truncation, surveyed: Survey, effort: Effort, goal: Goal) -> Projection:
    """The solution on the host, with no more padding than the states. Much work is done visibly."""
    roomy = states.resized(len(surveyed.chain.passed))
    itinerary = surveyed.itinerary
    if itinerary is None or itinerary.branches or itinerary.cycle or effort.work <= _LONG_WORK:
        found = solve_surveyed(surveyed, roomy, goal)
    else:
        assert surveyed.firings is not None
        legs, batch = len(surveyed.firings), rounded_up(int(_SLICE_WORK / effort.longest)) // 2
        batch = max(min(batch, legs // 16), 1)
        with Visible("solving", effort.rounds if batch == 1 else legs, threads=1) as driver:
            found = solve_surveyed(surveyed, roomy, goal, driver, batch)
    (chain, solved, error, status, _), size = jax.device_get(found), len(states.graph.real)
    solved = solved._replace(probabilities=solved.probabilities[:, :size], lost=solved.lost[:size])
    return Projection(chain.resized(size), solved, error, status)
