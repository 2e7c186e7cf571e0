"""Steered sampling, and the choice of its guide."""

import equinox as eqx
import jax
import numpy as np

from mesokin.network.kinetics import Kinetics
from mesokin.rare.arrivals import tilted_guide
from mesokin.rare.guide import Guide
from mesokin.rare.paths import Experiment
from mesokin.rare.pilots import Pilots, best_of
from mesokin.rare.rounds import fitted_guide
from mesokin.rare.splitting import Splitting
from mesokin.rare.terrain import Terrain

# From about this level on, a count can drift further in a stage than a fitted value can follow.
_FAR = 250
# A guide whose paths have less variance than this, over p², needs no rival.
_USABLE = 10.0


class Steered(eqx.Module):
    """Sampling that needs no tuning. It is what `rare_event` does when it cannot solve exactly.

    Args:
        guide: The guide of an earlier result, to skip the pilots, or the splitting that took its
            place: `result.choice` holds it.
    """

    guide: Guide | Splitting | None = None


def choose_guide(
    experiment: Experiment, kinetics: Kinetics, start: np.ndarray, budget: float
) -> tuple[Guide | None, Pilots]:
    """A guide for concrete values, unless no path met the event, and the pilots that it took."""
    target, t_max = jax.tree.map(np.asarray, experiment.target), float(experiment.problem.ts[-1])
    moves = experiment.moves
    terrains = [Terrain(kinetics, moves, target, c, t_max) for c in range(len(target.clauses))]
    pilots, found = Pilots(experiment, budget), []
    far = max(terrain.levels(start) for terrain in terrains) >= _FAR
    for build in (tilted_guide, fitted_guide) if far else (fitted_guide, tilted_guide):
        if (built := build(pilots, terrains, start)) and built[1].log_estimate > -np.inf:
            found.append(built)
            if built[1].variance < _USABLE:
                break
    if not found:
        return None, pilots
    guides, rounds = zip(*found, strict=True)
    return guides[best_of([*rounds])].on_device(), pilots
