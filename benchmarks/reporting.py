"""Markdown tables, and the line that says what they were measured on."""

import importlib.metadata
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path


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
