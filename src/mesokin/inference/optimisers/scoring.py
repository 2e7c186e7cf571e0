"""Descending a smooth cost within limits, by Fisher scoring in a trust region.

For least squares that is the Gauss-Newton method. The information misses part of the curvature
where a model fits poorly, so that part is learnt from the gradients along the way, and is used for
as long as it predicts the cost better (Dennis, Gay and Welsch's NL2SOL).

It runs on the host, so that the likelihood is compiled once and a failed point is only a step that
was too long.
"""

import numpy as np

from mesokin.inference.objective import NEAR, Objective, Point
from mesokin.inference.optimisers.curvature import eigenpairs, remaining_gain
from mesokin.inference.transform import Limits, Mask, Matrix, Vector

# The radius bounds the move of each coordinate, in which 1 is a factor of e.
_FIRST_RADIUS, _LARGEST_RADIUS = 1.0, 1.5
# The radius shrinks after a step that gains less of what it promised, and grows after more.
_POOR, _GOOD = 0.25, 0.75
# A step that promises less than this and fails has met the errors of the solver.
_NOISE = 1e-5
# A step that promises less than this and loses more may have met a jump.
_SMALL = 10.0
# With less curvature than this, rounding errors would send steps along a ridge.
_LEAST_CURVATURE = 1e-4
# A damping that makes a step fit its radius is found to within 2%.
_BISECTIONS = 12


def descend(
    objective: Objective,
    point: Point,
    limits: Limits,
    max_steps: int,
    hessian: Matrix | None,
    least_gain: float,
) -> tuple[Point, int]:
    """The point at which a step promises less than `least_gain`, and the number of steps."""
    radius, corrected, missed = _FIRST_RADIUS, False, np.zeros((len(point.x),) * 2)
    if hessian is not None:
        # It may be that of another point, so it is only trusted to say that there is more to gain.
        gains = [remaining_gain(point, each, limits) for each in (hessian, point.information)]
        corrected = gains[0] > gains[1]
        missed = corrected * (hessian - point.information)
    for step in range(max_steps):
        curvature = point.information + corrected * missed
        x, promised = _proposal(point, curvature, limits, radius)
        if min(promised, remaining_gain(point, curvature, limits)) < least_gain:
            return point, step
        trial, length = objective(x), np.abs(x - point.x).max()
        if trial.outgrown and length <= NEAR and objective.choose(x):
            point, radius = objective(point.x), _FIRST_RADIUS
            continue
        jumped = promised < _SMALL and trial.cost > point.cost + promised
        if jumped and objective.likelihood.rugged and objective.choose(point.x):
            point, radius = objective(point.x), _FIRST_RADIUS
            continue
        if trial.ok and trial.cost > point.cost - _POOR * promised:
            trial = _back_into_valley(objective, point, trial, limits, length / 2, promised)
        gain = point.cost - trial.cost
        if gain <= 0 and promised < _NOISE:
            return point, step + 1
        if trial.ok:
            corrected = _predicts_better(missed, point, trial)
        if gain > _GOOD * promised:
            radius = min(max(radius, 2 * length), _LARGEST_RADIUS)
        elif gain < _POOR * promised:
            radius = length / (2 if gain > 0 else 3)
        if gain > 0:
            point, missed = trial, _learnt(missed, point, trial)
    return point, max_steps


def _proposal(
    point: Point, curvature: Matrix, limits: Limits, radius: float
) -> tuple[Vector, float]:
    """Where a quadratic model of the cost leads within the radius and the limits, and its gain."""
    x, moving = point.x, limits.moving(point.x, point.gradient)
    while True:
        move = _damped(point.gradient + curvature @ (x - point.x), curvature, moving, radius)
        with np.errstate(divide="ignore", invalid="ignore"):
            ends = np.where(move > 0, limits.upper, limits.lower)
            room = np.where(move == 0, np.inf, (ends - x) / move)
        first = np.argmin(room)
        if room[first] >= 1:
            break
        # The first coordinate to meet a limit stays there, and the others go on.
        x, radius = limits.clip(x + room[first] * move), radius - room[first] * np.abs(move).max()
        x[first], moving[first] = ends[first], False
    x = limits.clip(x + move)
    move = x - point.x
    return x, float(-point.gradient @ move - move @ curvature @ move / 2)


def _damped(gradient: Vector, curvature: Matrix, among: Mask, radius: float) -> Vector:
    """Newton's step, with as much of Levenberg's damping as keeps it within the radius."""
    values, axes = eigenpairs(curvature, among)
    values, slopes = np.maximum(np.abs(values), _LEAST_CURVATURE), gradient @ axes

    def move(damping: float) -> Vector:
        return -axes @ (slopes / (values + damping))

    if np.abs(move(0.0)).max() <= radius:
        return move(0.0)
    low, high = _LEAST_CURVATURE / 100, float(np.linalg.norm(slopes)) / radius
    for _ in range(_BISECTIONS):
        middle = np.sqrt(low * high)
        low, high = (middle, high) if np.abs(move(middle)).max() > radius else (low, middle)
    return move(high)


def _back_into_valley(
    objective: Objective, point: Point, trial: Point, limits: Limits, radius: float, promised: float
) -> Point:
    """A straight step leaves a curved valley, and a second may return to it further on."""
    x, gain = _proposal(trial, trial.information, limits, radius)
    if trial.cost - gain > point.cost - _POOR * promised:
        return trial
    return min(trial, objective(x), key=lambda point: point.cost)


def _predicts_better(missed: Matrix, point: Point, trial: Point) -> bool:
    """Whether the quadratic model foresees the cost of the trial better with what was `missed`."""
    move = trial.x - point.x
    error = trial.cost - point.cost - point.gradient @ move - move @ point.information @ move / 2
    return bool(abs(error - move @ missed @ move / 2) < abs(error))


def _learnt(missed: Matrix, point: Point, trial: Point) -> Matrix:
    """After the least change that explains how the gradient changed over a step."""
    move, change = trial.x - point.x, trial.gradient - point.gradient
    unexplained = change - (point.information + trial.information) @ move / 2
    # What is missed shrinks with the residuals.
    if (known := abs(move @ missed @ move)) > abs(move @ unexplained):
        missed = missed * abs(move @ unexplained) / known
    error = unexplained - missed @ move
    if not change @ move > 0:
        return missed
    # The update of Davidon, Fletcher and Powell.
    along = change / (change @ move)
    half = np.outer(error - along * (error @ move) / 2, along)
    return missed + half + half.T
