"""The states that firings and events reach, found on the host, one epoch after another."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mesokin.errors import SolveError, TooLargeError
from mesokin.master.events.epochs import Witnesses, next_epoch, switches_of, witnesses_of
from mesokin.master.events.plan import Cascades, Entries, EventPlan
from mesokin.master.events.rounding import Group, groups_of, is_whole, outcomes
from mesokin.master.events.rules import (
    BEFORE_START,
    BROKEN,
    LOST,
    STARTING,
    Augmented,
    Rules,
    Valuation,
    clock_at,
    first_values,
)
from mesokin.master.space.graph import (
    ALTERNATIVES,
    Counts,
    Graph,
    connect,
    keys_of,
    padded_size,
    places_of,
    reach,
    require_within,
)
from mesokin.master.space.transitions import Transitions
from mesokin.network.kinetics import Kinetics
from mesokin.numerics.compiled import filter_jit
from mesokin.process.events import MOST_AT_ONCE, exposed
from mesokin.process.status import Status

Table = Float[np.ndarray, "states columns"]

_MOST_EPOCHS = 4096
_LEAST_ROOM = 16


class Epoch(NamedTuple):
    """One epoch's states, and its share of each field of a `EventPlan`."""

    rows: Table
    inner: np.ndarray
    opening: tuple[Table, int]
    sudden: tuple[Table, int]
    entries: list[tuple[int, int, np.ndarray]]
    width: int


