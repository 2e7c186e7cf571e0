"""From libsbml's trees of MathML to expressions."""

import decimal
import itertools
import math
from collections.abc import Callable, Mapping

import libsbml

from mesokin.errors import ModelError
from mesokin.formats.sbml.document import Element
from mesokin.formats.sbml.unsupported import unsupported
from mesokin.network.expression import ARITY, LOGICAL, Expr, call, is_condition, substitute
from mesokin.network.limits import MAX_DEPTH, check_extent, too_deep

# Function definitions can double an expression at each level, and be called any number of times.
MAX_EXPANDED_TERMS = 2_000_000
# The operator that stands for `rateOf` until the model can say what it is.
RATE_OF = "rateOf"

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
    libsbml.AST_FUNCTION_RATE_OF: RATE_OF,
}
_TERMS = (libsbml.AST_PLUS, libsbml.AST_MINUS)
_CHAINS = {**dict.fromkeys(_TERMS, _TERMS), libsbml.AST_TIMES: (libsbml.AST_TIMES,)}
_CIRCULAR = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_UNARY = {
    **{name: name for name in (*_CIRCULAR, "exp", "abs", "floor", "factorial")},
    **{f"arc{name}": f"a{name}" for name in _CIRCULAR},
    **{"ln": "log", "ceiling": "ceil", "minus": "neg", RATE_OF: RATE_OF},
}
_RECIPROCALS: dict[str, str] = dict(
    zip(("csc", "sec", "cot", "csch", "sech", "coth"), _CIRCULAR, strict=True)
)
# SimBiology calls MATLAB's functions by name, without defining them. These have but one meaning.
_UNDEFINED = ("log2", "log10", "sqrt", "exp", "abs", "floor", "ceil", "min", "max")


def truth(expr: Expr) -> Expr:
    """`expr` as a condition. A number is true unless it is zero."""
    return expr if is_condition(expr) else call("!=", expr, 0.0)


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
    "implies": lambda a, b: call("or", call("not", truth(a)), truth(b)),
    "rem": lambda a, b: call("-", a, call("*", b, _quotient(a, b))),
    "quotient": _quotient,
    "log": _logarithm,
    "root": _root,
}


class Translator:
    """Translates the mathematics of one model, with its function definitions written out."""

    def __init__(self, model: Element) -> None:
        self._definitions = {f.getId(): f for f in model.getListOfFunctionDefinitions()}
        self._standard = set(_UNDEFINED) - self._definitions.keys()
        self._bodies: dict[str, Expr] = {}
        self._expanded_terms = 0

    def translate(self, node: Element, symbols: Mapping[str, Expr], where: str) -> Expr:
        """The expression, given what each id stands for. Messages call its element `where`."""
        expr = self._node(node, symbols, where, 0)
        check_extent(expr, where)
        return expr

    def _node(self, node: Element, symbols: Mapping[str, Expr], where: str, depth: int) -> Expr:
        kind = node.getType()
        if kind == libsbml.AST_NAME:
            if node.getName() not in symbols:
                raise ModelError(f"{where} uses {node.getName()}, which has no value in the model")
            return symbols[node.getName()]
        if node.isNumber():
            return _number(node)
        if kind in _CONSTANTS:
            return _CONSTANTS[kind]
        if kind == libsbml.AST_FUNCTION_DELAY:
            raise unsupported("delay() symbols", where)
        if libsbml.AST_DISTRIB_FUNCTION_NORMAL <= kind <= libsbml.AST_DISTRIB_FUNCTION_RAYLEIGH:
            raise unsupported("random distributions", f"{node.getName()} in {where}")
        if depth > MAX_DEPTH:
            raise too_deep(where)
        operands, negated = _operands(node)
        args = [self._node(operand, symbols, where, depth + 1) for operand in operands]
        if negated:
            return call("+", *(call("neg", x) if i in negated else x for i, x in enumerate(args)))
        if kind == libsbml.AST_FUNCTION and self._is_standard(node.getName(), len(args)):
            return call(node.getName(), *args)
        if kind == libsbml.AST_FUNCTION:
            return self._expand(node.getName(), args, where, depth + 1)
        if kind in _ASSOCIATIVE:
            op, empty = _ASSOCIATIVE[kind]
            return call(op, *(map(truth, args) if op in LOGICAL else args)) if args else empty
        return _apply(_OPERATORS.get(kind) or node.getName(), args, where)

    def _is_standard(self, name: str, count: int) -> bool:
        return name in self._standard and ARITY[name][0] <= count <= ARITY[name][1]

    def _expand(self, name: str, args: list[Expr], where: str, depth: int) -> Expr:
        if name not in self._definitions or self._definitions[name].getBody() is None:
            raise ModelError(f"{where} calls {name}, which is not defined or calls itself")
        if len(args) != (expected := self._definitions[name].getNumArguments()):
            raise ModelError(f"{where} calls {name} with {len(args)} argument(s), not {expected}")
        if name not in self._bodies:
            # While its body is read a function is not defined, which ends any recursion.
            definition = self._definitions.pop(name)
            self._bodies[name] = self._body(definition, where, depth)
            self._definitions[name] = definition
        expr = substitute(self._bodies[name], {f"#{i}": arg for i, arg in enumerate(args)})
        self._expanded_terms += check_extent(expr, f"in {where}, {name}").terms
        if self._expanded_terms > MAX_EXPANDED_TERMS:
            raise ModelError(f"its functions expand to more than {MAX_EXPANDED_TERMS:,} terms")
        return expr

    def _body(self, definition: Element, where: str, depth: int) -> Expr:
        # Before SBML had these constructs, tools wrote a dummy function and annotated it.
        annotation, name = definition.getAnnotationString(), definition.getId()
        if "sbml.org/annotations/distribution" in annotation:
            raise unsupported("random distributions", f"function {name} in {where}")
        formal = [definition.getArgument(i).getName() for i in range(definition.getNumArguments())]
        if "wikipedia.org/wiki/Derivative" in annotation and len(formal) == 1:
            return call(RATE_OF, "#0")
        symbols = {key: f"#{i}" for i, key in enumerate(formal)}
        body = self._node(definition.getBody(), symbols, f"function {name}", depth)
        check_extent(body, f"function {name}")
        return body


