"""Expressions to and from text."""

import ast
import functools
import math
import re
from collections.abc import Callable, Container, Mapping
from typing import TypeAlias

from mesokin.errors import ModelError, unknown_name
from mesokin.network.expression import ARITY, COMPARISONS, Call, Expr, call, walk
from mesokin.network.limits import MAX_TERMS, check_extent, too_deep
from mesokin.numerics.distributions import DRAWS

# A function of another language, written in terms of ours.
Macro: TypeAlias = Callable[..., Expr]

NAME = r"[^\W\d]\w*"
NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
KEYWORDS = ("and", "or", "not")
RESERVED = frozenset({"t", "volume", "when", "species", *KEYWORDS})

# What word processors and papers make of the plain characters.
TYPOGRAPHY = str.maketrans(
    {"→": "->", "⟶": "->", "↔": "<->", "⇌": "<->", "⇄": "<->", "⇒": "=>", "≥": ">=", "≤": "<="}
    | {"−": "-", "–": "-", "×": "*", "·": "*", "\ufeff": " ", "’": "'", "′": "'", "∼": "~"}
)
_INSTEAD = {"&": "and", "|": "or", "!": "not", "~": "not", "=": "==, >= or <="}
_TOKEN = re.compile(
    rf"(?P<number>{NUMBER})|(?P<name>{NAME})|(?P<symbol>\*\*|[<>=!]=|[-+*/^(),<>])|(?P<other>\S)"
)
_ALIASES = {"ln": "log", "pow": "^"}
_FUNCTIONS = [op for op in (*ARITY, *_ALIASES) if op.isalnum() and op not in (*KEYWORDS, "neg")]
_OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "^",
    ast.And: "and",
    ast.Or: "or",
    ast.Not: "not",
    ast.USub: "neg",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}


def is_name(text: str) -> bool:
    """Whether `text` can name a species, parameter or formula."""
    return re.fullmatch(NAME, text) is not None and text.isidentifier() and text not in RESERVED


def is_hidden(name: str) -> bool:
    """Whether it is a name of the library's own. No text can have one, since # starts a comment."""
    return re.fullmatch(r"#[a-z][\w #]+", name) is not None


def check_name(name: object) -> None:
    """Refuse what cannot name a species, parameter or formula."""
    if name in RESERVED:
        raise ModelError(f"{name!r} is reserved: choose another name")
    if not (isinstance(name, str) and (is_name(name) or is_hidden(name))):
        raise ModelError(
            f"{name!r} is not a name: use letters, digits and _, and start with a letter"
        )


def unused_name(name: str, taken: Container[str]) -> str:
    """`name`, with as many underscores after it as make it neither reserved nor `taken`."""
    while name in RESERVED or name in taken:
        name += "_"
    return name


def split_outside_brackets(text: str, separator: str) -> list[str]:
    if "(" not in text:
        return text.split(separator)
    parts, depth, start = [], 0, 0
    for i, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if character == separator and depth == 0:
            parts.append(text[start:i])
            start = i + 1
    return [*parts, text[start:]]


def parse_expression(
    text: str, macros: Mapping[str, Macro] | None = None, *, draws: bool = False
) -> Expr:
    """Read an expression such as `vmax * S^2 / (K^2 + S^2)`. Nothing in it is ever executed.

    Args:
        draws: Whether it stands where a draw has a meaning.
    """
    if is_name(text.strip()):
        return text.strip()
    # Python's grammar supplies the precedence rules. Names and numbers go through it as
    # placeholders, so that `lambda` is an ordinary name and no Python literal gets in.
    atoms: dict[str, Expr] = {}
    pieces, where = [], f"the expression {text.strip()[:40]!r}..."
    for token in _TOKEN.finditer(text.translate(TYPOGRAPHY)):
        if len(atoms) > MAX_TERMS:
            raise ModelError(f"{where} has more than {MAX_TERMS:,} terms")
        if token.lastgroup == "other":
            remedy = f": write {_INSTEAD[token[0]]}" if token[0] in _INSTEAD else ""
            raise ModelError(f"cannot read {token[0]!r} in {text.strip()!r}{remedy}")
        if token.lastgroup == "symbol" or token[0] in KEYWORDS:
            pieces.append("**" if token[0] == "^" else token[0])
        else:
            pieces.append(f"_{len(atoms)}")
            atoms[pieces[-1]] = float(token[0]) if token.lastgroup == "number" else token[0]
    try:
        trees = (ast.parse(term, mode="eval").body for term in _summands(pieces))
        terms = [_convert(tree, atoms, macros or {}) for tree in trees]
        expr = terms[0] if len(terms) == 1 else call("+", *terms)
    except SyntaxError as error:
        if "nested" in str(error):
            raise too_deep(where) from None
        raise ModelError(f"cannot read {text.strip()!r}: {_likely_cause(text)}") from None
    except (RecursionError, MemoryError):
        raise too_deep(where) from None
    check_extent(expr, where)
    if not draws and not DRAWS.keys().isdisjoint(atoms.values()):
        _refuse_draws(expr)
    return expr


def _refuse_draws(expr: Expr) -> None:
    for node in walk(expr):
        if isinstance(node, Call) and node.op in DRAWS:
            drawn = format_expression(node)
            raise ModelError(
                f"{drawn} is a draw, which can stand only in a burst, a delay, a cycle or an "
                f"event's assignment: for a value that differs between cells, write `k ~ {drawn}`"
            )


