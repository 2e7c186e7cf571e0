"""The states that events add, and the epochs into which the clock cuts the time course.

An epoch ends when the clock changes a condition in some state or other. Within one, what a firing
triggers depends only on the state.
"""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mesokin.master.events.rules import Rules, Valuation
from mesokin.master.events.thinning import Lines
from mesokin.network.named import Named
from mesokin.network.state import Regime, State
from mesokin.process.schedule import next_flip


class Witnesses(NamedTuple):
    """States that stand for all the ways in which an epoch's states read the clock.

    Attributes:
        distinct: For each switch, whether a state is the first to give it its value.
    """

    rows: Float[Any, "*epochs witnesses columns"]
    distinct: Bool[Any, "*epochs witnesses switches"]

    @classmethod
    def among(cls, rules: Rules, rows: Float[np.ndarray, "states columns"]) -> "Witnesses":
        names = [*rules.structure.species, *rules.registers]
        distinct = np.zeros((len(rows), len(rules.switches)), bool)
        for k, switch in enumerate(rules.switches):
            read = rules.structure.reads([switch])
            columns = [i for i, name in enumerate(names) if name in read]
            distinct[np.unique(rows[:, columns], axis=0, return_index=True)[1], k] = True
        needed = distinct.any(axis=1) | (np.arange(len(rows)) == 0)
        return cls(rows[needed], distinct[needed])

    def padded(self, size: int) -> "Witnesses":
        """With copies of the last state, for a state of zeros could make a switch of its own."""
        more = ((0, size - len(self.rows)), (0, 0))
        return Witnesses(np.pad(self.rows, more, "edge"), np.pad(self.distinct, more))

    def next_epoch(self, valuation: Valuation, since: Array, end: Array) -> tuple[Array, Array]:
        """When it starts, and a time to read its conditions at; infinity if after the `end`."""
        rules, kinetics, rows = (
            valuation.rules,
            valuation.kinetics,
            valuation.rules.split(self.rows),
        )
        values = (rows.counts + valuation.fixed) / kinetics.molecules_per_unit
        species, regime = Named(rules.structure.species, values), Regime(valuation.registers(rows))
        return next_flip(
            kinetics, State(since, species, regime), rules.switches, end, self.distinct
        )


class Cascades(eqx.Module):
    """For each epoch, states in which no time passes, padded with places beyond the last state.

    Attributes:
        chosen: The event that fires in each.
        registers: The places in the table that the registers then have.
        drawn: What that event draws, if any can. A state then has a row for each such outcome.
        depth: The most steps to a settled state.
    """

    places: Int[Any, "epochs states"]
    chosen: Bool[Any, "epochs states events"]
    registers: Int[Any, "epochs states registers"]
    drawn: Float[Any, "epochs states draws"] | None = None
    depth: int = eqx.field(static=True, kw_only=True)


class Entries(NamedTuple):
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
        ages: For each register, the events at random times that it took to reach its value.
        uneven: The groups of counts that events do not leave whole.
        width: So many states from an epoch's first hold all but those that only open it.
        values: The length of the table.
        lines: Those of each of `Rules.thinned`.
        thinning: Which of these each epoch opens with.
        births: At rest, the division of a cell in each inner state.
    """

    rows: Float[Any, "states columns"]
    onward: Int[Any, " states"]
    firsts: Int[Any, " epochs"]
    opening: Cascades
    sudden: Cascades
    entries: Entries
    witnesses: Witnesses
    ages: Float[Any, "states registers"]
    uneven: tuple = eqx.field(static=True)
    width: int = eqx.field(static=True)
    values: int = eqx.field(static=True)
    lines: tuple[Lines, ...] = ()
    thinning: Bool[Any, "epochs thinned"] | None = None
    births: Cascades | None = None
