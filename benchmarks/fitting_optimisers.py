"""Scoring beside our L-BFGS and SciPy's L-BFGS-B, on the same cost, scale and limits.

python benchmarks/fitting_optimisers.py [--optimisers scoring L-BFGS L-BFGS-B] [--problems ring ...]
"""

import argparse
import contextlib
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from scipy import optimize

import mesokin as mk
from fitting_first import counts, time_courses
from fitting_speed import problem as ring
from mesokin.inference.likelihoods.condition import LikelihoodOptions
from mesokin.inference.objective import Objective, Point, set_up
from mesokin.inference.optimisers.minimum import minimise
from outside_data import data_file
from reporting import markdown_table

HEADER = ("problem", "optimiser", "starts that arrive", "median evaluations", "median CPU s")
STARTS, MOST_EVALUATIONS = 8, 600
# A search has arrived as soon as its cost is this close to the best.
SAME = 0.01


class Stopwatch(Objective):
    """It ends a search that arrives at the `goal`, or takes too many evaluations."""

    goal, evaluations, arrived = -np.inf, 0, False

    def __call__(self, x: np.ndarray, key: None = None) -> Point:
        point = super().__call__(x)
        self.evaluations, self.arrived = self.evaluations + 1, point.cost < self.goal
        if self.arrived or self.evaluations == MOST_EVALUATIONS:
            raise TimeoutError
        return point


def ours(objective: Objective, x: np.ndarray) -> None:
    if (point := objective(x)).ok:
        minimise(objective, point, objective.limits, MOST_EVALUATIONS)


def scipys(objective: Objective, x: np.ndarray) -> None:
    """It stops at an infinite cost, so a failure gets a high one, and a stop is a restart."""
    worst = objective(x).cost

    def cost(x: np.ndarray) -> tuple[float, np.ndarray]:
        point = objective(x)
        return (point.cost, point.gradient) if point.ok else (2 * abs(worst), 0 * x)

    bounds = optimize.Bounds(*objective.limits)
    options = {"maxcor": 40, "ftol": 0, "gtol": 0}
    for _ in range(3):
        x = optimize.minimize(
            cost, x, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        ).x


def jak_stat() -> tuple:
    data = mk.read_data(data_file("jak-stat/experiment1.csv"))
    laws = {"pSTAT": "s1 * phosphorylated", "tSTAT": "s2 * cytoplasmic"}
    seen = mk.Observation(laws, parameters={"s1": 1.0, "s2": 1.0})
    net, free = mk.models.jak_stat(k1=1, k2=1, k3=0.3, tau=8), ["k1", "k2", "k3", "tau", "s1", "s2"]
    return net, seen, data, AVERAGES, free, {"k2": (0, 500)}


def ring_of_12() -> tuple:
    *given, free = ring(12)
    return *given, AVERAGES, free


def posed(make: Callable[[], dict]) -> tuple:
    call = make()
    options = LikelihoodOptions(call["method"], call.get("start"))
    return call["net"], call["observation"], call["data"], options, call["free"]


AVERAGES = LikelihoodOptions(mk.RateEquations())
# What `set_up` takes.
PROBLEMS = {
    "ring": ring_of_12,
    "jak-stat": jak_stat,
    "time-courses": lambda: posed(time_courses),
    "counts": lambda: posed(counts),
}
OPTIMISERS = {"scoring": ours, "L-BFGS": ours, "L-BFGS-B": scipys}


def rows(title: str, optimisers: list[str]) -> Iterator[list]:
    likelihood, transform = set_up(*PROBLEMS[title]())
    plain = Objective(likelihood, transform)
    best = minimise(plain, plain(transform.start), transform.limits, 2000, checked=True).point.cost
    starts = [transform.scattered(key) for key in jax.random.split(jax.random.key(0), STARTS)]

    def timed(name: str, x: np.ndarray) -> tuple[bool, int, float]:
        watch = Stopwatch(plain.likelihood, transform)
        watch.informed = name == "scoring"
        watch.reach(x)
        watch.goal, watch.evaluations, started = best + SAME, 0, time.process_time()
        with contextlib.suppress(TimeoutError):
            OPTIMISERS[name](watch, x)
        return watch.arrived, watch.evaluations, time.process_time() - started

    for name in optimisers:
        arrived, evaluations, seconds = np.transpose([timed(name, x) for x in starts])
        medians = np.median([evaluations[arrived > 0], seconds[arrived > 0]], axis=1)
        yield [title, name, f"{arrived.sum():.0f} of {STARTS}", *map("{:.3g}".format, medians)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimisers", nargs="+", choices=OPTIMISERS, default=OPTIMISERS)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    given = parser.parse_args()
    print(markdown_table(HEADER, [x for k in given.problems for x in rows(k, given.optimisers)]))
