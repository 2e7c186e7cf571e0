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

from mesokin.master.generator import Generator, arrivals, carried, inflow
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
    arriving: Float[Array, "transitions states"]

    def weight(self, n: Array) -> Array:
        return jnp.exp(n * jnp.log(self.mean) - self.mean - gammaln(n + 1.0))

    def times(self, p: Float[Array, " states"]) -> Float[Array, " states"]:
        """The matrix times `p`."""
        return self._settled(self.staying * p + inflow(self.moving.sources, self.arriving, p))

    def times_tangent(self, p: Float[Array, " states"]) -> Float[Array, " states"]:
        """The same, in the form whose transpose is quick."""
        _, rates, sources, targets, _ = self.moving
        return self._settled(sum(map(carried, rates * p, sources, targets), self.staying * p))

    def _settled(self, p: Array) -> Array:
        return p if self.moving.relay is None else self.moving.relay(p)

    def add(self, count: Any, partial: PartialSum) -> PartialSum:
        """With `count` more terms."""

        def add_one(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            total, power = sums
            return total + self.weight(partial.terms + i) * power, self.times(power)

        return PartialSum(partial.terms + count, *lax.fori_loop(0, count, add_one, partial[1:]))


_add_block = jax.custom_jvp(
    lambda size, series, partial: series.add(size, partial), nondiff_argnums=(0,)
)


@_add_block.defjvp
def _add_block_jvp(size: int, primals: tuple, tangents: tuple) -> tuple[PartialSum, PartialSum]:
    """The change of the matrix acts on all the block's powers at once, for one gather in all."""
    (series, partial), (change, tangent) = primals, tangents
    weights = series.weight(partial.terms + jnp.arange(size))

    def term(sums: tuple[Array, Array], weight: Array) -> tuple[tuple, Array]:
        return (sums[0] + weight * sums[1], series.times(sums[1])), sums[1]

    def tangent_term(sums: tuple[Array, Array], item: tuple[Array, Array]) -> tuple[tuple, None]:
        return (sums[0] + item[0] * sums[1], series.times_tangent(sums[1]) + item[1]), None

    sums, powers = lax.scan(term, partial[1:], weights)
    forcing = jax.jvp(lambda x: jax.vmap(x.times, 1, 1)(powers.T), (series,), (change,))[1].T
    changes = lax.scan(tangent_term, tangent[1:], (weights, forcing))[0]
    return PartialSum(partial.terms + size, *sums), PartialSum(tangent.terms, *changes)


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
    size, blocks = blocks_for(capacity)

    @jax.checkpoint
    def add_block(partial: PartialSum, first: Array) -> tuple[PartialSum, None]:
        add = functools.partial(_add_block, size, series)
        return lax.cond(in_any_member(first < needed), add, lambda x: x, partial), None

    return _end(series, p, lax.scan(add_block, partial, size * jnp.arange(blocks))[0])


def blocks_for(capacity: int) -> tuple[int, int]:
    """The terms in a block, and the blocks: the memory of a gradient is about √capacity vectors."""
    size = max(4, math.isqrt(capacity) // 2)
    return size, math.ceil(capacity / size)


@jit
def _begin(generator: Generator, p: Array, depth: Array) -> tuple[Series, Array, PartialSum]:
    leaving = generator.rates.sum(axis=0)
    mean = lax.stop_gradient(jnp.maximum(leaving.max(), _LEAST_MEAN))
    moving = generator._replace(rates=generator.rates / mean)
    series = Series(mean, (mean - leaving) / mean, moving, arrivals(moving.sources, moving.rates))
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
