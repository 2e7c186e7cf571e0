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

LOGGED, LAPLACE = ("lognormal", "loglaplace"), ("laplace", "loglaplace")


class Measurement(NamedTuple):
    """The kind of noise on each observable. A `spread` is an sd or a probability."""

    noises: tuple[str, ...]

    def has(self, *noises: str) -> Bool[np.ndarray, " observables"]:
        return np.array([noise in noises for noise in self.noises])

    @property
    def logged(self) -> Bool[np.ndarray, " observables"]:
        """Where the noise adds to the logarithm."""
        return self.has(*LOGGED)

    def scaled(self, y: Readings) -> Readings:
        """The logarithm of what is `logged`, and the rest as it is."""
        logged = self.logged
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
        for noise in dict.fromkeys(self.noises):
            # The others see harmless values, which is quicker than taking columns apart.
            own = present & self.has(noise)
            given = (y, signal, spread)
            if len({*self.noises}) > 1:
                given = [jnp.where(own, x, 1.0) for x in given]
            total += jnp.where(own, _log_density(noise, *given), 0.0).sum(axis=-1)
        return total

    def root(self, signal: Readings, spread: Readings, measured: Array) -> Float[Array, " entries"]:
        """A vector whose Jacobian J gives the Fisher information in what is `measured` as JᵀJ."""
        mean, variance = self.moments(signal, spread)
        counted = measured & (variance != 0)
        variance = jnp.where(counted, variance, 1.0)
        shifts = counted * mean * lax.rsqrt(lax.stop_gradient(variance))
        # A Poisson count's variance tells nothing that its mean does not.
        scales = jnp.log(variance) / 2**0.5 * ~self.has("poisson")
        # Beside normal noise, Laplace noise tells twice as much of its centre, and half of its sd.
        sharper = np.where(self.has(*LAPLACE), 2**0.5, 1.0)
        return jnp.append(shifts * sharper, scales / sharper)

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


def _log_density(noise: str, y: Array, signal: Array, spread: Array) -> Array:
    if noise in ("poisson", "binomial"):
        return log_term(noise, y, signal, spread)
    stretch, sd = 0.0, jnp.where(spread == 0, 1.0, spread)
    if noise in LOGGED:
        stretch = log_term("lognormal", y, signal, spread)
        y, signal = (jnp.log(jnp.where(x > 0, x, 1.0)) for x in (y, signal))
    if noise in LAPLACE:
        density = stats.laplace.logpdf(y, signal, sd / 2**0.5)
    else:
        density = stats.norm.logpdf(y, signal, sd)
    return stretch + jnp.where(spread == 0, jnp.where(matches(y, signal), 0.0, -jnp.inf), density)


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
    if noise in LAPLACE:
        error = jax.random.laplace(key, signal.shape) / 2**0.5
    else:
        error = jax.random.normal(key, signal.shape)
    error *= jnp.where(spread >= 0, spread, jnp.nan)
    if noise in LOGGED:
        return jnp.where(signal > 0, signal, jnp.nan) * jnp.exp(error)
    return signal + error


def _whole(trials: Array) -> Array:
    """A number of trials without its rounding error, or NaN if it is not whole."""
    return jnp.where(jnp.abs(trials - jnp.round(trials)) < 1e-6, jnp.round(trials), jnp.nan)
