"""The states that firings and events reach, found on the host, one epoch after another."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mesokin.errors import ModelError, SolveError, TooLargeError
from mesokin.master.events.draws import every_draw
from mesokin.master.events.plan import Cascades, Entries, EventPlan, Witnesses
from mesokin.master.events.rounding import Group, groups_of, is_whole, outcomes
from mesokin.master.events.rules import RESET_EVENT, Augmented, Kind, Rules, Valuation, clock_at
from mesokin.master.events.thinning import Lines
from mesokin.master.space import graph as graphs
from mesokin.master.space.transitions import Moves
from mesokin.network.division import Division
from mesokin.network.kinetics import Kinetics
from mesokin.numerics.compiled import filter_jit
from mesokin.numerics.lattice import find_rows, keys_of
from mesokin.process.events import JUST_BEFORE, MOST_AT_ONCE, exposed
from mesokin.process.status import Status

Table = Float[np.ndarray, "states columns"]
# Whether the counts, followed by the ages of the registers, are within the bounds.
Contains = Callable[[np.ndarray], np.ndarray]

# Every epoch has states of its own, and costs each solve a leg.
_MOST_EPOCHS = 4096
# How far off the shadow's numbers are, for their size: far more than the digits that are compared.
_SHIFT = 1e-3
# Divisions in a row are followed down to a chance of a half to this power. The rest is lost.
_BITS = 50

_next_epoch = filter_jit(Witnesses.next_epoch)


class Epoch(NamedTuple):
    """One epoch's states, and its share of each field of an `EventPlan`."""

    rows: Table
    inner: np.ndarray
    opening: Cascades
    sudden: Cascades
    entries: Entries
    witnesses: Witnesses
    width: int
    thinning: np.ndarray
    births: Cascades | None
    newborn: Table


class Firing(NamedTuple):
    """A row for each outcome of the first event that is due in some states.

    Attributes:
        places: The state of each row.
        rows: What it becomes, but for its counts: those are the `molecules`, yet to be rounded.
    """

    places: np.ndarray
    rows: Augmented
    molecules: np.ndarray
    chosen: np.ndarray
    drawn: np.ndarray | None


