"""Second derivatives from differences of the gradient, which need no compilation of their own."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

from mesokin.inference.objective import Objective, Point
from mesokin.inference.transform import Limits, Vector

Matrix = Float[np.ndarray, "coordinates coordinates"]
Mask = Bool[np.ndarray, " coordinates"]

# A direction with less curvature counts as having this much: its sd is then a factor of e^10.
FLAT = 1e-2


def modes(hessian: Matrix, among: Mask) -> tuple[Vector, Matrix]:
    """The eigenvalues of a block, and its eigenvectors as columns over all coordinates."""
    values, vectors = np.linalg.eigh(hessian[np.ix_(among, among)])
    return values, np.eye(len(among))[:, among] @ vectors


def whitening(hessian: Matrix, among: Mask, flat: float = FLAT) -> Matrix:
    """Columns of one sd each. Their product with their transpose is the covariance."""
    values, vectors = modes(hessian, among)
    return vectors / np.sqrt(np.maximum(np.abs(values), flat))


def remaining_gain(point: Point, hessian: Matrix, limits: Limits) -> float:
    """By how much a Newton step would lower the cost."""
    basis = whitening(hessian, limits.moving(point.x, point.gradient))
    return float(np.sum((point.gradient @ basis) ** 2) / 2)


def differenced(
    change: Callable[[Vector], Vector], guess: Matrix, limits: Limits, sds: float, longest: float
) -> Matrix:
    """The Hessian from the `change` in gradient over a probe along each axis of a guess at it.

    A probe is `sds` standard deviations long, so that a stiff axis does not swamp a soft one.
    """
    values, axes = modes(guess, limits.lower < limits.upper)
    lengths = np.minimum(sds / np.sqrt(np.abs(values) + 1e-300), longest)
    columns = [change(h * axis) / h for h, axis in zip(lengths, axes.T, strict=True)]
    block = np.nan_to_num(np.reshape(columns, axes.T.shape) @ axes)
    # Each mixed derivative is found twice, and with less noise by the longer probe.
    weights = lengths[:, None] ** 2 / (lengths[:, None] ** 2 + lengths**2)
    return axes @ (weights * block + (weights * block).T) @ axes.T


def rough_hessian(
    objective: Objective, point: Point, limits: Limits, guess: Matrix | None
) -> Matrix:
    """By one-sided differences."""

    def change(probe: Vector) -> Vector:
        ahead = objective(point.x + probe)
        if ahead.ok:
            return ahead.gradient - point.gradient
        return point.gradient - objective(point.x - probe).gradient

    guess = np.diag(np.arange(1.0, len(point.x) + 1)) if guess is None else guess
    return differenced(change, guess, limits, 0.02, 1e-4)


def fine_hessian(
    objective: Objective, point: Point, limits: Limits, guess: Matrix | None
) -> Matrix:
    """By central differences, or one-sided ones beside a failure."""

    def change(probe: Vector) -> Vector:
        sides = [(sign, objective(point.x + sign * probe)) for sign in (1, -1)]
        changes = [sign * (side.gradient - point.gradient) for sign, side in sides if side.ok]
        return np.mean(changes or [0 * probe], axis=0)

    if guess is None:
        guess = rough_hessian(objective, point, limits, None)
        values = modes(guess, limits.lower < limits.upper)[0]
        # Its errors are some 1e-4 of the largest eigenvalue.
        if not len(values) or values[0] > values[-1] / 100:
            return guess
    return differenced(change, guess, limits, 0.02, 2e-3)
