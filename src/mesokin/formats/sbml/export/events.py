"""A network's events as SBML's."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from mesokin.formats.crn import as_name
from mesokin.formats.sbml.export.elements import flag, list_of, node
from mesokin.formats.sbml.export.mathml import mathml
from mesokin.formats.sbml.export.symbols import ExportedNames
from mesokin.network.event import Event
from mesokin.network.expression import Expr, call
from mesokin.network.structure import Structure
from mesokin.process.events import exposed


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
