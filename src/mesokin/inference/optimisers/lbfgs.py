"""Descending a smooth cost within limits by L-BFGS, where coordinates are too many for scoring.

The directions are optax's. The line search runs in Python, so that the likelihood is compiled once
and a failed point is only a step that was too long.
"""

import functools
from typing import Any

import numpy as np

from mesokin.inference.objective import NEAR, Objective, Point
from mesokin.inference.optimisers.curvature import CONVERGED, whitening
from mesokin.inference.transform import Limits, Matrix, Vector
from mesokin.numerics.compiled import jit

# Gradients cost far more than directions do, so many are remembered.
_MEMORY = 40
# No coordinate moves further in one step.
_LONGEST_STEP = 1.5
# A preconditioned descent ends after this many steps that together gain less than `CONVERGED`.
_PATIENCE = 3
# Wolfe's usual conditions: the share of the promised gain to get, and of the slope that may remain.
_SUFFICIENT, _FLATTER = 1e-4, 0.9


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
    hessian: Matrix | None,
    least_gain: float,
) -> tuple[Point, int]:
    """The point at which L-BFGS stops, and its number of steps."""
    (init, update), size = _directions(), len(point.x)
    moving, state, z, basis = np.zeros(0), None, np.zeros(size), np.eye(size)
    costs = [np.inf] * _PATIENCE
    for step in range(max_steps):
        # Along a plateau, steps would go on promising a little for a long time.
        if costs[-_PATIENCE] - point.cost < CONVERGED and hessian is not None:
            return point, step
        now_moving = limits.moving(point.x, point.gradient)
        if not np.array_equal(now_moving, moving):
            moving, state = now_moving, None
            basis = np.eye(size)[:, moving] if hessian is None else whitening(hessian, moving)
            basis = np.pad(basis, ((0, 0), (0, size - moving.sum())))
        fresh, slope = state is None, point.gradient @ basis
        uphill, state = update(slope, init(z) if fresh else state, z)
        # With a Hessian, the first step is Newton's.
        heading = -slope if fresh and hessian is not None else -np.asarray(uphill)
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
            point, z = found, z + length * heading
            state = state if convex and not clipped else None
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
        if trial.outgrown and length * size <= NEAR and not best[1]:
            return trial, length
        promised = point.gradient @ (trial.x - point.x)
        if trial.cost < min(best[0].cost, point.cost + _SUFFICIENT * promised):
            best = trial, length
            flatter = trial.gradient @ direction > _FLATTER * slope
            if flatter or length >= longest or overshot:
                break
            length = min(4 * length, longest)
        elif best[1]:
            break
        else:
            # The lowest point of the parabola through what is known.
            lowest = -slope * length / (2 * (trial.cost - point.cost - slope * length))
            length *= min(max(lowest, 0.1), 0.5) if trial.ok else 0.3
            overshot = True
    return best
