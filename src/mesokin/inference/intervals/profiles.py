"""Intervals from the profile likelihood, and the check of whether the curvature's will do."""

import contextlib
import itertools

import numpy as np

from mesokin.inference.intervals.normal import LOOSE, Intervals, Side
from mesokin.inference.intervals.quantiles import normal_reach
from mesokin.inference.objective import ExhaustedError, Objective, Point
from mesokin.inference.optimisers.curvature import FLAT, remaining_gain, whitening
from mesokin.inference.optimisers.minimum import Minimum, descend, minimise
from mesokin.inference.transform import Limits, Vector

# One side of a profile gives up after so many points or failures, and a point after so many steps.
_MOST_POINTS, _MOST_FAILURES, _MOST_STEPS = 40, 5, 400
# Each anchor costs every other interval two more descents.
_MOST_ANCHORS = 4
# A profile may choose sub-steps or states this often, within this distance of the optimum.
_MOST_CHOICES, _NEAR = 2, 3.0
# In sds: a point whose height is this close to z ends a walk, if Newton's last step is short.
_ARRIVED, _LAST_STEP = 0.04, 0.25
# Of the cost: how closely a point of a profile is minimised, and what counts as a better optimum.
_TOLERANCE, _BETTER = 0.01, 0.05
# For a profile to level off within so small a relative error, a parameter's effect would have to
# fade like its tenth power.
_NARROW = 0.05
# The curvature's interval stands if the profile seems to end within this factor of each end.
_AGREEMENT = 1.2
# From further above the profile than this, a Newton step does not foresee its cost.
_MOST_FORESEEN = 10.0
# The evaluations for all the profiles that nobody asked for, and those that cross a plateau.
_MOST_UNASKED, _ACROSS_A_PLATEAU = 80, 7
_SIGNS = (-1, 1)


