"""The one call that fits any kind of data."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxtyping import PRNGKeyArray

from mesokin.inference.estimation import Search, deadline_in, estimate
from mesokin.inference.likelihoods.condition import LikelihoodOptions
from mesokin.inference.likelihoods.likelihood import Experiments
from mesokin.inference.problem import InferenceProblem
from mesokin.inference.result import Fit
from mesokin.network.network import Network
from mesokin.observation.observables import Observation
from mesokin.process.arguments import Sampling
from mesokin.process.population import Start
from mesokin.process.state_space import StateSpace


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
    starts: int | Sequence[Mapping[str, float]] = 1,
    level: float = 0.95,
    max_steps: int = 2000,
    max_seconds: float | None = None,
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
        starts: The number of starting points. All but the first are random. Or a list of them, each
            with the values that differ from the model's own.
        level: That of the intervals.
        max_steps: The most steps of the optimiser.
        max_seconds: A time budget. When it is used up, or at Ctrl-C, the result is the best point
            so far, which has not converged and which `Fit.resume` goes on from.
        inputs: As in `run_filter`, for any method.
        process_noise: As in `run_filter`.
        substeps: As in `run_filter`.
    """
    given = starts if isinstance(starts, list | tuple) else ()
    search = Search(len(given) or starts, level, max_steps, key).checked()  # pyright: ignore[reportArgumentType]
    deadline = deadline_in(max_seconds)
    options = LikelihoodOptions(method, start, inputs, process_noise, substeps, sampling)
    problem = InferenceProblem(net, observation, data, options, free, bounds, priors).frozen()
    found = estimate(problem.objective(), search, deadline, given=given)
    return Fit(problem, search, found).reviewed()
