"""The errors of estimates from an approximate likelihood: the sandwich covariance over cells.

A Gaussian likelihood with the right means and variances finds the parameters of skewed cells too,
but its curvature H overstates how well. The estimates have the covariance H⁻¹ J H⁻¹, where J is the
covariance of the score, which the cells' own scores measure.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from mesokin.inference.curvature import Matrix
from mesokin.inference.space import Vector

# Fewer cells than this cannot measure a covariance, so their courses are cut into stretches. Those
# are uncorrelated too, as each term of a filter is conditional on the earlier data.
_FEWEST_CLUSTERS = 50


class Sandwich(NamedTuple):
    """The score of each cell or stretch, along the columns of `basis`, which are sds by H."""

    basis: Matrix
    scores: Float[np.ndarray, "clusters directions"]

    @classmethod
    def of(
        cls, scores: Sequence[Float[np.ndarray, "cells times coordinates"]], basis: Matrix
    ) -> Self:
        """From each experiment's scores. An exact likelihood has none, and keeps H⁻¹."""
        cells = sum(len(each) for each in scores)
        sums = [
            stretch.sum(axis=1)
            for each in scores
            for stretch in np.array_split(each, math.ceil(_FEWEST_CLUSTERS / cells), axis=1)
        ]
        clusters = np.vstack([np.zeros((0, len(basis))), *sums])
        clusters = clusters[clusters.any(axis=1)] @ basis
        # They add up to zero by themselves only where no prior or bound pulls.
        return cls(basis, clusters - clusters.sum(axis=0) / max(len(clusters), 1))

    @property
    def stretch(self) -> Matrix:
        """What turns sds by H into true ones. It shrinks none, as a small J is mostly chance."""
        ratios, axes = np.linalg.eigh(self.scores.T @ self.scores)
        return axes * np.sqrt(np.maximum(ratios, 1.0)) @ axes.T

    @property
    def covariance(self) -> Matrix:
        root = self.basis @ self.stretch
        return root @ root.T

    def half_widths(self, level: float) -> Vector:
        """Of each coordinate's interval, by J alone.

        Where a few cells dominate J it is uncertain, so the quantile is Student's, with
        Satterthwaite's degrees of freedom.
        """
        from scipy.special import stdtrit

        shares = (self.scores @ self.basis.T) ** 2
        variance = shares.sum(axis=0)
        doubt = np.sum((shares - variance / max(len(shares), 1)) ** 2, axis=0)
        freedom = np.clip(2 * variance**2 / (doubt + 1e-300), 1, max(len(shares) - 1, 1))
        return stdtrit(freedom, (1 + level) / 2) * np.sqrt(variance)
