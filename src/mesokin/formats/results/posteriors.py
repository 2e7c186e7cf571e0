"""What a file says of a posterior's draws."""

from typing import Any

import numpy as np

from mesokin.errors import ModelError
from mesokin.formats.results.values import floats
from mesokin.inference.posterior import Posterior
from mesokin.inference.problem import InferenceProblem
from mesokin.inference.samplers.chains import Chains
from mesokin.inference.transform import Unconstrained


def posterior_record(posterior: Posterior) -> dict[str, Any]:
    chains = posterior.chains
    statistics = {name: getattr(chains, name) for name in ("log_density", "acceptance", "failed")}
    return {"result": {"draws": posterior.draws, **statistics}}


def restored_posterior(problem: InferenceProblem, record: dict[str, Any]) -> Posterior:
    result, objective = record["result"], problem.objective(Unconstrained)
    transform = objective.transform
    values = np.stack([floats(result["draws"][name]) for name in transform.names], axis=-1)
    x = transform.coordinates(values)
    statistics = floats(result["log_density"]), floats(result["acceptance"])
    chains = Chains(x, *statistics, np.array(result["failed"], bool))
    if x.ndim != 3 or np.isnan(x).any() or any(each.shape != x.shape[:2] for each in chains[1:]):
        raise ModelError("its draws are incomplete, or outside their priors")
    # Predictions need states or sub-steps that suffice for every draw.
    draws = x.reshape(-1, x.shape[-1])
    for extreme in draws[np.unique([draws.argmin(axis=0), draws.argmax(axis=0)])]:
        objective.choose(extreme)
    return Posterior(problem, objective.likelihood, transform, chains, values)
