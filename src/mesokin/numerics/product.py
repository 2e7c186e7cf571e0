"""Products of small matrices, which a filter takes by the million.

XLA hands `a @ b` to a library, at a cost far above the arithmetic of a small batched product.
Written out in `jnp` it is fast, but slow to trace, and its derivatives are many times its size.
So it stays one operation through every transform, and is written out only for the compiler.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

# From this inner size on, the library is faster.
LARGEST_WRITTEN_OUT = 12
# A sum along an axis compiles sooner than its terms, and runs faster unless it has very few. But
# one of this many numbers goes to the library.
_MOST_TERMS, _LONGEST_SUM = 3, 4096


def product(a: Float[Any, "n m"], b: Float[Any, "m ..."]) -> Float[Array, "n ..."]:
    """`a @ b`, for a matrix or a vector `b`."""
    if not 0 < a.shape[1] <= LARGEST_WRITTEN_OUT:
        return jnp.matmul(a, b)
    if jnp.ndim(b) == 1:
        return lax.squeeze(_product_p.bind(a, lax.expand_dims(b, [1])), [1])
    return _product_p.bind(a, b)


@jax.custom_jvp
def spread(slope: Float[Array, "n m"], covariance: Float[Array, "m m"]) -> Float[Array, "n n"]:
    """`slope @ covariance @ slope.T`, whose derivative the symmetry makes cheaper."""
    return product(product(slope, covariance), slope.T)


@functools.partial(spread.defjvp, symbolic_zeros=True)
def _spread_jvp(primals: tuple[Array, Array], tangents: tuple) -> tuple[Array, Array]:
    (slope, covariance), (turn, growth) = primals, tangents
    cross, changes = product(slope, covariance), []
    if not isinstance(turn, SymbolicZero):
        half = product(turn, cross.T)
        changes += [half, half.T]
    if not isinstance(growth, SymbolicZero):
        changes += [product(product(slope, growth), slope.T)]
    return product(cross, slope.T), functools.reduce(operator.add, changes)


def _written_out(a: Float[Array, "*batch n m"], b: Float[Array, "*batch m k"]) -> Array:
    if a.shape[-1] > _MOST_TERMS and a.size * b.shape[-1] < _LONGEST_SUM:
        return (a[..., None] * b[..., None, :, :]).sum(-2)
    terms = (
        lax.slice_in_dim(a, j, j + 1, axis=-1) * lax.slice_in_dim(b, j, j + 1, axis=-2)
        for j in range(a.shape[-1])
    )
    return functools.reduce(operator.add, terms)


def _bind(a: Array, b: Array) -> Array:
    small = 0 < a.shape[-1] <= LARGEST_WRITTEN_OUT
    return _product_p.bind(a, b) if small else a @ b


def _batched(operands: tuple[Array, Array], axes: tuple[int | None, ...]) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    a, b = (batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True))
    return _product_p.bind(a, b), 0


_product_p = Primitive("mesokin_product")
_product_p.def_impl(jnp.matmul)
_product_p.def_abstract_eval(
    lambda a, b: a.update(shape=(*a.shape[:-1], b.shape[-1]), weak_type=False)
)
ad.defbilinear(
    _product_p,
    lambda cotangent, _, b: _bind(cotangent, jnp.swapaxes(b, -1, -2)),
    lambda cotangent, a, _: _bind(jnp.swapaxes(a, -1, -2), cotangent),
)
batching.primitive_batchers[_product_p] = _batched
mlir.register_lowering(_product_p, mlir.lower_fun(_written_out, multiple_results=False))
