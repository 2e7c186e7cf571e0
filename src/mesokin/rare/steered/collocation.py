"""The collocation states, at which a guide is fitted: those that paths visited, and others nearby.

The others are reached by what can fire, not by what is likely to. That is how the guide learns of
routes that no path has taken.
"""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from mesokin.master.space.transitions import Transitions
from mesokin.rare.steered.coordinate import CountArray, ReactionCoordinate
from mesokin.rare.steered.galerkin import PlaneAxes, StageEquations
from mesokin.rare.steered.guide import KNOTS, STAGES
from mesokin.rare.steered.importance import DistanceGrid, Ramps
from mesokin.rare.steered.pilots import Pilot
from mesokin.rare.steered.reachability import HiddenRoutes
from mesokin.rare.target import FAR

# The visited states for each node and stage, and the most moves from each to a nearby one.
_PER_NODE, _LONGEST_WALK = 8, 5
# The weight of a node that no path was near, against that of the busiest.
_LEAST_WEIGHT = 0.02
# A species gets this many ramps if its standard deviation at one distance is wide. Each costs time
# in every step, so only the widest few do, and a hidden route gets a limited number.
_RAMPS, _WIDE, _MOST_BENT, _MOST_ON_A_ROUTE = 4, 1.5, 3, 12


class Visits(NamedTuple):
    """The states that paths were in, the knots at which they were, and their distances.

    Attributes:
        trend: How the counts change with the distance. Like them it keeps every conservation law.
    """

    counts: Float[np.ndarray, "visits species"]
    knots: Int[np.ndarray, " visits"]
    distances: Float[np.ndarray, " visits"]
    trend: Float[np.ndarray, " species"]

    @classmethod
    def of(cls, coordinate: ReactionCoordinate, start: np.ndarray, pilots: list[Pilot]) -> "Visits":
        counts = np.concatenate([start[None], *(pilot.counts for pilot in pilots)])
        knots = np.concatenate([[0], *(pilot.knots for pilot in pilots)])
        distances = coordinate.distances(counts)
        # The moves from the start count too, for the case that no path has changed its distance.
        near = coordinate.distances(coordinate.around(start))
        steps = np.where(near[1:] < FAR, near[1:] - near[0], 0.0)
        offsets = distances - distances.mean()
        together = offsets @ (counts - counts.mean(axis=0)) + steps @ coordinate.moves.change
        trend = together * coordinate.moves.counted / (offsets @ offsets + steps @ steps + 1e-300)
        return cls(counts, knots, distances, trend)

    @property
    def residuals(self) -> Float[np.ndarray, "visits species"]:
        """The counts less their trend."""
        return self.counts - self.distances[:, None] * self.trend


def collocate(
    coordinate: ReactionCoordinate,
    visits: Visits,
    assigned: Float[np.ndarray, "stages assigned"],
    routes: HiddenRoutes,
    ramps: Ramps,
    grid: DistanceGrid,
    rng: np.random.Generator,
) -> tuple[list[StageEquations], PlaneAxes]:
    """The sampled equations of each stage, and the axes that they are written in."""
    axes = _axes(coordinate, visits, ramps)
    visited, busy = _representatives(visits, grid, rng)
    kinds = [visited, _walked(coordinate.moves, visited, rng)]
    kinds += [_from_any_time(visited, rng)] if len(ramps.low) else []
    kinds += [routes.planted(visited)] if len(routes.counts) else []
    knots, stages = KNOTS * coordinate.t_max, []
    for k, node_weights in enumerate(_LEAST_WEIGHT + (1 - _LEAST_WEIGHT) * busy):
        counts = np.stack([kind[k] for kind in kinds]).reshape(-1, visited.shape[-1])
        rates = coordinate.propensities(counts, knots[k : k + 2].mean(), assigned[k])
        # A state counts for less if it is shorter-lived than the visited one that it came from.
        pace = rates.sum(axis=1).reshape(len(kinds), -1) + 1 / coordinate.t_max
        weights = np.minimum(1.0, pace[0] / pace) * np.repeat(node_weights / _PER_NODE, _PER_NODE)
        around = coordinate.around(counts)
        distances = coordinate.distances(around)
        kept = (distances[:, 0] > 0) & (distances[:, 0] <= grid.distance(grid.last) + 0.5)
        distances = distances[kept]
        position = grid.position(distances, np)
        node = np.minimum(position.astype(int), int(grid.last) - 1)
        equations = StageEquations(
            node=node,
            fraction=position - node,
            shares=np.stack(grid.shares(distances, np), axis=-1),
            coordinates=axes.coordinates(around[kept], distances),
            open=distances > 0,
            firings=rates[kept] * (knots[k + 1] - knots[k]),
            weights=weights.ravel()[kept],
            steadiness=node_weights,
        )
        stages.append(equations)
    return stages, axes


