"""How an ensemble is cut into chunks to suit the device, and whether it fits in memory."""

import dataclasses
from typing import Any

from mesokin.errors import ModelError
from mesokin.process.devices import available_memory, platform
from mesokin.simulation.engine.block import BlockPlan
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.simulator import Simulator
from mesokin.simulation.ensemble.keep import Kept, recorded_species

# The lanes of a block, and the runs from which that many are fastest, though some stay empty.
# Few widths keep recompilation rare. The widest is no power of two, since rows of counts that far
# apart would all compete for the same few cache sets.
_CPU_WIDTHS = {1: 1, 8: 3, 64: 22, 264: 189}
# The records of a chunk, of which each core holds one; and the tables that should stay in cache.
_CPU_CHUNK_BYTES, _CPU_TABLE_BYTES = 2**27, 2**25
# So many runs in turn even out the lanes' work, and leave enough chunks to even out the cores'.
_CPU_DEPTH = 16
# A chunk that any GPU has room for, with lanes enough to fill the largest.
_GPU_CHUNK_BYTES, _GPU_LANES = 2**31, 2**20
# The steps between two services, each of which waits for the host.
_GPU_STEPS = 32
# An output may take this share of the free memory, which leaves room for the chunks under way.
_USABLE_MEMORY = 0.8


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
    layout: ReactionLayout, method: Simulator, kept: Kept, n: int, times: int, workers: int
) -> Chunking:
    """A CPU gets blocks that stay in its cache; a GPU gets as much of the ensemble as fits."""
    structure, share = layout.structure, -(-n // workers)
    recorded = recorded_species(structure, kept)
    record_bytes = 8 * (times * (len(recorded) + len(kept.names) + 1) + len(structure.species))
    lane_bytes = 16 * len(layout.tabled) + 32 * len(structure.species)
    if platform() == "cpu":
        most = min(_CPU_CHUNK_BYTES // record_bytes, _CPU_TABLE_BYTES // lane_bytes)
        suited = (width for width, least_runs in _CPU_WIDTHS.items() if share >= least_runs)
        lanes = max(width for width in suited if width <= max(most, 1))
        deepest = max(1, min(_CPU_DEPTH, _CPU_CHUNK_BYTES // (record_bytes * lanes)))
        fixed_steps = None
    else:
        most = max(1, min(_GPU_LANES, _GPU_CHUNK_BYTES // (record_bytes + lane_bytes)))
        lanes, deepest, fixed_steps = min(most, 2 ** (share - 1).bit_length()), 1, _GPU_STEPS
    chunks = workers * -(-share // (lanes * deepest))
    size = -(-n // chunks)
    plan = BlockPlan(layout, method, lanes, -(-size // lanes), recorded, fixed_steps)
    return Chunking(plan, n, -(-n // size), size)


def resumable_plan(layout: ReactionLayout, method: Simulator, n: int) -> BlockPlan:
    """One block that takes `n` runs to one time, and records every species."""
    plan = cut_into_chunks(layout, method, Kept(layout.structure.species), n, 1, 1).plan
    return dataclasses.replace(plan, depth=-(-n // plan.lanes))


def require_room(n: int, times: int, names: int, remedy: str) -> None:
    """Refuse an output that cannot fit in memory, before any work is done."""
    needed, free = 8.0 * n * times * names, available_memory()
    if needed > _USABLE_MEMORY * free:
        raise ModelError(
            f"{n:,} runs of {names} values at {times:,} times need {needed / 1e9:.3g} GB, "
            f"and {free / 1e9:.3g} GB is free: {remedy}"
        )
