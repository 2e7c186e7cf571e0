"""From SBML's reactions to the irreversible reactions of a network."""

import collections
import math
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from mesokin.errors import ModelError
from mesokin.formats.sbml.bioscrape import read_delay
from mesokin.formats.sbml.directions import Directions
from mesokin.formats.sbml.document import Element, describe
from mesokin.formats.sbml.quantities import Quantities, Species, folded
from mesokin.formats.sbml.symbols import Symbols, stoichiometry
from mesokin.formats.sbml.units import divided
from mesokin.network.delayed_step import DelayedStep
from mesokin.network.expression import Call, Expr, call
from mesokin.network.reaction import MAX_ORDER, Reaction


def as_mass_action(
    law: Expr, reactants: Mapping[str, float], moving: Set[str], quantities: Quantities
) -> tuple[Expr, list[str]] | None:
    """The rate constant and the catalysts, if the law is a constant times distinct species.

    `k A A` is not: mass action would make its propensity k n (n - 1), where the file says k n².

    Args:
        law: The rate of one direction.
        reactants: The species that the reaction lists on its left.
        moving: The species that reactions may change and that nothing dilutes.
        quantities: The model's values.
    """
    if not quantities.can_analyse(law):
        return None
    above, below = _fraction(law, moving, quantities)
    species = [x for x in above if isinstance(x, str) and x in moving]
    constant = _product([x for x in above if x not in species])
    if below:
        constant = call("/", constant, _product(below))
    if (
        len(set(species)) == len(species) <= MAX_ORDER
        and all(count == 1 and name in species for name, count in reactants.items())
        and moving.isdisjoint(quantities.reads(constant))
    ):
        return constant, [name for name in species if name not in reactants]
    return None


def _fraction(
    expr: Expr, moving: Set[str], quantities: Quantities
) -> tuple[list[Expr], list[Expr]]:
    """The factors above and below the fraction bar, with formulas in species written out."""
    match expr:
        case str() if expr in quantities.formulas and not moving.isdisjoint(quantities.reads(expr)):
            return _fraction(quantities.formulas[expr], moving, quantities)
        case Call("*", args):
            parts = [_fraction(arg, moving, quantities) for arg in args]
            return [x for top, _ in parts for x in top], [x for _, low in parts for x in low]
        case Call("/", (top, bottom)):
            above, below = _fraction(top, moving, quantities)
            return above, [*below, bottom]
        case Call("^", (base, 1.0)) | Call("+", (base,)):
            return _fraction(base, moving, quantities)
    return [expr], []


def _product(factors: list[Expr]) -> Expr:
    factors = [factor for factor in factors if factor != 1.0] or [1.0]
    return call("*", *factors) if len(factors) > 1 else factors[0]


class WrittenReaction(NamedTuple):
    """A reaction as the file has it, less the species that reactions do not change.

    Attributes:
        computed: The net change of each species whose stoichiometry is not a plain number.
    """

    name: str
    reactants: dict[str, float]
    products: dict[str, float]
    computed: dict[str, Expr]
    law: Expr
    reversible: bool
    then: DelayedStep | None

    @property
    def change(self) -> dict[str, float]:
        """The net change of each species on the two sides that the step alters."""
        names = self.reactants | self.products
        change = {k: self.products.get(k, 0.0) - self.reactants.get(k, 0.0) for k in names}
        return {name: count for name, count in change.items() if count}

    @property
    def counts(self) -> dict[str, Expr]:
        """The net change of every species that the step alters."""
        return {**self.change, **self.computed}

    def converted(self, factors: Mapping[str, str]) -> "WrittenReaction":
        """The step with the change of some species multiplied by a factor."""
        scaled = {k: call("*", factors[k], n) for k, n in self.counts.items() if k in factors}
        reactants, products = (
            {name: count for name, count in side.items() if name not in scaled}
            for side in (self.reactants, self.products)
        )
        return self._replace(
            reactants=reactants, products=products, computed=self.computed | scaled
        )


def read_step(
    reaction: Element, symbols: Symbols, species: Mapping[str, Species], fixed: Mapping[str, float]
) -> WrittenReaction:
    """One reaction. `fixed` holds the stoichiometries with an id that are plain numbers."""
    counts: dict[str, list[Expr]] = collections.defaultdict(list)
    listed = (-1.0, reaction.getListOfReactants()), (1.0, reaction.getListOfProducts())
    for sign, references in listed:
        for reference in references:
            if (name := symbols.name(reference.getSpecies(), reaction)) not in species:
                raise ModelError(f"{describe(reaction)} lists {name}, which is not a species")
            if not species[name].reacts:
                continue
            count = _count(reference, reaction, symbols, fixed)
            if count is None or (isinstance(count, float) and not math.isfinite(count)):
                raise ModelError(f"{describe(reaction)} gives no stoichiometry for {name}")
            counts[name].append(count if sign > 0 else folded(call("neg", count)))
    reactants, products, computed = {}, {}, {}
    for name, terms in counts.items():
        if len(numbers := [term for term in terms if isinstance(term, float)]) < len(terms):
            computed[name] = call("+", *terms) if len(terms) > 1 else terms[0]
            continue
        for side, sign in ((reactants, -1), (products, 1)):
            if total := sum(max(sign * number, 0.0) for number in numbers):
                side[name] = total
    name, law = symbols.names[reaction.getId()], symbols.law(reaction)
    then = read_delay(reaction, symbols)
    return WrittenReaction(name, reactants, products, computed, law, reaction.getReversible(), then)


def _count(
    reference: Element, reaction: Element, symbols: Symbols, fixed: Mapping[str, float]
) -> Expr | None:
    if reference.isSetStoichiometryMath() and reference.getStoichiometryMath().isSetMath():
        return folded(symbols.math(reference.getStoichiometryMath(), reaction))
    if reference.getLevel() > 2 and reference.isSetId():
        name = symbols.names[reference.getId()]
        return fixed.get(name, name)
    return stoichiometry(reference)


def one_way_reactions(
    step: WrittenReaction,
    directions: Directions,
    extent_per_level: float,
    moving: Set[str],
    quantities: Quantities,
) -> Iterator[Reaction]:
    """A reaction for each direction of a step, with its rate in levels per time.

    `moving` holds the species that can be the factors of mass action.
    """
    ways = (
        (step.name, step.reactants, step.products, directions.forward),
        (f"{step.name}_backward", step.products, step.reactants, directions.backward),
    )
    for name, left, right, law in ways:
        if law is None:
            continue
        found = None if directions.net else as_mass_action(law, left, moving, quantities)
        # What is negative from the start is no firing rate, whatever its form and its mark.
        net = directions.net or quantities.at_start(law if found is None else found[0]) < 0
        if net or found is None:
            law = divided(law, extent_per_level)
            yield Reaction(left, right, law=law, name=name, net_rate=net, then=step.then)
        else:
            constant, catalysts = found
            sides = ([*side.items(), *catalysts] for side in (left, right))
            rate = divided(constant, extent_per_level)
            yield Reaction(*sides, rate=rate, name=name, then=step.then)
