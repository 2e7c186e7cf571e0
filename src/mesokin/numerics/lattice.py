"""Whole numbers: keeping them whole through a change of units, and drawing them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import stats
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

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        keys = jax.random.split(jax.random.fold_in(key, state[1]), len(centre))
        return _in_turn(centre, spread, lambda i, law: law.draw(keys[i]))[0], state[1] + 1

    def rejected(state: tuple[Array, Array]) -> Array:
        return jnp.any(state[0] < -1e-3) & (state[1] < _MOST_TRIES)

    values, tries = lax.while_loop(rejected, attempt, (-jnp.ones_like(centre), jnp.array(0)))
    values = jnp.where(tries < _MOST_TRIES, jnp.maximum(values, 0.0), jnp.nan)
    # Whole numbers have no derivative, and the dependence shown here lets callers say so.
    dependence = mean + covariance.sum(axis=1)
    return values + (dependence - lax.stop_gradient(dependence))


def count_weights(
    counts: Float[Array, "states n"], mean: Float[Array, " n"], covariance: Float[Array, "n n"]
) -> Float[Array, " states"]:
    """The chance that one try of `draw_counts` gives each of these states, to the nearest count."""

    def weight(state: Array) -> Array:
        values, log_chance = _in_turn(mean, covariance, lambda i, _: state[i])
        return jnp.where(jnp.all(jnp.floor(values + 0.5) == state), jnp.exp(log_chance), 0.0)

    return jax.vmap(weight)(counts)


class _Law(NamedTuple):
    """A binomial, Poisson or negative binomial distribution, whichever has this Fano factor."""

    mean: Array
    fano: Array

    @property
    def _shape(self) -> tuple[Array, Array, Array, Array]:
        few, excess = self.fano < 1 - _ACCURACY, jnp.maximum(self.fano - 1, _ACCURACY)
        trials = jnp.maximum(
            jnp.ceil(self.mean / jnp.where(few, 1 - self.fano, 1.0) - _ACCURACY), 1.0
        )
        return few, trials, jnp.minimum(self.mean / trials, 1 - _ROUNDING), excess

    def draw(self, key: PRNGKeyArray) -> Array:
        (few, trials, chance, excess), (first, second) = self._shape, jax.random.split(key)
        rate = excess * jax.random.gamma(first, self.mean / excess)
        spread = poisson(streams.seeds(second, jnp.array(0)), rate)
        return jnp.where(few, jax.random.binomial(first, trials, chance), spread)

    def log_chance(self, count: Array) -> Array:
        few, trials, chance, excess = self._shape
        spread = stats.nbinom.logpmf(count, self.mean / excess, 1 / (1 + excess))
        return jnp.where(few, stats.binom.logpmf(count, trials, chance), spread)


def _in_turn(
    mean: Float[Array, " n"],
    covariance: Float[Array, "n n"],
    choose: Callable[[Array, _Law], Array],
) -> tuple[Float[Array, " n"], Float[Array, ""]]:
    """The counts that `choose` gives each free entry, those that follow, and their log-chance."""
    order = jnp.argsort(mean)
    factor = psd_factor(covariance[order][:, order])

    def entry(expected: Array, row: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        k, column = row
        free = column[k] > 0
        possible = free & (expected[k] > 0)
        centre, scale = (jnp.where(possible, x, 1.0) for x in (expected[k], mean[order[k]]))
        law = _Law(centre, jnp.where(possible, column[k] ** 2 / scale, 1.0))
        count = choose(order[k], law)
        value = jnp.where(possible, count, jnp.where(free, 0.0, expected[k]))
        expected += column * (value - expected[k]) / jnp.where(free, column[k], 1.0)
        return expected, (value, jnp.where(possible, law.log_chance(count), 0.0))

    values, log_chances = lax.scan(entry, mean[order], (jnp.arange(len(mean)), factor.T))[1]
    return values[jnp.argsort(order)], log_chances.sum()
