"""A quadrature rule over one cell cycle, for the ages of cells and the lengths of past cycles.

The ages are cut into panels wherever an event fires or a rate switches. A fast species relaxes just
after each cut, so each panel has a tanh-sinh rule, whose nodes crowd towards its ends.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.numerics.distributions import Continuous, Fixed, Gamma, Uniform
from mesokin.process.cycles import Cycle

_STEPS = np.linspace(-3.0, 3.0, 145)
_SHARES = (1 + np.tanh(np.pi / 2 * np.sinh(_STEPS))) / 2
_WIDTHS = _SHARES * _SHARES[::-1] * np.pi * np.cosh(_STEPS) * (_STEPS[1] - _STEPS[0])
# The rule itself, and one with every other node, which shows its error.
_RULES = np.stack([_WIDTHS, 2 * _WIDTHS * (np.arange(len(_STEPS)) % 2 == 0)])
# Further cuts for a drawn length, as normal scores. The last panel must be one that can be spared.
_SCORES = np.array([-7.5, -2.0, 2.0, 7.0, 9.0])
# The density of a narrower gamma would lose its digits. This changes a variance by 1e-8.
_LEAST_CV = 1e-4
_GAUSS_POINTS, _GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(4)


class Ages(NamedTuple):
    """Ages in increasing order, with two rows of weights: the rule, and a rougher one.

    Attributes:
        present: The share of the sampled cells that have each age.
        past: The share of their past cycles that ended at each of the last so many ages.
        missing: By how much the shares of past cycles fell short of 1, before they were scaled.
    """

    ages: Float[Array, " ages"]
    present: Float[Array, "2 ages"]
    past: Float[Array, "2 ends"]
    missing: Float[Array, ""]


def own_cuts(cycle: Cycle) -> Float[Array, " cuts"]:
    """The ages at which the length of a cycle cuts the panels. None is longer than the last."""
    length = cycle.length
    if isinstance(length, Fixed):
        return jnp.array([length.mean], float)
    if isinstance(length, Uniform):
        return jnp.array([length.low, length.high], float)
    return lax.stop_gradient(jnp.maximum(_widened(length).at_score(_SCORES)[0], 0.0))


def ages_of(cycle: Cycle, jumps: Float[Array, " jumps"]) -> Ages:
    """For equations that jump at these ages, of which some may be out of reach."""
    own, length = own_cuts(cycle), cycle.length
    jumps = jnp.where((jumps > 0) & (jumps < own[-1]), jumps, 0.0)
    cuts = jnp.concatenate([jnp.zeros(1), jumps, own])
    cuts = cuts[jnp.argsort(lax.stop_gradient(cuts), stable=True)]
    ages, weights = _in_panels(cuts, logarithmic=not isinstance(length, Fixed | Uniform))
    if isinstance(length, Fixed):
        present = jnp.pad(weights * jnp.exp(-cycle.growth_rate * ages), ((0, 0), (0, 1)))
        return Ages(jnp.append(ages, own), _as_shares(present), jnp.ones((2, 1)), jnp.zeros(()))
    if not isinstance(length, Uniform):
        weights *= jnp.stack([ages >= 0, ages < own[-2]])
    present = weights * jnp.exp(-cycle.growth_rate * ages) * _survival(length, ages)
    past = weights * cycle.past_weight(ages) * _density(length, ages)
    return Ages(ages, _as_shares(present), _as_shares(past), 1 - past[0].sum())


def _in_panels(cuts: Array, logarithmic: bool) -> tuple[Array, Float[Array, "2 ages"]]:
    """A skewed density spans many decades, and is close to normal in the logarithm of the age."""
    low, high = cuts[:-1, None], cuts[1:, None]
    ages, slopes = low + (high - low) * _SHARES, (high - low) * np.ones_like(_SHARES)
    if logarithmic:
        positive = low > 0
        span = jnp.log(jnp.where(positive, high, 1.0) / jnp.where(positive, low, 1.0))
        ages = jnp.where(positive, low * jnp.exp(span * _SHARES), ages)
        slopes = jnp.where(positive, ages * span, slopes)
    # Rounding must not put the nodes of two panels out of order.
    ages = ages.ravel()
    ages += lax.stop_gradient(lax.cummax(lax.stop_gradient(jnp.minimum(ages, cuts[-1]))) - ages)
    return ages, (slopes * _RULES[:, None]).reshape(2, -1)


def _widened(length: Continuous) -> Continuous:
    if isinstance(length, Gamma):
        return length._replace(cv=jnp.maximum(length.cv, _LEAST_CV))
    return length


def _density(length: Continuous, ages: Array) -> Array:
    if isinstance(length, Uniform):
        return (ages >= length.low) / (length.high - length.low)
    inside = ages > 0
    return inside * jnp.exp(_widened(length).log_density(jnp.where(inside, ages, length.mean)))


def _survival(length: Continuous, ages: Array) -> Array:
    """A gamma's is summed from node to node, since JAX's has no second derivative by its shape."""
    if not isinstance(length, Gamma):
        return length.survival(ages)
    halves = jnp.diff(ages, append=ages[-1])[:, None] / 2
    masses = halves * _density(length, ages[:, None] + halves * (1 + _GAUSS_POINTS))
    return jnp.cumsum((masses @ _GAUSS_WEIGHTS)[::-1])[::-1]


def _as_shares(weights: Array) -> Array:
    return weights / weights.sum(axis=1, keepdims=True)
