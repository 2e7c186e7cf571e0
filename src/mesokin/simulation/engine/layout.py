"""How a network is laid out for the jump step. All of it follows from the structure."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from mesokin.network.expression import Call, Expr
from mesokin.network.functions import Function
from mesokin.network.structure import Structure, rate_of
from mesokin.process.switches import event_switches, switches_in
from mesokin.simulation.engine.forms import LawForm, common_forms

# Up to this many mass-action reactions, computing them all at every step beats a table of bounds.
_MOST_UNROLLED = 120
# A law with a power or two takes as long to compute as several of those, and far longer to compile.
_LAW_WEIGHT = 5
# So many reactions beside a table cost a step no more than the search in it does.
_FEW_UNROLLED = 16
# The places in a queue of delayed steps, unless more are asked for.
DEFAULT_ROOM = 1024


@dataclasses.dataclass(frozen=True)
class ReactionLayout:
    """The reactions split into those that are unrolled into code and those kept in a table.

    Attributes:
        sparse: Whether mass action with a fixed constant goes into the table.
        halts: Whether the last event ends a run.
        continuous: Whether amounts are never rounded to whole molecules.
        groups_laws: Whether laws of a common form go into the table too, if there is one, and
            the others are evaluated together if they are many.
        room: The places in the queue of each delayed step, a power of two.
        tilted: Whether cycles are drawn as the past cycles of a growing population.
        widened: Whether draws, other than delays, often come from their tails and are weighted.
        paired: Whether each run keeps in step with one of a nearby network, as in `pair`.
    """

    structure: Structure
    sparse: bool
    halts: bool = False
    continuous: bool = False
    groups_laws: bool = False
    room: int = DEFAULT_ROOM
    tilted: bool = False
    widened: bool = False
    paired: bool = False

    @functools.cached_property
    def forms(self) -> tuple[LawForm, ...]:
        return common_forms(self.structure) if self.sparse and self.groups_laws else ()

    @functools.cached_property
    def tabled(self) -> np.ndarray:
        """The reactions in the table: those with a fixed constant, then those of each form."""
        fixed = _fixed_mass_action(self.structure) if self.sparse else np.zeros(0, int)
        return np.concatenate([fixed, *(form.reactions for form in self.forms)])

    @property
    def stacked(self) -> bool:
        """Whether the reactions outside the table are so many that they are one array."""
        return self.groups_laws and len(self.unrolled) > _MOST_UNROLLED

    @functools.cached_property
    def unrolled(self) -> tuple[int, ...]:
        everything = np.arange(len(self.structure.reactions))
        return tuple(np.setdiff1d(everything, self.tabled).tolist())

    @functools.cached_property
    def order(self) -> np.ndarray:
        """The network's index of each reaction as the step numbers it: unrolled ones first."""
        return np.concatenate([np.array(self.unrolled, int), self.tabled])

    @property
    def none(self) -> int:
        """The step's number for no reaction."""
        return len(self.structure.reactions)

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """The step's number for each of the network's reactions."""
        return np.argsort(self.order)

    @property
    def completions(self) -> range:
        """The step's number for the completion of each delayed step."""
        return range(self.none + 1, self.none + 1 + len(self.structure.steps))

    @functools.cached_property
    def rules(self) -> tuple[Expr | Function, ...]:
        """The derivative of each variable that has a rate rule."""
        return tuple(rate_of(r) for r in self.structure.reactions if r.role == "rate rule")

    @functools.cached_property
    def other_expressions(self) -> list[Expr | Function]:
        """All that a run evaluates besides its rates."""
        structure = self.structure
        found: list[Expr | Function] = [*structure.sizes, *structure.ruled, *self.rules]
        for event in structure.events:
            found += [event.condition, event.delay or 0.0]
            found += [x for k, v in event.assignments for x in (k, structure.as_drawn(k, v))]
        resized = (name for name in structure.ruled if name in structure.resized)
        return found + [structure.units[name].relative_volume for name in resized]

    @functools.cached_property
    def read(self) -> set[str]:
        """The names that varying rates and events read or assign."""
        rates = [self.structure.rates[j] for j in self.structure.varying]
        return self.structure.reads([*rates, *self.other_expressions])

    @functools.cached_property
    def read_singly(self) -> set[str]:
        """Those of them that are not only read as the entries of an array."""
        structure = self.structure
        written_out = set() if self.stacked else {*self.unrolled} & {*structure.varying}
        rates = [structure.rates[j] for j in written_out]
        return structure.reads([*rates, *self.other_expressions])

    @functools.cached_property
    def whole(self) -> np.ndarray:
        """Which species are counted in whole molecules."""
        return self.structure.whole & (not self.continuous)

    @functools.cached_property
    def clocked_switches(self) -> tuple[Call, ...]:
        """The switches in event conditions and rate rules that time can flip."""
        switches = (*event_switches(self.structure), *switches_in(self.structure, self.rules))
        return tuple(filter(self.drifts, dict.fromkeys(switches)))

    def drifts(self, law: Expr | Function) -> bool:
        """Whether it can change between firings."""
        structure = self.structure
        return not structure.reads([law]).isdisjoint({"t", *structure.inputs, *structure.ruled})

    @functools.cached_property
    def timed(self) -> bool:
        """Whether a propensity can change between firings."""
        structure = self.structure
        if not structure.ruled:
            return bool(structure.clocks)
        firing = [r for r in structure.reactions if r.role is None]
        laws = [*map(rate_of, firing), *(name for r in firing for name, _ in r.reactants)]
        return any(map(self.drifts, laws))

    def stepwise_in(self, laws: Iterable[Expr | Function]) -> list[int]:
        """The species that these laws read, other than variables with a rate rule."""
        structure = self.structure
        read = structure.reads(laws) - {*structure.ruled}
        return [i for i, name in enumerate(structure.species) if name in read]

    @functools.cached_property
    def delays_events(self) -> bool:
        return any(event.delay is not None for event in self.structure.events)

    @functools.cached_property
    def watches_state(self) -> bool:
        """Whether a firing can change an event's condition."""
        return bool(self.stepwise_in(event.condition for event in self.structure.events))

    @property
    def all_in_table(self) -> bool:
        """Whether the table is nearly all that a step works on, so that lanes share little work."""
        structure, few = self.structure, len(self.unrolled) <= _FEW_UNROLLED
        plain = not (structure.events or structure.clocks or structure.functions or structure.sizes)
        return self.sparse and few and plain

    @property
    def thinned(self) -> bool:
        """Whether a step of the method can turn out to fire no reaction."""
        return bool(self.sparse or self.timed or self.structure.steps)

    @property
    def has_segments(self) -> bool:
        """Whether a run ever has to stop for anything but an output."""
        structure = self.structure
        return bool(self.sparse or structure.events or structure.clocks or structure.ruled)


def _fixed_mass_action(structure: Structure) -> np.ndarray:
    varying = set(structure.varying)
    fixed = (r.mass_action and j not in varying for j, r in enumerate(structure.reactions))
    return np.flatnonzero(np.fromiter(fixed, bool))


@functools.lru_cache(maxsize=128)
def layout_of(
    structure: Structure,
    sparse: bool | None = None,
    halts: bool = False,
    continuous: bool = False,
    groups_laws: bool = False,
    room: int = DEFAULT_ROOM,
) -> ReactionLayout:
    """The layout for a structure. By default it is sparse if the network is large."""
    if structure.ruled or structure.dilution:
        # Tables, forms and stacks read every species straight from its count.
        sparse, groups_laws = False, False
    laws = sum(len(form.reactions) for form in common_forms(structure)) if groups_laws else 0
    weight = len(_fixed_mass_action(structure)) + _LAW_WEIGHT * laws
    sparse = weight > _MOST_UNROLLED if sparse is None else sparse and weight > 0
    return ReactionLayout(structure, sparse, halts, continuous, groups_laws, room)
