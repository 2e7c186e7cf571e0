"""Samples of the model's distributions from random streams, and their likelihood ratios.

All of it works on whole arrays, and an entry depends on nothing but its own stream and arguments.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from mesokin.numerics import streams
from mesokin.numerics.derivatives import no_derivative_by
from mesokin.numerics.distributions import (
    Binomial,
    Count,
    Fixed,
    Gamma,
    Geometric,
    LogNormal,
    Normal,
    Poisson,
    Source,
    Uniform,
)
from mesokin.numerics.lattice import snapped
from mesokin.numerics.normals import normal
from mesokin.numerics.poisson import log_probability, poisson
from mesokin.numerics.streams import Stream
from mesokin.numerics.tracing import in_any_member

Values = Float[Array, "*lanes"]
Mask = Bool[Array, "*lanes"]

# Transformed rejection holds from this many expected successes on.
_MANY_SUCCESSES = 10.0
# Below that, more than this many have a probability under 1e-17.
_MOST_INVERTED = 48


def sample(source: Source, stream: Stream, wanted: ArrayLike = True) -> Values:
    """A draw for each stream, with no derivative. It is NaN if the source is no distribution.

    A draw takes an unknown share of its stream, so give it one from `streams.fork`. Those that are
    not `wanted` cost next to nothing, and are arbitrary.
    """
    source = _spread(lax.stop_gradient(source), stream.shape)
    valid = source.valid
    if isinstance(source, Binomial):
        source = source._replace(n=snapped(source.n))
        valid &= source.n == jnp.floor(source.n)
    return jnp.where(valid, _sample(source, stream, valid & wanted), jnp.nan)


def _spread(source: Any, shape: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(jnp.asarray(x, float), shape), source)


def _sample(source: Source, stream: Stream, wanted: Mask) -> Values:
    match source:
        case Fixed(value):
            return value
        case Geometric(mean):
            size = jnp.floor(streams.exponential(stream) / streams.log((1 + mean) / mean))
            return jnp.where(mean > 0, size, 0.0)
        case Poisson(mean):
            return poisson(stream, jnp.where(wanted, mean, 0.0))
        case Binomial(n, p):
            return _binomial(stream, jnp.where(wanted, n, 0.0), jnp.where(wanted, p, 0.0))
        case Gamma(mean, cv):
            return mean * jnp.where(cv > 0, _gamma(stream, source.shape, wanted), 1.0)
        case LogNormal(mean, cv):
            return jnp.where(cv > 0, source.at_score(normal(stream))[0], mean)
        case Normal():
            return source.at_score(normal(stream))[0]
        case Uniform():
            return source.at_share(streams.uniform(stream))


def by_rejection(
    attempt: Callable[[Stream], tuple[Values, Mask]], stream: Stream, wanted: Mask
) -> Values:
    """The first value that each `wanted` entry accepts. An attempt may use eight numbers."""

    def retry(state: tuple[Stream, Values, Mask]) -> tuple[Stream, Values, Mask]:
        stream, values, open_ = state
        found, accepted = attempt(stream)
        return streams.skip(stream, 8), jnp.where(open_, found, values), open_ & ~accepted

    start = (stream, jnp.zeros(stream.shape), wanted)
    return lax.while_loop(lambda state: in_any_member(state[2].any()), retry, start)[1]


def _gamma(stream: Stream, shape: Values, wanted: Mask) -> Values:
    """With a mean of 1, by the method of Marsaglia and Tsang."""
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3

    def attempt(stream: Stream) -> tuple[Values, Mask]:
        z = normal(stream)
        v = (1 + z / jnp.sqrt(9 * d)) ** 3
        deficit = z**2 / 2 + d * (1 - v + streams.log(v))
        return d * v, (v > 0) & (streams.exponential(stream, 2) > -deficit)

    # A shape below 1 is reached from that shape plus 1.
    lowered = jnp.exp(jnp.where(shape < 1, -streams.exponential(stream, 3) / shape, 0.0))
    return by_rejection(attempt, stream, wanted) * lowered / shape


def _binomial(stream: Stream, n: Values, p: Values) -> Values:
    rarer = jnp.minimum(p, 1 - p)
    many = n * rarer >= _MANY_SUCCESSES
    rejected = by_rejection(lambda stream: _binomial_attempt(stream, n, rarer), stream, many)
    successes = jnp.where(many, rejected, _inverted(stream, jnp.where(many, 0.0, n), rarer))
    return jnp.where(p > 0.5, n - successes, successes)


def _inverted(stream: Stream, n: Values, p: Values) -> Values:
    """Count the upper tails that exceed a uniform number."""
    odds, none = p / (1 - p), jnp.exp(n * jnp.log1p(-p))

    def count(state: tuple[Array, Values, Values, Values]) -> tuple[Array, Values, Values, Values]:
        k, term, excess, successes = state
        term *= odds * (n - k) / (k + 1)
        return k + 1, term, jnp.where(k + 1 < n, excess - term, 0.0), successes + (excess > 0)

    def going(state: tuple[Array, Values, Values, Values]) -> Array:
        return in_any_member(jnp.any(state[2] > 0)) & (state[0] < _MOST_INVERTED)

    start = (jnp.zeros(()), none, 1 - none - streams.uniform(stream), jnp.zeros_like(n))
    return lax.while_loop(going, count, start)[3]


def _binomial_attempt(stream: Stream, n: Values, p: Values) -> tuple[Values, Mask]:
    """One round of Hörmann's transformed rejection (BTRS)."""
    u, v = streams.uniform(stream, 0) - 0.5, streams.uniform(stream, 1)
    edge, mean = 0.5 - jnp.abs(u), n * p
    sd = jnp.sqrt(mean * (1 - p))
    b = 1.15 + 2.53 * sd
    a = -0.0873 + 0.0248 * b + 0.01 * p
    whole = jnp.floor(mean)
    k = whole + jnp.floor((2 * a / edge + b) * u + (mean - whole) + 0.5)
    height = v * (2.83 + 5.1 / b) * sd / (a / edge**2 + b)
    # Successes and failures are Poisson given their sum, whose own chance cancels in the ratio.
    mode = jnp.floor(mean + p)
    counts, means = jnp.stack([k, n - k, mode, n - mode]), jnp.stack([mean, n - mean] * 2)
    logs = log_probability(counts, means)
    ratio = (logs[0] + logs[1]) - (logs[2] + logs[3])
    return k, (k >= 0) & (k <= n) & (streams.log(height) <= ratio)


