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

from mesokin.errors import ModelError, TooLargeError
from mesokin.master.condition import scope_at
from mesokin.master.space.transitions import Transitions, transitions_of
from mesokin.network.division import Division
from mesokin.network.draws import draws_in, is_draw, realised
from mesokin.network.event import Event
from mesokin.network.expression import Call, Expr, call, holds
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure
from mesokin.network.text.syntax import format_expression
from mesokin.numerics.distributions import COUNTS, Source
from mesokin.process.rounding import shares
from mesokin.process.switches import on_clock, random_names, reads_clock, switches_in

Clock = Mapping[str, Any]

# The names of the events that end and that start a cycle at rest, and the condition of the first.
BIRTH_EVENT, RESET_EVENT, NEVER = "#birth", "#reset", call(">", 0.0, 1.0)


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


class Thinned(NamedTuple):
    """An event, a species of which it keeps each molecule, and the chance of that."""

    event: int
    species: int
    kept: Expr


@dataclasses.dataclass(frozen=True)
class Rules:
    """The events that matter to some species, in firing order, with the assignments that matter.

    Attributes:
        written: The same events in full, for messages.
        registers: The parameters, and the species in no reaction, that they assign.
        jumps: The switches in the rates whose time depends on the state.
        thinned: The assignments that are left out of the events, to follow them: see `thinning`.
    """

    structure: Structure
    events: tuple[Event, ...]
    written: tuple[Event, ...]
    registers: tuple[str, ...]
    until: Expr | None
    jumps: tuple[Call, ...]
    thinned: tuple[Thinned, ...] = ()

    @functools.cached_property
    def birth(self) -> int | None:
        """The event that ends a cycle at rest."""
        return next((i for i, x in enumerate(self.written) if x.name == BIRTH_EVENT), None)

    @functools.cached_property
    def reset(self) -> Bool[np.ndarray, " registers"]:
        """The registers that are set as each cycle starts, whatever they were."""
        names = [k for e in self.written if e.name == RESET_EVENT for k, _ in e.assignments]
        return np.array([name in names for name in self.registers], bool)

    @functools.cached_property
    def draws(self) -> tuple[int, ...]:
        """How many each event has."""
        return tuple(sum(len(draws_in(x)) for _, x in e.assignments) for e in self.events)

    def fired(self, rows: Augmented, chosen: Any) -> Augmented:
        """The triggers after these events. A daughter that meets the condition divides again."""
        dividing = np.array([isinstance(event, Division) for event in self.written], bool)
        held = rows.held & ~(chosen & dividing) if dividing.any() else rows.held
        return rows._replace(held=held, pending=rows.pending & ~chosen)

    def dividing(self, rows: Augmented) -> Augmented:
        """With the `birth` due."""
        return rows._replace(pending=rows.pending + (np.arange(len(self.events)) == self.birth))

    def starting(self, counts: Any, xp: ModuleType = np) -> Float[Any, "*states columns"]:
        """The states with these counts, before the events of t = 0."""
        flags, zero, registers = (
            np.zeros(len(self.events)),
            np.zeros(1),
            np.arange(len(self.registers)),
        )
        return Augmented(counts, registers, flags, flags, zero, zero + Kind.STARTING, zero).joined(
            xp
        )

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
    _require_counted_draws(rules)
    for event, timed, shown in zip(events, rules.timed, written, strict=True):
        if not timed and any(reads_clock(structure, value) for _, value in event.assignments):
            raise TooLargeError(
                f"the event `{shown}` assigns a value that depends on the random time of its "
                "firing, so the master equation has no end of states: use simulate, or keep= "
                "the species that do not depend on it"
            )
    return transitions, _with_thinning(rules)


def with_birth(structure: Structure, rules: Rules | None) -> Rules:
    """With an event that ends each cycle, even if it changes nothing that matters."""
    rules = rules or Rules(structure, (), (), (), None, ())
    if rules.birth is not None:
        return rules
    birth = Event(NEVER, {}, name=BIRTH_EVENT)
    return dataclasses.replace(
        rules, events=(*rules.events, birth), written=(*rules.written, birth)
    )


def _require_counted_draws(rules: Rules) -> None:
    for target, value in (pair for event in rules.events for pair in event.assignments):
        for draw in draws_in(value):
            if draw.op not in COUNTS or target in rules.registers:
                raise ModelError(
                    f"an event draws {target} from `{format_expression(draw)}`, and the master "
                    "equation takes only binomial, poisson and geometric draws of a species: use "
                    "simulate"
                )


def _with_thinning(rules: Rules) -> Rules:
    """A species is thinned after all the events of an instant, so none of these may read it."""
    structure, random = rules.structure, random_names(rules.structure)

    def thins(event: Event, target: str, value: Expr) -> bool:
        own = is_draw(value) and value.op == "binomial" and value.args[0] == target
        if not own or structure.changes(kept := value.args[1]) or draws_in(kept):  # pyright: ignore[reportAttributeAccessIssue]
            return False
        return rules.until is None and random.isdisjoint(structure.reads([event.condition]))

    found = {
        (i, target): value.args[1]  # pyright: ignore[reportAttributeAccessIssue]
        for i, event in enumerate(rules.events)
        for target, value in event.assignments
        if thins(event, target, value)
    }
    # A birth comes at an instant of its own, and what it thins it has read before.
    others = (
        x for i, e in enumerate(rules.events) for x in e.assignments if (i, x[0]) not in found
    )
    conditions = (event.condition for event in rules.events)
    read = structure.reads([*conditions, *rules.jumps, *itertools.chain(*others)])
    found = {
        key: kept for key, kept in found.items() if key[1] not in read or key[0] == rules.birth
    }
    if not found:
        return rules
    events = tuple(
        _trimmed(event, {k for k, _ in event.assignments if (i, k) not in found})
        for i, event in enumerate(rules.events)
    )
    thinned = tuple(Thinned(i, structure.index[k], kept) for (i, k), kept in found.items())
    return dataclasses.replace(rules, events=events, thinned=thinned)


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

    def sources(self, rows: Augmented, event: int, clock: Clock, drawn: Any) -> list[Source]:
        """The distribution of each of an event's draws, given what the earlier ones came to."""
        found: list[Source] = []
        self._values(event, self.scope(rows, clock), drawn, found)
        return found

    def _values(self, event: int, scope: Scope, drawn: Any, sources: list[Source]) -> list[Any]:
        def drawer(_: int, source: Source) -> Any:
            sources.append(source)
            return abs(drawn[..., len(sources) - 1])

        structure, assignments = self.rules.structure, self.rules.events[event].assignments
        return [realised(structure.as_drawn(*pair), scope, drawer) for pair in assignments]

    def assigned(self, rows: Augmented, chosen: Any, clock: Clock, drawn: Any) -> tuple[Any, Any]:
        """The molecules, before rounding, and the registers' values after the `chosen` events."""
        rules, xp, scope = self.rules, self.xp, self.scope(rows, clock)
        molecules, values = rows.counts, self.registers(rows).array
        for i, event in enumerate(rules.events):
            for (target, _), value in zip(
                event.assignments, self._values(i, scope, drawn, []), strict=True
            ):
                new, fires = self.columns([value], rows), chosen[..., i, None]
                if target in rules.registers:
                    values = xp.where(fires & (np.array(rules.registers) == target), new, values)
                else:
                    here = np.array(rules.structure.species) == target
                    new = new * self.kinetics.molecules_per_unit
                    molecules = xp.where(fires & here, new, molecules)
        return molecules, values
