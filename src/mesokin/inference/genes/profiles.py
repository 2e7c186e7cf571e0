"""The ends of many intervals at once, by walks along the profiles of the likelihood.

A side is a gene and a direction, which weights the coordinates: one of them for a parameter, and
two for a ratio. Its end is where the lowest cost with that sum held has risen by z² / 2.
"""

from typing import NamedTuple

import numpy as np

from mesokin.inference.genes.points import Costs, Flags, Genes, Numbers, Points, Vectors
from mesokin.inference.genes.scoring import (
    Mask,
    axes_of,
    descend,
    dot,
    outwards,
    settled_gradient,
    times,
)
from mesokin.inference.intervals.normal import LOOSE
from mesokin.inference.transform import STILL_FALLING, ParameterTransform

# A side is left open after so many points or failures, and a point stops after so many steps.
_MOST_POINTS, _MOST_FAILURES, _MOST_STEPS = 30, 4, 40
# Of the cost: the gain that ends a descent, the error of a point, and the fall to another branch.
_LEAST_GAIN, _TOLERANCE, _OTHER_BRANCH = 1e-3, 0.05, 0.03
# A walk ends when its height is this near z in sds, and Newton's last step is this short, as a
# share of the way and as a coordinate. A profile that levels off below z so walks on.
_ARRIVED, _LAST_SHARE, _LAST_STEP = 0.12, 0.1, 0.25
_FIRST_STRIDE, _LONGEST_STRIDE = 1.0, 6.0
# A bracket of this share of the way holds a jump of the profile.
_TIGHT = 2e-3


class Sides(NamedTuple):
    """How far each interval reaches from the optimum, which is infinite if it is open.

    Attributes:
        last: The point of the profile at that end, or the furthest that fits.
    """

    directions: Vectors
    reach: Numbers
    last: Points