class Profiles(Intervals):
    """Each interval ends where the best cost with that coordinate held has risen by z² / 2.

    Attributes:
        loose: The coordinates whose profiles may well meet a better optimum.
        walked: The sides that have been followed, by coordinate and sign.
        quadratic: The coordinates for which the curvature's interval stands.
    """

    flat = FLAT / 100

    def __init__(
        self, objective: Objective, minimum: Minimum, level: float, rejected: bool
    ) -> None:
        super().__init__(objective, minimum, level, rejected)
        self.walked: dict[tuple[int, int], Side] = {}
        self.quadratic: set[int] = set()
        sd = self.sd
        if objective.informed:
            # Differences lend a steep and curved ridge some curvature. The information does not.
            basis = whitening(self.best.information, np.ones(len(sd), bool), self.flat)
            sd = np.maximum(sd, np.linalg.norm(basis, axis=1))
        transform, x = objective.transform, self.best.x
        sd = sd[: len(transform.names)]
        widening = self.z.max(axis=1)[: len(sd)] / normal_reach(level) if rejected else 1.0
        self._narrow = widening * sd * transform.slopes(x) < _NARROW * np.abs(transform.scalars(x))
        loose = np.flatnonzero(sd > LOOSE).tolist()
        self.loose = [] if transform.unknowns.weights is not None else loose

    def check(self) -> None:
        """Keep the curvature's intervals where they hold, and try the other profiles briefly."""
        self._try(self.loose, _MOST_UNASKED)
        if self.better is not None:
            return
        others = [i for i in range(len(self._narrow)) if i not in self.loose]
        # Unless they are narrow, their profiles may run lower from the ends of the loose ones.
        anchored = all(None not in self.at_hand(i) for i in self.loose)
        self.quadratic = {
            i for i in others if (anchored or self._narrow[i]) and self._is_quadratic(i)
        }
        # Weights make each point of a profile slow, and so does a search for the modes of cells.
        slow = self.objective.transform.unknowns.weights is not None or self.objective.ripple
        if anchored and not slow:
            self._try([i for i in others if i not in self.quadratic], _MOST_UNASKED // 2)

    def _try(self, coordinates: list[int], evaluations: int) -> None:
        for i, sign in itertools.product(coordinates, _SIGNS):
            share = max(evaluations // (2 * len(coordinates)), _ACROSS_A_PLATEAU)
            objective = self.objective.limited(share)
            with contextlib.suppress(ExhaustedError):
                self.walked[i, sign] = self._walk(objective, i, sign)
            self._note(objective.lowest or self.best)
            if self.better is not None:
                return

    def _note(self, point: Point) -> None:
        if point.cost < (self.better or self.best).cost - _BETTER:
            self.better = point

    def _is_quadratic(self, i: int) -> bool:
        """Whether the profile rises as the curvature says, going by one evaluation at each end."""
        ends = [side.end for side in super().sides(i) if side.end is not None]
        if len(ends) < 2 or not self.limits.moving(self.best.x, self.best.gradient)[i]:
            return False
        # The profile of a loose coordinate can lead to another branch of this one.
        visited = (point for side in self.walked.values() for point in side.points)
        reach = _AGREEMENT * self.z[i].max() * self.sd[i]
        if any(abs(point.x[i] - self.best.x[i]) > reach for point in visited):
            return False
        return self._narrow[i] or all(self._ends_near(i, end) for end in ends)

    def _ends_near(self, i: int, end: float) -> bool:
        point = self.objective.branch(choices=0)(self.guess(i, end, [self.best]))
        if not point.ok:
            return False
        lowest, move = self._foreseen(i, point, self.limits), end - self.best.x[i]
        # Its slope counts too, since a profile that is levelling off may never get there.
        ratio = self._newton(i, int(np.sign(move)), lowest) / abs(move)
        return point.cost - lowest.cost < _MOST_FORESEEN and 1 / _AGREEMENT < ratio < _AGREEMENT

    def at_hand(self, i: int) -> tuple[Side | None, Side | None]:
        below, above = (self.walked.get((i, sign)) for sign in _SIGNS)
        return super().sides(i) if i in self.quadratic and not above else (below, above)

    def sides(self, i: int) -> tuple[Side, Side]:
        for sign in _SIGNS:
            if (i, sign) not in self.walked:
                with self.objective.showing("profiling"):
                    objective = self.objective.branch(_MOST_CHOICES)
                    self.walked[i, sign] = self._walk(objective, i, sign)
        return self.walked[i, -1], self.walked[i, 1]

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
        # Stopping short in a curved valley would make the interval too tight.
        z = self.z[i, int(x[i] > self.best.x[i])]
        if careful and self.height(point) > 0.98 * z and not self._is_lowest(i, point):
            found = minimise(objective, point, limits, _MOST_STEPS, self.hessian, _TOLERANCE)
            trusted = found.converged or self.height(found.point) < z
            point = found.point if trusted else found.point._replace(cost=np.inf)
        self._note(point)
        return point

    def _is_lowest(self, i: int, point: Point) -> bool:
        """Whether a point is on the profile beyond doubt, with no need of a Hessian of its own."""
        if self.objective.informed:
            gain = point.cost - self._foreseen(i, point, self.limits).cost
            return gain < _TOLERANCE + self.objective.ripple
        expected = abs(point.x[i] - self.best.x[i]) / self.sd[i]
        firm = not self.loose and self.sd[i] < LOOSE / 2
        return firm and 0.6 * expected < self.height(point) < 1.25 * expected

    def guess(self, i: int, value: float, inside: list[Point]) -> Vector:
        """Where the profile through the last points is heading, or else the Hessian's."""
        last = inside[-1].x
        heading = last - inside[-2].x if len(inside) > 1 else self.covariance[i]
        distance = value - last[i]
        most = max(1.0, 2 * abs(distance))
        move = np.clip(heading * distance / heading[i], -most, most) if heading[i] else 0.0
        return self.limits.holding(i, value).clip(last + move)

    def _walk(self, objective: Objective, i: int, sign: int) -> Side:
        """Newton's method on the height, kept within a bracket once there is one."""
        origin, anchors = self.best.x[i], [] if i in self.loose else self._anchors()
        z = self.z[i, int(sign > 0)]
        limit = self.limits.upper[i] if sign > 0 else self.limits.lower[i]
        room, inside, failures, approaches = abs(limit - origin), [self.best], 0, 0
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
            if self.height(point) > z - _ARRIVED and self._is_out_of_reach(i, point, z):
                return Side(None, tuple(inside))
            # A profile that levels off just below z has the height, but Newton's step stays long.
            short = abs(self._newton(i, sign, point) - distance) < min(0.1 * distance, _LAST_STEP)
            if (abs(self.height(point) - z) < _ARRIVED and short) or far - near < 1e-3 * distance:
                starts = (self.limits.holding(i, value).clip(x) for x in anchors)
                other = min([point, *(self.held(objective, i, x) for x in starts)], key=_cost)
                if other.cost > point.cost - 5 * _TOLERANCE:
                    end = np.clip(self._newton(i, sign, point), 0.9 * distance, 1.1 * distance)
                    return Side(origin + sign * end if end < room else None, (*inside, point))
                point, far, inside = other, np.inf, [*inside, other]
            stride = min(max(1.0, 2 * (distance - near)), 4.0)
            if self.height(point) < z:
                near, inside, approaches = distance, [*inside, point], approaches + 1
                far = far if near < far else np.inf
            else:
                far, approaches = distance, 0
            distance = self._newton(i, sign, point)
            if far == np.inf:
                distance = min(distance, near + stride)
            elif distance > far and approaches >= 2:
                # A long stride may have left the valley, so the far end is tried again from here.
                distance = far
            elif not near + (far - near) / 50 < distance < far - (far - near) / 50:
                distance = (near + far) / 2
        return Side(None, tuple(inside), lost=True)

    def _is_out_of_reach(self, i: int, point: Point, z: float) -> bool:
        """Whether a ridge goes on below z, but another parameter is too far out to follow it."""
        transform, far = self.objective.transform, np.full(len(point.x), np.inf)
        if not {*transform.held_back(point.x, point.gradient)} - {transform.names[i]}:
            return False
        return self.height(self._foreseen(i, point, Limits(-far, far))) < z + _ARRIVED

    def _foreseen(self, i: int, point: Point, limits: Limits) -> Point:
        """With the cost that a Newton step of the other coordinates would reach."""
        curvature = point.information if self.objective.informed else self.hessian
        gain = remaining_gain(point, curvature, limits.holding(i, point.x[i]))
        return point._replace(cost=point.cost - gain)

    def _newton(self, i: int, sign: int, point: Point) -> float:
        """The distance from the optimum at which the height's tangent reaches z."""
        gradient = point.gradient
        if self.objective.informed:
            # In a steep valley, the little that the others have yet to move would swamp the slope.
            moving = self.limits.holding(i, point.x[i]).moving(point.x, gradient)
            basis = whitening(point.information, moving)
            gradient = gradient - point.information @ basis @ (gradient @ basis)
        height, slope = self.height(point), sign * gradient[i]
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
