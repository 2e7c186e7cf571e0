"""Exact simulation, side by side with other simulators: million firings per second.

Every tool runs in a process of its own, pinned to one core (Linux only), with set-up and
compilation untimed. A peer gets its fastest setting, on the better of the benchmark's own output
times and runs long enough to hide all cost per run. mesokin gets its defaults and the benchmark's
output times. The exit status is 1 if a peer's means disagree with mesokin's.
"""

import argparse
import os
import sys
from collections.abc import Iterator

import mesokin as mk
from exact.cases import DEFAULT, RUNS, Case, find_case
from exact.isolate import isolated
from exact.reference import workloads_for
from exact.table import ONE_CORE, TWO_CORES, Entry, Row, details_table, rate_cell, rates_table
from exact.time_mesokin import time_mesokin
from exact.time_peer import time_peer
from exact.timing import Timing
from outside_data import MissingData
from peers import PEERS
from peers.interface import scheme_of
from reporting import describe_machine

MESOKIN_LIMIT = 900.0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    tools = [*PEERS, "mesokin"]
    choices = f"any of {', '.join(RUNS)} (default: {', '.join(DEFAULT)})"
    parser.add_argument("networks", nargs="*", default=DEFAULT, metavar="network", help=choices)
    parser.add_argument("--only", nargs="+", choices=tools, default=tools, help="the tools to time")
    parser.add_argument("--runs", type=int, help="the size of mesokin's ensemble")
    parser.add_argument("--limit", type=float, default=90, help="seconds for a peer on a network")
    options = parser.parse_args()
    if unknown := set(options.networks) - set(RUNS):
        parser.error(f"unknown network {min(unknown)!r}: choose from {', '.join(RUNS)}")
    return options


def entry_of(results: list[Timing | str], problem: str | None) -> Entry:
    notes = [result for result in results if isinstance(result, str)]
    return Entry([result for result in results if isinstance(result, Timing)], notes, problem)


def measure(
    case: Case, net: mk.Network, options: argparse.Namespace
) -> Iterator[tuple[str, Entry]]:
    cores = sorted(os.sched_getaffinity(0))
    runs = options.runs or RUNS[case.name]
    if peers := [name for name in PEERS if name in options.only]:
        problem = scheme_of(net), workloads_for(case, net, runs)
        for name in peers:
            yield name, entry_of(*isolated(time_peer, (name, *problem), cores[:1], options.limit))
    if "mesokin" in options.only:
        for count, tool in enumerate((ONE_CORE, TWO_CORES)[: len(cores)], 1):
            results = isolated(time_mesokin, (case, runs), cores[:count], MESOKIN_LIMIT)
            yield tool, entry_of(*results)


def benchmark(case: Case, options: argparse.Namespace) -> Row:
    net = mk.load(case.path)
    row = Row(case.name, len(net.reactions), {})
    for tool, entry in measure(case, net, options):
        row.entries[tool] = entry
        print(f"{case.name}, {tool}: {rate_cell(entry)}", file=sys.stderr)
    return row


def main() -> int:
    options = parse_arguments()
    rows = []
    for name in options.networks:
        try:
            rows.append(benchmark(find_case(name), options))
        except MissingData as reason:
            print(f"Skipped {name}: {reason}.\n")
    peers = [name for name in PEERS if name in options.only]
    print("Million firings per second, on one core unless stated.\n")
    print(rates_table(rows, peers), details_table(rows), sep="\n\n", end="\n\n")
    print(describe_machine(["mesokin", "jax", *(PEERS[name].distribution for name in peers)]))
    return int(not all(entry.agrees for row in rows for entry in row.entries.values()))


if __name__ == "__main__":
    sys.exit(main())
