"""An ensemble in one traced loop. It gives the numbers that the driver does."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from mesokin.numerics.compiled import filter_jit
from mesokin.process.status import first_failure
from mesokin.results.summary import Tally, merge
from mesokin.simulation.gradient import run_chunk
from mesokin.simulation.keep import Kept, Paths, condense
from mesokin.simulation.runs import Problem, prepare
from mesokin.simulation.schedule import Schedule


@filter_jit
def run_traced(
    schedule: Schedule, kept: Kept, problem: Problem
) -> tuple[Paths | Tally, Int[Array, ""]]:
    """All chunks in turn, as one computation that transforms can see into."""
    plan = schedule.plan

    def one(span: tuple[Array, Array]) -> tuple[Any, tuple[Array, Any]]:
        runs = prepare(plan, problem, *span)
        outcome = run_chunk(plan, runs.chunk, runs.molecules)
        return condense(plan, kept, runs, outcome), (outcome.status, outcome.strays)

    def verdict(statuses: Array, strays: Any) -> Array:
        strays = jax.tree.map(lambda x: x.sum(axis=0), strays)
        return first_failure(statuses.max(), plan.method.review(plan.layout.structure, strays))

    firsts, sizes = map(jnp.array, zip(*map(schedule.span, range(schedule.chunks)), strict=True))
    if kept.streamed is None:
        parts, reports = lax.map(one, (firsts, sizes))
        join = lambda x: x[:, : schedule.size].reshape(-1, *x.shape[2:])[: schedule.n]  # noqa: E731
        return jax.tree.map(join, parts), verdict(*reports)

    # Recomputing a chunk for its gradient keeps memory from growing with the number of runs.
    @jax.checkpoint
    def add(total: Tally, span: tuple[Array, Array]) -> tuple[Tally, tuple[Array, Any]]:
        part, report = one(span)
        return merge(total, part), report

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, (firsts[0], sizes[0]))[0])
    total, reports = lax.scan(add, empty, (firsts, sizes))
    return total, verdict(*reports)
