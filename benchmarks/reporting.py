"""Timings, Markdown tables, and the line that says what they were measured on."""

import importlib.metadata
import os
import platform
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path


def on_one_core() -> None:
    """Call this before JAX computes anything, since it sizes its pool of threads then."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def cpu_seconds(work: Callable[[], object], budget: float = 0.1) -> float:
    """The least CPU time of as many calls as fit in `budget` seconds, and of at least one."""
    import jax

    times: list[float] = []
    while not times or sum(times) < budget:
        started = time.process_time()
        jax.block_until_ready(work())
        times.append(time.process_time() - started)
    return min(times)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def describe_machine(distributions: Iterable[str]) -> str:
    versions = ", ".join(f"{name} {_version(name)}" for name in distributions)
    return f"{_cpu_model()}; Python {platform.python_version()}, {versions}."


def one_line(error: BaseException) -> str:
    """An error, cut to fit a note below a table."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _cpu_model() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
