"""Warm solves of the curated BioModels, beside libroadrunner at the same error.

mesokin runs with its defaults. libroadrunner gets the quickest of 27 pairs of tolerances that is
as exact, or the most exact if none is. An error is the largest gap from libroadrunner at a relative
tolerance of 1e-13, as a share of the species' largest value. Times are CPU times on one core.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import mesokin as mk
from outside_data import data_file
from reporting import cpu_seconds, describe_machine, markdown_table, on_one_core
from sbml_biomodels import ENDS, LOOSER, POINTS, number

RELATIVE = 10.0 ** -np.arange(4, 13)
ABSOLUTE_BY_RELATIVE = (1.0, 1e-3, 1e-6)
# Tighter tolerances are not tried once a solve takes this many seconds.
SLOWEST_SETTING = 0.5
# Every rate constant of a sweep is off by a log-normal factor of this spread.
SPREAD = 0.1
# A sweep is cut to as many of its sets as take about this long.
SWEEP_SECONDS, SETS = 0.5, 1000


class Setting(NamedTuple):
    error: float
    seconds: float
    tolerances: tuple[float, float]


class Peer:
    """libroadrunner, giving each species as its SBML symbol means it."""

    def __init__(self, path: Path, ts: np.ndarray) -> None:
        import libsbml
        import roadrunner

        roadrunner.Logger.setLevel(roadrunner.Logger.LOG_FATAL)
        document = libsbml.readSBMLFromFile(str(path))
        amounts = {s.getId(): s.getHasOnlySubstanceUnits() for s in document.getModel().species}
        self.species, self.ts = list(amounts), ts
        # It cannot set a reaction's own parameters, so a sweep needs them made global.
        promotion = libsbml.ConversionProperties()
        promotion.addOption("promoteLocalParameters", True)
        document.convert(promotion)
        self.text = libsbml.writeSBMLToString(document)
        self.runner = roadrunner.RoadRunner(self.text)
        self.runner.timeCourseSelections = [k if amounts[k] else f"[{k}]" for k in amounts]
        self.runner.integrator.maximum_num_steps = 10**5
        self.use((1e-13, 1e-12 if number(path) in LOOSER else 1e-19))
        self.reference = self.solve()

    def use(self, tolerances: tuple[float, float]) -> None:
        integrator = self.runner.integrator
        integrator.relative_tolerance, integrator.absolute_tolerance = tolerances

    def solve(self) -> np.ndarray:
        self.runner.resetAll()
        return np.asarray(self.runner.simulate(0, self.ts[-1], len(self.ts)))

    def error(self, found: np.ndarray) -> float:
        sizes = np.abs(self.reference).max(axis=0)
        return np.max(np.abs(found - self.reference) / (sizes + 1e-6 * sizes.max()))

    def settings(self) -> list[Setting]:
        found = []
        for share in ABSOLUTE_BY_RELATIVE:
            for relative in RELATIVE:
                self.use(tolerances := (relative, share * relative))
                try:
                    error = self.error(self.solve())
                except RuntimeError:
                    continue
                found.append(Setting(error, cpu_seconds(self.solve, 0.005), tolerances))
                if found[-1].seconds > SLOWEST_SETTING:
                    break
        return found

    def sweep(self, names: list[str], sets: np.ndarray) -> None:
        model = self.runner.model
        places = np.array([model.getGlobalParameterIds().index(k) for k in names], np.int32)
        for values in sets:
            self.runner.resetAll()
            model.setGlobalParameterValues(places, values)
            self.runner.simulate(0, self.ts[-1], len(self.ts))


def as_exact(settings: list[Setting], error: float) -> Setting:
    good = [setting for setting in settings if setting.error <= error]
    return min(good, key=lambda setting: setting.seconds) if good else min(settings)


def time_sweeps(peer: Peer, count: int) -> float:
    """libroadrunner's time over mesokin's, or NaN if either fails on some set."""
    net = mk.loads(peer.text, "sbml")
    names = [k for k in peer.runner.model.getGlobalParameterIds() if k in net.parameters]
    factors = np.exp(SPREAD * np.random.default_rng(0).normal(size=(count, len(names))))
    sets = factors * np.array([net.parameters[name] for name in names])

    @jax.jit
    @jax.vmap
    def sweep(values):
        course = mk.ode(net.set(dict(zip(names, values, strict=True))), peer.ts)
        return course.values.array, course.ok

    try:
        theirs = cpu_seconds(lambda: peer.sweep(names, sets), 0)
    except RuntimeError:
        return np.nan
    return theirs / cpu_seconds(lambda: sweep(sets), 0) if sweep(sets)[1].all() else np.nan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=int, help="model numbers; by default, all")
    parser.add_argument("--sweep", action="store_true", help="time sweeps under jit(vmap) too")
    arguments = parser.parse_args()
    paths = sorted(data_file("biomodels/BIOMD0000000001.xml").parent.glob("*.xml"))
    header = ["Model", "Species", "Error", "First call, s", "ms", "libroadrunner, ms", "Ratio"]
    print(markdown_table(header + ["Ratio in a sweep"] * arguments.sweep, []))
    ratios = []
    for path in (path for path in paths if number(path) in (arguments.models or [number(path)])):
        net, ts = mk.load(path), np.linspace(0, ENDS.get(number(path), 100.0), POINTS)
        first = cpu_seconds(lambda net=net, ts=ts: mk.ode(net, ts), 0)
        peer, course = Peer(path, ts), mk.ode(net, ts)
        error = peer.error(np.array([course[name] for name in peer.species]).T)
        peer.use(as_exact(peer.settings(), error).tolerances)
        ours, theirs = cpu_seconds(lambda net=net, ts=ts: mk.ode(net, ts)), cpu_seconds(peer.solve)
        ratios.append([theirs / ours])
        if arguments.sweep:
            ratios[-1].append(time_sweeps(peer, min(SETS, 2 + int(SWEEP_SECONDS / ours))))
        times = [f"{x:.3g}" for x in (first, 1e3 * ours, 1e3 * theirs, *ratios[-1])]
        print(f"| {number(path)} | {len(net.species)} | {error:.0e} | {' | '.join(times)} |")
        jax.clear_caches()
    for title, column in zip(("One solve", "Sweep"), zip(*ratios, strict=True), strict=False):
        column = [ratio for ratio in column if np.isfinite(ratio)]
        mean = statistics.geometric_mean(column)
        print(
            f"\n{title}: {mean:.2f} in geometric mean, from {min(column):.2f} to {max(column):.2f}."
        )
    print(describe_machine(["jax", "libroadrunner"]))


if __name__ == "__main__":
    on_one_core()
    main()
