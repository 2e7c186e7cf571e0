"""Minimising a smooth cost within a box, by L-BFGS with a check of the result.

The directions are optax's. The line search runs in Python, so that the likelihood is compiled once
and a failed point is only a step that was too long.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from mesokin.inference.objective import Objective, Point
from mesokin.inference.optimisers.curvature import (
    FLAT,
    Matrix,
    fine_hessian,
    modes,
    remaining_gain,
    rough_hessian,
    whitening,
)
from mesokin.inference.transform import Limits, Vector
from mesokin.numerics.compiled import jit
from mesokin.process.status import Status

_MEMORY = 40
# No coordinate moves further in one step, and sub-steps or states are chosen again only for a point
# that is near: one far off may be absurdly costly.
_LONGEST_STEP = 1.5
_NEAR = 0.3
# Of the cost: a step that promises less ends a descent, and a Newton step that does is convergence.
_LEAST_STEP_GAIN = 1e-7
CONVERGED = 1e-3
_PATIENCE = 3


class Minimum(NamedTuple):
    point: Point
    hessian: Matrix
    steps: int
    converged: bool


def minimise(
    objective: Objective,
    point: Point,
    limits: Limits,
    max_steps: int,
    hessian: Matrix | None = None,
    tolerance: float = CONVERGED,
    checked: bool = False,
) -> Minimum:
    """Descend, and go on with the Hessian as a preconditioner for as long as it promises more.

    If it is to be `checked`, the surface's choices are made to suffice at the minimum.
    """
    steps, leg = 0, 2 * len(point.x) + 6
    while True:
        before, allowed = point, min(leg, max_steps - steps)
        point, used = descend(objective, point, limits, allowed, hessian)
        steps += max(used, 1)
        rechosen = checked and used < allowed and objective.choose(point.x)
        if rechosen:
            point = objective(point.x)
        if (rechosen or used == leg) and steps < max_steps:
            hessian = rough_hessian(objective, point, limits, hessian)
            continue
        preconditioned, hessian = (
            hessian is not None,
            fine_hessian(objective, point, limits, hessian),
        )
        if remaining_gain(point, hessian, limits) < tolerance:
            if (lower := _off_saddle(objective, point, hessian, limits)) is None:
                point = _polished(objective, point, hessian, limits)
                return Minimum(point, hessian, steps, point.status == Status.OK)
            point = lower
        stuck = preconditioned and abs(before.cost - point.cost) < 10 * _LEAST_STEP_GAIN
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
    values, axes = modes(hessian, limits.moving(point.x, point.gradient))
    for length in (0.3, -0.3, 0.03, -0.03) if len(values) and values[0] < -FLAT else ():
        trial = objective(limits.clip(point.x + length * axes[:, 0]))
        if trial.cost < point.cost - 1e-5:
            return trial
    return None


@functools.cache
def _directions() -> tuple[Any, Any]:
    import optax

    memory = optax.scale_by_lbfgs(_MEMORY)
    return jit(memory.init), jit(memory.update)


def descend(
    objective: Objective,
    point: Point,
    limits: Limits,
    max_steps: int,
    hessian: Matrix | None = None,
    least_gain: float = _LEAST_STEP_GAIN,
) -> tuple[Point, int]:
    """The point at which L-BFGS stops, and its number of steps."""
    (init, update), size = _directions(), len(point.x)
    moving, state, z, basis = np.zeros(0), None, np.zeros(size), np.eye(size)
    costs = [np.inf] * _PATIENCE
    for step in range(max_steps):
        # Along a plateau, steps would go on promising a little for a long time.
        if costs[-_PATIENCE] - point.cost < CONVERGED and hessian is not None:
            return point, step
        if not np.array_equal(moving, moving := limits.moving(point.x, point.gradient)):
            basis = np.eye(size)[:, moving] if hessian is None else whitening(hessian, moving)
            basis, state = np.pad(basis, ((0, 0), (0, size - moving.sum()))), None
        fresh = state is None
        heading, state = update(point.gradient @ basis, init(z) if fresh else state, z)
        heading = -(
            point.gradient @ basis if fresh and hessian is not None else np.asarray(heading)
        )
        direction = basis @ heading
        if not -point.gradient @ direction > 2 * least_gain:
            return point, step
        found, length = _line_search(objective, point, direction, limits, least_gain)
        if found.outgrown and objective.choose(found.x):
            point, state, costs = objective(point.x), None, [np.inf] * _PATIENCE
        elif found.cost < point.cost:
            costs.append(point.cost)
            clipped = not np.array_equal(found.x, point.x + length * direction)
            convex = (found.gradient - point.gradient) @ direction > 0
            point, z, state = found, z + length * heading, state if convex and not clipped else None
        elif fresh:
            return point, step
        else:
            state = None
    return point, max_steps


def _line_search(
    objective: Objective, point: Point, direction: Vector, limits: Limits, least_gain: float
) -> tuple[Point, float]:
    """A point that meets the weak Wolfe conditions, or the best one found, and its step length.

    A point close by for which the choices do not suffice is returned at once.
    """
    slope, size = float(point.gradient @ direction), float(np.abs(direction).max())
    longest = _LONGEST_STEP / size
    length, best, overshot = min(1.0, longest), (point, 0.0), False
    while -slope * length > least_gain:
        trial = objective(limits.clip(point.x + length * direction))
        if trial.outgrown and length * size <= _NEAR and not best[1]:
            return trial, length
        promised = point.gradient @ (trial.x - point.x)
        if trial.cost < min(best[0].cost, point.cost + 1e-4 * promised):
            best = trial, length
            flatter = trial.gradient @ direction > 0.9 * slope
            if flatter or length >= longest or overshot:
                break
            length = min(4 * length, longest)
        elif best[1]:
            break
        else:
            # The lowest point of the parabola through what is known.
            lowest = -slope * length / (2 * (trial.cost - point.cost - slope * length))
            overshot, length = True, length * (min(max(lowest, 0.1), 0.5) if trial.ok else 0.3)
    return best
