"""Poisson numbers in float64, for a whole array of means at once.

`jax.random.poisson` computes in float32, which distorts large means and loses tiny ones.
"""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mesokin.numerics import streams
from mesokin.numerics.streams import Stream

Values = Float[Array, "*lanes"]

# Transformed rejection holds from this mean on.
_LARGE = 10.0
# Below that mean, more than this many events have a probability under 1e-17.
_MOST_INVERTED = 48
_LOG_FACTORIALS = tuple(math.lgamma(k + 1) for k in range(10))


def poisson(stream: Stream, mean: Values) -> Values:
    """One draw for each mean, which depends on nothing but that mean and its stream.

    A draw takes an unknown share of its stream, so give it one from `streams.branch`. The draw is
    NaN if the mean is negative or not finite.
    """
    small, large = (mean > 0) & (mean < _LARGE), (mean >= _LARGE) & (mean < jnp.inf)
    inverted = lax.cond(small.any(), _invert, lambda _, mean: jnp.zeros_like(mean), stream, mean)
    settled = jnp.where(small, inverted, jnp.where(mean == 0, 0.0, jnp.nan))

    def retry(state: tuple[Stream, Values]) -> tuple[Stream, Values]:
        stream, draws = state
        return streams.skip(stream, 2), jnp.where(draws < 0, _attempt(stream, mean), draws)

    start = (stream, jnp.where(large, -1.0, settled))
    return lax.while_loop(lambda state: jnp.any(state[1] < 0), retry, start)[1]


def _invert(stream: Stream, mean: Values) -> Values:
    """Count the upper tails that exceed a uniform number. Tails keep tiny means accurate."""
    excess = -jnp.expm1(-mean) - streams.uniform(stream)
    term, draws = jnp.exp(-mean), jnp.zeros_like(mean)
    for k in range(1, _MOST_INVERTED + 1):
        draws += excess > 0
        term *= mean * (1 / k)
        excess -= term
    return draws


def _attempt(stream: Stream, mean: Values) -> Values:
    """One round of Hörmann's transformed rejection (PTRS): a draw, or -1 if it is rejected."""
    u, v = streams.uniform(stream, 0) - 0.5, streams.uniform(stream, 1)
    edge = 0.5 - jnp.abs(u)
    b = 0.931 + 2.53 * jnp.sqrt(mean)
    a = -0.059 + 0.02483 * b
    # Adding the whole part last keeps a large mean from coarsening the rest.
    whole = jnp.floor(mean)
    k = whole + jnp.floor((2 * a / edge + b) * u + (mean - whole) + 0.43)
    height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b)
    accepted = (k >= 0) & (streams.log(height) <= log_probability(k, mean))
    return jnp.where(accepted, k, -1.0)


def log_probability(k: Values, mean: Values) -> Values:
    """The logarithm of P(k), free of the cancellation in k ln(mean) - mean - ln(k!)."""
    gap, log_ratio = k - mean, streams.log(jnp.maximum(k, 1.0) / mean)
    # Near the mean, k ln(k / mean) - gap is summed as a series in v.
    v = gap / (k + mean)
    series = jnp.zeros_like(v)
    for power in range(15, 1, -2):
        series = (series + 1 / power) * v**2
    deviance = jnp.where(jnp.abs(v) < 0.1, v * (gap + 2 * k * series), k * log_ratio - gap)

    r = 1 / k**2
    stirling = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188)))) / k
    remainder = 0.5 * streams.log(2 * math.pi * k) + stirling
    for few, log_factorial in enumerate(_LOG_FACTORIALS):
        exact = log_factorial - few * math.log(max(few, 1)) + few
        remainder = jnp.where(k == few, exact, remainder)
    return -deviance - remainder
