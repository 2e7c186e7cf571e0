"""Everything about a network that is not a number to vary: its static half."""

import dataclasses
import functools
import graphlib
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mesokin.errors import ModelError
from mesokin.network.delayed_step import DelayedStep
from mesokin.network.division import AGE, CYCLE, Division
from mesokin.network.draws import draws_in, in_molecules, is_draw
from mesokin.network.event import Event
from mesokin.network.expression import Call, Expr, call, names_in
from mesokin.network.functions import Function
from mesokin.network.reaction import Reaction
from mesokin.numerics.distributions import COUNTS


class Tables(NamedTuple):
    """One row per reaction. Rows are padded with the index one past the last species.

    Attributes:
        factors: The species of each mass-action factor: `2 A + B` gives A, A, B.
        offsets: What a propensity takes off each factor's count: 0, 1, 0 for the same reaction.
        changed: The species that a firing changes.
        change: By how much.
        needed: How many of each changed species a whole rate law needs in order to fire.
    """

    factors: Int[np.ndarray, "reactions order"]
    offsets: Float[np.ndarray, "reactions order"]
    changed: Int[np.ndarray, "reactions width"]
    change: Float[np.ndarray, "reactions width"]
    needed: Float[np.ndarray, "reactions width"]


def build_tables(reactions: Sequence[Reaction], index: Mapping[str, int]) -> Tables:
    monomials = [
        [(index[name], k) for name, count in r.reactants for k in range(int(count))]
        if r.mass_action
        else []
        for r in reactions
    ]
    changes = [[(index[name], count) for name, count in r.change.items()] for r in reactions]
    factors, offsets = _padded(monomials, len(index))
    changed, change = _padded(changes, len(index))
    whole_law = np.array([not r.mass_action for r in reactions], dtype=bool)
    return Tables(factors, offsets, changed, change, np.maximum(-change, 0) * whole_law[:, None])


def _padded(
    rows: Sequence[Sequence[tuple[int, float]]], padding: int
) -> tuple[np.ndarray, np.ndarray]:
    width = max([1, *map(len, rows)])
    pairs = np.array([[*row, *[(padding, 0.0)] * (width - len(row))] for row in rows], dtype=float)
    pairs = pairs.reshape(len(rows), width, 2)
    return pairs[..., 0].astype(np.int32), pairs[..., 1]


class Burst(NamedTuple):
    """The places of a reaction and of a species, and how many a firing makes."""

    reaction: int
    species: int
    size: Expr


class Unit(NamedTuple):
    """What one unit of a species' value is, as expressions.

    The default is a concentration in the network's one volume. If `relative_volume` changes along
    a run, the molecules stay and the value is diluted.

    Attributes:
        relative_volume: Molecules per unit, divided by the network's `volume`.
        amount: The amount of substance per unit.
        concentration: The concentration per unit.
    """

    relative_volume: Expr = 1.0
    amount: Expr = "volume"
    concentration: Expr = 1.0


# The unit of what is no substance, and so stays as it is in every conversion of a result.
PLAIN = Unit(call("/", 1.0, "volume"), 1.0, 1.0)


def rate_of(reaction: Reaction) -> Expr | Function:
    """The rate of a reaction in a structure, where functions have been split from their arrays."""
    assert isinstance(reaction.rate, Function) or not callable(reaction.rate)
    return reaction.rate


