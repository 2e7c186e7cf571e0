"""From an SBML model to a network."""

import math
from collections.abc import Iterable, Iterator, Mapping

from jaxtyping import ArrayLike

from mesokin.errors import ModelError
from mesokin.formats.sbml.directions import Splitter
from mesokin.formats.sbml.document import Element, parse_document
from mesokin.formats.sbml.quantities import Quantities, assignments, declared_values
from mesokin.formats.sbml.reactions import Step, one_way_reactions, read_step
from mesokin.formats.sbml.symbols import Symbols
from mesokin.formats.sbml.units import molecule_scale
from mesokin.formats.sbml.unsupported import refuse_unsupported, unsupported
from mesokin.network.event import Event
from mesokin.network.expression import Expr, call, is_condition, names_in
from mesokin.network.network import Network


def read_sbml(text: str, volume: ArrayLike | None = None) -> Network:
    """The network of an SBML document. `volume` replaces the scale that its units give."""
    document = parse_document(text)
    refuse_unsupported(document)
    model = document.getModel()
    symbols = Symbols(model)
    formulas = assignments(model.getListOfRules(), symbols)
    values = {k: v for k, v in declared_values(model, symbols).items() if k not in formulas}
    events = list(_events(model, symbols))
    listed = {symbols.names[s.getId()]: s for s in model.getListOfSpecies()}
    species = {name: s for name, s in listed.items() if name not in formulas}
    if not species:
        raise ModelError("the model has no species, or only species that rules set")
    moving = {k for k, s in species.items() if not (s.getBoundaryCondition() or s.getConstant())}
    steps = [read_step(reaction, symbols, moving) for reaction in model.getListOfReactions()]

    read = _names_read(steps, events, [*values.values(), *formulas.values()])
    formulas |= {step.name: step.law for step in steps if step.name in read}
    values = _with_a_value(values, {*read, *species})
    assigned = {target for event in events for target, _ in event.assignments}
    quantities = Quantities(values, formulas, moving | assigned)
    sizes = [symbols.names[c.getId()] for c in model.getListOfCompartments()]
    for size in sizes:
        if not quantities.is_constant(size):
            raise unsupported("compartments that change size", f"compartment {size}")

    compartments = {name: symbols.names[s.getCompartment()] for name, s in species.items()}
    changes = {step.name: step.change for step in steps}
    scale = molecule_scale(species, compartments, changes, quantities, volume is not None)
    parameters = {name: value for name, value in values.items() if name not in species}
    splitter = Splitter(quantities, listed.keys(), parameters.keys() - sizes)
    reactions = []
    for step in steps:
        if change := step.change:  # else it only involves boundary species, and has no effect
            directions = splitter.split(step.law, change, step.reversible)
            per_level = scale.amount_per_level[next(iter(change))]
            reactions += one_way_reactions(step, directions, per_level, moving, quantities)
    return Network(
        reactions,
        parameters,
        {name: values[name] for name in species},
        scale.volume if volume is None else volume,
        species=species,
        formulas=formulas,
        events=events,
        units=scale.units,
    )


def _events(model: Element, symbols: Symbols) -> Iterator[Event]:
    for event in model.getListOfEvents():
        trigger = event.getTrigger()
        if trigger is None or not trigger.isSetMath():
            continue  # it never fires
        condition = symbols.math(trigger, event)
        yield Event(
            condition if is_condition(condition) else call("!=", condition, 0.0),
            assignments(event.getListOfEventAssignments(), symbols),
            held_before_start=trigger.getInitialValue(),
            name=event.getId() or None,
        )


def _names_read(steps: Iterable[Step], events: Iterable[Event], more: Iterable[Expr]) -> set[str]:
    expressions = [*more, *(step.law for step in steps)]
    for event in events:
        expressions += [event.condition, *(part for pair in event.assignments for part in pair)]
    return {name for expr in expressions for name in names_in(expr)}


def _with_a_value(values: Mapping[str, Expr], needed: set[str]) -> dict[str, Expr]:
    """Leave out what has no value, which is a fault only where something needs it."""
    missing = {k for k, value in values.items() if isinstance(value, float) and math.isnan(value)}
    for name in values:
        if name in missing and name in needed:
            raise ModelError(f"{name} has no value, no initial assignment and no rule")
    return {name: value for name, value in values.items() if name not in missing}
