"""Events: assignments that take place when a condition turns true."""

import dataclasses
from collections.abc import Mapping

from mesokin.errors import ModelError
from mesokin.network.expression import Expr, is_condition
from mesokin.network.reaction import check_name
from mesokin.network.syntax import as_expression, format_expression


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Event:
    """Assignments to species and parameters, made each time a condition turns true.

    ```python
    Event("t >= 5", {"A": 0, "k": "2 * k"})
    ```

    Args:
        condition: A comparison, or comparisons joined by `and`, `or` and `not`.
        assignments: New values in model units. All are computed before any is assigned.
        held_before_start: Whether the condition counts as true just before t = 0. By default it
            is evaluated there, so `t >= 0` fires at the start and an `X > 5` that already holds
            does not.
        name: What messages call the event.
    """

    condition: Expr
    assignments: tuple[tuple[str, Expr], ...]
    held_before_start: bool | None
    name: str | None

    def __init__(
        self,
        condition: Expr,
        assignments: Mapping[str, Expr],
        *,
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
        assign(self, "assignments", tuple((k, as_expression(v)) for k, v in assignments.items()))
        assign(self, "held_before_start", held_before_start)
        assign(self, "name", name)

    def __repr__(self) -> str:
        changes = (f"{target} = {format_expression(value)}" for target, value in self.assignments)
        return f"when {format_expression(self.condition)}: {', '.join(changes)}"
