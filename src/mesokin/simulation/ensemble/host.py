"""An ensemble of concrete values on the CPU, where the host shares memory with compiled code.

NumPy sets up each block and reads its records, so there is little to compile. That little depends
on neither the number of runs nor that of output times, which only say how much of a block is used.
"""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from mesokin.errors import SolveError
from mesokin.network.kinetics import Kinetics
from mesokin.numerics.compiled import jit
from mesokin.numerics.padding import padded, rounded_up
from mesokin.process.driver import SliceReport, Visible
from mesokin.process.population import Population
from mesokin.process.status import Status, raise_if_concrete
from mesokin.results.readouts import Readouts
from mesokin.results.units import Units
from mesokin.simulation.engine import block as blocks
from mesokin.simulation.engine import progress
from mesokin.simulation.engine.block import Block
from mesokin.simulation.engine.model import MOST_MOLECULES
from mesokin.simulation.engine.plan import BlockPlan, Chunk
from mesokin.simulation.engine.records import Records
from mesokin.simulation.ensemble import keep
from mesokin.simulation.ensemble.chunking import Chunking, first_budget
from mesokin.simulation.ensemble.keep import Kept
from mesokin.simulation.ensemble.parts import Outcome, Part, gather
from mesokin.simulation.ensemble.problem import EnsembleProblem, Runs, draw_runs, require_molecules
from mesokin.simulation.ensemble.run import jit_slice

# The output times are padded to at least so many.
_FEWEST_TIMES = 1024
# Formulas are computed from about so many counts at a time, which then stay in the cache.
_COUNTS_AT_ONCE = 2**15
# The memory for records is kept for the next block, unless it is more than this.
_MOST_SPARE_BYTES = 2**25


def run_on_host(
    driver: Visible, chunking: Chunking, kept: Kept, problem: EnsembleProblem
) -> Outcome:
    """The numbers of `run_traced`, from all cores."""
    plan, ts, times = chunking.plan, problem.ts, len(problem.ts)
    problem = problem._replace(ts=padded(ts, rounded_up(times, _FEWEST_TIMES)))
    differ = problem.runs_differ
    # Runs that all start alike are drawn once, by a program that serves blocks of any shape.
    lanes, depth = (plan.lanes, plan.depth) if differ else (1, 1)
    drawn = BlockPlan(plan.layout, plan.method, lanes, depth, recorded=())

    def draw(first: np.int64, size: np.int64) -> tuple[Runs, Units, Readouts]:
        found = _draw(drawn, kept, _own_part(problem, first, drawn.capacity), first, size)
        raise_if_concrete(found[0].chunk.status, ())
        return found

    common, units, readouts = draw(*chunking.span(np.int64(0)))
    if not differ:
        require_molecules(plan.layout, np.asarray(common.molecules))

    def work(number: np.int64) -> Part:
        first, size = chunking.span(number)
        runs = draw(first, size)[0] if differ and number else common
        chunk = runs.chunk._replace(first=first, size=size, ts=problem.ts, times=np.int64(times))
        room = _room(plan, chunk)
        advance = functools.partial(_advance, plan, chunk)
        block = driver.run_to_end(advance, room.idle_block(), first_budget(plan))
        part = _finish(chunking, kept, runs._replace(chunk=chunk), block)
        room.take_back(block.records)
        return part

    whole, _ = gather(driver, chunking, kept, work, chunking.chunks)
    inputs = {name: np.asarray(x)[:times] for name, x in readouts.clock.items() if name != "t"}
    ts, found, inputs = jax.device_put((ts.copy(), whole.kept, inputs))
    readouts = Readouts(readouts.structure, {"t": ts, **inputs}, {}, readouts.constants)
    return Outcome(ts, found, common.chunk.status, units, readouts)


def _own_part(problem: EnsembleProblem, first: np.int64, capacity: int) -> EnsembleProblem:
    """With arrays for `vary=` that hold the values of one block, from run `first` on."""

    def own(source: Any) -> Any:
        is_array = isinstance(source, jax.Array | np.ndarray)
        return padded(np.asarray(source)[first:], capacity) if is_array else source

    vary = {name: own(source) for name, source in problem.start.vary.items()}
    return problem._replace(start=Population(problem.start.start, vary)) if vary else problem


@functools.partial(jit, static_argnums=(0, 1))
def _draw(
    plan: BlockPlan, kept: Kept, problem: EnsembleProblem, first: Array, size: Array
) -> tuple[Runs, Units, Readouts]:
    runs = draw_runs(plan, problem, first, size, listed_from=first)
    # The host has these already.
    chunk = runs.chunk._replace(first=None, size=None, ts=None, times=None)
    own = None if chunk.model.varied else runs.kinetics
    return runs._replace(chunk=chunk, log_density=None), *keep.describe(kept, problem, own)


class _Room:
    """What blocks of one shape start from. Fresh memory for records would outlast a short run."""

    def __init__(self, plan: BlockPlan, chunk: Chunk) -> None:
        shapes = jax.eval_shape(functools.partial(blocks.begin, plan), chunk)
        self._idle, self._shapes = jax.device_put(blocks.idle(plan, shapes)), shapes.records

    def idle_block(self) -> Block:
        records = _spare_records.pop(self, None)
        records = records or jax.tree.map(lambda x: np.empty(x.shape), self._shapes)
        return self._idle._replace(records=records)

    def take_back(self, records: Records) -> None:
        _spare_records.clear()
        if sum(x.nbytes for x in records if x is not None) <= _MOST_SPARE_BYTES:
            _spare_records[self] = records


