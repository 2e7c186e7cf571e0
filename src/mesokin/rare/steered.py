"""Steered sampling: pilots that fit a guide, which then steers and resamples the paths."""

import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from mesokin.errors import SolveError, UnreliableError
from mesokin.master.moves import Moves
from mesokin.network.kinetics import Kinetics
from mesokin.rare.fit import fit_value
from mesokin.rare.guide import STAGES, Guide, Ladder, Value
from mesokin.rare.paths import LANES, Batch, Experiment, Trail, run_batch
from mesokin.rare.probes import Scouts, Visits, scout
from mesokin.rare.survey import Terrain, survey
from mesokin.rare.tally import Tally
from mesokin.rare.target import FAR
from mesokin.results.status import Status

# The pilots' batches are numbered from here, so they share no random numbers with the estimate.
_FIRST_BATCH = 2**40
_TRIAL_PATHS = 4
_FEWEST_PATHS, _MOST_PATHS = 16, 1024
_ROUNDS, _MOST_ROUNDS = 3, 6
# What one round may take of the budget, for all clauses together.
_ROUND_SHARE = 1 / 12
_STEEPEST = 4.0
# A fit that disagrees with the pilots is tried again with a steeper last curve, then a softer one.
_BOOSTS = np.array([1.0, 2.0, 0.5])
_AGREEMENT = 1.5
# log p, until a pilot has met the event.
_FIRST_GUESS = -15.0
_PILOT_EVENNESS, _EVENNESS = 0.2, 0.1


class Steered(eqx.Module):
    """Sampling that needs no tuning. It is what `rare_event` does when it cannot solve exactly.

    Args:
        guide: The guide of an earlier result, to skip the pilots: `result.choice` holds it.
    """

    guide: Guide | None = None


class _Round(NamedTuple):
    """What the paths of a pilot did."""

    counts: np.ndarray
    knots: np.ndarray
    log_weights: np.ndarray
    assigned: np.ndarray
    log_estimate: float
    firings_per_path: float


