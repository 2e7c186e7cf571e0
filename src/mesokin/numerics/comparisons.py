"""Which arguments of a JAX function meet in a comparison, where its derivative misses a jump."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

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