def slopes(source: Source, value: Values) -> Any:
    """The derivative of the value's log-likelihood by each argument, in the source's own form.

    It is NaN where the draw has no spread, since other arguments would then give values that are
    never sampled. The n of a binomial and the ends of a uniform move the range of the values, as a
    fixed value does. Their slopes are 0, and the caller must see to them.
    """
    source = _spread(source, value.shape)
    if isinstance(source, Fixed | Uniform):
        return jax.tree.map(jnp.zeros_like, source)

    def log_likelihood(source: Any) -> Array:
        return (source.log_mass if isinstance(source, Count) else source.log_density)(value).sum()

    found = jax.grad(log_likelihood)(source)
    found = jax.tree.map(lambda x: jnp.where(source.variance > 0, x, jnp.nan), found)
    if isinstance(source, Binomial):
        return Binomial(jnp.zeros_like(value), jnp.where(source.n > 0, found.p, 0.0))
    return found


def moving_with(source: Source, value: Values) -> Values:
    """A sampled `value` with its own derivative: that of a uniform moves with the two ends."""
    if not isinstance(source, Uniform):
        return value
    low, high = lax.stop_gradient(source)
    moved = source.at_share(jnp.where(high > low, (value - low) / (high - low), 0.5))
    return value + (moved - lax.stop_gradient(moved))


def with_derivative(source: Source, value: Values) -> tuple[Values, Values]:
    """One sampled value, and a zero that has the derivative of its log-likelihood."""
    score = jnp.zeros(())
    for argument, slope in zip(source, slopes(lax.stop_gradient(source), value), strict=True):
        known = jnp.isfinite(slope)
        score += jnp.where(known, slope, 0.0) * (argument - lax.stop_gradient(argument))
        score += no_derivative_by(jnp.where(known, 0.0, argument))
    if isinstance(source, Binomial):
        score += no_derivative_by(source.n)
    return moving_with(source, value), score