class EventSearch:
    """The table of values and the clock, as far as the search has come.

    Two values that are equal here, such as a parameter's first value and a number assigned to it,
    may differ for other parameter values. So each is also computed in a shadow of the network,
    whose numbers are all slightly off, and they share an entry only if they agree in both.
    """

    def __init__(self, rules: Rules, kinetics: Kinetics, fixed: np.ndarray, most: int) -> None:
        self.rules, self.most, self.noise = rules, most, np.random.default_rng(0)
        self.valuation = Valuation.at_start(rules, kinetics, fixed, np)
        constants = kinetics.constants.like(self.shifted(kinetics.constants.array))
        shadow = dataclasses.replace(kinetics, constants=constants), self.shifted(fixed, 0.0)
        self.shadow = Valuation(rules, *shadow, self.shifted(self.valuation.table), np)
        self.ages, self.places = np.zeros(len(rules.registers)), {}
        self.uneven: set[Group] = set()
        self.before = self.clock(JUST_BEFORE)
        self.open(0.0, 0.0)

    def shifted(self, x: Any, offset: float = _SHIFT) -> Any:
        return x + self.noise.uniform(0.5, 1, np.shape(x)) * (_SHIFT * x + offset)

    def clock(self, t: float) -> dict[str, Any]:
        return jax.tree.map(np.asarray, dict(clock_at(self.valuation.kinetics, np.float64(t))))

    def open(self, start: float, clear: float) -> None:
        """Go on to an epoch."""
        self.start, self.now = self.clock(start), self.clock(clear)
        self.shadow_start = jax.tree.map(self.shifted, self.start)
        self.entries: list[tuple[int, int, np.ndarray]] = []

    def next_epoch(self, witnesses: Witnesses, end: float) -> tuple[float, float]:
        """When it starts, and a time to read its conditions at; infinity if after the `end`."""
        if not self.rules.switches:
            return np.inf, np.inf
        table = np.resize(self.valuation.table, _room(len(self.valuation.table)))
        compiled = self.valuation._replace(table=table, xp=jnp)
        witnesses = witnesses.padded(_room(len(witnesses.rows)))
        start, clear = _next_epoch(witnesses, compiled, self.now["t"], np.array(end))
        return float(start), float(clear)

    def settled(self, rows: Table) -> np.ndarray:
        return self.valuation.settled(self.rules.split(rows), self.now)

    def due(self, table: Table) -> tuple[Augmented, np.ndarray]:
        """The states with their triggers looked at, and the first event that is due in each."""
        valuation = self.valuation
        rows = valuation.look(valuation.begin(self.rules.split(table), self.before), self.now)
        return rows, valuation.first_due(rows)

    def fire(self, table: Table) -> Firing:
        valuation, (rows, chosen) = self.valuation, self.due(table)
        places, drawn = np.arange(len(table)), None
        if any(self.rules.draws):
            places, drawn = every_draw(valuation, rows, chosen, self.start)
            table, rows, chosen = jax.tree.map(lambda x: x[places], (table, rows, chosen))
        molecules, values = valuation.assigned(rows, chosen, self.start, drawn)
        shadows = self.shadow.assigned(rows, chosen, self.shadow_start, drawn)[1]
        registers = rows.registers.copy()
        for setting, (event, k, _) in enumerate(self.rules.settings):
            (here,) = np.nonzero(chosen[:, event])
            pairs = values[here, k] + 1j * shadows[here, k]
            _, first, which = np.unique(pairs, return_index=True, return_inverse=True)
            found = [
                self.place(setting, table[i], values[i, k], shadows[i, k]) for i in here[first]
            ]
            registers[here, k] = np.array(found, float)[which]
        fired = self.rules.fired(rows, chosen)._replace(registers=registers)
        self._require_no_memory(fired._replace(counts=molecules), rows)
        return Firing(places, fired, molecules, chosen, drawn)

    def place(self, setting: int, row: np.ndarray, value: float, shadow: float) -> int:
        """Where a register's new value stands in the table, which gains it if it is new."""
        event, k, _ = self.rules.settings[setting]
        # Twelve digits hide rounding error, and adding 0 takes the sign from a zero.
        key = (k, f"{value + 0:.11e}", f"{shadow + 0:.11e}")
        if key not in self.places:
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
        _, rows, molecules, chosen, drawn = self.fire(table)
        for group in groups_of(self.rules):
            own = molecules[chosen[:, group.event]][:, group.species]
            if own.size and (group.movable or not is_whole(own, np).all()):
                self.uneven.add(group)
        reached = outcomes(molecules, chosen, sorted(self.uneven), np)
        possible = ((reached.chances > 0) | reached.near) & reached.valid
        possible &= drawn is None or (drawn >= 0).all(axis=1)
        after = rows._replace(counts=reached.counts).joined()[possible]
        return _distinct(self.valuation.look(self.rules.split(after), self.now).joined())

    def settle(self, rows: Table) -> tuple[Table, list[Table]]:
        """Where cascades from these states end, and the unsettled states of each of their steps."""
        ends, steps = [], []
        while True:
            settled = self.settled(rows)
            ends.append(rows[settled])
            if settled.all():
                return np.concatenate(ends), steps
            steps.append(rows[~settled])
            cycling = len(steps) > 2 and np.array_equal(steps[-1], steps[-3])
            if cycling and (again := self._dividing_again(steps[-1])):
                return np.concatenate(ends), [*steps, *[steps[-1]] * max(again - len(steps), 0)]
            if cycling or len(steps) > MOST_AT_ONCE:
                raise SolveError(Status.ENDLESS_EVENTS.message)
            graphs.require_within(len(rows), self.most)
            rows = self.step(steps[-1])

    def _dividing_again(self, table: Table) -> int:
        """How many divisions in a row to follow, where a daughter may keep enough to divide."""
        rules, (rows, chosen) = self.rules, self.due(table)
        for i in np.flatnonzero(chosen.any(axis=0)):
            read = np.isin(
                rules.structure.species, [*rules.structure.reads([rules.events[i].condition])]
            )
            molecules = rows.counts[chosen[:, i]] @ read
            if isinstance(rules.written[i], Division) and rules.draws[i] and molecules.min() > 0:
                # Once so few are left, a division keeps them all with a chance of 2^-molecules.
                return int(np.log2(molecules.max() / molecules.min()) + _BITS / molecules.min()) + 2
        return 0

    def thinning(self, entering: Table) -> np.ndarray:
        """Which thinnings follow the cascade of one cell, and so that of all."""
        rules, fired = self.rules, np.zeros(len(self.rules.events))
        while rules.thinned and len(entering) and not self.settled(entering[:1])[0]:
            fired += self.due(entering[:1])[1][0]
            entering = self.step(entering[:1])
        if fired[[x.event for x in rules.thinned]].max(initial=0) > 1:
            raise TooLargeError("an event thins a species twice at one instant: use simulate")
        return fired[[x.event for x in rules.thinned]] > 0

    def births(self, rows: Table, inner: np.ndarray, first: int) -> tuple[Cascades, Table]:
        """The division of each inner state, and the states in which the daughters start."""
        rules, (mothers,) = self.rules, np.nonzero(inner)
        dividing = rules.dividing(rules.split(rows[mothers])).joined()
        places, fired, _, chosen, drawn = self.fire(dividing)
        values = self.valuation.registers(fired)
        kept = np.isclose(values.array, self.valuation.table[: len(values)], rtol=1e-9, atol=0)
        for name in np.array(values.names)[~(kept | rules.reset).all(axis=0)]:
            raise ModelError(
                f"an event changes {name} during the cycle, and the master equation needs every "
                f"cell to be born with the same value of it: write `{name} = ...` in the division"
            )
        found = Cascades(
            first + mothers[places], chosen, fired.registers.astype(int), drawn, depth=1
        )
        return found, _distinct(rules.starting(rules.split(self.step(dividing)).counts))

    def epoch(self, moves: Moves, entering: Table, contains: Contains, first: int) -> Epoch:
        """All that the `entering` states lead to in this epoch, numbered from the `first`."""
        sudden: list[list[Table]] = []

        def inside(table: Table) -> np.ndarray:
            rows = self.rules.split(table)
            extent = np.concatenate([rows.counts, self.ages[rows.registers.astype(int)]], axis=-1)
            return self.settled(table) & (rows.passed[..., 0] == 0) & contains(extent)

        def beyond(rows: Table) -> Table:
            ends, steps = self.settle(rows) if len(rows) else (rows, [])
            sudden.append(steps)
            return ends

        def cascades(chains: list[list[Table]]) -> Cascades:
            unsettled = _distinct(entering[:0], *itertools.chain(*chains))
            own, fired, _, chosen, drawn = self.fire(unsettled)
            places, depth = (
                first + find_rows(unsettled, rows, np)[0],
                max(map(len, chains), default=0),
            )
            return Cascades(places[own], chosen, fired.registers.astype(int), drawn, depth=depth)

        seeds, opening = self.settle(entering)
        found = graphs.reach(moves, seeds, inside, self.most, beyond)
        lasting = _distinct(found, *itertools.chain(*sudden))
        passing = _distinct(entering[:0], *opening)
        sinks = self.rules.split(lasting[[0, 0]])._replace(kind=np.c_[[Kind.LOST, Kind.BROKEN]])
        rows = np.vstack([sinks.joined(), lasting, passing[~find_rows(passing, lasting, np)[1]]])
        both, thinning = (cascades([opening, *sudden]), cascades(sudden)), self.thinning(entering)
        births = (
            (None, rows[:0]) if self.rules.birth is None else self.births(rows, inside(rows), first)
        )
        places, settings, states = (
            np.array([entry[k] for entry in self.entries]) for k in range(3)
        )
        entries = Entries(
            places.astype(int), settings.astype(int), states.reshape(-1, rows.shape[1])
        )
        witnesses = Witnesses.among(self.rules, rows)
        return Epoch(
            rows, inside(rows), *both, entries, witnesses, len(lasting) + 2, thinning, *births
        )


