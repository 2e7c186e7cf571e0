"""Chunks of runs driven to their end: from Python on all cores or devices, or in one traced loop.

Both ways run the same step on the same streams, so they give the same numbers.
"""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from mesokin.errors import SolveError
from mesokin.results.status import Status
from mesokin.results.summary import Tally, merge
from mesokin.simulation import block as blocks
from mesokin.simulation.block import Block, Plan
from mesokin.simulation.gradient import run_chunk
from mesokin.simulation.keep import Kept, Paths, condense
from mesokin.simulation.progress import Progress
from mesokin.simulation.runs import Problem, Runs, prepare
from mesokin.simulation.schedule import Schedule

# Compiled code cannot be interrupted, so it is given work in slices of about this many seconds.
_SLICE = 0.1
_EACH, _SAME = PartitionSpec("chunks"), PartitionSpec()


@eqx.filter_jit
def run_traced(
    schedule: Schedule, kept: Kept, problem: Problem
) -> tuple[Paths | Tally, Int[Array, ""]]:
    """All chunks in turn, as one computation that transforms can see into."""
    plan = schedule.plan

    def one(span: tuple[Array, Array]) -> tuple[Any, Array]:
        runs = prepare(plan, problem, *span)
        outcome = run_chunk(plan, runs.chunk, runs.molecules)
        return condense(plan, kept, runs, outcome), outcome.status

    firsts, sizes = map(jnp.array, zip(*map(schedule.span, range(schedule.chunks)), strict=True))
    if kept.streamed is None:
        parts, statuses = lax.map(one, (firsts, sizes))
        join = lambda x: x[:, : schedule.size].reshape(-1, *x.shape[2:])[: schedule.n]  # noqa: E731
        return jax.tree.map(join, parts), statuses.max()

    # Recomputing a chunk for its gradient keeps memory from growing with the number of runs.
    @jax.checkpoint
    def add(total: Tally, span: tuple[Array, Array]) -> tuple[Tally, Array]:
        part, status = one(span)
        return merge(total, part), status

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, (firsts[0], sizes[0]))[0])
    total, statuses = lax.scan(add, empty, (firsts, sizes))
    return total, statuses.max()


def run_concrete(
    schedule: Schedule, kept: Kept, problem: Problem, progress: Progress
) -> Paths | Tally:
    """All chunks, with a progress bar and a clean Ctrl-C. A failure raises."""
    stored = schedule.n if kept.streamed is None else 0
    values = _aligned_empty((stored, len(problem.ts), len(kept.names)))
    firings = np.empty(stored, np.int64)

    def store(chunk: int, part: Any) -> Tally | None:
        if kept.streamed is not None:
            return part
        first, size = schedule.span(chunk)
        values[first : first + size] = np.asarray(part.values)[:size]
        firings[first : first + size] = np.asarray(part.firings)[:size]

    run = _on_devices if jax.device_count() > 1 else _on_threads
    # Merging in the order of the chunks keeps the sums the same whichever finishes first.
    total = None
    for part in run(schedule, kept, problem, progress, store):
        total = part if total is None or part is None else _merge(total, part)
    return total or Paths(jax.device_put(values), None, jax.device_put(firings))


_merge = jax.jit(merge)


