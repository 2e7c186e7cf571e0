"""A log with a row for each step of a solve, and sums over its rows that later steps take.

JAX would reverse a look-up by making a whole log of zeros for each. Here the way back adds to the
rows that were read, in place.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.numerics.sparse import entry, with_entry

Log = Float[Array, "rows width"]


class Sum(NamedTuple):
    """The sum of `term(fixed, k, row)` for each k below `length`, with the row at `place(k)`.

    It has derivatives by the fixed values and the rows, and by nothing that `term` closes over.
    """

    length: Int[Array, ""] | int
    place: Callable[[Array], Int[Array, ""]]
    term: Callable[[Any, Array, Float[Array, " width"]], Any]

    def total(self, fixed: Any, log: Log) -> Any:
        def term(k: Array) -> Any:
            return self.term(fixed, k, entry(log, self.place(k)))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, jnp.array(0)))
        return lax.fori_loop(0, self.length, lambda k, x: jax.tree.map(jnp.add, x, term(k)), zeros)

    def pulled_back(
        self, fixed_of: Callable[[Any], Any], free: Any, log: Log, by_total: Any, so_far: tuple
    ) -> tuple[Any, Log]:
        """The gradients `so_far` by the `free` values and by the log, with the total's added."""

        def add(k: Array, gradients: tuple[Any, Log]) -> tuple[Any, Log]:
            (by_free, by_log), place = gradients, self.place(k)
            back = jax.vjp(lambda x, row: self.term(fixed_of(x), k, row), free, entry(log, place))[
                1
            ]
            more, by_row = back(by_total)
            by_log = with_entry(by_log, place, entry(by_log, place) + by_row)
            return jax.tree.map(jnp.add, by_free, more), by_log

        return lax.fori_loop(0, self.length, add, so_far)


def rows_at(places: Int[Array, " places"]) -> Sum:
    """The sum that is just these rows."""

    def term(_: Any, k: Array, row: Array) -> Array:
        return jnp.where(np.arange(len(places))[:, None] == k, row, 0.0)

    return Sum(len(places), lambda k: entry(places, k), term)


def first_above(log: Log, column: int, last: Int[Array, ""], values: Array) -> Int[Array, "..."]:
    """For each value, the first row that is above it in a rising column, or that after `last`."""

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = lax.div(low + high, 2)
        above = (middle > last) | (log[middle, column] > values)
        return jnp.where(above, low, middle + 1), jnp.where(above, middle, high)

    none = jnp.zeros(values.shape, int)
    return lax.fori_loop(0, len(log).bit_length(), halve, (none, none + last + 1))[1]


def logged(log: Log, place: Int[Array, ""], carry: Float[Array, " carried"]) -> Log:
    """With the last entries of a carry as the row at `place`."""
    return with_entry(log, place, carry[len(carry) - log.shape[1] :])
