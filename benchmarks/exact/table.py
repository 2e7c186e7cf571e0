"""The benchmark's report."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from exact.timing import Timing
from exact.workload import TOLERANCE
from peers import PEERS
from reporting import markdown_table

ONE_CORE, TWO_CORES = "mesokin", "mesokin, two cores"


class Entry(NamedTuple):
    """All that came of one tool on one network.

    Attributes:
        problem: Why its process ended early, if it did.
    """

    timings: list[Timing]
    notes: list[str]
    problem: str | None

    @property
    def best(self) -> Timing | None:
        """The fastest full timing or, if there was no time for one, the fastest trial."""
        return max(self.timings, key=lambda timing: (not timing.trial, timing.rate), default=None)

    @property
    def deviation(self) -> float | None:
        """The worst of all checks. The trials count, as their many short runs are the sharpest."""
        gaps = [timing.deviation for timing in self.timings]
        return max((gap for gap in gaps if gap is not None), default=None)

    @property
    def agrees(self) -> bool:
        return self.deviation is None or self.deviation <= TOLERANCE


class Row(NamedTuple):
    """One network's entries, by tool."""

    network: str
    reactions: int
    entries: dict[str, Entry]


def rate_cell(entry: Entry | None) -> str:
    if entry is None:
        return "not run"
    if entry.best is None:
        return entry.problem if (entry.problem or "").startswith("stopped") else "failed"
    return f"{entry.best.rate / 1e6:.3g}" + ("" if entry.agrees else " (disagrees)")


def rates_table(rows: Sequence[Row], peers: Sequence[str]) -> str:
    header = ["network (reactions)", *map(_title, peers), ONE_CORE]
    header += ["mesokin / fastest peer", TWO_CORES, "two-core speed-up"]
    return markdown_table(header, (_rates_line(row, peers) for row in rows))


def _rates_line(row: Row, peers: Sequence[str]) -> list[str]:
    rates = {tool: entry.best.rate for tool, entry in row.entries.items() if entry.best}
    fastest = max((rates[peer] for peer in peers if peer in rates), default=None)
    return [
        f"{row.network} ({row.reactions})",
        *(rate_cell(row.entries.get(tool)) for tool in (*peers, ONE_CORE)),
        _ratio(rates.get(ONE_CORE), fastest),
        rate_cell(row.entries.get(TWO_CORES)),
        _ratio(rates.get(TWO_CORES), rates.get(ONE_CORE)),
    ]


def _ratio(ours: float | None, other: float | None) -> str:
    return f"{ours / other:.2f}" if ours and other else ""


def details_table(rows: Sequence[Row]) -> str:
    header = ["network", "tool", "best case", "runs", "seconds"]
    header += ["largest gap in the means (standard errors)", "notes"]
    return markdown_table(header, (line for row in rows for line in _details_lines(row)))


def _details_lines(row: Row) -> Iterator[list[str]]:
    for tool, entry in row.entries.items():
        cells = [""] * 4
        if best := entry.best:
            gap = "not compared" if entry.deviation is None else f"{entry.deviation:.1f}"
            cells = [best.label, str(best.runs), f"{best.seconds:.2f}", gap]
        notes = ". ".join(filter(None, [*entry.notes, entry.problem]))
        yield [row.network, _title(tool), *cells, notes]


def _title(tool: str) -> str:
    return PEERS[tool].title if tool in PEERS else tool