def _number(node: Element) -> float:
    if node.getType() == libsbml.AST_REAL_E and math.isfinite(node.getMantissa()):
        # Multiplying mantissa and power, as libsbml does, is off in the last digit.
        return float(f"{decimal.Decimal(repr(node.getMantissa())):f}e{node.getExponent()}")
    return float(node.getValue())


def _children(node: Element) -> list[Element]:
    return [node.getChild(i) for i in range(node.getNumChildren())]


def _operands(node: Element) -> tuple[list[Element], set[int]]:
    """The children, with a chain of terms or factors flat again: files and libsbml nest them.

    Of a chain of more than two terms, it also gives the places of those that are subtracted.
    """
    chained = _CHAINS.get(node.getType(), ())
    tail: list[tuple[Element, bool]] = []
    first = node
    while first.getType() in chained and first.getNumChildren() >= 2:
        is_minus = first.getType() == libsbml.AST_MINUS
        if is_minus and first.getNumChildren() > 2:
            break
        first, *rest = _children(first)
        tail += [(operand, is_minus) for operand in reversed(rest)]
    if len(tail) < 2:
        return _children(node), set()
    operands, minus = zip((first, False), *reversed(tail), strict=True)
    return list(operands), {i for i, is_minus in enumerate(minus) if is_minus}


def _apply(name: str, args: list[Expr], where: str) -> Expr:
    if name == "piecewise":
        # With no `otherwise`, the value is undefined where no condition holds.
        args = args if len(args) % 2 else [*args, math.nan]
        args[1::2] = map(truth, args[1::2])
        return call("piecewise", *args) if len(args) > 1 else args[0]
    if name in _RELATIONS and len(args) >= 2:
        links = [call(_RELATIONS[name], a, b) for a, b in itertools.pairwise(args)]
        return call("and", *links) if len(links) > 1 else links[0]
    if name in _BINARY and len(args) == 2:
        return _BINARY[name](*args)
    if len(args) == 1:
        if name == "not":
            return call("not", truth(*args))
        if name in _UNARY:
            return call(_UNARY[name], *args)
        if name in _RECIPROCALS:
            return call("/", 1.0, call(_RECIPROCALS[name], *args))
        if inverted := _RECIPROCALS.get(str(name).removeprefix("arc")):
            return call(f"a{inverted}", call("/", 1.0, *args))
    raise ModelError(f"MathML {name} with {len(args)} argument(s) is not supported ({where})")
