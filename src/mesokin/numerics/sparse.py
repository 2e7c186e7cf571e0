"""Gathers, sums and row operations by index tables that are known when tracing.

A loop over a table compiles in the same short time however long the table is, and the CPU runs it
at about a nanosecond an entry.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float, Int, Shaped

from mesokin.numerics import kernel
from mesokin.numerics.product import product

# Up to this many entries, a dense product is as quick as a sparse one.
_DENSE_ENTRIES = 4000
_ALONG_FIRST_AXIS = lax.GatherDimensionNumbers((), (0,), (0,))


def take(values: Shaped[Array, " size"], places: Sequence[int] | np.ndarray) -> Array:
    """`values[places]`, which is quicker to trace, and a plain slice where it can be."""
    places = np.asarray(places, np.int32)
    first = int(places.flat[0]) if places.size else 0
    if np.array_equal(places, np.arange(first, first + len(places))):
        last = first + len(places)
        return values if last - first == len(values) else lax.slice(values, (first,), (last,))
    return lax.gather(values, places[..., None], _ALONG_FIRST_AXIS, (1,), mode="promise_in_bounds")


def entry(
    values: Shaped[Array | np.ndarray, "size ..."], place: Int[Array, ""]
) -> Shaped[Array, "..."]:
    """`values[place]`, for a place that is not negative."""
    return lax.dynamic_index_in_dim(values, place, keepdims=False, allow_negative_indices=False)


def with_entry(values: Array, place: Int[Array, ""], value: Array) -> Array:
    """`values.at[place].set(value)`, in place and with no scatter."""
    return lax.dynamic_update_index_in_dim(values, value, place, 0, allow_negative_indices=False)


def sum_by(
    places: Int[np.ndarray, " terms"], terms: Float[Array, " terms"], size: int
) -> Float[Array, " size"]:
    """At each of `size` places, the sum of its terms."""
    if not len(places):
        return jnp.zeros(size)
    if kernel.TAKES_ANYTHING or not kernel.on_cpu():
        return jax.ops.segment_sum(terms, places, size, mode="promise_in_bounds")
    adding = RowOperations(places, size + np.arange(len(places)))
    return adding.apply(-np.ones(len(places)), jnp.pad(terms, (size, 0)))[:size]


def times(matrix: Float[np.ndarray, "n m"], vector: Float[Array, " m"]) -> Float[Array, " n"]:
    """`matrix @ vector`, for a constant matrix that is mostly zeros."""
    if matrix.size <= _DENSE_ENTRIES:
        return product(matrix, vector)
    columns, rows = np.nonzero(matrix.T)
    return sum_by(rows, take(vector, columns) * matrix[rows, columns], len(matrix))


@dataclasses.dataclass(frozen=True, eq=False)
class RowOperations:
    """`x[targets[k]] -= factors[k] * x[sources[k]]` for each k in turn, as in substitution."""

    targets: Int[np.ndarray, " operations"]
    sources: Int[np.ndarray, " operations"]

    def apply(self, factors: Any, x: Float[Array, " size"], transposed: bool = False) -> Array:
        """The result is linear in `x`. It has no derivative by the factors."""
        if not len(self.targets):
            return x
        return _operations_p.bind(factors, x, table=self, transposed=transposed)


def _operate(factors: Array, x: Array, *, table: RowOperations, transposed: bool) -> Array:
    """The factors and `x` may have further axes, which `vmap` adds."""
    count = len(table.targets)
    targets, sources = (places.astype(np.uint32) for places in (table.targets, table.sources))
    if transposed:
        targets, sources = sources, targets

    def operation(k: Array, x: Array) -> Array:
        k = count - 1 - k if transposed else k
        target, source = entry(targets, k), entry(sources, k)
        return with_entry(x, target, entry(x, target) - entry(factors, k) * entry(x, source))

    return kernel.in_one_kernel(lambda: lax.fori_loop(0, count, operation, x))


def _operations_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Array, Any]:
    assert isinstance(tangents[0], ad.Zero)
    return tuple(_operations_p.bind(primals[0], x, **params) for x in (primals[1], tangents[1]))


def _transposed(cotangent: Any, factors: Array, _: Any, *, table: Any, transposed: bool) -> Any:
    cotangent = ad.instantiate_zeros(cotangent)
    return None, _operations_p.bind(factors, cotangent, table=table, transposed=not transposed)


def _batched(operands: Any, axes: Any, **params: Any) -> tuple[Array, int]:
    # Right after the first, the new axis leaves those of the factors aligned with the last of `x`.
    (factors, x), (factor_axis, axis) = operands, axes
    if factor_axis is None:
        return _operations_p.bind(factors, jnp.moveaxis(x, axis, 1), **params), 1
    factors = jnp.moveaxis(factors, factor_axis, 1)
    x = jnp.repeat(x[:, None], factors.shape[1], 1) if axis is None else jnp.moveaxis(x, axis, 1)
    factors = jnp.expand_dims(factors, range(2, 2 + x.ndim - factors.ndim))
    return _operations_p.bind(factors, x, **params), 1


_operations_p = Primitive("mesokin_row_operations")
_operations_p.def_impl(_operate)
_operations_p.def_abstract_eval(lambda factors, x, **_: x)
ad.primitive_jvps[_operations_p] = _operations_jvp
ad.primitive_transposes[_operations_p] = _transposed
batching.primitive_batchers[_operations_p] = _batched
mlir.register_lowering(_operations_p, mlir.lower_fun(_operate, multiple_results=False))
