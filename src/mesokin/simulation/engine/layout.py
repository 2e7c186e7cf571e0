"""How a network is laid out for the jump step. All of it follows from the structure."""

import dataclasses
import functools

import numpy as np

from mesokin.network.expression import Call, Expr
from mesokin.network.structure import Structure
from mesokin.process.switches import event_switches, on_clock

# Up to this many mass-action reactions, computing them all at every step beats a table of bounds.
_MOST_UNROLLED = 120


@dataclasses.dataclass(frozen=True)
class ReactionLayout:
    """The reactions split into those that are unrolled into code and those kept in a table.

    Attributes:
        sparse: Whether mass action with a fixed constant goes into the table.
        halts: Whether the last event ends a run.
        continuous: Whether amounts are never rounded to whole molecules.
    """

    structure: Structure
    sparse: bool
    halts: bool = False
    continuous: bool = False

    @functools.cached_property
    def tabled(self) -> np.ndarray:
        return _tableable(self.structure) if self.sparse else np.zeros(0, int)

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
    def thinned(self) -> bool:
        """Whether a candidate firing can turn out to be none."""
        return bool(self.sparse or self.structure.clocks)

    @property
    def has_segments(self) -> bool:
        """Whether a run ever has to stop for anything but an output."""
        return bool(self.sparse or self.structure.events or self.structure.clocks)


def _tableable(structure: Structure) -> np.ndarray:
    varying = set(structure.varying)
    fixed = (r.mass_action and j not in varying for j, r in enumerate(structure.reactions))
    return np.flatnonzero(np.fromiter(fixed, bool))


@functools.lru_cache(maxsize=128)
def layout_of(
    structure: Structure, sparse: bool | None = None, halts: bool = False, continuous: bool = False
) -> ReactionLayout:
    """The layout for a structure. By default it is sparse if the network is large."""
    candidates = len(_tableable(structure))
    sparse = candidates > _MOST_UNROLLED if sparse is None else sparse and candidates > 0
    return ReactionLayout(structure, sparse, halts, continuous)
