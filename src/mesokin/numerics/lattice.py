"""Whole numbers: keeping them whole through a change of units, and drawing them."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.numerics import streams
from mesokin.numerics.linalg import psd_factor
from mesokin.numerics.poisson import poisson

_MOST_TRIES = 1000
# Fano factors and numbers of trials come from solved moments, and are known to about this.
_ACCURACY = 1e-6
_ROUNDING = 1e-14


def quotient(counts: Array, sizes: Array) -> Array:
    """`counts / sizes`, rounded correctly, so that 3 molecules in a volume of 10 are just 0.3.

    XLA would multiply by the reciprocal of a divisor that many counts share.
    """
    return counts / (sizes + 0 * counts)


def snapped(values: Array) -> Array:
    """The same values and derivatives, but whole where only rounding error keeps them from it."""
    gap = lax.stop_gradient(jnp.round(values) - values)
    return values + jnp.where(jnp.abs(gap) <= _ROUNDING * jnp.abs(values), gap, 0.0)


def draw_counts(
    key: PRNGKeyArray, mean: Float[Array, " n"], covariance: Float[Array, "n n"]
) -> Float[Array, " n"]:
    """Counts with these moments, in which every sum that has no variance is kept.

    Entries are drawn from the smallest up, each about its regression on those before it, as for a
    Gaussian. But each is a count, which keeps its mean where a Gaussian cut off at zero would not.
    A draw that overspends a conserved total is rejected; NaN if all do.
    """
    centre, spread = lax.stop_gradient((mean, covariance))
    order = jnp.argsort(centre)
    factor = psd_factor(spread[order][:, order])

    def entry(expected: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        k, column, key = row
        free = column[k] > 0
        possible = free & (expected[k] > 0)
        fano = jnp.where(possible, column[k] ** 2 / centre[order[k]], 1.0)
        drawn = jnp.where(possible, _count(key, jnp.where(possible, expected[k], 1.0), fano), 0.0)
        value = jnp.where(free, drawn, expected[k])
        return expected + column * (value - expected[k]) / jnp.where(free, column[k], 1.0), value

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        keys = jax.random.split(jax.random.fold_in(key, state[1]), len(centre))
        rows = (jnp.arange(len(centre)), factor.T, keys)
        return lax.scan(entry, centre[order], rows)[1], state[1] + 1

    def rejected(state: tuple[Array, Array]) -> Array:
        return jnp.any(state[0] < -1e-3) & (state[1] < _MOST_TRIES)

    values, tries = lax.while_loop(rejected, attempt, (-jnp.ones_like(centre), jnp.array(0)))
    values = jnp.where(tries < _MOST_TRIES, jnp.maximum(values, 0.0), jnp.nan)[jnp.argsort(order)]
    # Whole numbers have no derivative, and the dependence shown here lets callers say so.
    dependence = mean + covariance.sum(axis=1)
    return values + (dependence - lax.stop_gradient(dependence))


def _count(key: PRNGKeyArray, mean: Array, fano: Array) -> Array:
    """A binomial, Poisson or negative binomial number, whichever has this Fano factor."""
    few, excess = fano < 1 - _ACCURACY, jnp.maximum(fano - 1, _ACCURACY)
    trials = jnp.maximum(jnp.ceil(mean / jnp.where(few, 1 - fano, 1.0) - _ACCURACY), 1.0)
    first, second = jax.random.split(key)
    binomial = jax.random.binomial(first, trials, jnp.minimum(mean / trials, 1.0))
    rate = excess * jax.random.gamma(first, mean / excess)
    return jnp.where(few, binomial, poisson(streams.seeds(second, jnp.array(0)), rate))
