"""Standard normal numbers by Box and Muller's method, in arithmetic that vectorises.

XLA's `erf_inv` and `sin` in float64 do not, and would take most of a particle filter's time.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from mesokin.numerics import streams

# Of the sine, which they give to the last digit within a quarter turn of zero.
_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(10)]


def normal(stream: streams.Stream) -> Float[Array, "*lanes"]:
    """One from the next two numbers of each stream."""
    radius = jnp.sqrt(2 * streams.exponential(stream))
    # Half a turn gives the sine the same distribution as a whole one.
    angle, ratio = math.pi * (streams.uniform(stream, 1) - 0.5), 0.0
    for coefficient in reversed(_SERIES):
        ratio = coefficient + angle**2 * ratio
    return radius * angle * ratio
