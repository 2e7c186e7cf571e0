"""The chunks of an ensemble, handed to the driver and put together again."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mesokin.numerics.compiled import filter_jit, jit
from mesokin.process.devices import EACH, SAME, everywhere, on_each_device, sharding
from mesokin.process.driver import Driver, SliceReport, Traced, Visible
from mesokin.process.status import first_failure, raise_if_concrete
from mesokin.results.summary import PowerSums, merge
from mesokin.simulation.engine import block as blocks
from mesokin.simulation.engine.block import Block, BlockPlan
from mesokin.simulation.engine.gradient import run_chunk
from mesokin.simulation.ensemble.chunking import Chunking
from mesokin.simulation.ensemble.keep import Kept, Paths, condense
from mesokin.simulation.ensemble.problem import EnsembleProblem, Runs, prepare

# So many steps take under a tenth of a second even on a large network.
_FIRST_BUDGET = 256
_CPU_OPTIONS = {
    # XLA leaves half of an AVX-512 register empty unless told otherwise.
    "xla_cpu_prefer_vector_width": 512,
    # Each core has a chunk already. Splitting large operations among them too is slower than one.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


class _Part(NamedTuple):
    """What some runs leave. `diagnostics` are the simulator's, summed over the runs."""

    kept: Any
    diagnostics: Any
    status: Int[Array, ""]


@filter_jit
def run_traced(
    chunking: Chunking, kept: Kept, problem: EnsembleProblem
) -> tuple[Paths | PowerSums, Int[Array, ""]]:
    """All chunks in turn, as one computation that transforms can see into."""
    plan = chunking.plan

    def work(chunk: Array) -> _Part:
        runs = prepare(plan, problem, *chunking.span(chunk))
        finished = run_chunk(plan, runs.chunk, runs.molecules)
        part = _Part(condense(plan, kept, runs, finished), finished.diagnostics, finished.status)
        return _without_padding(part, chunking.size)

    return _gather(Traced(), chunking, kept, work, chunking.chunks)


def run_visibly(
    driver: Visible, chunking: Chunking, kept: Kept, problem: EnsembleProblem
) -> tuple[Paths | PowerSums, Int[Array, ""]]:
    """The same numbers from all cores, or from one chunk on each device at a time."""
    devices = jax.device_count()
    begin, advance, finish = _stages(chunking.plan, kept, devices)
    problem = problem if devices == 1 else everywhere(problem)

    def in_slices(chunks: Any) -> _Part:
        runs, block = begin(problem, *chunking.span(chunks))
        block = driver.run_to_end(functools.partial(advance, runs), block, _FIRST_BUDGET)
        part = jax.tree.map(np.asarray, finish(runs, block))
        raise_if_concrete(part.status.max(), ())
        return part

    def work(turn: np.int64) -> _Part:
        if devices == 1:
            return _without_padding(in_slices(turn), chunking.size)
        stacked = in_slices(turn * devices + np.arange(devices))
        if kept.streamed is None:
            return _joined(stacked, chunking.size)
        rows = (jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(devices))
        return functools.reduce(_merged, rows)

    return jax.device_put(_gather(driver, chunking, kept, work, -(-chunking.chunks // devices)))


def _gather(
    driver: Driver, chunking: Chunking, kept: Kept, work: Callable[[Any], _Part], parts: int
) -> tuple[Paths | PowerSums, Int[Array, ""]]:
    if kept.streamed is None:
        whole = _without_padding(_joined(driver.map(work, parts)), chunking.n)
    else:
        whole = driver.fold(work, _merged, parts)
    verdict = chunking.plan.method.review(chunking.plan.layout.structure, whole.diagnostics)
    return whole.kept, _first_failure(whole.status, verdict)


_first_failure = jit(first_failure)


def _without_padding(part: _Part, runs: int) -> _Part:
    if isinstance(part.kept, PowerSums):
        return part
    return part._replace(kept=jax.tree.map(lambda x: x[:runs], part.kept))


def _joined(stacked: _Part, runs: int | None = None) -> _Part:
    """The first `runs` of each part in a row, by default all."""
    paths = jax.tree.map(lambda x: x[:, :runs].reshape(-1, *x.shape[2:]), stacked.kept)
    diagnostics = jax.tree.map(lambda x: x.sum(axis=0), stacked.diagnostics)
    return _Part(paths, diagnostics, stacked.status.max())


@jit
def _merged(a: _Part, b: _Part) -> _Part:
    diagnostics = jax.tree.map(jnp.add, a.diagnostics, b.diagnostics)
    return _Part(merge(a.kept, b.kept), diagnostics, jnp.maximum(a.status, b.status))


@functools.lru_cache(maxsize=64)
def _stages(plan: BlockPlan, kept: Kept, devices: int) -> tuple[Callable, Callable, Callable]:
    """The compiled start, slice and end of one chunk, or of one on each of several devices."""

    def begin(problem: EnsembleProblem, first: Array, size: Array) -> tuple[Runs, Block]:
        runs = prepare(plan, problem, first, size)
        return runs, blocks.begin(plan, runs.chunk)

    def advance(runs: Runs, block: Block, budget: Array) -> tuple[Block, SliceReport]:
        return blocks.advance(plan, runs.chunk, block, budget)

    def finish(runs: Runs, block: Block) -> _Part:
        finished = blocks.finish(plan, runs.chunk, block)
        part = condense(plan, kept, runs, finished)
        # Outside a transform the weights are all the same.
        part = part._replace(log_weight=None) if isinstance(part, Paths) else part
        return _Part(part, finished.diagnostics, finished.status)

    jit_in_place = functools.partial(jit, donate_argnums=1, compiler_options=_CPU_OPTIONS)
    if devices == 1:
        return jit(begin), jit_in_place(advance), jit(finish)
    # Reports and results go to every host, so that all take the same decisions.
    each, same = sharding(EACH), sharding(SAME)
    return (
        jit(on_each_device(begin, SAME, EACH, EACH)),
        jit_in_place(on_each_device(advance, EACH, EACH, SAME), out_shardings=(each, same)),
        jit(on_each_device(finish, EACH, EACH), out_shardings=same),
    )
