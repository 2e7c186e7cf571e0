"""The one expression form behind rate laws, formulas, conditions and imported models.

An expression is a number, a name, or a `Call` of an operator on further expressions. It is plain
immutable data, so it can be hashed, compared and rewritten without any algebra system.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike

from mesokin.numerics.distributions import DRAWS


class Call(NamedTuple):
    """An operator or function applied to its arguments.

    `op` is a key of `ARITY` or, for a draw, of `DRAWS`. `piecewise` takes value, condition, value,
    condition, ..., otherwise.
    """

    op: str
    args: "tuple[Expr, ...]"


Expr: TypeAlias = float | str | Call

COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
LOGICAL = ("and", "or", "xor", "not")
# In these, terms can cancel and leave their rounding error.
SUMS = ("+", "-", "neg", "abs")
# These have the same name in NumPy and in JAX.
_ELEMENTARY = (
    *("exp", "log", "log2", "log10", "abs", "floor", "ceil"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_MANY = (1, math.inf)
# Counts are whole, but their values in model units are rounded: at a volume of 10, one molecule and
# two add up to more than 0.3. So values count as equal if they differ by this share of their terms,
_SAME_VALUE = 1e-12
# though never by more than this, so that large whole numbers stay apart.
_MOST_SLACK = 1e-3

# The least and the most arguments of each operator.
ARITY: dict[str, tuple[int, float]] = {
    **dict.fromkeys((*_ELEMENTARY, "sqrt", "factorial", "neg", "not"), (1, 1)),
    **dict.fromkeys((*COMPARISONS, "-", "/", "^", "mod"), (2, 2)),
    **dict.fromkeys(("+", "*", "min", "max", "and", "or", "xor"), _MANY),
    "piecewise": (3, math.inf),
}


def call(op: str, *args: Expr) -> Call:
    """Shorthand for `Call(op, args)`."""
    return Call(op, args)


def walk(expr: Expr) -> Iterator[Expr]:
    """`expr` and all its subexpressions, from left to right."""
    pending = [expr]
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, Call):
            pending.extend(reversed(node.args))


def names_in(expr: Expr) -> tuple[str, ...]:
    """The names that `expr` reads, each once, in order of appearance."""
    return tuple(dict.fromkeys(node for node in walk(expr) if isinstance(node, str)))


def substitute(expr: Expr, replacements: Mapping[str, Expr]) -> Expr:
    """`expr` with names replaced by expressions."""
    if isinstance(expr, Call):
        return Call(expr.op, tuple(substitute(arg, replacements) for arg in expr.args))
    return replacements.get(expr, expr) if isinstance(expr, str) else expr


def is_condition(expr: Expr) -> bool:
    """Whether `expr` is true or false rather than a number."""
    return isinstance(expr, Call) and (expr.op in COMPARISONS or expr.op in LOGICAL)


def evaluate(expr: Expr, values: Mapping[str, Any], xp: ModuleType = jnp) -> Any:
    """The value of `expr`, in JAX or, with `xp=numpy`, on the host.

    True is 1, false is 0, and a draw is its mean.
    """
    if isinstance(expr, str):
        return values[expr]
    if not isinstance(expr, Call):
        return np.float64(expr)
    if is_condition(expr):
        return xp.where(holds(expr, values, xp), 1.0, 0.0)
    if expr.op == "piecewise":
        result = evaluate(expr.args[-1], values, xp)
        for value, condition in reversed(list(zip(expr.args[:-1:2], expr.args[1::2], strict=True))):
            result = xp.where(holds(condition, values, xp), evaluate(value, values, xp), result)
        return result
    if expr.op in ("floor", "ceil", "mod") and not reads_time(expr, values):
        return _rounded(expr, values, xp)
    return apply(expr.op, [evaluate(arg, values, xp) for arg in expr.args], xp)


def holds(condition: Expr, values: Mapping[str, Any], xp: ModuleType = jnp) -> Any:
    """The truth of `condition`. A number is true unless it is zero."""
    if not (isinstance(condition, Call) and is_condition(condition)):
        return evaluate(condition, values, xp) != 0
    if condition.op in COMPARISONS:
        return _compare(condition, values, xp)
    truths = [holds(arg, values, xp) for arg in condition.args]
    if condition.op == "not":
        return xp.logical_not(truths[0])
    return functools.reduce(getattr(xp, f"logical_{condition.op}"), truths)


def _compare(comparison: Call, values: Mapping[str, Any], xp: ModuleType) -> Any:
    """The truth of a comparison, in which rounding error decides nothing unless it reads the time.

    The solvers stop at the very instants at which those on the time change.
    """
    op = comparison.op
    if reads_time(comparison, values):
        return COMPARISONS[op](*(evaluate(arg, values, xp) for arg in comparison.args))
    (left, right), size = _with_size(comparison.args, values, xp)
    margin = slack(size, xp)
    if op in ("==", "!="):
        same = (left <= right + margin) & (left >= right - margin)
        return same if op == "==" else xp.logical_not(same)
    return COMPARISONS[op](left, right + margin if op in ("<=", ">") else right - margin)


def slack(size: Any, xp: ModuleType = jnp) -> Any:
    """How far apart rounding can put two equal values whose terms are as large as `size`."""
    return xp.minimum(_SAME_VALUE * xp.abs(size), _MOST_SLACK)


def _rounded(expr: Call, values: Mapping[str, Any], xp: ModuleType) -> Any:
    """`floor`, `ceil` or `mod`, where a whole number but for rounding error counts as whole."""
    args, size = _with_size(expr.args, values, xp)
    if expr.op == "mod":
        rest = args[0] - args[1] * xp.floor(args[0] / args[1] + slack(size / args[1], xp))
        # Taking away a stray remainder, and not choosing zero, keeps the derivative.
        stray = xp.where(xp.abs(rest) <= slack(size, xp), rest, 0.0)
        return rest - (stray if xp is np else jax.lax.stop_gradient(stray))
    margin = slack(size, xp)
    return xp.floor(args[0] + margin) if expr.op == "floor" else xp.ceil(args[0] - margin)


def _with_size(
    exprs: tuple[Expr, ...], values: Mapping[str, Any], xp: ModuleType
) -> tuple[list[Any], Any]:
    """The values of `exprs`, and their largest term, whose rounding error outlasts cancellation."""
    found, sizes = [], []
    for expr in exprs:
        if isinstance(expr, Call) and expr.op in SUMS:
            terms, size = _with_size(expr.args, values, xp)
            found.append(apply(expr.op, terms, xp))
        else:
            found.append(size := evaluate(expr, values, xp))
        sizes.append(xp.abs(size))
    return found, functools.reduce(xp.maximum, sizes)


def reads_time(expr: Expr, values: Mapping[str, Any]) -> bool:
    """Whether `expr` reads `t`, itself or through the definitions of a `Scope`."""
    definitions, seen, pending = getattr(values, "definitions", {}), set(), list(names_in(expr))
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            pending += names_in(definitions.get(name, 0.0))
    return "t" in seen


_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}


def apply(op: str, args: list[Any], xp: ModuleType = jnp) -> Any:
    """A numerical operator applied to values."""
    if op in _ARITHMETIC:
        return functools.reduce(_ARITHMETIC[op], args)
    if op == "neg":
        return -args[0]
    if op == "mod":
        return args[0] - args[1] * xp.floor(args[0] / args[1])
    if op in ("min", "max"):
        return functools.reduce(getattr(xp, f"{op}imum"), args)
    if op in ("^", "sqrt"):
        base, exponent = args if op == "^" else (args[0], 0.5)
        if xp is np:
            return np.power(base, exponent)
        if isinstance(exponent, float) and exponent.is_integer() and abs(exponent) <= 64:
            return base ** int(exponent)  # multiplications, which vectorise where pow does not
        return _power(base, exponent)
    if op == "factorial":
        return _factorial(args[0], xp)
    if op in DRAWS:
        return DRAWS[op](*args).mean
    return getattr(xp, op)(args[0])


def _factorial(x: Any, xp: ModuleType) -> Any:
    if xp is np:
        from scipy.special import gamma

        return np.where(x >= 0, gamma(x + 1), np.nan)
    # Dropping the last bits makes the factorial of a small whole number exact.
    value = jax.lax.reduce_precision(jnp.exp(jax.lax.lgamma(x + 1.0)), 11, 40)
    return jnp.where(x >= 0, value, jnp.nan)


@jax.custom_jvp
def _power(base: ArrayLike, exponent: ArrayLike) -> Array:
    return jnp.power(base, exponent)


@functools.partial(_power.defjvp, symbolic_zeros=True)
def _power_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # Species often start at zero. There the plain rule meets log(0) or a negative power of zero,
    # and one NaN in a Jacobian spreads to every derivative, so the singular terms are left out.
    base, exponent = primals
    value = _power(base, exponent)
    change = jnp.zeros_like(value)
    if not isinstance(tangents[0], SymbolicZero):
        singular = (base == 0) & (exponent < 1)
        slope = exponent * _power(jnp.where(singular, 1.0, base), exponent - 1)
        change += jnp.where(singular, 0.0, slope) * tangents[0]
    if not isinstance(tangents[1], SymbolicZero):
        change += value * jnp.log(jnp.where(base == 0, 1.0, jnp.abs(base))) * tangents[1]
    return value, change
