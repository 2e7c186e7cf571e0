"""The memory that this process may use, which a container or a cluster's scheduler limits."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By controller, for versions 2 and 1 of Linux's control groups: the files of the limit and of the
# use, and the statistic of the file cache that counts as used but would be given up.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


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
