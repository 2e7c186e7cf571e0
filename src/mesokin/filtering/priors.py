"""What is known beforehand of the parameters that a filter estimates along with the state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.numerics.tracing import is_traced
from mesokin.process.priors import Prior, Range, as_prior, support
from mesokin.process.starts import is_distribution

# The points of the quadrature of a prior, and the draws that say where to put them.
_NODES, _DRAWS = 4096, 256
# A value at its upper bound is held this share of the range below it, where it has a coordinate.
_LEAST_ROOM = 1e-15


def as_priors(estimate: Mapping[str, Any] | None) -> dict[str, Prior]:
    """The checked priors, with ranges as arrays."""
    if estimate is not None and not isinstance(estimate, Mapping):
        raise ModelError('estimate takes a prior for each name, such as {"k": (0.5, 2.0)}')
    return {k: _positive(k, as_prior(k, given)) for k, given in (estimate or {}).items()}


def _positive(name: str, prior: Prior) -> Prior:
    low = support(prior).low
    if not is_traced(low) and float(low) < 0:
        raise ModelError(
            f"the prior of {name} must be a range (low, high) with 0 <= low < high, or a NumPyro "
            "distribution of one positive number, such as LogNormal"
        )
    return prior if is_distribution(prior) else Range(*jnp.array(prior, float))


class Bounds(NamedTuple):
    """The range of a parameter, which a filter maps to the whole line.

    The coordinate is the logarithm of the distance from `low`, until `high` comes near.
    """

    low: Array
    high: Array

    def value(self, x: Array) -> Array:
        return self.low + 1 / (jnp.exp(-x) + 1 / (self.high - self.low))

    def coordinate(self, value: Array) -> Array:
        return jnp.log(value - self.low) - jnp.log(self._room(value))

    def slope(self, value: Array) -> Array:
        """Of the value by its coordinate."""
        return (value - self.low) * self._room(value)

    def _room(self, value: Array) -> Array:
        return jnp.maximum(1 - (value - self.low) / (self.high - self.low), _LEAST_ROOM)


def bounds_of(prior: Prior) -> Bounds:
    """A distribution's support. A plain range is a first guess, which the data may overrule."""
    if is_distribution(prior):
        return Bounds(*lax.stop_gradient(support(prior)))
    return Bounds(jnp.zeros(()), jnp.full((), np.inf))


def is_bounded(prior: Prior) -> bool:
    """Whether it may say more than that the parameter is positive."""
    if not is_distribution(prior):
        return False
    ends = support(prior)
    return is_traced(ends) or tuple(map(float, ends)) != (0, np.inf)


def draw_prior(prior: Prior, key: PRNGKeyArray) -> Float[Array, ""]:
    if is_distribution(prior):
        return prior.sample(key)
    return jax.random.uniform(key, minval=prior[0], maxval=prior[1])


def prior_moments(prior: Prior, linear: bool) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The mean and variance of the parameter if it is `linear`, and else of its coordinate."""
    grid, bounds = (np.arange(_NODES) + 0.5) / _NODES, bounds_of(prior)
    if is_distribution(prior):
        # Not every distribution has moments or quantiles, so draws say where to integrate.
        drawn = lax.stop_gradient(bounds.coordinate(prior.sample(jax.random.key(0), (_DRAWS,))))
        nodes = drawn.min() + (drawn.max() - drawn.min()) * (3 * grid - 1)
        values = bounds.value(nodes)
        inside = (bounds.low < values) & (values < bounds.high)
        safe = jnp.where(inside, values, bounds.value(jnp.median(drawn)))
        weights = jax.nn.softmax(prior.log_prob(safe) + jnp.log(bounds.slope(safe)), where=inside)
    else:
        values, weights = prior[0] + (prior[1] - prior[0]) * grid, np.full(_NODES, 1 / _NODES)
        nodes = jnp.log(values)
    nodes = values if linear else nodes
    mean = nodes @ weights
    return mean, (nodes - mean) ** 2 @ weights
