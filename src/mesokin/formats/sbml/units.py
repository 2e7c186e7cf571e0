"""How many molecules the values of a model stand for."""

import collections
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import libsbml
import numpy as np

from mesokin.errors import ModelError
from mesokin.formats.sbml.document import Element, describe
from mesokin.formats.sbml.quantities import Quantities, Species
from mesokin.network.expression import Expr, call
from mesokin.network.structure import Unit

AVOGADRO = 6.02214076e23
_MOLECULES = {"mole": AVOGADRO, "avogadro": AVOGADRO, "item": 1.0, "dimensionless": 1.0}
# Values of Avogadro's number that have been in use, from 6.02e23 to 6.023e23, agree to this.
_SAME_AVOGADRO = 1e-3


class Scale(NamedTuple):
    """The link between a model's amounts and the network's levels.

    Attributes:
        volume: Molecules per level, which is per unit of value for the reference species.
        extent_per_level: For each species. Kinetic laws are in extent per time, so this is what
            they are divided by.
        units: The unit of each species.
        multipliers: The conversion factor of each species for which it is no change of unit, and
            so changes the number of molecules that a firing makes.
        fault: Why the file's units give no molecule numbers, if they do not.
    """

    volume: float
    extent_per_level: dict[str, float]
    units: dict[str, Unit]
    multipliers: dict[str, str]
    fault: str | None


def molecule_scale(
    model: Element,
    species: Mapping[str, Species],
    changes: Mapping[str, Collection[str]],
    quantities: Quantities,
) -> Scale:
    """Take as the reference the size and substance unit that most reacting species share.

    Args:
        model: The model.
        species: The species, by name.
        changes: The species that each reaction changes.
        quantities: The model's values.
    """
    changed = {name for names in changes.values() for name in names}
    substances = {name: _substance_unit(model, each.element) for name, each in species.items()}
    per_unit = {unit: _molecules(model, unit) for unit in set(substances.values())}
    molecules = {name: per_unit[unit] for name, unit in substances.items()}
    extents: dict[str, Expr] = {name: each.amount for name, each in species.items()}
    per_extent = _molecules(model, model.getExtentUnits() or model.getSubstanceUnits() or "item")
    multipliers = {}
    for name, each in species.items():
        if (factor := each.conversion) is None or name not in changed:
            continue
        if _converts_units(factor, molecules[name], per_extent, quantities):
            extents[name], molecules[name] = call("/", each.amount, factor), per_extent
        else:
            multipliers[name] = factor
    if fault := _unit_fault(species, substances, molecules, changes):
        molecules = dict.fromkeys(species, 1.0)

    counted = [name for name in species if 0 < molecules[name] < math.inf]
    sizes = {name: quantities.at_start(extent) for name, extent in extents.items()}
    for name, each in species.items():
        if not 0 < sizes[name] < math.inf:
            raise ModelError(
                f"the size of compartment {each.compartment} must be positive, "
                f"not {quantities.at_start(each.compartment):g}"
            )
    reacting = [name for name in counted if name in changed] or counted
    classes = collections.Counter((sizes[name], molecules[name]) for name in reacting)
    size, per_amount = classes.most_common(1)[0][0] if classes else (1.0, 1.0)
    # A fixed species in grams, say, has no bearing on noise, and any scale will do for it.
    per_level = dict.fromkeys(species, size) | {
        name: size * (per_amount / molecules[name]) for name in counted
    }
    units = {
        name: Unit(
            relative_volume=divided(extents[name], per_level[name]),
            amount=each.amount,
            concentration=1.0 if each.is_concentration else call("/", 1.0, each.compartment),
        )
        for name, each in species.items()
    }
    # The constant can also be in the size: in 1.66e-15 litres, one nanomolar is one molecule.
    in_moles = math.isclose(math.remainder(math.log10(per_amount / AVOGADRO), 1), 0, abs_tol=1e-9)
    volume = _as_meant(size * per_amount) if in_moles else size * per_amount
    return Scale(volume, per_level, units, multipliers, fault)


def divided(expr: Expr, divisor: float) -> Expr:
    """`expr / divisor`, written as simply as it can be."""
    if isinstance(expr, float):
        return expr / divisor
    return expr if divisor == 1 else call("/", expr, divisor)


def _converts_units(
    factor: str, per_amount: float, per_extent: float, quantities: Quantities
) -> bool:
    """Whether one molecule of extent, times this factor, is one molecule of the species."""
    value = quantities.at_start(factor)
    if not (quantities.is_constant(factor) and 0 < value * per_extent < math.inf):
        return False
    grams = math.isnan(per_amount)  # which convert by any factor
    return grams or math.isclose(value * per_amount, per_extent, rel_tol=_SAME_AVOGADRO)


def _substance_unit(model: Element, species: Element) -> str:
    if model.getLevel() < 3:
        return species.getSubstanceUnits() or "substance"
    return species.getSubstanceUnits() or model.getSubstanceUnits() or "item"


def _molecules(model: Element, name: str) -> float:
    """Molecules per unit of substance, or NaN for a unit such as the gram."""
    if (definition := model.getUnitDefinition(name)) is None:
        is_default = name == "substance" and model.getLevel() < 3
        return AVOGADRO if is_default else _MOLECULES.get(name, math.nan)
    # Kinds may cancel, as the litre does in micromolar times litre.
    powers: dict[str, float] = collections.defaultdict(float)
    factors = []
    for unit in definition.getListOfUnits():
        kind, power = libsbml.UnitKind_toString(unit.getKind()), unit.getExponentAsDouble()
        factor = unit.getMultiplier() * float(f"1e{unit.getScale()}") * _MOLECULES.get(kind, 1.0)
        factors.append((factor, power))
        powers["count" if kind in ("mole", "item") else kind] += power
    dimensions = {k: p for k, p in powers.items() if p and k not in _MOLECULES}
    if dimensions not in ({}, {"count": 1}):
        return math.nan
    with np.errstate(all="ignore"):
        molecules = float(math.prod(np.power(factor, power) for factor, power in factors))
    in_moles = any(unit.isMole() or unit.isAvogadro() for unit in definition.getListOfUnits())
    return _as_meant(molecules) if in_moles else molecules


def _as_meant(molecules: float) -> float:
    """A power of ten, if that is what a number of moles comes to with another year's constant.

    SimBiology, for one, writes a molecule as 1.66053872801495e-24 mole.
    """
    if not 0 < molecules < math.inf:
        return molecules
    power = float(f"1e{round(math.log10(molecules))}")
    return power if math.isclose(molecules, power, rel_tol=_SAME_AVOGADRO) else molecules


def _unit_fault(
    species: Mapping[str, Species],
    substances: Mapping[str, str],
    molecules: Mapping[str, float],
    changes: Mapping[str, Collection[str]],
) -> str | None:
    for reaction, names in changes.items():
        for name in names:
            if not 0 < molecules[name] < math.inf:
                where = describe(species[name].element)
                return f"the unit {substances[name]} of {where} counts no molecules"
        # SBML converts nothing between the two sides, so a firing would not be whole molecules.
        factors = [molecules[name] for name in names]
        if factors and not math.isclose(min(factors), max(factors)):
            return f"reaction {reaction} changes species that have different substance units"
    return None
