"""States for a solve that is repeated at other values, as in a fit, and when to keep old ones."""

import dataclasses
import itertools

import numpy as np

from mesokin.errors import TooLargeError
from mesokin.master.mixture import project_cells, solve_cells
from mesokin.master.pools import pooling
from mesokin.master.projection import Cover, project, solve_as_chosen
from mesokin.master.solution import holds_modes
from mesokin.master.solvers.breakpoints import choose_mesh, is_stepwise
from mesokin.master.task import Goal, Task
from mesokin.master.truncation import Truncation
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.numerics.padding import rounded_up
from mesokin.process.schedule import Leg
from mesokin.process.status import Status

# A loss of these shares of the bound lowers the log-likelihood by 0.02 and 0.06 at most.
_NEGLIGIBLE, _SLIGHT = 0.01, 0.03
# Old states are kept while their implicit steps fill no more of the room than this.
_MOST_USED = 0.75


def states_for_reuse(
    task: Task, goal: Goal, corner: np.ndarray | None, old: Truncation | None
) -> Truncation:
    """New states hold the old ones, so that they still suffice where those did."""
    if task.composite:
        return _for_several_solves(task, goal, corner, old)
    if old is not None:
        reach = (old.graph.counts[old.graph.inner] @ pooling(old.structure)).max(axis=0)
        corner = reach if corner is None else np.maximum(reach, corner)
    states, found = project(task, goal, Cover(corner))
    if not (task.ts is None or states.implicit or is_stepwise(reacting := task.reacting)):
        ts = np.asarray(task.ts)
        mesh = _mesh(reacting, ts, np.zeros(0) if old is None else old.mesh)
        states = project(dataclasses.replace(task, ts=np.union1d(ts, mesh)), goal, Cover(corner))[0]
        if not states.implicit:
            states = dataclasses.replace(states, mesh=np.append(states.mesh, mesh))
            states = _trimmed(task, states, goal)
    if old is not None and _suffice(old, task, goal, states, float(found.solved.lost.sum())):
        return old
    # In coarse steps, so that other values seldom need another compilation.
    return dataclasses.replace(states, terms=states.terms and rounded_up(states.terms))


def _for_several_solves(
    task: Task, goal: Goal, corner: np.ndarray | None, old: Truncation | None
) -> Truncation:
    if old is not None and solve_cells(task, old, goal).error.max() <= _SLIGHT * goal.tol:
        return old
    return project_cells(task, goal._replace(tol=_NEGLIGIBLE * goal.tol), Cover(corner, old))[0]


def _mesh(kinetics: Kinetics, ts: np.ndarray, mesh: np.ndarray) -> np.ndarray:
    """Stops between which no quarter may hide a pulse, which is what a solve checks."""
    # One molecule more of everything, so that no rate is zero for want of it.
    values = kinetics.initial + 1 / kinetics.molecules_per_unit
    cell = Named(kinetics.structure.species, values[None])
    while True:
        stops = np.unique([0.0, *ts, *mesh])
        quarters = np.unique(np.linspace(stops[:-1], stops[1:], 5))
        spans = Leg(quarters[:-1], quarters[1:], None, None)  # pyright: ignore[reportArgumentType]
        places = np.unique(np.searchsorted(stops, choose_mesh(kinetics, cell, spans)))
        if not len(places):
            return mesh
        mesh = np.append(mesh, (stops[places - 1] + stops[places]) / 2)


def _suffice(old: Truncation, task: Task, goal: Goal, new: Truncation, lost: float) -> bool:
    """Whether the old states are accurate, and have room and lose as little as the new do."""
    if old.stationary:
        roomy = holds_modes(task, old)
    else:
        has_terms = new.terms * new.substeps <= 2 * old.terms * old.substeps
        roomy = old.implicit is not None or (has_terms and not new.implicit)
    try:
        found = solve_as_chosen(task, old, goal) if roomy else None
    except TooLargeError:
        return False
    if found is None or (old.implicit and found.solved.steps > _MOST_USED * old.implicit.most):  # pyright: ignore[reportOptionalOperand]
        return False
    allowed = max(2 * lost, _NEGLIGIBLE * goal.tol)
    return int(found.status) == Status.OK and float(found.solved.lost.sum()) <= allowed


def _trimmed(task: Task, states: Truncation, goal: Goal) -> Truncation:
    """With no more time steps and terms than the goal needs: a fit pays for them many times."""
    # A third of the room for terms still lets the rates grow several times over.
    states = dataclasses.replace(states, depth=12 - np.log(goal.tol), terms=states.terms // 3)
    counts = (j * 2**i for i in itertools.count(1) for j in (2, 3))
    for substeps in itertools.takewhile(lambda count: count < states.substeps, counts):
        terms = states.terms * states.substeps // substeps
        fewer = dataclasses.replace(states, substeps=substeps, terms=terms)
        if solve_as_chosen(task, fewer, goal).error.max() < goal.tol / 2:
            return fewer
    return states
