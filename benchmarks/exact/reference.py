"""Untimed ensembles of mesokin's, which the peers are counted and checked against."""

import jax
import numpy as np

import mesokin as mk
from exact.cases import Case
from exact.workload import Workload
from peers.interface import Grid

# Over this many firings, what a tool spends on starting a run and on its output is negligible.
LONG_RUN_FIRINGS = 500_000
FEWEST_RUNS = 64


def workloads_for(case: Case, net: mk.Network, runs: int) -> list[Workload]:
    """The benchmark's own output times and, where it is comparable, a much longer span."""
    own = _workload("ensemble", net, case.grid, max(FEWEST_RUNS, runs // 10))
    stretch = round(LONG_RUN_FIRINGS / own.firings)
    if not case.stationary or stretch < 2:
        return [own]
    grid = case.grid._replace(end=stretch * case.grid.end)
    return [own, _workload(f"long runs, to t = {grid.end:g}", net, grid, FEWEST_RUNS)]


def _workload(label: str, net: mk.Network, grid: Grid, runs: int) -> Workload:
    result = mk.simulate(net, grid.times, key=jax.random.key(0), n=runs)
    values = np.stack([np.asarray(result[name])[:, -1] for name in net.species], axis=1)
    counts = values * np.asarray(net.kinetics().molecules_per_unit)
    return Workload(label, grid, float(np.mean(result.firings)), counts)
