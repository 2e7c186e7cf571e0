"""The hidden species of gamma delays, as sums that make up the species which the user wrote."""

import functools

import numpy as np
from jaxtyping import Float

from mesokin.network.structure import Structure
from mesokin.process.stages import shown_species, stage


@functools.lru_cache(maxsize=128)
def pooling(staged: Structure) -> Float[np.ndarray, "species shown"]:
    """The molecules of each shown species that one of each stands for."""
    sums = shown_species(staged).values()
    return np.array([[parts.get(name, 0.0) for parts in sums] for name in staged.species])


@functools.lru_cache(maxsize=128)
def totals_of(
    staged: Structure, stages: tuple[tuple[int, int], ...]
) -> Float[np.ndarray, "species delays"]:
    """The stages of each delay. A bound on their total spares the states in which all are full."""
    chains = [[stage(j, i + 1) for i in range(count)] for j, count in stages]
    return np.array([[name in chain for chain in chains] for name in staged.species], float)
