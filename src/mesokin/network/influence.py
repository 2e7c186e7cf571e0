"""Which reactions can affect which species and formulas, however indirectly."""

import functools

import numpy as np
from jaxtyping import Bool

from mesokin.network.structure import Structure


@functools.lru_cache(maxsize=128)
def read_species(structure: Structure) -> Bool[np.ndarray, "reactions species"]:
    """The species that each reaction's rate depends on."""
    reads = np.zeros((len(structure.reactions), len(structure.species)), bool)
    for row, reaction, rate in zip(reads, structure.reactions, structure.rates, strict=True):
        names = structure.reads([rate]) | {name for name, _ in reaction.reactants}
        row[[structure.index[name] for name in names & structure.index.keys()]] = True
    return reads


@functools.lru_cache(maxsize=128)
def downstream(structure: Structure, names: tuple[str, ...]) -> Bool[np.ndarray, "species names"]:
    """Whether a change in each species can reach each of `names`, itself included."""
    from scipy.sparse import csgraph, csr_array

    acts_on = csr_array(read_species(structure).T) @ csr_array(structure.stoichiometry.T != 0)
    reaches = np.isfinite(csgraph.shortest_path(acts_on, unweighted=True))
    reads = [structure.reads([name]) for name in names]
    direct = np.array([[k in read for read in reads] for k in structure.species], float)
    return reaches @ direct.reshape(len(reaches), len(names)) > 0
