"""Which rates can change more within a step than the solver's samples of them show."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from mesokin.deterministic.bursts import changing_laws
from mesokin.network.expression import Call, Expr
from mesokin.network.functions import Function
from mesokin.network.structure import Structure

# A step samples the rates at four times or more, which fixes a polynomial of this degree.
_SAFE_DEGREE = 3
_ARITHMETIC = ("+", "-", "*", "/", "neg", "piecewise")


@functools.lru_cache(maxsize=128)
def can_pulse(smooth: Structure, inputs: tuple[str, ...]) -> bool:
    """Whether some rate reads `t`, and is more than a ramp or a low polynomial between switches."""
    if "t" not in smooth.clocks:
        return False
    degrees = dict.fromkeys(("t", *inputs), 1.0)
    for name, expr in smooth.running.items():
        degrees[name] = _degree(expr, degrees)
    return any(_degree(law, degrees) > _SAFE_DEGREE for law in changing_laws(smooth))


class _Shape(NamedTuple):
    """How an expression depends on the state.

    Attributes:
        shifted: Whether it measures a species from some level, as `W - 30` does.
        sharp: Whether it applies more than arithmetic to such a measure.
        bumps: Its largest sharp parts that read one species only.
    """

    species: frozenset[str] = frozenset()
    shifted: bool = False
    sharp: bool = False
    bumps: tuple[Expr, ...] = ()


@functools.lru_cache(maxsize=128)
def bumps(smooth: Structure) -> tuple[Expr, ...]:
    """The parts of rates that may peak as one species passes a level: `exp(-(W - 30)^2)`."""
    shapes = {name: _Shape(frozenset([name])) for name in smooth.species}
    for name, expr in smooth.running.items():
        if name not in shapes:
            shapes[name] = _shape(expr, shapes)
    found = (bump for law in changing_laws(smooth) for bump in _shape(law, shapes).bumps)
    return tuple(dict.fromkeys(found))


def _shape(expr: Expr | Function, shapes: Mapping[str, _Shape]) -> _Shape:
    if not isinstance(expr, Call):
        return shapes.get(expr, _Shape()) if isinstance(expr, str) else _Shape()
    parts = [_shape(arg, shapes) for arg in expr.args]
    species = frozenset().union(*(part.species for part in parts))
    if len(species) != 1:
        return _Shape(species, bumps=tuple(bump for part in parts for bump in part.bumps))
    shifted = any(part.shifted for part in parts)
    sharp = any(part.sharp for part in parts) or (shifted and expr.op not in _ARITHMETIC)
    return _Shape(species, shifted or expr.op == "-", sharp, (expr,) if sharp else ())


def _degree(expr: Expr | Function, degrees: Mapping[str, float]) -> float:
    """The degree as a polynomial in time, or infinity if it is none."""
    if isinstance(expr, Function):
        return math.inf if any(map(degrees.get, expr.reads)) else 0.0
    if not isinstance(expr, Call):
        return degrees.get(expr, 0.0) if isinstance(expr, str) else 0.0
    parts = [_degree(arg, degrees) for arg in expr.args]
    if expr.op == "*":
        return sum(parts)
    is_linear = (
        expr.op in ("+", "-", "neg")
        or (expr.op == "/" and not parts[1])
        or (expr.op == "piecewise" and not any(parts[1::2]))
    )
    return max(parts) if is_linear or not any(parts) else math.inf
