"""One kind of cell at rest, as a time course: over its last delay, or over one cycle."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mesokin.master import projection, solution
from mesokin.master.division.cycle import Cycling, span_of
from mesokin.master.projection import Cover
from mesokin.master.solution import Projection
from mesokin.master.task import Goal, Task
from mesokin.master.truncation import Truncation
from mesokin.network.kinetics import Kinetics
from mesokin.network.stacking import stack_values
from mesokin.numerics.compiled import jit
from mesokin.process.population import Population
from mesokin.process.starts import Equilibrated
from mesokin.process.status import first_failure


def project_cell(task: Task, goal: Goal, cover: Cover) -> tuple[Truncation, Projection]:
    """`project`, in two stages if it takes them."""
    if task.layers is None or task.ts is not None:
        return projection.project(_over_a_cycle(task), goal, cover)
    undelayed, goal = _undelayed(task), goal._replace(tol=goal.tol / 2)
    if undelayed is None:
        return projection.project(_last_delay(task, task.start), goal, cover)
    earlier = cover._replace(states=cover.states and cover.states.before)
    before, rested = projection.project(undelayed, goal, earlier)
    later = _last_delay(task, _as_start(task.kinetics, *_sample(rested)))
    states, found = projection.project(later, goal, cover._replace(seeds=None))
    return dataclasses.replace(states, before=before), _after(rested, found)


def solve_cell(task: Task, states: Truncation, goal: Goal) -> Projection:
    """`solve`, likewise."""
    if task.layers is None or task.ts is not None:
        return solution.solve(_over_a_cycle(task), states, goal)
    undelayed, goal = _undelayed(task), goal._replace(tol=goal.tol / 2)
    if undelayed is None or states.before is None:
        return solution.solve(_last_delay(task, task.start), states, goal)
    rested = solution.solve(undelayed, states.before, goal)
    later = _last_delay(task, _as_start(task.kinetics, *_sample(rested)))
    return _after(rested, solution.solve(later, states, goal))


def _over_a_cycle(task: Task) -> Task:
    if task.cycling is None:
        return task
    return dataclasses.replace(task, ts=_longest(task.cycling, task.kinetics))


@functools.partial(jit, static_argnums=0)
def _longest(cycling: Cycling, kinetics: Kinetics) -> Float[Array, "1"]:
    # Values that make no cycle are reported with the others, as the solve starts.
    return jnp.nan_to_num(span_of(cycling.cycle(kinetics)).longest[None], nan=-1.0)


def _undelayed(task: Task) -> Task | None:
    """With every step completed at once. None if nothing then happens."""
    assert task.layers is not None
    if all(waits := task.layers.waits):
        return None
    transitions = task.transitions.only(tuple(not x for x in waits))
    return dataclasses.replace(task, transitions=transitions, layers=None)


def _last_delay(task: Task, start: Population) -> Task:
    assert task.layers is not None
    layers = dataclasses.replace(task.layers, resting=True)
    return dataclasses.replace(task, ts=np.zeros(1), start=start, layers=layers)


def _sample(found: Projection) -> tuple[Array, Array]:
    return found.chain.counts, found.solved.probabilities


@jit
def _as_start(
    kinetics: Kinetics, counts: Float[Array, "states species"], p: Float[Array, "1 states"]
) -> Population:
    structure = kinetics.structure
    units = [structure.unit_of(name).concentration for name in structure.species]
    scale = stack_values(units, kinetics.scope(kinetics.at_start)) / kinetics.molecules_per_unit
    values = counts * scale
    moments = jnp.where(structure.whole, p[0] @ values, values[0]), jnp.zeros((len(scale),) * 2)
    return Population(Equilibrated(structure.species, moments, (values, p[0])), {})


def _after(rested: Projection, found: Projection) -> Projection:
    error, status = _summed(rested.error, found.error, rested.status, found.status)
    return found._replace(error=error, status=status)


@jit
def _summed(first: Array, second: Array, *statuses: Array) -> tuple[Array, Array]:
    return first + second, first_failure(*statuses)
