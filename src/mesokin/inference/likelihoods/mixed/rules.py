"""Rules for the mean over a standard normal vector, from the cheapest to the surest.

The first are Gauss rules, which correct Laplace's approximation for skew and kurtosis. The others
are importance samples with heavy tails, laid out as a lattice.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

# By the number of names: the orders of the Gauss rules, and the sizes of the samples, all prime.
_ORDERS = {1: (7, 15), 2: (3, 5), 3: (3, 5)}
_SAMPLES = {1: (31, 127, 509, 2039), 2: (61, 251, 1021, 4093)}
_LARGE_SAMPLES = (251, 1021, 4093, 16381)
# Student's distribution, with a centre as wide as the normal's.
_FREEDOM, _SCALE = 3, 0.9
_MOST_GENERATORS = 128


class Rule(NamedTuple):
    """It is exact for the mean and the covariance. Nodes with no weight only pad it."""

    nodes: Float[Any, "*rules nodes names"]
    log_weights: Float[Any, "*rules nodes"]

    @property
    def spare(self) -> Bool[np.ndarray, "*rules nodes"]:
        return self.log_weights == -np.inf


@functools.cache
def ladder(names: int) -> tuple[Rule, ...]:
    """The last only serves to check the one before it."""
    from scipy import stats

    rough = [_gauss(order, names) for order in _ORDERS.get(names, ())]
    # A Gauss rule would need 3 ** names nodes, where a quadratic has about names² / 2 terms.
    rough = rough or [_sample(stats.norm(), _prime_above(2 * names**2), names)]
    wide = stats.t(_FREEDOM, scale=_SCALE)
    return (*rough, *(_sample(wide, n, names) for n in _SAMPLES.get(names, _LARGE_SAMPLES)))


def first_sample(names: int) -> int:
    """The place in the ladder from which on its rules have heavy tails."""
    return len(_ORDERS.get(names, [None]))


@functools.cache
def table(names: int, count: int) -> Rule:
    """The first `count` rules of the ladder, padded to one size."""
    rules = ladder(names)[:count]
    spare = [len(rules[-1].nodes) - len(rule.nodes) for rule in rules]
    pairs = list(zip(rules, spare, strict=True))
    return Rule(
        np.stack([np.pad(x.nodes, ((0, n), (0, 0))) for x, n in pairs]),
        np.stack([np.pad(x.log_weights, (0, n), constant_values=-np.inf) for x, n in pairs]),
    )


def _gauss(order: int, names: int) -> Rule:
    points, weights = np.polynomial.hermite_e.hermegauss(order)
    places = np.indices((order,) * names).reshape(names, -1).T
    return Rule(points[places], np.log(weights[places] / weights.sum()).sum(axis=1))


def _sample(proposal: Any, size: int, names: int) -> Rule:
    nodes = proposal.ppf(_lattice(size, names))
    logs = np.sum(-(nodes**2) / 2 - proposal.logpdf(nodes), axis=1)
    logs -= np.logaddexp.reduce(logs)
    # The lattice is symmetric, so only the covariance needs this slight correction.
    factor = np.linalg.cholesky((nodes.T * np.exp(logs)) @ nodes)
    return Rule(np.linalg.solve(factor, nodes.T).T, logs)


def _lattice(size: int, names: int) -> Float[np.ndarray, "size names"]:
    """Korobov's points in the unit cube, about its centre, for the most even of some generators."""

    def points(generator: int) -> np.ndarray:
        steps = [pow(generator, i, size) for i in range(names)]
        return np.outer(np.arange(size), steps) % size / size

    def unevenness(x: np.ndarray) -> float:
        return np.prod(1 + 2 * np.pi**2 * (x**2 - x + 1 / 6) / names, axis=1).mean()

    generators = np.unique(np.linspace(2, size // 2, _MOST_GENERATORS).astype(int)).tolist()
    return (min(map(points, generators), key=unevenness) + 0.5) % 1


def _prime_above(least: int) -> int:
    return next(n for n in itertools.count(least) if all(n % k for k in range(2, n)))
