"""Many expressions evaluated into one array, in a program that does not grow with their number.

Tracing and compiling cost milliseconds for each operation. So where there are many, all those of
one kind at one depth of the expressions are done as a single operation on arrays.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mesokin.network.expression import COMPARISONS, SUMS, Call, Expr, evaluate, reads_time
from mesokin.network.functions import Function
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.numerics.sparse import take

Law = Expr | Function

# An operation on arrays has to gather its operands, which costs as much as this many on numbers.
_GATHERING = 4
_FEWEST_OPERATIONS = 48
# Below this depth, as in a long chain of formulas, expressions are evaluated one by one.
_DEEPEST = 40
# A longer sum is taken along an axis, with zeros to fill it up to a power of two.
_LONGEST_WRITTEN_SUM = 4


class _Level(NamedTuple):
    """The distinct expressions at one depth: those read as they are, and the others by form.

    A form is an operator on the names "0", "1", ..., and comes with each member's operands.
    """

    whole: list[Law]
    forms: dict[Call, dict[Law, tuple[Expr, ...]]]


def stack_values(laws: Sequence[Law], scope: Scope) -> Float[Array, " laws"]:
    """The values of many expressions or rate functions, each distinct one traced once."""
    levels = _levels(laws, scope)
    groups = [members for level in levels for members in level.forms.values()]
    if sum(map(len, groups)) < max(_FEWEST_OPERATIONS, _GATHERING * len(groups)):
        return _one_by_one(laws, scope)
    below, places = jnp.zeros(0), {}
    for whole, forms in reversed(levels):
        parts = [_one_by_one(whole, scope)]
        for form, members in forms.items():
            operands = np.array([[places[x] for x in row] for row in members.values()])
            parts.append(_applied(form, operands.T, below))
        order = (*whole, *(law for members in forms.values() for law in members))
        below, places = lax.concatenate(parts, 0), {law: i for i, law in enumerate(order)}
    return take(below, [places[law] for law in laws])


def stack_wanted(
    exprs: Sequence[Expr], scope: Scope, wanted: Bool[Array, " exprs"]
) -> Float[Array, " exprs"]:
    """Likewise, with 1 for those not `wanted`, whose faults then stay out of all derivatives.

    Choosing among the results would not do: going back, zero times the slope of 0 / 0 is NaN. So
    each expression reads copies of its names, and the choice is among those.
    """
    copies: dict[str, tuple[int, str]] = {}

    def own(i: int, expr: Any) -> Expr:
        expr = scope.definition(expr)
        if isinstance(expr, Call):
            return Call(expr.op, tuple(own(i, arg) for arg in expr.args))
        if isinstance(expr, str) and expr != "t":
            copies[f"{i} {expr}"] = i, expr
            return f"{i} {expr}"
        return expr  # pyright: ignore[reportReturnType]

    exprs = [own(i, expr) for i, expr in enumerate(exprs)]
    read = stack_values([name for _, name in copies.values()], scope)
    read = jnp.where(take(wanted, [i for i, _ in copies.values()]), read, 1.0)
    values = stack_values(exprs, Scope((Named(list(copies), read), {"t": scope["t"]}), {}))
    return jnp.where(wanted, values, 1.0)


def _levels(laws: Sequence[Law], scope: Scope) -> list[_Level]:
    levels: list[_Level] = []
    while laws:
        level = _Level([], collections.defaultdict(dict))
        for law in dict.fromkeys(laws):
            expr = scope.definition(law)
            if len(levels) < _DEEPEST and isinstance(expr, Call) and _is_elementwise(expr, scope):
                form, operands = _form(expr)
                level.forms[form][law] = operands
            else:
                level.whole.append(law)
        levels.append(level)
        laws = [x for members in level.forms.values() for row in members.values() for x in row]
    return levels


def _is_elementwise(expr: Call, scope: Scope) -> bool:
    """Roundings and comparisons of the time are not: they look into their operands."""
    if expr.op in COMPARISONS:
        return not reads_time(expr, scope)
    return expr.op not in ("floor", "ceil", "mod")


def _form(expr: Call) -> tuple[Call, tuple[Expr, ...]]:
    op, operands = expr
    if op in COMPARISONS:
        terms: list[Expr] = []
        return Call(op, tuple(_with_numbered_terms(side, terms) for side in operands)), tuple(terms)
    if op == "^" and isinstance(operands[1], float) and operands[1].is_integer():
        return Call(op, ("0", operands[1])), operands[:1]
    if op == "+" and len(operands) > _LONGEST_WRITTEN_SUM:
        operands += (0.0,) * ((1 << (len(operands) - 1).bit_length()) - len(operands))
    return Call(op, tuple(map(str, range(len(operands))))), operands


def _with_numbered_terms(side: Expr, terms: list[Expr]) -> Expr:
    """A comparison keeps its sums in its form, since their terms tell it how large rounding is."""
    if isinstance(side, Call) and side.op in SUMS:
        return Call(side.op, tuple(_with_numbered_terms(term, terms) for term in side.args))
    terms.append(side)
    return str(len(terms) - 1)


def _applied(form: Call, operands: np.ndarray, below: Array) -> Float[Array, " members"]:
    if form.op == "+" and len(operands) > _LONGEST_WRITTEN_SUM:
        return take(below, operands).sum(axis=0)
    return evaluate(form, {str(i): take(below, row) for i, row in enumerate(operands)})


def _one_by_one(laws: Sequence[Law], scope: Scope) -> Float[Array, " laws"]:
    """Numbers, and names whose values are in one array, still cost one operation in all."""
    distinct = dict.fromkeys(laws)
    holders = {law: scope.holder(law) for law in distinct}
    tables = {id(x): x for x in holders.values() if isinstance(x, Named)}
    numbers = [law for law in distinct if isinstance(law, float)]
    computed = [x for x in distinct if id(holders[x]) not in tables and not isinstance(x, float)]
    parts: list[Any] = [np.array(numbers, float)]
    parts += [_as_entry(scope.value(law)) for law in computed]
    places = {law: i for i, law in enumerate((*numbers, *computed))}
    for table in tables.values():
        first = sum(map(len, parts))
        places |= {k: first + i for i, k in enumerate(table) if holders.get(k) is table}
        parts.append(jnp.asarray(table.array, float))
    pool = lax.concatenate([part for part in parts if len(part)] or parts[:1], 0)
    return take(pool, [places[law] for law in laws])


def _as_entry(value: Any) -> Float[Array, " 1"]:
    return lax.reshape(lax.convert_element_type(value, np.float64), (1,))
