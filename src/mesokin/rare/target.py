"""The event as alternatives, and a state's distance to each: the steps that are still missing."""

import contextlib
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
from mesokin.network.expression import (
    COMPARISONS,
    Call,
    Expr,
    call,
    holds,
    is_condition,
    substitute,
)
from mesokin.network.functions import Function
from mesokin.network.kinetics import Kinetics
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure
from mesokin.process.switches import reads_clock

_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
# Each gets a guide of its own, and their number multiplies with each `and` of `or`s.
_MOST_CLAUSES = 16
# The distance of a state at which a gap is undefined or infinite.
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


def waypoints(structure: Structure) -> tuple[Clause, ...]:
    """The conditions on species at which the dynamics change: triggers, and steps in rate laws.

    A step is approached from either side.
    """
    laws = [structure.rates[j] for j in structure.varying]
    read = structure.reads(laws)
    laws += [formula for name, formula in structure.running.items() if name in read]
    steps = [step for law in laws for step in _conditions_in(law)]
    conditions = [event.condition for event in structure.events]
    conditions += [*steps, *(call("not", step) for step in steps)]

    def on_species(expr: Expr) -> bool:
        reads_species = not structure.reads([expr]).isdisjoint(structure.species)
        return reads_species and not reads_clock(structure, expr)

    found = []
    for condition in conditions:
        # One with too many alternatives is left to the bins of its species.
        with contextlib.suppress(ModelError):
            for clause in clauses_of(structure, condition):
                found.append(tuple(bound for bound in clause if on_species(bound.gap)))
    return tuple(dict.fromkeys(filter(None, found)))


def _conditions_in(expr: Expr | Function) -> list[Expr]:
    if not isinstance(expr, Call):
        return []
    return [expr] if is_condition(expr) else [x for arg in expr.args for x in _conditions_in(arg)]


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
    """An event with a distance to each of its clauses: 0 where it holds, and else at least 1.

    Attributes:
        scales: For each bound of each clause, the steps per unit of its gap.
        offsets: What makes the distances of a linear bound whole numbers.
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
        """One step is the least that a reaction changes a gap by, at or next to the start."""
        change = kinetics.structure.directions.T
        steps = np.concatenate([np.zeros((1, change.shape[1])), change])
        scope = scope_at(kinetics, start + steps + np.arange(2)[:, None, None], xp)
        bounds = list(itertools.chain(*clauses))
        gaps = xp.stack([scope.value(bound.gap) + np.zeros((2, len(steps))) for bound in bounds])
        sizes = xp.abs(gaps[..., 1:] - gaps[..., :1]).reshape(len(bounds), -1)
        real = xp.isfinite(sizes) & (sizes > 1e-9 * xp.abs(gaps[:, 1, :1]))
        least = xp.min(xp.where(real, sizes, np.inf), axis=1, initial=np.inf)
        scales = 1 / xp.where(least < np.inf, least, 1.0)
        distance = xp.nan_to_num(gaps[:, 0, 0] * scales, posinf=0.0, neginf=0.0)
        strict = np.array([bound.strict for bound in bounds])
        whole = xp.where(strict, xp.floor(distance + 1e-9) + 1, xp.ceil(distance - 1e-9))
        return cls(scales, whole - distance, clauses)

    def missing(self, scope: Scope) -> list[list[Any]]:
        """For each bound of each clause, its gap in steps."""
        places = itertools.count()

        def gap(bound: Bound) -> Any:
            i = next(places)
            return scope.value(bound.gap) * self.scales[i] + self.offsets[i]

        return [[gap(bound) for bound in clause] for clause in self.clauses]

    def distances(self, scope: Scope, xp: ModuleType = jnp) -> list[Any]:
        """The distance of each clause, shaped like the species in `scope`."""

        def distance(bound: Bound, gap: Any) -> Any:
            gap = xp.where(gap < FAR, xp.maximum(gap, 1.0), FAR)
            return xp.where(holds(bound.condition, scope, xp), 0.0, gap)

        pairs = zip(self.clauses, self.missing(scope), strict=True)
        return [functools.reduce(xp.add, map(distance, clause, gaps)) for clause, gaps in pairs]
