"""Which species and assigned parameters vary independently of each other, at all times."""

from collections.abc import Collection, Hashable, Iterable
from typing import TypeVar

import numpy as np

from mesokin.master.events.rules import rules_of
from mesokin.network.expression import names_in
from mesokin.network.influence import read_species
from mesokin.network.structure import Structure

Member = TypeVar("Member", bound=Hashable)


def independent_groups(
    structure: Structure, watched: Collection[str], correlated: Iterable[Iterable[str]]
) -> list[set[str]]:
    """All that varies and matters to the `watched` names, in groups that nothing links.

    A reaction or an event links all that it reads and changes, and so does being `correlated` at
    the start, or reading a value that differs between cells. What never changes links nothing.
    """
    (transitions, rules), species = rules_of(structure, watched, None), np.array(structure.species)
    varying = [*species[transitions.counted].tolist(), *(rules.registers if rules else ())]
    links = [*(structure.reads([name]) for name in varying), *correlated]
    for j in transitions.reactions:
        reaction, read = structure.reactions[j], species[read_species(structure)[j]].tolist()
        links.append(
            structure.reads([structure.rates[j], *reaction.sizes, *reaction.changed, *read])
        )
    for event in rules.events if rules else ():
        sides = (side for assignment in event.assignments for side in assignment)
        links.append(structure.reads([event.condition, *sides]))
    links += [structure.reads([name]) for name in watched if varied_behind(structure, [name])]
    links = [{*varying}.intersection(link) | varied_behind(structure, link) for link in links]
    groups = [own for group in merged(links) if (own := group.intersection(varying))]
    return sorted(groups, key=lambda group: min(map(varying.index, group)))


def varied_behind(structure: Structure, names: Iterable[str]) -> set[str]:
    """The names with a `~` on which these, or their initial values, depend."""
    found = set(names) if structure.varied else set()
    definitions = {**structure.derived, **structure.formulas}
    for name in reversed(structure.evaluation_order) if found else ():
        found.update(names_in(definitions[name]) if name in found else ())
    return found.intersection(structure.varied)


def merged(links: Iterable[Collection[Member]]) -> list[set[Member]]:
    """The smallest groups that hold each link whole."""
    groups: list[set[Member]] = []
    for link in filter(None, links):
        touched = [group for group in groups if not group.isdisjoint(link)]
        groups = [*(group for group in groups if group.isdisjoint(link)), set(link).union(*touched)]
    return groups
