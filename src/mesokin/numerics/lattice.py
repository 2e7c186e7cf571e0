"""Whole numbers: keeping them whole through a change of units, finding them, and drawing them."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import stats
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt64

from mesokin.errors import TooLargeError
from mesokin.numerics import streams
from mesokin.numerics.linalg import psd_factor
from mesokin.numerics.poisson import poisson

_MOST_TRIES = 1000
# Fano factors and numbers of trials come from solved moments, and are known to about this.
_ACCURACY = 1e-6
_ROUNDING = 1e-14
# A count that a conserved total leaves below this is negative by more than the error of moments.
_OVERSPENT = -1e-3
# Halves go up, also where a change of units has left them a rounding error short.
_HALF = 0.5 + 1e-9
# Counts that only have the right moments have no tails worth following further than this.
_UNLIKELY = 1e-16


def quotient(counts: Array, sizes: Array) -> Array:
    """`counts / sizes`, rounded correctly, so that 3 molecules in a volume of 10 are just 0.3.

    XLA would multiply by the reciprocal of a divisor that many counts share.
    """
    return counts / (sizes + 0 * counts)


def snapped(values: Array) -> Array:
    """The same values and derivatives, but whole where only rounding error keeps them from it."""
    gap = lax.stop_gradient(jnp.round(values) - values)
    return values + jnp.where(jnp.abs(gap) <= _ROUNDING * jnp.abs(values), gap, 0.0)


def nearest_count(molecules: Any) -> Any:
    """Rounded to whole molecules, in NumPy or JAX."""
    return (molecules + _HALF) // 1


def keys_of(rows: Float[Any, "*rows columns"]) -> UInt64[Any, "*rows"]:
    """A 64-bit hash of each row of whole numbers, in NumPy or JAX."""
    return (rows.astype(np.int64).astype(np.uint64) * _hash_weights(rows.shape[-1])).sum(axis=-1)


@functools.lru_cache(maxsize=128)
def _hash_weights(columns: int) -> UInt64[np.ndarray, " columns"]:
    return np.random.default_rng(0).integers(2**64, size=columns, dtype=np.uint64)


def find_rows(
    rows: Float[Any, "*rows columns"], among: Float[Any, "others columns"], xp: ModuleType = jnp
) -> tuple[Int[Any, "*rows"], Bool[Any, "*rows"]]:
    """The first place of each row `among` the others, and whether it is there at all."""
    keys, wanted = keys_of(among), keys_of(rows)
    order = xp.argsort(keys, stable=True)
    places = order[xp.searchsorted(keys[order], wanted) % len(keys)]
    return places, keys[places] == wanted


def count_range(mean: Any, variance: Any, most: int) -> Float[np.ndarray, " counts"]:
    """The counts beyond which a Gaussian, Poisson or geometric tail is negligible."""
    reach = 20 * np.sqrt(variance) + 40 * variance / max(mean, 1e-9) + 20
    require_few(reach, most)
    return np.arange(max(np.floor(mean - reach), 0), mean + reach)


def require_few(states: float, most: int) -> None:
    if states > most:
        raise TooLargeError(
            f"the start alone spans more than {most:,} states: use simulate or lna, or keep= to "
            "follow fewer species"
        )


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
        return jnp.any(state[0] < _OVERSPENT) & (state[1] < _MOST_TRIES)

    values, tries = lax.while_loop(rejected, attempt, (-jnp.ones_like(centre), jnp.array(0)))
    values = jnp.where(tries < _MOST_TRIES, jnp.maximum(values, 0.0), jnp.nan)
    # Whole numbers have no derivative, and the dependence shown here lets callers say so.
    dependence = mean + covariance.sum(axis=1)
    return values + (dependence - lax.stop_gradient(dependence))


def count_probabilities(
    counts: Float[Array, "states n"], mean: Float[Array, " n"], covariance: Float[Array, "n n"]
) -> Float[Array, " states"]:
    """The chance that `draw_counts` comes to each of these states, which must hold the likely."""

    def in_one_try(state: Array) -> Array:
        values, chance = _in_turn(mean, covariance, lambda i, _: state[i])
        return jnp.where(jnp.all(nearest_count(values) == state), chance, 0.0)

    chances = jax.vmap(in_one_try)(counts)
    distinct = find_rows(counts, counts)[0] == jnp.arange(len(counts))
    return chances / (chances @ distinct)


def likely_counts(
    mean: Float[np.ndarray, " n"], covariance: Float[np.ndarray, "n n"], most: int
) -> Float[np.ndarray, "states n"]:
    """The states that `draw_counts` comes to, found by branching at each of its draws."""
    import scipy.stats

    order = np.argsort(mean, stable=True)
    factor = np.asarray(psd_factor(jnp.asarray(covariance[np.ix_(order, order)])))
    expected, chances = mean[order][None], np.ones(1)
    for k in np.flatnonzero((np.diag(factor) > 0) & (mean[order] > 0)):
        column, i = factor[:, k], order[k]
        counts = count_range(mean[i], covariance[i, i], most)
        # A range reaches some four times as far as the likely counts do.
        require_few(len(chances) * len(counts) / 4, most)
        law = _Law(np.maximum(expected[:, k, None], _UNLIKELY), column[k] ** 2 / mean[i])
        chances = chances[:, None] * law.chance(counts, np, scipy.stats)
        rows, drawn = np.nonzero(chances > _UNLIKELY)
        shifts = np.outer(counts[drawn] - expected[rows, k], column / column[k])
        expected, chances = expected[rows] + shifts, chances[rows, drawn]
    return nearest_count(expected[(expected >= _OVERSPENT).all(axis=1)][:, np.argsort(order)])


class _Law(NamedTuple):
    """A binomial, Poisson or negative binomial distribution, whichever has this Fano factor."""

    mean: Any
    fano: Any

    def _shape(self, xp: ModuleType) -> tuple[Array, Array, Array, Array]:
        """Whether it is binomial, its trials, the chance of one fewer, and the excess Fano factor.

        Trials are whole, so it takes a mixture of two binomials to meet the variance.
        """
        few, excess = self.fano < 1 - _ACCURACY, xp.maximum(self.fano - 1, _ACCURACY)
        wanted = self.mean / xp.where(few, 1 - self.fano, 1.0)
        trials = xp.maximum(xp.ceil(wanted - _ACCURACY), 1.0)
        can_spare = few & (trials - 1 >= self.mean * (1 - _ACCURACY))
        fewer = xp.where(can_spare, xp.maximum((trials - 1) * (trials / wanted - 1), 0.0), 0.0)
        return few, trials, fewer, excess

    def _success(self, trials: Array, xp: ModuleType) -> Array:
        return xp.minimum(self.mean / trials, 1 - _ROUNDING)

    def draw(self, key: PRNGKeyArray) -> Array:
        (few, trials, fewer, excess), (first, second) = self._shape(jnp), jax.random.split(key)
        rate = excess * jax.random.gamma(first, self.mean / excess)
        spread = poisson(streams.seeds(second, jnp.array(0)), rate)
        trials -= jax.random.uniform(second) < fewer
        return jnp.where(
            few, jax.random.binomial(first, trials, self._success(trials, jnp)), spread
        )

    def chance(self, count: Any, xp: ModuleType = jnp, stats: Any = stats) -> Any:
        few, trials, fewer, excess = self._shape(xp)
        spread = stats.nbinom.pmf(count, self.mean / excess, 1 / (1 + excess))
        both = (trials, xp.maximum(trials - 1, 1.0))
        full, short = (stats.binom.pmf(count, n, self._success(n, xp)) for n in both)
        return xp.where(few, (1 - fewer) * full + fewer * short, spread)


def _in_turn(
    mean: Float[Array, " n"],
    covariance: Float[Array, "n n"],
    choose: Callable[[Array, _Law], Array],
) -> tuple[Float[Array, " n"], Float[Array, ""]]:
    """The counts that `choose` gives each free entry, those that follow, and their chance."""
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
        return expected, (value, jnp.where(possible, law.chance(count), 1.0))

    values, chances = lax.scan(entry, mean[order], (jnp.arange(len(mean)), factor.T))[1]
    return values[jnp.argsort(order)], chances.prod()
