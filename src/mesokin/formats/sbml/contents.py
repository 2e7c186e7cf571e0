"""What a flat SBML model says, in the network's names and expressions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mesokin.errors import ModelError
from mesokin.formats.sbml.document import Element
from mesokin.formats.sbml.mathml import truth
from mesokin.formats.sbml.quantities import (
    Species,
    assignments,
    declared_values,
    folded,
    read_species,
)
from mesokin.formats.sbml.reactions import WrittenReaction, read_step
from mesokin.formats.sbml.symbols import Symbols
from mesokin.formats.sbml.unsupported import unsupported
from mesokin.network.event import Event
from mesokin.network.expression import Expr, call, names_in


def read_events(model: Element, symbols: Symbols) -> Iterator[Event]:
    """The events that can fire and have an effect."""
    for event in model.getListOfEvents():
        trigger = event.getTrigger()
        changes = assignments(event.getListOfEventAssignments(), symbols)
        if (condition := _optional(trigger, event, symbols)) is None or not changes:
            continue
        yield Event(
            truth(condition),
            changes,
            delay=_optional(event.getDelay(), event, symbols) or None,
            priority=_optional(event.getPriority(), event, symbols),
            persistent=trigger.getPersistent(),
            values_at_trigger=event.getUseValuesFromTriggerTime(),
            held_before_start=trigger.getInitialValue(),
            name=event.getId() or None,
        )


def _optional(part: Element | None, event: Element, symbols: Symbols) -> Expr | None:
    return folded(symbols.math(part, event)) if part is not None and part.isSetMath() else None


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


class Contents(NamedTuple):
    """A model before its units and its laws have been looked into.

    Attributes:
        species: All species, also those that rules set.
        compartments: The names of the compartments.
        values: The value at t = 0 of all that is no formula.
        formulas: Assignment rules, and the reaction rates and `rateOf` symbols that are read.
        readouts: The other reaction rates, and the stoichiometries that are plain numbers.
        derivatives: The rate rules.
    """

    species: dict[str, Species]
    compartments: list[str]
    values: dict[str, Expr]
    formulas: dict[str, Expr]
    readouts: dict[str, Expr]
    derivatives: dict[str, Expr]
    steps: list[WrittenReaction]
    events: list[Event]


def read_contents(model: Element) -> Contents:
    """Read all the mathematics, and check that it gives each value in one way."""
    symbols = Symbols(model)
    species = read_species(model, symbols)
    rules = list(model.getListOfRules())
    formulas = assignments((rule for rule in rules if rule.isAssignment()), symbols)
    derivatives = assignments((rule for rule in rules if rule.isRate()), symbols)
    declared = declared_values(model, symbols, species)
    events = list(read_events(model, symbols))
    assigned = {target for event in events for target, _ in event.assignments}

    varying = {*assigned, *derivatives}
    counts = {k: formulas.get(k, declared[k]) for k in symbols.references if k not in varying}
    counts = {name: folded(count) for name, count in counts.items() if count is not None}
    fixed = {name: count for name, count in counts.items() if isinstance(count, float)}
    steps = [read_step(r, symbols, species, fixed) for r in model.getListOfReactions()]
    _check_setters(formulas, derivatives, assigned, declared, steps)
    rates = {
        rate: rate_of(name, species, steps, derivatives, formulas)
        for name, rate in symbols.rates.items()
    }

    # A plain stoichiometry is built into its reaction, so it must not look like a parameter.
    others = {**fixed, **{step.name: step.law for step in steps}}
    formulas = {k: v for k, v in formulas.items() if k not in fixed} | rates
    values = {k: v for k, v in declared.items() if k not in formulas and k not in fixed}
    expressions = [*values.values(), *formulas.values(), *derivatives.values(), *others.values()]
    expressions += [expr for event in events for expr in event.expressions]
    expressions += [count for step in steps for count in step.computed.values()]
    expressions += [x for each in species.values() for x in (each.compartment, each.conversion)]
    read = {name for expr in expressions if expr is not None for name in names_in(expr)}
    for name, value in values.items():
        # A missing value is a fault only where something needs it.
        if value is None and (name in read or name in species or name in derivatives):
            raise ModelError(f"{name} has no value, no initial assignment and no rule")
    return Contents(
        species=species,
        compartments=[symbols.names[c.getId()] for c in model.getListOfCompartments()],
        values={name: value for name, value in values.items() if value is not None},
        formulas=formulas | {name: expr for name, expr in others.items() if name in read},
        readouts={name: expr for name, expr in others.items() if name not in read},
        derivatives=derivatives,
        steps=steps,
        events=events,
    )


def _check_setters(
    formulas: Mapping[str, Expr],
    derivatives: Mapping[str, Expr],
    assigned: set[str],
    declared: Mapping[str, Expr | None],
    steps: list[WrittenReaction],
) -> None:
    for name in formulas:
        if name in derivatives or name in assigned:
            other = "a rate rule" if name in derivatives else "an event"
            raise ModelError(f"both an assignment rule and {other} set {name}")
    for step in steps:
        if any(step.name in setters for setters in (formulas, derivatives, assigned, declared)):
            raise ModelError(f"{step.name} is a reaction, so nothing can assign to it")
        for name in (*step.reactants, *step.products, *step.computed):
            if name in formulas or name in derivatives:
                raise ModelError(f"both a rule and reaction {step.name} change {name}")