def _summands(pieces: list[str]) -> list[str]:
    """The terms of a plain sum, or else the whole. Python's parser gives up on a few thousand."""
    terms: list[list[str]] = [[]]
    depth = 0
    for piece in pieces:
        depth += (piece == "(") - (piece == ")")
        if depth == 0 and piece in ("-", *COMPARISONS, *KEYWORDS):
            return [" ".join(pieces)]
        if depth == 0 and piece == "+" and terms[-1] and terms[-1][-1] not in ("+", "*", "/", "**"):
            terms.append([])
        else:
            terms[-1].append(piece)
    return [" ".join(term) for term in terms]


def _likely_cause(text: str) -> str:
    if not text.strip():
        return "the expression is missing"
    if text.count("(") != text.count(")"):
        return "its brackets do not match"
    if re.search(r"\d,\d", text):
        return "write numbers with a decimal point and no thousands separator"
    if re.search(r"\s(AND|OR|And|Or)\s|\bNOT\s", text):
        return "write and, or and not in small letters"
    return "an operator or a value is missing (write products with *, and numbers without units)"


def _convert(node: ast.expr, atoms: dict[str, Expr], macros: Mapping[str, Macro]) -> Expr:
    convert = functools.partial(_convert, atoms=atoms, macros=macros)
    match node:
        case ast.Name(placeholder):
            return atoms[placeholder]
        case ast.UnaryOp(ast.UAdd(), operand):
            return convert(operand)
        case ast.UnaryOp(op, operand):
            inner = convert(operand)
            if isinstance(op, ast.USub) and isinstance(inner, float):
                return -inner
            return call(_OPERATORS[type(op)], inner)
        case ast.BinOp(_, op, _):
            # A long sum is a deep tree in Python's grammar and a flat list in ours.
            operands = [node.right]
            left = node.left
            flat = isinstance(op, ast.Add | ast.Mult)
            while flat and isinstance(left, ast.BinOp) and type(left.op) is type(op):
                operands.append(left.right)
                left = left.left
            operands.append(left)
            return call(_OPERATORS[type(op)], *(convert(x) for x in reversed(operands)))
        case ast.BoolOp(op, operands):
            return call(_OPERATORS[type(op)], *(convert(x) for x in operands))
        case ast.Compare(left, ops, rights) if all(type(op) in _OPERATORS for op in ops):
            sides = [convert(x) for x in (left, *rights)]
            links = [call(_OPERATORS[type(op)], *sides[i : i + 2]) for i, op in enumerate(ops)]
            return links[0] if len(links) == 1 else call("and", *links)
        case ast.Call(ast.Name(placeholder), arguments, []) if isinstance(atoms[placeholder], str):
            name, args = str(atoms[placeholder]), [convert(x) for x in arguments]
            return macros[name](*args) if name in macros and args else _function(name, args)
    raise SyntaxError


def _function(name: str, args: list[Expr]) -> Call:
    if name in DRAWS:
        if len(args) != len(fields := DRAWS[name]._fields):
            raise ModelError(f"write {name}({', '.join(fields)}), not {len(args)} argument(s)")
        return Call(name, tuple(args))
    if name not in _FUNCTIONS:
        unknown = unknown_name(name, (*_FUNCTIONS, *DRAWS), "function")
        raise ModelError(f"{unknown} (write products with *)")
    op = _ALIASES.get(name, name)
    least, most = ARITY[op]
    if op == "piecewise" and (len(args) < least or len(args) % 2 == 0):
        raise ModelError("piecewise takes value, condition, ..., and a last value for otherwise")
    if not least <= len(args) <= most:
        expected = f"{least}" if least == most else f"at least {least}"
        raise ModelError(f"{name} takes {expected} argument(s), not {len(args)}")
    return Call(op, tuple(args))


_PRECEDENCE = {
    "or": 1,
    "and": 2,
    "not": 3,
    **dict.fromkeys(COMPARISONS, 4),
    **dict.fromkeys("+-", 5),
    **dict.fromkeys("*/", 6),
    "neg": 7,
    "^": 8,
}


def format_number(value: float) -> str:
    """The shortest text that reads back as `value`."""
    if math.isfinite(value):
        return repr(float(value)).removesuffix(".0")
    return "(0 / 0)" if math.isnan(value) else "1e999" if value > 0 else "-1e999"


def format_expression(expr: Expr, context: int = 0) -> str:
    """Text that `parse_expression` reads back, in brackets if it binds looser than `context`."""
    if isinstance(expr, str):
        return expr
    if not isinstance(expr, Call):
        return f"({format_number(expr)})" if expr < 0 and context > 7 else format_number(expr)
    if expr.op in ("and", "or") and len(expr.args) == 1:  # the truth of one value
        return format_expression(call("xor", *expr.args))
    if expr.op not in _PRECEDENCE:
        return f"{expr.op}({', '.join(map(format_expression, expr.args))})"
    level = _PRECEDENCE[expr.op]
    if expr.op in ("neg", "not"):
        text = ("-" if expr.op == "neg" else "not ") + format_expression(expr.args[0], level)
    else:
        left_to_right = expr.op in "+-*/"
        parts = [format_expression(expr.args[0], level if left_to_right else level + 1)]
        parts += [format_expression(arg, level + 1) for arg in expr.args[1:]]
        text = ("^" if expr.op == "^" else f" {expr.op} ").join(parts)
    return f"({text})" if level < context else text


def as_expression(value: "Expr | int", *, draws: bool = False) -> Expr:
    """An expression from text, a number or an expression."""
    if isinstance(value, str):
        return value if is_hidden(value) else parse_expression(value, draws=draws)
    try:
        return value if isinstance(value, Call) else float(value)
    except TypeError:
        raise ModelError(f'expected a number or text such as "P >= 80", not {value!r}') from None
