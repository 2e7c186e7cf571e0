"""Many descents at once, by the method of `optimisers.scoring`.

That takes one point at a time, and its Python would take many times as long as a small gene's
likelihood. Here each step serves all the descents that are still going, and one may also hold a
sum of coordinates still, as the profile of a ratio does.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool

from mesokin.inference.genes.points import Costs, Flags, Matrices, Numbers, Points, Vectors, refine
from mesokin.inference.transform import Limits

Mask = Bool[np.ndarray, "points coordinates"]

# The radius bounds the length of a move, in which 1 is a factor of e.
_FIRST_RADIUS, _LARGEST_RADIUS = 1.5, 3.0
# The radius shrinks after a step that gains less of what it promised, and grows after more.
_POOR, _GOOD = 0.25, 0.75
# With less curvature than this, rounding errors would send steps along a ridge.
_LEAST_CURVATURE = 1e-4
# Newton's method finds the damping that fits a step to its radius.
_DAMPING_STEPS = 3
# A coordinate this near a limit is on it.
_TOUCHING = 1e-9


def descend(
    costs: Costs,
    points: Points,
    limits: Limits,
    max_steps: int,
    least_gain: float,
    tolerance: float,
    held: Vectors | None = None,
    ceiling: Callable[[Points], Numbers] = lambda points: points.cost,
) -> tuple[Points, Flags]:
    """Where a step promises less than `least_gain`, and whether each descent got there.

    Args:
        tolerance: The error that the cost may have there. On the way it may be as large as a gain.
        held: For each descent, the weights of a sum of coordinates that stays as it is.
        ceiling: The costs above which the points will be thrown away. A higher one may err by half
            of its excess, which spares the many states that absurd values need.
    """
    points, count = points.copy(), len(points.cost)
    held = np.zeros_like(points.x) if held is None else held
    radius, allowed = np.full(count, _FIRST_RADIUS), np.full(count, np.inf)
    missed, corrected = np.zeros_like(points.information), np.zeros(count, bool)
    going, arrived = np.arange(count), np.zeros(count, bool)
    for _ in range(max_steps):
        with np.errstate(invalid="ignore"):
            leeway = np.fmax(allowed, (points.cost - ceiling(points)) / 2)
        radius[refine(costs, points, going, leeway)] = _FIRST_RADIUS
        if not len(going := going[points.cost[going] < np.inf]):
            break
        here = points.at(going)
        curvature = here.information + corrected[going, None, None] * missed[going]
        move, promised, cut = _proposal(here, curvature, limits, radius[going], held[going])
        stops = (promised < least_gain) & ~cut
        accurate = (allowed[going] <= tolerance) | (here.errors.sum(axis=1) <= tolerance)
        arrived[going[stops & accurate]], allowed[going[stops]] = True, tolerance

        some, here, promised = going[~stops], here.at(~stops), promised[~stops]
        trial = costs(here.gene, limits.clip(here.x + move[~stops]), here.resolution)
        gain, length = here.cost - trial.cost, np.linalg.norm(trial.x - here.x, axis=1)
        # A step that only reaches a limit may be too short to gain anything.
        taken = (gain > 0) | (cut[~stops] & (gain > -least_gain))
        wider = np.clip(2 * length, radius[some], _LARGEST_RADIUS)
        radius[some] = np.select(
            [~taken, cut[~stops], gain < _POOR * promised, gain > _GOOD * promised],
            [length / 3, radius[some], length / 2, wider],
            radius[some],
        )
        corrected[some] = _predicts_better(missed[some], here, trial)
        missed[some[taken]] = _learnt(missed[some], here, trial)[taken]
        allowed[some] = np.maximum(gain, tolerance)
        points.put(some[taken], trial.at(taken))
        going = going[~arrived[going]]
    return points, arrived


def outwards(x: Vectors, move: Vectors | float, limits: Limits) -> Mask:
    """The coordinates that are on a limit, and that the `move` would take beyond it."""
    below, above = x <= limits.lower + _TOUCHING, x >= limits.upper - _TOUCHING
    return (below & (move < 0)) | (above & (move > 0))


def settled_gradient(points: Points, limits: Limits, held: Vectors) -> Vectors:
    """That by the coordinates on a limit, once a Newton step has settled the others.

    In a steep valley, the little that those have yet to move would swamp it.
    """
    frozen = outwards(points.x, 1.0, limits) | outwards(points.x, -1.0, limits)
    values, axes = axes_of(points.information, frozen, held)
    move = -times(axes, times(axes.mT, points.gradient) / values)
    gradient, normal = points.gradient + times(points.information, move), held * ~frozen
    holding = dot(gradient, normal) / np.maximum(dot(normal, normal), 1)
    only_held = (held != 0) & ~normal.any(axis=1, keepdims=True)
    return (gradient - holding[:, None] * held) * (frozen & ~only_held)


def axes_of(curvature: Matrices, frozen: Mask, held: Vectors) -> tuple[Vectors, Matrices]:
    """The curvatures, and their axes as columns, of the moves that are left. Others are zero."""
    normal = held * ~frozen
    normal = normal / np.maximum(np.linalg.norm(normal, axis=1, keepdims=True), _TOUCHING)
    within = np.eye(held.shape[1]) * ~frozen[:, None] - _outer(normal, normal)
    values, axes = np.linalg.eigh(within @ curvature @ within)
    return np.maximum(np.abs(values), _LEAST_CURVATURE), within @ axes


def dot(first: Vectors, second: Vectors) -> Numbers:
    return np.einsum("pi,pi->p", first, second)


def times(matrices: Matrices, vectors: Vectors) -> Vectors:
    return np.einsum("pij,pj->pi", matrices, vectors)


def _outer(first: Vectors, second: Vectors) -> Matrices:
    return first[:, :, None] * second[:, None]


def _proposal(
    points: Points, curvature: Matrices, limits: Limits, radius: Numbers, held: Vectors
) -> tuple[Vectors, Numbers, Flags]:
    """The move by a quadratic model of the cost, its gain, and whether a limit cut it short."""
    x, gradient = points.x, points.gradient
    frozen = outwards(x, -gradient, limits) & (held == 0)
    move, some = np.zeros_like(x), np.arange(len(x))
    while len(some):
        values, axes = axes_of(curvature[some], frozen[some], held[some])
        move[some] = _damped(gradient[some], values, axes, radius[some])
        leaving = outwards(x[some], move[some], limits) & ~frozen[some]
        frozen[some] |= leaving
        some = some[leaving.any(axis=1)]
    ends = np.where(move > 0, limits.upper, limits.lower)
    moving = np.abs(move) > _TOUCHING
    room = np.divide(ends - x, move, out=np.ones_like(x), where=moving).min(axis=1).clip(0, 1)
    move *= room[:, None]
    return move, -dot(gradient + times(curvature, move) / 2, move), room < 1


def _damped(gradient: Vectors, values: Vectors, axes: Matrices, radius: Numbers) -> Vectors:
    """Newton's step, with as much of Levenberg's damping as keeps it within the radius."""
    slopes, radius = times(axes.mT, gradient), np.maximum(radius, _TOUCHING)
    for _ in range(_DAMPING_STEPS):
        move = slopes / values
        square = dot(move, move)
        excess = np.maximum(np.sqrt(square) / radius - 1, 0)
        values = values + (excess * square / np.maximum(dot(move, move / values), 1e-300))[:, None]
    move = -times(axes, slopes / values)
    return move * (radius / np.maximum(np.linalg.norm(move, axis=1), radius))[:, None]


def _predicts_better(missed: Matrices, points: Points, trial: Points) -> Flags:
    """Whether the quadratic model foresees the cost of the trial better with what was `missed`."""
    move = trial.x - points.x
    foreseen = dot(points.gradient + times(points.information, move) / 2, move)
    error = trial.cost - points.cost - foreseen
    return np.abs(error - dot(times(missed, move), move) / 2) < np.abs(error)


def _learnt(missed: Matrices, points: Points, trial: Points) -> Matrices:
    """After the least change that explains how the gradient changed over a step."""
    move, change = trial.x - points.x, trial.gradient - points.gradient
    unexplained = change - times(points.information + trial.information, move) / 2
    # What is missed shrinks with the residuals.
    known, seen = np.abs(dot(times(missed, move), move)), np.abs(dot(unexplained, move))
    missed = (
        missed * np.divide(seen, known, out=np.ones_like(seen), where=known > seen)[:, None, None]
    )
    error, bend = unexplained - times(missed, move), dot(change, move)[:, None]
    # The update of Davidon, Fletcher and Powell.
    along = np.divide(change, bend, out=np.zeros_like(change), where=bend > 1e-100)
    half = _outer(error - along * dot(error, move)[:, None] / 2, along)
    return missed + half + half.mT
