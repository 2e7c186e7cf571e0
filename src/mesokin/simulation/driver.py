"""An ensemble with concrete values, shared out among all cores or devices."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from mesokin.numerics.compiled import jit
from mesokin.results.summary import Tally, merge
from mesokin.simulation.keep import Kept, Paths
from mesokin.simulation.progress import Progress
from mesokin.simulation.runs import Problem
from mesokin.simulation.schedule import Schedule
from mesokin.simulation.slices import SAME, stages_for, work_through


def run_concrete(
    schedule: Schedule, kept: Kept, problem: Problem, progress: Progress
) -> tuple[Paths | Tally, Any]:
    """All chunks and their strays, with a progress bar and a clean Ctrl-C. A failure raises."""
    stored = schedule.n if kept.streamed is None else 0
    values = _aligned_empty((stored, len(problem.ts), len(kept.names)))
    firings = np.empty(stored, np.int64)

    def store(chunk: int, found: tuple[Any, Any]) -> tuple[Tally | None, Any]:
        part, strays = found
        if kept.streamed is not None:
            return part, strays
        first, size = schedule.span(chunk)
        values[first : first + size] = np.asarray(part.values)[:size]
        firings[first : first + size] = np.asarray(part.firings)[:size]
        return None, strays

    run = _on_devices if jax.device_count() > 1 else _on_threads
    # Merging in the order of the chunks keeps the sums the same whichever finishes first.
    total = strays = None
    for part, more in run(schedule, kept, problem, progress, store):
        total = part if total is None or part is None else _merge(total, part)
        strays = more if strays is None else jax.tree.map(np.add, strays, more)
    return total or Paths(jax.device_put(values), None, jax.device_put(firings)), strays


_merge = jit(merge)


def _aligned_empty(shape: tuple[int, ...]) -> np.ndarray:
    """An array that JAX can adopt on a CPU without copying it."""
    size = int(np.prod(shape))
    spare = np.empty(size + 8)
    return spare[-spare.ctypes.data % 64 // 8 :][:size].reshape(shape)


class _CancelledError(Exception):
    """Another worker failed, or the user interrupted."""


def _on_threads(
    schedule: Schedule, kept: Kept, problem: Problem, progress: Progress, store: Callable
) -> Iterator[Any]:
    stages, failures = stages_for(schedule.plan, kept, None), []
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
            return store(chunk, work_through(stages, problem, schedule.span(chunk), report))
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
    stages, count = stages_for(schedule.plan, kept, mesh), jax.device_count()
    everywhere = NamedSharding(mesh, SAME)
    problem = jax.tree.map(
        lambda x: jax.make_array_from_callback(np.shape(x), everywhere, lambda _: x), problem
    )
    for first in range(0, schedule.chunks, count):
        spans = zip(*map(schedule.span, range(first, first + count)), strict=True)
        report = lambda done, first=first: progress.update(first, float(done.sum()))  # noqa: E731
        parts = jax.tree.map(
            np.asarray, work_through(stages, problem, tuple(map(np.array, spans)), report)
        )
        for i in range(count):
            yield store(first + i, jax.tree.map(lambda x, i=i: x[i], parts))
