"""An expression as the difference of two that are never negative.

Species and time are not negative, and a constant has the sign of its value in the file. Zero counts
as positive, so a backward rate that the file switches off can be switched on again.
"""

import functools
from collections.abc import Collection, Iterable, Sequence, Set
from typing import NamedTuple

from mesokin.formats.sbml.quantities import Quantities
from mesokin.network.expression import Call, Expr, call, is_condition

_NEVER_NEGATIVE = ("exp", "abs", "sqrt", "cosh", "acos", "acosh")
_KEEP_SIGN = ("min", "floor", "ceil", "tanh", "sinh", "atan", "asin", "asinh", "atanh")


class Difference(NamedTuple):
    """`plus - minus`, where None is a part that is not there."""

    plus: Expr | None
    minus: Expr | None = None


class Signs:
    """Sign analysis over the quantities of one model.

    Args:
        quantities: The model's values.
        species: All species. One that a rule sets is not negative either, whatever the rule says.
        outermost: Whether to split the outermost sum only, and take on trust the factors of its
            terms, such as the free sites in `kon L (Total - C) - koff C`.
    """

    def __init__(self, quantities: Quantities, species: Set[str], *, outermost: bool) -> None:
        self._quantities, self._species, self._outermost = quantities, species, outermost
        self._of_name = functools.cache(self._name)

    def difference(self, expr: Expr) -> Difference | None:
        """The two parts of `expr`, or None if its form does not show them."""
        if isinstance(expr, str):
            return self._of_name(expr)
        if not isinstance(expr, Call):
            return Difference(None, -expr) if expr < 0 else Difference(expr)
        if self._quantities.is_constant(expr) and self._quantities.at_start(expr) > 0:
            return Difference(expr)
        parts = self._call(expr)
        # What needs no splitting stays as the file wrote it.
        return Difference(expr) if parts and parts.minus is None else parts

    def is_plain(self, expr: Expr) -> bool:
        """Whether the form of `expr` shows that it is never negative."""
        parts = self.difference(expr)
        return parts is not None and parts.minus is None

    def vanishes(self, expr: Expr, absent: Collection[str]) -> bool:
        """Whether the form of `expr` shows that it is zero when all of `absent` are."""
        if isinstance(expr, str):
            formula = self._quantities.formulas.get(expr)
            return expr in absent if formula is None else self.vanishes(formula, absent)
        if not isinstance(expr, Call):
            return expr == 0
        if self._quantities.reads(expr).isdisjoint(absent):
            return False
        match expr:
            case Call("*" | "min", args):
                return any(self.vanishes(arg, absent) for arg in args)
            case Call("+" | "-" | "neg" | "max", args):
                return all(self.vanishes(arg, absent) for arg in args)
            case Call("piecewise", args):
                return all(self.vanishes(arg, absent) for arg in args[::2])
            case Call("^", (base, exponent)):
                return self._quantities.at_start(exponent) > 0 and self.vanishes(base, absent)
            case Call(op, args):
                keeps_zero = op in ("/", "sqrt", "abs", *_KEEP_SIGN)
                return keeps_zero and self.vanishes(args[0], absent)

    def _name(self, name: str) -> Difference | None:
        quantities = self._quantities
        if name in self._species:
            return Difference(name)
        if name in quantities.formulas and not quantities.is_constant(name):
            parts = self.difference(quantities.formulas[name])
            return Difference(name) if parts and parts.minus is None else parts
        return None if quantities.at_start(name) < 0 else Difference(name)

    def _call(self, expr: Call) -> Difference | None:
        match expr:
            case Call("+", terms):
                return _sum(map(self._term, terms))
            case Call("-", (left, right)):
                return _sum([self._term(left), _negated(self._term(right))])
            case Call("neg", (inner,)):
                return _negated(self.difference(inner))
            case Call("*", _):
                return self._product(_factors(expr))
            case Call("/", (top, bottom)):
                parts = self.difference(top)
                if parts is None or not self._is_denominator(bottom):
                    return None
                return Difference(*(None if x is None else call("/", x, bottom) for x in parts))
            case Call("piecewise", args):
                return self._piecewise(args)
        return Difference(expr) if self._function_is_plain(expr) else None

    def _term(self, expr: Expr) -> Difference | None:
        if not self._outermost or (isinstance(expr, Call) and expr.op in ("+", "-")):
            return self.difference(expr)
        result = Difference(1.0)
        for factor in _factors(expr):
            parts = self.difference(factor)
            result = _multiplied(result, parts if parts and None in parts else Difference(factor))
        return result

    def _is_denominator(self, expr: Expr) -> bool:
        # It cannot pass through zero in a model that can be solved, so it keeps its first sign.
        return self.is_plain(expr) or self._quantities.at_start(expr) > 0

    def _function_is_plain(self, expr: Call) -> bool:
        if expr.op == "^":
            base, exponent = expr.args
            power = self._quantities.at_start(exponent)
            if isinstance(exponent, float) and power % 2 == 0:
                return True
            return self._is_denominator(base) if power < 0 else self.is_plain(base)
        if expr.op == "max":
            return any(map(self.is_plain, expr.args))
        if expr.op in _KEEP_SIGN:
            return all(map(self.is_plain, expr.args))
        return expr.op in _NEVER_NEGATIVE or is_condition(expr)

    def _product(self, factors: Sequence[Expr]) -> Difference | None:
        split = [self.difference(factor) for factor in factors]
        result = Difference(1.0)
        for factor, parts in zip(factors, split, strict=True):
            if parts is None:
                return None
            if _continues_falling_factorial(parts, split):
                parts = Difference(factor)
            # (a - b) (c - d) can be multiplied out, but its terms are no rates of anything.
            if None not in result and None not in parts:
                return None
            result = _multiplied(result, parts)
        return result

    def _piecewise(self, args: Sequence[Expr]) -> Difference | None:
        branches = [parts for value in args[::2] if (parts := self.difference(value))]
        if len(branches) < len(args[::2]):
            return None

        def choice(values: Sequence[Expr | None]) -> Expr | None:
            pieces = list(args)
            pieces[::2] = [0.0 if value is None else value for value in values]
            return None if all(value is None for value in values) else call("piecewise", *pieces)

        return Difference(*map(choice, zip(*branches, strict=True)))


