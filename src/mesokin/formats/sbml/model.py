"""From an SBML model to a network."""

import math
from collections.abc import Iterator

from jaxtyping import ArrayLike

from mesokin.formats.sbml.contents import Contents, read_contents
from mesokin.formats.sbml.directions import Directions, Splitter
from mesokin.formats.sbml.document import parse_document
from mesokin.formats.sbml.hierarchy import flatten
from mesokin.formats.sbml.quantities import Quantities
from mesokin.formats.sbml.reactions import one_way_reactions
from mesokin.formats.sbml.units import Scale, divided, molecule_scale
from mesokin.formats.sbml.unsupported import refuse_other_languages, refuse_unsupported
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction
from mesokin.network.structure import PLAIN


def read_sbml(text: str, volume: ArrayLike | None = None) -> Network:
    """The network of an SBML document. `volume` replaces the scale that its units give."""
    document = parse_document(text)
    refuse_other_languages(document)
    flatten(document)
    model = document.getModel()
    refuse_unsupported(model)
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
    return Network(
        _reactions(found, scale, quantities),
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
        if change := step.change:  # else it only involves boundary species, and has no effect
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
