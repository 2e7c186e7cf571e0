"""How well timescales separate, and which species could be fast: eigenvalues, on the host."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

# Both separation measures must be below this, and so must the relative departure from the full LNA.
TOLERANCE = 0.05
_GAP = 10.0


class Separation(NamedTuple):
    """Two measures that must both be small for a slow-scale reduction to hold.

    Attributes:
        eps1: The fastest slow rate divided by the slowest fast rate.
        eps2: The fraction of a slow species that the fast ones store.
    """

    eps1: float
    eps2: float


def separation(jacobian: np.ndarray, fast_jacobian: np.ndarray, storage: np.ndarray) -> Separation:
    """The measures at one state or, given stacks of matrices, the worst of each."""
    if not all(np.isfinite(matrix).all() for matrix in (jacobian, fast_jacobian, storage)):
        return Separation(np.nan, np.nan)
    slow, held = (np.abs(np.linalg.eigvals(m)).max(-1, initial=0.0) for m in (jacobian, storage))
    fast = np.abs(np.linalg.eigvals(fast_jacobian).real).min(-1, initial=np.inf)
    return Separation(float(np.max(slow / fast)), float(np.max(held)))


def candidate_splits(
    jacobian: Float[np.ndarray, "species species"],
    stoichiometry: Float[np.ndarray, "species reactions"],
    pick: Float[np.ndarray, "rank species"],
    link: Float[np.ndarray, "species rank"],
) -> Iterator[list[int]]:
    """For each gap in the spectrum, from the slowest up, the species that carry the faster modes.

    The widest gap is not always the one to take: in a cooperative enzyme it isolates one complex.
    """
    from scipy.linalg import schur, solve_sylvester

    reduced = pick @ jacobian @ link
    rates = sorted(np.linalg.eigvals(reduced), key=abs, reverse=True)
    for count in range(len(rates) - 1, 0, -1):
        if abs(rates[count - 1].real) <= _GAP * abs(rates[count]):
            continue
        # An ordered Schur form gives the spectral projector even where eigenvectors are lacking.
        cut = abs(rates[count - 1]) / np.sqrt(_GAP)
        form, basis, _ = schur(reduced, "complex", sort=lambda rate, cut=cut: abs(rate) > cut)  # pyright: ignore[reportAssignmentType]
        head, corner, tail = form[:count, :count], form[:count, count:], form[count:, count:]
        left = np.hstack([np.eye(count), solve_sylvester(head, -tail, corner)]) @ basis.conj().T
        projector = link @ basis[:, :count] @ np.linalg.solve(head, left @ pick @ jacobian)
        fast: list[int] = []
        for i in np.argsort(-np.real(np.diag(projector)), kind="stable"):
            if stoichiometry[i].any() and np.linalg.matrix_rank(stoichiometry[[*fast, i]]) <= count:
                fast.append(int(i))
        yield sorted(fast)
