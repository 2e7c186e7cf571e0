"""A network's reactions as SBML's."""

from xml.etree.ElementTree import Element

from mesokin.formats.crn import as_name
from mesokin.formats.sbml.export.elements import flag, list_of, node, number
from mesokin.formats.sbml.export.layout import times
from mesokin.formats.sbml.export.mathml import mathml
from mesokin.formats.sbml.export.symbols import ExportedNames
from mesokin.network.expression import Call, Expr, call, names_in
from mesokin.network.reaction import Reaction
from mesokin.network.structure import Structure


def write_reactions(structure: Structure, symbols: ExportedNames) -> list[Element]:
    """One for each direction, so that a stochastic simulator finds every propensity."""
    numbered = enumerate(structure.reactions, start=1)
    return [
        _reaction(reaction, as_name(reaction.name or f"R{j}"), symbols)
        for j, reaction in numbered
        if reaction.role != "rate rule"
    ]


def _reaction(reaction: Reaction, name: str, symbols: ExportedNames) -> Element:
    ids, rate = symbols.ids.of, reaction.rate
    assert not callable(rate)
    identifier = symbols.ids.new(name)
    sides: list[list[tuple[str, Expr]]] = [[*reaction.reactants], [*reaction.products]]
    match reaction.role, rate:
        case "stoichiometry", Call("*", (count, law)):
            sides, rate = [[], [(reaction.products[0][0], count)]], law
    law = times(symbols.layout.per_level, rate)
    if reaction.mass_action:
        law = call("*", law, *(k if n == 1 else call("^", k, n) for k, n in reaction.reactants))
    left, right = ([_reference(*term, identifier, symbols) for term in side] for side in sides)
    listed = {species for side in sides for species, _ in side}
    modifiers = (k for k in names_in(law) if k in symbols.layout.places and k not in listed)
    return node(
        "reaction",
        *list_of("Reactants", left),
        *list_of("Products", right),
        *list_of(
            "Modifiers", (node("modifierSpeciesReference", species=ids[k]) for k in modifiers)
        ),
        node("kineticLaw", mathml(law, ids)),
        id=identifier,
        name=name,
        reversible=flag(reaction.net_rate),
    )


def _reference(species: str, count: Expr, reaction: str, symbols: ExportedNames) -> Element:
    ids = symbols.ids.of
    if isinstance(count, float):
        attributes = {"stoichiometry": number(count), "constant": "true"}
    else:
        name = symbols.add(f"{reaction}_{species}", count)
        attributes = {"id": ids[name], "constant": flag(symbols.is_constant(name))}
    return node("speciesReference", species=ids[species], **attributes)
