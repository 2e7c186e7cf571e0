"""exp(Q) p as a Poisson mixture of the powers of a stochastic matrix.

No term is negative, so a probability of 1e-200 has as many correct digits as one of 1/2.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Float, Int

from mesokin.master.generator import Generator, inflow
from mesokin.numerics.compiled import jit
from mesokin.numerics.tracing import in_any_member, largest_of_members
from mesokin.process.driver import Driver, SliceReport

# The series divides by its mean, which an interval of no length would make zero.
_LEAST_MEAN = 1e-6


def terms_needed(mean: Any, depth: Any, xp: Any = jnp) -> Any:
    """How many terms leave a Poisson tail below exp(-depth), by Chernoff's bound."""
    mean = xp.maximum(mean, _LEAST_MEAN)
    terms = mean + xp.sqrt(2 * mean * depth) + depth
    for _ in range(3):  # Newton's method, which approaches from above
        terms = (depth + terms - mean) / xp.log(terms / mean)
    return xp.ceil(terms) + 1


class PartialSum(NamedTuple):
    """The weighted sum of so many terms, and the next power of the matrix times the start."""

    terms: Int[Array, ""]
    total: Float[Array, " states"]
    power: Float[Array, " states"]


class Series(NamedTuple):
    """The mean of the Poisson weights, and the stochastic matrix as its diagonal and the rest."""

    mean: Float[Array, ""]
    staying: Float[Array, " states"]
    moving: Generator

    def add(self, count: Any, partial: PartialSum) -> PartialSum:
        """With `count` more terms."""
        moving = self.moving

        def add_one(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            (total, power), n = sums, partial.terms + i
            weight = jnp.exp(n * jnp.log(self.mean) - self.mean - gammaln(n + 1.0))
            moved = self.staying * power + inflow(moving.sources, moving.arriving, power)
            return total + weight * power, moved if moving.relay is None else moving.relay(moved)

        return PartialSum(partial.terms + count, *lax.fori_loop(0, count, add_one, partial[1:]))


def propagate(
    driver: Driver, generator: Generator, p: Array, depth: ArrayLike, capacity: int | None
) -> tuple[Float[Array, " states"], Float[Array, ""]]:
    """`p` after a unit of time at these rates, and a bound on the mass of the terms left out.

    With a `capacity`, the most terms to sum, it can be differentiated in either mode.
    """
    series, needed, partial = _begin(generator, p, depth)
    if capacity is None:
        return _end(
            series, p, driver.run_to_end(functools.partial(_slice, series, needed), partial)
        )
    # Blocks of about √capacity terms: the memory of a gradient is then √capacity vectors.
    size = max(4, math.isqrt(capacity) // 2)

    @jax.checkpoint
    def add_block(partial: PartialSum, first: Array) -> tuple[PartialSum, None]:
        add = functools.partial(series.add, size)
        return lax.cond(in_any_member(first < needed), add, lambda x: x, partial), None

    return _end(series, p, lax.scan(add_block, partial, jnp.arange(0, capacity, size))[0])


@jit
def _begin(generator: Generator, p: Array, depth: Array) -> tuple[Series, Array, PartialSum]:
    mean = lax.stop_gradient(jnp.maximum(generator.leaving.max(), _LEAST_MEAN))
    moving = generator._replace(arriving=generator.arriving / mean)
    series = Series(mean, (mean - generator.leaving) / mean, moving)
    if generator.first is not None:
        p = lax.dynamic_slice_in_dim(p, generator.first, len(series.staying))
    return series, terms_needed(mean, depth), PartialSum(jnp.zeros((), int), jnp.zeros_like(p), p)


@jit
def _slice(series: Series, needed: Array, partial: PartialSum, budget: Array) -> tuple:
    needed = largest_of_members(needed.astype(int))
    partial = series.add(jnp.minimum(budget, needed - partial.terms), partial)
    return partial, SliceReport(partial.terms < needed, partial.terms)


@jit
def _end(series: Series, p: Array, partial: PartialSum) -> tuple[Array, Array]:
    (terms, total, _), first = partial, series.moving.first
    p = total if first is None else lax.dynamic_update_slice_in_dim(p, total, first, 0)
    chernoff = jnp.exp(terms - series.mean - terms * jnp.log(terms / series.mean))
    return p, jnp.where(terms > series.mean, chernoff, 1.0)