def read_by(rate: Expr | Function) -> tuple[str, ...]:
    """The names that an expression or function reads directly."""
    return rate.reads if isinstance(rate, Function) else names_in(rate)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Structure:
    """The names, reactions and expressions of a network, hashed once by digest.

    Attributes:
        species: All species, in declaration order.
        reactions: The irreversible reactions.
        parameters: The parameters that have a value of their own.
        derived: Parameters, initial values and the volume that are expressions, evaluated at t = 0.
            One that is a draw differs between cells.
        formulas: Expressions that are evaluated all along.
        events: The events, in order of precedence, with any division among them.
        inputs: The parameters that follow a time course.
        units: The unit of each name that does not have the default.
        readouts: Formulas that nothing reads, which a result computes only when asked by name.
        uncounted: Why the values stand for no known number of molecules, if they do not.
    """

    species: tuple[str, ...]
    reactions: tuple[Reaction, ...]
    parameters: tuple[str, ...]
    derived: Mapping[str, Expr]
    formulas: Mapping[str, Expr]
    events: tuple[Event, ...]
    inputs: tuple[str, ...]
    units: Mapping[str, Unit]
    readouts: Mapping[str, Expr]
    uncounted: str | None

    @functools.cached_property
    def functions(self) -> tuple[Function, ...]:
        """The distinct rate functions, in the order of `Network.modules`."""
        rates = (reaction.rate for reaction in self.reactions)
        return tuple({rate.index: rate for rate in rates if isinstance(rate, Function)}.values())

    @functools.cached_property
    def digest(self) -> str:
        reactions = list(map(_fields, self.reactions))
        events = list(map(vars, self.events))
        parts = (self.species, reactions, self.parameters, self.derived, self.formulas, events)
        more = (self.inputs, self.units, self.readouts, self.uncounted)
        return hashlib.sha256(repr((*parts, *more)).encode()).hexdigest()

    @property
    def in_short(self) -> tuple[str, tuple[Function, ...]]:
        """All that tells it from another, for the names of stored programs."""
        return self.digest, self.functions

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Structure)
            and self.digest == other.digest
            and all(map(Function.same_as, self.functions, other.functions))
        )

    def __repr__(self) -> str:
        return f"Structure({self.digest[:12]})"

    @functools.cached_property
    def index(self) -> dict[str, int]:
        """The position of each species."""
        return {name: i for i, name in enumerate(self.species)}

    @property
    def outputs(self) -> tuple[str, ...]:
        """What results can be indexed by."""
        return (*self.species, *self.formulas)

    def unit_of(self, name: str) -> Unit:
        """As declared or, by default, that of a concentration for species and their sums."""
        return self.units.get(name, Unit() if name in self._substances else PLAIN)

    @functools.cached_property
    def _substances(self) -> set[str]:
        names = set(self.species)
        for name in self.evaluation_order:
            if name in self.formulas and _is_sum(self.formulas[name], names, self):
                names.add(name)
        return names

    @functools.cached_property
    def ruled(self) -> tuple[str, ...]:
        """The species that follow a rate rule. Their levels are their values."""
        return tuple(r.products[0][0] for r in self.reactions if r.role == "rate rule")

    @functools.cached_property
    def signed(self) -> np.ndarray:
        """Which species may start below zero: those that a net rate changes."""
        names = {name for r in self.reactions if r.net_rate for name in r.changed}
        return np.array([name in names for name in self.species], bool)

    @functools.cached_property
    def whole(self) -> np.ndarray:
        """Which species exact methods count in whole molecules: those in a reaction or a draw.

        The others are fixed concentrations or counters, which rounding would only distort.
        """
        counted = {name for reaction in self.reactions for name in reaction.species}
        assignments = (pair for event in self.events for pair in event.assignments)
        counted |= {k for k, value in assignments if any(x.op in COUNTS for x in draws_in(value))}
        return np.array([k in counted and k not in self.ruled for k in self.species], bool)

    @functools.cached_property
    def tables(self) -> Tables:
        return build_tables(self.reactions, self.index)

    @functools.cached_property
    def stoichiometry(self) -> np.ndarray:
        """The dense net stoichiometry, species by reactions, bursts and delayed steps aside."""
        matrix = np.zeros((len(self.species) + 1, len(self.reactions)))
        matrix[self.tables.changed, np.arange(len(self.reactions))[:, None]] = self.tables.change
        matrix.flags.writeable = False
        return matrix[:-1]

    @functools.cached_property
    def bursts(self) -> tuple[Burst, ...]:
        """Those that firings make at once. A delayed step has its own."""
        return tuple(
            Burst(j, self.index[name], size)
            for j, reaction in enumerate(self.reactions)
            for name, size in reaction.bursts
        )

    @functools.cached_property
    def steps(self) -> dict[int, DelayedStep]:
        """The delayed steps, by the place of the reaction that starts each."""
        return {j: r.then for j, r in enumerate(self.reactions) if r.then is not None}

    @functools.cached_property
    def waiting(self) -> tuple[str, ...]:
        """The species whose molecules wait for a delayed step."""
        return tuple({k: None for step in self.steps.values() for k, _ in step.reactants})

    @functools.cached_property
    def directions(self) -> np.ndarray:
        """Columns that span every change by a reaction: the stoichiometry, bursts and steps."""
        bursts = (b for r in self.reactions for half in r.halves for b in half.bursts)
        changes = [{name: 1.0} for name, _ in bursts] + [x.change for x in self.steps.values()]
        more = np.array([[change.get(k, 0.0) for change in changes] for k in self.species])
        return np.hstack([self.stoichiometry, more]) if changes else self.stoichiometry

    @functools.cached_property
    def division(self) -> Division | None:
        return next((event for event in self.events if isinstance(event, Division)), None)

    @property
    def stated_formulas(self) -> dict[str, Expr]:
        """The formulas without the `age` that a division brings."""
        return {k: v for k, v in self.formulas.items() if k != AGE or self.division is None}

    @functools.cached_property
    def varied(self) -> dict[str, Call]:
        """The names that differ between cells, each after all that it reads, and their draws."""
        values = ((k, self.derived.get(k)) for k in self.evaluation_order if k != CYCLE)
        return {name: value for name, value in values if is_draw(value)}

    def as_drawn(self, target: str, value: Expr) -> Expr:
        """A value for `target`, in which counts are of molecules if that is a species."""
        per_unit = self.molecules_per_unit(target)
        return value if per_unit == 1 else in_molecules(value, per_unit)

    def molecules_per_unit(self, name: str) -> Expr:
        """Of a species that is counted. For any other name it is 1."""
        if name not in self.index or name in self.ruled:
            return 1.0
        return call("*", "volume", self.unit_of(name).relative_volume)

    @functools.cached_property
    def evaluation_order(self) -> tuple[str, ...]:
        """Derived values and formulas, each after all that it reads."""
        return tuple(in_order({**self.derived, **self.formulas}))

    @functools.cached_property
    def assigned(self) -> tuple[str, ...]:
        """The parameters that events change."""
        targets = (target for event in self.events for target, _ in event.assignments)
        return tuple(dict.fromkeys(name for name in targets if name not in self.index))

    @functools.cached_property
    def running(self) -> dict[str, Expr]:
        """All that is computed from the state along a run, in evaluation order."""
        diluted = {k: call("*", undiluted(k), factor) for k, factor in self.dilution.items()}
        running = in_order(self._following | diluted) if diluted else self._following
        return {**running, **self.readouts}

    @functools.cached_property
    def resized(self) -> tuple[str, ...]:
        """The names whose unit changes along a run, as it does in a growing compartment."""
        varies = {unit: any(map(self.changes, unit)) for unit in set(self.units.values())}
        return tuple(name for name, unit in self.units.items() if varies[unit])

    def changes(self, expr: Expr) -> bool:
        """Whether `expr` can change along a run."""
        return not self._moving.isdisjoint(_closure([expr], self._following))

    @functools.cached_property
    def dilution(self) -> dict[str, Expr]:
        """For each species that a change of size dilutes, the factor by which it has since t = 0.

        The methods hold such a species `undiluted`, so that its level stays a molecule number.
        """
        sizes = {k: self.units[k].relative_volume for k in self.resized if k in self.index}
        return {
            name: call("/", first_size(name), size)
            for name, size in sizes.items()
            if name not in self.ruled and self.changes(size)
        }

    @functools.cached_property
    def _moving(self) -> set[str]:
        return {*self.species, *self.inputs, *self.assigned, "t"}

    @functools.cached_property
    def _following(self) -> dict[str, Expr]:
        """Formulas, and the derived parameters that follow an input."""
        driven, running = set(self.inputs), {}
        for name in self.evaluation_order:
            if name in self.formulas:
                running[name] = self.formulas[name]
            elif name in self.index or name in self.assigned or name == "volume":
                continue
            elif driven.intersection(names_in(self.derived[name])):
                running[name] = self.derived[name]
                driven.add(name)
        return running

    @functools.cached_property
    def constants(self) -> tuple[str, ...]:
        """The parameters, free and then derived, whose value is fixed at t = 0."""
        others = {*self.species, *self._following, "volume"}
        return (*self.parameters, *(name for name in self.derived if name not in others))

    def reads(self, rates: Iterable[Expr | Function]) -> set[str]:
        """Every name that `rates` read, directly or through formulas."""
        return _closure(rates, self.running)

    def reads_at_age(self, rates: Iterable[Expr | Function]) -> set[str]:
        """Likewise, for a cell of known age, which does not read the time by reading that."""
        return _closure(rates, self._running_at_age)

    @functools.cached_property
    def _running_at_age(self) -> dict[str, Expr]:
        return self.running | {AGE: 0.0} if self.division else self.running

    @functools.cached_property
    def rates(self) -> tuple[Expr | Function, ...]:
        """The rate constant or whole law of each reaction."""
        return tuple(map(rate_of, self.reactions))

    @functools.cached_property
    def sizes(self) -> tuple[Expr, ...]:
        """The sizes of all bursts, and the lengths of all delayed steps."""
        return tuple(size for reaction in self.reactions for size in reaction.sizes)

    @functools.cached_property
    def varying(self) -> tuple[int, ...]:
        """The reactions whose rate constant or law can change along a run."""
        moving = self._moving
        varies = {rate: not moving.isdisjoint(self.reads([rate])) for rate in set(self.rates)}
        return tuple(j for j, rate in enumerate(self.rates) if varies[rate])

    @functools.cached_property
    def clocks(self) -> tuple[str, ...]:
        """The inputs, and `t`, that some rate, burst or delay reads."""
        read = self.reads([*(self.rates[j] for j in self.varying), *self.sizes])
        return tuple(name for name in ("t", *self.inputs) if name in read)


