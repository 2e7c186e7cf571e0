"""Independent repeats of a function that draws random numbers, wherever it gets its keys from.

Inside `replica(i)` every key that the library is given is exchanged for another. Code that `jit`
compiled earlier keeps its own, so sampled values also leave a mark that shows in their derivative.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import PRNGKeyArray

from mesokin.numerics.tracing import is_traced

Tree = TypeVar("Tree")


@dataclasses.dataclass
class Replica:
    """One repeat, and whether it has used a key so far. Number 0 leaves keys as they are."""

    number: int
    used_key: bool = False


_current: contextvars.ContextVar[Replica | None] = contextvars.ContextVar("replica", default=None)


@contextlib.contextmanager
def replica(number: int) -> Iterator[Replica]:
    """Make all that is drawn in this context independent of what other numbers draw."""
    token = _current.set(own := Replica(number))
    try:
        yield own
    finally:
        _current.reset(token)


def replica_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """The key that stands for `key` in the present replica."""
    if (own := _current.get()) is None:
        return key
    own.used_key = True
    return jax.random.fold_in(key, own.number) if own.number else key


_mark_p = Primitive("mesokin_sampled")
_mark_p.def_impl(lambda x, number: x)
_mark_p.def_abstract_eval(lambda x, number: x)
ad.deflinear2(_mark_p, lambda cotangent, _, number: [_mark_p.bind(cotangent, number=number)])
batching.defvectorized(_mark_p)
mlir.register_lowering(_mark_p, lambda context, x, number: [x])


def mark_sampled(values: Tree) -> Tree:
    """The same values, marked as what a sample is about to be drawn from."""
    number = (_current.get() or Replica(0)).number

    def mark(x: Any) -> Any:
        return _mark_p.bind(x, number=number) if is_traced(x) and eqx.is_inexact_array(x) else x

    return jax.tree.map(mark, values)


def sampled_in(function: Callable[..., Any], *args: Any) -> set[int]:
    """The numbers of the replicas in which the samples behind `function(*args)` got their keys."""
    numbers, pending = set(), [jax.make_jaxpr(function)(*args).jaxpr]
    while pending:
        for equation in pending.pop().eqns:
            if equation.primitive is _mark_p:
                numbers.add(equation.params["number"])
            pending += [x for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")]
    return numbers
