"""Draws in expressions: `gamma(tau, 0.5)`, or the `binomial` in `P = binomial(P, 0.5) + 1`.

A draw is a `Call` like any other, and `evaluate` gives its mean. A method that does better asks
here for its distribution.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeGuard

from mesokin.network.expression import Call, Expr, call, walk
from mesokin.network.scope import Scope
from mesokin.numerics.distributions import COUNTS, DRAWS, Fixed, Source

# What a draw comes to, given its number and its distribution: a sample, or a mean plus a shift.
Drawer: TypeAlias = Callable[[int, Source], Any]


def is_draw(expr: object) -> TypeGuard[Call]:
    return isinstance(expr, Call) and expr.op in DRAWS


def draws_in(expr: Expr) -> list[Call]:
    return [node for node in walk(expr) if is_draw(node)]


def by_means(expr: Expr) -> Expr:
    """`expr` with the mean of each draw written out."""
    if not (isinstance(expr, Call) and draws_in(expr)):
        return expr
    args = tuple(map(by_means, expr.args))
    if expr.op == "binomial":
        return call("*", *args)
    if expr.op == "uniform":
        return call("/", call("+", *args), 2.0)
    return args[0] if expr.op in DRAWS else Call(expr.op, args)


def source_of(expr: Expr, scope: Scope) -> Source:
    """The distribution of a draw, or the `Fixed` value of any other expression."""
    if is_draw(expr):
        return DRAWS[expr.op](*map(scope.value, expr.args))
    return Fixed(scope.value(expr))


def in_molecules(expr: Expr, per_unit: Expr) -> Expr:
    """`expr` for a species with so many molecules `per_unit`, so that its draws count molecules."""
    if not (isinstance(expr, Call) and draws_in(expr)):
        return expr
    first, *others = (in_molecules(arg, per_unit) for arg in expr.args)
    if expr.op not in COUNTS:
        return call(expr.op, first, *others)
    return call("/", call(expr.op, call("*", first, per_unit), *others), per_unit)


def realised(expr: Expr, scope: Scope, drawer: Drawer, first: int = 0) -> Any:
    """The value of `expr`. Its draws are numbered from `first`, inner ones before outer ones."""
    drawn: dict[str, Any] = {}

    def replaced(node: Expr) -> Expr:
        if not isinstance(node, Call):
            return node
        node = Call(node.op, tuple(map(replaced, node.args)))
        if node.op not in DRAWS:
            return node
        source, name = source_of(node, scope.with_known(drawn)), f"#draw {len(drawn)}"
        drawn[name] = drawer(first + len(drawn), source)
        return name

    if not draws_in(expr):
        return scope.value(expr)
    plain = replaced(expr)
    return scope.with_known(drawn).value(plain)