def _factors(expr: Expr) -> list[Expr]:
    """The factors of a product, also those that stand above a fraction bar."""
    match expr:
        case Call("*", args):
            return [factor for arg in args for factor in _factors(arg)]
        case Call("neg", (inner,)):
            return [-1.0, *_factors(inner)]
        case Call("/", (top, bottom)) if top != 1.0:
            return [*_factors(top), call("/", 1.0, bottom)]
    return [expr]


def _continues_falling_factorial(parts: Difference, factors: Sequence[Difference | None]) -> bool:
    """Whether this is the `P - 1` of `P (P - 1)`, or a later factor. Those count combinations."""
    if not (isinstance(parts.plus, str) and isinstance(parts.minus, float) and parts.minus >= 1):
        return False
    return Difference(parts.plus, parts.minus - 1 or None) in factors


def _joined(op: str, parts: Iterable[Expr | None]) -> Expr | None:
    present = [part for part in parts if part is not None]
    return call(op, *present) if len(present) > 1 else next(iter(present), None)


def _negated(parts: Difference | None) -> Difference | None:
    return parts and Difference(parts.minus, parts.plus)


def _sum(terms: Iterable[Difference | None]) -> Difference | None:
    terms = list(terms)
    known = [term for term in terms if term is not None]
    if len(known) < len(terms):
        return None
    return Difference(*(_joined("+", side) for side in zip(*known, strict=True)))


def _multiplied(a: Difference, b: Difference) -> Difference:
    def times(x: Expr | None, y: Expr | None) -> Expr | None:
        if x is None or y is None:
            return None
        if isinstance(y, Call) and y.op == "/" and y.args[0] == 1.0:
            return call("/", x, y.args[1])
        return y if x == 1.0 else x if y == 1.0 else call("*", x, y)

    return Difference(
        _joined("+", [times(a.plus, b.plus), times(a.minus, b.minus)]),
        _joined("+", [times(a.plus, b.minus), times(a.minus, b.plus)]),
    )
