"""Expressions as LaTeX, in the part of it that MathJax and KaTeX both read."""

import itertools
import math

from mesokin.network.expression import Call, Expr, walk

_MOST_SYMBOLS = 100

# How tightly an operator binds.
_NOT, _SUM, PRODUCT, _POWER = 3, 5, 6, 8
_RELATIONS = {"<": "<", "<=": r"\le", ">": ">", ">=": r"\ge", "==": "=", "!=": r"\ne"}
_INFIX = {
    "or": (r"\lor", 1),
    "xor": (r"\oplus", 1),
    "and": (r"\land", 2),
    **{op: (symbol, 4) for op, symbol in _RELATIONS.items()},
    "+": ("+", _SUM),
    "-": ("-", _SUM),
    "*": (r"\cdot", PRODUCT),
}
_AROUND = {
    "sqrt": r"\sqrt{%s}",
    "abs": r"\left| %s \right|",
    "floor": r"\left\lfloor %s \right\rfloor",
    "ceil": r"\left\lceil %s \right\rceil",
}
_FUNCTIONS = {"log": r"\ln", "log2": r"\log_2", "log10": r"\log_{10}"}


def latex(expr: Expr, context: int = 0) -> str:
    """`expr`, in brackets if it binds looser than `context`, or dots if it is too long to read."""
    if any(True for _ in itertools.islice(walk(expr), _MOST_SYMBOLS, None)):
        return r"(\cdots)"
    text, level = _typeset(expr)
    return rf"\left( {text} \right)" if level < context else text


def _typeset(expr: Expr) -> tuple[str, float]:
    """The text, and how tightly it binds."""
    match expr:
        case str():
            return _name(expr), math.inf
        case Call(op, (first, *rest)) if op in _INFIX:
            symbol, level = _INFIX[op]
            parts = [latex(first, level + (level < _SUM)), *(latex(x, level + 1) for x in rest)]
            return f" {symbol} ".join(parts), level
        case Call("/", (top, bottom)):
            return rf"\frac{{{latex(top)}}}{{{latex(bottom)}}}", _POWER
        case Call("^", (base, exponent)):
            return f"{{{latex(base, _POWER + 1)}}}^{{{latex(exponent)}}}", _POWER
        case Call("neg", (argument,)):
            return f"-{latex(argument, PRODUCT)}", _SUM
        case Call("not", (argument,)):
            return rf"\lnot {latex(argument, _POWER)}", _NOT
        case Call("piecewise", args):
            pairs = zip(args[:-1:2], args[1::2], strict=True)
            rows = [rf"{latex(x)} & \text{{if }} {latex(test)}" for x, test in pairs]
            cases = r" \\ ".join([*rows, rf"{latex(args[-1])} & \text{{otherwise}}"])
            return rf"\begin{{cases}} {cases} \end{{cases}}", _SUM
        case Call(op, (argument,)) if op in _AROUND:
            return _AROUND[op] % latex(argument), math.inf
        case Call(op, args):
            function = _FUNCTIONS.get(op, rf"\operatorname{{{op}}}")
            return rf"{function}\left( {', '.join(map(latex, args))} \right)", math.inf
    return _number(expr)


def _name(name: str) -> str:
    """`k_on` gets a subscript. Of the characters in a name, only `_` means anything to LaTeX."""
    stem, _, subscript = name.partition("_")
    if stem and subscript:
        return f"{_word(stem)}_{{{_word(subscript)}}}"
    return _word(name)


def _word(word: str) -> str:
    escaped = word.replace("_", r"\_")
    return escaped if len(word) == 1 else rf"\mathrm{{{escaped}}}"


def _number(value: float) -> tuple[str, float]:
    text = f"{value:.6g}".replace("inf", r"\infty").replace("nan", r"\text{NaN}")
    if math.isfinite(value) and "e" in text:
        mantissa, exponent = text.split("e")
        return rf"{mantissa} \times 10^{{{int(exponent)}}}", _SUM if value < 0 else PRODUCT
    return text, _SUM if value < 0 else math.inf
