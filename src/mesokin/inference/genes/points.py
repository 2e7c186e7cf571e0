"""Many points of many genes' costs, and what a search asks of those costs."""

from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

Genes = Int[np.ndarray, " points"]
Numbers = Float[np.ndarray, " points"]
Flags = Bool[np.ndarray, " points"]
Vectors = Float[np.ndarray, "points coordinates"]
Matrices = Float[np.ndarray, "points coordinates coordinates"]
Resolution = Int[np.ndarray, "points choices"]

# One gene gets no more states than this, so that none can hold up the others.
MOST_STATES = 70_000
TOO_LARGE = "too many states: the counts are too large"


class Points(NamedTuple):
    """The cost is the negative of the log-likelihood and log-prior, and infinite for a failure.

    Attributes:
        resolution: How far each choice of states or time steps has been refined.
        information: An estimate of the Hessian.
        errors: What each of those choices may have changed the cost by.
        possible: Whether the chance of every cell's count is large enough to be known.
    """

    gene: Genes
    x: Vectors
    resolution: Resolution
    cost: Numbers
    gradient: Vectors
    information: Matrices
    log_likelihood: Numbers
    errors: Float[np.ndarray, "points choices"]
    possible: Flags

    @classmethod
    def unknown(cls, gene: Genes, x: Vectors, resolution: Resolution) -> "Points":
        """Failures, to be filled in."""
        given, cost = (gene.copy(), x.copy(), resolution.copy()), np.full(len(x), np.inf)
        slopes = np.zeros(x.shape), np.zeros((*x.shape, x.shape[1]))
        return cls(*given, cost, *slopes, -cost, np.zeros(resolution.shape), np.zeros(len(x), bool))

    def checked(self) -> "Points":
        """With a failure in the place of each that is not finite."""
        sums = self.gradient.sum(axis=1), self.information.sum(axis=(1, 2)), self.errors.sum(axis=1)
        if len(failed := np.flatnonzero(~np.isfinite([self.cost, *sums]).all(axis=0))):
            self.put(failed, Points.unknown(*self.at(failed)[:3]))
        return self

    def at(self, places: np.ndarray) -> "Points":
        """A copy of some of them."""
        return Points(*(field[places] for field in self))

    def copy(self) -> "Points":
        return Points(*(field.copy() for field in self))

    def put(self, places: np.ndarray, others: "Points") -> None:
        for field, other in zip(self, others, strict=True):
            field[places] = other

    def lower_to(self, places: np.ndarray, others: "Points") -> None:
        """Put the lowest of the `others` for each of the `places`, if it is lower."""
        order = np.lexsort((others.cost, places))
        lowest = order[np.unique(places[order], return_index=True)[1]]
        lowest = lowest[others.cost[lowest] < self.cost[places[lowest]]]
        self.put(places[lowest], others.at(lowest))


class Costs(Protocol):
    """The costs of some genes, which are numbered from 0."""

    @property
    def coarsest(self) -> Resolution:
        """Where each gene starts."""
        ...

    def __call__(self, gene: Genes, x: Vectors, resolution: Resolution) -> Points: ...

    def finer(self, points: Points, allowed: Numbers) -> Resolution:
        """A resolution nearer to the `allowed` error, or the same if there is none."""
        ...


def refine(costs: Costs, points: Points, among: np.ndarray, allowed: Numbers) -> np.ndarray:
    """Bring some points within their `allowed` errors, as far as possible, and name the changed."""
    changed = np.zeros(len(points.cost), bool)
    while len(among := among[points.errors[among].sum(axis=1) > allowed[among]]):
        finer = costs.finer(points.at(among), allowed[among])
        differs = (finer != points.resolution[among]).any(axis=1)
        among = among[differs]
        points.put(among, costs(points.gene[among], points.x[among], finer[differs]))
        changed[among] = True
    return np.flatnonzero(changed)
