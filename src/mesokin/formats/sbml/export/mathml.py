"""From expressions to MathML."""

import math
from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element

from mesokin.formats.sbml.export.elements import node
from mesokin.network.expression import LOGICAL, Call, Expr, call, is_condition
from mesokin.network.text.syntax import format_number

# The other operators have the same name in MathML.
_TAGS = {
    **{"+": "plus", "-": "minus", "neg": "minus", "*": "times", "/": "divide", "^": "power"},
    **{"<": "lt", "<=": "leq", ">": "gt", ">=": "geq", "==": "eq", "!=": "neq"},
    **{"log": "ln", "ceil": "ceiling"},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}
_QUALIFIED = {
    "sqrt": ("root", "degree", 2.0),
    "log2": ("log", "logbase", 2.0),
    "log10": ("log", "logbase", 10.0),
}
_TIME = {"encoding": "text", "definitionURL": "http://www.sbml.org/sbml/symbols/time"}


def mathml(expr: Expr, ids: Mapping[str, str], *, condition: bool = False) -> Element:
    """The `<math>` element of a number or a condition, given the id of each name."""
    body = _truth(expr, ids) if condition else _value(expr, ids)
    return node("math", body, xmlns="http://www.w3.org/1998/Math/MathML")


# Many tools keep truth and numbers apart, so each is converted where it stands for the other.
def _truth(expr: Expr, ids: Mapping[str, str]) -> Element:
    test = expr if isinstance(expr, Call) and is_condition(expr) else call("!=", expr, 0.0)
    convert = _truth if test.op in LOGICAL else _value
    return _apply(test.op, *(convert(arg, ids) for arg in test.args))


def _value(expr: Expr, ids: Mapping[str, str]) -> Element:
    match expr:
        case "t":
            return node("csymbol", text="time", **_TIME)
        case str():
            return node("ci", text=ids[expr])
        case Call() if is_condition(expr):
            return _value(call("piecewise", 1.0, expr, 0.0), ids)
        case Call("piecewise", args):
            pairs = zip(args[:-1:2], args[1::2], strict=True)
            pieces = (node("piece", _value(x, ids), _truth(test, ids)) for x, test in pairs)
            return node("piecewise", *pieces, node("otherwise", _value(args[-1], ids)))
        case Call("mod", (a, b)):  # MathML's rem takes the sign of a, and mod that of b
            return _value(call("-", a, call("*", b, call("floor", call("/", a, b)))), ids)
        case Call(op, (argument,)) if op in _QUALIFIED:
            tag, qualifier, number = _QUALIFIED[op]
            return node("apply", node(tag), node(qualifier, _number(number)), _value(argument, ids))
        case Call("+" | "*", (argument,)):
            return _value(argument, ids)
        case Call(op, _):
            return _apply(op, *(_value(arg, ids) for arg in _operands(expr)))
    return _number(expr)


def _operands(expr: Call) -> Iterator[Expr]:
    """The arguments, with nested sums and products made flat, as libsbml would save them."""
    for arg in expr.args:
        nested = isinstance(arg, Call) and arg.op == expr.op and expr.op in ("+", "*")
        yield from _operands(arg) if nested else (arg,)  # pyright: ignore[reportArgumentType]


def _apply(op: str, *operands: Element) -> Element:
    return node("apply", node(_TAGS.get(op, op)), *operands)


def _number(value: float) -> Element:
    if math.isnan(value):
        return node("notanumber")
    if math.isinf(value):
        return node("infinity") if value > 0 else _apply("neg", node("infinity"))
    mantissa, _, exponent = format_number(value).partition("e")
    if not exponent:
        return node("cn", text=mantissa)
    separator = node("sep")
    separator.tail = str(int(exponent))
    return node("cn", separator, text=mantissa, type="e-notation")
