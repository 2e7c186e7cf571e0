"""Which reactions can affect which species and formulas, however indirectly."""

import functools
from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool

from mesokin.network.expression import Expr
from mesokin.network.structure import Structure


@functools.lru_cache(maxsize=128)
def read_species(structure: Structure) -> Bool[np.ndarray, "reactions species"]:
    """The species that each reaction's rate, bursts and delay depend on."""
    reads = np.zeros((len(structure.reactions), len(structure.species)), bool)
    for row, reaction, rate in zip(reads, structure.reactions, structure.rates, strict=True):
        names = structure.reads([rate, *reaction.sizes]) | {name for name, _ in reaction.reactants}
        row[[structure.index[name] for name in names & structure.index.keys()]] = True
    return reads


@functools.lru_cache(maxsize=128)
def changed_species(structure: Structure) -> Bool[np.ndarray, "reactions species"]:
    """The species that each reaction can change: at once, in a burst, or by its delayed step."""
    changes = structure.stoichiometry.T != 0
    for j, reaction in enumerate(structure.reactions):
        if reaction.sizes:
            changes[j] = np.isin(structure.species, reaction.changed)
    return changes


def upstream(structure: Structure, exprs: Iterable[Expr]) -> set[str]:
    """Every name on which the course of `exprs` depends, by way of reactions and events."""
    names, known = structure.reads(exprs), 0
    while known != len(names):
        known, causes = len(names), [structure.derived.get(name, 0.0) for name in names]
        for reaction, rate in zip(structure.reactions, structure.rates, strict=True):
            if not names.isdisjoint(reaction.changed):
                reactants = (name for half in reaction.halves for name, _ in half.reactants)
                causes += [rate, *reaction.sizes, *reactants]
        for event in structure.events:
            if values := [value for target, value in event.assignments if target in names]:
                causes += [event.condition, event.delay or 0.0, *values]
        names |= structure.reads(causes)
    return names


@functools.lru_cache(maxsize=128)
def downstream(structure: Structure, names: tuple[str, ...]) -> Bool[np.ndarray, "species names"]:
    """Whether a change in each species can reach each of `names`, itself included."""
    from scipy.sparse import csgraph, csr_array

    changes, reads = changed_species(structure), read_species(structure).copy()
    # Whatever removes a waiting molecule also changes what its step would have made.
    for j, step in structure.steps.items():
        reads[j] |= np.isin(structure.species, [name for name, _ in step.reactants])
    acts_on = csr_array(reads.T) @ csr_array(changes)
    reaches = np.isfinite(csgraph.shortest_path(acts_on, unweighted=True))
    shown = [structure.reads([name]) for name in names]
    direct = np.array([[k in read for read in shown] for k in structure.species], float)
    return reaches @ direct.reshape(len(reaches), len(names)) > 0


def feeds_back(structure: Structure, reaction: int) -> bool:
    """Whether what the delayed step of a reaction changes can reach the rate of that reaction."""
    step, read = structure.steps[reaction], read_species(structure)[reaction]
    changed = [structure.index[name] for name in (*step.change, *dict(step.bursts))]
    names = tuple(name for name, is_read in zip(structure.species, read, strict=True) if is_read)
    return bool(names and downstream(structure, names)[changed].any())
