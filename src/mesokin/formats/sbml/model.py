"""From an SBML model to a network."""

import graphlib
import math
from collections.abc import Iterator

import libsbml
from jaxtyping import ArrayLike

from mesokin.errors import ModelError
from mesokin.formats.sbml.bioscrape import count_as_bioscrape, refuse_other_meanings
from mesokin.formats.sbml.contents import Contents, read_contents
from mesokin.formats.sbml.directions import Directions, Splitter
from mesokin.formats.sbml.document import Element, describe, parse_document, raise_first_error
from mesokin.formats.sbml.quantities import Quantities
from mesokin.formats.sbml.reactions import one_way_reactions
from mesokin.formats.sbml.units import Scale, divided, molecule_scale
from mesokin.formats.sbml.unsupported import refuse_other_languages, refuse_unsupported, unsupported
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction
from mesokin.network.structure import PLAIN

# Submodels of submodels can double a model at each level.
MAX_FLAT_ELEMENTS = 200_000
MAX_SUBMODELS = 2_000
MAX_LEVELS = 30


def flatten(document: Element) -> None:
    """Write out each submodel in place. Its element `x` gets the id `submodel__x`."""
    if (plugin := document.getPlugin("comp")) is None:
        return
    # This comes first, because libsbml would open whatever file the definition names.
    for external in plugin.getListOfExternalModelDefinitions():
        raise unsupported("submodels in other files", f"{describe(external)}: flatten it first")
    _check_size(document.getModel(), {m.getId(): m for m in plugin.getListOfModelDefinitions()})
    options = libsbml.ConversionProperties()
    options.addOption("flatten comp", True)
    # Faults in units or style are common, and have no bearing on the flat model.
    for check in ("UNITS_CONSISTENCY", "SBO_CONSISTENCY", "MODELING_PRACTICE"):
        document.setConsistencyChecksForConversion(getattr(libsbml, f"LIBSBML_CAT_{check}"), False)
    if document.convert(options) != libsbml.LIBSBML_OPERATION_SUCCESS:
        raise_first_error(document)
        raise ModelError("its submodels cannot be flattened")


def _check_size(main: Element, definitions: dict[str, Element]) -> None:
    models = definitions | {main.getId(): main}
    parts = {
        key: [sub.getModelRef() for sub in model.getPlugin("comp").getListOfSubmodels()]
        for key, model in models.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(parts).static_order())
    except graphlib.CycleError as error:
        raise ModelError(f"a model contains itself: {' -> '.join(error.args[1])}") from None
    elements, submodels, levels = {}, {}, {}
    for key in order:
        if key not in models:
            raise ModelError(f"a submodel refers to the model {key}, which is not in the file")
        own = models[key].getListOfAllElements().getSize()
        elements[key] = own + sum(elements[part] for part in parts[key])
        submodels[key] = sum(1 + submodels[part] for part in parts[key])
        levels[key] = max((1 + levels[part] for part in parts[key]), default=0)
        for count, most, what in (
            (levels[key], MAX_LEVELS, "levels of submodels"),
            (submodels[key], MAX_SUBMODELS, "submodels"),
            (elements[key], MAX_FLAT_ELEMENTS, "elements"),
        ):
            if parts[key] and count > most:
                raise ModelError(f"the model {key} flattens to more than {most:,} {what}")


def read_sbml(text: str, volume: ArrayLike | None = None) -> Network:
    """The network of an SBML document. `volume` replaces the scale that its units give."""
    return network_of(flat_document(text), volume)


def flat_document(text: str) -> Element:
    document = parse_document(text)
    refuse_other_languages(document)
    flatten(document)
    return document


def network_of(document: Element, volume: ArrayLike | None = None) -> Network:
    model = document.getModel()
    refuse_unsupported(model)
    count_as_bioscrape(model)
    found = read_contents(model)

    changing = {name for name, each in found.species.items() if each.reacts}
    changing |= {*found.derivatives, *(k for event in found.events for k, _ in event.assignments)}
    quantities = Quantities(found.values, found.formulas, changing)
    changes = {step.name: step.counts for step in found.steps}
    scale = molecule_scale(model, found.species, changes, quantities)

    states = dict.fromkeys(k for k in (*found.species, *found.derivatives) if k in found.values)
    parameters = {name: value for name, value in found.values.items() if name not in states}
    # SBML allows a constant that is not a number. A parameter may not be one, but a formula may.
    undefined = [k for k in parameters if k not in changing and math.isnan(quantities.at_start(k))]
    formulas = found.formulas | dict.fromkeys(undefined, math.nan)
    reactions = list(_reactions(found, scale, quantities))
    refuse_other_meanings(reactions)
    return Network(
        reactions,
        {name: value for name, value in parameters.items() if name not in formulas},
        {name: found.values[name] for name in states},
        scale.volume if volume is None else volume,
        species=states,
        formulas=formulas,
        events=found.events,
        units={name: scale.units.get(name, PLAIN) for name in (*states, *formulas)},
        readouts=found.readouts,
        uncounted=scale.fault if volume is None else None,
    )


def _reactions(found: Contents, scale: Scale, quantities: Quantities) -> Iterator[Reaction]:
    species = found.species
    rate_constants = found.values.keys() - species.keys() - {*found.compartments}
    splitter = Splitter(quantities, species.keys(), rate_constants)
    stated = [name for name in species if name in found.values and name not in found.derivatives]
    factors = {k for k in stated if species[k].reacts and quantities.is_constant(species[k].amount)}
    negative = {name for name in stated if quantities.at_start(name) < 0}
    for step in found.steps:
        step = step.converted(scale.multipliers)
        if step.then is not None:  # Its law is a propensity, in molecules.
            yield from one_way_reactions(step, Directions(step.law), 1.0, factors, quantities)
        elif change := step.change:  # else it only involves boundary species, and has no effect
            directions = Directions(step.law, net=True)
            if negative.isdisjoint(change):
                directions = splitter.split(step.law, change, step.reversible)
            per_level = scale.extent_per_level[next(iter(change))]
            yield from one_way_reactions(step, directions, per_level, factors, quantities)
        for name, count in step.computed.items():
            law = divided(step.law, scale.extent_per_level[name])
            yield Reaction.computed_stoichiometry(name, count, law, name=step.name)
    reacting = {name for step in found.steps for name in step.counts}
    # Only what a net rate changes may be negative, so one that stands still gets a net rate of 0.
    for name in (name for name in stated if name in negative and name not in reacting):
        yield Reaction((), [name], law=0.0, name=f"{name}_is_negative", net_rate=True)
    for name, derivative in found.derivatives.items():
        yield Reaction.rate_rule(name, derivative)
