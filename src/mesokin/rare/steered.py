"""Steered sampling, and the choice of its guide."""

import dataclasses

import equinox as eqx
import jax
import numpy as np

from mesokin.master.moves import Moves
from mesokin.network.kinetics import Kinetics
from mesokin.rare.guide import EVENNESS, Guide
from mesokin.rare.instanton import instantons
from mesokin.rare.paths import Experiment
from mesokin.rare.pilots import Pilots
from mesokin.rare.rounds import fitted_guide
from mesokin.rare.terrain import Terrain
from mesokin.rare.tilt import TiltedGuide, serves, tilt_along

# From this level on, a count can drift further in a stage than a fitted value can follow.
_MANY = 250
# How far the log of a pilot's estimate may be from a tilted guide's forecast.
_AGREEMENT = 2.5


class Steered(eqx.Module):
    """Sampling that needs no tuning. It is what `rare_event` does when it cannot solve exactly.

    Args:
        guide: The guide of an earlier result, to skip the pilots: `result.choice` holds it.
    """

    guide: Guide | None = None


def choose_guide(
    experiment: Experiment, kinetics: Kinetics, moves: Moves, start: np.ndarray, budget: float
) -> tuple[Guide, Pilots]:
    """A guide for concrete values, and the pilots that it took."""
    target, t_max = jax.tree.map(np.asarray, experiment.target), float(experiment.problem.ts[-1])
    terrains = [Terrain(kinetics, moves, target, c, t_max) for c in range(len(target.clauses))]
    pilots = Pilots(experiment, budget)
    guide = _tilted_guide(pilots, terrains, start) or fitted_guide(pilots, terrains, start)
    return guide.on_device(), pilots


def _tilted_guide(pilots: Pilots, terrains: list[Terrain], start: np.ndarray) -> Guide | None:
    """A guide along the most likely paths, if the event is far and a pilot bears them out."""
    distance = max(float(terrain.levels(start)) for terrain in terrains)
    if distance < _MANY or len(terrains[0].kinetics.structure.events) > 1:
        return None
    found = []
    for terrain in terrains:
        paths = instantons(terrain, start)
        if not (paths and all(serves(terrain, paths[0], other) for other in paths[1:])):
            return None
        found.append(tilt_along(terrain, paths[0]))
    tilts, forecasts = zip(*found, strict=True)
    guide = TiltedGuide(EVENNESS, np.logaddexp.reduce(forecasts), 0.0, tilts, distance)
    last = pilots.run(guide, pilots.run(guide, None))
    if not abs(last.log_estimate - guide.forecast) < _AGREEMENT:
        return None
    return dataclasses.replace(guide, firings=last.firings_per_path)
