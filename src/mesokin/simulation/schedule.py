"""How an ensemble is cut into chunks to suit the device, and whether it fits in memory."""

import dataclasses
import os

import jax
import numpy as np

from mesokin.errors import ModelError
from mesokin.simulation.block import Plan
from mesokin.simulation.keep import Kept, recorded_species
from mesokin.simulation.layout import Layout
from mesokin.simulation.memory import available_memory
from mesokin.simulation.method import Method

# Few widths keep recompilation rare. The widest is no power of two, since rows of counts that far
# apart would all compete for the same few cache sets.
_CPU_WIDTHS = (1, 8, 64, 264)
_CPU_CHUNK_BYTES = 2**26
_CPU_TABLE_BYTES = 2**25
_CPU_DEPTH = 16
_GPU_CHUNK_BYTES = 2**31
_GPU_LANES = 2**20
_GPU_STEPS = 32


@dataclasses.dataclass(frozen=True)
class Schedule:
    """`n` runs in `chunks` chunks of `size`, the last perhaps short, done by `workers` at once."""

    plan: Plan
    n: int
    chunks: int
    size: int
    workers: int

    def span(self, chunk: int) -> tuple[np.int64, np.int64]:
        """The first run of a chunk and its number of runs."""
        first = min(chunk * self.size, self.n)
        return np.int64(first), np.int64(min(self.size, self.n - first))


def platform() -> str:
    """The kind of device that computations go to."""
    return jax.default_backend()


def available_workers() -> int:
    """The devices if there are several or they are accelerators, otherwise the threads to use."""
    if jax.device_count() > 1 or platform() != "cpu":
        return jax.device_count()
    if not (chosen := os.environ.get("MESOKIN_WORKERS")):
        import joblib

        return joblib.cpu_count()  # which heeds a container's quota, as well as the affinity
    if not (chosen.isdecimal() and int(chosen) > 0):
        raise ModelError(f"MESOKIN_WORKERS must be a number of threads, such as 4, not {chosen!r}")
    return int(chosen)


def schedule(
    layout: Layout,
    method: Method,
    kept: Kept,
    n: int,
    times: int,
    workers: int,
) -> Schedule:
    """A CPU gets blocks that stay in its cache; a GPU gets as much of the ensemble as fits."""
    structure, share = layout.structure, -(-n // workers)
    recorded = recorded_species(structure, kept)
    record_bytes = 8 * (times * (len(recorded) + len(kept.names) + 1) + len(structure.species))
    lane_bytes = 16 * len(layout.tabled) + 32 * len(structure.species)
    if platform() == "cpu":
        most = min(_CPU_CHUNK_BYTES * 2 // record_bytes, _CPU_TABLE_BYTES // lane_bytes)
        widths = [w for w in _CPU_WIDTHS if w <= max(most, 1)]
        # A wider block is faster even if some of its lanes stay empty.
        lanes = max(w for w in widths if w <= share * (1.4 if w > 64 else 3))
        deepest = max(1, min(_CPU_DEPTH, _CPU_CHUNK_BYTES * 2 // (record_bytes * lanes)))
        fixed_steps = None
    else:
        most = max(1, min(_GPU_LANES, _GPU_CHUNK_BYTES // (record_bytes + lane_bytes)))
        lanes, deepest, fixed_steps = min(most, 2 ** (share - 1).bit_length()), 1, _GPU_STEPS
    chunks = workers * -(-share // (lanes * deepest))
    size = -(-n // chunks)
    plan = Plan(layout, method, lanes, -(-size // lanes), recorded, fixed_steps)
    return Schedule(plan, n, -(-n // size), size, workers)


def require_room(n: int, times: int, names: int, remedy: str) -> None:
    """Refuse an output that cannot fit in memory, before any work is done."""
    needed, free = 8.0 * n * times * names, available_memory()
    if needed > 0.8 * free:
        raise ModelError(
            f"{n:,} runs of {names} values at {times:,} times need {needed / 1e9:.3g} GB, "
            f"and {free / 1e9:.3g} GB is free: {remedy}"
        )
