"""The one call that samples a posterior."""

import warnings
from collections.abc import Mapping
from typing import Any

from jaxtyping import PRNGKeyArray

from mesokin.errors import MesokinWarning, ModelError
from mesokin.inference.likelihoods.condition import LikelihoodOptions
from mesokin.inference.likelihoods.likelihood import Experiments
from mesokin.inference.objective import Objective, keys_from, set_up
from mesokin.inference.samplers.metropolis import metropolis
from mesokin.inference.samplers.modes import find_modes
from mesokin.inference.samplers.nuts import nuts
from mesokin.inference.samplers.result import Posterior
from mesokin.inference.transform import Unconstrained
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
    keys = keys_from(as_key(key))
    options = LikelihoodOptions(method, start, inputs, process_noise, substeps)
    likelihood, transform = set_up(
        net, observation, data, options, list(priors), priors=priors, coordinates=Unconstrained
    )
    usual_warmup, usual_draws = (750, 2500) if likelihood.random else (300, 500)
    warmup = as_count(usual_warmup if warmup is None else warmup, "warmup")
    draws = as_count(usual_draws if draws is None else draws, "draws")
    chains, objective = as_count(chains, "chains"), Objective(likelihood, transform)
    if draws < 4:
        raise ModelError("R-hat needs at least 4 draws")
    if likelihood.random:
        found = metropolis(objective, chains, warmup, draws, keys)
    else:
        with objective.showing("finding the modes"):
            modes = find_modes(objective, keys)
        objective = objective.branch(lenient=False)
        found = nuts(objective, modes, chains, warmup, draws, keys)
    likelihood = likelihood.with_choices_of(objective.likelihood)
    likelihood.review(transform.values(found.x.mean(axis=(0, 1))), next(keys))
    result = Posterior(net, likelihood, transform, found)
    for fault in result.faults:
        warnings.warn(fault, MesokinWarning, stacklevel=2)
    return result
