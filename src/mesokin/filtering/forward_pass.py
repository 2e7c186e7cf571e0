"""A filter's pass over every row of every individual."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mesokin.filtering.filter import Filter, Record
from mesokin.filtering.kalman import EKF
from mesokin.filtering.particle.cloud import ParticleFilter
from mesokin.filtering.particle.jump import JumpFilter
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.rows import Row, break_times, build_rows
from mesokin.filtering.split import Split
from mesokin.filtering.stepping import Stepper
from mesokin.filtering.system import System
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.numerics.compiled import filter_jit
from mesokin.process.driver import progress_bar

# A gradient keeps the belief at every sub-step. Above this size it keeps one for each block.
_MOST_KEPT_BYTES = 2**29
_ROWS_PER_BLOCK = 32
_SUBSTEPS_PER_BLOCK = 512


class Plan(NamedTuple):
    """The choices that shape a sweep. `split` and `rough` are as in `System`."""

    method: Filter
    split: Split
    rough: bool = False
    smooth: bool = False


class Course(NamedTuple):
    """One individual: its data, its rows in blocks, and which of the rows are the data's times."""

    number: Int[Array, "*individuals"]
    ts: Float[Array, "*individuals times"]
    columns: Named
    blocks: Row
    places: Int[Array, "*individuals times"]

    @property
    def rows(self) -> Row:
        return _joined(self.blocks, self.number.ndim)


class Sweep(NamedTuple):
    """The record of each individual and row. A smoother's moments replace the history."""

    courses: Course
    records: Record
    valid: Bool[Array, " individuals"]


def _joined(blocks: Any, axis: int = 0) -> Any:
    def join(x: Array) -> Array:
        return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])

    return jax.tree.map(join, blocks)


def system_of(plan: Plan, problem: FilterProblem, course: Course) -> System:
    fast = tuple(plan.method.fast) if isinstance(plan.method, EKF) else ()
    return System.of(problem, course.ts, course.columns, plan.split, fast, plan.rough)


@filter_jit
def _courses(plan: Plan, problem: FilterProblem, stepper: Stepper) -> Course:
    data, wiring, model = problem.data, problem.wiring, problem.model
    breaks = jnp.zeros(0)
    if isinstance(model, Network) and not isinstance(plan.method, JumpFilter):
        breaks = break_times(model.kinetics())
    count = data.ts.shape[-1] + len(breaks)
    substeps = stepper.count if isinstance(stepper.count, int) else 1
    longest = min(_ROWS_PER_BLOCK, max(1, _SUBSTEPS_PER_BLOCK // substeps))
    block = -(-count // -(-count // longest))

    def one(number: Array, ts: Array, columns: Named) -> Course:
        measured = columns.select(wiring.measured).array
        covariates = columns.select([column for _, column in wiring.covariates]).array
        rows, places = build_rows(ts, measured, covariates, breaks, block)
        blocks = jax.tree.map(lambda x: x.reshape(len(x) // block, block, *x.shape[1:]), rows)
        return Course(number, ts, columns, blocks, places)

    ts = jnp.atleast_2d(data.ts)
    columns = data.values.like(data.values.array.reshape(*ts.shape, -1))
    return jax.vmap(one)(jnp.arange(len(ts)), ts, columns)


def _keys(problem: FilterProblem, course: Course) -> PRNGKeyArray:
    key = jax.random.key(0) if problem.key is None else problem.key
    return jax.random.split(jax.random.fold_in(key, course.number))


@filter_jit
def _begin(
    plan: Plan, problem: FilterProblem, stepper: Stepper, course: Course, earlier: Any
) -> Any:
    system = system_of(plan, problem, course)
    belief = plan.method.begin(system, stepper, _keys(problem, course)[0], earlier)
    return belief, system.dynamics.valid


@filter_jit
def _advance(
    plan: Plan, problem: FilterProblem, stepper: Stepper, course: Course, belief: Any, block: Row
) -> tuple[Any, Record]:
    system, key = system_of(plan, problem, course), _keys(problem, course)[1]
    return plan.method.advance(system, stepper, belief, block, key, plan.smooth)


def _individual(
    plan: Plan, problem: FilterProblem, stepper: Stepper, earlier: Any, course: Course
) -> tuple[Any, tuple[Record, Array]]:
    belief, valid = _begin(plan, problem, stepper, course, earlier)
    advance = functools.partial(_advance, plan, problem, stepper, course)
    substeps = stepper.count if isinstance(stepper.count, int) else 1
    individuals = len(problem.data.individuals or [None])
    size = individuals * sum(8 * x.size for x in jax.tree.leaves(belief))
    if size * (substeps + 3) * course.blocks.end.size > _MOST_KEPT_BYTES:
        advance = jax.checkpoint(advance)
    belief, records = lax.scan(advance, belief, course.blocks)
    records = _joined(records)
    if plan.smooth:
        moments = plan.method.smooth(system_of(plan, problem, course), records.history, course.rows)
        records = records._replace(history=moments)
    return belief, (records, valid)


@filter_jit
def sweep(plan: Plan, problem: FilterProblem, stepper: Stepper) -> Sweep:
    """As one computation. Individuals are independent, unless they share estimated parameters."""
    courses = _courses(plan, problem, stepper)
    individual = functools.partial(_individual, plan, problem, stepper)
    first = jax.tree.map(lambda x: x[0], courses)
    if len(courses.number) == 1:
        parts = jax.tree.map(lambda x: x[None], individual(None, first)[1])
    elif problem.estimated:
        # A belief that has just begun hands on the prior, so the first individual is like the rest.
        parts = lax.scan(individual, _begin(plan, problem, stepper, first, None)[0], courses)[1]
    elif isinstance(plan.method, ParticleFilter):
        parts = lax.map(lambda course: individual(None, course)[1], courses)
    else:
        parts = jax.vmap(lambda course: individual(None, course)[1])(courses)
    return Sweep._make((courses, *parts))


def sweep_visibly(plan: Plan, problem: FilterProblem, stepper: Stepper) -> Sweep:
    """The same numbers from a Python loop over blocks, with a progress bar and a clean Ctrl-C."""
    courses = jax.device_get(_courses(plan, problem, stepper))
    shape, belief, records, valid = courses.blocks.end.shape[:2], None, [], []
    work = list(itertools.product(*map(range, shape)))
    for i, j in progress_bar("filtering", iterable=work):
        course = jax.tree.map(lambda x, i=i: x[i], courses)
        if j == 0:
            belief, ok = _begin(
                plan, problem, stepper, course, belief if problem.estimated else None
            )
            valid.append(ok)
        block = jax.tree.map(lambda x, j=j: x[j], course.blocks)
        belief, record = _advance(plan, problem, stepper, course, belief, block)
        records.append(jax.device_get(record))
    stacked = jax.tree.map(lambda *x: np.reshape(x, (*shape, *x[0].shape)), *records)
    return Sweep(courses, _joined(stacked, 1), np.array(valid))  # pyright: ignore[reportArgumentType]