class EventSearch:
    """The table of values and the clock, as far as the search has come.

    Two values that are equal here, such as a parameter's first value and a number assigned to it,
    may differ for other parameter values. So each is also computed in a shadow of the network,
    whose numbers are all slightly off, and they share an entry only if they agree in both.
    """

    def __init__(self, rules: Rules, kinetics: Kinetics, fixed: np.ndarray) -> None:
        self.rules, self.noise = rules, np.random.default_rng(0)
        kinetics = jax.tree.map(np.asarray, kinetics)
        constants = kinetics.constants.like(self.shifted(kinetics.constants.array))
        shadow = (dataclasses.replace(kinetics, constants=constants), self.shifted(fixed, 0.0))
        self.valuation, self.shadow = (
            Valuation(rules, *numbers, np.array(first_values(rules, *numbers), float), np)
            for numbers in ((kinetics, fixed), shadow)
        )
        self.shadow = self.shadow._replace(table=self.shifted(self.valuation.table))
        self.ages, self.places = np.zeros(len(rules.registers)), {}
        self.entries: list[tuple[int, int, np.ndarray]] = []
        self.uneven: set[Group] = set()
        self.before = self.clock(BEFORE_START)
        self.open(0.0, 0.0)

    def shifted(self, x: Any, offset: float = 1e-3) -> Any:
        return x + self.noise.uniform(0.5, 1, np.shape(x)) * (1e-3 * x + offset)

    def clock(self, t: float) -> dict[str, Any]:
        return jax.tree.map(np.asarray, dict(clock_at(self.valuation.kinetics, np.float64(t))))

    def open(self, start: float, clear: float) -> None:
        """Go on to an epoch."""
        self.start, self.now, self.entries = self.clock(start), self.clock(clear), []
        self.shadow_start = jax.tree.map(self.shifted, self.start)

    def settled(self, rows: Table) -> np.ndarray:
        return self.valuation.settled(self.rules.split(rows), self.now)

    def fire(self, table: Table) -> tuple[Augmented, np.ndarray, np.ndarray]:
        """The states after their first due event, with counts yet to be rounded; the event."""
        valuation = self.valuation
        rows = valuation.look(valuation.begin(self.rules.split(table), self.before), self.now)
        chosen = valuation.first_due(rows)
        molecules, values = valuation.assigned(rows, chosen, self.start)
        shadows = self.shadow.assigned(rows, chosen, self.shadow_start)[1]
        registers = rows.registers.copy()
        for setting, (event, k, _) in enumerate(self.rules.settings):
            (here,) = np.nonzero(chosen[:, event])
            pairs = values[here, k] + 1j * shadows[here, k]
            _, first, which = np.unique(pairs, return_index=True, return_inverse=True)
            found = [
                self.place(setting, table[i], values[i, k], shadows[i, k]) for i in here[first]
            ]
            registers[here, k] = np.array(found, float)[which]
        fired = rows._replace(registers=registers, pending=rows.pending & ~chosen)
        self._require_no_memory(fired._replace(counts=molecules), rows)
        return fired, molecules, chosen

    def place(self, setting: int, row: np.ndarray, value: float, shadow: float) -> int:
        """Where a register's new value stands in the table, which gains it if it is new."""
        event, k, _ = self.rules.settings[setting]
        if (key := (k, f"{value + 0:.11e}", f"{shadow + 0:.11e}")) not in self.places:
            self.places[key] = len(self.ages)
            self.entries.append((len(self.ages), setting, row))
            age = self.ages[int(self.rules.split(row).registers[k])]
            self.ages = np.append(self.ages, age + (not self.rules.timed[event]))
            self.valuation = self.valuation._replace(table=np.append(self.valuation.table, value))
            self.shadow = self.shadow._replace(table=np.append(self.shadow.table, shadow))
        return self.places[key]

    def _require_no_memory(self, after: Augmented, before: Augmented) -> None:
        """No event that waits its turn would have to remember values, or a second firing."""
        structure = self.rules.structure
        at_risk = [structure.events[i] for i in exposed(structure)]
        for i, (event, shown) in enumerate(zip(self.rules.events, self.rules.written, strict=True)):
            if shown not in at_risk or not (event.values_at_trigger or shown.priority is not None):
                continue
            again = self.valuation.conditions(after, self.now)[:, i] & ~after.held[:, i]
            for _, value in event.assignments if event.values_at_trigger else ():
                old, new = (
                    self.valuation.scope(x, self.start).value(value) for x in (before, after)
                )
                again = again | (old != new)
            if np.any(again & after.pending[:, i]):
                raise TooLargeError(
                    f"another event changes what `{shown}` reads while it waits to fire, and the "
                    "master equation keeps no queue of firings: use simulate"
                )

    def step(self, table: Table) -> Table:
        """All states that these unsettled ones can become next."""
        rows, molecules, chosen = self.fire(table)
        for group in groups_of(self.rules):
            own = molecules[chosen[:, group.event]][:, group.species]
            if own.size and (group.movable or not is_whole(own, np).all()):
                self.uneven.add(group)
        counts, chances, near = outcomes(molecules, chosen, sorted(self.uneven), np)
        valid = np.all((counts >= 0) & (counts < 2.0**53), axis=-1)
        after = rows._replace(counts=counts).joined()[((chances > 0) | near) & valid]
        return _distinct(self.valuation.look(self.rules.split(after), self.now).joined())

    def settle(self, rows: Table, most: int) -> tuple[Table, Table, int]:
        """Where cascades from these states end, the states on their way, and the longest."""
        ends, ways = [], [rows[:0]]
        while True:
            settled = self.settled(rows)
            ends.append(rows[settled])
            if settled.all():
                return np.concatenate(ends), np.concatenate(ways), len(ways) - 1
            ways.append(rows[~settled])
            if len(ways) > MOST_AT_ONCE or (len(ways) > 2 and np.array_equal(ways[-1], ways[-3])):
                raise SolveError(Status.ENDLESS_EVENTS.message)
            require_within(len(rows), most)
            rows = self.step(ways[-1])

    def epoch(
        self, transitions: Transitions, entering: Table, within: Callable, most: int
    ) -> Epoch:
        """All that the `entering` states lead to before the clock changes a condition."""

        def inside(table: Table) -> np.ndarray:
            rows = self.rules.split(table)
            extent = np.concatenate([rows.counts, self.ages[rows.registers.astype(int)]], axis=-1)
            return self.settled(table) & (rows.passed[..., 0] == 0) & within(extent)

        def beyond(rows: Table) -> Table:
            ends, way, depth = self.settle(rows, most)
            sudden.append(way)
            depths.append(depth)
            return ends

        seeds, way, depth = self.settle(entering, most)
        sudden, depths = [way[:0]], [0]
        found = reach(transitions, seeds, inside, most, beyond)
        opening = _distinct(np.concatenate([way, *sudden]))
        lasting = _distinct(np.concatenate([found, *sudden]))
        ordinary = np.concatenate([lasting, opening[~np.isin(keys_of(opening), keys_of(lasting))]])
        sinks = self.rules.split(ordinary[[0, 0]])._replace(kind=np.c_[[LOST, BROKEN]])
        rows = np.concatenate([sinks.joined(), ordinary])
        cascades = (opening, max(depth, *depths)), (_distinct(np.concatenate(sudden)), max(depths))
        return Epoch(rows, inside(rows), *cascades, self.entries, len(lasting) + 2)

    def cascades(self, rows: Table, among: Table, first: int) -> tuple[np.ndarray, ...]:
        """One epoch's part of `Cascades`."""
        fired, _, chosen = self.fire(rows)
        return first + places_of(rows, among), chosen, fired.registers.astype(int)


