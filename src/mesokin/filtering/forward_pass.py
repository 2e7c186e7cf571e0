"""A filter's pass over every row of every individual."""

import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from mesokin.filtering.filter import FilterPlan, Record
from mesokin.filtering.individuals import DataRow, Individual, individuals_of, unblocked
from mesokin.filtering.loops import Packed, scan_needed, scan_visibly
from mesokin.filtering.mixture import mixed_pass
from mesokin.filtering.problem import FilterProblem, runs_in_turn
from mesokin.noise.stepping import FixedSteps, steps_needed
from mesokin.numerics.compiled import filter_jit
from mesokin.numerics.tracing import is_traced
from mesokin.observation.faults import data_faults
from mesokin.process.driver import Driver, Traced, Visible, drive, drive_traced
from mesokin.process.status import Status, first_failure

# A block is how far a guide looks ahead, and how long a filter runs before Ctrl-C can stop it.
_ROWS_PER_BLOCK, _SUBSTEPS_PER_BLOCK = 32, 512
# A gradient keeps the belief at every sub-step. Above half a gigabyte it keeps one for each block.
_MOST_KEPT = 2**26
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
        return _opened(*drive_traced(_forward_pass, plan, problem, steps))
    ts = problem.data.ts
    total = None if is_traced(ts) else np.isfinite(np.atleast_2d(ts)[:, 0]).sum()
    return _opened(*drive(_forward_pass, plan, problem, steps, task="filtering", total=total))


def both_passes(
    plan: FilterPlan, problem: FilterProblem, first: FixedSteps, second: FixedSteps
) -> tuple[ForwardPass, ForwardPass]:
    """Of a Kalman filter with flexible steps, by one loop, which is compiled once."""
    individuals = _individuals(plan, problem, first)
    follow = functools.partial(_follow_all, Traced(), plan, problem, individuals=individuals)
    found = lax.map(follow, jax.tree.map(lambda *x: jnp.stack(x), first, second))
    ours, theirs = (jax.tree.map(operator.itemgetter(i), found) for i in range(2))
    return _opened(individuals, *ours), _opened(individuals, *theirs)


def _opened(individuals: Individual, records: Record | Packed, statuses: Array) -> ForwardPass:
    opened = records.opened() if isinstance(records, Packed) else records
    return ForwardPass(individuals, opened, statuses)


def _forward_pass(
    driver: Driver, plan: FilterPlan, problem: FilterProblem, steps: FixedSteps
) -> tuple[Individual, Record | Packed, Array]:
    individuals = _individuals(plan, problem, steps)
    return individuals, *_follow_all(driver, plan, problem, steps, individuals)


def _plain_pass(plan: FilterPlan, problem: FilterProblem, steps: FixedSteps) -> ForwardPass:
    return _opened(*_forward_pass(Traced(), plan, problem, steps))


