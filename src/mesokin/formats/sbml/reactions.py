"""From SBML's reactions to the irreversible reactions of a network."""

import collections
import math
from collections.abc import Iterator, Set
from typing import NamedTuple

from mesokin.errors import ModelError
from mesokin.formats.sbml.directions import Directions
from mesokin.formats.sbml.document import Element, describe
from mesokin.formats.sbml.mass_action import as_mass_action
from mesokin.formats.sbml.quantities import Quantities
from mesokin.formats.sbml.symbols import Symbols
from mesokin.formats.sbml.units import divided
from mesokin.network.expression import Expr
from mesokin.network.reaction import Reaction


class Step(NamedTuple):
    """A reaction as the file has it, less the species that reactions do not change."""

    name: str
    reactants: dict[str, float]
    products: dict[str, float]
    law: Expr
    reversible: bool

    @property
    def change(self) -> dict[str, float]:
        """The net change of each species that the step alters."""
        names = self.reactants | self.products
        change = {k: self.products.get(k, 0.0) - self.reactants.get(k, 0.0) for k in names}
        return {name: count for name, count in change.items() if count}


def read_step(reaction: Element, symbols: Symbols, moving: Set[str]) -> Step:
    """One reaction. `moving` holds the species that reactions may change."""
    sides = collections.defaultdict(float), collections.defaultdict(float)
    listed = reaction.getListOfReactants(), reaction.getListOfProducts()
    for side, references in enumerate(listed):
        for reference in references:
            name, count = (
                symbols.name(reference.getSpecies(), reaction),
                reference.getStoichiometry(),
            )
            species = reaction.getModel().getSpecies(reference.getSpecies())
            if species is None:
                raise ModelError(f"{describe(reaction)} lists {name}, which is not a species")
            if species.getBoundaryCondition() or species.getConstant():
                continue
            if name not in moving:
                raise ModelError(f"both a rule and {describe(reaction)} change {name}")
            if not math.isfinite(count):
                raise ModelError(f"{describe(reaction)} gives no stoichiometry for {name}")
            if count:
                sides[side if count > 0 else 1 - side][name] += abs(count)
    name, law = symbols.names[reaction.getId()], symbols.law(reaction)
    return Step(name, dict(sides[0]), dict(sides[1]), law, reaction.getReversible())


def one_way_reactions(
    step: Step,
    directions: Directions,
    amount_per_level: float,
    moving: Set[str],
    quantities: Quantities,
) -> Iterator[Reaction]:
    """A reaction for each direction of a step, with its rate in levels per time."""
    ways = (
        (step.name, step.reactants, step.products, directions.forward),
        (f"{step.name}_backward", step.products, step.reactants, directions.backward),
    )
    for name, left, right, law in ways:
        if law is None:
            continue
        found = as_mass_action(law, left, moving, quantities)
        # What is negative from the start is no firing rate, whatever its form and its mark.
        net = directions.net or quantities.at_start(law if found is None else found[0]) < 0
        if net or found is None:
            yield Reaction(left, right, law=divided(law, amount_per_level), name=name, net_rate=net)
        else:
            constant, catalysts = found
            sides = ([*side.items(), *catalysts] for side in (left, right))
            yield Reaction(*sides, rate=divided(constant, amount_per_level), name=name)
