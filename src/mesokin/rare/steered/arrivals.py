"""The fewest tilts that cover all the times at which an event is likely to be met."""

import dataclasses
import itertools
import warnings

import jax
import numpy as np

from mesokin.rare.steered.coordinate import ReactionCoordinate
from mesokin.rare.steered.instanton import Instanton, arriving, usual_course
from mesokin.rare.steered.pilots import Pilot, PilotRunner
from mesokin.rare.steered.tilt import ROWS, Tilt, TiltedGuide, log_chance_at, tilt_along

# The times of arrival to try first, as fractions of the span. The likeliest is often near its end.
_FIRST_TIMES = 1 - np.linspace(1, 0, 13)[1:] ** 2
# A path whose action is this much above the least has a negligible share of the probability.
_NEGLIGIBLE = 8.0
# Once the latest path's is this much above, the arrivals after it are too few to need a tilt.
_LATE_ENOUGH = 5.0
# How far log h may fall short along the likeliest path.
_SHORTFALL = 0.7
# Each tilt costs time in every step, and each path a boundary-value problem.
_MOST_TILTS, _MOST_PATHS = 16, 96
# The forecast counts each tilt as one chance, where a path that lingers has many.
_LOWEST, _HIGHEST = -1.5, 4.0


def tilted_guide(
    pilots: PilotRunner, coordinates: list[ReactionCoordinate], start: np.ndarray
) -> tuple[TiltedGuide, Pilot] | None:
    """A guide along the most likely paths and its pilot, if they are found and borne out."""
    if pilots.problem.own_events:
        return None
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        covers = [_cover(coordinate, start) for coordinate in coordinates]
    if not all(covers):
        return None
    tilts = [*itertools.chain(*covers)]
    forecast = np.logaddexp.reduce([_along(tilt, tilt)[0] for tilt in tilts])
    distance = max(float(coordinate.distances(start)) for coordinate in coordinates)
    stacked = jax.tree.map(lambda *parts: np.stack(parts), *tilts)
    guide = TiltedGuide(forecast, stacked, max(distance, 1.0))
    last = pilots.run(guide, pilots.run(guide, None))
    if not _LOWEST < last.log_estimate - forecast < _HIGHEST:
        return None
    return dataclasses.replace(guide, firings=last.firings_per_path), last


def _cover(coordinate: ReactionCoordinate, start: np.ndarray) -> list[Tilt]:
    """Tilts for one clause. The gaps beside each are halved until the paths there need no other.

    There are none if a path that may matter is not found, or if the event can come at too many
    times, as it can from a stationary state.
    """
    usual = usual_course(coordinate, start)
    if not usual.success:
        return []
    closest = usual.t[1:][np.argmin(coordinate.distances(usual.y.T[1:]))]
    pending = sorted(
        {closest, *coordinate.t_max * _FIRST_TIMES}, key=lambda end: abs(end - closest)
    )
    paths: dict[float, Instanton] = {}
    tilts: dict[float, Tilt] = {}
    chosen, halved, least = [], set(), np.inf
    while pending:
        for end in pending:
            paths[end] = arriving(coordinate, usual, end, least + _NEGLIGIBLE)
            if paths[end].at is not None:
                tilts[end] = tilt_along(coordinate, paths[end])
                least = min(least, paths[end].action)
        likely = [path for path in paths.values() if not path.action >= least + _NEGLIGIBLE]
        if any(path.at is None for path in likely):
            return []
        # A tilt hurries every lane to arrive by its end, so only a later one covers later arrivals.
        latest = max(likely, key=lambda path: path.end)
        chosen = [latest.end]
        for path in sorted(likely, key=lambda path: path.action):
            own = tilts[path.end]
            others = np.logaddexp.reduce([_along(tilts[end], own) for end in chosen])
            if np.max(_along(own, own) - others) > _SHORTFALL + (path.action - least) / 2:
                chosen.append(path.end)
        if len(chosen) > _MOST_TILTS or len(paths) > _MOST_PATHS:
            return []
        fresh = {*chosen} - halved
        halved |= fresh
        if latest.action > least + _LATE_ENOUGH:
            fresh.discard(latest.end)
        gaps = itertools.pairwise(sorted([0.0, *paths]))
        pending = [sum(gap) / 2 for gap in gaps if not fresh.isdisjoint(gap)]
    return [tilts[end] for end in chosen]


def _along(tilt: Tilt, other: Tilt) -> np.ndarray:
    """log h by one tilt, along the path of another."""
    return np.asarray(log_chance_at(tilt, ROWS * other.end, other.table.counts.T))
