"""Cell division: an event that shares out the molecules and sets the age to zero."""

import copy
from collections.abc import Iterable, Mapping

from mesokin.errors import ModelError
from mesokin.network.delayed_step import as_duration
from mesokin.network.draws import is_draw
from mesokin.network.event import Event, format_assignments
from mesokin.network.expression import Expr, call
from mesokin.network.text.syntax import format_expression

AGE = "age"
# Parameters that each division assigns: when the cell was born, and any drawn length of its cycle.
BIRTH, CYCLE = "#birth", "#cycle"
AGE_FORMULA = call("-", "t", BIRTH)


class Division(Event):
    """Division of the cell, as one of a network's `events`. It gives the network the formula `age`.

    ```python
    Division(after="gamma(T, 0.2)", assignments={"G": 1})
    Division(when="L >= 2")
    ```

    A daughter gets each molecule with a chance of one half, and half of any variable that has a
    rate rule. Parameters, and species that are in no reaction, stay as they are.

    Args:
        after: The length of a cycle: an expression, or a draw that is made anew at each birth.
        when: A condition instead.
        assignments: A daughter's values, where they are not to be shared.

    Attributes:
        stated: The assignments as given. In a network, `assignments` also has the sharing.
    """

    after: Expr | None
    stated: tuple[tuple[str, Expr], ...]

    def __init__(
        self,
        *,
        after: Expr | None = None,
        when: Expr | None = None,
        assignments: Mapping[str, Expr] | None = None,
    ) -> None:
        if after is not None and when is None:
            after = as_duration(after, "a cycle")
            when = call(">=", AGE, CYCLE if is_draw(after) else after)
        elif after is not None or when is None:
            raise ModelError("a division takes either after=, a time, or when=, a condition")
        super().__init__(when, assignments or {}, held_before_start=False)
        object.__setattr__(self, "after", after)
        object.__setattr__(self, "stated", self.assignments)

    @property
    def clock(self) -> dict[str, Expr]:
        """The parameters that keep its time, as they start."""
        return {BIRTH: 0.0, CYCLE: self.after} if is_draw(self.after) else {BIRTH: 0.0}

    def sharing(self, counted: Iterable[str], halved: Iterable[str]) -> "Division":
        """With all its assignments, in a network that has these species."""
        shared = {name: call("binomial", name, 0.5) for name in counted}
        shared |= {name: call("/", name, 2.0) for name in halved}
        assignments = shared | dict(self.stated) | self.clock | {BIRTH: "t"}
        completed = copy.copy(self)
        object.__setattr__(completed, "assignments", tuple(assignments.items()))
        return completed

    def __repr__(self) -> str:
        timed = self.after is not None
        cause = format_expression(self.condition if self.after is None else self.after)
        head = f"divide {'after' if timed else 'when'} {cause}"
        return f"{head}: {format_assignments(self.stated)}" if self.stated else head
