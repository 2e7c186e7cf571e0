"""What events do to many states at once, in NumPy or JAX, by the rules of `process/events`.

A state is a row of whole numbers. What events assign, other than molecule counts, is held in
*registers*, and a row names each one's value by its place in a table. The same rows so serve for
other parameter values, and the values have derivatives.
"""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mesokin.errors import TooLargeError
from mesokin.master.condition import scope_at
from mesokin.master.space.transitions import Transitions, transitions_of
from mesokin.network.event import Event
from mesokin.network.expression import Call, Expr, holds
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure
from mesokin.process.rounding import shares
from mesokin.process.switches import on_clock, reads_clock, switches_in

Clock = Mapping[str, Any]


class Kind(enum.IntEnum):
    """Each epoch has one state for probability that is `LOST`, and one for an impossible count."""

    ORDINARY = 0
    STARTING = enum.auto()
    LOST = enum.auto()
    BROKEN = enum.auto()


class Augmented(NamedTuple):
    """States, with every field as columns of whole numbers.

    Attributes:
        registers: The place of each register's value in the table.
        held: Whether each event's condition was true when last looked at.
        pending: The events that are due and have yet to fire.
        passed: Whether the stopping condition has held, if only between two events.
        epoch: How often the clock has changed a condition.
    """

    counts: Any
    registers: Any
    held: Any
    pending: Any
    passed: Any
    kind: Any
    epoch: Any

    def joined(self, xp: ModuleType = np) -> Float[Any, "*states columns"]:
        batch = self.counts.shape[:-1]
        parts = [xp.broadcast_to(part, (*batch, part.shape[-1])) for part in self]
        return xp.concatenate(parts, axis=-1, dtype=float)


@dataclasses.dataclass(frozen=True)
class Rules:
    """The events that matter to some species, in firing order, with the assignments that matter.

    Attributes:
        written: The same events in full, for messages.
        registers: The parameters, and the species in no reaction, that they assign.
        jumps: The switches in the rates whose time depends on the state.
    """

    structure: Structure
    events: tuple[Event, ...]
    written: tuple[Event, ...]
    registers: tuple[str, ...]
    until: Expr | None
    jumps: tuple[Call, ...]

    @functools.cached_property
    def settings(self) -> tuple[tuple[int, int, Expr], ...]:
        """The event, the register and the value of each assignment to a register."""
        return tuple(
            (i, self.registers.index(target), value)
            for i, event in enumerate(self.events)
            for target, value in event.assignments
            if target in self.registers
        )

    @functools.cached_property
    def timed(self) -> tuple[bool, ...]:
        """Which events no firing of a reaction can bring about, even by way of other events.

        They fire only as an epoch starts, though that may be at a time that differs between cells.
        """
        sudden = {name for reaction in self.structure.reactions for name in reaction.changed}
        reads = [self.structure.reads([event.condition]) for event in self.events]
        for _ in self.events:
            for event, read in zip(self.events, reads, strict=True):
                sudden.update(target for target, _ in event.assignments if read & sudden)
        return tuple(read.isdisjoint(sudden) for read in reads)

    @functools.cached_property
    def switches(self) -> tuple[Call, ...]:
        """What the clock can flip in the conditions, and the `jumps`."""
        in_conditions = switches_in(self.structure, [event.condition for event in self.events])
        return on_clock(self.structure, (*in_conditions, *self.jumps))

    def split(self, rows: Float[Any, "*states columns"]) -> Augmented:
        widths = [len(self.structure.species), len(self.registers), *[len(self.events)] * 2, 1, 1]
        edges = [0, *itertools.accumulate(widths), None]
        return Augmented(*(rows[..., a:b] for a, b in itertools.pairwise(edges)))


def rules_of(
    structure: Structure, watched: Collection[str], until: Expr | None
) -> tuple[Transitions, Rules | None]:
    """The transitions and the events, if any, that the `watched` names depend on."""
    needed = structure.reads(watched)
    while (wider := _widened(structure, needed)) != needed:
        needed = wider
    written = [e for e in structure.events if any(name in needed for name, _ in e.assignments)]
    transitions = transitions_of(structure, needed)
    rates = _laws(structure, transitions)
    clocked = on_clock(structure, switches_in(structure, rates))
    state = {*structure.species, *structure.assigned}
    jumps = tuple(switch for switch in clocked if structure.reads([switch]) & state)
    if not (written or jumps):
        return transitions, None
    written.sort(key=lambda e: -e.priority if isinstance(e.priority, float) else np.inf)
    events = tuple(_trimmed(event, needed) for event in written)
    counted = {name for name, i in structure.index.items() if transitions.counted[i]}
    targets = (name for event in events for name, _ in event.assignments if name not in counted)
    rules = Rules(structure, events, tuple(written), tuple(dict.fromkeys(targets)), until, jumps)
    for event, timed, shown in zip(events, rules.timed, written, strict=True):
        if not timed and any(reads_clock(structure, value) for _, value in event.assignments):
            raise TooLargeError(
                f"the event `{shown}` assigns a value that depends on the random time of its "
                "firing, so the master equation has no end of states: use simulate, or keep= "
                "the species that do not depend on it"
            )
    return transitions, rules


def _laws(structure: Structure, transitions: Transitions) -> list[Any]:
    sizes = (burst.size for burst in transitions.bursts)
    return [*(structure.rates[j] for j in transitions.reactions), *sizes]


