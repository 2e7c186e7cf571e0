"""The one call that samples a posterior."""

import warnings
from collections.abc import Mapping
from typing import Any

from jaxtyping import PRNGKeyArray

from mesokin.errors import MesokinWarning, ModelError
from mesokin.inference.likelihoods.likelihood import Experiments
from mesokin.inference.likelihoods.prepare import LikelihoodOptions
from mesokin.inference.objective import Objective
from mesokin.inference.optimisers.adam import keys_from
from mesokin.inference.optimisers.search import set_up
from mesokin.inference.samplers import chains as samplers
from mesokin.inference.samplers.modes import find_modes
from mesokin.inference.samplers.result import Posterior
from mesokin.network.network import Network
from mesokin.observation.observables import Observation
from mesokin.process.arguments import as_count, as_key
from mesokin.process.population import Start
from mesokin.process.state_space import StateSpace


def posterior(
    net: Network | StateSpace,
    observation: Observation | None,
    data: Experiments,
    *,
    priors: Mapping[str, Any],
    key: PRNGKeyArray,
    method: Any = None,
    start: Start = None,
    draws: int | None = None,
    warmup: int | None = None,
    chains: int = 4,
    inputs: Mapping[str, str] | None = None,
    process_noise: Any = None,
    substeps: Any = None,
) -> Posterior:
    """Draw from the posterior by NUTS or, for a particle filter, by particle marginal Metropolis.

    ```python
    found = posterior(net, seen, data, priors={"k": LogNormal(0, 1)}, method=EKF(), key=key)
    found["k"], found.interval["k"], found.r_hat["k"]
    ```

    Args:
        priors: The names to estimate, each with a NumPyro distribution or a range `(low, high)`.
        draws: Of each chain: by default 500, or 2,500 for a particle filter.
        warmup: The steps of each chain before them: by default 300, or 750 for a particle filter.
        chains: Their number.

    The other arguments are those of `fit`.
    """
    if not isinstance(priors, Mapping):
        raise ModelError('priors= takes a prior for each name to estimate, such as {"k": (0.5, 2)}')
    options, keys = (
        LikelihoodOptions(method, start, inputs, process_noise, substeps),
        keys_from(as_key(key)),
    )
    free = (list(priors), None, priors)
    likelihood, transform = set_up(net, observation, data, options, *free, sampling=True)
    usual_draws, usual_warmup = (2500, 750) if likelihood.random else (500, 300)
    shape = as_count(chains, "chains"), as_count(usual_draws if draws is None else draws, "draws")
    warmup = as_count(usual_warmup if warmup is None else warmup, "warmup")
    if shape[1] < 4:
        raise ModelError("R-hat needs at least 4 draws")
    objective = Objective(likelihood, transform)
    if likelihood.random:
        found = samplers.metropolis(objective, shape, warmup, keys)
    else:
        with objective.showing("finding the modes"):
            modes = find_modes(objective, keys)
        found = samplers.nuts(objective, modes, shape, warmup, keys)
    likelihood = likelihood.with_choices_of(objective.likelihood)
    for condition in likelihood.conditions:
        condition.review(transform.values(found.x.mean(axis=(0, 1))), next(keys))
    result = Posterior(net, likelihood, transform, found)
    for fault in result.faults:
        warnings.warn(fault, MesokinWarning, stacklevel=2)
    return result
