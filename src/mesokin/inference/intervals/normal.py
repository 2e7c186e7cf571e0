"""Intervals from the curvature at an optimum, which are all that a noisy cost allows."""

from typing import NamedTuple

import numpy as np

from mesokin.errors import ModelError
from mesokin.inference.intervals.quantiles import normal_reach
from mesokin.inference.intervals.sandwich import Sandwich, mean_score
from mesokin.inference.objective import Objective, Point
from mesokin.inference.optimisers.adam import NOISY_FLAT
from mesokin.inference.optimisers.curvature import whitening
from mesokin.inference.optimisers.minimum import Minimum

# A coordinate with a larger sd may lie on a plateau, where the gradient shows no way off it.
LOOSE = 1.0


class Side(NamedTuple):
    """One end of an interval.

    Attributes:
        end: Its coordinate, or None if the data set no limit on this side.
        points: Those of the profile that were visited, from the optimum outwards, if it was.
        lost: Whether the likelihood failed before the profile reached a limit or a bound.
    """

    end: float | None
    points: tuple[Point, ...] = ()
    lost: bool = False


class Intervals:
    """Normal intervals in the coordinates.

    Attributes:
        sd: By the curvature alone, as is `covariance`.
        better: A lower point than the optimum, if a profile has met one.
        errors: The covariance of the estimates, which is wider if the likelihood is approximate
            or the data have `rejected` the model.
        z: For each coordinate, how many of its `sd` an interval reaches below and above. If the
            estimate is biased, the interval holds that about the corrected estimate too.
    """

    flat = NOISY_FLAT / 4

    def __init__(
        self, objective: Objective, minimum: Minimum, level: float, rejected: bool
    ) -> None:
        self.objective, self.best, self.hessian = objective, minimum.point, minimum.hessian
        self.limits = objective.limits
        self.better: Point | None = None
        moving = self.limits.moving(self.best.x, self.best.gradient)
        basis = whitening(self.hessian, moving, self.flat)
        whole = whitening(self.hessian, np.ones_like(moving), self.flat)
        self.unbounded_covariance = whole @ whole.T
        # The others vary with those that a bound holds staying there.
        basis = np.hstack([basis, np.diag(np.linalg.norm(whole, axis=1))[:, ~moving]])
        self.covariance = basis @ basis.T
        self.sd = np.sqrt(np.diag(self.covariance))
        scores = objective.scores(self.best.x, rejected)
        # A held coordinate's sd is that of the whole, which its own score alone would overstate.
        inner = Sandwich.of([x * moving for x in scores], basis, rejected)
        outer = Sandwich.of(scores, whole, rejected)
        self.errors = inner.covariance
        reach = np.where(moving, inner.reach(level), outer.reach(level))
        # J is local, so it cannot vouch for a tighter end of a wide interval.
        least = normal_reach(level) * (self.sd > LOOSE / 2)
        bias = self.covariance @ mean_score(objective, self.best.x) if inner.understated else 0.0
        extension = np.maximum(np.outer(bias / self.sd, [1, -1]), 0)
        self.z = np.maximum(reach, least)[:, None] + extension

    def check(self) -> None:
        """Do the work without which an interval `at_hand` could be wrong."""

    def at_hand(self, i: int) -> tuple[Side | None, Side | None]:
        """The ends that are known without further work."""
        return self.sides(i)

    def sides(self, i: int) -> tuple[Side, Side]:
        ends = self.best.x[i] + self.z[i] * self.sd[i] * np.array([-1, 1])
        known = (self.limits.lower[i] < ends) & (ends < self.limits.upper[i])
        known &= self.sd[i] < NOISY_FLAT**-0.5
        return Side(ends[0] if known[0] else None), Side(ends[1] if known[1] else None)

    def curve(self, i: int) -> list[Point]:
        raise ModelError("a particle likelihood is too noisy for profiles: use posterior, or EKF()")


class NoIntervals(Intervals):
    """Those of a search that was stopped, which knows no curvature."""

    def __init__(self, objective: Objective, best: Point) -> None:
        self.objective, self.best, self.better = objective, best, None
        self.hessian = self.errors = self.unbounded_covariance = np.full(best.x.shape * 2, np.nan)