def _widened(structure: Structure, needed: set[str]) -> set[str]:
    """With all that the reactions and events which change the `needed` names read."""
    transitions = transitions_of(structure, needed)
    parts: list[Any] = [name for name, i in structure.index.items() if transitions.known[i]]
    parts += _laws(structure, transitions)
    for event in structure.events:
        if values := [value for name, value in event.assignments if name in needed]:
            parts += [event.condition, *values]
        # How two counts that are rounded together vary depends on the others that are.
        for group in shares(structure, event):
            names = [structure.species[i] for i in group]
            parts += names if len(needed.intersection(names)) > 1 else []
    return needed | structure.reads(parts)


def _trimmed(event: Event, needed: set[str]) -> Event:
    return Event(
        event.condition,
        {name: value for name, value in event.assignments if name in needed},
        persistent=event.persistent,
        values_at_trigger=event.values_at_trigger,
        held_before_start=event.held_before_start,
    )


def clock_at(kinetics: Kinetics, t: Any) -> Clock:
    """The time and the inputs."""
    return kinetics.at_start._replace(t=t).clock(kinetics.inputs)


class Valuation(NamedTuple):
    """What gives rows their meaning. With NumPy for `xp`, all of it must be on the host.

    Attributes:
        fixed: The molecules of the species that are not counted, and 0 for those that are.
        table: The values that registers can take, in model units.
    """

    rules: Rules
    kinetics: Kinetics
    fixed: Float[Any, " species"]
    table: Float[Any, " values"]
    xp: ModuleType

    @classmethod
    def at_start(cls, rules: Rules, kinetics: Kinetics, fixed: Any, xp: ModuleType) -> "Valuation":
        """With the first values of the registers for its table."""
        scope = scope_at(kinetics, fixed, xp)
        return cls(rules, kinetics, fixed, xp.array([scope[k] for k in rules.registers], float), xp)

    def registers(self, rows: Augmented) -> Named:
        return Named(self.rules.registers, self.table[rows.registers.astype(int)])

    def scope(self, rows: Augmented, clock: Clock) -> Scope:
        counts = rows.counts + self.fixed
        return scope_at(self.kinetics, counts, self.xp, self.registers(rows), clock)

    def columns(self, values: list[Any], rows: Augmented) -> Any:
        """Values that may be the same for all rows, side by side."""
        shape, xp = rows.counts.shape[:-1], self.xp
        columns = [x if np.shape(x) == shape else xp.broadcast_to(x, shape) for x in values]
        return xp.stack(columns, axis=-1) if columns else xp.zeros((*shape, 0), bool)

    def conditions(self, rows: Augmented, clock: Clock) -> Bool[Any, "*states events"]:
        scope = self.scope(rows, clock)
        return self.columns([holds(e.condition, scope, self.xp) for e in self.rules.events], rows)

    def look(self, rows: Augmented, clock: Clock) -> Augmented:
        """Mark the events whose condition has just turned true."""
        rules, now = self.rules, self.conditions(rows, clock)
        cancelled = ~now & np.array([not event.persistent for event in rules.events], bool)
        pending = ((rows.pending > 0) | (now & (rows.held == 0))) & ~cancelled
        passed = rows.passed > 0
        if rules.until is not None:
            passed = passed | holds(rules.until, self.scope(rows, clock), self.xp)[..., None]
        return rows._replace(held=now, pending=pending, passed=passed)

    def begin(self, rows: Augmented, before: Clock) -> Augmented:
        """The starting states with their triggers as they stood just before t = 0."""
        stated = [event.held_before_start for event in self.rules.events]
        unstated = np.array([held is None for held in stated], bool)
        held = self.xp.where(unstated, self.conditions(rows, before), np.array(stated, bool))
        held = self.xp.where(rows.kind == Kind.STARTING, held, rows.held > 0)
        return rows._replace(held=held, kind=self.xp.full_like(rows.kind, Kind.ORDINARY))

    def settled(self, rows: Augmented, clock: Clock) -> Bool[Any, "*states"]:
        """Where no trigger has changed and no event is due, so that time can pass."""
        seen = self.look(rows, clock)
        same = (seen.held == rows.held).all(axis=-1) & (seen.passed == rows.passed)[..., 0]
        return same & (rows.pending == 0).all(axis=-1) & (rows.kind[..., 0] == Kind.ORDINARY)

    def first_due(self, rows: Augmented) -> Bool[Any, "*states events"]:
        return (rows.pending > 0) & (self.xp.cumsum(rows.pending, axis=-1) == 1)

    def assigned(self, rows: Augmented, chosen: Any, clock: Clock) -> tuple[Any, Any]:
        """The molecules, before rounding, and the registers' values after the `chosen` events."""
        rules, xp, scope = self.rules, self.xp, self.scope(rows, clock)
        molecules, values = rows.counts, self.registers(rows).array
        for i, event in enumerate(rules.events):
            for target, expr in event.assignments:
                new, fires = self.columns([scope.value(expr)], rows), chosen[..., i, None]
                if target in rules.registers:
                    values = xp.where(fires & (np.array(rules.registers) == target), new, values)
                else:
                    here = np.array(rules.structure.species) == target
                    new = new * self.kinetics.molecules_per_unit
                    molecules = xp.where(fires & here, new, molecules)
        return molecules, values