def search(
    rules: Rules,
    moves: Moves,
    kinetics: Kinetics,
    fixed: Float[np.ndarray, " species"],
    seeds: graphs.Counts,
    contains: Contains,
    end: float,
    most: int,
) -> tuple[graphs.Graph, EventPlan]:
    """The states up to the time `end` whose counts, and registers' ages, are within the bounds.

    Args:
        fixed: As in a `Valuation`.
    """
    entering = rules.starting(seeds)
    # Reactions leave all but the counts as they are.
    more = ((0, 0), (0, entering.shape[1] - seeds.shape[1]))
    moves = moves._replace(change=np.pad(moves.change, more), needs=np.pad(moves.needs, more))
    one = np.eye(entering.shape[1])[[x.species for x in rules.thinned]]
    thinning = moves._replace(
        change=np.vstack([moves.change, -one]), needs=np.vstack([moves.needs, one])
    )
    while True:
        with np.errstate(all="ignore"):
            state = EventSearch(rules, kinetics, fixed, most)
            epochs = _epochs(state, thinning, entering, contains, end)
        newborn = np.concatenate([epoch.newborn for epoch in epochs])
        if find_rows(newborn, entering, np)[1].all():
            return _planned(state, moves, epochs)
        entering = _distinct(entering, newborn)


