"""The benchmark networks."""

import re
from pathlib import Path
from typing import NamedTuple

from outside_data import data_file
from peers.interface import Grid

# The size of mesokin's ensemble on each network: at least enough to occupy two cores.
RUNS = {
    "gene": 10_000,
    "futile": 10_000,
    "vilar": 10_000,
    "ring100": 2048,
    "ring1000": 2048,
    "multisite2": 256,
    "egfr_net": 128,
}
DEFAULT = ("gene", "futile", "vilar")

_RULE_GENERATED = ("multisite2", "egfr_net")
_TIMES = re.compile(r"(?P<points>\d+) equally spaced output times from 0 to (?P<end>\d+)")


class Case(NamedTuple):
    """A network file and its output times.

    Attributes:
        stationary: Whether a firing costs about the same long after `grid.end` as before it.
    """

    name: str
    path: Path
    grid: Grid
    stationary: bool


def find_case(name: str) -> Case:
    if name in _RULE_GENERATED:
        return Case(name, data_file(f"large-networks/{name}.net"), Grid(10.0, 11), False)
    path = Path(__file__).resolve().parents[1] / "networks" / f"{name}.crn"
    times = _TIMES.search(path.read_text())
    assert times is not None, f"{path.name} does not state its output times"
    return Case(name, path, Grid(float(times["end"]), int(times["points"])), True)
