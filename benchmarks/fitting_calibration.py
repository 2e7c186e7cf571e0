"""How often the 95% intervals of each likelihood cover the truth, and the bias of its estimates.

python benchmarks/fitting_calibration.py [NAME ...] [--data-sets 100]

No data come from the likelihood itself: they are closed forms with noise, or exact simulations.
"""

import argparse
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import mesokin as mk
from reporting import markdown_table

KEY = jax.random.key(0)
HEADER = (
    "likelihood",
    "covered, %",
    "geometric mean over the truth",
    "not converged",
    "CPU s a fit",
)


class Study(NamedTuple):
    """The network and the observation hold the truth."""

    net: mk.Network
    seen: mk.Observation | None
    data: list[Any]
    free: list[str]
    options: dict[str, Any]


def _noisy(values: np.ndarray, sd: float) -> np.ndarray:
    return values + sd * np.random.default_rng(0).normal(size=values.shape)


def _snapshots(net: mk.Network, name: str, ts: np.ndarray, sets: int, cells: int) -> np.ndarray:
    """Other cells at each time."""
    runs = np.asarray(mk.simulate(net, ts, key=KEY, n=sets * cells * len(ts), keep=name)[name])
    return np.einsum("sctt->sct", runs.reshape(sets, cells, len(ts), len(ts)))


def averages(sets: int) -> Study:
    net, ts = mk.Network.parse("0 -> P, k; P -> 0, g; k = 10; g = 0.5"), np.linspace(0.2, 8, 40)
    ys = _noisy(np.tile(20 * (1 - np.exp(-ts / 2)), (sets, 1)), 1.5)
    data, seen = [mk.Data(ts, {"P": y}) for y in ys], mk.Observation("P", sd=1.5)
    return Study(net, seen, data, ["k", "g", "P_sd"], {"method": mk.RateEquations()})


def courses(method: Any, free: list[str], cells: int, sets: int, **options: Any) -> Study:
    net = mk.Network.parse("0 -> P, k; 2 P -> 0, g; k = 50; g = 0.0025")
    ts, seen = np.arange(1, 21) / 4, mk.Observation("P", sd=4.0)
    ys = _noisy(np.asarray(mk.simulate(net, ts, key=KEY, n=sets * cells)["P"]), 4.0)
    data = [mk.Data(ts, {"P": y}) for y in ys.reshape(sets, cells, -1)]
    return Study(net, seen, data, free, {"method": method, **options})


def counts(sets: int) -> Study:
    text = (
        "off <-> on, kon, koff; on -> on + M, kr; M -> 0, 1; kon = 0.5; koff = 1; kr = 20; off = 1"
    )
    net = mk.Network.parse(text)
    data = [mk.Data([0.0], {"M": y}) for y in _snapshots(net, "M", np.array([15.0]), sets, 500)]
    options = {"method": mk.MasterEquation(), "start": "stationary"}
    return Study(net, mk.Observation("M"), data, ["kon", "koff", "kr"], options)


def few_molecules(sets: int) -> Study:
    net, ts = mk.Network.parse("0 -> P, k; P -> 0, g; k = 0.5; g = 1"), np.arange(1, 41) / 4
    ys = _noisy(np.asarray(mk.simulate(net, ts, key=KEY, n=sets * 20)["P"]), 0.2)
    data = [mk.Data(ts, {"P": y}) for y in ys.reshape(sets, 20, -1)]
    return Study(net, mk.Observation("P", sd=0.2), data, ["k", "g"], {"method": mk.EKF()})


def bursts(sets: int) -> Study:
    text = "off <-> on, kon, 10; on -> on + M, kr; M -> 0, 1; kon = 0.1; kr = 300; off = 1"
    net = mk.Network.parse(text)
    data = [mk.Data([0.0], {"M": y}) for y in _snapshots(net, "M", np.array([15.0]), sets, 500)]
    options = {"method": mk.LNA(), "start": "stationary"}
    return Study(net, mk.Observation("M"), data, ["kon", "kr"], options)


def _two_stage() -> mk.Network:
    return mk.models.two_stage(k0=40.0, kdM=2.0, ks=10.0, kdP=0.5)


