"""Rate laws given as JAX functions or Equinox modules."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, ArrayLike, PyTree

from mesokin.errors import ModelError, unknown_name

RateFunction: TypeAlias = Callable[[Mapping[str, Array]], ArrayLike]

_STEPS = {"lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "sign", "rem"}


def compared_arguments(jaxpr: Any) -> list[set[int]]:
    """For each comparison or rounding, the places of the arguments that it depends on."""
    groups: list[set[int]] = []
    _follow(jaxpr, [{i} for i in range(len(jaxpr.invars))], groups)
    return groups


def _follow(jaxpr: Any, sources: Sequence[set[int]], groups: list[set[int]]) -> None:
    known = dict(zip(jaxpr.invars, sources, strict=True))
    for equation in jaxpr.eqns:
        operands = [
            set() if isinstance(atom, core.Literal) else known.get(atom, set())
            for atom in equation.invars
        ]
        every = set().union(*operands)
        known.update(dict.fromkeys(equation.outvars, every))
        if equation.primitive.name in _STEPS:
            groups.append(every)
        for inner in (x for x in jax.tree.leaves(equation.params) if hasattr(x, "eqns")):
            inner = getattr(inner, "jaxpr", inner)
            # A call passes its operands on in order. Of any other, assume that all reach all.
            in_order = len(inner.invars) == len(operands)
            _follow(inner, operands if in_order else [every] * len(inner.invars), groups)


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """The static half of a rate function. Its arrays are `Network.modules[index]`."""

    index: int
    static: Any = dataclasses.field(repr=False)
    reads: tuple[str, ...]

    def __call__(self, values: Any) -> Array:
        """The rate, given a scope that also holds the network's `modules`."""
        rate = eqx.combine(values.modules[self.index], self.static)(values)
        return jnp.asarray(rate, float).reshape(())

    def compared(self, arrays: PyTree) -> list[set[str | int]]:
        """For each comparison or rounding inside it, the names and the leaves of `arrays` in it."""

        def rate(values: list[Array], arrays: PyTree) -> Array:
            return eqx.combine(arrays, self.static)(dict(zip(self.reads, values, strict=True)))

        traced = jax.make_jaxpr(rate)([1.0] * len(self.reads), arrays)
        labels = [*self.reads, *range(len(jax.tree.leaves(arrays)))]
        return [{labels[i] for i in group} for group in compared_arguments(traced.jaxpr)]

    def same_as(self, other: "Function") -> bool:
        """Whether both compute the same thing from the same arrays."""
        with jax.ensure_compile_time_eval():
            return bool(eqx.tree_equal(self.static, other.static))


def split_function(
    function: RateFunction, index: int, names: Collection[str]
) -> tuple[Function, PyTree]:
    """Separate a rate function's arrays from the rest, and trace it once to see what it reads."""
    arrays, static = eqx.partition(function, eqx.is_inexact_array)
    read: dict[str, None] = {}
    shape = jax.eval_shape(lambda x: jnp.asarray(function(_Recorder(names, read, x))), 1.0).shape
    if any(size != 1 for size in shape):
        raise ModelError(f"a rate function must return one number, not an array of shape {shape}")
    return Function(index, static, tuple(read)), arrays


class _Recorder(Mapping[str, Array]):
    def __init__(self, names: Collection[str], read: dict[str, None], value: Array) -> None:
        self._names, self._read, self._value = names, read, value

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise unknown_name(name, self._names, "name in a rate function,")
        self._read[name] = None
        return self._value

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
