"""Recognition of the kinetic laws that are mass action exactly."""

from collections.abc import Mapping, Set

from mesokin.formats.sbml.quantities import Quantities
from mesokin.network.expression import Call, Expr, call
from mesokin.network.reaction import MAX_ORDER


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
