"""The chunks of an ensemble as compiled code throughout: under a transform, or on accelerators."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from mesokin.numerics.compiled import filter_jit, jit
from mesokin.numerics.kernel import TAKES_ANYTHING
from mesokin.process.devices import EACH, SAME, everywhere, on_each_device, sharding
from mesokin.process.driver import SliceReport, Traced, Visible
from mesokin.process.status import first_failure, raise_if_concrete
from mesokin.simulation.controls.scored import Controls
from mesokin.simulation.engine import block as blocks
from mesokin.simulation.engine import progress
from mesokin.simulation.engine.block import Block
from mesokin.simulation.engine.gradient import run_chunk
from mesokin.simulation.engine.plan import BlockPlan
from mesokin.simulation.ensemble.chunking import Chunking, first_budget
from mesokin.simulation.ensemble.keep import Kept, Paths, condense, describe
from mesokin.simulation.ensemble.parts import Outcome, Part, gather, joined, merged, without_padding
from mesokin.simulation.ensemble.problem import EnsembleProblem, Runs, prepare
from mesokin.simulation.exact.ssa import Exact

_CPU_OPTIONS = {
    # XLA leaves half of an AVX-512 register empty unless told otherwise.
    "xla_cpu_prefer_vector_width": 512,
    # Each core has a chunk already. Splitting large operations among them too is slower than one.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
jit_slice = functools.partial(jit, compiler_options=_CPU_OPTIONS)
_describe = jit(describe, static_argnums=0)


@filter_jit
def run_traced(chunking: Chunking, kept: Kept, problem: EnsembleProblem) -> Outcome:
    """All chunks in turn, as one computation that transforms can see into."""
    plan = chunking.plan
    wanted = isinstance(plan.method, Exact) and plan.method.control_variates
    controls = Controls(kept.names, chunking.n, chunking.size, kept.at_rest) if wanted else None

    def work(chunk: Array) -> Part:
        runs = prepare(plan, problem, *chunking.span(chunk))
        finished = run_chunk(plan, runs.chunk, runs.molecules, controls)
        part = Part(condense(plan, kept, runs, finished), finished.diagnostics, finished.status)
        return without_padding(part, chunking.size)

    whole, verdict = gather(Traced(), chunking, kept, work, chunking.chunks)
    status = first_failure(whole.status, verdict)
    return Outcome(problem.ts, whole.kept, status, *describe(kept, problem))


def run_on_devices(
    driver: Visible, chunking: Chunking, kept: Kept, problem: EnsembleProblem
) -> Outcome:
    """The same numbers from one chunk on each device at a time."""
    devices, ts, described = jax.device_count(), problem.ts, _describe(kept, problem)
    begin, advance, finish = _stages(chunking.plan, kept, devices)
    problem = problem if devices == 1 else everywhere(problem)

    def in_slices(chunks: Any) -> Part:
        runs, block = begin(problem, *chunking.span(chunks))
        budget = first_budget(chunking.plan)
        block = driver.run_to_end(functools.partial(advance, runs), block, budget)
        part = jax.tree.map(np.asarray, finish(runs, block))
        raise_if_concrete(part.status.max(), ())
        return part

    def work(turn: np.int64) -> Part:
        if devices == 1:
            return without_padding(in_slices(turn), chunking.size)
        stacked = in_slices(turn * devices + np.arange(devices))
        if kept.streamed is None:
            return joined(stacked, chunking.size)
        rows = (jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(devices))
        return functools.reduce(merged, rows)

    whole, _ = gather(driver, chunking, kept, work, -(-chunking.chunks // devices))
    return Outcome(*jax.device_put((ts, whole.kept, whole.status)), *described)


@functools.lru_cache(maxsize=64)
def _stages(plan: BlockPlan, kept: Kept, devices: int) -> tuple[Callable, Callable, Callable]:
    """The compiled start, slice and end of one chunk, or of one on each of several devices."""
    plan = plan.in_turn_if_faster() if TAKES_ANYTHING else plan

    def begin(problem: EnsembleProblem, first: Array, size: Array) -> tuple[Runs, Block]:
        runs = prepare(plan, problem, first, size)
        return runs, blocks.begin(plan, runs.chunk)

    def advance(runs: Runs, block: Block, budget: Array) -> tuple[Block, SliceReport]:
        return progress.advance(plan, runs.chunk, block, budget)

    def finish(runs: Runs, block: Block) -> Part:
        finished = blocks.finish(plan, runs.chunk, block)
        part = condense(plan, kept, runs, finished)
        if isinstance(part, Paths) and not kept.population:
            # Outside a transform the weights of lineages are all the same.
            part = part._replace(log_weight=None)
        return Part(part, finished.diagnostics, finished.status)

    jit_in_place = functools.partial(jit_slice, donate_argnums=1)
    if devices == 1:
        return jit(begin), jit_in_place(advance), jit(finish)
    # Reports and results go to every host, so that all take the same decisions.
    each, same = sharding(EACH), sharding(SAME)
    return (
        jit(on_each_device(begin, SAME, EACH, EACH)),
        jit_in_place(on_each_device(advance, EACH, EACH, SAME), out_shardings=(each, same)),
        jit(on_each_device(finish, EACH, EACH), out_shardings=same),
    )
