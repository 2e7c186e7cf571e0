"""The values of a model's compartments, parameters and species, and what each depends on."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from mesokin.errors import ModelError
from mesokin.formats.sbml.document import Element, describe
from mesokin.formats.sbml.symbols import Symbols, stoichiometry
from mesokin.network.expression import Expr, call, evaluate, names_in
from mesokin.network.limits import Extent, extent
from mesokin.network.scope import Scope
from mesokin.network.structure import in_order

# Laws are analysed with their formulas written out. Past this extent one is taken as it stands.
_ANALYSED = Extent(terms=20_000, depth=100)


class Species(NamedTuple):
    """What the file says of a species, in the network's names.

    Attributes:
        is_concentration: Whether its symbol means its amount over its compartment's size.
        reacts: Whether reactions may change it.
        conversion: The parameter that turns a reaction's extent into its amount, if there is one.
    """

    element: Element
    compartment: str
    is_concentration: bool
    reacts: bool
    conversion: str | None

    @property
    def amount(self) -> Expr:
        """The amount per unit of its value."""
        return self.compartment if self.is_concentration else 1.0


def read_species(model: Element, symbols: Symbols) -> dict[str, Species]:
    """All species, by name."""
    compartments = {c.getId(): c for c in model.getListOfCompartments()}
    found = {}
    for species in model.getListOfSpecies():
        if (inside := compartments.get(species.getCompartment())) is None:
            raise ModelError(f"{describe(species)} is in no compartment of the model")
        is_point = inside.getSpatialDimensionsAsDouble() == 0 and not inside.isSetSize()
        factor = species.getConversionFactor() or model.getConversionFactor()
        found[symbols.names[species.getId()]] = Species(
            species,
            compartment=symbols.names[inside.getId()],
            is_concentration=not (species.getHasOnlySubstanceUnits() or is_point),
            reacts=not (species.getBoundaryCondition() or species.getConstant()),
            conversion=symbols.name(factor, species) if factor else None,
        )
    return found


def declared_values(
    model: Element, symbols: Symbols, species: Mapping[str, Species]
) -> dict[str, Expr | None]:
    """The value at t = 0 of each compartment, parameter, stoichiometry and species, or None."""
    names = symbols.names
    values: dict[str, Expr | None] = {}
    for compartment in model.getListOfCompartments():
        # Models in molecule numbers often give no size, and every tool then takes 1.
        size = compartment.getSize() if compartment.isSetSize() else 1.0
        values[names[compartment.getId()]] = size
    for parameter in model.getListOfParameters():
        values[names[parameter.getId()]] = parameter.getValue() if parameter.isSetValue() else None
    values |= symbols.local_values
    values |= {name: stoichiometry(reference) for name, reference in symbols.references.items()}
    values |= {name: _initial_value(each) for name, each in species.items()}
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


def folded(expr: Expr) -> Expr:
    """`expr`, as one number if it reads no name."""
    if names_in(expr):
        return expr
    with np.errstate(all="ignore"):
        return float(evaluate(expr, {}, np))


def _initial_value(species: Species) -> Expr | None:
    element, size = species.element, species.compartment
    if element.isSetInitialAmount():
        amount = element.getInitialAmount()
        return call("/", amount, size) if amount and species.is_concentration else amount
    if element.isSetInitialConcentration():
        value = element.getInitialConcentration()
        return call("*", value, size) if value and not species.is_concentration else value
    return None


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
        self._extents: dict[str, Extent] = {}
        for name, expr in in_order(definitions).items():
            if name in formulas:
                self._reads[name] = self.reads(expr)
                self._extents[name] = extent(call("+", expr), self._extents)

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

    def can_analyse(self, expr: Expr) -> bool:
        """Whether `expr` is small enough to be taken apart with its formulas written out."""
        terms, depth = extent(expr, self._extents)
        return terms <= _ANALYSED.terms and depth <= _ANALYSED.depth
