"""A filter's pass over every row of every individual."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from mesokin.filtering.filter import FilterPlan, Record
from mesokin.filtering.individuals import DataRow, Individual, individuals_of, unblocked
from mesokin.filtering.problem import FilterProblem
from mesokin.noise.stepping import Euler, FixedSteps, Substeps, steps_needed
from mesokin.numerics.compiled import filter_jit, jit
from mesokin.observation.faults import data_faults
from mesokin.process.driver import Driver, drive, drive_traced
from mesokin.process.status import Status, first_failure

# A gradient keeps the belief at every sub-step. Above this size it keeps one for each block.
_MOST_KEPT_BYTES = 2**29
# What it keeps of a row besides: the belief before its data, after them, and resampled.
_KEPT_PER_ROW = 3


class ForwardPass(NamedTuple):
    """The record of each individual and row, and whether each individual could be followed."""

    individuals: Individual
    records: Record
    statuses: Int[Array, " individuals"]


def forward_pass(plan: FilterPlan, problem: FilterProblem, steps: FixedSteps) -> ForwardPass:
    """Individuals are independent, unless they share estimated parameters."""
    if not plan.method.random:
        # A Kalman filter is over too soon to need a progress bar.
        return drive_traced(_follow_all, plan, problem, steps)
    total = len(problem.data.individuals or [None])
    return drive(_follow_all, plan, problem, steps, task="filtering", total=total)


def _follow_all(
    driver: Driver, plan: FilterPlan, problem: FilterProblem, steps: FixedSteps
) -> ForwardPass:
    individuals = individuals_of(problem, steps, not plan.method.exact)

    def follow(earlier: Any, individual: Individual) -> tuple[Any, tuple[Record, Array]]:
        def take_in(belief: Any, block: DataRow) -> tuple[Any, Record]:
            taken = _take_in(plan, problem, steps, individual, belief, block)
            driver.count(1 / len(individual.blocks.number))
            return taken

        belief, status = _begin(plan, problem, steps, individual, earlier)
        belief, records = driver.scan(take_in, belief, individual.blocks)
        return belief if problem.estimated else None, (unblocked(records, 0), status)

    if len(individuals.number) == 1:
        parts = jax.tree.map(lambda x: x[None], follow(None, _first(individuals))[1])
    elif problem.estimated:
        # A belief that has just begun hands on the prior, so the first individual is like the rest.
        prior, _ = _begin(plan, problem, steps, _first(individuals), None)
        parts = driver.scan(follow, prior, individuals)[1]
    elif plan.method.random:
        parts = driver.scan(follow, None, individuals)[1]
    else:
        parts = jax.vmap(follow, (None, 0))(None, individuals)[1]
    return ForwardPass._make((individuals, *parts))


@filter_jit
def _first(individuals: Individual) -> Individual:
    return jax.tree.map(lambda x: x[0], individuals)


def _keys(problem: FilterProblem, individual: Individual) -> PRNGKeyArray:
    key = jax.random.key(0) if problem.key is None else problem.key
    return jax.random.split(jax.random.fold_in(key, individual.number))


@filter_jit
def _begin(
    plan: FilterPlan, problem: FilterProblem, steps: FixedSteps, own: Individual, earlier: Any
) -> tuple[Any, Int[Array, ""]]:
    system, schedule = plan.system(problem, steps, own), own.schedule
    status = first_failure(
        (~system.sde.valid, Status.INVALID_VALUES),
        (schedule is not None and schedule.endless, Status.ENDLESS_EVENTS),
        (schedule is not None and ~schedule.complete, Status.TOO_FEW_SUBSTEPS),
    )
    return plan.method.begin(system, _keys(problem, own)[0], earlier), status


@filter_jit
def _take_in(
    plan: FilterPlan,
    problem: FilterProblem,
    steps: FixedSteps,
    own: Individual,
    belief: Any,
    block: DataRow,
) -> tuple[Any, Record]:
    system, key = plan.system(problem, steps, own), _keys(problem, own)[1]
    take_in = functools.partial(plan.method.take_in, system, key=key, smooth=plan.smooth)
    rows = len(problem.data.individuals or [None]) * own.blocks.number.size
    size = sum(x.size * x.dtype.itemsize for x in map(jnp.asarray, jax.tree.leaves(belief)))
    if size * rows * (steps.known_count + _KEPT_PER_ROW) > _MOST_KEPT_BYTES:
        take_in = jax.checkpoint(take_in)
    return take_in(belief, block)


@jit
def status_of(
    problem: FilterProblem, done: ForwardPass, steps: Substeps | Euler | None, coarse: ArrayLike
) -> Int[Array, ""]:
    """Whether a pass can be trusted, given whether its sub-steps proved too `coarse`."""
    terms, leg = done.records.log_likelihood, done.individuals.blocks.leg
    faults = data_faults(problem.observation, problem.data, problem.wiring)
    short = False
    if isinstance(steps, Euler):
        short = jnp.any(steps_needed(leg.end - leg.start, steps.dt) > (steps.count or 1))
    return first_failure(
        (jnp.array([mask.any() for mask, _ in faults]).any(), Status.INVALID_VALUES),
        done.statuses.max(),
        jnp.max(done.records.status),
        (short, Status.TOO_FEW_SUBSTEPS),
        (~jnp.all(terms < jnp.inf), Status.DIVERGED),
        (coarse, Status.TOO_FEW_SUBSTEPS),
        (jnp.any(terms == -jnp.inf), Status.IMPOSSIBLE_DATA),
    )
