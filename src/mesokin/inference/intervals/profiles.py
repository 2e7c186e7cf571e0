"""Intervals from the profile likelihood, or from the curvature where the cost is noisy."""

import statistics
from typing import NamedTuple

import numpy as np

from mesokin.errors import ModelError
from mesokin.inference.intervals.sandwich import Sandwich, mean_score
from mesokin.inference.objective import Objective, Point
from mesokin.inference.optimisers.adam import NOISY_FLAT
from mesokin.inference.optimisers.curvature import FLAT, whitening
from mesokin.inference.optimisers.lbfgs import Minimum, descend, minimise
from mesokin.inference.transform import Vector

# A coordinate with a larger sd may lie on a plateau, where the gradient shows no way off it.
_LOOSE = 1.0
# One side of a profile gives up after so many points or failures, and a point after so many steps.
_MOST_POINTS, _MOST_FAILURES, _MOST_STEPS = 40, 5, 400
# Each anchor costs every other interval two more descents.
_MOST_ANCHORS = 4
# A profile may choose sub-steps or states this often, within this distance of the optimum.
_MOST_CHOICES, _NEAR = 2, 3.0
# In sds: a point whose height is this close to z ends a walk, and Newton's method does the rest.
_ARRIVED = 0.04
# Of the cost: how closely a point of a profile is minimised, and what counts as a better optimum.
_TOLERANCE, _BETTER = 0.01, 0.05


class Side(NamedTuple):
    """One end of an interval.

    Attributes:
        end: Its coordinate, or None if the data set no limit on this side.
        points: Those of the profile that were visited, from the optimum outwards.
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
        loose: The coordinates whose profiles may well do so.
        errors: The covariance of the estimates, which is wider if the likelihood is approximate.
        z: For each coordinate, how many of its `sd` an interval reaches below and above. If the
            estimate is biased, the interval holds that about the corrected estimate too.
    """

    title, flat = "curvature", NOISY_FLAT / 4

    def __init__(self, objective: Objective, minimum: Minimum, level: float) -> None:
        self.objective, self.best, self.hessian = objective, minimum.point, minimum.hessian
        self.limits = objective.limits
        self.better: Point | None = None
        self.loose: list[int] = []
        moving = self.limits.moving(self.best.x, self.best.gradient)
        basis = whitening(self.hessian, moving, self.flat)
        whole = whitening(self.hessian, np.ones_like(moving), self.flat)
        self.unbounded_covariance = whole @ whole.T
        # The others vary with those that a bound holds staying there.
        basis = np.hstack([basis, np.diag(np.linalg.norm(whole, axis=1))[:, ~moving]])
        self.covariance = basis @ basis.T
        self.sd = np.sqrt(np.diag(self.covariance))
        scores = objective.scores(self.best.x)
        # A held coordinate's sd is that of the whole, which its own score alone would overstate.
        inner = Sandwich.of([x * moving for x in scores], basis)
        outer = Sandwich.of(scores, whole)
        self.errors = inner.covariance
        reach = np.where(moving, inner.reach(level), outer.reach(level))
        # J is local, so it cannot vouch for a tighter end of a wide interval.
        least = statistics.NormalDist().inv_cdf((1 + level) / 2) * (self.sd > _LOOSE / 2)
        bias = self.covariance @ mean_score(objective, self.best.x) if inner.understated else 0.0
        extension = np.maximum(np.outer(bias / self.sd, [1, -1]), 0)
        self.z = np.maximum(reach, least)[:, None] + extension

    def sides(self, i: int) -> tuple[Side, Side]:
        ends = self.best.x[i] + self.z[i] * self.sd[i] * np.array([-1, 1])
        known = (self.limits.lower[i] < ends) & (ends < self.limits.upper[i])
        known &= self.sd[i] < NOISY_FLAT**-0.5
        return Side(ends[0] if known[0] else None), Side(ends[1] if known[1] else None)

    def curve(self, i: int) -> list[Point]:
        raise ModelError("a particle likelihood is too noisy for profiles: use posterior, or EKF()")


