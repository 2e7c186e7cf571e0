"""What is known beforehand of the parameters that a filter estimates along with the state."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.numerics.tracing import is_traced
from mesokin.results.start import is_distribution

# The two ends of a uniform distribution, or a NumPyro distribution.
Prior: TypeAlias = Any

_NODES = 4096


def as_priors(estimate: Mapping[str, Any] | None) -> dict[str, Prior]:
    """The checked priors, with ranges as arrays."""
    if estimate is not None and not isinstance(estimate, Mapping):
        raise ModelError('estimate takes a prior for each name, such as {"k": (0.5, 2.0)}')
    return {name: _checked(name, prior) for name, prior in (estimate or {}).items()}


def _checked(name: str, prior: Any) -> Prior:
    fault = ModelError(
        f"the prior of {name} must be a range (low, high) with 0 <= low < high, or a NumPyro "
        "distribution of one positive number, such as LogNormal"
    )
    if is_distribution(prior):
        with jax.ensure_compile_time_eval():
            negative = prior.support(-1e-300)
        if prior.shape() or prior.is_discrete or (not is_traced(negative) and negative):
            raise fault
        return prior
    if not isinstance(prior, tuple | list | np.ndarray | jax.Array) or len(prior) != 2:
        raise fault
    if not is_traced(prior) and not 0 <= float(prior[0]) < float(prior[1]) < np.inf:
        raise fault
    return jnp.array(prior, float)


def draw_prior(prior: Prior, key: PRNGKeyArray) -> Float[Array, ""]:
    if is_distribution(prior):
        return prior.sample(key)
    return jax.random.uniform(key, minval=prior[0], maxval=prior[1])


def prior_moments(prior: Prior, logarithmic: bool) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The mean and variance of the parameter or of its logarithm."""
    grid = (np.arange(_NODES) + 0.5) / _NODES
    if is_distribution(prior):
        if not logarithmic:
            return prior.mean, prior.variance
        # Not every distribution has a quantile function, so draws say where to integrate.
        logs = jnp.log(prior.sample(jax.random.key(0), (256,)))
        nodes = logs.min() + (logs.max() - logs.min()) * (3 * grid - 1)
        inside = prior.support(jnp.exp(nodes))
        density = prior.log_prob(jnp.exp(jnp.where(inside, nodes, logs[0]))) + nodes
        weights = jax.nn.softmax(density, where=inside)
    else:
        nodes, weights = prior[0] + (prior[1] - prior[0]) * grid, np.full(_NODES, 1 / _NODES)
        nodes = jnp.log(nodes) if logarithmic else nodes
    mean = nodes @ weights
    return mean, (nodes - mean) ** 2 @ weights