def _individuals(plan: FilterPlan, problem: FilterProblem, steps: FixedSteps) -> Individual:
    size, longest = len(problem.states) + len(problem.estimated), None
    if plan.method.random or _keeps_too_much(size + size**2, problem, steps):
        longest = min(_ROWS_PER_BLOCK, max(1, _SUBSTEPS_PER_BLOCK // steps.count))
    return individuals_of(problem, steps, not plan.method.exact, longest)


def _follow_all(
    driver: Driver,
    plan: FilterPlan,
    problem: FilterProblem,
    steps: FixedSteps,
    individuals: Individual,
) -> tuple[Record | Packed, Int[Array, " individuals"]]:
    if problem.mixes(plan.method.exact):
        return mixed_pass(_plain_pass, plan, problem, steps, individuals)

    def follow(earlier: Any, individual: Individual) -> tuple[Any, tuple[Record | Packed, Array]]:
        belief, status = _begin(plan, problem, steps, individual, earlier)
        belief, records = _over_blocks(driver, plan, problem, steps, individual, belief)
        return belief if problem.estimated else None, (unblocked(records, 0), status)

    if len(individuals.number) == 1:
        return jax.tree.map(lambda x: x[None], follow(None, _first(individuals))[1])
    if not (problem.estimated or plan.method.random or runs_in_turn(len(problem.states))):
        return jax.vmap(follow, (None, 0))(None, individuals)[1]
    prior = None
    if problem.estimated:
        # A belief that has just begun hands on the prior, so the first individual is like the rest.
        prior, _ = _begin(plan, problem, steps, _first(individuals), None)
    if isinstance(driver, Visible):
        spare = np.asarray(individuals.blocks.spare)[:, 0, 0]
        return scan_visibly(driver, follow, prior, individuals, spare)[1]
    spare = individuals.blocks.spare[:, 0, 0]
    return scan_needed(steps, follow, prior, individuals, spare)[1]


def _over_blocks(
    driver: Driver,
    plan: FilterPlan,
    problem: FilterProblem,
    steps: FixedSteps,
    own: Individual,
    belief: Any,
) -> tuple[Any, Record | Packed]:
    take_in = functools.partial(_take_in, plan, problem, steps, own)
    if not isinstance(driver, Visible):
        return lax.scan(take_in, belief, own.blocks)
    spare = np.asarray(own.blocks.spare)[:, 0]

    def counted(belief: Any, block: DataRow) -> tuple[Any, Record | Packed]:
        taken = take_in(belief, block)
        driver.count(1 / max(1, np.count_nonzero(~spare)))
        return taken

    return scan_visibly(driver, counted, belief, own.blocks, spare)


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
    belief = plan.method.begin(system, _keys(problem, own)[0], earlier)
    # With weak types the first block would have a compilation of its own.
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), belief), status


@filter_jit
def _take_in(
    plan: FilterPlan,
    problem: FilterProblem,
    steps: FixedSteps,
    own: Individual,
    belief: Any,
    block: DataRow,
) -> tuple[Any, Record | Packed]:
    system, key = plan.system(problem, steps, own), _keys(problem, own)[1]
    take_in = functools.partial(plan.method.take_in, system, key=key, keep=plan.keep)
    if _keeps_too_much(sum(map(np.size, jax.tree.leaves(belief))), problem, steps):
        take_in = jax.checkpoint(take_in)
    return take_in(belief, block)


def _keeps_too_much(numbers: int, problem: FilterProblem, steps: FixedSteps) -> bool:
    """Whether a gradient had better recompute each block, given the `numbers` in a belief."""
    *individuals, times = problem.data.ts.shape
    rows = math.prod(individuals) * (times + (steps.room or 0))
    return steps.reversible and numbers * rows * (steps.count + _KEPT_PER_ROW) > _MOST_KEPT


def status_of(
    problem: FilterProblem, done: ForwardPass, steps: FixedSteps, coarse: ArrayLike
) -> Int[Array, ""]:
    """Whether a pass can be trusted, given whether its sub-steps proved too `coarse`."""
    terms, leg = done.records.log_likelihood, done.individuals.blocks.leg
    faults = data_faults(problem.observation, problem.data, problem.wiring)
    unusable = functools.reduce(operator.or_, (mask for mask, _ in faults))
    short = False
    if steps.dt is not None:
        short = jnp.any(steps_needed(leg.end - leg.start, steps.dt) > steps.count)
    # The likelihood's own sum tells whether some term is not a number, and whether one is −∞.
    total = terms.sum(axis=1).sum()
    return first_failure(
        (unusable.any(), Status.INVALID_VALUES),
        done.statuses.max(),
        Status.OK if done.records.status is None else jnp.max(done.records.status),
        (short, Status.TOO_FEW_SUBSTEPS),
        (~(total < jnp.inf), Status.DIVERGED),
        (coarse, Status.TOO_FEW_SUBSTEPS),
        (total == -jnp.inf, Status.IMPOSSIBLE_DATA),
    )
