"""From a network to SBML Level 3 Version 2.

The XML is written directly, because libsbml would round every number to 15 digits.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from scipy.constants import Avogadro

from mesokin.errors import ModelError
from mesokin.formats.crn import as_name, write_text
from mesokin.formats.sbml.export.annotation import annotate
from mesokin.formats.sbml.export.elements import flag, list_of, node, number
from mesokin.formats.sbml.export.mathml import mathml
from mesokin.formats.sbml.export.symbols import ExportedNames, times
from mesokin.network.draws import draws_in, is_draw
from mesokin.network.event import Event
from mesokin.network.expression import Call, Expr, call, names_in
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction
from mesokin.network.structure import Structure
from mesokin.process.events import exposed

_CORE = "http://www.sbml.org/sbml/level3/version2/core"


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
    sides: list[list[tuple[str, Expr]]] = [
        [*reaction.reactants],
        [*reaction.products, *reaction.bursts],
    ]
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


def write_events(structure: Structure, symbols: ExportedNames) -> Iterator[Element]:
    ids = symbols.ids.of
    for i, (event, priority) in enumerate(
        zip(structure.events, _priorities(structure), strict=True)
    ):
        trigger = node(
            "trigger",
            mathml(event.condition, ids, condition=True),
            initialValue=flag(_held_before_start(event, structure, symbols)),
            persistent=flag(event.persistent),
        )
        timing = {"delay": event.delay, "priority": priority}
        changes = (
            node("eventAssignment", mathml(value, ids), variable=ids[target])
            for target, value in event.assignments
        )
        yield node(
            "event",
            trigger,
            *(node(tag, mathml(expr, ids)) for tag, expr in timing.items() if expr is not None),
            *list_of("EventAssignments", changes),
            id=symbols.ids.new(as_name(event.name or f"event{i + 1}")),
            useValuesFromTriggerTime=flag(event.values_at_trigger),
        )


def _held_before_start(event: Event, structure: Structure, symbols: ExportedNames) -> bool:
    if event.held_before_start is not None:
        return event.held_before_start
    # Only time can turn a condition true at the very start, whatever the values are.
    timeless = structure.reads([event.condition]).isdisjoint({"t", *structure.inputs})
    return timeless or symbols.holds_before_start(event.condition)


def _priorities(structure: Structure) -> list[Expr | None]:
    """SBML leaves the order of events with no priority open, so where it matters they get one."""
    given = [event.priority for event in structure.events]
    if not exposed(structure):
        return given
    numbers = [priority for priority in given if isinstance(priority, float)]
    lowest = min(numbers, default=len(given) + 1.0)
    computed = [priority for priority in given if not isinstance(priority, float | None)]

    def below(steps: float) -> Expr:
        return call("-", call("min", lowest, *computed), steps) if computed else lowest - steps

    return [below(i + 1.0) if priority is None else priority for i, priority in enumerate(given)]


def write_sbml(net: Network) -> str:
    """The SBML document of a network."""
    text = write_text(net)
    _refuse_what_sbml_lacks(net.structure)
    symbols = ExportedNames(net)
    reactions = write_reactions(net.structure, symbols)
    unit = {} if net.structure.uncounted else _substance_unit(symbols.layout.molecules)
    definition = node("unitDefinition", *list_of("Units", [node("unit", **unit)]), id="substance")
    rules = [
        *_setters("assignmentRule", "variable", symbols.formulas, symbols),
        *_setters("rateRule", "variable", symbols.derivatives, symbols),
    ]
    model = node(
        "model",
        *list_of("UnitDefinitions", [definition] if unit else []),
        *list_of("Compartments", _compartments(symbols)),
        *list_of("Species", _species(net, symbols)),
        *list_of("Parameters", _parameters(symbols)),
        *list_of(
            "InitialAssignments", _setters("initialAssignment", "symbol", symbols.derived, symbols)
        ),
        *list_of("Rules", rules),
        *list_of("Reactions", reactions),
        *list_of("Events", write_events(net.structure, symbols)),
        **({"substanceUnits": "substance", "extentUnits": "substance"} if unit else {}),
    )
    annotate(model, text)
    document = node("sbml", model, xmlns=_CORE, level="3", version="2")
    ElementTree.indent(document)
    body = ElementTree.tostring(document, encoding="unicode")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'


def _refuse_what_sbml_lacks(structure: Structure) -> None:
    """Other tools would read a file that left these out as another model."""
    random_bursts = (r for r in structure.reactions if any(is_draw(n) for _, n in r.bursts))
    drawing = (x for x in structure.events if any(draws_in(value) for _, value in x.assignments))
    for what, places in (
        ("cell division", filter(None, [structure.division])),
        ("delayed steps", structure.steps.values()),
        ("bursts of random size", random_bursts),
        ("values that differ between cells", structure.varied),
        ("draws in an event's assignments", drawing),
    ):
        for place in places:
            raise ModelError(f"SBML cannot hold {what} (`{place}`): save the network as .crn")


def _substance_unit(molecules: float) -> dict[str, str]:
    """Moles with a prefix if that is what so many molecules are, and else a multiple of items."""
    scale = round(math.log10(molecules / Avogadro))
    if math.isclose(molecules, Avogadro * 10.0**scale, rel_tol=1e-14):
        return {"kind": "mole", "exponent": "1", "scale": str(scale), "multiplier": "1"}
    return {"kind": "item", "exponent": "1", "scale": "0", "multiplier": number(molecules)}


def _declared(tag: str, name: str, value: str, symbols: ExportedNames, **more: str) -> Element:
    """An element with its id, its name, and its start value under the attribute `value`."""
    attributes = {"id": symbols.ids.of[name]} | ({"name": name} if name in symbols.own else {})
    if name not in symbols.formulas:
        attributes[value] = number(symbols.start_value(name))
    return node(tag, **attributes, **more, constant=flag(symbols.is_constant(name)))


def _compartments(symbols: ExportedNames) -> Iterable[Element]:
    for name in symbols.compartments.values():
        yield _declared("compartment", name, "size", symbols, spatialDimensions="3")


def _species(net: Network, symbols: ExportedNames) -> Iterator[Element]:
    reactions = [r for r in net.structure.reactions if r.role != "rate rule"]
    reacting = {name for r in reactions for name in r.species}
    for name, place in symbols.layout.places.items():
        yield _declared(
            "species",
            name,
            "initialAmount" if place.is_amount else "initialConcentration",
            symbols,
            compartment=symbols.ids.of[symbols.compartments[place.size]],
            hasOnlySubstanceUnits=flag(place.is_amount),
            boundaryCondition=flag(name not in reacting),
        )


def _parameters(symbols: ExportedNames) -> Iterable[Element]:
    others = {*symbols.layout.places, *symbols.compartments.values()}
    return (_declared("parameter", k, "value", symbols) for k in symbols.own if k not in others)


def _setters(
    tag: str, target: str, definitions: Mapping[str, Expr], symbols: ExportedNames
) -> Iterator[Element]:
    for name, expr in definitions.items():
        yield node(tag, mathml(expr, symbols.ids.of), **{target: symbols.ids.of[name]})
