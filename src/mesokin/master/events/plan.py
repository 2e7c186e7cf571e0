"""The states that events add, and how to compute what they stand for. `search` makes it."""

from typing import Any

import equinox as eqx
from jaxtyping import Bool, Float, Int


class Cascades(eqx.Module):
    """For each epoch, states in which no time passes, padded with places beyond the last state.

    Attributes:
        chosen: The event that fires in each.
        registers: The places in the table that the registers then have.
        depth: The most steps to a settled state.
    """

    places: Int[Any, "epochs states"]
    chosen: Bool[Any, "epochs states events"]
    registers: Int[Any, "epochs states registers"]
    depth: int = eqx.field(static=True)


class Entries(eqx.Module):
    """For each epoch, the entries that it adds to the table of values.

    Attributes:
        places: Where each stands in the table. Padding goes to the last place.
        settings: Which of `Rules.settings` computes it.
        rows: The state in which it does.
    """

    places: Int[Any, "epochs entries"]
    settings: Int[Any, "epochs entries"]
    rows: Float[Any, "epochs entries columns"]


class EventPlan(eqx.Module):
    """The states of a `Graph` in full. Each epoch's stand together, after its LOST and BROKEN ones.

    Attributes:
        onward: The state that each one becomes in the next epoch.
        firsts: Where each epoch's states begin.
        opening: All cascades, which the start of an epoch may set off.
        sudden: Those that a reaction can set off.
        witnesses: See `epochs.Witnesses`.
        ages: For each register, the events at random times that it took to reach its value.
        uneven: The groups of counts that events do not leave whole.
        width: So many states from an epoch's first hold all but those that only open it.
        values: The length of the table.
    """

    rows: Float[Any, "states columns"]
    onward: Int[Any, " states"]
    firsts: Int[Any, " epochs"]
    opening: Cascades
    sudden: Cascades
    entries: Entries
    witnesses: Any
    ages: Float[Any, "states registers"]
    uneven: tuple = eqx.field(static=True)
    width: int = eqx.field(static=True)
    values: int = eqx.field(static=True)
