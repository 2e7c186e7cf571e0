"""The chances of the counts that a burst or an event can draw."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from mesokin.numerics.derivatives import no_derivative_by
from mesokin.numerics.distributions import Binomial, Fixed, Geometric, Source
from mesokin.numerics.lattice import snapped

# The chance that a geometric draw lies beyond its `range_of`. The others' tails are as small.
_NEGLIGIBLE = 1e-32


def is_count(source: Source) -> Any:
    """Whether it is a distribution of whole numbers from 0 up."""
    if not isinstance(source, Fixed | Binomial):
        return source.valid
    return source.valid & (source[0] >= 0) & (abs(source[0] - (source[0] + 0.5) // 1) < 1e-9)


def range_of(source: Source) -> Any:
    """So many counts from 0 on hold all that matters of it. On the host."""
    mean = np.nan_to_num(np.asarray(source.mean, float), posinf=0.0).clip(0)
    if isinstance(source, Fixed):
        return np.round(mean) + 1
    if isinstance(source, Geometric):
        return np.ceil(-np.log(_NEGLIGIBLE) / np.log1p(1 / np.maximum(mean, 0.1)))
    most = np.ceil(mean + 13 * np.sqrt(mean) + 22)
    return np.fmin(most, np.round(source.n).clip(0) + 1) if isinstance(source, Binomial) else most


def masses(source: Source, counts: Any) -> Array:
    """The chance of each count, with a derivative also where the draw is certain."""
    if isinstance(source, Fixed):
        size = jnp.asarray(source.mean, float)
        return (counts == jnp.round(size)) * (1 + no_derivative_by(size))
    if not isinstance(source, Binomial):
        inside = type(source)(jnp.where(source.mean > 0, source.mean, 1.0))  # pyright: ignore[reportCallIssue]
        found = jnp.exp(inside.log_mass(counts))  # pyright: ignore[reportAttributeAccessIssue]
        return jnp.where(source.mean > 0, found, _nearly_none(source.mean, counts))
    trials, p = snapped(jnp.asarray(source.n, float)), source.p
    n = jnp.round(trials)
    found = jnp.exp(Binomial(n, jnp.where((p > 0) & (p < 1), p, 0.5)).log_mass(counts))
    found = jnp.where(p > 0, found, _nearly_none(n * p, counts))
    return jnp.where(p < 1, found, _nearly_none(n * (1 - p), n - counts))


def _nearly_none(mean: Any, counts: Any) -> Array:
    return jnp.where(counts == 0, 1 - mean, jnp.where(counts == 1, mean, 0.0))


def at_least(source: Source, count: Any) -> Array:
    """A bound on the chance of this count or more, which a difference from 1 could not give.

    Past the mean each mass is a smaller share of the one before, so a geometric series bounds them.
    """
    source = lax.stop_gradient(source)
    first, second = masses(source, count), masses(source, count + 1)
    tail = jnp.where(second < first, first**2 / (first - second), first > 0)
    return jnp.where(source.mean >= count, 1.0, jnp.minimum(tail, 1.0))
