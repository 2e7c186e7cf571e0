"""What a function may know about the JAX transforms around it."""

from typing import TypeVar

import equinox.internal
import jax
import jax.core
import numpy as np
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import mlir
from jaxtyping import Array, Bool, Int

from mesokin.errors import ModelError

Tree = TypeVar("Tree")


def is_traced(*trees: object) -> bool:
    """Whether any leaf belongs to a transform: `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


# An operation that costs nothing to try, since it has no code to compile.
_nothing_p = Primitive("mesokin_nothing")
_nothing_p.def_impl(lambda: np.False_)
_nothing_p.def_abstract_eval(lambda: jax.core.ShapedArray((), np.dtype(bool)))
mlir.register_lowering(_nothing_p, mlir.lower_fun(lambda: np.False_, multiple_results=False))


with jax.core.eval_context():
    _NO_TRANSFORM = get_opaque_trace_state()


def is_plain_call() -> bool:
    """Whether no transform is under way, which is quicker to tell than what is traced."""
    return get_opaque_trace_state() == _NO_TRANSFORM


def is_staged() -> bool:
    """Whether even an operation on known values gives a tracer, as it does inside `jit`."""
    return not is_plain_call() and isinstance(_nothing_p.bind(), jax.core.Tracer)


def concrete(tree: Tree) -> Tree | None:
    """The values of `tree` if they are known, as they are under `grad` alone; else None."""
    if is_staged():
        return None
    leaves, definition = jax.tree.flatten(tree)
    known = [x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x for x in leaves]
    if any(leaf is None for leaf in known):
        return None
    return jax.tree.unflatten(definition, known)


def in_any_member(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether `condition` holds in any member of a `vmap`, so that a `cond` on it stays lazy."""
    return equinox.internal.unvmap_any(condition)


def largest_of_members(count: Int[Array, ""]) -> Int[Array, ""]:
    """The largest `count` in any member of a `vmap`, so that all can share one loop."""
    return equinox.internal.unvmap_max(count)


def require_float64() -> None:
    """Refuse 32-bit mode, in which counts stall at 2^24 and stiff covariances lose every digit."""
    if not jax.config.read("jax_enable_x64"):
        raise ModelError(
            "mesokin needs float64, which is switched off: unset JAX_ENABLE_X64 or call "
            'jax.config.update("jax_enable_x64", True) before building the network'
        )