def _epochs(
    state: EventSearch, moves: Moves, entering: Table, contains: Contains, end: float
) -> list[Epoch]:
    epochs, count = [], 0
    while len(entering):
        epochs.append(epoch := state.epoch(moves, entering, contains, count))
        graphs.require_within(count := count + len(epoch.rows), state.most)
        start, clear = state.next_epoch(epoch.witnesses, end)
        if start > end:
            break
        if len(epochs) == _MOST_EPOCHS:
            raise TooLargeError(
                f"the clock changes the events' conditions more than {_MOST_EPOCHS:,} times: "
                f"{graphs.ALTERNATIVES}"
            )
        state.open(start, clear)
        entering = _an_epoch_later(state.rules, epoch.rows[epoch.inner])
    if state.rules.birth is not None:
        timely = [event.name != RESET_EVENT for event in state.rules.written]
        if epochs[0].opening.chosen[:, timely].any():
            raise SolveError(Status.EVENT_AT_BIRTH.message)
    return epochs


def _planned(
    state: EventSearch, moves: Moves, epochs: list[Epoch]
) -> tuple[graphs.Graph, EventPlan]:
    rows, inner, opening, sudden, entries, witnesses, widths, thinning, births, _ = zip(
        *epochs, strict=True
    )
    rules, firsts = state.rules, np.cumsum([0, *map(len, rows[:-1])])
    graph = graphs.connect(moves, np.concatenate(rows), np.concatenate(inner))
    size, values, states = len(graph.inner), _room(len(state.ages) + 1), rules.split(graph.counts)
    onward, planned = find_rows(_an_epoch_later(rules, graph.counts), graph.counts, np)
    most_witnesses = _room(max(len(part.rows) for part in witnesses))
    plan = EventPlan(
        rows=graph.counts,
        onward=np.where(planned, onward, firsts[states.epoch[:, 0].astype(int)]),
        firsts=firsts,
        opening=Cascades(*_stacked(opening, size), depth=max(part.depth for part in opening)),
        sudden=Cascades(*_stacked(sudden, size), depth=max(part.depth for part in sudden)),
        entries=Entries(*_stacked(entries, values - 1)),
        witnesses=Witnesses(*_stacked([part.padded(most_witnesses) for part in witnesses], 0)),
        ages=state.ages[states.registers.astype(int)],
        uneven=tuple(sorted(state.uneven)),
        width=min(size, graphs.padded_size(max(widths))),
        values=values,
        lines=tuple(Lines.of(graph.counts, graph.inner, x.species) for x in rules.thinned),
        thinning=np.array(thinning) if rules.thinned else None,
        births=None if rules.birth is None else Cascades(*_stacked(births, size), depth=1),
    )
    return graph._replace(counts=states.counts), plan


def _an_epoch_later(rules: Rules, table: Table) -> Table:
    rows = rules.split(table)
    return rows._replace(epoch=rows.epoch + 1).joined()


def _stacked(parts: Any, beyond: int) -> list[np.ndarray]:
    """The epochs' arrays, padded alike: the first with `beyond`, and the others with zeros."""
    fields = list(zip(*map(jax.tree.leaves, parts), strict=True))
    room = _room(max(map(len, fields[0])))

    def padded(x: np.ndarray, value: int) -> np.ndarray:
        return np.pad(x, [(0, room - len(x)), (0, 0)][: x.ndim], constant_values=value)

    return [
        np.stack([padded(x, 0 if k else beyond) for x in field]) for k, field in enumerate(fields)
    ]


def _room(count: int) -> int:
    """A power of two from 16 up, so that few sizes have to be compiled."""
    return max(16, 2 ** (count - 1).bit_length())


def _distinct(*tables: Table) -> Table:
    rows = np.concatenate(tables)
    return rows[np.unique(keys_of(rows), return_index=True)[1]]
