"""What `rateOf` stands for."""

from collections.abc import Mapping, Sequence

from mesokin.formats.sbml.quantities import Species
from mesokin.formats.sbml.reactions import WrittenReaction
from mesokin.formats.sbml.unsupported import unsupported
from mesokin.network.expression import Expr, call


def rate_of(
    name: str,
    species: Mapping[str, Species],
    steps: Sequence[WrittenReaction],
    derivatives: Mapping[str, Expr],
    formulas: Mapping[str, Expr],
) -> Expr:
    """The time derivative of a value, between events.

    Args:
        name: The value.
        species: All species.
        steps: All reactions.
        derivatives: The rate rules.
        formulas: The assignment rules, whose derivatives SBML leaves undefined.
    """
    if name in derivatives:
        return derivatives[name]
    each = species.get(name)
    size = each.compartment if each and each.is_concentration else None
    if name in formulas or size in formulas or any(step.name == name for step in steps):
        raise unsupported("rateOf() symbols of what an assignment rule or a law sets", name)
    if each is None:
        return 0.0
    terms: list[Expr] = [
        call("*", each.conversion or 1.0, count, step.name)
        for step in steps
        if (count := step.counts.get(name))
    ]
    if size is not None and size in derivatives:
        terms.append(call("neg", call("*", name, derivatives[size])))
    return call("/", call("+", *terms), each.amount) if terms else 0.0
