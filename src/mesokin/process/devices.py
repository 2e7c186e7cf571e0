"""The cores, devices and memory that this process may use, and work on each device at once."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mesokin.errors import ModelError

Tree = TypeVar("Tree")

# Whether each device has its own row of an array, or all have the same array.
EACH, SAME = PartitionSpec("devices"), PartitionSpec()

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By controller, for versions 2 and 1 of Linux's control groups: the files of the limit and of the
# use, and the statistic of the file cache that counts as used but would be given up.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def platform() -> str:
    """The kind of device that computations go to."""
    return jax.default_backend()


def available_threads() -> int:
    """The threads that are to hand out work: one for each core, or one for an accelerator."""
    if platform() != "cpu":
        return 1
    if not (chosen := os.environ.get("MESOKIN_WORKERS")):
        if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == 1:
            return 1  # without the wait for an import
        import joblib

        return joblib.cpu_count()  # which heeds a container's quota, as well as the affinity
    if not (chosen.isdecimal() and int(chosen) > 0):
        raise ModelError(f"MESOKIN_WORKERS must be a number of threads, such as 4, not {chosen!r}")
    return int(chosen)


def sharding(spec: PartitionSpec) -> NamedSharding:
    """`EACH` or `SAME`, over the devices of all hosts."""
    return NamedSharding(Mesh(np.array(jax.devices()), ("devices",)), spec)


def everywhere(tree: Tree) -> Tree:
    """A copy on each device."""
    same = sharding(SAME)
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(np.shape(x), same, lambda _: x), tree
    )


def on_each_device(function: Callable, *specs: PartitionSpec) -> Callable:
    """`function` on every device. What differs between them has a first axis of devices."""

    def local(*args: Any) -> Any:
        pairs = zip(args, specs, strict=True)
        own = (jax.tree.map(lambda x: x[0], arg) if spec == EACH else arg for arg, spec in pairs)
        return jax.tree.map(lambda x: jax.numpy.expand_dims(x, 0), function(*own))

    mesh = sharding(EACH).mesh
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=EACH, check_vma=False)


def available_memory() -> int:
    """The bytes that are free on the machine, and within the limits of this process."""
    import psutil

    return min([psutil.virtual_memory().available, *_room_in_control_groups()])


def _room_in_control_groups() -> Iterator[int]:
    """What is left of each memory limit, from this process's own group up to the root."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _MEMORY_FILES:
            continue
        limit, use, cache = _MEMORY_FILES[controller]
        own = Path(path.lstrip("/"))
        for group in (_GROUPS / controller / part for part in (own, *own.parents)):
            # A group with no limit has no such files, or the word "max" in them.
            with contextlib.suppress(OSError, ValueError):
                room = int((group / limit).read_text()) - int((group / use).read_text())
                statistics = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield max(room + int(statistics.get(cache, 0)), 0)
