"""Compartments and a substance unit that give each species its value and its molecule number."""

import math
from typing import NamedTuple

from mesokin.network.expression import Call, Expr, call
from mesokin.network.structure import Structure, Unit


class Place(NamedTuple):
    """The size of a species' compartment, and whether its value is an amount."""

    size: Expr
    is_amount: bool = False


class Amounts(NamedTuple):
    """How values become amounts.

    Attributes:
        places: For each name that is written as a species. The others are parameters.
        per_level: The amount that one level is, by which rates become kinetic laws.
        molecules: The molecules in one unit of amount.
    """

    places: dict[str, Place]
    per_level: Expr
    molecules: float


def layout(structure: Structure, volume: Expr) -> Amounts:
    """The network's own compartments if its units name such, and else amounts in molecules."""
    ruled = set(structure.ruled)
    counted = {k: structure.units.get(k, Unit()) for k in structure.species if k not in ruled}
    # A formula or a rule's variable that is the same as amount and as concentration is no species.
    units = counted | {
        name: unit
        for name, unit in structure.units.items()
        if not unit.amount == unit.concentration == 1 or name in structure.resized
    }
    places = {k: place for k, unit in units.items() if (place := _own_place(unit))}
    scales = [_amount_per_level(unit) for unit in counted.values()] or [1.0]
    if (
        isinstance(volume, float)
        and all(math.isclose(scale, scales[0], rel_tol=1e-14) for scale in scales)
        and all(name in places for name in (*counted, *structure.resized))
        and not any(place.size in places for place in places.values())
    ):
        return Amounts(places, scales[0], volume / scales[0])
    sizes = {name: times("volume", unit.relative_volume) for name, unit in units.items()}
    return Amounts({name: Place(size) for name, size in sizes.items()}, "volume", 1.0)


def times(factor: Expr, expr: Expr) -> Expr:
    """`factor * expr`, written as simply as it can be."""
    if isinstance(expr, Call) and expr.op == "/" and expr.args[1] == factor:
        return expr.args[0]
    return expr if factor == 1 else factor if expr == 1 else call("*", factor, expr)


def _own_place(unit: Unit) -> Place | None:
    match unit.amount, unit.concentration:
        case (str(size), 1.0) | (1.0, Call("/", (1.0, str(size)))) if size not in ("t", "volume"):
            return Place(size, is_amount=unit.amount == 1)
    return None


def _amount_per_level(unit: Unit) -> float:
    """NaN unless it is a plain number."""
    match unit.amount, unit.relative_volume:
        case float(amount), float(relative) if amount > 0 and relative > 0:
            return amount / relative
        case amount, Call("/", (top, float(bottom))) if top == amount:
            return bottom
    return 1.0 if unit.amount == unit.relative_volume else math.nan