class Profiles:
    """Those about the `best` point of each gene.

    Attributes:
        lowest: The lowest point that any walk has met, for each gene.
    """

    def __init__(self, costs: Costs, transform: ParameterTransform, best: Points, z: float) -> None:
        self.costs, self.best, self.z, self.limits = costs, best, z, transform.limits
        self.bounded = np.isfinite(transform.coordinates(transform.unknowns.bounds.T))
        self.lowest = best.copy()

    def of_parameters(self) -> tuple[Sides, Sides]:
        """The lower and the upper side of each coordinate of each gene, and their anchors."""
        count, size = self.best.x.shape
        directions = np.tile(np.kron(np.eye(size), [[-1.0], [1.0]]), (count, 1))
        sides = self._walked(directions, self.best.at(np.arange(count).repeat(2 * size)))
        spans = sides.reach.reshape(-1, 2).max(axis=1).repeat(2)
        loose = (spans > self.z * LOOSE) & (sides.reach < np.inf)
        anchors = Sides(directions[loose], sides.reach[loose], sides.last.at(loose))
        return self._anchored(sides, anchors), anchors

    def of_sums(self, rows: Genes, weights: Vectors, anchors: Sides) -> Sides:
        """The lower and the upper side of each sum, for these `rows` of the best points."""
        directions = np.stack([-weights, weights], axis=1).reshape(-1, weights.shape[1])
        return self._anchored(self._walked(directions, self.best.at(rows.repeat(2))), anchors)

    def _rows(self, points: Points) -> Genes:
        return np.searchsorted(self.best.gene, points.gene)

    def _ceiling(self, points: Points) -> Numbers:
        """The cost at the ends of their genes' intervals."""
        return self.best.cost[self._rows(points)] + self.z**2 / 2

    def _height(self, points: Points) -> Numbers:
        """The root of twice the rise in cost: for a quadratic one, the distance in sds."""
        return np.sqrt(2 * np.maximum(points.cost - self.best.cost[self._rows(points)], 0.0))

    def _distance(self, points: Points, directions: Vectors) -> Numbers:
        return dot(points.x - self.best.x[self._rows(points)], directions)

    def _pinned(self, points: Points, directions: Vectors) -> tuple[Mask, Vectors]:
        """The coordinates that a limit keeps from a much better cost, and which way they pull."""
        pull = -settled_gradient(points, self.limits, directions)
        return outwards(points.x, pull, self.limits) & (np.abs(pull) > STILL_FALLING), pull

    def _heading(self, points: Points, directions: Vectors) -> Vectors:
        frozen = self._pinned(points, directions)[0] & (directions == 0)
        return heading_of(points, directions, frozen)

    def _held(self, points: Points, directions: Vectors, stride: Numbers) -> Points:
        """The lowest points about a `stride` further on than these."""
        most = np.maximum(1.0, 2 * np.abs(stride))[:, None]
        move = np.clip(self._heading(points, directions) * stride[:, None], -most, most)
        x = self.limits.clip(points.x + move)
        for _ in range(2):  # What a limit has taken from the stride goes to what still has room.
            short = (stride - dot(x - points.x, directions))[:, None]
            free = directions * ~outwards(x, directions * short, self.limits)
            x = self.limits.clip(x + free * short / np.maximum(dot(free, free), 1)[:, None])
        first = self.costs(points.gene, x, points.resolution)
        rules = _MOST_STEPS, _LEAST_GAIN, _TOLERANCE
        found, _ = descend(self.costs, first, self.limits, *rules, directions, self._ceiling)
        sure = found.cost + found.errors.sum(axis=1) < self.lowest.cost[self._rows(found)]
        self.lowest.lower_to(self._rows(found)[sure], found.at(sure))
        return found

    def _walked(self, directions: Vectors, inside: Points) -> Sides:
        """Newton's method on the height from points that fit, in a bracket once there is one."""
        count, z, heading = len(directions), self.z, self._heading(inside, directions)
        near, far = self._distance(inside, directions), np.full(count, np.inf)
        sd = np.maximum(dot(times(inside.information, heading), heading), 1e-12) ** -0.5
        target = near + np.minimum(np.maximum(z - self._height(inside), 0.1) * sd, _FIRST_STRIDE)
        reach, going = np.full(count, np.inf), np.arange(count)
        failures, approaches = np.zeros((2, count), int)
        for _ in range(_MOST_POINTS):
            if not len(going):
                break
            own, before = directions[going], near[going]
            found = self._held(inside.at(going), own, target[going] - before)
            distance, height = self._distance(found, own), self._height(found)
            slope = dot(found.gradient, self._heading(found, own))
            step = np.full(len(going), np.inf)
            np.divide((z - height) * height, slope, out=step, where=(slope > 0) & (height > 0))
            fits, failed = height < z, height == np.inf
            failures[going] += failed
            approaches[going] = (approaches[going] + 1) * fits
            near[going] = np.where(fits, distance, before)
            ahead = np.where(distance < far[going], far[going], np.inf)
            far[going] = np.where(fits, ahead, distance)

            short = np.abs(step) < np.minimum(_LAST_SHARE * distance, _LAST_STEP)
            arrived = (np.abs(height - z) < _ARRIVED) & short
            jumps = ~fits & ~failed & (distance - before < _TIGHT * distance)
            at_limit = fits & outwards(found.x, own, self.limits).all(axis=1, where=own != 0)
            left_open = at_limit | (failures[going] == _MOST_FAILURES)
            left_open |= (height > z - _ARRIVED) & self._is_out_of_reach(found, own)
            closed = (arrived | jumps) & ~left_open
            reach[going[closed]] = (distance + np.where(arrived, step, 0.0))[closed]
            inside.put(going[fits | closed], found.at(fits | closed))

            stride = np.clip(2 * (distance - before), _FIRST_STRIDE, _LONGEST_STRIDE)
            bracket = near[going], far[going]
            target[going] = _next(distance + step, *bracket, stride, approaches[going])
            going = going[~(closed | left_open)]
        return Sides(directions, reach, inside)

    def _is_out_of_reach(self, points: Points, directions: Vectors) -> Flags:
        """Whether the profile rises for want of room in the search, rather than for a bound."""
        pinned, pull = self._pinned(points, directions)
        return (pinned & ~np.where(pull > 0, self.bounded[1], self.bounded[0])).any(axis=1)

    def _anchored(self, sides: Sides, anchors: Sides) -> Sides:
        """Walked further where a profile runs lower from the end of a loose interval.

        From an optimum on a plateau, the gradient shows no way to that branch.
        """
        same = sides.last.gene[:, None] == anchors.last.gene
        side, anchor = np.nonzero(same & (sides.reach < np.inf)[:, None])
        other = ((sides.directions[side] != 0) != (anchors.directions[anchor] != 0)).any(axis=1)
        side, starts = side[other], anchors.last.at(anchor[other])
        directions = sides.directions[side]
        strides = sides.reach[side] - self._distance(starts, directions)
        found = self._held(starts, directions, strides)
        lower = sides.last.copy()
        lower.cost[:] = ceiling = self._ceiling(lower) - _OTHER_BRANCH
        lower.lower_to(side, found)
        (again,) = np.nonzero(lower.cost < ceiling)
        further = self._walked(sides.directions[again], lower.at(again))
        sides.reach[again] = np.maximum(sides.reach[again], further.reach)
        sides.last.put(again, further.last)
        return sides


def heading_of(points: Points, directions: Vectors, frozen: Mask) -> Vectors:
    """How the coordinates change along each profile, for each unit of its direction."""
    across = directions / dot(directions, directions)[:, None]
    values, axes = axes_of(points.information, frozen, directions)
    return across - times(axes, times(axes.mT, times(points.information, across)) / values)


def _next(
    newton: Numbers, near: Numbers, far: Numbers, stride: Numbers, approaches: np.ndarray
) -> Numbers:
    """The distance to try."""
    margin = np.where(far < np.inf, (far - near) / 50, 0.0)
    within = (near + margin < newton) & (newton < far - margin)
    # A long stride may have left the valley, so a far end that stays ahead is tried again.
    retried = (newton >= far - margin) & (approaches >= 2)
    choices = [np.minimum(newton, near + stride), newton, far + margin]
    return np.select([far == np.inf, within, retried], choices, (near + far) / 2)
