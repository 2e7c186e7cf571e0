"""What is known beforehand of a parameter: a range, or a NumPyro distribution."""

import math
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mesokin.errors import ModelError
from mesokin.numerics.tracing import is_traced
from mesokin.process.starts import is_distribution

# A `Range` or a NumPyro distribution.
Prior: TypeAlias = Any
# A logistic transform stops this far short of zero, where its support truly ends.
_ALL_BUT_ZERO = 1e-300


class Range(NamedTuple):
    """The two ends of a uniform distribution. Unlike NumPyro's, it takes no time to import."""

    low: Any
    high: Any


def as_range(name: str, given: Any) -> Range:
    """The checked pair `(low, high)`. NaN stands for an end that was given as None."""
    if isinstance(given, tuple | list | np.ndarray | jax.Array) and len(given) == 2:
        if is_traced(given):
            return Range(*given)
        low, high = (math.nan if end is None else float(end) for end in given)
        if not low >= high:
            return Range(low, high)
    raise ModelError(f"the range of {name} must be (low, high) with low < high, not {given!r}")


def as_prior(name: str, given: Any) -> Prior:
    """The checked prior of one parameter."""
    if is_distribution(given):
        if given.shape() or given.is_discrete:
            raise ModelError(f"the prior of {name} must be a distribution of one continuous number")
        return given
    ends = as_range(name, given)
    if not is_traced(ends) and not np.isfinite(ends).all():
        raise ModelError(f"the prior of {name} must be a finite range or a NumPyro distribution")
    return ends


def as_distribution(prior: Prior) -> Any:
    """The NumPyro distribution that a prior stands for."""
    from numpyro.distributions import Uniform

    return Uniform(*prior) if isinstance(prior, Range) else prior


def support(distribution: Prior) -> Range:
    """The least and the greatest value of a prior.

    A distribution that is built from others may declare a wider support than they leave it.
    """
    if isinstance(distribution, Range):
        return distribution
    with jax.ensure_compile_time_eval():
        declared = getattr(distribution.support, "base_constraint", distribution.support)
        low = jnp.min(jnp.asarray(getattr(declared, "lower_bound", -np.inf), float))
        high = jnp.max(jnp.asarray(getattr(declared, "upper_bound", np.inf), float))
        if (ends := _inherited_ends(distribution)) is not None:
            ends = jnp.where(jnp.abs(ends) < _ALL_BUT_ZERO, 0.0, ends)
            low, high = jnp.fmax(low, ends.min()), jnp.fmin(high, ends.max())
        return Range(low, high)


def _inherited_ends(distribution: Any) -> Array | None:
    """Values whose extremes bound a mixture, or a distribution that transforms or wraps another."""
    if parts := getattr(distribution, "component_distributions", None):
        return jnp.array([support(part) for part in parts])
    if not hasattr(distribution, "base_dist"):
        return None
    ends = jnp.array(support(distribution.base_dist))
    pending = list(getattr(distribution, "transforms", ()))
    if not pending and not hasattr(distribution, "_mask"):
        return None
    while pending:
        transform = pending.pop(0)
        if hasattr(transform, "parts"):
            pending = [*transform.parts, *pending]
        else:
            # Transforms are monotonic but for the absolute value, which turns at zero.
            ends = transform(jnp.append(ends, jnp.clip(0.0, ends.min(), ends.max()))[:, None])
    return ends
