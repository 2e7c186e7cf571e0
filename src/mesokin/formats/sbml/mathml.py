"""From libsbml's trees of MathML to expressions."""

import itertools
import math
from collections.abc import Callable, Mapping

import libsbml

from mesokin.errors import ModelError
from mesokin.formats.sbml.document import Element
from mesokin.formats.sbml.unsupported import unsupported
from mesokin.network.expression import Expr, call, walk

# Nested function definitions can double an expression at each level.
MAX_EXPANDED_SIZE = 100_000

_CONSTANTS: dict[int, Expr] = {
    libsbml.AST_NAME_TIME: "t",
    libsbml.AST_NAME_AVOGADRO: 6.02214179e23,  # the value that Level 3 fixes for this symbol
    libsbml.AST_CONSTANT_E: math.e,
    libsbml.AST_CONSTANT_PI: math.pi,
    libsbml.AST_CONSTANT_TRUE: 1.0,
    libsbml.AST_CONSTANT_FALSE: 0.0,
}
# Each with its value for no arguments.
_ASSOCIATIVE = {
    libsbml.AST_PLUS: ("+", 0.0),
    libsbml.AST_TIMES: ("*", 1.0),
    libsbml.AST_LOGICAL_AND: ("and", 1.0),
    libsbml.AST_LOGICAL_OR: ("or", 0.0),
    libsbml.AST_LOGICAL_XOR: ("xor", 0.0),
    libsbml.AST_FUNCTION_MIN: ("min", math.inf),
    libsbml.AST_FUNCTION_MAX: ("max", -math.inf),
}
_RELATIONS = {"eq": "==", "neq": "!=", "lt": "<", "leq": "<=", "gt": ">", "geq": ">="}
_OPERATORS = {
    libsbml.AST_MINUS: "minus",
    libsbml.AST_DIVIDE: "divide",
    libsbml.AST_POWER: "power",
}
_CIRCULAR = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_UNARY = {
    **{name: name for name in (*_CIRCULAR, "exp", "abs", "floor", "not")},
    **{f"arc{name}": f"a{name}" for name in _CIRCULAR},
    **{"ln": "log", "ceiling": "ceil", "minus": "neg"},
}
_RECIPROCALS: dict[str, str] = dict(
    zip(("csc", "sec", "cot", "csch", "sech", "coth"), _CIRCULAR, strict=True)
)


def _quotient(a: Expr, b: Expr) -> Expr:
    """Division that rounds towards zero, as MathML's `quotient` and `rem` do."""
    ratio = call("/", a, b)
    return call("piecewise", call("floor", ratio), call(">=", ratio, 0.0), call("ceil", ratio))


def _logarithm(base: Expr, x: Expr) -> Expr:
    return call("log10", x) if base == 10 else call("/", call("log", x), call("log", base))


def _root(degree: Expr, x: Expr) -> Expr:
    return call("sqrt", x) if degree == 2 else call("^", x, call("/", 1.0, degree))


_BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    "minus": lambda a, b: call("-", a, b),
    "divide": lambda a, b: call("/", a, b),
    "power": lambda a, b: call("^", a, b),
    "implies": lambda a, b: call("or", call("not", a), b),
    "rem": lambda a, b: call("-", a, call("*", b, _quotient(a, b))),
    "quotient": _quotient,
    "log": _logarithm,
    "root": _root,
}


def translate(
    node: Element, symbols: Mapping[str, Expr], functions: Mapping[str, Element], where: str
) -> Expr:
    """An expression with all function definitions written out.

    Args:
        node: The mathematics.
        symbols: What each id stands for.
        functions: The function definitions that may be called, by id.
        where: The element that holds the mathematics, for messages.
    """
    kind = node.getType()
    if node.isNumber():
        return _number(node)
    if kind in _CONSTANTS:
        return _CONSTANTS[kind]
    if kind == libsbml.AST_NAME:
        if node.getName() not in symbols:
            raise ModelError(f"{where} uses {node.getName()}, which has no value in the model")
        return symbols[node.getName()]
    if kind in (libsbml.AST_FUNCTION_DELAY, libsbml.AST_FUNCTION_RATE_OF):
        name = "delay" if kind == libsbml.AST_FUNCTION_DELAY else "rateOf"
        raise unsupported(f"{name}() symbols", where)
    args = [translate(operand, symbols, functions, where) for operand in _operands(node)]
    if kind == libsbml.AST_FUNCTION:
        return _expand(node.getName(), args, functions, where)
    if kind in _ASSOCIATIVE:
        op, empty = _ASSOCIATIVE[kind]
        return call(op, *args) if args else empty
    return _apply(_OPERATORS.get(kind) or node.getName(), args, where)


def _number(node: Element) -> float:
    if node.getType() == libsbml.AST_REAL_E:
        # Multiplying mantissa and power, as libsbml does, is off in the last digit.
        return float(f"{node.getMantissa():.17f}e{node.getExponent()}")
    return float(node.getValue())


def _children(node: Element) -> list[Element]:
    return [node.getChild(i) for i in range(node.getNumChildren())]


def _operands(node: Element) -> list[Element]:
    """The children, with a long sum or product flat again: libsbml nests it in pairs."""
    if node.getType() not in (libsbml.AST_PLUS, libsbml.AST_TIMES):
        return _children(node)
    operands, pending = [], [node]
    while pending:
        if (part := pending.pop()).getType() == node.getType():
            pending += reversed(_children(part))
        else:
            operands.append(part)
    return operands


def _apply(name: str, args: list[Expr], where: str) -> Expr:
    if name == "piecewise" and args:
        # With no `otherwise`, the value is undefined where no condition holds.
        args = args if len(args) % 2 else [*args, math.nan]
        return call("piecewise", *args) if len(args) > 1 else args[0]
    if name in _RELATIONS and len(args) >= 2:
        links = [call(_RELATIONS[name], a, b) for a, b in itertools.pairwise(args)]
        return call("and", *links) if len(links) > 1 else links[0]
    if name in _BINARY and len(args) == 2:
        return _BINARY[name](*args)
    if len(args) == 1:
        if name in _UNARY:
            return call(_UNARY[name], *args)
        if name in _RECIPROCALS:
            return call("/", 1.0, call(_RECIPROCALS[name], *args))
        if inverted := _RECIPROCALS.get(str(name).removeprefix("arc")):
            return call(f"a{inverted}", call("/", 1.0, *args))
    raise ModelError(f"MathML {name} with {len(args)} argument(s) is not supported ({where})")


def _expand(name: str, args: list[Expr], functions: Mapping[str, Element], where: str) -> Expr:
    if name not in functions or functions[name].getBody() is None:
        raise ModelError(f"{where} calls {name}, which is not defined or calls itself")
    definition = functions[name]
    formal = [definition.getArgument(i).getName() for i in range(definition.getNumArguments())]
    if len(formal) != len(args):
        raise ModelError(f"{where} calls {name} with {len(args)} argument(s), not {len(formal)}")
    others = {key: other for key, other in functions.items() if key != name}
    symbols = dict(zip(formal, args, strict=True))
    body = translate(definition.getBody(), symbols, others, f"function {name} in {where}")
    if any(True for _ in itertools.islice(walk(body), MAX_EXPANDED_SIZE, None)):
        raise ModelError(f"{name} expands to more than {MAX_EXPANDED_SIZE} terms ({where})")
    return body