@dataclasses.dataclass
class Pilots:
    """Runs pilots, and keeps count of what they cost."""

    experiment: Experiment
    allowance: float
    batches: int = 0
    firings: float = 0.0
    work: float = 0.0

    def run(self, guide: Guide, paths: int) -> _Round:
        experiment = dataclasses.replace(self.experiment, sampler=guide.on_device())
        count, results = -(-paths // LANES), []
        for _ in range(count):
            numbers = map(np.int64, (_FIRST_BATCH + self.batches, 1, paths // count))
            results.append(
                run_batch(experiment, Batch._make([*numbers, np.float64(self.allowance)]), False)
            )
            self.batches += 1
        tally: Tally
        trail: Trail
        tally, trail = jax.tree.map(lambda *xs: np.stack(xs), *results)
        if tally.status.any():
            raise SolveError(Status(int(tally.status.max())).message)
        self.firings += tally.firings.sum()
        self.work += tally.work.sum()
        alive = np.asarray(trail.log_weight) > -np.inf
        assigned = np.moveaxis(np.asarray(trail.assigned), 2, 3)
        typical = (assigned * alive[..., None]).sum(axis=(0, 2))
        return _Round(
            np.moveaxis(np.asarray(trail.counts), 2, 3)[alive],
            np.nonzero(alive)[1] + 1,
            np.asarray(trail.log_weight)[alive],
            typical / np.maximum(alive.sum(axis=(0, 2)), 1)[:, None],
            float(np.logaddexp.reduce(tally.log_sum) - np.log(count)),
            float(tally.firings.sum()) / paths,
        )


def fit_guide(
    experiment: Experiment, kinetics: Kinetics, moves: Moves, start: np.ndarray, budget: float
) -> tuple[Guide, Pilots]:
    """A guide for concrete values, clause by clause, and the pilots that it took."""
    target, t_max = jax.tree.map(np.asarray, experiment.target), float(experiment.problem.ts[-1])
    terrains = [Terrain(kinetics, moves, target, c, t_max) for c in range(len(target.clauses))]
    levels = [float(terrain.levels(start)) for terrain in terrains]
    flat = tuple(Value.flat(Ladder.spanning(1.5 * x + 8, x), len(start)) for x in levels)
    guide = Guide(flat, np.zeros(len(flat)), 1.0, 0.0, 0.0)
    pilots = Pilots(experiment, budget / _FEWEST_PATHS)
    trial = pilots.run(guide, _TRIAL_PATHS)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(experiment.problem.key)))
    share = _ROUND_SHARE * budget / len(terrains)
    fits = [_fit_clause(pilots, guide, terrain, start, trial, share, rng) for terrain in terrains]
    values, forecasts, rounds = zip(*fits, strict=True)
    if max(last.log_estimate for last in rounds) == -np.inf:
        raise UnreliableError(
            "no path met the event, even when steered towards it: it may be impossible, or the "
            "budget too small"
        )
    firings = max(last.firings_per_path for last in rounds)
    forecast = min(np.logaddexp.reduce(forecasts), 0.0)
    return Guide(values, guide.ignored, _EVENNESS, forecast, firings).on_device(), pilots


class _Fit(NamedTuple):
    """A fitted value, its log h at the start, and how much its last curve was steepened."""

    value: Value
    forecast: float
    boost: float


def _fit_clause(
    pilots: Pilots,
    guide: Guide,
    terrain: Terrain,
    start: np.ndarray,
    last: _Round,
    share: float,
    rng: np.random.Generator,
) -> tuple[Value, float, _Round]:
    """Run a pilot and fit to its states, in turns. The first has no guide, and only spreads out."""
    only = np.where(np.arange(len(guide.values)) == terrain.clause, 0.0, np.inf)
    guide = dataclasses.replace(guide, ignored=only)
    level, scouts, distance, pool = max(float(terrain.levels(start)), 1.0), None, 1.0, []
    fit, best = _Fit(guide.values[terrain.clause], 0.0, 1.0), -np.inf
    for number in range(1, _MOST_ROUNDS + 1):
        paths = int(np.clip(share / (last.firings_per_path + 1), _FEWEST_PATHS, _MOST_PATHS))
        last = pilots.run(guide, paths)
        best = max(best, last.log_estimate)
        # Earlier pilots went elsewhere, and help only while the latest has not met the event.
        pool = [last] if last.log_estimate > -np.inf else [*pool, last]
        visits = _visits(terrain, start, pool)
        if scouts is None:
            scouts = _scouts(terrain, visits, last)
            distance = min(_usual_level(terrain, last), level)
        ladder = Ladder.spanning(visits.levels[visits.levels < FAR].max(initial=level), level)
        # Until a path has met the event, it is safer to take it for rarer than it seems.
        surprise = -(best if best > -np.inf else 1.5 * min(fit.forecast, _FIRST_GUESS))

        tried = []
        for boost in fit.boost * _BOOSTS:
            stages, frame = survey(terrain, visits, last.assigned, scouts, ladder, rng)
            curve = _last_curve(ladder, boost * max(surprise, 3.0), distance)
            value = fit_value(stages, ladder, frame, len(start), curve)
            tried.append(_Fit(value, _forecast(value, terrain, start), boost))
            if number == 1 or best == -np.inf or _agrees(tried[-1].forecast, best):
                break
        closest = tried[np.argmin([abs(x.forecast - best) for x in tried])]
        # A guide that its own pilot has borne out gives way only to one that agrees as well.
        proven = number > 1 and _agrees(fit.forecast, last.log_estimate)
        if not proven or _agrees(closest.forecast, best):
            fit = closest
        if proven and number >= _ROUNDS:
            break
        values = (fit.value if out == 0 else v for v, out in zip(guide.values, only, strict=True))
        guide = dataclasses.replace(guide, values=tuple(values), evenness=_PILOT_EVENNESS)
    return fit.value, fit.forecast, last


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


def _usual_level(terrain: Terrain, pilot: _Round) -> float:
    """The median level at which the paths that miss the event end."""
    final = pilot.knots == STAGES
    if not final.any():
        return np.inf
    levels, logs = terrain.levels(pilot.counts[final]), pilot.log_weights[final]
    return float(np.quantile(levels, 0.5, weights=np.exp(logs - logs.max()), method="inverted_cdf"))


def _visits(terrain: Terrain, start: np.ndarray, rounds: list[_Round]) -> Visits:
    counts = np.concatenate([start[None], *(r.counts for r in rounds)])
    knots = np.concatenate([[0], *(r.knots for r in rounds)])
    return Visits(counts, knots, terrain.levels(counts))


def _scouts(terrain: Terrain, visits: Visits, pilot: _Round) -> Scouts:
    structure = terrain.kinetics.structure
    read = structure.reads([bound.gap for bound in terrain.target.clauses[terrain.clause]])
    watched = np.array([name in read for name in structure.species])
    propensities = functools.partial(
        terrain.propensities, t=terrain.t_max / 2, assigned=pilot.assigned[STAGES // 2]
    )
    return scout(terrain.moves, visits.counts, watched, propensities)


def _forecast(value: Value, terrain: Terrain, start: np.ndarray) -> float:
    """log h at the start."""
    level, ladder = terrain.levels(start), value.ladder
    curve = np.interp(ladder.position(level, np), np.arange(value.curve.shape[1]), value.curve[0])
    planes = value.planes[0] @ np.append(start, [float(level), 1.0])
    return float(-np.logaddexp(0.0, -curve - planes @ ladder.shares(level, np)))