def undiluted(species: str) -> str:
    """The name, which no user can write, of a species' value at the size of t = 0."""
    return f"#undiluted {species}"


def first_size(species: str) -> str:
    """Likewise, of its relative volume at t = 0."""
    return f"#size {species}"


def in_order(definitions: Mapping[str, Expr]) -> dict[str, Expr]:
    """The definitions, each after all that it reads."""
    graph = {name: names_in(expr) for name, expr in definitions.items()}
    try:
        order = tuple(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        raise ModelError(f"circular definition: {' -> '.join(error.args[1])}") from None
    return {name: definitions[name] for name in order if name in definitions}


def _closure(rates: Iterable[Expr | Function], definitions: Mapping[str, Expr]) -> set[str]:
    names: set[str] = set()
    pending = [name for rate in rates for name in read_by(rate)]
    while pending:
        if (name := pending.pop()) not in names:
            names.add(name)
            pending += names_in(definitions[name]) if name in definitions else ()
    return names


def _is_sum(expr: Expr, substances: set[str], structure: Structure) -> bool:
    """Whether `expr` adds up `substances` with numbers for weights, and perhaps constants."""
    match expr:
        case Call("+" | "-" | "neg", args):
            terms = [x for x in args if not structure.index.keys().isdisjoint(structure.reads([x]))]
            return bool(terms) and all(_is_sum(x, substances, structure) for x in terms)
        case Call("*", (float(), term) | (term, float())) | Call("/", (term, float())):
            return _is_sum(term, substances, structure)
    return expr in substances


def _fields(reaction: Reaction) -> tuple:
    sides = reaction.reactants, reaction.products
    kind = reaction.mass_action, reaction.net_rate, reaction.role
    return *sides, reaction.rate, reaction.name, *kind, reaction.bursts, reaction.then
