"""Which species and assigned parameters vary independently of each other, at all times."""

from collections.abc import Collection, Hashable, Iterable
from typing import TypeVar

import numpy as np

from mesokin.master.events.rules import rules_of
from mesokin.network.influence import read_species
from mesokin.network.structure import Structure

Member = TypeVar("Member", bound=Hashable)


def independent_groups(
    structure: Structure, watched: Collection[str], correlated: Iterable[Iterable[str]]
) -> list[set[str]]:
    """All that varies and matters to the `watched` names, in groups that nothing links.

    A reaction or an event links all that it reads and changes, and so does being `correlated` at
    the start. What never changes links nothing.
    """
    (transitions, rules), species = rules_of(structure, watched, None), np.array(structure.species)
    varying = [*species[transitions.counted].tolist(), *(rules.registers if rules else ())]
    links = [*(structure.reads([name]) for name in varying), *correlated]
    for j, change in zip(transitions.reactions, transitions.change, strict=True):
        touched = species[(change != 0) | read_species(structure)[j]].tolist()
        links.append(structure.reads([structure.rates[j], *touched]))
    for event in rules.events if rules else ():
        sides = (side for assignment in event.assignments for side in assignment)
        links.append(structure.reads([event.condition, *sides]))
    groups = merged({*varying}.intersection(link) for link in links)
    return sorted(groups, key=lambda group: min(map(varying.index, group)))


def merged(links: Iterable[Collection[Member]]) -> list[set[Member]]:
    """The smallest groups that hold each link whole."""
    groups: list[set[Member]] = []
    for link in filter(None, links):
        touched = [group for group in groups if not group.isdisjoint(link)]
        groups = [*(group for group in groups if group.isdisjoint(link)), set(link).union(*touched)]
    return groups
