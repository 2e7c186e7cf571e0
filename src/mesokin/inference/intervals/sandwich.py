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

from mesokin.inference.optimisers.curvature import Matrix
from mesokin.inference.transform import Vector

# Fewer cells than this cannot measure a covariance, so their courses are cut into stretches. Those
# are uncorrelated too, as each term of a filter is conditional on the earlier data.
_FEWEST_CLUSTERS = 50
# A smaller J / H is that of a flat direction, or of data without noise.
_LEAST_RATIO = 0.05


class Sandwich(NamedTuple):
    """The score of each cell or stretch, along the columns of `basis`, which are sds by H.

    Attributes:
        margin: The factor by which chance may part J from H if the noise is Gaussian after all.
    """

    basis: Matrix
    scores: Float[np.ndarray, "clusters directions"]
    margin: float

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
        count, terms = max(len(clusters), 1), sum(each.any(axis=2).sum() for each in scores)
        # Two standard errors of J for a variance, whose terms have an excess kurtosis of 12.
        margin = 1 + 2 * math.sqrt(2 / count + 12 / max(terms, 1))
        # They add up to zero by themselves only where no prior or bound pulls.
        return cls(basis, clusters - clusters.sum(axis=0) / count, margin)

    @property
    def understated(self) -> bool:
        """Whether H⁻¹ is too small beyond doubt, in some direction."""
        return bool(np.linalg.eigvalsh(self.scores.T @ self.scores).max() > self.margin)

    def _floor(self, ratios: Vector) -> Vector:
        """The least J / H to go by: 1, unless these measured values are below it beyond doubt."""
        measured = (len(self.scores) >= _FEWEST_CLUSTERS) & (ratios > _LEAST_RATIO)
        return np.where(measured, np.minimum(ratios * self.margin, 1.0), 1.0)

    @property
    def stretch(self) -> Matrix:
        """What turns sds by H into true ones."""
        ratios, axes = np.linalg.eigh(self.scores.T @ self.scores)
        ratios = np.maximum(ratios, self._floor(ratios))
        return axes * np.sqrt(ratios) @ axes.T

    @property
    def covariance(self) -> Matrix:
        root = self.basis @ self.stretch
        return root @ root.T

    def reach(self, level: float) -> Vector:
        """How far each coordinate's interval extends, in its sds by H.

        Where a few cells dominate J it is uncertain, so the quantile is Student's, with
        Satterthwaite's degrees of freedom.
        """
        from scipy.special import ndtri, stdtrit

        shares = (self.scores @ self.basis.T) ** 2
        variance = shares.sum(axis=0)
        doubt = np.sum((shares - variance / max(len(shares), 1)) ** 2, axis=0)
        freedom = np.clip(2 * variance**2 / (doubt + 1e-300), 1, max(len(shares) - 1, 1))
        ratios, quantile = variance / np.sum(self.basis**2, axis=1), (1 + level) / 2
        reach = stdtrit(freedom, quantile) * np.sqrt(ratios)
        least = ndtri(quantile) * np.sqrt(self._floor(ratios))
        return np.maximum(reach, least)