_spare_records: dict[_Room, Records] = {}


def _room(plan: BlockPlan, chunk: Chunk) -> _Room:
    leaves, definition = jax.tree.flatten(chunk)
    return _room_for(plan, definition, tuple((x.shape, x.dtype) for x in leaves))


@functools.lru_cache(maxsize=16)
def _room_for(plan: BlockPlan, definition: Any, kinds: tuple) -> _Room:
    return _Room(plan, definition.unflatten(jax.ShapeDtypeStruct(*kind) for kind in kinds))


def _advance(plan: BlockPlan, chunk: Chunk, block: Block, budget: Any) -> tuple[Block, SliceReport]:
    """`progress.advance`, which compiles its audit only once that could find something."""
    block = _work(plan, chunk, block._replace(records=None), block.records, budget)
    seen = block._replace(busy=np.asarray(block.busy), status=np.asarray(block.status))
    if not blocks.unfinished(seen):
        return block, SliceReport(False, chunk.size, seen.status)
    seen = seen._replace(run=np.asarray(block.run), lanes=jax.tree.map(np.asarray, block.lanes))
    chunk = chunk._replace(counts=np.asarray(chunk.counts))
    if plan.method.fires_singly and progress.past_opening(chunk, seen).any():
        seen = seen._replace(status=np.array(_audit(chunk, block)))
    return block, progress.report(plan, chunk, seen)


@functools.partial(jit_slice, static_argnums=0, donate_argnums=3)
def _work(plan: BlockPlan, chunk: Chunk, block: Block, records: Records, budget: Array) -> Block:
    return blocks.work(plan, chunk, block._replace(records=records), budget)


_audit = jit(progress.audit)


def _finish(chunking: Chunking, kept: Kept, runs: Runs, block: Block) -> Part:
    """A short last chunk is as long as the others, with arbitrary numbers for the runs it lacks."""
    plan, size, times = chunking.plan, chunking.size, runs.chunk.times
    counts, parameters, _ = jax.tree.map(np.asarray, block.records).by_run(size, times)
    own = counts[: runs.chunk.size]
    if (own >= MOST_MOLECULES).any() and blocks.overflows(plan, own):
        raise SolveError(Status.OVERFLOW.message, Status.OVERFLOW.cause)
    values, firings = _values(plan, kept, runs, counts, parameters), np.asarray(block.firings)
    if kept.streamed is None:
        varied = jax.tree.map(np.asarray, runs.kinetics) if kept.varied else runs.kinetics
        found = keep.paths_of(kept, varied, values, parameters.copy(), None, firings)
        found = jax.tree.map(lambda x: x[:size], found)
    else:
        with np.errstate(all="ignore"):
            found = keep.sums_of(kept, values[: len(own)], None, firings[: len(own)])
    diagnostics = jax.tree.map(lambda x: np.asarray(x)[..., :times], block.diagnostics)
    return Part(found, diagnostics, np.int32(Status.OK))


def _values(
    plan: BlockPlan, kept: Kept, runs: Runs, counts: np.ndarray, parameters: np.ndarray
) -> Float[np.ndarray, "runs times names"]:
    size, times, width = counts.shape
    if keep.are_recorded(plan.layout.structure, kept):
        volume, relative = map(np.asarray, (runs.kinetics.volume, runs.kinetics.relative_volumes))
        sizes = (volume[..., None] * relative)[..., None, plan.recorded_places]
        # NumPy is slow to broadcast along all but a short last axis.
        sizes = np.repeat(sizes[:size], times, axis=-2)
        with np.errstate(all="ignore"):
            return counts / sizes
    rows = size * times
    at_once = rounded_up(_COUNTS_AT_ONCE // max(width, len(kept.names)))
    run, output = np.divmod(np.arange(rows), times)
    columns = (run, *(x.reshape(rows, x.shape[2]) for x in (counts, parameters)))
    columns += (np.asarray(runs.chunk.ts)[output],)
    read = functools.partial(_read, plan.recorded, kept, runs.chunk.model.varied, runs.kinetics)
    values = np.empty((rows, len(kept.names)))
    for first in range(0, rows, at_once):
        piece = [x[first : first + at_once] for x in columns]
        piece = [x if len(x) == at_once else padded(x, at_once) for x in piece]
        values[first : first + at_once] = np.asarray(read(*piece))[: rows - first]
    return values.reshape(size, times, -1)


@functools.partial(jit, static_argnums=(0, 1, 2))
def _read(
    recorded: tuple[int, ...], kept: Kept, varied: bool, kinetics: Kinetics, *columns: Array
) -> Float[Array, "rows names"]:
    def row(run: Array, *record: Array) -> Array:
        own = jax.tree.map(lambda x: x[run], kinetics) if varied else kinetics
        return keep.read(recorded, kept, own, *record)

    return jax.vmap(row)(*columns)
