"""From a network to SBML Level 3 Version 2.

The XML is written directly, because libsbml would round every number to 15 digits.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from scipy.constants import Avogadro

from mesokin.formats.crn import write_text
from mesokin.formats.sbml.export.annotation import annotate
from mesokin.formats.sbml.export.elements import flag, list_of, node, number
from mesokin.formats.sbml.export.events import write_events
from mesokin.formats.sbml.export.mathml import mathml
from mesokin.formats.sbml.export.reactions import write_reactions
from mesokin.formats.sbml.export.symbols import ExportedNames
from mesokin.network.expression import Expr
from mesokin.network.network import Network

_CORE = "http://www.sbml.org/sbml/level3/version2/core"


def write_sbml(net: Network) -> str:
    """The SBML document of a network."""
    text, symbols = write_text(net), ExportedNames(net)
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
    reacting = {name for r in reactions for name, _ in (*r.reactants, *r.products)}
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
