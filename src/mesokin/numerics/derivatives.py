"""Derivatives that do not exist, kept from passing as zero."""

import functools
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


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def refuse_derivative(values: Tree, witness: Any, reason: str) -> Tree:
    """`values`, unless they or the `witness` are being differentiated, which raises `reason`."""
    return values


@refuse_derivative.defjvp
def _refuse(reason: str, primals: Any, tangents: Any) -> Any:
    raise ModelError(reason)
