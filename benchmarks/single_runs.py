"""One exact run, and sixteen, of large networks beside bngsim: million firings per CPU second.

Both tools take turns on one core, warm, with the benchmark's own output times. mesokin is timed
over the whole `simulate` call, and bngsim with its dependency graph, its faster setting here.
"""

import functools
from collections.abc import Iterator

import jax
import numpy as np

import mesokin as mk
from exact.cases import Case, find_case
from outside_data import MissingData
from peers import bngsim
from peers.interface import scheme_of
from reporting import cpu_seconds, describe_machine, markdown_table, on_one_core

NETWORKS, RUNS = ("ring1000", "egfr_net"), (1, 16)
# bngsim does its runs one after another, so a few long ones give its rate.
MOST_PEER_FIRINGS = 2e6
TURNS, TURN_SECONDS = 5, 0.05


def best_rates(*tools: functools.partial) -> list[float]:
    """Of functions that return their firings, which are the same at every call."""
    firings = [float(np.sum(np.asarray(tool()))) for tool in tools]
    turns = TURNS if max(firings) < MOST_PEER_FIRINGS else 1
    seconds = np.min([[cpu_seconds(tool, TURN_SECONDS) for tool in tools] for _ in range(turns)], 0)
    return list(firings / seconds / 1e6)


def rows(case: Case) -> Iterator[list[str]]:
    net, times, key = mk.load(case.path), case.grid.times, jax.random.key(1)
    peer = bngsim.build(scheme_of(net), compiled=False)

    def ours(n: int) -> jax.Array:
        return mk.simulate(net, times, key=key, n=n).firings

    def theirs(n: int) -> int | None:
        return peer(case.grid, n, 1).firings

    each = int(np.asarray(ours(1))[0])
    for n in RUNS:
        few = min(n, max(1, int(MOST_PEER_FIRINGS // each)))
        other, own = best_rates(functools.partial(theirs, few), functools.partial(ours, n))
        yield [case.name, str(n), f"{each:,}", f"{other:.3g}", f"{own:.3g}", f"{own / other:.1f}"]


if __name__ == "__main__":
    on_one_core()
    table = []
    for name in NETWORKS:
        try:
            table += rows(find_case(name))
        except MissingData as reason:
            print(f"Skipped {name}: {reason}.\n")
    header = ["Network", "Runs", "Firings a run", "bngsim", "mesokin", "mesokin / bngsim"]
    print(markdown_table(header, table), describe_machine(["jax", "bngsim"]), sep="\n\n")
