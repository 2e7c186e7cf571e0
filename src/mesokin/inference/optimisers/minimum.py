"""The minimum of a smooth cost: descents, and the Hessian's verdict on where they end."""

from typing import NamedTuple

from mesokin.inference.objective import NEAR, Objective, Point
from mesokin.inference.optimisers import lbfgs, scoring
from mesokin.inference.optimisers.curvature import (
    CONVERGED,
    FLAT,
    eigenpairs,
    hessian_at,
    remaining_gain,
    whitening,
)
from mesokin.inference.transform import Limits, Matrix
from mesokin.process.status import Status

# A step that promises to lower the cost by less than this ends a descent.
_LEAST_GAIN = 1e-7


class Minimum(NamedTuple):
    point: Point
    hessian: Matrix
    steps: int
    converged: bool


def descend(
    objective: Objective,
    point: Point,
    limits: Limits,
    max_steps: int,
    hessian: Matrix | None = None,
    least_gain: float = _LEAST_GAIN,
) -> tuple[Point, int]:
    """The point at which a descent stops, and its number of steps. A `hessian` speeds it up."""
    optimiser = scoring if objective.informed else lbfgs
    least_gain = max(least_gain, objective.ripple)
    return optimiser.descend(objective, point, limits, max_steps, hessian, least_gain)


def minimise(
    objective: Objective,
    point: Point,
    limits: Limits,
    max_steps: int,
    hessian: Matrix | None = None,
    tolerance: float = CONVERGED,
    checked: bool = False,
) -> Minimum:
    """Descend, and go on with the Hessian for as long as it promises more.

    If it is to be `checked`, the objective's choices are made to suffice at the minimum.
    """
    # L-BFGS gets a new preconditioner after twice the gradients that one costs.
    steps, leg = 0, max_steps if objective.informed else 2 * len(point.x) + 6
    while True:
        before, helped, allowed = point, hessian is not None, min(leg, max_steps - steps)
        point, used = descend(objective, point, limits, allowed, hessian)
        steps += max(used, 1)
        rechosen = checked and used < allowed and objective.choose(point.x)
        if rechosen:
            point = objective(point.x)
        unfinished = (rechosen or used == leg) and steps < max_steps
        if not objective.informed and (unfinished or hessian is None):
            hessian = hessian_at(objective, point, limits, hessian, rough=True)
        if unfinished:
            continue
        guess = point.information if objective.informed else hessian
        hessian = hessian_at(objective, point, limits, guess)
        if remaining_gain(point, hessian, limits) < tolerance + 3 * objective.ripple:
            if (lower := _off_saddle(objective, point, hessian, limits)) is None:
                point = _polished(objective, point, hessian, limits)
                return Minimum(point, hessian, steps, point.status == Status.OK)
            point = lower
        stuck = helped and abs(before.cost - point.cost) < 10 * _LEAST_GAIN + objective.ripple
        if stuck or steps >= max_steps:
            return Minimum(point, hessian, steps, False)


def _polished(objective: Objective, point: Point, hessian: Matrix, limits: Limits) -> Point:
    """After a last Newton step in the directions that are not flat."""
    basis = whitening(hessian, limits.moving(point.x, point.gradient), flat=1.0)
    trial = objective(limits.clip(point.x - basis @ (point.gradient @ basis)))
    return trial if trial.cost < point.cost and trial.status == Status.OK else point


def _off_saddle(
    objective: Objective, point: Point, hessian: Matrix, limits: Limits
) -> Point | None:
    """A lower point along the most negative curvature, as a symmetric start needs."""
    values, axes = eigenpairs(hessian, limits.moving(point.x, point.gradient))
    if not values.min(initial=0.0) < -FLAT:
        return None
    for length in (NEAR, -NEAR, NEAR / 10, -NEAR / 10):
        trial = objective(limits.clip(point.x + length * axes[:, 0]))
        if trial.cost < point.cost - CONVERGED / 100 - objective.ripple:
            return trial
    return None
