"""A forward pass with its sub-steps chosen, and the verdict on whether it can be trusted."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from mesokin.filtering.filter import FilterPlan
from mesokin.filtering.forward_pass import ForwardPass, forward_pass
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.substeps import steps_for, too_coarse
from mesokin.noise.stepping import Euler, FixedSteps, Substeps, steps_needed
from mesokin.numerics.compiled import jit
from mesokin.observation.faults import data_faults
from mesokin.process.driver import is_plain
from mesokin.process.status import Status, first_failure


class CheckedPass(NamedTuple):
    substeps: Substeps | Euler | None
    done: ForwardPass
    status: Int[Array, ""]


def checked_pass(
    plan: FilterPlan, problem: FilterProblem, given: int | Substeps | Euler | None
) -> CheckedPass:
    """Sub-steps that were `given` are tested, as those that are chosen have been."""
    steps, coarse = steps_for(plan, problem, given), False
    if isinstance(steps, Substeps) and not plan.method.random and is_plain(problem):
        # With no derivative to give, it can share the compilation of the search for sub-steps.
        done = forward_pass(plan, problem, steps.flexible())
    else:
        done = forward_pass(plan, problem, steps.fixed() if steps else FixedSteps())
    if isinstance(steps, Substeps) and given is not None:
        coarse = too_coarse(plan, problem, steps, done)
    return CheckedPass(steps, done, _status(problem, done, steps, coarse))


@jit
def _status(
    problem: FilterProblem, done: ForwardPass, steps: Substeps | Euler | None, coarse: ArrayLike
) -> Int[Array, ""]:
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
