"""Draws that often come from far out in their tails, with the likelihood ratio that undoes it.

Copying paths cannot make one draw larger, so a rare event that rests on a huge burst, a long cycle
or an extreme cell needs these. Since a share of the draws is ordinary, no ratio is large.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp
from jaxtyping import ArrayLike

from mesokin.numerics import streams, variates
from mesokin.numerics.distributions import (
    Binomial,
    Continuous,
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
from mesokin.numerics.streams import Stream
from mesokin.numerics.variates import Values

# In normal scores. Together they cover tails down to about 1e-14.
_SHIFTS = np.array([-5.0, -2.5, 2.5, 5.0])
# A normal that stands for a rate or a time is kept this many standard deviations above zero.
_CLEARANCE = 6.0


def widened(
    source: Source, stream: Stream, wanted: ArrayLike, share: ArrayLike
) -> tuple[Values, Values]:
    """Like `variates.sample`, with a `share` from the tails; and the log of each draw's weight."""
    if isinstance(source, Fixed | Uniform):
        return variates.sample(source, stream, wanted), jnp.zeros(stream.shape)
    source = lax.stop_gradient(source)
    share = jnp.where(source.valid & (source.variance > 0) & wanted, share, 0.0)
    place = streams.uniform(streams.fork(stream, 0)) / share
    shift = jnp.asarray(_SHIFTS)[(jnp.minimum(place, 0.999) * len(_SHIFTS)).astype(int)]
    pairs = zip(_shifted(source, shift), source, strict=True)
    chosen = type(source)(*(jnp.where(place < 1, far, usual) for far, usual in pairs))
    value = variates.sample(chosen, streams.fork(stream, 1), wanted)

    tails = _shifted(source, _SHIFTS.reshape(-1, *[1] * stream.ndim))
    excess = logsumexp(_log_chance(tails, value) - _log_chance(source, value), axis=0)
    mixture = jnp.logaddexp(jnp.log1p(-share), jnp.log(share / len(_SHIFTS)) + excess)
    return value, jnp.where(share > 0, -mixture, 0.0)


def _log_chance(source: Count | Continuous, value: Values) -> Values:
    return source.log_mass(value) if isinstance(source, Count) else source.log_density(value)


def _shifted(source: Count | Gamma | LogNormal | Normal, z: Any) -> Any:
    """The distribution of the same kind whose centre is at about this normal score."""
    match source:
        case Geometric(mean):
            # It has no lower tail, so the negative scores fill in between the others.
            return Geometric(mean + (1 + mean) * (abs(z) - 1.25 * (z < 0)) ** 2 / 2)
        case Poisson(mean):
            return Poisson(jnp.maximum(jnp.sqrt(mean) + z / 2, jnp.sqrt(mean) / 8) ** 2)
        case Binomial(n, p):
            angle = jnp.arcsin(jnp.sqrt(p))
            limits = angle / 8, math.pi / 2 - (math.pi / 2 - angle) / 8
            return Binomial(n, jnp.sin(jnp.clip(angle + z / jnp.sqrt(4 * n), *limits)) ** 2)
        case Normal(mean, sd):
            lowest = jnp.where(mean > 0, jnp.minimum(mean, _CLEARANCE * sd), -jnp.inf)
            return Normal(jnp.maximum(mean + z * sd, lowest), sd)
        case Gamma() | LogNormal():
            return source._replace(mean=source.at_score(z)[0])
