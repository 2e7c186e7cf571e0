"""How many molecules the values of a model stand for."""

import collections
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import libsbml

from mesokin.errors import ModelError
from mesokin.formats.sbml.document import Element, describe
from mesokin.formats.sbml.quantities import Quantities, is_concentration
from mesokin.network.expression import Expr, call
from mesokin.network.structure import Unit

AVOGADRO = 6.02214076e23
_MOLECULES = {"mole": AVOGADRO, "avogadro": AVOGADRO, "item": 1.0, "dimensionless": 1.0}


class Scale(NamedTuple):
    """The link between a model's amounts and the network's levels.

    Attributes:
        volume: Molecules per level, which is per unit of value for the reference species.
        amount_per_level: For each species, in its own substance unit. Kinetic laws are in amount
            per time, so this is what they are divided by.
        units: The unit of each species.
    """

    volume: float
    amount_per_level: dict[str, float]
    units: dict[str, Unit]


def molecule_scale(
    species: Mapping[str, Element],
    compartments: Mapping[str, str],
    changes: Mapping[str, Collection[str]],
    quantities: Quantities,
    volume_given: bool,
) -> Scale:
    """Take as the reference the size and substance unit that most reacting species share.

    Args:
        species: The species, by name.
        compartments: The name of the compartment of each.
        changes: The species that each reaction changes.
        quantities: The model's values.
        volume_given: Whether the user says how many molecules a unit is.
    """
    amounts: dict[str, Expr] = {
        name: compartments[name] if is_concentration(s) else 1.0 for name, s in species.items()
    }
    sizes = {name: _size(amount, quantities) for name, amount in amounts.items()}
    molecules = {name: _molecules_per_amount(s) for name, s in species.items()}
    if fault := _unit_fault(species, molecules, changes):
        if not volume_given:
            raise ModelError(f"{fault}: give the number of molecules per unit as volume=")
        molecules = dict.fromkeys(species, 1.0)
    changed = {name for names in changes.values() for name in names}
    reacting = [name for name in species if name in changed] or list(species)
    size, per_amount = _commonest([(sizes[name], molecules[name]) for name in reacting])
    per_level = {name: size * (per_amount / molecules[name]) for name in species}
    units = {
        name: Unit(
            relative_volume=divided(amount, per_level[name]),
            amount=amount,
            concentration=call("/", 1.0, compartments[name]) if amount == 1.0 else 1.0,
        )
        for name, amount in amounts.items()
    }
    return Scale(size * per_amount, per_level, units)


def divided(expr: Expr, divisor: float) -> Expr:
    """`expr / divisor`, written as simply as it can be."""
    if isinstance(expr, float):
        return expr / divisor
    return expr if divisor == 1 else call("/", expr, divisor)


def _commonest(classes: Sequence[tuple[float, float]]) -> tuple[float, float]:
    return collections.Counter(classes).most_common(1)[0][0]


def _size(amount: Expr, quantities: Quantities) -> float:
    if not 0 < (size := quantities.at_start(amount)) < math.inf:
        raise ModelError(f"the size of compartment {amount} must be positive, not {size:g}")
    return size


def _substance_unit(species: Element) -> str:
    model = species.getModel()
    if model.getLevel() < 3:
        return species.getSubstanceUnits() or "substance"
    return species.getSubstanceUnits() or model.getSubstanceUnits() or "item"


def _molecules_per_amount(species: Element) -> float:
    """Molecules per substance unit, or NaN for a unit such as the gram."""
    name = _substance_unit(species)
    if (definition := species.getModel().getUnitDefinition(name)) is None:
        is_default = name == "substance" and species.getLevel() < 3
        return AVOGADRO if is_default else _MOLECULES.get(name, math.nan)
    molecules = 1.0
    for unit in definition.getListOfUnits():
        base = _MOLECULES.get(libsbml.UnitKind_toString(unit.getKind()), math.nan)
        factor = unit.getMultiplier() * float(f"1e{unit.getScale()}") * base
        molecules *= factor if unit.getExponentAsDouble() == 1 else math.nan
    return molecules


def _unit_fault(
    species: Mapping[str, Element],
    molecules: Mapping[str, float],
    changes: Mapping[str, Collection[str]],
) -> str | None:
    """Why the file's units give no molecule numbers, if they do not."""
    for name, element in species.items():
        if not 0 < molecules[name] < math.inf:
            return f"the unit {_substance_unit(element)} of {describe(element)} counts no molecules"
    for reaction, names in changes.items():
        # SBML converts nothing between the two sides, so a firing would not be whole molecules.
        factors = [molecules[name] for name in names]
        if factors and not math.isclose(min(factors), max(factors)):
            return f"reaction {reaction} changes species that have different substance units"
    return None
