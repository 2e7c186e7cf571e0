"""From the costs of some genes to their optima, their intervals, and what the data leave open."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mesokin.inference.genes.points import Costs, Flags, Genes, Numbers, Points, Vectors, refine
from mesokin.inference.genes.profiles import Profiles, Sides, heading_of
from mesokin.inference.genes.scoring import descend, dot, settled_gradient, times
from mesokin.inference.intervals.normal import LOOSE
from mesokin.inference.transform import ParameterTransform

# Genes differ far more than one gene's guesses do, so starts are picked from so many points for
# each coordinate, within this factor of the model's values.
_CANDIDATES, _SCATTER = 8, 100.0
# What a cell beyond the states is taken to cost, in ranking those points.
_LOST_CELL = 5.0
# Of the cost: the gains that end the descents from the starts and the last one.
_ROUGH_GAIN, _LEAST_GAIN = 1e-3, 1e-6
# The errors of the cost there. A fit that cannot get within the first has no estimates.
ROUGH_ERROR, _ERROR = 0.1, 2e-3
# The fall that makes a point of a profile a better optimum.
_BETTER = 5e-3
_MOST_RESTARTS = 4
# Along a ridge, the powers of a combination's parameters are this near to whole.
_WHOLE = 0.15


class Search(NamedTuple):
    """`z` is how many standard errors an interval of the wanted level would reach."""

    transform: ParameterTransform
    starts: int
    max_steps: int
    z: float


class Estimates(NamedTuple):
    """A row for each gene. An interval reaches so far below and above, in the coordinates.

    Attributes:
        best: Its gradient is the settled one, which shows what the limits hold back.
        powers: Those of two parameters whose intervals a ridge leaves open, if the data fix
            their ratio or product, and otherwise zero.
    """

    best: Points
    converged: Flags
    reach: Float[np.ndarray, "genes coordinates 2"]
    powers: Vectors
    combined_reach: Float[np.ndarray, "genes 2"]


def estimate(costs: Costs, genes: Genes, search: Search) -> Estimates:
    best, limits = _best_start(costs, genes, search), search.transform.limits
    count, size = best.x.shape
    reach, combined = np.full((count, size, 2), np.nan), np.full((count, 2), np.nan)
    found = Estimates(best, np.zeros(count, bool), reach, np.zeros((count, size)), combined)
    rows = np.arange(count)
    for _ in range(1 + _MOST_RESTARTS):
        # The way there may have needed more states or steps than the optimum does.
        first = costs(genes[rows], best.x[rows], costs.coarsest[genes[rows]])
        refine(costs, first, np.arange(len(rows)), np.full(len(rows), _ERROR))
        ends, arrived = descend(costs, first, limits, search.max_steps, _LEAST_GAIN, _ERROR)
        best.put(rows, ends)
        rows = rows[arrived & ends.possible & (ends.errors.sum(axis=1) < ROUGH_ERROR)]
        profiles = Profiles(costs, search.transform, best.at(rows), search.z)
        sides, anchors = profiles.of_parameters()
        found.reach[rows] = sides.reach.reshape(-1, size, 2)
        found.powers[rows], found.combined_reach[rows] = _combined(profiles, sides, anchors, search)
        better = profiles.lowest.cost < best.cost[rows] - _BETTER
        found.converged[rows[~better]] = True
        if not len(rows := rows[better]):
            break
        best.put(rows, profiles.lowest.at(better))
    best.gradient[:] = settled_gradient(best, limits, np.zeros((count, size)))
    return found


def _best_start(costs: Costs, genes: Genes, search: Search) -> Points:
    transform, starts = search.transform, search.starts
    candidates = _candidates(transform, max(_CANDIDATES * len(transform.names), starts))
    each = genes.repeat(len(candidates))
    tried = costs(each, np.tile(candidates, (len(genes), 1)), costs.coarsest[each])
    first = _lowest(tried, len(candidates), starts)

    def best_rival(points: Points) -> Numbers:
        worst_cases = (points.cost + points.errors.sum(axis=1)).reshape(-1, starts)
        return worst_cases.min(axis=1).repeat(starts)

    rules = search.max_steps, _ROUGH_GAIN, ROUGH_ERROR
    ends, _ = descend(costs, first, transform.limits, *rules, ceiling=best_rival)
    return _lowest(ends, starts, 1)


def _lowest(points: Points, each: int, kept: int) -> Points:
    """Of the points that come so many for `each` gene."""
    costs = (points.cost + _LOST_CELL * points.errors.sum(axis=1)).reshape(-1, each)
    firsts = each * np.arange(len(costs))[:, None]
    return points.at((firsts + np.argsort(costs, axis=1)[:, :kept]).ravel())


def _candidates(transform: ParameterTransform, count: int) -> Vectors:
    """The model's own values, and points spread evenly around them by Roberts's sequence."""
    start, size, ratio = transform.start, len(transform.names), 2.0
    for _ in range(30):
        ratio = (1 + ratio) ** (1 / (size + 1))
    shares = (0.5 + np.arange(1, count)[:, None] / ratio ** np.arange(1, size + 1)) % 1
    low, high = (transform.limits.clip(start + sign * math.log(_SCATTER)) for sign in (-1, 1))
    return np.vstack([start, low + shares * (high - low)])


def _combined(
    profiles: Profiles, sides: Sides, anchors: Sides, search: Search
) -> tuple[Vectors, Numbers]:
    """For each gene, a product or ratio that stays put along an open profile, and its reach."""
    count, size = profiles.best.x.shape
    (opened,) = np.nonzero(sides.reach == np.inf)
    frozen = np.zeros((len(opened), size), bool)
    last = sides.last.at(opened)
    heading = heading_of(last, sides.directions[opened], frozen)
    whole, logged = np.round(heading), np.array(search.transform.logged)
    pairs = (np.abs(heading - whole) < _WHOLE).all(axis=1) & (np.abs(whole).sum(axis=1) == 2)
    pairs &= ~whole[:, ~logged].any(axis=1)
    # A profile that a bound cuts off while it still rises is on no ridge.
    pairs &= dot(times(last.information, heading), heading) < LOOSE**-2
    rows, ridges = opened[pairs] // (2 * size), whole[pairs]
    # The second of the two gets the power 1, and the first the one that cancels its move.
    second = (np.cumsum(ridges != 0, axis=1) == 2) & (ridges != 0)
    weights = np.where(second, 1.0, -ridges * ridges[second][:, None]) + 0.0
    distinct = np.unique(np.c_[rows, weights], axis=0)
    rows, weights = distinct[:, 0].astype(int), distinct[:, 1:]
    reaches = profiles.of_sums(rows, weights, anchors).reach.reshape(-1, 2)
    powers, reach = np.zeros((count, size)), np.full((count, 2), np.inf)
    for row, own, ends in zip(rows, weights, reaches, strict=True):
        if ends.sum() < reach[row].sum():
            powers[row], reach[row] = own, ends
    return powers, reach
