"""Checks of a network's numbers."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from mesokin.errors import ModelError, NamedValueError
from mesokin.network.draws import draws_in, source_of
from mesokin.network.expression import Expr, names_in
from mesokin.network.functions import Function
from mesokin.network.input import Input
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure
from mesokin.network.text.syntax import format_expression
from mesokin.numerics.distributions import Uniform
from mesokin.numerics.tracing import is_traced


def check_values(
    structure: Structure,
    parameters: Named,
    initial: Named,
    volume: Array | None,
    inputs: Mapping[str, Input],
) -> None:
    """Refuse NaN, and the initial values, rate constants, volumes and draws that cannot be."""
    if is_traced(parameters, initial, volume, inputs):
        return
    known: dict[str, np.float64] = {"t": np.float64(0.0)}
    for named in (parameters, initial):
        known |= zip(named, np.asarray(named.array, float), strict=True)
    known |= {name: course.initial_value() for name, course in inputs.items()}
    if volume is not None:
        known["volume"] = np.float64(volume)
    start = Scope([known], {**structure.derived, **structure.formulas}, xp=np)
    with np.errstate(all="ignore"):
        for expr, holds, complaint in demands(structure, start):
            if not holds:
                values = ", ".join(f"{name} = {start[name]:g}" for name in names_in(expr))
                message = f"{complaint} ({values})" if values else complaint
                raise NamedValueError(names_in(expr)[0], message) if values else ModelError(message)
        _check(structure, start)


class Demand(NamedTuple):
    """An expression, whether its value is one that it may have, and what to say if not."""

    expr: Expr
    holds: Any
    complaint: str


def demands(structure: Structure, start: Scope) -> Iterator[Demand]:
    """What draws, delays and cycles must meet at the start, on the host or traced."""
    assigned = (value for event in structure.events for _, value in event.assignments)
    exprs = (*structure.sizes, *structure.varied.values(), *assigned)
    for draw in dict.fromkeys(draw for expr in exprs for draw in draws_in(expr)):
        # What reads the state is judged when it is drawn.
        fixed = [1.0 if structure.changes(arg) else arg for arg in draw.args]
        if draw.op != "uniform" or not structure.changes(draw):
            complaint = f"`{format_expression(draw)}` is no distribution: {_RANGES[draw.op]}"
            yield Demand(draw, source_of(draw._replace(args=tuple(fixed)), start).valid, complaint)
    for step in structure.steps.values():
        complaint = f"the delay of `{step}` is negative or not finite"
        yield Demand(step.after, _is_duration(step.after, start), complaint)
    if structure.division and (after := structure.division.after) is not None:
        holds = _is_duration(after, start) & (start.value(after) > 0)
        yield Demand(after, holds, f"the cycle of `{structure.division}` must be positive")


_RANGES = {
    **dict.fromkeys(("geometric", "poisson"), "the mean must not be negative"),
    **dict.fromkeys(("gamma", "lognormal"), "the mean and the CV must not be negative"),
    "binomial": "n must not be negative, and p must be from 0 to 1",
    "normal": "the standard deviation must not be negative",
    "uniform": "the lower end comes first",
}


def _is_duration(expr: Expr, start: Scope) -> Any:
    source = source_of(expr, start)
    least = source.low if isinstance(source, Uniform) else source.mean
    return (least >= 0) & (source.mean < math.inf)


def _check(structure: Structure, start: Scope) -> None:
    for name in structure.constants:
        if math.isnan(start[name]):
            raise NamedValueError(name, f"the value of {name} is not a number")
    if not 0 < start["volume"] < math.inf:
        raise NamedValueError("volume", f"the volume must be positive, not {start['volume']}")
    for name, signed in zip(structure.species, structure.signed, strict=True):
        if not 0 <= (abs(start[name]) if signed else start[name]) < math.inf:
            message = f"the initial value of {name} must be finite and not negative"
            raise NamedValueError(name, f"{message}, not {start[name]}")
    signed = (j for j, reaction in enumerate(structure.reactions) if reaction.net_rate)
    exempt = {*structure.varying, *signed}
    fixed = {rate: j for j, rate in enumerate(structure.rates) if j not in exempt}
    for rate, j in fixed.items():
        if not isinstance(rate, Function) and not 0 <= (value := start.value(rate)) < math.inf:
            reaction = structure.reactions[j]
            message = f"the rate constant of `{reaction}` is negative or not finite ({value:g})"
            raise NamedValueError(names_in(rate)[0], message)
