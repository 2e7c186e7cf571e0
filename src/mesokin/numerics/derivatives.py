"""Derivatives that do not exist, kept from passing as zero."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from mesokin.errors import ModelError

Tree = TypeVar("Tree")


def _spoil(x: Array) -> Array:
    return jnp.where(x == 0, x, jnp.nan)


# Multiplying a tangent by NaN would spoil its zeros too, and with them every other column of a
# forward-mode Jacobian. This map leaves zeros alone, and is its own transpose.
_spoil_p = Primitive("mesokin_spoil")
_spoil_p.def_impl(_spoil)
_spoil_p.def_abstract_eval(lambda x: x)
ad.deflinear2(_spoil_p, lambda cotangent, _: [_spoil_p.bind(cotangent)])
batching.defvectorized(_spoil_p)
mlir.register_lowering(_spoil_p, mlir.lower_fun(_spoil, multiple_results=False))


def spoil(tangent: Array) -> Array:
    """NaN where a tangent is not zero. For use in derivative rules, in either mode."""
    return _spoil_p.bind(tangent)


@jax.custom_jvp
def without_derivative(values: Array) -> Array:
    """`values`, with NaN for a derivative: whole numbers of molecules, say, have none."""
    return values


without_derivative.defjvp(lambda primals, tangents: (primals[0], spoil(tangents[0])))


def no_derivative_by(*trees: Any) -> Array:
    """0, with NaN for its derivative by any of these values."""
    total = sum((without_derivative(x).sum() for x in jax.tree.leaves(trees)), jnp.zeros(()))
    return total - jax.lax.stop_gradient(total)


def _refuse(primals: Any, tangents: Any, *, reason: str) -> Any:
    raise ModelError(reason)


# A `custom_jvp` would not do: JAX drops its rule when it differentiates a loop, so that a second
# derivative would get through.
_refuse_p = Primitive("mesokin_refuse_derivative")
_refuse_p.def_impl(lambda x, reason: x)
_refuse_p.def_abstract_eval(lambda x, reason: x)
ad.primitive_jvps[_refuse_p] = _refuse
batching.defvectorized(_refuse_p)
mlir.register_lowering(_refuse_p, lambda context, x, reason: [x])


def refuse_derivative(values: Tree, reason: str) -> Tree:
    """`values`, unless they are being differentiated, which raises `reason`."""
    return jax.tree.map(lambda x: _refuse_p.bind(x, reason=reason), values)
