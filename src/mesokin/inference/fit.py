"""The one call that fits any kind of data."""

import itertools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from jaxtyping import PRNGKeyArray

from mesokin.errors import MesokinWarning, ModelError, listing
from mesokin.inference.intervals.normal import Intervals
from mesokin.inference.intervals.profiles import Profiles
from mesokin.inference.likelihoods.condition import LikelihoodOptions
from mesokin.inference.likelihoods.likelihood import Experiments
from mesokin.inference.objective import OUTGROWN, Keys, Objective, Point, keys_from, set_up
from mesokin.inference.optimisers.minimum import Minimum
from mesokin.inference.optimisers.search import best_start, optimum
from mesokin.inference.result import Fit
from mesokin.inference.transform import REACH
from mesokin.network.network import Network
from mesokin.observation.observables import Observation
from mesokin.process.arguments import Sampling, as_count, as_key
from mesokin.process.population import Start
from mesokin.process.state_space import StateSpace

# From the better points that profiles find. More would mean a rugged likelihood.
_MOST_RESTARTS = 4


def fit(
    net: Network | StateSpace,
    observation: Observation | None,
    data: Experiments,
    *,
    free: Iterable[str] | str,
    method: Any = None,
    key: PRNGKeyArray | None = None,
    start: Start = None,
    sampling: Sampling | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    priors: Mapping[str, Any] | None = None,
    starts: int = 1,
    level: float = 0.95,
    max_steps: int = 2000,
    inputs: Mapping[str, str] | None = None,
    process_noise: Any = None,
    substeps: Any = None,
) -> Fit:
    """Estimate parameters by maximum likelihood, starting from the model's own values.

    ```python
    found = fit(net, seen, data, free=["k", "gain"], method=EKF())
    found.parameters["k"], found.interval["k"], found.network
    ```

    Args:
        net: A network or, for a filter, a model written as functions.
        observation: What was measured, or None for `Statistics`.
        data: `Data` or a DataFrame, `Statistics`, an `Experiment` with conditions of its own, or a
            list of them.
        free: Parameters of the model or the observation, species for their initial values,
            `"volume"`, and `"weights"` for the arrays of all rate functions.
        method: The likelihood. Leave it out for a list of the choices.
        key: A JAX random key, for a particle filter or several starts.
        start: Where cells are at t = 0, if not at the initial values: `"stationary"` for the
            model's own stationary distribution, a function from the network to a start, or a start.
        sampling: Which dividing cells were measured: `"population"` or `"lineage"`. Cells at rest
            need it, and otherwise it is a lineage.
        bounds: `(low, high)` for some names. What starts positive otherwise stays positive.
        priors: A range or a NumPyro distribution for some names, which joins the likelihood.
        starts: The number of starting points. All but the first are random.
        level: That of the intervals.
        max_steps: The most steps of the optimiser.
        inputs: As in `run_filter`, for any method.
        process_noise: As in `run_filter`.
        substeps: As in `run_filter`.
    """
    starts, max_steps = as_count(starts, "starts"), as_count(max_steps, "max_steps")
    if not 0 < level < 1:
        raise ModelError(f"level must be between 0 and 1, such as 0.95, not {level}")
    options = LikelihoodOptions(method, start, inputs, process_noise, substeps, sampling)
    likelihood, transform = set_up(net, observation, data, options, free, bounds, priors)
    # Even unused keys would have to be compiled.
    keys: Any = (
        keys_from(as_key(key)) if likelihood.random or starts > 1 else itertools.repeat(None)
    )
    objective = Objective(likelihood, transform)
    with objective.showing("fitting"):
        point, ends = best_start(objective, starts, max_steps, keys)
        found, intervals, fault = _settle(objective, point, max_steps, level, keys)

    values, key = transform.values(found.point.x), next(keys)
    likelihood = objective.likelihood
    likelihood.review(values, key)
    if fault:
        warnings.warn(f"the fit did not converge: {fault}", MesokinWarning, stacklevel=2)
    return Fit(net, observation, likelihood, intervals, level, found.steps, ends, fault, key)


def _settle(
    objective: Objective, point: Point, max_steps: int, level: float, keys: Keys
) -> tuple[Minimum, Intervals, str | None]:
    """The optimum, its intervals, and why it is no optimum, if it is none."""
    kind, restarts = Intervals if objective.likelihood.random else Profiles, 0
    while True:
        found = optimum(objective, point, max_steps, keys)
        fault, intervals = _fault(objective, found, max_steps), kind(objective, found, level)
        if not fault:
            intervals.check()
        if intervals.better is None:
            return found, intervals, fault
        if restarts == _MOST_RESTARTS:
            return found, intervals, "its profiles keep finding better optima: try several starts="
        point, restarts = objective.reach(intervals.better.x), restarts + 1


def _fault(objective: Objective, found: Minimum, max_steps: int) -> str | None:
    if runaway := objective.transform.held_back(found.point.x, found.point.gradient):
        return (
            f"{listing(runaway)} moved by a factor of {REACH:g} with the likelihood still rising: "
            "start nearer, or set bounds="
        )
    if found.converged:
        return None
    if found.point.status in OUTGROWN:
        return "the master equation needs too many states there: set bounds=, or use LNA()"
    if found.steps >= max_steps:
        return f"it ran out of its {max_steps} steps: raise max_steps, or start from fit.network"
    if objective.likelihood.random:
        return "the gradient is too noisy: use more particles, or start from a fit with EKF()"
    return (
        "no step improves it although the gradient is not zero, as beside a kink or values at "
        "which the model fails: set bounds=, or try several starts="
    )
