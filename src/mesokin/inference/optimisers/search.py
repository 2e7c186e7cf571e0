"""From one or several starting points to a checked optimum, by the optimiser that suits."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from jaxtyping import PRNGKeyArray

from mesokin.inference.objective import Keys, Objective, Point, keys_from, require_possible
from mesokin.inference.optimisers import adam
from mesokin.inference.optimisers.minimum import Minimum, descend, minimise
from mesokin.inference.transform import Vector

# A start far off may need new sub-steps or states, but not as often as the final search.
_CHOICES_OF_A_START = 4
# Starts only have to be ranked, so a step that promises less than this ends their descent.
_ROUGH_GAIN = 1e-5


def best_start(
    objective: Objective, starts: int, max_steps: int, keys: Keys, begun: Mapping[int, Vector]
) -> tuple[Point, list[float]]:
    """The lowest end of several descents, whose choices the objective takes on, and each end.

    Those that have `begun`, by their number, go on from there.
    """
    first = objective.reach(begun[0], next(keys)) if begun else objective.first(next(keys))
    if starts == 1:
        return _possible(first), []

    def descent(start: tuple[int, PRNGKeyArray | None]) -> tuple[Objective, Point]:
        own = objective.branch(_CHOICES_OF_A_START, lenient=True)
        keys: Any = itertools.repeat(None) if start[1] is None else keys_from(start[1])
        own.start_number, point = start[0], first
        if own.start_number:
            key = next(keys)
            x = begun[start[0]] if start[0] in begun else own.transform.scattered(key)
            point = own.reach(x, next(keys))
        if point.ok and own.likelihood.random:
            point, _ = adam.wander(own, point, max_steps, keys)
        elif point.ok:
            point, _ = descend(own, point, own.limits, max_steps, least_gain=_ROUGH_GAIN)
        return own, point

    with objective.showing("fitting") as driver:
        ends = driver.each(descent, [(i, next(keys)) for i in range(starts)])
        ends = sorted(ends, key=lambda end: end[1].cost)
    objective.likelihood = ends[0][0].likelihood
    reached = [point.log_likelihood if point.ok else -math.inf for _, point in ends]
    return _possible(ends[0][1]), reached


def _possible(point: Point) -> Point:
    if not point.ok:
        require_possible(point.status)
    return point


def optimum(objective: Objective, point: Point, max_steps: int, keys: Keys) -> Minimum:
    """A minimum at which the choices of sub-steps or states have been checked."""
    if not objective.likelihood.random:
        return minimise(objective, point, objective.limits, max_steps, checked=True)
    point, steps = adam.wander(objective, point, max_steps, keys)
    objective.choose(point.x)
    found = adam.settle(objective, point, keys)
    return found._replace(steps=steps, converged=found.converged and steps < max_steps)
