"""Which rates can change more within a step than the solver's samples of them show."""

import functools
import math
from collections.abc import Mapping

from mesokin.network.expression import Call, Expr
from mesokin.network.functions import Function
from mesokin.network.structure import Structure

# A step samples the rates at four times or more, which fixes a polynomial of this degree.
_SAFE_DEGREE = 3


@functools.lru_cache(maxsize=128)
def can_pulse(smooth: Structure, inputs: tuple[str, ...]) -> bool:
    """Whether some rate reads `t`, and is more than a ramp or a low polynomial between switches."""
    if "t" not in smooth.clocks:
        return False
    degrees = dict.fromkeys(("t", *inputs), 1.0)
    for name, expr in smooth.running.items():
        degrees[name] = _degree(expr, degrees)
    return any(_degree(smooth.rates[j], degrees) > _SAFE_DEGREE for j in smooth.varying)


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
