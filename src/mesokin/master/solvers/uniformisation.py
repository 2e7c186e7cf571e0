"""exp(Q) p as a Poisson mixture of the powers of a stochastic matrix.

No term is negative, so a probability of 1e-200 has as many correct digits as one of 1/2.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Float

from mesokin.master.generator import Generator, inflow
from mesokin.numerics.tracing import in_any_member, largest_of_members

# The latest power of the matrix times the distribution, and the weighted sum of the earlier ones.
Sums = tuple[Float[Array, " states"], Float[Array, " states"]]

# The series divides by its mean, which an interval of no length would make zero.
_LEAST_MEAN = 1e-6


def terms_needed(mean: Any, depth: Any, xp: Any = jnp) -> Any:
    """How many terms leave a Poisson tail below exp(-depth), by Chernoff's bound."""
    mean = xp.maximum(mean, _LEAST_MEAN)
    terms = mean + xp.sqrt(2 * mean * depth) + depth
    for _ in range(3):  # Newton's method, which approaches from above
        terms = (depth + terms - mean) / xp.log(terms / mean)
    return xp.ceil(terms) + 1


class Series(NamedTuple):
    """The mean of the Poisson weights, and the stochastic matrix as its diagonal and the rest."""

    mean: Float[Array, ""]
    staying: Float[Array, " states"]
    flow: Generator

    @classmethod
    def of(cls, flow: Generator) -> "Series":
        mean = lax.stop_gradient(jnp.maximum(flow.leaving.max(), _LEAST_MEAN))
        return cls(mean, (mean - flow.leaving) / mean, flow._replace(arriving=flow.arriving / mean))

    def begin(self, p: Float[Array, " states"]) -> Sums:
        """The sums before any term."""
        if self.flow.first is not None:
            p = lax.dynamic_slice_in_dim(p, self.flow.first, len(self.staying))
        return p, jnp.zeros_like(p)

    def end(self, p: Float[Array, " states"], sums: Sums) -> Float[Array, " states"]:
        """What the `p` that began the sums has become."""
        first = self.flow.first
        return sums[1] if first is None else lax.dynamic_update_slice_in_dim(p, sums[1], first, 0)

    def add_terms(self, first: Any, count: Any, sums: Sums) -> Sums:
        def add(i: Array, sums: Sums) -> Sums:
            (power, total), n = sums, first + i
            weight = jnp.exp(n * jnp.log(self.mean) - self.mean - gammaln(n + 1.0))
            moved = self.staying * power + inflow(self.flow.sources, self.flow.arriving, power)
            relay = self.flow.relay
            return moved if relay is None else relay(moved), total + weight * power

        return lax.fori_loop(0, count, add, sums)

    def tail(self, summed: Any) -> Float[Array, ""]:
        """A bound on the mass of the terms after so many."""
        bound = jnp.exp(summed - self.mean - summed * jnp.log(summed / self.mean))
        return jnp.where(summed > self.mean, bound, 1.0)


def propagate(
    flow: Generator,
    p: Float[Array, " states"],
    depth: ArrayLike,
    capacity: int | None,
) -> tuple[Float[Array, " states"], Float[Array, ""]]:
    """`p` after a unit of time at these rates, and a bound on the mass of the terms left out.

    With a `capacity`, the most terms to sum, it can be differentiated in either mode.
    """
    series = Series.of(flow)
    needed = terms_needed(series.mean, depth)
    sums = series.begin(p)
    if capacity is None:
        sums = series.add_terms(0, largest_of_members(needed.astype(int)), sums)
        return series.end(p, sums), series.tail(needed)
    # Blocks of about √capacity terms: the memory of a gradient is then √capacity vectors.
    size = max(4, math.isqrt(capacity) // 2)
    firsts = jnp.arange(0, capacity, size)

    @jax.checkpoint
    def add_block(sums: Sums, first: Array) -> tuple[Sums, None]:
        def add(sums: Sums) -> Sums:
            return series.add_terms(first, size, sums)

        return lax.cond(in_any_member(first < needed), add, lambda x: x, sums), None

    sums, _ = lax.scan(add_block, sums, firsts)
    return series.end(p, sums), series.tail(jnp.minimum(needed, size * len(firsts)))
