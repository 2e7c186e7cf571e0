"""Checks of a network's numbers, made on the host whenever they are concrete."""

import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Array

from mesokin.errors import NamedValueError
from mesokin.network.expression import names_in
from mesokin.network.functions import Function
from mesokin.network.input import Input
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure
from mesokin.numerics.tracing import is_traced


def check_values(
    structure: Structure,
    parameters: Named,
    initial: Named,
    volume: Array | None,
    inputs: Mapping[str, Input],
) -> None:
    """Refuse NaN, negative initial values and rate constants, and a volume that is not positive."""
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
        _check(structure, start)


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
