"""How often `fit.check()` rejects right models, and shared parameters where cells differ.

    python benchmarks/fitting_checks.py [NAME ...] [--data-sets 100]

All data are exact simulations. In the second half of each study, the first free rate is log-normal
between cells with a CV of 30%, and the model that is fitted stays the same.
"""

import argparse
import time
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

import mesokin as mk
from reporting import describe_machine, markdown_table

CV = 0.3
HEADER = (
    "Data",
    "Right model rejected",
    "Cells that differ rejected",
    "Their mean rate covered",
    "Not converged",
    "CPU s a fit",
)


class Study(NamedTuple):
    """So many `cells` are followed through the times or, for `snapshots`, taken at each."""

    text: str
    seen: mk.Observation
    free: list[str]
    method: Any
    ts: np.ndarray
    cells: int
    snapshots: bool = False


BIRTH_DEATH = "0 -> X, k; X -> 0, g; k = 20; g = 0.5"
TWO_STAGE = "0 -> M, k; M -> 0, 2; M -> M + X, s; X -> 0, g; k = 10; s = 4; g = 0.5"
TELEGRAPH = "off <-> on, a, 1; on -> on + X, k; X -> 0, 1; a = 1; k = 40; off = 1"
FEW = "0 -> M, k; M -> 0, 5; M -> M + X, s; X -> 0, 1; k = 1; s = 15"
NOISY, EXACT = mk.Observation("X", sd=2.0), mk.Observation("X")
CAPTURED = mk.Observation("X", noise="binomial", probability=0.5)
COURSE, SOME = np.arange(1, 21) / 2, np.array([0.5, 1.0, 2.0, 4.0])
EKF, MASTER = mk.EKF(), mk.MasterEquation()

STUDIES = {
    "courses": Study(BIRTH_DEATH, NOISY, ["k", "g"], EKF, COURSE, 30),
    "courses, two stages": Study(TWO_STAGE, NOISY, ["k", "s", "g", "X_sd"], EKF, COURSE, 50),
    "courses, few molecules": Study(FEW, NOISY.set(X_sd=0.5), ["k", "s"], EKF, COURSE, 30),
    "snapshots": Study(BIRTH_DEATH, EXACT, ["k", "g"], MASTER, SOME, 100, True),
    "snapshots, captured": Study(BIRTH_DEATH, CAPTURED, ["k", "g"], MASTER, SOME, 100, True),
    "snapshots, two states": Study(TELEGRAPH, EXACT, ["k", "a"], MASTER, SOME, 250, True),
    "snapshots, LNA": Study(FEW, EXACT, ["k", "s"], mk.LNA(), SOME, 100, True),
}


def data_sets(study: Study, sets: int, cv: float) -> list[mk.Data]:
    net, (ts, cells), rng = mk.Network.parse(study.text), study[4:6], np.random.default_rng(0)
    n, sd = sets * cells * (len(ts) if study.snapshots else 1), np.log1p(cv**2) ** 0.5
    rates = float(net[study.free[0]]) * rng.lognormal(-(sd**2) / 2, sd, n)
    runs = mk.simulate(net, ts, key=jax.random.key(0), n=n, vary={study.free[0]: rates})
    ys = np.asarray(runs["X"]).astype(int).reshape(sets, cells, -1, len(ts))
    ys = np.einsum("sctt->sct", ys) if study.snapshots else ys[:, :, 0]
    known = study.seen.parameters
    ys = rng.binomial(ys, float(known.get("X_probability", 1.0)))
    ys = rng.normal(ys, float(known.get("X_sd", 0.0)))
    return [mk.Data(ts, {"X": y}) for y in ys]


def row(title: str, sets: int) -> list[str]:
    study, started = STUDIES[title], time.process_time()
    net, name = mk.Network.parse(study.text), study.free[0]
    right, differing = (
        [mk.fit(net, study.seen, x, free=study.free, method=study.method) for x in data]
        for data in (data_sets(study, sets, cv) for cv in (0.0, CV))
    )
    seconds = (time.process_time() - started) / (2 * sets)
    ends = [fit.interval[name] for fit in differing]
    counts = [
        sum(fit.check().rejected for fit in right),
        sum(fit.check().rejected for fit in differing),
        sum(low < float(net[name]) < high for low, high in ends),
        sum(not fit.converged for fit in right + differing),
    ]
    return [title, *map(str, counts), f"{seconds:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(STUDIES))
    parser.add_argument("--data-sets", type=int, default=100)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", mk.MesokinWarning)
    print(markdown_table(HEADER, [row(name, arguments.data_sets) for name in arguments.names]))
    print(f"\n{describe_machine(['jax'])}")


if __name__ == "__main__":
    main()
