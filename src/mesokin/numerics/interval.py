"""Interval arithmetic on JAX functions of time.

Sampling a function can always miss a brief pulse. Bounds that hold over a whole interval cannot,
so they give exact simulation its rate bounds and the ODE solver its safe steps.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array, Bool, Float

from mesokin.errors import ModelError

# The bounds on `a > b` never tighten while a and b move together. After this many splits of one
# search such a value is sampled instead, this many times.
_MOST_SPLITS = 512
_SAMPLES = 1024


class Interval(NamedTuple):
    """Elementwise bounds. For truth values, `lo` is "certainly" and `hi` is "possibly"."""

    lo: Array
    hi: Array


class Enclosure(NamedTuple):
    """What a function can do over an interval of time.

    Attributes:
        bounds: Bounds on its value.
        may_jump: Whether a comparison or a rounding inside it may change its outcome.
    """

    bounds: Interval
    may_jump: Bool[Array, ""]


# Each operation on a value that depends on time: its name, its operands and its result.
Log = list[tuple[str, list[Interval], Interval]]


def enclose(function: Callable[[Array], Array], start: Array, end: Array) -> Enclosure:
    """Bounds on `function(t)` for all t from `start` to `end`."""
    result, log = _logged(function, start, end)
    steps = [jnp.any(out.lo != out.hi) for name, _, out in log if name in _STEPS]
    return Enclosure(result, jnp.any(jnp.array(steps, bool)))


def enclose_all(function: Callable[..., Array], *arguments: Interval) -> Interval:
    """Bounds on a function of several arguments, each within its own."""
    traced = jax.make_jaxpr(function)(*(x.lo for x in arguments))
    return _widen(_run(traced.jaxpr, traced.consts, arguments, [])[0])


def next_jump(function: Callable[[Array], Array], t: Array, horizon: Array) -> Float[Array, ""]:
    """The first time after `t` at which `function` may have jumped; infinity if past `horizon`."""

    def march(state: tuple[Array, ...]) -> tuple[Array, ...]:
        clear, width, _, count = state
        end = jnp.clip(clear + width, jnp.nextafter(clear, jnp.inf) + 1e-30 * horizon, horizon)
        middle = clear + (end - clear) / 2
        # Bounds that stay loose must not stall the search: a needless stop does no harm.
        tight = (middle <= clear) | (middle >= end) | (width <= 1e-30 * horizon) | (count > 500)
        blocked = enclose(function, clear, end).may_jump
        found = jnp.where(blocked & tight, end, jnp.inf)
        width = (end - clear) * jnp.where(blocked, 0.5, 2.0)
        return jnp.where(blocked, clear, end), width, found, count + 1

    start = (t, horizon - t, jnp.full_like(t, jnp.inf), jnp.array(0))
    return lax.while_loop(lambda s: (s[0] < horizon) & (s[2] == jnp.inf), march, start)[2]


def first_change(
    values: Callable[[Array], Float[Array, " values"]],
    bounds: Callable[[Array, Array], Interval],
    current: Float[Array, " values"],
    span: tuple[Array, Array],
    resolution: Array,
) -> Float[Array, ""]:
    """The first time in `span` at which one of some whole `values` leaves `current`, or infinity.

    `bounds(a, b)` encloses them over an interval. Unlike `next_jump`, this never stops needlessly.
    """
    start, end = span

    def bisect(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        before, after = bracket
        middle = (before + after) / 2
        changed = jnp.any(jnp.abs(values(middle) - current) > 0)
        return jnp.where(changed, before, middle), jnp.where(changed, middle, after)

    def march(state: tuple[Array, ...]) -> tuple[Array, ...]:
        clear, width, found, splits = state
        reach = jnp.minimum(clear + width, last_before(found))
        lo, hi = bounds(clear, reach)
        finest = jnp.where(splits < _MOST_SPLITS, 0.0, (end - start) / _SAMPLES)
        split = ((lo < current) | (hi > current)) & (reach - clear > finest + resolution)
        changed = jnp.any(jnp.abs(values(reach) - current) > 0)
        # Bisection finds some change quickly. The march then goes on, in case of an earlier one.
        bracket = (jnp.where(changed, clear, reach), reach)
        _, root = lax.while_loop(lambda b: b[1] - b[0] > resolution, bisect, bracket)
        width = (reach - clear) * jnp.where(split.any() & ~changed, 0.5, 2.0)
        clear = jnp.where(split.any() | changed, clear, reach)
        return clear, width, jnp.where(changed, root, found), splits + split

    def last_before(found: Array) -> Array:
        return jnp.minimum(end, found - 4 * resolution)

    first = (start, 2 * (end - start), jnp.array(jnp.inf), jnp.zeros(len(current), int))
    return lax.while_loop(lambda state: state[0] < last_before(state[2]), march, first)[2]


def hides_detail(
    function: Callable[[Array], Array], times: Float[Array, " samples"]
) -> Bool[Array, ""]:
    """Whether some part of `function` may move much more than its values at `times` show."""

    def parts(log: Log) -> Log:
        return [entry for entry in log if jnp.issubdtype(entry[2].lo.dtype, jnp.floating)]

    def joined(arrays: Iterable[Array]) -> Array:
        return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, arrays)])

    def sample(t: Array) -> Array:
        return joined(out.lo for *_, out in parts(_logged(function, t, t)[1]))

    result, log = _logged(function, times[0], times[-1])
    felt, samples = _felt(result, log), jax.vmap(sample)(times)
    widths = joined(jnp.where(felt[id(out)], out.hi - out.lo, 0.0) for *_, out in parts(log))
    operands = joined(
        jnp.broadcast_to(jnp.abs(args[0].hi) if name in ("add", "sub") else 0.0, out.hi.shape)
        for name, args, out in parts(log)
    )
    seen = samples.max(axis=0) - samples.min(axis=0)
    slack = 0.05 * jnp.abs(samples).max(axis=0) + 1e-3 * operands + 1e-200
    return jnp.any((widths > 4 * seen + slack) & jnp.isfinite(samples).all(axis=0))


def _felt(result: Interval, log: Log) -> dict[int, Any]:
    """By id, whether each logged value reaches the result.

    One does not if a factor of zero or a choice cuts it off, and then even a pole is harmless.
    """
    felt: dict[int, Any] = collections.defaultdict(bool, {id(result): True})
    for name, args, out in reversed(log):
        for i, arg in enumerate(args):
            passes = True
            if name == "mul" or (name == "div" and i == 1):
                passes = jnp.any((args[1 - i].lo != 0) | (args[1 - i].hi != 0))
            elif name == "select_n" and i:
                passes = jnp.any((args[0].lo <= i - 1) & (args[0].hi >= i - 1))
            felt[id(arg)] |= felt[id(out)] & passes
    return felt


def _logged(function: Callable[[Array], Array], start: Array, end: Array) -> tuple[Interval, Log]:
    traced, log = jax.make_jaxpr(function)(start), []
    (result,) = _run(traced.jaxpr, traced.consts, [Interval(start, end)], log)
    return _widen(result), log


def _run(jaxpr: Any, consts: Sequence[Any], args: Sequence[Any], log: Log) -> list[Any]:
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        values = list(map(read, equation.invars))
        if primitive.name in _CALLS:
            inner = params.get("jaxpr", params.get("call_jaxpr"))
            outputs = _run(
                getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), values, log
            )
        elif any(isinstance(value, Interval) for value in values):
            operation = functools.partial(primitive.bind, **params)
            operands = list(map(_widen, values))
            outputs = [_apply(primitive.name, operation, operands, params)]
            log.append((primitive.name, operands, outputs[0]))
        else:
            result = primitive.bind(*values, **params)
            outputs = result if primitive.multiple_results else [result]
        known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _widen(value: Any) -> Interval:
    return value if isinstance(value, Interval) else Interval(*[jnp.asarray(value)] * 2)


_CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint"}
_STEPS = {"lt", "le", "gt", "ge", "eq", "ne", "floor", "ceil", "round", "sign"}
_RISING = {
    *("add", "max", "min", "and", "or", "floor", "ceil", "round", "sign", "exp", "exp2", "expm1"),
    *("cbrt", "tanh", "logistic", "erf", "atan", "sinh", "asinh", "convert_element_type", "copy"),
    *("stop_gradient", "reduce_sum", "reduce_max", "reduce_min", "broadcast_in_dim", "reshape"),
    *("squeeze", "concatenate", "stack", "slice", "transpose", "reduce_precision"),
}
_DOMAINS = {
    **dict.fromkeys(("log", "sqrt"), (0.0, jnp.inf)),
    **dict.fromkeys(("asin", "atanh"), (-1.0, 1.0)),
    "log1p": (-1.0, jnp.inf),
    "acosh": (1.0, jnp.inf),
}
_FALLING = {"neg", "not", "acos", "rsqrt", "erfc"}


def _apply(
    name: str, operation: Callable[..., Array], args: list[Interval], params: dict
) -> Interval:
    x, y = args[0], args[-1]
    moves_data = name in ("gather", "dynamic_slice") and all(a.lo is a.hi for a in args[1:])
    if name in _DOMAINS:
        # Loose bounds may stray outside the domain where the value itself does not.
        lo, hi = _DOMAINS[name]
        return Interval(operation(jnp.clip(lo, x.lo, x.hi)), operation(jnp.clip(hi, x.lo, x.hi)))
    if name in _RISING or moves_data:
        return Interval(operation(*(a.lo for a in args)), operation(*(a.hi for a in args)))
    if name in _FALLING:
        return Interval(operation(x.hi), operation(x.lo))
    if name in ("sub", "gt", "ge"):
        return Interval(operation(x.lo, y.hi), operation(x.hi, y.lo))
    if name in ("lt", "le"):
        return Interval(operation(x.hi, y.lo), operation(x.lo, y.hi))
    if name in ("eq", "ne", "xor"):
        equal = Interval((x.lo == y.hi) & (x.hi == y.lo), (x.lo <= y.hi) & (y.lo <= x.hi))
        return equal if name == "eq" else Interval(~equal.hi, ~equal.lo)
    if name == "mul":
        # A factor that is exactly zero silences an unbounded one.
        return _hull([jnp.where((a == 0) | (b == 0), 0, a * b) for a in x for b in y])
    if name == "div":
        has_pole = _straddles(y) & ((x.lo != 0) | (x.hi != 0))
        return _unbounded_if(has_pole, _hull([operation(a, b) for a in x for b in y]))
    if name == "rem":
        whole = _hull([jnp.trunc(a / b) for a in x for b in y])
        within = _hull([a - whole.lo * b for a in x for b in y])
        wrapped = _hull(
            [jnp.zeros_like(within.lo), jnp.sign(x.lo) * abs(y.hi), jnp.sign(x.hi) * abs(y.hi)]
        )
        return Interval(
            *(jnp.where(whole.lo == whole.hi, a, b) for a, b in zip(within, wrapped, strict=True))
        )
    if name in ("abs", "cosh", "square", "integer_pow", "pow"):
        # Monotone on each side of zero, so the extremes are at the ends or at zero.
        bases = (*x, jnp.clip(jnp.zeros_like(x.lo), x.lo, x.hi))
        if name == "pow":
            return _hull([operation(a, b) for a in bases for b in y])
        return _unbounded_if(
            _straddles(x) & (params.get("y", 0) < 0), _hull(list(map(operation, bases)))
        )
    if name == "lgamma":
        # For positive arguments it falls to one minimum and then rises.
        points = (*x, jnp.clip(1.4616321449683623, x.lo, x.hi))
        return _unbounded_if((x.lo < 0) & (x.lo < x.hi), _hull(list(map(operation, points))))
    if name in ("sin", "cos"):
        crest = jnp.pi / 2 if name == "sin" else 0.0
        ends = _hull(list(map(operation, x)))
        return Interval(
            jnp.where(_reaches(x, crest + jnp.pi, 2 * jnp.pi), -1.0, ends.lo),
            jnp.where(_reaches(x, crest, 2 * jnp.pi), 1.0, ends.hi),
        )
    if name == "tan":
        return _unbounded_if(_reaches(x, jnp.pi / 2, jnp.pi), _hull(list(map(operation, x))))
    if name == "select_n":
        return _hull([operation(which, *(a[i] for a in args[1:])) for which in x for i in (0, 1)])
    if name == "dot_general":
        (x_mid, x_radius), (y_mid, y_radius) = (
            ((a.hi + a.lo) / 2, (a.hi - a.lo) / 2) for a in args
        )
        middle = operation(x_mid, y_mid)
        radius = operation(abs(x_mid), y_radius) + operation(x_radius, abs(y_mid) + y_radius)
        return Interval(middle - radius, middle + radius)
    raise ModelError(
        f"a rate function applies `{name}` to the time, which cannot be bounded over an interval: "
        "use arithmetic, elementary functions and jnp.where, or tabulate it as an Input"
    )


def _hull(values: Sequence[Array]) -> Interval:
    if values[0].dtype == bool:
        return Interval(*(functools.reduce(f, values) for f in (jnp.logical_and, jnp.logical_or)))
    return Interval(*(functools.reduce(f, values) for f in (jnp.fmin, jnp.fmax)))


def _straddles(x: Interval) -> Array:
    return (x.lo < 0) & (x.hi > 0)


def _unbounded_if(condition: Array, x: Interval) -> Interval:
    return Interval(jnp.where(condition, -jnp.inf, x.lo), jnp.where(condition, jnp.inf, x.hi))


def _reaches(x: Interval, phase: float, period: float) -> Array:
    return jnp.floor((x.hi - phase) / period) > jnp.floor((x.lo - phase) / period)
