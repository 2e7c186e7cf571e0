"""The stationary linear noise approximation beside COPASI's: values and time, on one core.

Both start every solve from the model's initial values, with their default settings. The sweep
varies one rate constant: mesokin by `jit(vmap(...))`, COPASI by a loop.
"""

# ruff: noqa: E402
import os

# Thread pools take their size from the affinity at import.
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

import argparse
import json
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import mesokin as mk
from outside_data import MissingData, data_file
from peers import copasi_lna as copasi
from reporting import describe_machine, markdown_table

REFERENCE = Path(__file__).resolve().parents[1] / "tests" / "reference" / "noise.json"
# The volume, and the rate constant to sweep.
BIOMODELS = {
    "BIOMD0000000026": (1.0, "k1"),
    "BIOMD0000000030": (1.0, "k1"),
    "BIOMD0000000011": (1000.0, "a1"),
}
# Narrow enough that no model changes its kind of steady state.
SPREAD = 0.02


class Case(NamedTuple):
    """One model in both tools, with the reference variances if there are any."""

    name: str
    net: mk.Network
    peer: copasi.Lna
    species: Sequence[str]
    swept: str
    expected: np.ndarray | None


class Solved(NamedTuple):
    """One tool's variances and seconds, for the model itself and per set of the sweep."""

    single: np.ndarray
    single_seconds: float
    sweep: np.ndarray
    sweep_seconds: float


def reference_cases() -> Iterator[Case]:
    for case in json.loads(REFERENCE.read_text()):
        text, parameters, volume = "\n".join(case["reactions"]), case["parameters"], case["volume"]
        net = mk.Network.parse(text, parameters, case["initial"], volume)
        peer = copasi.Lna(copasi.from_network(net, case["expected"]["accumulating"]), volume)
        species, variances = zip(*case["expected"]["lna_var"].items(), strict=True)
        yield Case(case["name"], net, peer, species, next(iter(parameters)), np.array(variances))


def biomodels_cases() -> Iterator[Case]:
    for name, (volume, swept) in BIOMODELS.items():
        try:
            path = data_file(f"biomodels/{name}.xml")
        except MissingData as reason:
            print(f"Skipped {name}: {reason}.\n")
            continue
        net = mk.load(path, volume=volume)
        yield Case(name, net, copasi.Lna(copasi.from_sbml(path), volume), net.species, swept, None)


def warm_seconds(call: Callable[[], object], repeats: int) -> float:
    return min(timeit.repeat(call, number=1, repeat=repeats))


def solve_with_mesokin(case: Case, values: np.ndarray) -> Solved:
    def variances(net: mk.Network) -> jax.Array:
        variance = mk.lna(net).variance
        return jnp.stack([variance[name] for name in case.species])

    sweep = jax.jit(jax.vmap(lambda value: variances(case.net.set({case.swept: value}))))
    return Solved(
        np.asarray(variances(case.net)),
        warm_seconds(lambda: jax.block_until_ready(mk.lna(case.net)), 20),
        np.asarray(sweep(values)),
        warm_seconds(lambda: sweep(values).block_until_ready(), 3) / len(values),
    )


def solve_with_copasi(case: Case, values: np.ndarray) -> Solved:
    peer, parameter = case.peer, case.peer.parameter(case.swept)

    def variances() -> list[float]:
        found = peer.variances()
        return [found[name] for name in case.species]

    peer.solve()
    single, single_seconds = np.array(variances()), warm_seconds(peer.solve, 20)
    sweep, seconds = np.full((len(values), len(case.species)), np.nan), 0.0
    for i, value in enumerate(values):
        # Only the solve is timed: from Python, setting a value can cost COPASI ten times more.
        peer.set(parameter, value)
        start = time.perf_counter()
        try:
            peer.solve()
        except copasi.CopasiFailure:
            continue
        finally:
            seconds += time.perf_counter() - start
        sweep[i] = variances()
    return Solved(single, single_seconds, sweep, seconds / len(values))


def gap(found: np.ndarray, expected: np.ndarray | None) -> str:
    """The largest relative difference, over the entries that both have."""
    if expected is None or np.isnan(found - expected).all():
        return ""
    return f"{np.nanmax(np.abs(found / expected - 1)):.0e}"


def tool_cells(solved: Solved, case: Case) -> list[str]:
    failed = np.isnan(solved.sweep).any(axis=1).sum()
    return [
        gap(solved.single, case.expected),
        f"{solved.single_seconds * 1e3:.3g}",
        f"{solved.sweep_seconds * 1e3:.3g}" + (f" ({failed} failed)" if failed else ""),
    ]


def compare(case: Case, sets: int) -> list[str]:
    values = float(case.net[case.swept]) * np.linspace(1 - SPREAD, 1 + SPREAD, sets)
    cells, solutions = [f"{case.name} ({len(case.species)})"], []
    for solve in (solve_with_mesokin, solve_with_copasi):
        try:
            solutions.append(solve(case, values))
            cells += tool_cells(solutions[-1], case)
        except (mk.SolveError, copasi.CopasiFailure) as error:
            cells += [f"failed: {error}".splitlines()[0], "", ""]
    if len(solutions) < 2:
        return [*cells, "", ""]
    ours, theirs = solutions
    return [*cells, gap(theirs.single, ours.single), gap(theirs.sweep, ours.sweep)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=1000, help="parameter sets in each sweep")
    sets = parser.parse_args().sets
    rows = [compare(case, sets) for case in (*reference_cases(), *biomodels_cases())]
    columns = ("error", "ms a call", "ms a set")
    header = [f"{tool}: {column}" for tool in ("mesokin", "COPASI") for column in columns]
    print(markdown_table(["model (species)", *header, "gap", "gap in the sweep"], rows))
    print(
        "\nAn error is the largest relative difference of a variance from the reference value, "
        f"and a gap that between the two tools. Sweeps have {sets} sets.\n"
    )
    print(describe_machine(["mesokin", "jax", "python-copasi"]))


if __name__ == "__main__":
    main()
