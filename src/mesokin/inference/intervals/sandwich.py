"""The errors of estimates from an approximate likelihood: their scatter, and their bias.

A Gaussian likelihood with the right means and variances finds the parameters of skewed cells too,
but its curvature H overstates how well. The estimates have the sandwich covariance H⁻¹ J H⁻¹, where
J is the covariance of the score, which the cells' own scores measure.

At a few molecules a Gaussian filter's score also has a mean that is not zero at the true values,
and the estimates are off by H⁻¹ times that mean. More cells do not shrink this.

The sandwich also gives the scatter of the estimates of a model that the data reject.
"""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.errors import MesokinWarning, ModelError
from mesokin.inference.intervals.quantiles import normal_reach, student_reach
from mesokin.inference.likelihoods.condition import Condition
from mesokin.inference.likelihoods.experiment import Values
from mesokin.inference.likelihoods.rows import names_read
from mesokin.inference.likelihoods.term import Setting
from mesokin.inference.objective import Objective
from mesokin.inference.transform import Matrix, Vector
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import Regime, State
from mesokin.numerics.compiled import jit

# Fewer cells than this cannot measure a covariance, so their courses are cut into stretches. Those
# are uncorrelated too, as each term of a filter is conditional on the earlier data.
_FEWEST_CLUSTERS = 50
# Under a rejected model the stretches of one cell are correlated, so this many cells stay whole.
_FEWEST_WHOLE = 3
# Fewer cells are cut into long stretches, but into so many that they can measure a variance.
_FEWEST_LONG = 12
# A smaller J / H is that of a flat direction, or of data without noise.
_LEAST_RATIO = 0.05
# The mean score of so many simulated data sets gives the bias to a quarter of a standard error.
_DATA_SETS = 16
# With more molecules of each observed species, the bias is a small part of 1%.
_FEW_MOLECULES = 10.0
# In all the data sets together: about ten seconds' work.
_MOST_FIRINGS = 1e8


class Sandwich(NamedTuple):
    """The score of each cell or stretch, along the columns of `basis`, which are sds by H.

    Attributes:
        margin: The factor by which chance may part J from H if the noise is Gaussian after all.
        rejected: Whether the data reject the model. The errors are then never below those by H.
    """

    basis: Matrix
    scores: Float[np.ndarray, "clusters directions"]
    margin: float
    rejected: bool

    @classmethod
    def of(
        cls,
        scores: Sequence[Float[np.ndarray, "cells times coordinates"]],
        basis: Matrix,
        rejected: bool = False,
    ) -> Self:
        """From each experiment's scores. An exact likelihood has none, and keeps H⁻¹."""
        cells = sum(len(each) for each in scores)
        terms, wanted = sum(each.any(axis=2).sum() for each in scores), _FEWEST_CLUSTERS
        if rejected:
            wanted = cells if cells >= _FEWEST_WHOLE else max(2 * terms**0.5, _FEWEST_LONG)
        sums = [
            stretch.sum(axis=1)
            for each in scores
            for stretch in np.array_split(each, math.ceil(wanted / cells), axis=1)
        ]
        clusters = np.vstack([np.zeros((0, len(basis))), *sums])
        clusters = clusters[clusters.any(axis=1)] @ basis
        count = max(len(clusters), 1)
        # Two standard errors of J for a variance, whose terms have an excess kurtosis of 12.
        margin = 1 + 2 * math.sqrt(2 / count + 12 / max(terms, 1))
        # They add up to zero by themselves only where no prior or bound pulls.
        clusters = clusters - clusters.sum(axis=0) / count
        if rejected:
            # The fit has taken up some of their scatter, which counts where they are few.
            taken = 1 if cells >= _FEWEST_WHOLE and terms > cells else len(basis)
            clusters = clusters * math.sqrt(count / max(count - taken, 1))
        return cls(basis, clusters, margin, rejected)

    @property
    def understated(self) -> bool:
        """Whether H⁻¹ is too small beyond doubt, in some direction."""
        return bool(np.linalg.eigvalsh(self.scores.T @ self.scores).max() > self.margin)

    def _floor(self, ratios: Vector) -> Vector:
        """The least J / H to go by: 1, unless these measured values are below it beyond doubt."""
        measured = (len(self.scores) >= _FEWEST_CLUSTERS) & (ratios > _LEAST_RATIO)
        return np.where(measured & (not self.rejected), np.minimum(ratios * self.margin, 1.0), 1.0)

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
        shares = (self.scores @ self.basis.T) ** 2
        variance = shares.sum(axis=0)
        doubt = np.sum((shares - variance / max(len(shares), 1)) ** 2, axis=0)
        freedom = np.clip(2 * variance**2 / (doubt + 1e-300), 1, max(len(shares) - 1, 1))
        ratios = variance / np.sum(self.basis**2, axis=1)
        reach = np.array([student_reach(level, x) for x in freedom]) * np.sqrt(ratios)
        return np.maximum(reach, normal_reach(level) * np.sqrt(self._floor(ratios)))


def mean_score(objective: Objective, x: Vector) -> Vector:
    """Over exact simulations of the experiments at `x`, or zero if molecules are not few."""
    likelihood, values = objective.likelihood.unlabelled(), objective.transform.values(x)
    conditions = likelihood.conditions
    if not (conditions[0].term.follows_cells and likelihood.approximate):
        return 0 * x
    fewest, firings = np.transpose([_counts(*c.typical(values)) for c in conditions])
    if not (fewest.min() < _FEW_MOLECULES and _DATA_SETS * firings.sum() < _MOST_FIRINGS):
        return 0 * x
    other, scores, conditions = objective.branch(choices=0), [], likelihood.padded().conditions
    for keys in jax.random.split(jax.random.key(0), (_DATA_SETS, len(conditions))):
        simulated = (_simulated(c, values, key) for c, key in zip(conditions, keys, strict=True))
        try:
            other.likelihood = dataclasses.replace(likelihood, conditions=tuple(simulated))
        except ModelError:
            # Not every network that a Gaussian filter takes can be simulated exactly.
            return 0 * x
        scores.append(sum(each.sum(axis=(0, 1)) for each in other.scores(x)))
    return np.mean(scores, axis=0)


def _counts(term: Any, setting: Setting) -> tuple[float, float]:
    """The mean molecules of the scarcest observed species, and about how many reactions fire."""
    net, ts = setting.model, np.atleast_2d(term.data.ts)
    if net.structure.uncounted:
        return np.inf, np.inf
    # The fit's own review gives them.
    with warnings.catch_warnings(action="ignore", category=MesokinWarning):
        means = term.run(setting, jax.random.key(0) if term.random else None).mean
    typical = means.like(np.nanmean(np.abs(means.array).reshape(ts.size, -1), axis=0))
    molecules, rate = jax.device_get(_molecules_and_rate(net, typical, np.nanmean(ts)))
    read = np.isin(net.species, list(names_read(net, setting.observation)))
    return molecules[read].min(initial=np.inf), rate * np.nanmax(np.abs(ts), axis=1).sum()


@jit
def _molecules_and_rate(net: Network, values: Named, t: Array) -> tuple[Array, Array]:
    kinetics = net.kinetics()
    molecules = values.select(net.species).array * kinetics.molecules_per_unit
    state = State(t, molecules / kinetics.volume, Regime(values.select(net.structure.assigned)))
    return molecules, kinetics.rates(state).sum() * kinetics.volume


@jit
def _simulated(condition: Condition, values: Values, key: PRNGKeyArray) -> Condition:
    data = condition.sample(values, key, exact=True)
    return eqx.tree_at(lambda condition: condition.term.data, condition, data)
