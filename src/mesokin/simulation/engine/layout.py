"""How a network is laid out for the jump step. All of it follows from the structure."""

import dataclasses
import functools

import numpy as np

from mesokin.network.expression import Call, Expr
from mesokin.network.structure import Structure
from mesokin.process.switches import event_switches, on_clock
from mesokin.simulation.engine.forms import LawForm, common_forms

# Up to this many mass-action reactions, computing them all at every step beats a table of bounds.
_MOST_UNROLLED = 120
# A law with a power or two takes as long to compute as several of those, and far longer to compile.
_LAW_WEIGHT = 5
# So many reactions beside a table cost a step no more than the search in it does.
_FEW_UNROLLED = 16


@dataclasses.dataclass(frozen=True)
class ReactionLayout:
    """The reactions split into those that are unrolled into code and those kept in a table.

    Attributes:
        sparse: Whether mass action with a fixed constant goes into the table.
        halts: Whether the last event ends a run.
        continuous: Whether amounts are never rounded to whole molecules.
        groups_laws: Whether laws of a common form go into the table too, if there is one, and
            the others are evaluated together if they are many.
    """

    structure: Structure
    sparse: bool
    halts: bool = False
    continuous: bool = False
    groups_laws: bool = False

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
    def event_expressions(self) -> list[Expr]:
        events = self.structure.events
        parts = (part for event in events for pair in event.assignments for part in pair)
        return [*(event.condition for event in events), *parts]

    @functools.cached_property
    def read(self) -> set[str]:
        """The names that varying rates and events read or assign."""
        rates = [self.structure.rates[j] for j in self.structure.varying]
        return self.structure.reads([*rates, *self.event_expressions])

    @functools.cached_property
    def read_singly(self) -> set[str]:
        """Those of them that are not only read as the entries of an array."""
        structure = self.structure
        written_out = set() if self.stacked else {*self.unrolled} & {*structure.varying}
        rates = [structure.rates[j] for j in written_out]
        return structure.reads([*rates, *self.event_expressions])

    @functools.cached_property
    def whole(self) -> np.ndarray:
        """Which species are counted in whole molecules."""
        return self.structure.whole & (not self.continuous)

    @functools.cached_property
    def clocked_switches(self) -> tuple[Call, ...]:
        """The switches in event conditions that time can flip."""
        return on_clock(self.structure, event_switches(self.structure))

    @functools.cached_property
    def watches_state(self) -> bool:
        """Whether a firing can change an event's condition."""
        read = self.structure.reads([event.condition for event in self.structure.events])
        return not read.isdisjoint(self.structure.species)

    @property
    def all_in_table(self) -> bool:
        """Whether the table is nearly all that a step works on, so that lanes share little work."""
        structure, few = self.structure, len(self.unrolled) <= _FEW_UNROLLED
        plain = not (structure.events or structure.clocks or structure.functions)
        return self.sparse and few and plain

    @property
    def thinned(self) -> bool:
        """Whether a candidate firing can turn out to be none."""
        return bool(self.sparse or self.structure.clocks)

    @property
    def has_segments(self) -> bool:
        """Whether a run ever has to stop for anything but an output."""
        return bool(self.sparse or self.structure.events or self.structure.clocks)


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
) -> ReactionLayout:
    """The layout for a structure. By default it is sparse if the network is large."""
    laws = sum(len(form.reactions) for form in common_forms(structure)) if groups_laws else 0
    weight = len(_fixed_mass_action(structure)) + _LAW_WEIGHT * laws
    sparse = weight > _MOST_UNROLLED if sparse is None else sparse and weight > 0
    return ReactionLayout(structure, sparse, halts, continuous, groups_laws)
