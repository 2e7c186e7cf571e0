"""Results of nearby networks, whose differences are a part of a statistic's derivative."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mesokin.numerics.derivatives import spoil
from mesokin.numerics.tracing import is_traced

Statistic = TypeVar("Statistic", bound=Callable[..., Any])


class Neighbours(eqx.Module):
    """Pairs of results, each from a step down and a step up in one number.

    Attributes:
        moves: Zeros. The derivative of each is how much of its pair's difference counts. The last
            is that of the numbers which have no pair.
        results: With an axis of pairs and one of 2 before their own. Outside a derivative they are
            only placeholders.
        size: The runs of each.
    """

    moves: Float[Array, "*batch pairs+1"]
    results: Any
    size: int = eqx.field(static=True)

    def map(self, function: Callable[..., Any], *shared: Any) -> "Neighbours | None":
        """With `function(result, *shared)` for each; None once no derivative can be taken."""
        if not is_traced(self.moves):
            return None
        for _ in range(2):
            function = jax.vmap(function, (0, *[None] * len(shared)))
        for _ in self.moves.shape[:-1]:
            function = jax.vmap(function)
        return Neighbours(self.moves, function(self.results, *shared), self.size)

    def added_to(self, value: Any, statistic: Callable[[Any], Any]) -> Any:
        """The `value` of a statistic, whose derivative gains the differences in it."""
        if (found := self.map(statistic)) is None:
            return value
        pairs = lax.stop_gradient(found.results)
        return jax.tree.map(functools.partial(_with_slope, self.moves), value, pairs)


def differenced(statistic: Statistic) -> Statistic:
    """For a method that computes a statistic from the runs of a result with `_neighbours`."""

    @functools.wraps(statistic)
    def with_differences(result: Any, *args: Any, **kwargs: Any) -> Any:
        neighbours = result._neighbours
        if neighbours is None or not is_traced(neighbours.moves):
            return statistic(result, *args, **kwargs)
        value = statistic(result._alone, *args, **kwargs)
        return neighbours.added_to(value, lambda other: statistic(other, *args, **kwargs))

    return cast(Statistic, with_differences)


@jax.custom_jvp
def _with_slope(moves: Array, value: Array, pairs: Array) -> Array:
    return value


@_with_slope.defjvp
def _with_slope_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (moves, value, pairs), axis = primals, primals[0].ndim - 1
    down, up = jnp.unstack(pairs, axis=axis + 1)
    gaps = jnp.concatenate([up - down, jnp.expand_dims(jnp.full_like(value, jnp.nan), axis)], axis)
    shares = jnp.broadcast_to(
        jnp.expand_dims(tangents[0], range(moves.ndim, gaps.ndim)), gaps.shape
    )
    known = jnp.isfinite(gaps)
    terms = jnp.where(known, shares * jnp.where(known, gaps, 0.0), spoil(shares))
    return value, tangents[1] + terms.sum(axis)
