"""Steered sampling, and the choice of its guide."""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from mesokin.errors import ModelError
from mesokin.numerics.tracing import concrete
from mesokin.rare.estimator.problem import RareProblem, starting_point
from mesokin.rare.splitting.ensemble import Splitting
from mesokin.rare.steered.arrivals import tilted_guide
from mesokin.rare.steered.coordinate import ReactionCoordinate
from mesokin.rare.steered.fitting import fitted_guide
from mesokin.rare.steered.guide import SteeringGuide
from mesokin.rare.steered.pilots import PilotRunner, best_of

# From about this distance on, a count can drift further in a stage than a fitted guide can follow.
_FAR = 250
# A guide whose paths have less variance than this, over p², needs no rival.
_USABLE = 10.0


class Steered(eqx.Module):
    """Sampling that needs no tuning. It is what `rare_event` does when it cannot solve exactly.

    Args:
        guide: The guide of an earlier result, to skip the pilots, or the splitting that took its
            place: `result.choice` holds it.
        queue: How many copies of a delayed step can be under way in one path. A plain call makes
            more room if it needs to.
    """

    guide: SteeringGuide | Splitting | None = None
    # Queues are copied with their paths, so they start short.
    queue: int = eqx.field(static=True, default=127, kw_only=True)


def choose_guide(
    problem: RareProblem, budget: Float[Array, ""]
) -> tuple[SteeringGuide | None, PilotRunner]:
    """A guide, unless no path met the event, and the pilots that it took."""
    known = concrete((problem, budget))
    if known is None:
        raise ModelError(
            "the guide is fitted to the values, which jit and vmap hide: "
            "estimate once outside them and pass method=result.choice"
        )
    problem = known[0]
    pilots = PilotRunner(problem, float(known[1]))
    kinetics, start = starting_point(problem.paths.net, problem.paths.start)
    kinetics, start, target = jax.tree.map(np.asarray, (kinetics, start, problem.target))
    coordinates = [
        ReactionCoordinate(kinetics, problem.moves, target, clause, float(problem.t_max))
        for clause in range(len(target.clauses))
    ]
    far = max(coordinate.distances(start) for coordinate in coordinates) >= _FAR
    guides, tests = [], []
    for build in (tilted_guide, fitted_guide) if far else (fitted_guide, tilted_guide):
        built = build(pilots, coordinates, start)
        if built is not None and built[1].log_estimate > -np.inf:
            guides.append(built[0])
            tests.append(built[1])
            if built[1].variance < _USABLE:
                break
    return (guides[best_of(tests)].on_device() if guides else None), pilots
