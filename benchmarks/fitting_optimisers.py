"""Our L-BFGS beside SciPy's L-BFGS-B, on the same compiled cost, gradient, scale and limits.

python benchmarks/fitting_optimisers.py
"""

import contextlib
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from scipy import optimize

import mesokin as mk
from fitting_speed import problem as ring
from mesokin.inference.likelihoods.prepare import LikelihoodOptions
from mesokin.inference.objective import Objective, Point
from mesokin.inference.optimisers.lbfgs import minimise
from mesokin.inference.optimisers.search import scattered, set_up
from outside_data import data_file
from reporting import markdown_table

HEADER = ("problem", "optimiser", "starts that arrive", "median gradients", "median CPU s")
STARTS, MOST_GRADIENTS = 8, 600
# A search has arrived as soon as its cost is this close to the best.
SAME = 0.01


class Stopwatch(Objective):
    """It ends a search that arrives at the `goal`, or takes too many gradients."""

    goal, gradients, arrived = -np.inf, 0, False

    def __call__(self, x: np.ndarray, key: None = None) -> Point:
        point = super().__call__(x)
        self.gradients, self.arrived = self.gradients + 1, point.cost < self.goal
        if self.arrived or self.gradients == MOST_GRADIENTS:
            raise TimeoutError
        return point


def ours(objective: Objective, x: np.ndarray) -> None:
    minimise(objective, objective(x), objective.transform.limits, MOST_GRADIENTS)


def scipys(objective: Objective, x: np.ndarray) -> None:
    """It stops at an infinite cost, so a failure gets a high one, and a stop is a restart."""
    worst = objective(x).cost

    def cost(x: np.ndarray) -> tuple[float, np.ndarray]:
        point = objective(x)
        return (point.cost, point.gradient) if point.ok else (2 * abs(worst), 0 * x)

    bounds = optimize.Bounds(*objective.transform.limits)
    options = {"maxcor": 40, "ftol": 0, "gtol": 0}
    for _ in range(3):
        x = optimize.minimize(
            cost, x, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        ).x


def problems() -> Iterator[tuple]:
    """The title, network, observation, data, free names and bounds of each."""
    yield "Ring, 12 parameters", *ring(12), None
    data = mk.read_data(data_file("jak-stat/experiment1.csv"))
    laws = {"pSTAT": "s1 * phosphorylated", "tSTAT": "s2 * cytoplasmic"}
    seen = mk.Observation(laws, parameters={"s1": 1.0, "s2": 1.0})
    net, free = mk.models.jak_stat(k1=1, k2=1, k3=0.3, tau=8), ["k1", "k2", "k3", "tau", "s1", "s2"]
    yield "JAK-STAT", net, seen, data, free, {"k2": (0, 500)}


def rows(title: str, net: mk.Network, seen: mk.Observation, data: mk.Data, *free) -> Iterator[list]:
    options = LikelihoodOptions(mk.RateEquations(), None, None, None, None)
    likelihood, transform = set_up(net, seen, data, options, *free)
    plain = Objective(likelihood, transform)
    best = minimise(plain, plain(transform.start), transform.limits, 2000).point.cost
    starts = [scattered(transform, key) for key in jax.random.split(jax.random.key(0), STARTS)]

    def timed(search: Callable, x: np.ndarray) -> tuple[bool, int, float]:
        watch, started = Stopwatch(likelihood, transform), time.process_time()
        watch.goal = best + SAME
        with contextlib.suppress(TimeoutError):
            search(watch, x)
        return watch.arrived, watch.gradients, time.process_time() - started

    for name, search in (("ours", ours), ("L-BFGS-B", scipys)):
        arrived, gradients, seconds = map(
            np.array, zip(*(timed(search, x) for x in starts), strict=True)
        )
        medians = f"{np.median(gradients[arrived]):.0f}", f"{np.median(seconds[arrived]):.2f}"
        yield [title, name, f"{arrived.sum()} of {STARTS}", *medians]


if __name__ == "__main__":
    print(markdown_table(HEADER, [row for problem in problems() for row in rows(*problem)]))