def search(
    rules: Rules,
    transitions: Transitions,
    kinetics: Kinetics,
    fixed: Float[np.ndarray, " species"],
    seeds: Counts,
    within: Callable[[np.ndarray], np.ndarray],
    end: float,
    most: int,
) -> tuple[Graph, EventPlan]:
    """The states up to the time `end` whose counts, and registers' ages, are `within` bounds."""
    flags, one = np.zeros(len(rules.events)), np.ones(1)
    registers = np.arange(len(rules.registers))
    entering = Augmented(seeds, registers, flags, flags, 0 * one, STARTING * one, 0 * one).joined()
    transitions = _on_rows(transitions, entering.shape[1])
    epochs, parts, onward, firsts = [], [], [], [0]
    with np.errstate(all="ignore"):
        state = EventSearch(rules, kinetics, fixed * ~transitions.counted)
        while True:
            epoch = state.epoch(transitions, entering, within, most)
            if epochs:
                onward[-1][epochs[-1].inner] = firsts[-1] + places_of(entering, epoch.rows)
            cascades = (state.cascades(x, epoch.rows, firsts[-1]) for x, _ in epoch[2:4])
            witnesses = witnesses_of(rules, epoch.rows)
            parts.append((*cascades, _entries(epoch), witnesses))
            epochs.append(epoch)
            onward.append(np.full(len(epoch.rows), firsts[-1]))
            firsts.append(firsts[-1] + len(epoch.rows))
            require_within(firsts[-1], most)
            start, clear = _next_epoch(state, witnesses, end) if epoch.inner.any() else (np.inf, 0)
            if start > end:
                break
            if len(epochs) == _MOST_EPOCHS:
                raise TooLargeError(
                    f"the clock changes the events' conditions more than {_MOST_EPOCHS:,} times: "
                    f"{ALTERNATIVES}"
                )
            state.open(start, clear)
            entering = epoch.rows[epoch.inner] + np.eye(entering.shape[1])[-1]
    graph = connect(transitions, *(np.concatenate([epoch[k] for epoch in epochs]) for k in (0, 1)))
    size, values = len(graph.inner), _room(len(state.ages) + 1)
    opening, sudden, entries, witnesses = zip(*parts, strict=True)
    plan = EventPlan(
        rows=graph.counts,
        onward=np.pad(np.concatenate(onward), (0, size - firsts[-1])),
        firsts=np.array(firsts[:-1]),
        opening=Cascades(*_stacked(opening, size), depth=max(epoch.opening[1] for epoch in epochs)),
        sudden=Cascades(*_stacked(sudden, size), depth=max(epoch.sudden[1] for epoch in epochs)),
        entries=Entries(*_stacked(entries, values - 1)),
        witnesses=Witnesses(
            *_stacked([_filled(p, max(len(q.rows) for q in witnesses)) for p in witnesses], 0)
        ),
        ages=state.ages[rules.split(graph.counts).registers.astype(int)],
        uneven=tuple(sorted(state.uneven)),
        width=min(size, padded_size(max(epoch.width for epoch in epochs))),
        values=values,
    )
    return graph._replace(counts=rules.split(graph.counts).counts), plan


def _on_rows(transitions: Transitions, columns: int) -> Transitions:
    """Reactions leave all but the counts as they are."""
    more = ((0, 0), (0, columns - len(transitions.known)))
    change, needs = np.pad(transitions.change, more), np.pad(transitions.needs, more)
    return dataclasses.replace(transitions, change=change, needs=needs)


def _next_epoch(state: EventSearch, witnesses: Witnesses, end: float) -> tuple[float, float]:
    if not switches_of(state.rules):
        return np.inf, np.inf
    rules, kinetics, fixed, table, _ = state.valuation
    table = np.pad(table, (0, _room(len(table)) - len(table)))
    witnesses, times = _filled(witnesses, len(witnesses.rows)), np.array([state.now["t"], end])
    start, clear = _compiled_next(rules, kinetics, fixed, table, witnesses, times)
    return float(start), float(clear)


@filter_jit
def _compiled_next(
    rules: Rules, kinetics: Kinetics, fixed: Any, table: Any, witnesses: Witnesses, times: Any
) -> tuple[Array, Array]:
    return next_epoch(Valuation(rules, kinetics, fixed, table, jnp), witnesses, *times)


def _entries(epoch: Epoch) -> tuple[np.ndarray, ...]:
    places, settings, rows = (np.array([entry[k] for entry in epoch.entries]) for k in range(3))
    return places.astype(int), settings.astype(int), rows.reshape(-1, epoch.rows.shape[1])


def _filled(witnesses: Witnesses, count: int) -> Witnesses:
    """With copies of the last state, for a state of zeros could make a switch of its own."""
    more = ((0, _room(count) - len(witnesses.rows)), (0, 0))
    return Witnesses(np.pad(witnesses.rows, more, "edge"), np.pad(witnesses.distinct, more))


def _stacked(parts: Any, beyond: int) -> list[np.ndarray]:
    """The epochs' arrays, padded alike: the first with `beyond`, and the others with zeros."""
    room = _room(max(len(part[0]) for part in parts))

    def padded(x: np.ndarray, value: int) -> np.ndarray:
        return np.pad(x, [(0, room - len(x)), (0, 0)][: x.ndim], constant_values=value)

    fields = enumerate(zip(*parts, strict=True))
    return [np.stack([padded(x, 0 if k else beyond) for x in field]) for k, field in fields]


def _room(count: int) -> int:
    """A power of two, so that few sizes have to be compiled."""
    return max(_LEAST_ROOM, 2 ** (count - 1).bit_length())


def _distinct(rows: Table) -> Table:
    return rows[np.unique(keys_of(rows), return_index=True)[1]]
