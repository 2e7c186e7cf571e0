"""The coverage of mixed-effects fits, and how often their check rejects the right model.

    python benchmarks/fitting_mixed.py [NAME ...] [--data-sets 100]

The data are exact simulations of cells whose rates NumPy has drawn. Each fit starts 30% off.
"""

import argparse
import time
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

import mesokin as mk
from reporting import describe_machine, markdown_table

HEADER = ("Data", "95% intervals that cover", "Rejected", "Not converged", "CPU s a fit")
BIRTH_DEATH = "0 -> X, k; X -> 0, g"
TRUTH = {"mean": 20.0, "cv": 0.3, "g": 0.5}


class Study(NamedTuple):
    """So many `cells` are followed through the times or, for `snapshots`, taken at each."""

    method: Any
    sd: float
    ts: np.ndarray
    cells: int
    snapshots: bool


STUDIES = {
    "courses": Study(mk.EKF(), 2.0, np.arange(1, 21) / 2, 30, False),
    "snapshots": Study(mk.MasterEquation(), 0.0, np.array([0.5, 1.0, 2.0, 4.0]), 100, True),
    "snapshots, LNA": Study(mk.LNA(), 2.0, np.array([1.0, 2.0, 4.0, 8.0]), 100, True),
}


def data_sets(study: Study, sets: int) -> list[mk.Data]:
    rng, (ts, cells) = np.random.default_rng(0), (study.ts, study.cells)
    n, sd = sets * cells * (len(ts) if study.snapshots else 1), np.log1p(TRUTH["cv"] ** 2) ** 0.5
    rates = TRUTH["mean"] * rng.lognormal(-(sd**2) / 2, sd, n)
    net = mk.Network.parse(BIRTH_DEATH, {"k": 1.0, "g": TRUTH["g"]})
    runs = mk.simulate(net, ts, key=jax.random.key(0), n=n, vary={"k": rates})
    ys = np.asarray(runs["X"]).reshape(sets, cells, -1, len(ts))
    ys = np.einsum("sctt->sct", ys) if study.snapshots else ys[:, :, 0]
    return [mk.Data(ts, {"X": y}) for y in rng.normal(ys, study.sd)]


def row(title: str, sets: int) -> list[str]:
    study, started = STUDIES[title], time.process_time()
    first = {name: 1.3 * value for name, value in TRUTH.items()}
    net = mk.Network.parse(f"{BIRTH_DEATH}; k ~ lognormal(mean, cv)", first)
    seen = mk.Observation("X", sd=study.sd) if study.sd else mk.Observation("X")
    fits = [
        mk.fit(net, seen, data, free=list(TRUTH), method=study.method)
        for data in data_sets(study, sets)
    ]
    covered = {
        name: sum(fit.interval[name][0] < value < fit.interval[name][1] for fit in fits)
        for name, value in TRUTH.items()
    }
    return [
        title,
        ", ".join(f"{name} {count}" for name, count in covered.items()),
        str(sum(fit.check().rejected for fit in fits)),
        str(sum(not fit.converged for fit in fits)),
        f"{(time.process_time() - started) / sets:.1f}",
    ]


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
