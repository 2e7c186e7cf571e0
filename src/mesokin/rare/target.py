"""The event as alternatives, and each state's level: how many steps are still missing."""

import functools
import itertools
from types import ModuleType
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mesokin.errors import ModelError
from mesokin.master.condition import scope_at
from mesokin.network.expression import COMPARISONS, Call, Expr, call, holds, substitute
from mesokin.network.kinetics import Kinetics
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure

_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_MOST_CLAUSES = 16
# The level of a state at which a gap is undefined or infinite.
FAR = 1e15


class Bound(NamedTuple):
    """The inequality `low < high` or, if it is not strict, `low <= high`."""

    low: Expr
    high: Expr
    strict: bool

    @property
    def gap(self) -> Expr:
        """By how much it fails."""
        return call("-", self.low, self.high)

    @property
    def condition(self) -> Expr:
        return call("<" if self.strict else "<=", self.low, self.high)


Clause = tuple[Bound, ...]


def clauses_of(structure: Structure, condition: Expr) -> tuple[Clause, ...]:
    """The condition as alternatives, each of which is a set of bounds that must all hold."""
    for name in reversed(structure.running):
        condition = substitute(condition, {name: structure.running[name]})
    return tuple(dict.fromkeys(_clauses(condition, True)))


def _clauses(expr: Expr, true: bool) -> list[Clause]:
    if not isinstance(expr, Call) or expr.op not in (*COMPARISONS, "and", "or", "xor", "not"):
        return _clauses(call("!=", expr, 0.0), true)
    if expr.op == "not":
        return _clauses(expr.args[0], not true)
    if expr.op == "xor":
        first, rest = expr.args[0], call("xor", *expr.args[1:])
        if not rest.args:
            return _clauses(first, true)
        one = call("and", first, call("not", rest)), call("and", call("not", first), rest)
        return _clauses(call("or", *one), true)
    if expr.op in ("and", "or"):
        return _joined([_clauses(arg, true) for arg in expr.args], (expr.op == "and") == true)
    op, (left, right) = expr.op if true else _OPPOSITE[expr.op], expr.args
    if op in ("==", "!="):
        sides = [_bound(left, right, op == "!="), _bound(right, left, op == "!=")]
        return _joined(sides, op == "==")
    return _bound(left, right, op == "<") if op[0] == "<" else _bound(right, left, op == ">")


def _bound(low: Expr, high: Expr, strict: bool) -> list[Clause]:
    """One bound, or several where `abs`, `max` or `min` hides a choice between routes."""
    for side, is_low in ((low, True), (high, False)):
        if isinstance(side, Call) and side.op in ("abs", "max", "min"):
            args = (side.args[0], call("neg", side.args[0])) if side.op == "abs" else side.args
            parts = [_bound(x, high, strict) if is_low else _bound(low, x, strict) for x in args]
            return _joined(parts, (side.op != "min") == is_low)
    return [(Bound(low, high, strict),)]


def _joined(parts: list[list[Clause]], every: bool) -> list[Clause]:
    combined = (sum(c, ()) for c in itertools.product(*parts)) if every else itertools.chain(*parts)
    clauses = list(itertools.islice(combined, _MOST_CLAUSES + 1))
    if len(clauses) > _MOST_CLAUSES:
        raise ModelError(
            f"the event has more than {_MOST_CLAUSES} alternatives: split it into several events"
        )
    return clauses


class Target(eqx.Module):
    """An event with a level for each of its clauses: 0 where it holds, and at least 1 elsewhere.

    Attributes:
        scales: For each bound of each clause, the levels per unit of its gap.
        offsets: What makes the levels of a linear bound whole numbers.
    """

    scales: Float[Any, " bounds"]
    offsets: Float[Any, " bounds"]
    clauses: tuple[Clause, ...] = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        clauses: tuple[Clause, ...],
        kinetics: Kinetics,
        start: Float[Any, " species"],
        xp: ModuleType = jnp,
    ) -> "Target":
        """One level is the least that a reaction changes a gap by, at or next to the start."""
        change = kinetics.structure.stoichiometry.T
        steps = np.concatenate([np.zeros((1, change.shape[1])), change])
        scope = scope_at(kinetics, start + steps + np.arange(2)[:, None, None], xp)
        bounds = list(itertools.chain(*clauses))
        gaps = xp.stack([scope.value(bound.gap) + np.zeros((2, len(steps))) for bound in bounds])
        sizes = xp.abs(gaps[..., 1:] - gaps[..., :1]).reshape(len(bounds), -1)
        real = xp.isfinite(sizes) & (sizes > 1e-9 * xp.abs(gaps[:, 1, :1]))
        least = xp.min(xp.where(real, sizes, np.inf), axis=1, initial=np.inf)
        scales = 1 / xp.where(least < np.inf, least, 1.0)
        level = xp.nan_to_num(gaps[:, 0, 0] * scales, posinf=0.0, neginf=0.0)
        strict = np.array([bound.strict for bound in bounds])
        whole = xp.where(strict, xp.floor(level + 1e-9) + 1, xp.ceil(level - 1e-9))
        return cls(scales, whole - level, clauses)

    def missing(self, scope: Scope) -> list[list[Any]]:
        """For each bound of each clause, its gap in levels."""
        places = itertools.count()

        def gap(bound: Bound) -> Any:
            i = next(places)
            return scope.value(bound.gap) * self.scales[i] + self.offsets[i]

        return [[gap(bound) for bound in clause] for clause in self.clauses]

    def levels(self, scope: Scope, xp: ModuleType = jnp) -> list[Any]:
        """The level of each clause, shaped like the species in `scope`."""

        def level(bound: Bound, gap: Any) -> Any:
            gap = xp.where(gap < FAR, xp.maximum(gap, 1.0), FAR)
            return xp.where(holds(bound.condition, scope, xp), 0.0, gap)

        pairs = zip(self.clauses, self.missing(scope), strict=True)
        return [functools.reduce(xp.add, map(level, clause, gaps)) for clause, gaps in pairs]
