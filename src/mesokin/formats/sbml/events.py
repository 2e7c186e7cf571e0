"""From SBML's events to those of a network."""

from collections.abc import Iterator

from mesokin.formats.sbml.document import Element
from mesokin.formats.sbml.mathml import truth
from mesokin.formats.sbml.quantities import assignments, folded
from mesokin.formats.sbml.symbols import Symbols
from mesokin.network.event import Event
from mesokin.network.expression import Expr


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
