"""The times at which the clock alone changes a condition, in some state or other.

They cut the time course into epochs. Within one, what a firing triggers depends only on the state.
"""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from mesokin.master.events.rules import Rules, Valuation
from mesokin.network.expression import Call
from mesokin.network.named import Named
from mesokin.network.state import Regime, State
from mesokin.process.schedule import next_flip
from mesokin.process.switches import on_clock, switches_in


class Witnesses(NamedTuple):
    """States that stand for all the ways in which an epoch's states read the clock.

    Attributes:
        distinct: For each switch, whether a state is the first to give it its value.
    """

    rows: Float[np.ndarray, "*epochs witnesses columns"]
    distinct: Bool[np.ndarray, "*epochs witnesses switches"]


@functools.lru_cache(maxsize=128)
def switches_of(rules: Rules) -> tuple[Call, ...]:
    """What the clock can flip in the conditions, and in the rates at a time set by the state."""
    in_conditions = switches_in(rules.structure, [event.condition for event in rules.events])
    return on_clock(rules.structure, (*in_conditions, *rules.jumps))


def witnesses_of(rules: Rules, rows: Float[np.ndarray, "states columns"]) -> Witnesses:
    names = [*rules.structure.species, *rules.registers]
    distinct = np.zeros((len(rows), len(switches_of(rules))), bool)
    for k, switch in enumerate(switches_of(rules)):
        read = rules.structure.reads([switch])
        columns = [i for i, name in enumerate(names) if name in read]
        distinct[np.unique(rows[:, columns], axis=0, return_index=True)[1], k] = True
    needed = distinct.any(axis=1) | (np.arange(len(rows)) == 0)
    return Witnesses(rows[needed], distinct[needed])


def next_epoch(
    valuation: Valuation, witnesses: Witnesses, since: Array, end: Array
) -> tuple[Array, Array]:
    """When the next epoch starts, and a time to read its conditions at; infinity if after `end`."""
    kinetics, rows = valuation.kinetics, valuation.rules.split(witnesses.rows)
    values = (rows.counts + valuation.fixed) / kinetics.molecules_per_unit
    states = State(
        since, Named(kinetics.structure.species, values), Regime(valuation.registers(rows))
    )
    return next_flip(kinetics, states, switches_of(valuation.rules), end, witnesses.distinct)
