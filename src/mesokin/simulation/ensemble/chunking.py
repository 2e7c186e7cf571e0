"""How an ensemble is cut into chunks to suit the device, and whether it fits in memory."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax

from mesokin.errors import ModelError
from mesokin.numerics.kernel import TAKES_ANYTHING
from mesokin.numerics.padding import rounded_up
from mesokin.process.devices import available_memory, platform
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.plan import BlockPlan
from mesokin.simulation.engine.simulator import Simulator
from mesokin.simulation.ensemble.keep import Kept, recorded_species

# The lanes of a block, and the runs from which that many are fastest, though some stay empty.
# Few widths keep recompilation rare. The widest is no power of two, since rows of counts that far
# apart would all compete for the same few cache sets.
_CPU_WIDTHS = {1: 1, 8: 3, 64: 22, 264: 189}
# Within one kernel few lanes are as fast as many, so one width serves all but the smallest
# ensembles. The shortest steps need more of them to make up for the cost of a service.
_KERNEL_WIDTHS, _SHORT_STEP_WIDTHS = {1: 1, 32: 5}, {1: 1, 64: 5}
# The reactions of a short step, and of one so long that 32 lanes are slow for a handful of runs.
_SHORT_STEP, _LONG_STEP = 8, 32
# The records of a chunk, of which each core holds one; and the tables that should stay in cache.
_CPU_CHUNK_BYTES, _CPU_TABLE_BYTES = 2**27, 2**25
# The queues of delayed steps in a block, of which only a small part is in use at a time.
_CPU_QUEUE_BYTES = 2**28
# So many runs in turn even out the lanes' work, and leave enough chunks to even out the cores'.
_CPU_DEPTH = 16
# A block of the host has at least this much room for records, so that most ensembles fit one shape.
# It has less where an older XLA copies them into and out of its kernel.
_HOST_RECORD_BYTES, _COPIED_RECORD_BYTES = 2**23, 2**21
# The runs that it takes, to share the cost of setting it up, and the most for one lane.
_HOST_RUNS, _HOST_DEPTH = 4096, 256
# If runs differ, all that a block has room for are drawn: at most so many values.
_HOST_DRAWS = 2**16
# So many steps take under a tenth of a second on any network, and so many propensities do too.
_FIRST_STEPS, _FIRST_PROPENSITIES = 256, 2**23
# A chunk that any GPU has room for, with lanes enough to fill the largest.
_GPU_CHUNK_BYTES, _GPU_LANES = 2**31, 2**20
# The steps between two services, each of which waits for the host.
_GPU_STEPS = 32
# An output may take this share of the free memory, which leaves room for the chunks under way.
_USABLE_MEMORY = 0.8
# Python itself needs more than this, and asking what is free takes longer than a small simulation.
_SURELY_FREE_BYTES = 2**24


@dataclasses.dataclass(frozen=True)
class Chunking:
    """`n` runs in `chunks` chunks of `size`, the last perhaps short."""

    plan: BlockPlan
    n: int
    chunks: int
    size: int

    def span(self, chunk: Any) -> tuple[Any, Any]:
        """The first run and the number of runs of each chunk in a NumPy or JAX array."""
        first = (chunk * self.size).clip(0, self.n)
        return first, (self.n - first).clip(0, self.size)


def cut_into_chunks(
    layout: ReactionLayout,
    method: Simulator,
    kept: Kept,
    n: int,
    times: int,
    workers: int,
    widths: Mapping[int, int] = _CPU_WIDTHS,
) -> Chunking:
    """A CPU gets blocks that stay in its cache; a GPU gets as much of the ensemble as fits."""
    structure, share = layout.structure, -(-n // workers)
    recorded = recorded_species(structure, kept)
    record_bytes = 8 * (times * (len(recorded) + len(kept.names) + 1) + len(structure.species))
    lane_bytes = 16 * len(layout.tabled) + 32 * len(structure.species)
    queue_bytes = 8 * layout.room * len(structure.steps)
    if platform() == "cpu":
        most = min(_CPU_CHUNK_BYTES // record_bytes, _CPU_TABLE_BYTES // lane_bytes)
        most = min(most, _CPU_QUEUE_BYTES // max(queue_bytes, 1))
        suited = (width for width, least_runs in widths.items() if share >= least_runs)
        lanes = max(width for width in suited if width <= max(most, 1))
        deepest = max(1, min(_CPU_DEPTH, _CPU_CHUNK_BYTES // (record_bytes * lanes)))
        fixed_steps = None
    else:
        most = max(
            1, min(_GPU_LANES, _GPU_CHUNK_BYTES // (record_bytes + lane_bytes + queue_bytes))
        )
        lanes, deepest, fixed_steps = min(most, 2 ** (share - 1).bit_length()), 1, _GPU_STEPS
    chunks, size = _even_chunks(n, workers, lanes * deepest)
    plan = BlockPlan(layout, method, lanes, -(-size // lanes), recorded, fixed_steps)
    return Chunking(plan, n, chunks, size)


def _even_chunks(n: int, workers: int, most: int) -> tuple[int, int]:
    """Their number and size, so that each worker has as many."""
    size = -(-n // (workers * -(-n // (workers * most))))
    return -(-n // size), size


@functools.lru_cache(maxsize=64)
def cut_for_host(
    layout: ReactionLayout,
    method: Simulator,
    kept: Kept,
    n: int,
    times: int,
    workers: int,
    runs_differ: bool,
) -> Chunking:
    """The ensemble in blocks whose shape also serves other numbers of runs and of times."""
    one_kernel, widths = _suits_one_kernel(layout, method), _CPU_WIDTHS
    if one_kernel:
        widths = _SHORT_STEP_WIDTHS if layout.none <= _SHORT_STEP else _KERNEL_WIDTHS
    plan = cut_into_chunks(layout, method, kept, n, times, workers, widths).plan
    plan = dataclasses.replace(plan, one_kernel=one_kernel).in_turn_if_faster()
    draws = layout.none + len(layout.structure.species) if runs_differ else 1
    runs = min(_HOST_RUNS, _HOST_DRAWS // max(draws, 1))
    depth = min(max(runs // plan.lanes, _CPU_DEPTH), _HOST_DEPTH)
    row_bytes = 8 * (len(plan.recorded) + len(layout.structure.assigned)) or 8
    room = _COPIED_RECORD_BYTES if plan.one_kernel and not TAKES_ANYTHING else _HOST_RECORD_BYTES
    rows = rounded_up(times, room // (plan.lanes * row_bytes))
    chunks, size = _even_chunks(n, workers, plan.lanes * min(depth, rows // times))
    return Chunking(dataclasses.replace(plan, depth=depth, rows=plan.lanes * rows), n, chunks, size)


def _suits_one_kernel(layout: ReactionLayout, method: Simulator) -> bool:
    """An older XLA vectorises only the plainest steps within one."""
    structure = layout.structure
    plain = not (layout.has_segments or structure.functions or structure.sizes)
    plain &= layout.none <= _LONG_STEP
    return TAKES_ANYTHING or (method.fires_singly and plain)


def first_budget(plan: BlockPlan) -> int:
    """The steps of a first slice. It should be short, and yet do the whole of a small job."""
    layout = plan.layout
    if not plan.method.fires_singly or layout.structure.functions or layout.structure.ruled:
        return _FIRST_STEPS
    # Drawing the random numbers, or searching a table, costs as much as some propensities.
    propensities = len(layout.unrolled) + (32 if layout.sparse else 8)
    return max(_FIRST_STEPS, _FIRST_PROPENSITIES // (plan.lanes * propensities))


def suits_the_host() -> bool:
    """Whether work goes to a single CPU device."""
    return platform() == "cpu" and jax.device_count() == 1


def resumable_plan(layout: ReactionLayout, method: Simulator, n: int) -> BlockPlan:
    """One block that takes `n` runs to one time, and records every species."""
    plan = cut_into_chunks(layout, method, Kept(layout.structure.species), n, 1, 1).plan
    # Queues are too large to move in and out of lanes, so each run then has a lane of its own.
    lanes = n if layout.structure.steps else plan.lanes
    return dataclasses.replace(plan, lanes=lanes, depth=-(-n // lanes))


def require_room(n: int, times: int, names: int, remedy: str) -> None:
    """Refuse an output that cannot fit in memory, before any work is done."""
    needed = 8.0 * n * times * names
    if needed > _SURELY_FREE_BYTES and needed > _USABLE_MEMORY * (free := available_memory()):
        raise ModelError(
            f"{n:,} runs of {names} values at {times:,} times need {needed / 1e9:.3g} GB, "
            f"and {free / 1e9:.3g} GB is free: {remedy}"
        )
