"""Events: assignments that take place when a condition turns true."""

import dataclasses
from collections.abc import Iterable, Mapping

from mesokin.errors import ModelError
from mesokin.network.expression import Expr, is_condition
from mesokin.network.text.syntax import as_expression, check_name, format_expression


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Event:
    """Assignments to species and parameters, made each time a condition turns true.

    ```python
    Event("t >= 5", {"A": 0, "k": "2 * k"})
    ```

    Args:
        condition: A comparison, or comparisons joined by `and`, `or` and `not`.
        assignments: New values in model units, which may have draws such as `binomial(P, 0.5)`.
            All are computed before any is assigned.
        delay: The time from the trigger to the firing, computed at the trigger.
        priority: Of the events that are due together, the highest fires first. Those with none
            come last, in the order written.
        persistent: Whether it still fires if its condition turns false while it waits.
        values_at_trigger: Whether the new values are computed at the trigger, not at the firing.
        held_before_start: Whether the condition counts as true just before t = 0. By default it
            is evaluated there, so `t >= 0` fires at the start and an `X > 5` that already holds
            does not.
        name: What messages call the event.
    """

    condition: Expr
    assignments: tuple[tuple[str, Expr], ...]
    delay: Expr | None
    priority: Expr | None
    persistent: bool
    values_at_trigger: bool
    held_before_start: bool | None
    name: str | None

    def __init__(
        self,
        condition: Expr,
        assignments: Mapping[str, Expr],
        *,
        delay: Expr | None = None,
        priority: Expr | None = None,
        persistent: bool = True,
        values_at_trigger: bool = False,
        held_before_start: bool | None = None,
        name: str | None = None,
    ) -> None:
        condition = as_expression(condition)
        if not is_condition(condition):
            raise ModelError(
                f"{format_expression(condition)!r} is not a condition: write one such as t >= 5"
            )
        for target in assignments:
            check_name(target)
        assign = object.__setattr__
        assign(self, "condition", condition)
        values = {k: as_expression(v, draws=True) for k, v in assignments.items()}
        assign(self, "assignments", tuple(values.items()))
        assign(self, "delay", None if delay is None else as_expression(delay))
        assign(self, "priority", None if priority is None else as_expression(priority))
        assign(self, "persistent", persistent)
        assign(self, "values_at_trigger", values_at_trigger)
        assign(self, "held_before_start", held_before_start)
        assign(self, "name", name)
        if isinstance(self.delay, float) and not self.delay >= 0:
            raise ModelError(f"the delay of `{self}` is negative or not a number")

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """All that the event reads, and the names that it assigns."""
        timing = (expr for expr in (self.delay, self.priority) if expr is not None)
        return (self.condition, *timing, *(part for pair in self.assignments for part in pair))

    def __repr__(self) -> str:
        head = [format_expression(self.condition)]
        for option, default in OPTIONS.items():
            if (value := getattr(self, option)) is not default:
                text = str(value).lower() if isinstance(value, bool) else format_expression(value)
                head.append(f"{option} = {text}")
        return f"when {', '.join(head)}: {format_assignments(self.assignments)}"


def format_assignments(assignments: Iterable[tuple[str, Expr]]) -> str:
    return ", ".join(f"{target} = {format_expression(value)}" for target, value in assignments)


# What may follow the condition in the text form, with the defaults.
OPTIONS = {
    "delay": None,
    "priority": None,
    "persistent": True,
    "values_at_trigger": False,
    "held_before_start": None,
    "name": None,
}
