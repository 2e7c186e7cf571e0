"""exp(Q) p as a Poisson mixture of the powers of a stochastic matrix.

No term is negative, so a probability of 1e-200 has as many correct digits as one of 1/2.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Float

from mesokin.master.generator import arrivals, inflow
from mesokin.master.states import Graph
from mesokin.numerics.tracing import in_any_member, largest_of_members

# The series divides by its mean, which an interval of no length would make zero.
_LEAST_MEAN = 1e-6


def terms_needed(mean: Any, depth: Any, xp: Any = jnp) -> Any:
    """How many terms leave a Poisson tail below exp(-depth), by Chernoff's bound."""
    mean = xp.maximum(mean, _LEAST_MEAN)
    terms = mean + xp.sqrt(2 * mean * depth) + depth
    for _ in range(3):  # Newton's method, which approaches from above
        terms = (depth + terms - mean) / xp.log(terms / mean)
    return xp.ceil(terms) + 1


def propagate(
    graph: Graph,
    rates: Float[Array, "moves states"],
    p: Float[Array, " states"],
    depth: ArrayLike,
    capacity: int | None,
) -> tuple[Float[Array, " states"], Float[Array, ""]]:
    """`p` after a unit of time at these rates, and a bound on the mass of the terms left out.

    With a `capacity`, the most terms to sum, it can be differentiated in either mode.
    """
    leaving = rates.sum(axis=0)
    mean = lax.stop_gradient(jnp.maximum(leaving.max(), _LEAST_MEAN))
    staying, arriving = (mean - leaving) / mean, arrivals(graph, rates) / mean
    needed = terms_needed(mean, depth)

    def add_term(n: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        power, total = state
        weight = jnp.exp(n * jnp.log(mean) - mean - gammaln(n + 1.0))
        return staying * power + inflow(graph, arriving, power), total + weight * power

    state = (p, jnp.zeros_like(p))
    if capacity is None:
        summed = needed
        state = lax.fori_loop(0, largest_of_members(needed.astype(int)), add_term, state)
    else:
        # Blocks of about √capacity terms: the memory of a gradient is then √capacity vectors.
        size = max(4, math.isqrt(capacity) // 2)
        firsts = jnp.arange(0, capacity, size)
        summed = jnp.minimum(needed, size * len(firsts))

        @jax.checkpoint
        def add_block(state: tuple[Array, Array], first: Array) -> tuple[Any, None]:
            def add(state: tuple[Array, Array]) -> tuple[Array, Array]:
                return lax.fori_loop(0, size, lambda n, x: add_term(first + n, x), state)

            return lax.cond(in_any_member(first < needed), add, lambda x: x, state), None

        state, _ = lax.scan(add_block, state, firsts)
    tail = jnp.exp(summed - mean - summed * jnp.log(summed / mean))
    return state[1], jnp.where(summed > mean, tail, 1.0)
