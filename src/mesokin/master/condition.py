"""Conditions on species, read at many states at once."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mesokin.errors import ModelError, unknown_name
from mesokin.network.expression import Expr, holds, is_condition, names_in
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure
from mesokin.network.text.syntax import as_expression, format_expression
from mesokin.process.switches import reads_clock

Counts = Float[Any, "*states species"]


def parse_condition(structure: Structure, text: Expr) -> Expr:
    """A condition in which every name is the network's."""
    if not isinstance(text, str | tuple):
        raise ModelError(f'a condition is text such as "P >= 80", not {text!r}')
    condition = as_expression(text)
    if not is_condition(condition):
        shown = repr(format_expression(condition))
        raise ModelError(f'{shown} is not a condition: write one such as "P >= 80"')
    known = {*structure.species, *structure.constants, *structure.running, *structure.inputs}
    for name in names_in(condition):
        if name not in {*known, "t", "volume"}:
            raise unknown_name(name, known)
    return condition


def as_condition(structure: Structure, text: Expr) -> Expr:
    """A condition at which paths can stop: it reads species and does not read the clock."""
    condition = parse_condition(structure, text)
    shown = repr(format_expression(condition))
    if reads_clock(structure, condition):
        raise ModelError(f"{shown} depends on time: the condition must be one on species alone")
    if structure.reads([condition]).isdisjoint(structure.species):
        raise ModelError(f"{shown} names no species")
    return condition


def scope_at(
    kinetics: Kinetics, counts: Counts, xp: ModuleType, *others: Mapping[str, Any]
) -> Scope:
    """All names at these molecule counts, and those in `others`.

    Unlike `Kinetics.scope` it works in NumPy too, for which `kinetics` must be on the host.
    """
    structure = kinetics.structure
    species = Named(structure.species, counts / kinetics.molecules_per_unit)
    sources = (*others, species, {"volume": kinetics.volume}, kinetics.constants)
    return Scope(sources, structure.running, xp=xp)


def satisfied(
    condition: Expr | None, kinetics: Kinetics, counts: Counts, xp: ModuleType = jnp
) -> Bool[Array, "*states"]:
    """Where the condition holds. None holds nowhere."""
    if condition is None:
        return xp.zeros(counts.shape[:-1], bool)
    return holds(condition, scope_at(kinetics, counts, xp), xp)
