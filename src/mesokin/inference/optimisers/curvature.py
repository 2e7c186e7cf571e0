"""Second derivatives from differences of the gradient, which need no compilation of their own."""

from collections.abc import Sequence

import numpy as np

from mesokin.inference.objective import Objective, Point
from mesokin.inference.transform import Limits, Mask, Matrix, Vector

# A point is a minimum if a Newton step would lower the cost by less than this.
CONVERGED = 1e-3
# A direction with less curvature counts as having this much: its sd is then a factor of e^10.
FLAT = 1e-2
# A probe is so many sds long, but at most one of these, for one-sided and for central differences.
_PROBE, _LONGEST_ONE_SIDED, _LONGEST_CENTRAL = 0.02, 1e-4, 2e-3
# Those of a rugged cost have to span its ripples.
_RUGGED_PROBE, _LONGEST_RUGGED = 0.5, 0.05
# One-sided differences err by some 1e-4 of the largest curvature, so they serve above this share.
_STIFF = 0.01


def eigenpairs(hessian: Matrix, among: Mask) -> tuple[Vector, Matrix]:
    """The eigenvalues of a block, and its eigenvectors as columns over all coordinates."""
    values, vectors = np.linalg.eigh(hessian[np.ix_(among, among)])
    return values, np.eye(len(among))[:, among] @ vectors


def whitening(hessian: Matrix, among: Mask, flat: float = FLAT) -> Matrix:
    """Columns of one sd each. Their product with their transpose is the covariance."""
    values, vectors = eigenpairs(hessian, among)
    return vectors / np.sqrt(np.maximum(np.abs(values), flat))


def remaining_gain(point: Point, hessian: Matrix, limits: Limits) -> float:
    """By how much a Newton step would lower the cost."""
    basis = whitening(hessian, limits.moving(point.x, point.gradient))
    return float(np.sum((point.gradient @ basis) ** 2) / 2)


def differenced(changes: Sequence[Vector], axes: Matrix, lengths: Vector) -> Matrix:
    """The Hessian from the `changes` in gradient over probes of `lengths` along the `axes`."""
    block = np.nan_to_num(np.reshape(changes, axes.T.shape) @ axes / lengths[:, None])
    # Each mixed derivative is found twice, and with less noise by the longer probe.
    weights = lengths[:, None] ** 2 / (lengths[:, None] ** 2 + lengths**2)
    return axes @ (weights * block + (weights * block).T) @ axes.T


def probe_lengths(curvatures: Vector, sds: float, longest: Vector | float) -> Vector:
    """So many standard deviations, so that a stiff axis does not swamp a soft one."""
    return np.minimum(sds / np.sqrt(np.abs(curvatures) + 1e-300), longest)


def hessian_at(
    objective: Objective, point: Point, limits: Limits, guess: Matrix | None, rough: bool = False
) -> Matrix:
    """From probes along the axes of a guess: to both sides of the soft ones, unless `rough`."""

    def change(probe: Vector, central: bool) -> Vector:
        changes = []
        for sign in (1, -1):
            if (central or not changes) and (side := objective(point.x + sign * probe)).ok:
                changes.append(sign * (side.gradient - point.gradient))
        return np.mean(changes or [0 * probe], axis=0)

    guess = np.diag(np.arange(1.0, len(point.x) + 1)) if guess is None else guess
    values, axes = eigenpairs(guess, limits.lower < limits.upper)
    soft = (values <= _STIFF * values.max(initial=0.0)) & (not rough)
    lengths = probe_lengths(values, _PROBE, np.where(soft, _LONGEST_CENTRAL, _LONGEST_ONE_SIDED))
    if objective.ripple:
        lengths = probe_lengths(values, _RUGGED_PROBE, _LONGEST_RUGGED)
        soft &= lengths == _LONGEST_RUGGED
    return differenced(list(map(change, (axes * lengths).T, soft)), axes, lengths)
