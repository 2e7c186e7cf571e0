"""Pilots and fits in turns, until the fitted guide is borne out."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from mesokin.rare.fit import fit_value
from mesokin.rare.guide import DEFENCE, EVENNESS, STAGES
from mesokin.rare.pilots import Pilots, Round, best_of
from mesokin.rare.probes import Visits
from mesokin.rare.scouts import Scouts, scout
from mesokin.rare.survey import marks_for, survey
from mesokin.rare.target import FAR
from mesokin.rare.terrain import Terrain
from mesokin.rare.value import FittedGuide, Ladder, Value

_FITS, _MOST_FITS = 3, 5
# The variance of a path, over p², at which a guide is good enough.
_GOOD = 2.0
_STEEPEST = 4.0
# A fit that disagrees with the pilots is tried again with a steeper last curve, then a softer one.
_BOOSTS = np.array([1.0, 2.0, 0.5])
_AGREEMENT = 1.5
# log p, until a pilot has met the event.
_FIRST_GUESS = -15.0


def fitted_guide(
    pilots: Pilots, terrains: list[Terrain], start: np.ndarray
) -> tuple[FittedGuide, Round]:
    """A guide that is fitted clause by clause, and the pilot of the likeliest clause."""
    levels = [float(terrain.levels(start)) for terrain in terrains]
    flat = tuple(Value.flat(Ladder.spanning(1.5 * x + 8, x), len(start)) for x in levels)
    guide = FittedGuide(1.0, 0.0, 0.0, 0.0, flat, np.zeros(len(flat)))
    trial = pilots.run(guide, None)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(pilots.experiment.problem.key)))
    found = [_fit_clause(pilots, guide, terrain, start, trial, rng) for terrain in terrains]
    fits, rounds = zip(*found, strict=True)
    values, forecasts, _ = zip(*fits, strict=True)
    firings = max(last.firings_per_path for last in rounds)
    forecast = min(np.logaddexp.reduce(forecasts), 0.0)
    guide = FittedGuide(EVENNESS, DEFENCE, forecast, firings, values, guide.ignored)
    return guide, max(rounds, key=lambda last: last.log_estimate)


class _Fit(NamedTuple):
    """A fitted value, its log h at the start, and how much its last curve was steepened."""

    value: Value
    forecast: float
    boost: float


def _fit_clause(
    pilots: Pilots,
    guide: FittedGuide,
    terrain: Terrain,
    start: np.ndarray,
    trial: Round,
    rng: np.random.Generator,
) -> tuple[_Fit, Round]:
    """The fit that did best in a pilot, and that pilot. The first has no guide, and spreads out."""
    only = np.where(np.arange(len(guide.values)) == terrain.clause, 0.0, np.inf)
    last = pilots.run(dataclasses.replace(guide, ignored=only), trial, spread=True)
    pool, level = [last], max(float(terrain.levels(start)), 1.0)
    visits = _visits(terrain, start, pool)
    scouts, distance = _scouts(terrain, visits, last), min(_usual_level(terrain, last), level)
    marks = marks_for(terrain, visits, scouts, bends=False)
    fits, rounds = [_Fit(guide.values[terrain.clause], 0.0, 1.0)], [last]
    for number in range(1, _MOST_FITS + 1):
        fit, best = fits[-1], rounds[best_of(rounds)].log_estimate
        ladder = Ladder.spanning(visits.levels[visits.levels < FAR].max(initial=level), level)
        stages, frame = survey(terrain, visits, last.assigned, scouts, marks, ladder, rng)
        # Until a path has met the event, it is safer to take it for rarer than it seems.
        surprise = -(best if best > -np.inf else 1.5 * min(fit.forecast, _FIRST_GUESS))
        tried = []
        for boost in fit.boost * _BOOSTS:
            curve = _last_curve(ladder, boost * max(surprise, 3.0), distance)
            value = fit_value(stages, ladder, frame, curve)
            tried.append(_Fit(value, _forecast(value, terrain, start), boost))
            if number == 1 or best == -np.inf or _agrees(tried[-1].forecast, best):
                break
        fit = min(tried, key=lambda x: abs(x.forecast - best))
        values = tuple(
            fit.value if out == 0 else v for v, out in zip(guide.values, only, strict=True)
        )
        last = pilots.run(FittedGuide(EVENNESS, DEFENCE, fit.forecast, 0.0, values, only), last)
        fits, rounds = [*fits, fit], [*rounds, last]
        if number >= _FITS and rounds[best_of(rounds)].variance < _GOOD:
            break
        # Earlier pilots went elsewhere, and help only while the latest has not met the event.
        pool = [last] if last.log_estimate > -np.inf else [*pool, last]
        visits = _visits(terrain, start, pool)
        # Only guided paths show how widely the other species range on the way to the event.
        if number == 1:
            marks = marks_for(terrain, visits, scouts, bends=True)
    chosen = 1 + best_of(rounds[1:])
    return fits[chosen], rounds[chosen]


def _agrees(forecast: float, log_estimate: float) -> bool:
    """Coarse steps in time leave a sound fit a little low. One that has run away is high."""
    return -_AGREEMENT + 0.1 * forecast < forecast - log_estimate < _AGREEMENT


def _last_curve(ladder: Ladder, surprise: float, distance: float) -> np.ndarray:
    """What stands for h = 0 at the last knot, given −log p and the level at which paths end.

    It must fall faster than the probability of ending at a level rises, or the paths that end
    short of the target would outweigh those that meet it. Much steeper, and the fit runs away.
    """
    x = ladder.level(np.arange(ladder.last + 1)) / distance
    return -min(2 * surprise, _STEEPEST * distance) * np.where(x < 1, x, 1 + np.log(x))


def _usual_level(terrain: Terrain, pilot: Round) -> float:
    """The median level at which the paths that miss the event end."""
    final = pilot.knots == STAGES
    if not final.any():
        return np.inf
    levels, logs = terrain.levels(pilot.counts[final]), pilot.log_weights[final]
    return float(np.quantile(levels, 0.5, weights=np.exp(logs - logs.max()), method="inverted_cdf"))


def _visits(terrain: Terrain, start: np.ndarray, rounds: list[Round]) -> Visits:
    counts = np.concatenate([start[None], *(r.counts for r in rounds)])
    knots = np.concatenate([[0], *(r.knots for r in rounds)])
    return Visits(counts, knots, terrain.levels(counts))


def _scouts(terrain: Terrain, visits: Visits, pilot: Round) -> Scouts:
    structure = terrain.kinetics.structure
    read = structure.reads([bound.gap for bound in terrain.target.clauses[terrain.clause]])
    in_laws = structure.reads([structure.rates[j] for j in structure.varying])
    watched, regulators = (np.isin(structure.species, [*names]) for names in (read, in_laws))
    propensities = functools.partial(
        terrain.propensities, t=terrain.t_max / 2, assigned=pilot.assigned[STAGES // 2]
    )
    return scout(terrain.moves, visits.counts, watched, regulators, propensities)


def _forecast(value: Value, terrain: Terrain, start: np.ndarray) -> float:
    """log h at the start."""
    level, ladder = terrain.levels(start), value.ladder
    curve = np.interp(ladder.position(level, np), np.arange(value.curve.shape[1]), value.curve[0])
    planes = value.planes[0] @ np.append(start, [float(level), 1.0])
    planes += value.steps[0] @ value.marks.passed(start)
    return float(-np.logaddexp(0.0, -curve - planes @ ladder.shares(level, np)))