def _aligned_empty(shape: tuple[int, ...]) -> np.ndarray:
    """An array that JAX can adopt on a CPU without copying it."""
    size = int(np.prod(shape))
    spare = np.empty(size + 8)
    return spare[-spare.ctypes.data % 64 // 8 :][:size].reshape(shape)


def _begin(plan: Plan, problem: Problem, first: Array, size: Array) -> tuple[Runs, Block]:
    runs = prepare(plan, problem, first, size)
    return runs, blocks.begin(plan, runs.chunk)


def _advance(plan: Plan, runs: Runs, block: Block, budget: Array) -> tuple[Block, Array]:
    """The block after a slice of work, and its report: whether to go on, runs done, status."""
    block = blocks.advance(plan, runs.chunk, block, budget)
    going, done = blocks.unfinished(runs.chunk, block), blocks.progress(plan, runs.chunk, block)
    return block, jnp.array([going, done, block.status], float)


def _finish(plan: Plan, kept: Kept, runs: Runs, block: Block) -> tuple[Any, Array]:
    outcome = blocks.outcome(plan, runs.chunk, block)
    part = condense(plan, kept, runs, outcome)
    return part._replace(log_weight=None) if isinstance(part, Paths) else part, outcome.status


@functools.lru_cache(maxsize=64)
def _compiled(plan: Plan, kept: Kept, mesh: Mesh | None) -> tuple[Callable, Callable, Callable]:
    """`_begin`, `_advance` and `_finish`; with a mesh, for one chunk on each of its devices."""
    begin, advance = functools.partial(_begin, plan), functools.partial(_advance, plan)
    finish = functools.partial(_finish, plan, kept)
    if mesh is None:
        return jax.jit(begin), jax.jit(advance, donate_argnums=1), jax.jit(finish)
    each, same = NamedSharding(mesh, _EACH), NamedSharding(mesh, _SAME)
    # Reports and results go to every host, so that all take the same decisions.
    advance = _sharded(mesh, advance, _EACH, _EACH, _SAME)
    return (
        jax.jit(_sharded(mesh, begin, _SAME, _EACH, _EACH)),
        jax.jit(advance, donate_argnums=1, out_shardings=(each, same)),
        jax.jit(_sharded(mesh, finish, _EACH, _EACH), out_shardings=same),
    )


def _sharded(mesh: Mesh, function: Callable, *specs: PartitionSpec) -> Callable:
    """`function` on every device. What differs between them has a first axis of devices."""

    def local(*args: Any) -> Any:
        pairs = zip(args, specs, strict=True)
        own = (jax.tree.map(lambda x: x[0], arg) if spec == _EACH else arg for arg, spec in pairs)
        return jax.tree.map(lambda x: x[None], function(*own))

    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=_EACH, check_vma=False)


def _work(
    stages: tuple[Callable, Callable, Callable],
    problem: Problem,
    span: tuple[Any, Any],
    report: Callable[[np.ndarray], None],
) -> Any:
    """Drive one chunk, or one on each device, to its end."""
    begin, advance, finish = stages
    runs, block = begin(problem, *span)
    budget, going = 256.0, True
    while going:
        started = time.perf_counter()
        block, state = advance(runs, block, np.int64(budget))
        going, done, status = np.asarray(state).T
        _raise_on_failure(status)
        report(done)
        going = going.any()
        # Hosts have their own clocks but must agree on the budget.
        seconds = (
            time.perf_counter() - started if jax.process_count() == 1 else _SLICE * budget / 2**14
        )
        budget = max(1.0, budget * min(8.0, _SLICE / seconds))
    part, status = finish(runs, block)
    _raise_on_failure(np.asarray(status))
    return part


def _raise_on_failure(status: np.ndarray) -> None:
    if status.any():
        raise SolveError(Status(int(status.max())).message)


class _CancelledError(Exception):
    """Another worker failed, or the user interrupted."""


def _on_threads(
    schedule: Schedule, kept: Kept, problem: Problem, progress: Progress, store: Callable
) -> Iterator[Any]:
    stages, failures = _compiled(schedule.plan, kept, None), []
    compiled = threading.Event()

    def work(chunk: int) -> Any:
        def report(done: np.ndarray) -> None:
            compiled.set()
            if failures:
                raise _CancelledError
            progress.update(chunk, float(done))

        try:
            if chunk:
                compiled.wait()  # or every thread would compile the same code
                report(np.zeros(()))
            return store(chunk, _work(stages, problem, schedule.span(chunk), report))
        except BaseException as error:
            failures.append(error)
            compiled.set()

    with ThreadPoolExecutor(schedule.workers) as pool:
        try:
            for batch in _batches(range(schedule.chunks), 64 * schedule.workers):
                for part in pool.map(work, batch):
                    if failures:
                        raise failures[0]
                    yield part
        except BaseException as error:
            failures.append(error)
            raise


def _batches(chunks: range, size: int) -> Iterator[range]:
    return (chunks[i : i + size] for i in range(0, len(chunks), size))


def _on_devices(
    schedule: Schedule, kept: Kept, problem: Problem, progress: Progress, store: Callable
) -> Iterator[Any]:
    mesh = Mesh(np.array(jax.devices()), ("chunks",))
    stages, count = _compiled(schedule.plan, kept, mesh), jax.device_count()
    everywhere = NamedSharding(mesh, _SAME)
    problem = jax.tree.map(
        lambda x: jax.make_array_from_callback(np.shape(x), everywhere, lambda _: x), problem
    )
    for first in range(0, schedule.chunks, count):
        spans = zip(*map(schedule.span, range(first, first + count)), strict=True)
        report = lambda done, first=first: progress.update(first, float(done.sum()))  # noqa: E731
        parts = jax.tree.map(
            np.asarray, _work(stages, problem, tuple(map(np.array, spans)), report)
        )
        for i in range(count):
            yield store(first + i, jax.tree.map(lambda x, i=i: x[i], parts))
