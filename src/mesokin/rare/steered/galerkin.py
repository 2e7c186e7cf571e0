"""Fitting the guide of one clause to the backward master equation.

V = log h obeys −∂V/∂t = Σ_j a_j (exp(V(after j) − V) − 1). From the last knot to the first, an
implicit Euler step of it is made to hold on average at the collocation states (Galerkin's
method). The equation knows of every reaction, also of those that no path has fired.

The systems are small and change size from fit to fit, so NumPy is done before XLA has compiled.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mesokin.rare.steered.guide import STAGES
from mesokin.rare.steered.importance import (
    NODES,
    PLANES,
    DistanceGrid,
    ImportanceFunction,
    Ramps,
    largest_factor,
)

Around = Float[np.ndarray, "states 1+moves"]
Vector = Float[np.ndarray, " unknowns"]

# A rough fit is as good a guide as a converged one, and the pilots catch one that has failed.
_MOST_ITERATIONS, _MOST_HALVINGS = 10, 1
# Newton's steps, as changes in the log of a factor: the longest, and one that ends the iteration.
_LONGEST_STEP, _SETTLED = 1.5, 0.1
# Below this the log of a factor no longer matters. A shift of the curve counts this much less.
_LEAST_GAIN, _CURVE_LEEWAY = -5, 20
# How strongly the curve and the planes are held to those of the next knot.
_CURVE_RIDGE, _PLANE_RIDGE = 1e-3, 1e-2
# How strongly each plane is held to its neighbours, which settles those that few paths inform.
_PLANE_TIE = 0.1


class PlaneAxes(NamedTuple):
    """The counts less their trend along the distance, over their spread; and then the ramps."""

    species: Int[np.ndarray, " varying"]
    centre: Float[np.ndarray, " varying"]
    trend: Float[np.ndarray, " varying"]
    spread: Float[np.ndarray, " varying"]
    ramps: Ramps

    def coordinates(self, counts: np.ndarray, distances: np.ndarray) -> np.ndarray:
        rest = counts[..., self.species] - self.centre - distances[..., None] * self.trend
        return np.concatenate([rest / self.spread, self.ramps.passed(counts)], axis=-1)

    def function(
        self, grid: DistanceGrid, curves: np.ndarray, slopes: np.ndarray
    ) -> ImportanceFunction:
        """The importance function with these slopes along the coordinates."""
        slopes, steps = np.split(slopes, [len(self.species)], axis=-1)
        slopes = slopes / self.spread
        planes = np.zeros((*slopes.shape[:-1], self.ramps.weights.shape[1] + 2))
        planes[..., self.species] = slopes
        planes[..., -2], planes[..., -1] = -slopes @ self.trend, -slopes @ self.centre
        return ImportanceFunction(grid, self.ramps, curves, planes, steps)


class StageEquations(NamedTuple):
    """The collocation states of one stage. A second axis holds each state and then its neighbours.

    Attributes:
        firings: The propensities times the length of the stage.
        steadiness: For each node, how strongly the curve is held to that of the next knot.
    """

    node: Int[np.ndarray, "states 1+moves"]
    fraction: Around
    shares: Float[np.ndarray, "states 1+moves planes"]
    coordinates: Float[np.ndarray, "states 1+moves coordinates"]
    open: Bool[np.ndarray, "states 1+moves"]
    firings: Float[np.ndarray, "states moves"]
    weights: Float[np.ndarray, " states"]
    steadiness: Float[np.ndarray, " nodes"]

    def log_odds(self, unknowns: Vector) -> Around:
        curve, slopes = np.split(unknowns, [len(self.steadiness)])
        flat = self.coordinates.reshape(self.node.size, -1) @ slopes.reshape(PLANES, -1).T
        planes = np.einsum("smp,smp->sm", flat.reshape(self.shares.shape), self.shares)
        return curve[self.node] + self.fraction * np.diff(curve)[self.node] + planes

    def features(self, mix: Around) -> Float[np.ndarray, "states unknowns"]:
        """The derivative of the log-odds, summed over the first neighbours with these weights."""
        (states, width), nodes = mix.shape, len(self.steadiness)
        places = (self.node[:, :width] + nodes * np.arange(states)[:, None]).ravel()
        upper = (mix * self.fraction[:, :width]).ravel()
        curve = np.bincount(
            np.append(places, places + 1), np.append(mix.ravel() - upper, upper), states * nodes
        )
        planes = (self.shares[:, :width] * mix[..., None]).mT @ self.coordinates[:, :width]
        return np.hstack([curve.reshape(states, nodes), planes.reshape(states, -1)])


def fit_importance(
    stages: list[StageEquations],
    grid: DistanceGrid,
    axes: PlaneAxes,
    last: Float[np.ndarray, " nodes"],
) -> ImportanceFunction:
    """The fit, from the curve at the `last` knot backwards."""
    solved = [np.append(last, np.zeros(PLANES * stages[0].coordinates.shape[-1]))]
    with np.errstate(all="ignore"):
        for stage in reversed(stages):
            curve, slopes = np.split(_step_back(stage, solved[-1]), [len(last)])
            # A curve that rose away from the target would feed on itself through its open end.
            solved.append(np.append(np.minimum.accumulate(curve), slopes))
    curves, slopes = np.split(np.array(solved[::-1]), [len(last)], axis=1)
    curves = np.pad(curves, ((0, 0), (0, NODES - len(last))), "edge")
    return axes.function(grid, curves, slopes.reshape(STAGES + 1, PLANES, -1))


def _step_back(stage: StageEquations, later: Vector, halvings: int = _MOST_HALVINGS) -> Vector:
    """The unknowns one stage earlier. A step that fails is halved and, in the end, left out."""
    earlier = _newton(stage, later, 2.0 ** (halvings - _MOST_HALVINGS))
    if earlier is None and halvings:
        return _step_back(stage, _step_back(stage, later, halvings - 1), halvings - 1)
    return later if earlier is None else earlier


def _newton(stage: StageEquations, later: Vector, part: float) -> Vector | None:
    """One implicit step over this part of the stage, by a damped Newton's method."""
    from scipy import sparse

    nodes, firings = len(stage.steadiness), part * stage.firings
    tests = stage.features(stage.weights[:, None]).T
    curve_tests, plane_tests = sparse.csr_array(tests[:nodes]), tests[nodes:]
    ridge = np.append(_CURVE_RIDGE * stage.steadiness, np.full(len(later) - nodes, _PLANE_RIDGE))
    bends = np.diff(np.eye(PLANES), axis=0)
    tie = np.pad(np.kron(bends.T @ bends, np.eye(stage.coordinates.shape[-1])), (nodes, 0))
    tie *= part * _PLANE_TIE
    limit = np.log(largest_factor(stage.firings, np))
    unknowns, odds = later, stage.log_odds(later)
    value = _log_chance(stage, odds)
    goal = value[:, 0]
    for _ in range(_MOST_ITERATIONS):
        gain = value[:, 1:] - value[:, :1]
        # Past the limit on the factors the exponential goes on as a line, which keeps it solvable.
        flow = firings * np.exp(np.minimum(gain, limit))
        change = np.sum(flow * (1 + np.maximum(gain - limit, 0)) - firings, axis=1)
        mix = np.column_stack([1 + flow.sum(axis=1), -flow]) * -np.expm1(value)
        slopes = stage.features(mix)
        jacobian = np.vstack([curve_tests @ slopes, plane_tests @ slopes]) + np.diag(ridge) + tie
        residual = (
            tests @ (value[:, 0] - goal - change) + ridge * (unknowns - later) + tie @ unknowns
        )
        try:
            step = -np.linalg.solve(jacobian, residual)
        except np.linalg.LinAlgError:
            return None
        shift = stage.log_odds(step)
        tried = _log_chance(stage, odds + shift)
        moved = np.maximum(tried[:, 1:] - tried[:, :1], _LEAST_GAIN) - np.maximum(gain, _LEAST_GAIN)
        length = np.abs(moved * (firings > 0)).max(initial=0)
        length = max(length, np.abs(step[:nodes]).max() / _CURVE_LEEWAY)
        if not np.isfinite(length):
            return None
        damping = min(1.0, _LONGEST_STEP / (length + 1e-300))
        unknowns, odds = unknowns + damping * step, odds + damping * shift
        if length < _SETTLED:
            return unknowns
        value = tried if damping == 1 else _log_chance(stage, odds)
    return None


def _log_chance(stage: StageEquations, odds: Around) -> Around:
    return (np.minimum(odds, 0) - np.log1p(np.exp(-np.abs(odds)))) * stage.open
