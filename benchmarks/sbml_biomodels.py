"""Curated BioModels beside libroadrunner's rate equations or, with --lna, COPASI's linear noise.

mesokin runs with its default settings, and its seconds include compilation.
"""

import argparse
import multiprocessing
import signal
import sys
import time
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

import mesokin as mk
from outside_data import data_file
from peers import copasi_lna as copasi
from reporting import describe_machine, one_line

ENDS = {101: 1e4, 140: 1e4, 188: 1e4, 255: 1e4, 943: 3e6}
# libroadrunner does not finish these at its tightest absolute tolerance.
LOOSER = (255, 943)
POINTS = 101
COPASI_SECONDS = 20


def number(path: Path) -> int:
    return int(path.stem.removeprefix("BIOMD"))


def roadrunner_course(path: Path, ts: np.ndarray) -> dict[str, np.ndarray]:
    """Each species as its SBML symbol means it."""
    import libsbml
    import roadrunner

    document = libsbml.readSBMLFromFile(str(path))
    amounts = {s.getId(): s.getHasOnlySubstanceUnits() for s in document.getModel().species}
    runner = roadrunner.RoadRunner(str(path))
    runner.integrator.relative_tolerance = 1e-10
    runner.integrator.absolute_tolerance = 1e-12 if number(path) in LOOSER else 1e-16
    runner.integrator.maximum_num_steps = 10**6
    selections = [name if is_amount else f"[{name}]" for name, is_amount in amounts.items()]
    found = np.array(runner.simulate(0, ts[-1], len(ts), selections))
    return dict(zip(amounts, found.T, strict=True))


def compare_course(path: Path) -> tuple[bool, str]:
    """The worst gap, in tolerances: 1e-4 of a species' range plus 1e-10 of the largest value."""
    ts = np.linspace(0, ENDS.get(number(path), 100.0), POINTS)
    start = time.perf_counter()
    net = mk.load(path)
    loaded = time.perf_counter()
    course = jax.block_until_ready(mk.ode(net, ts))
    solved = time.perf_counter()
    expected = roadrunner_course(path, ts)
    wanted = np.array(list(expected.values()))
    found = np.array([course[name] for name in expected])
    tolerance = 1e-4 * np.ptp(wanted, axis=1) + 1e-10 * np.abs(wanted).max()
    gaps = np.abs(found - wanted).max(axis=1) / tolerance
    worst = list(expected)[gaps.argmax()]
    timing = f"load {loaded - start:.1f} s, solve {solved - loaded:.1f} s"
    return gaps.max() <= 1, f"{gaps.max():.1e} of the tolerance ({worst}); {timing}"


def copasi_covariance(path: Path, two_way: list[str]) -> tuple[list[str], np.ndarray] | str:
    """The species and the covariance of their molecule numbers, or why COPASI gives none."""
    import basico

    signal.setitimer(signal.ITIMER_VIRTUAL, COPASI_SECONDS)
    try:
        peer = copasi.Lna(copasi.from_sbml(path, two_way), 1.0)
        peer.solve()
    except copasi.CopasiFailure as reason:
        return str(reason)
    matrix = basico.get_lna_covariance_matrix(model=peer.document).to_numpy()
    names = [species.getSBMLId() for species in peer.model.getMetabolitesX()][: len(matrix)]
    if not (matrix.size and np.isfinite(matrix).all()):
        return "no covariance"
    return "negative variances" if min(np.diag(matrix)) < -1e-3 * matrix.max() else (names, matrix)


def in_own_process(path: Path) -> tuple[list[str], np.ndarray] | str:
    """COPASI crashes on some models."""
    names = (reaction.name or "" for reaction in mk.load(path).reactions)
    two_way = [name.removesuffix("_backward") for name in names if name.endswith("_backward")]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(copasi_covariance, path, two_way).result()
        except BrokenProcessPool:
            return f"it crashes or takes over {COPASI_SECONDS} s"


def compare_noise(path: Path) -> tuple[bool, str]:
    """The worst gap between covariances of molecule numbers, over the two standard deviations."""
    if isinstance(reference := in_own_process(path), str):
        return True, f"COPASI gives none: {reference}"
    names, wanted = reference
    noise = mk.lna(mk.load(path)).counts()
    if missing := set(names) - set(noise.species):
        return False, f"only COPASI has {sorted(missing)}"
    places = [noise.species.index(name) for name in names]
    found = np.asarray(noise.covariance)[np.ix_(places, places)]
    variances = np.abs(np.diag(wanted))
    scale = np.sqrt(np.outer(variances, variances)) + 1e-6 * variances.max() + 1e-3
    gap = np.max(np.abs(found - wanted) / scale)
    return gap <= 1e-3, f"{gap:.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=int, help="model numbers; by default, all")
    parser.add_argument("--lna", action="store_true")
    arguments = parser.parse_args()
    paths = sorted(data_file("biomodels/BIOMD0000000001.xml").parent.glob("*.xml"))
    paths = [path for path in paths if not arguments.models or number(path) in arguments.models]
    misses = 0
    for path in paths:
        try:
            agrees, remark = compare_noise(path) if arguments.lna else compare_course(path)
        except mk.MesokinError as error:
            agrees, remark = False, one_line(error)
        print(f"{number(path):4} {'    ' if agrees else 'MISS'} {remark}", flush=True)
        misses += not agrees
        jax.clear_caches()
    peer = "python-copasi" if arguments.lna else "libroadrunner"
    print(f"\n{describe_machine(['mesokin', 'jax', peer])}")
    sys.exit(misses > 0)


if __name__ == "__main__":
    main()
