"""The values of a model's compartments, parameters and species, and what each depends on."""

import graphlib
import math
from collections.abc import Iterable, Mapping

import numpy as np

from mesokin.errors import ModelError
from mesokin.formats.sbml.document import Element, describe
from mesokin.formats.sbml.symbols import Symbols
from mesokin.network.expression import Expr, call, names_in
from mesokin.network.scope import Scope


def is_concentration(species: Element) -> bool:
    """Whether the symbol of a species means its amount over its compartment's size."""
    compartment = species.getModel().getCompartment(species.getCompartment())
    if compartment is None:
        raise ModelError(f"{describe(species)} is in no compartment of the model")
    is_point = compartment.getSpatialDimensionsAsDouble() == 0 and not compartment.isSetSize()
    return not (species.getHasOnlySubstanceUnits() or is_point)


def declared_values(model: Element, symbols: Symbols) -> dict[str, Expr]:
    """The value at t = 0 of every compartment, parameter and species. NaN where there is none."""
    names = symbols.names
    values: dict[str, Expr] = {}
    for compartment in model.getListOfCompartments():
        # Models in molecule numbers often give no size, and every tool then takes 1.
        values[names[compartment.getId()]] = (
            compartment.getSize() if compartment.isSetSize() else 1.0
        )
    for parameter in model.getListOfParameters():
        value = parameter.getValue() if parameter.isSetValue() else math.nan
        values[names[parameter.getId()]] = value
    values |= symbols.local_values
    for species in model.getListOfSpecies():
        size = symbols.name(species.getCompartment(), species)
        values[names[species.getId()]] = _initial_value(species, size)
    return values | assignments(model.getListOfInitialAssignments(), symbols)


def assignments(elements: Iterable[Element], symbols: Symbols) -> dict[str, Expr]:
    """The mathematics of rules or assignments, by target. One with none has no effect."""
    found = {}
    for element in elements:
        if element.isSetMath():
            target = symbols.name(element.getId(), element)
            if target in found:
                raise ModelError(f"there is more than one {describe(element)}")
            found[target] = symbols.math(element)
    return found


def _initial_value(species: Element, size: str) -> Expr:
    if species.isSetInitialAmount():
        amount = species.getInitialAmount()
        return call("/", amount, size) if amount and is_concentration(species) else amount
    if species.isSetInitialConcentration():
        value = species.getInitialConcentration()
        return call("*", value, size) if value and not is_concentration(species) else value
    return math.nan


class Quantities:
    """What is known about a model's expressions before any run.

    Args:
        values: The value at t = 0 of each name that is no formula.
        formulas: The running formulas.
        changing: The names whose value can change along a run, other than the time.
    """

    def __init__(
        self, values: Mapping[str, Expr], formulas: Mapping[str, Expr], changing: Iterable[str]
    ) -> None:
        self.formulas = formulas
        self._changing = frozenset({"t", *changing})
        definitions = {**values, **formulas}
        self._start = Scope([{"t": np.float64(0.0)}], definitions, xp=np)
        self._reads: dict[str, set[str]] = {}
        graph = {name: names_in(expr) for name, expr in definitions.items()}
        try:
            order = list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            raise ModelError(f"circular definition: {' -> '.join(error.args[1])}") from None
        for name in order:
            if name in formulas:
                self._reads[name] = self.reads(formulas[name])

    def at_start(self, expr: Expr) -> float:
        """The value at t = 0."""
        with np.errstate(all="ignore"):
            return float(self._start.value(expr))

    def reads(self, expr: Expr) -> set[str]:
        """The names other than formulas that `expr` reads, directly or through formulas."""
        return {leaf for name in names_in(expr) for leaf in self._reads.get(name, (name,))}

    def is_constant(self, expr: Expr) -> bool:
        """Whether `expr` keeps its value along a run."""
        return self._changing.isdisjoint(self.reads(expr))
