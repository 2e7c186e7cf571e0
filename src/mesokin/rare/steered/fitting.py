"""Pilots and fits in turns, until the fitted guide is borne out."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from mesokin.rare.steered.collocation import Visits, collocate, ramps_for
from mesokin.rare.steered.coordinate import ReactionCoordinate
from mesokin.rare.steered.galerkin import fit_importance
from mesokin.rare.steered.guide import STAGES
from mesokin.rare.steered.importance import DistanceGrid, FittedGuide, ImportanceFunction
from mesokin.rare.steered.pilots import Pilot, PilotRunner, best_of
from mesokin.rare.steered.reachability import HiddenRoutes, find_routes
from mesokin.rare.target import FAR

# The first fit rests on unguided paths, and the second on poorly guided ones.
_FEWEST_FITS, _MOST_FITS = 3, 5
# The variance of a path, over p², at which a guide is good enough.
_GOOD = 2.0
# The limits on the last curve: its fall for each step of distance, and the −log p that it assumes.
_STEEPEST, _LEAST_SURPRISE = 4.0, 3.0
# A fit that disagrees with the pilots is tried again with a steeper last curve, then a softer one.
_BOOSTS = np.array([1.0, 2.0, 0.5])
# How far a forecast of log p may be from the pilots'. Coarse steps in time leave a sound one lower
# by up to this share of it besides, while one that has run away is high.
_AGREEMENT, _SAG = 1.5, 0.1
# Until a pilot has met the event, log p is taken for at most this, and then for this much lower.
_FIRST_GUESS, _CAUTION = -15.0, 1.5


def fitted_guide(
    pilots: PilotRunner, coordinates: list[ReactionCoordinate], start: np.ndarray
) -> tuple[FittedGuide, Pilot]:
    """A guide that is fitted clause by clause, and the pilot of the likeliest clause."""
    distances = [float(coordinate.distances(start)) for coordinate in coordinates]
    # Unguided paths also wander away from the event.
    grids = [DistanceGrid.spanning(1.5 * distance + 8, distance) for distance in distances]
    flat = tuple(ImportanceFunction.flat(grid, len(start)) for grid in grids)
    unguided = FittedGuide(0.0, flat, np.zeros(len(flat)), evenness=1.0, defence=0.0)
    trial = pilots.run(unguided, None)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(pilots.problem.paths.key)))
    found = [_fit_clause(pilots, unguided, x, start, trial, rng) for x in coordinates]
    fits, tests = zip(*found, strict=True)
    guide = FittedGuide(
        min(np.logaddexp.reduce([fit.forecast for fit in fits]), 0.0),
        tuple(fit.importance for fit in fits),
        unguided.log_mixture,
        firings=max(pilot.firings_per_path for pilot in tests),
    )
    return guide, max(tests, key=lambda pilot: pilot.log_estimate)


class _ClauseFit(NamedTuple):
    """A fitted function, its log h at the start, and how much its last curve was steepened."""

    importance: ImportanceFunction
    forecast: float
    boost: float


def _fit_clause(
    pilots: PilotRunner,
    unguided: FittedGuide,
    coordinate: ReactionCoordinate,
    start: np.ndarray,
    trial: Pilot,
    rng: np.random.Generator,
) -> tuple[_ClauseFit, Pilot]:
    """The fit that did best in a pilot, and that pilot. The first has no guide, and spreads out."""
    functions = list(unguided.functions)
    alone = np.where(np.arange(len(functions)) == coordinate.clause, 0.0, -np.inf)
    last = pilots.run(dataclasses.replace(unguided, log_mixture=alone), trial, spread=True)
    fits, tests, pool = [_ClauseFit(functions[coordinate.clause], 0.0, 1.0)], [last], [last]
    visits = Visits.of(coordinate, start, pool)
    routes = _hidden_routes(coordinate, visits, last)
    ramps = ramps_for(coordinate, visits, routes, bends=False)
    first = max(float(coordinate.distances(start)), 1.0)
    usual = min(_usual_distance(coordinate, last), first)
    for number in range(1, _MOST_FITS + 1):
        furthest = visits.distances[visits.distances < FAR].max(initial=first)
        grid = DistanceGrid.spanning(furthest, first)
        stages, axes = collocate(coordinate, visits, last.assigned, routes, ramps, grid, rng)
        log_p = tests[best_of(tests)].log_estimate
        surprise = -(log_p if log_p > -np.inf else _CAUTION * min(fits[-1].forecast, _FIRST_GUESS))
        tried = []
        for boost in fits[-1].boost * _BOOSTS:
            curve = _last_curve(grid, boost * max(surprise, _LEAST_SURPRISE), usual)
            importance = fit_importance(stages, grid, axes, curve)
            forecast = importance.forecast(start, float(coordinate.distances(start)))
            tried.append(_ClauseFit(importance, forecast, boost))
            agrees = _SAG * forecast - _AGREEMENT < forecast - log_p < _AGREEMENT
            if agrees or number == 1 or log_p == -np.inf:
                break
        fit = min(tried, key=lambda x: abs(x.forecast - log_p))
        functions[coordinate.clause] = fit.importance
        last = pilots.run(FittedGuide(fit.forecast, tuple(functions), alone), last)
        fits.append(fit)
        tests.append(last)
        if number >= _FEWEST_FITS and tests[best_of(tests)].variance < _GOOD:
            break
        # Earlier pilots went elsewhere, and help only while the latest has not met the event.
        pool = [last] if last.log_estimate > -np.inf else [*pool, last]
        visits = Visits.of(coordinate, start, pool)
        # Only guided paths show how widely the other species range on the way to the event.
        if number == 1:
            ramps = ramps_for(coordinate, visits, routes, bends=True)
    chosen = 1 + best_of(tests[1:])
    return fits[chosen], tests[chosen]


def _last_curve(grid: DistanceGrid, surprise: float, usual: float) -> np.ndarray:
    """What stands for h = 0 at the last knot, given −log p and the distance at which paths end.

    It must fall faster than the probability of ending at a distance rises, or the paths that end
    short of the target would outweigh those that meet it. Much steeper, and the fit runs away.
    """
    x = grid.distance(np.arange(grid.last + 1)) / usual
    return -min(2 * surprise, _STEEPEST * usual) * np.where(x < 1, x, 1 + np.log(x))


def _usual_distance(coordinate: ReactionCoordinate, pilot: Pilot) -> float:
    """The median distance at which the paths that miss the event end."""
    final = pilot.knots == STAGES
    if not final.any():
        return np.inf
    distances, logs = coordinate.distances(pilot.counts[final]), pilot.log_weights[final]
    weights = np.exp(logs - logs.max())
    return float(np.quantile(distances, 0.5, weights=weights, method="inverted_cdf"))


def _hidden_routes(coordinate: ReactionCoordinate, visits: Visits, pilot: Pilot) -> HiddenRoutes:
    structure = coordinate.kinetics.structure
    read = structure.reads([bound.gap for bound in coordinate.target.clauses[coordinate.clause]])
    in_laws = structure.reads([structure.rates[j] for j in structure.varying])
    watched, regulators = (np.isin(structure.species, [*names]) for names in (read, in_laws))

    def halfway(counts: np.ndarray) -> np.ndarray:
        return coordinate.propensities(counts, coordinate.t_max / 2, pilot.assigned[STAGES // 2])

    return find_routes(coordinate.moves, visits.counts, watched, regulators, halfway)
