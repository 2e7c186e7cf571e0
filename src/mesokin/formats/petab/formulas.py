"""PEtab's mathematics, which its own package parses, as expressions."""

import math
import re
from typing import Any

from mesokin.errors import ModelError
from mesokin.formats.petab.files import Row, as_number
from mesokin.network.expression import ARITY, Expr, call
from mesokin.network.text.syntax import RESERVED

_OPERATORS = {
    **{"Add": "+", "Mul": "*", "Pow": "^", "Abs": "abs", "Min": "min", "Max": "max"},
    **{"And": "and", "Or": "or", "Xor": "xor", "Not": "not", "Equality": "==", "Unequality": "!="},
    **{"StrictLessThan": "<", "LessThan": "<=", "StrictGreaterThan": ">", "GreaterThan": ">="},
}
# Functions that are one over another, and those that are another of one over their argument.
_RECIPROCALS = {"sec": "cos", "csc": "sin", "cot": "tan", "sech": "cosh", "csch": "sinh"}
_RECIPROCALS |= {"coth": "tanh"}
_INVERSES = {f"a{name}": f"a{other}" for name, other in _RECIPROCALS.items()}


def name_of(identifier: str) -> str:
    """As the SBML reader calls it: with an underscore if mesokin reserves it."""
    return f"{identifier}_" if identifier in RESERVED else identifier


def read_formula(row: Row, column: str, text: str | None = None) -> Expr:
    """The cell, or this part of it."""
    text = row.text(column) if text is None else text
    if (number := as_number(text)) is not None:
        return number
    if re.fullmatch(r"[A-Za-z_]\w*", text) and text.lower() not in ("true", "false"):
        return _symbol(text)
    from petab.v1.math import sympify_petab

    try:
        return _converted(sympify_petab(text))
    except (ValueError, TypeError, AssertionError) as error:
        raise row.fault(f"cannot read {column}: {error}") from None


def _symbol(identifier: str) -> str:
    return "t" if identifier == "time" else name_of(identifier)


def _converted(node: Any) -> Expr:
    kind = type(node).__name__
    if node.is_Symbol:
        return _symbol(node.name)
    if kind in ("BooleanTrue", "BooleanFalse"):
        return float(bool(node))
    if node.is_number:
        return float(node)
    if kind == "Piecewise":
        pieces = [_converted(part) for piece in node.args for part in piece.args]
        return call("piecewise", *(pieces[:-1] if pieces[-1] == 1.0 else [*pieces, math.nan]))
    args = [_converted(arg) for arg in node.args]
    if kind == "ITE":
        return call("piecewise", args[1], args[0], args[2])
    if kind == "sign":
        return call("-", call(">", args[0], 0.0), call("<", args[0], 0.0))
    if kind in _RECIPROCALS:
        return call("/", 1.0, call(_RECIPROCALS[kind], *args))
    if kind in _INVERSES:
        return call(_INVERSES[kind], call("/", 1.0, *args))
    if _OPERATORS.get(kind, kind) not in ARITY:
        raise ModelError(f"the function {kind} is not supported")
    return call(_OPERATORS.get(kind, kind), *args)
