"""How much each term of a series counts, for the cells that divide and for those that are seen.

Within a piece of the cycle the distribution is one series with Poisson weights, whatever the age.
So an average over ages is the same series with the average of those weights.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from mesokin.numerics.distributions import Fixed
from mesokin.process.cycles import Cycle

# The tanh-sinh rule crowds its nodes at the ends, where a density may be singular.
_NODES, _REACH = 513, 3.9


class Weights(NamedTuple):
    """For the end of a piece, for the cycles that end in it, and for the ages in it.

    Attributes:
        errors: By how much a rule with half the nodes would differ, summed over the terms.
    """

    by_term: Float[Array, "3 terms"]
    totals: Float[Array, "3"]
    errors: Float[Array, "3"]


@functools.cache
def _rule() -> tuple[np.ndarray, np.ndarray]:
    """Shares of a piece, and the weights of the rule and of that on every other node."""
    steps, step = np.linspace(-_REACH, _REACH, _NODES, retstep=True)
    inner = np.pi * np.sinh(steps)
    weights = step * np.pi * np.cosh(steps) / (2 + 2 * np.cosh(inner))
    return 1 / (1 + np.exp(-inner)), np.stack([weights, 2 * weights * (np.arange(_NODES) % 2 == 0)])


def weights_of(cycle: Cycle, start: Array, end: Array, firings: Array, terms: int) -> Weights:
    """For a series with a mean of so many `firings`. A fixed cycle ends after the last piece."""
    shares, rules = _rule()
    ages = start + (end - start) * shares
    ages = jnp.where(ages > 0, ages, cycle.length.mean / 2)
    ending = jnp.zeros(_NODES)
    if not isinstance(cycle.length, Fixed):
        ending = cycle.past_weight(ages) * jnp.exp(cycle.length.log_density(ages))
    fine, coarse = rules[:, None] * jnp.stack([ending, cycle.age_weight(ages)]) * (end - start)
    n, means = jnp.arange(terms), lax.stop_gradient(firings) * np.append(shares, 1.0)[:, None]
    poisson = jnp.exp(n * jnp.log(means) - means - gammaln(n + 1.0))
    errors = jnp.abs(lax.stop_gradient(fine - coarse) @ poisson[:-1]).sum(axis=1)
    by_term = jnp.concatenate([poisson[-1:], fine @ poisson[:-1]])
    return Weights(by_term, jnp.append(1.0, fine.sum(axis=1)), jnp.append(0.0, errors))