def moments(sets: int) -> Study:
    net, ts = _two_stage(), np.array([1.0, 2.0, 4.0])
    data = [mk.Data(ts, {"P": y}) for y in _snapshots(net, "P", ts, sets, 60)]
    return Study(net, mk.Observation("P"), data, ["k0", "ks", "kdP"], {"method": mk.LNA()})


def statistics(sets: int) -> Study:
    """The sample mean and Fano factor of 200 cells, with the errors of a normal sample."""
    net, data = _two_stage(), []
    for y in _snapshots(net, "P", np.array([16.0]), sets, 200):
        mean, fano = y.mean(), y.var(ddof=1) / y.mean()
        errors = y.std(ddof=1) / 200**0.5, fano * (2 / 199) ** 0.5
        data.append(mk.Statistics(mean={"P": (mean, errors[0])}, fano={"P": (fano, errors[1])}))
    return Study(net, None, data, ["k0", "ks"], {"method": mk.LNA()})


@functools.cache
def _hill_cells(sets: int) -> np.ndarray:
    """From the full network, after nearly four relaxation times."""
    return _snapshots(mk.models.enzyme(S=200.0), "S", np.array([1500.0]), sets, 100)


def hill(method: Any, sets: int) -> Study:
    """The mean tells the supply, and the noise the molecules per unit."""
    data = [mk.Data([0.0], {"S": y}) for y in _hill_cells(sets)]
    options = {"method": method(["EE", "EES", "SEES"]), "start": "stationary"}
    return Study(mk.models.enzyme(), mk.Observation("S"), data, ["kin", "volume"], options)


STUDIES: dict[str, Callable[[int], Study]] = {
    "RateEquations": averages,
    "EKF": functools.partial(courses, mk.EKF(), ["k", "g", "P_sd"], 5),
    "EKF-few": few_molecules,
    "UKF": functools.partial(courses, mk.UKF(), ["k", "g", "P_sd"], 5),
    "RBPF": functools.partial(courses, mk.RBPF(50), ["k", "g"], 1),
    "MasterEquation": counts,
    "LNA": moments,
    "LNA-bursts": bursts,
    "Statistics": statistics,
    "SSLNA": functools.partial(hill, mk.SSLNA),
    "HLNA": functools.partial(hill, mk.HLNA),
}


def _fits(study: Study, truth: dict[str, float]) -> Iterator[mk.Fit]:
    """Each starts 30% off."""
    guess = {name: value * 1.3 ** (-1) ** i for i, (name, value) in enumerate(truth.items())}
    own = {name: guess.pop(name) for name in truth if study.seen and name in study.seen.parameters}
    net, seen = study.net.set(guess), study.seen and study.seen.set(own)
    for i, data in enumerate(study.data):
        key = jax.random.fold_in(KEY, i)
        yield mk.fit(net, seen, data, free=study.free, key=key, **study.options)


def row(title: str, study: Study) -> list[str]:
    own = study.seen.parameters if study.seen else {}
    truth = {name: float(own[name] if name in own else study.net[name]) for name in study.free}
    covered, logs, failed, clock = [], [], 0, [time.process_time()]
    for found in _fits(study, truth):
        covered.append(
            [found.interval[k][0] <= x <= found.interval[k][1] for k, x in truth.items()]
        )
        logs.append(np.log(np.asarray(found.parameters) / list(truth.values())))
        failed += not found.converged
        clock.append(time.process_time())
    ratios, errors = np.exp(np.mean(logs, axis=0)), np.std(logs, axis=0) / len(logs) ** 0.5
    return [
        title,
        ", ".join(
            f"{k} {100 * x:.0f}" for k, x in zip(truth, np.mean(covered, axis=0), strict=True)
        ),
        ", ".join(f"{x:.4f} ± {x * error:.4f}" for x, error in zip(ratios, errors, strict=True)),
        str(failed),
        f"{np.median(np.diff(clock)):.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(STUDIES))
    parser.add_argument("--data-sets", type=int, default=100)
    arguments = parser.parse_args()
    print(markdown_table(HEADER, []))
    for name in arguments.names:
        print(f"| {' | '.join(row(name, STUDIES[name](arguments.data_sets)))} |", flush=True)


if __name__ == "__main__":
    main()