class Profiles(Intervals):
    """Each interval ends where the best cost with that coordinate held has risen by z² / 2."""

    title, flat = "profile likelihood", FLAT / 100

    def __init__(self, objective: Objective, minimum: Minimum, level: float) -> None:
        super().__init__(objective, minimum, level)
        self._sides: dict[int, tuple[Side, Side]] = {}
        named = np.flatnonzero(self.sd[: len(objective.transform.names)] > _LOOSE)
        self.loose = [] if objective.transform.unknowns.weights is not None else named.tolist()

    def sides(self, i: int) -> tuple[Side, Side]:
        if i not in self._sides:
            with self.objective.showing("profiling"):
                anchors = [] if i in self.loose else self._anchors()
                self._sides[i] = self._walk(i, -1, anchors), self._walk(i, 1, anchors)
        return self._sides[i]

    def _anchors(self) -> list[Vector]:
        """The ends of loose intervals. Other profiles may run lower from there than from here."""
        sides = (side for i in self.loose for side in self.sides(i) if side.end is not None)
        return [side.points[-1].x for side in sides][:_MOST_ANCHORS]

    def height(self, point: Point) -> float:
        """The root of twice the rise in cost: for a quadratic one, the distance in sds."""
        return float(np.sqrt(2 * max(point.cost - self.best.cost, 0.0)))

    def held(self, objective: Objective, i: int, x: Vector, careful: bool = False) -> Point:
        """The lowest point with coordinate i where it is in `x`."""
        limits, point = self.limits.holding(i, x[i]), objective(x)
        if point.outgrown and abs(x[i] - self.best.x[i]) < _NEAR:
            point = objective.reach(x)
        if not point.ok:
            return point
        point, _ = descend(
            objective, point, limits, _MOST_STEPS // 4, self.hessian, _TOLERANCE / 30
        )
        height, expected = self.height(point), abs(x[i] - self.best.x[i]) / self.sd[i]
        z = self.z[i, int(x[i] > self.best.x[i])]
        firm = not self.loose and self.sd[i] < _LOOSE / 2
        quadratic = firm and 0.6 * expected < height < 1.25 * expected
        # Stopping short in a curved valley would make the interval too tight.
        if careful and height > 0.98 * z and not quadratic:
            found = minimise(objective, point, limits, _MOST_STEPS, self.hessian, _TOLERANCE)
            trusted = found.converged or self.height(found.point) < z
            point = found.point if trusted else found.point._replace(cost=np.inf)
        if point.cost < (self.better or self.best).cost - _BETTER:
            self.better = point
        return point

    def guess(self, i: int, value: float, inside: list[Point]) -> Vector:
        """Where the profile through the last points is heading, or else the Hessian's."""
        last = inside[-1].x
        heading = last - inside[-2].x if len(inside) > 1 else self.covariance[i]
        distance = value - last[i]
        most = max(1.0, 2 * abs(distance))
        move = np.clip(heading * distance / heading[i], -most, most) if heading[i] else 0.0
        return self.limits.holding(i, value).clip(last + move)

    def _walk(self, i: int, sign: int, anchors: list[Vector]) -> Side:
        """Newton's method on the height, kept within a bracket once there is one."""
        objective, origin = self.objective.branch(_MOST_CHOICES), self.best.x[i]
        transform, z = objective.transform, self.z[i, int(sign > 0)]
        limit = self.limits.upper[i] if sign > 0 else self.limits.lower[i]
        room, inside, failures = abs(limit - origin), [self.best], 0
        near, far, distance = 0.0, np.inf, min(z * self.sd[i], 1.0)
        for _ in range(_MOST_POINTS):
            if near >= room:
                return Side(None, tuple(inside))
            distance = min(distance, room)
            value = limit if distance == room else origin + sign * distance
            point = self.held(objective, i, self.guess(i, value, inside), careful=True)
            if point.cost == np.inf:
                if (failures := failures + 1) == _MOST_FAILURES:
                    break
                distance = near + (distance - near) / 3
                continue
            if abs(self.height(point) - z) < _ARRIVED or far - near < 1e-3 * distance:
                if {*transform.held_back(point.x, point.gradient)} - {transform.names[i]}:
                    # The ridge goes on, but another parameter is too far out to follow it.
                    return Side(None, tuple(inside))
                starts = (self.limits.holding(i, value).clip(x) for x in anchors)
                other = min([point, *(self.held(objective, i, x) for x in starts)], key=_cost)
                if other.cost > point.cost - 5 * _TOLERANCE:
                    end = np.clip(self._newton(i, sign, point), 0.9 * distance, 1.1 * distance)
                    return Side(origin + sign * end if end < room else None, (*inside, point))
                point, far, inside = other, np.inf, [*inside, other]
            stride = min(max(1.0, 2 * (distance - near)), 4.0)
            if self.height(point) < z:
                near, inside = distance, [*inside, point]
            else:
                far = distance
            distance = self._newton(i, sign, point)
            if far == np.inf:
                distance = min(distance, near + stride)
            elif not near + (far - near) / 50 < distance < far - (far - near) / 50:
                distance = (near + far) / 2
        return Side(None, tuple(inside), lost=True)

    def _newton(self, i: int, sign: int, point: Point) -> float:
        """The distance from the optimum at which the height's tangent reaches z."""
        height, slope = self.height(point), sign * point.gradient[i]
        if slope <= 0 or height == 0:
            return np.inf
        z = self.z[i, int(sign > 0)]
        return abs(point.x[i] - self.best.x[i]) + (z - height) * height / slope

    def curve(self, i: int) -> list[Point]:
        """The profile at evenly spaced points, to a little beyond each end of the interval."""
        points = [self.best]
        for sign, side in zip((-1, 1), self.sides(i), strict=True):
            objective, outer = self.objective.branch(_MOST_CHOICES), side.points[-1]
            path = np.array([point.x for point in side.points])
            distances = np.abs(path[:, i] - self.best.x[i])
            fractions = np.arange(7 if side.end is None else 9, 0, -1) / 7
            with objective.showing("profiling"):
                for distance in fractions * distances[-1] if distances[-1] else ():
                    limits = self.limits.holding(
                        i, self.limits.clip(self.best.x + sign * distance)[i]
                    )
                    between = np.array([np.interp(distance, distances, x) for x in path.T])
                    # With a loose parameter a profile can have two branches: follow both.
                    starts = (between, outer.x) if self.loose else (between,)
                    outer = min(
                        (self.held(objective, i, limits.clip(x)) for x in starts), key=_cost
                    )
                    points.append(outer)
        return sorted((point for point in points if point.ok), key=lambda point: point.x[i])


def _cost(point: Point) -> float:
    return point.cost
