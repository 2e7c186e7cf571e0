"""From starting values to a checked optimum."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mesokin.errors import ModelError, SolveError, listing
from mesokin.inference.likelihoods.condition import WEIGHTS, Experiment, assigned
from mesokin.inference.likelihoods.likelihood import Experiments, Likelihood, pose
from mesokin.inference.likelihoods.prepare import LikelihoodOptions
from mesokin.inference.objective import Objective, Point
from mesokin.inference.optimisers import adam
from mesokin.inference.optimisers.lbfgs import Minimum, descend, minimise
from mesokin.inference.transform import ParameterTransform, Vector, transform_for
from mesokin.process.status import Status

# Further starts lie within this factor of the first, unless bounds or a prior say where.
SCATTER = 10.0


def set_up(
    model: Any,
    observation: Any,
    data: Experiments,
    options: LikelihoodOptions,
    *free: Any,
    sampling: bool = False,
) -> tuple[Likelihood, ParameterTransform]:
    """The likelihood with its choices made at the start, and the space for `space_of(*free)`."""
    given: Any = data if isinstance(data, list | tuple) else [data]
    observations = [x.observation for x in given if isinstance(x, Experiment)]
    pose(model, observation, data, options)
    transform = transform_for([model, observation, *observations], *free, sampling=sampling)
    values = transform.values(transform.start)
    # A derived value gives way to its number here, which changes the network's structure.
    given = [_with_values(x, values) if isinstance(x, Experiment) else x for x in given]
    data = given if isinstance(data, list | tuple) else given[0]
    likelihood = pose(assigned(model, values), assigned(observation, values), data, options)
    if held := [name for name in values if name not in likelihood.names]:
        raise ModelError(
            f"{listing(held)} cannot be estimated: it follows a column of the data, or is a "
            "condition of every experiment"
        )
    return likelihood.chosen(), transform


def _with_values(experiment: Experiment, values: Mapping[str, Any]) -> Experiment:
    return dataclasses.replace(experiment, observation=assigned(experiment.observation, values))


def first_point(objective: Objective, key: PRNGKeyArray | None = None) -> Point:
    """The starting point, which must not fail."""
    point, names = objective(objective.transform.start, key), (*objective.transform.names, WEIGHTS)
    if np.isfinite(point.log_likelihood) and point.status == Status.NOT_FINITE:
        places = np.minimum(np.flatnonzero(~np.isfinite(point.gradient)), len(names) - 1)
        raise ModelError(
            f"this likelihood has no derivative by {listing(names[i] for i in np.unique(places))} "
            "at the starting values: whole numbers of molecules have none, nor has a root at zero"
        )
    require_possible(point.status)
    return point


def require_possible(status: Status) -> None:
    if status == Status.IMPOSSIBLE_DATA:
        raise SolveError(
            "the data are impossible at the starting values: look for an sd of zero, a count that "
            "the network cannot reach or a log-normal signal of zero, or start nearer the data"
        )
    if status != Status.OK:
        raise SolveError(f"at the starting values, {status.message}")


def scattered(transform: ParameterTransform, key: PRNGKeyArray) -> Vector:
    """A random start: from the prior, or even in the coordinates between the bounds."""
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    named, x, (lower, upper) = len(transform.names), transform.start.copy(), transform.limits
    bounded = np.isfinite(transform.bounds) & (
        (transform.bounds != 0) | (np.array(transform.kinds) != "log")[:, None]
    )
    low = np.where(bounded[:, 0], lower[:named], x[:named] - np.log(SCATTER))
    high = np.where(bounded[:, 1], upper[:named], x[:named] + np.log(SCATTER))
    x[:named] = rng.uniform(low, high)
    x[named:] += rng.normal(size=len(x) - named) * (x[named:].std() if len(x) > named else 0.0)
    for i, name in enumerate(transform.names):
        if name in transform.priors:
            drawn = transform.coordinate(
                i, transform.priors[name].sample(jax.random.fold_in(key, i))
            )
            x[i] = drawn if np.isfinite(drawn) else x[i]
    return transform.limits.clip(x)


def best_start(
    objective: Objective, starts: int, max_steps: int, keys: Iterator[PRNGKeyArray]
) -> tuple[Point, list[float]]:
    """The lowest end of several descents, whose choices the surface takes on, and each end."""
    first, limits, ends = first_point(objective, next(keys)), objective.transform.limits, []
    for i in range(starts if starts > 1 else 0):
        own = objective.branch(choices=4, lenient=True)
        point = own.reach(scattered(objective.transform, next(keys)), next(keys)) if i else first
        if point.ok and own.likelihood.random:
            point, _ = adam.wander(own, point, limits, max_steps, keys)
        elif point.ok:
            point, _ = descend(own, point, limits, max_steps, least_gain=1e-5)
        ends.append((own, point))
    if not ends:
        return first, []
    ends.sort(key=lambda end: end[1].cost)
    objective.likelihood = ends[0][0].likelihood
    return ends[0][1], [point.log_likelihood for _, point in ends]


def optimum(
    objective: Objective, point: Point, max_steps: int, keys: Iterator[PRNGKeyArray]
) -> Minimum:
    """A minimum at which the choices of sub-steps or states have been checked."""
    limits = objective.transform.limits
    if objective.likelihood.random:
        point, steps = adam.wander(objective, point, limits, max_steps, keys)
        objective.choose(point.x)
        found = adam.settle(objective, point, limits, keys)
        return found._replace(steps=steps, converged=found.converged and steps < max_steps)
    return minimise(objective, point, limits, max_steps, checked=True)