def ramps_for(
    coordinate: ReactionCoordinate, visits: Visits, routes: HiddenRoutes, bends: bool
) -> Ramps:
    """Ramps along the hidden routes and, with `bends`, along what varies most at one distance.

    Where h is the sum of two chances, such as that of a dash now and that of a fresh try later,
    its logarithm bends sharply. A plane would miss one of them, and give its paths huge weights.
    """
    directions = np.vstack([np.eye(len(routes.species)), routes.progress])
    edges = {}
    for i, depths in enumerate(directions @ routes.counts.T):
        if len(depths) and np.ptp(depths) >= _RAMPS:
            count = min(round(np.ptp(depths)), _MOST_ON_A_ROUTE)
            edges[i] = np.linspace(depths.min(), depths.max(), count + 1)
    spread = visits.residuals.std(axis=0)
    for i in np.argsort(-spread)[:_MOST_BENT] if bends else ():
        if spread[i] >= _WIDE and coordinate.moves.counted[i]:
            low, high = np.quantile(visits.counts[:, i], [0.01, 0.999])
            edges.setdefault(i, np.linspace(low, max(high, low + 1), _RAMPS + 1))
    rows = [(i, *pair) for i, along in edges.items() for pair in itertools.pairwise(along)]
    which, low, high = np.reshape(rows, (-1, 3)).T
    return Ramps(directions[which.astype(int)], low, high)


def _axes(coordinate: ReactionCoordinate, visits: Visits, ramps: Ramps) -> PlaneAxes:
    """Axes for the species that the distance does not determine."""
    around = coordinate.around(visits.counts[0])
    nearby = around - coordinate.distances(around)[:, None] * visits.trend
    free = np.maximum(visits.residuals.std(axis=0), np.ptp(nearby, axis=0)) > 1e-6
    (species,) = np.nonzero(free & coordinate.moves.counted)
    residuals = visits.residuals[:, species]
    spread = np.maximum(residuals.std(axis=0), 1.0)
    return PlaneAxes(species, residuals.mean(axis=0), visits.trend[species], spread, ramps)


def _representatives(
    visits: Visits, grid: DistanceGrid, rng: np.random.Generator
) -> tuple[Float[np.ndarray, "stages nodes few species"], Float[np.ndarray, "stages nodes"]]:
    """For each stage and node a few states visited at about that time, and how busy it was there.

    A node that no path reached borrows from the nearest, moved along the trend.
    """
    nodes = np.arange(int(grid.last) + 1)
    node = np.round(grid.position(visits.distances, np)).astype(int).clip(0, nodes[-1])
    cell = node * (STAGES + 1) + visits.knots
    order = np.argsort(cell + rng.random(len(cell)))
    sizes = np.bincount(cell, minlength=len(nodes) * (STAGES + 1)).reshape(len(nodes), -1)
    totals, ends = sizes.sum(axis=1), np.cumsum(sizes).reshape(sizes.shape)
    (visited,) = np.nonzero(totals)
    lender = visited[np.abs(nodes[:, None] - visited).argmin(axis=1)]

    # In that order a node's visits run by time, and each stage takes a window about its own.
    first, total = (ends[:, -1] - totals)[lender], totals[lender]
    middle = (ends - sizes // 2)[lender, :STAGES].T - first
    window = np.clip(middle - _PER_NODE // 2, 0, np.maximum(total - _PER_NODE, 0))
    chosen = order[first[:, None] + (window[..., None] + np.arange(_PER_NODE)) % total[:, None]]
    jitter = rng.uniform(-0.5, 0.5, chosen.shape) * (grid.stretch > 0)
    shift = grid.distance(nodes[:, None] + jitter) - visits.distances[chosen]
    shift = np.where((lender != nodes)[:, None], shift, 0.0)
    counts = np.maximum(visits.counts[chosen] + np.round(shift[..., None] * visits.trend), 0.0)

    neighbourhoods = sliding_window_view(np.pad(sizes.T, 1, mode="edge"), (3, 3))
    busy = neighbourhoods.sum(axis=(2, 3))[:STAGES]
    return counts, busy / np.maximum(busy.max(axis=1, keepdims=True), 1.0)


def _walked(moves: Transitions, counts: CountArray, rng: np.random.Generator) -> CountArray:
    """Each state after a few moves, drawn evenly from those that can fire."""
    lengths = rng.integers(1, _LONGEST_WALK + 1, counts.shape[:-1])
    for step in range(_LONGEST_WALK):
        enabled = moves.enabled(counts)
        move = np.argmax(rng.random(enabled.shape) + enabled, axis=-1)
        counts = counts + moves.change[move] * (enabled.any(axis=-1) & (step < lengths))[..., None]
    return counts


def _from_any_time(counts: CountArray, rng: np.random.Generator) -> CountArray:
    """For each state one that was visited at the same distance in any stage.

    A reservoir that most paths fill late is also filled early by a few, whose weights are huge
    unless the guide was fitted there.
    """
    stages = rng.integers(0, len(counts), (*counts.shape[:-1], 1))
    return np.take_along_axis(counts, stages, axis=0)
