"""From the trail of a pilot to the sampled equations that the fit solves."""

import itertools

import numpy as np
from jaxtyping import Float

from mesokin.rare.fit import Frame, Stage
from mesokin.rare.guide import KNOTS
from mesokin.rare.probes import PER_NODE, Visits, from_any_time, representatives, walked
from mesokin.rare.scouts import Scouts
from mesokin.rare.target import FAR
from mesokin.rare.terrain import Terrain
from mesokin.rare.value import Ladder, Marks

# The weight of a node that no path was near, against that of the busiest.
_LEAST_WEIGHT = 0.02
# A species gets this many marks if its standard deviation at a level is wide.
_PIECES, _WIDE = 4, 1.5
_MOST_BENT = 3


def survey(
    terrain: Terrain,
    visits: Visits,
    assigned: Float[np.ndarray, "stages assigned"],
    scouts: Scouts,
    marks: Marks,
    ladder: Ladder,
    rng: np.random.Generator,
) -> tuple[list[Stage], Frame]:
    """The sampled equations of each stage, and the coordinates that they are written in."""
    trend = _trend(terrain, visits)
    frame = _frame(terrain, visits, trend, marks)
    visited, busy = representatives(visits, ladder, trend, rng)
    kinds = [visited, walked(terrain.moves, visited, rng)]
    kinds += [from_any_time(visited, rng)] if len(marks.low) else []
    kinds += [scouts.planted(visited)] if len(scouts.counts) else []
    knots, stages = KNOTS * terrain.t_max, []
    for k, importance in enumerate(_LEAST_WEIGHT + (1 - _LEAST_WEIGHT) * busy):
        counts = np.stack([kind[k] for kind in kinds]).reshape(-1, visited.shape[-1])
        rates = terrain.propensities(counts, knots[k : k + 2].mean(), assigned[k])
        # A probe counts for less if it is shorter-lived than the state that it came from.
        pace = rates.sum(axis=1).reshape(len(kinds), -1) + 1 / terrain.t_max
        weights = np.minimum(1.0, pace[0] / pace) * np.repeat(importance / PER_NODE, PER_NODE)
        around = terrain.around(counts)
        levels = terrain.levels(around)
        kept = (levels[:, 0] > 0) & (levels[:, 0] <= ladder.level(ladder.last) + 0.5)
        levels, firings = levels[kept], rates[kept] * (knots[k + 1] - knots[k])
        coordinates = frame.coordinates(around[kept], levels)
        weights = weights.ravel()[kept]
        stages.append(Stage.of(ladder, levels, coordinates, firings, weights, importance))
    return stages, frame


def _trend(terrain: Terrain, visits: Visits) -> Float[np.ndarray, " species"]:
    """How the counts change per level. It respects every conservation law, as the visits do.

    The moves themselves count a little too, for the case that no path has changed its level.
    """
    levels = terrain.levels(terrain.around(visits.counts[0]))
    steps = np.where(levels[1:] < FAR, levels[1:] - levels[0], 0.0)
    offsets = visits.levels - visits.levels.mean()
    together = offsets @ (visits.counts - visits.counts.mean(axis=0)) + steps @ terrain.moves.change
    return together * terrain.moves.counted / (offsets @ offsets + steps @ steps + 1e-300)


def _frame(
    terrain: Terrain, visits: Visits, trend: Float[np.ndarray, " species"], marks: Marks
) -> Frame:
    """Coordinates for the species that the level does not determine."""
    rest = visits.counts - visits.levels[:, None] * trend
    around = terrain.around(visits.counts[0])
    nearby = around - terrain.levels(around)[:, None] * trend
    free = np.maximum(rest.std(axis=0), np.ptp(nearby, axis=0)) > 1e-6
    (species,) = np.nonzero(free & terrain.moves.counted)
    rest = rest[:, species]
    return Frame(
        species, rest.mean(axis=0), trend[species], np.maximum(rest.std(axis=0), 1.0), marks
    )


def marks_for(terrain: Terrain, visits: Visits, scouts: Scouts, bends: bool) -> Marks:
    """Marks along what the scouts climb and, with `bends`, along what varies most at a level.

    Where h is the sum of two chances, such as that of a dash now and that of a fresh try later,
    its logarithm bends sharply. A plane would miss one of them, and give its paths huge weights.
    """
    directions, edges = np.vstack([np.eye(len(scouts.species)), scouts.progress]), {}
    for i, column in enumerate(directions @ scouts.counts.T):
        if len(column) and (depth := np.ptp(column)) >= _PIECES:
            edges[i] = np.linspace(column.min(), column.max(), min(round(depth), 3 * _PIECES) + 1)
    spread = np.std(visits.counts - visits.levels[:, None] * _trend(terrain, visits), axis=0)
    for i in np.argsort(-spread)[: _MOST_BENT * bends]:
        if spread[i] >= _WIDE and terrain.moves.counted[i]:
            low, high = np.quantile(visits.counts[:, i], [0.01, 0.999])
            edges.setdefault(i, np.linspace(low, max(high, low + 1), _PIECES + 1))
    rows = [(i, *pair) for i, along in edges.items() for pair in itertools.pairwise(along)]
    which, low, high = np.reshape(rows, (-1, 3)).T
    return Marks(directions[which.astype(int)], low, high)
