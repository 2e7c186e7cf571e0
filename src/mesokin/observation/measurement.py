"""The kinds of measurement noise: their draws, densities and moments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import stats
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mesokin.numerics import streams
from mesokin.numerics.poisson import poisson

Readings = Float[Array, "*points observables"]


class Measurement(NamedTuple):
    """The kind of noise on each observable. A `spread` is an sd or a probability."""

    noises: tuple[str, ...]

    def has(self, *noises: str) -> Bool[np.ndarray, " observables"]:
        return np.array([noise in noises for noise in self.noises])

    def scaled(self, y: Readings) -> Readings:
        """The logarithm of what is log-normal, and the rest as it is."""
        logged = self.has("lognormal")
        return jnp.where(logged, jnp.log(jnp.where(logged & (y > 0), y, 1.0)), y)

    def moments(self, signal: Readings, spread: Readings) -> tuple[Readings, Readings]:
        """The mean and variance of the `scaled` data."""
        mean = jnp.where(self.has("binomial"), signal * spread, signal)
        variance = jnp.where(self.has("poisson", "binomial"), mean * (1 - spread), spread**2)
        return self.scaled(mean), variance

    def log_density(self, y: Readings, signal: Readings, spread: Readings) -> Array:
        """Of the values that are not missing. A value with an sd of 0 has a probability."""
        present = ~jnp.isnan(y)
        y, signal, spread = (jnp.where(present, x, 1.0) for x in (y, signal, spread))
        total = jnp.zeros(signal.shape[:-1])
        for j, noise in enumerate(self.noises):
            term = jnp.zeros(())
            if noise != "normal":
                term += log_term(noise, y[..., j], signal[..., j], spread[..., j])
            if noise in ("normal", "lognormal"):
                term += _normal(self.scaled(y)[..., j], self.scaled(signal)[..., j], spread[..., j])
            total += jnp.where(present[..., j], term, 0.0)
        return total

    def root(self, signal: Readings, spread: Readings, measured: Array) -> Float[Array, " entries"]:
        """A vector whose Jacobian J gives the Fisher information in what is `measured` as JᵀJ."""
        mean, variance = self.moments(signal, spread)
        counted = measured & (variance != 0)
        variance = jnp.where(counted, variance, 1.0)
        shifts = counted * mean * lax.rsqrt(lax.stop_gradient(variance))
        # A Poisson count's variance tells nothing that its mean does not.
        scales = jnp.log(variance) / 2**0.5 * ~self.has("poisson")
        return jnp.append(shifts, scales)

    def draw(self, key: PRNGKeyArray, signal: Readings, spread: Readings) -> Readings:
        """Data, with NaN where the signal or spread is not one that the noise allows."""
        columns = [
            _draw(noise, signal[..., j], spread[..., j], jax.random.fold_in(key, j))
            for j, noise in enumerate(self.noises)
        ]
        return jnp.stack(columns, axis=-1)


def matches(y: Array, signal: Array) -> Array:
    """Whether an exact measurement is of this signal, but for rounding."""
    return jnp.abs(y - signal) <= 1e-9 * jnp.abs(y)


def _normal(y: Array, mean: Array, sd: Array) -> Array:
    density = stats.norm.logpdf(y, mean, jnp.where(sd == 0, 1.0, sd))
    return jnp.where(sd == 0, jnp.where(matches(y, mean), 0.0, -jnp.inf), density)


def log_term(noise: str, y: Array, signal: Array, spread: Array) -> Array:
    """The part of a log-density that is not that of a normal distribution."""
    if noise == "lognormal":
        return jnp.where(signal <= 0, -jnp.inf, -jnp.log(y))
    if noise == "poisson":
        density = stats.poisson.logpmf(y, jnp.where(signal <= 0, 1.0, signal))
        return jnp.where(signal <= 0, jnp.where(y == 0, 0.0, -jnp.inf), density)
    trials = _whole(signal)
    density = stats.binom.logpmf(y, jnp.maximum(trials, y), spread)
    return jnp.where(trials < y, -jnp.inf, density)


def _draw(noise: str, signal: Array, spread: Array, key: PRNGKeyArray) -> Array:
    if noise == "poisson":
        lanes = jnp.arange(signal.size).reshape(signal.shape)
        return poisson(streams.seeds(key, lanes), lax.stop_gradient(signal))
    if noise == "binomial":
        return jax.random.binomial(key, _whole(signal), spread)
    error = jnp.where(spread >= 0, spread, jnp.nan) * jax.random.normal(key, signal.shape)
    if noise == "lognormal":
        return jnp.where(signal > 0, signal, jnp.nan) * jnp.exp(error)
    return signal + error


def _whole(trials: Array) -> Array:
    """A number of trials without its rounding error, or NaN if it is not whole."""
    return jnp.where(jnp.abs(trials - jnp.round(trials)) < 1e-6, jnp.round(trials), jnp.nan)
