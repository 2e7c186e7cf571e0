"""From one or several starting points to a checked optimum, by the optimiser that suits."""

from collections.abc import Mapping

from jaxtyping import PRNGKeyArray

from mesokin.inference.objective import Keys, Objective, Point, keys_from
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
        return first, []

    def descent(start: tuple[int, PRNGKeyArray]) -> tuple[Objective, Point]:
        own, keys = objective.branch(_CHOICES_OF_A_START, lenient=True), keys_from(start[1])
        own.start_number, point = start[0], first
        if own.start_number:
            x = begun.get(own.start_number, own.transform.scattered(next(keys)))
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
    return ends[0][1], [point.log_likelihood for _, point in ends]


def optimum(objective: Objective, point: Point, max_steps: int, keys: Keys) -> Minimum:
    """A minimum at which the choices of sub-steps or states have been checked."""
    if not objective.likelihood.random:
        return minimise(objective, point, objective.limits, max_steps, checked=True)
    point, steps = adam.wander(objective, point, max_steps, keys)
    objective.choose(point.x)
    found = adam.settle(objective, point, keys)
    return found._replace(steps=steps, converged=found.converged and steps < max_steps)
