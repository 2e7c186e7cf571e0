"""Conservation laws, and the independent coordinates of species that move while others do not."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.network.structure import Structure
from mesokin.numerics.exact import column_basis, null_space


def conservation_laws(
    stoichiometry: Float[np.ndarray, "species reactions"],
) -> Float[np.ndarray, "laws species"]:
    """A basis of the whole-number vectors L with L S = 0.

    Eliminating from the last species backwards gives each law one early species of its own. Free
    forms are usually declared before their complexes, so the laws tend to read as moiety totals.
    """
    laws = []
    for law in reversed(null_space(stoichiometry[::-1].T)):
        scale = math.lcm(*(weight.denominator for weight in law))
        laws.append([int(weight * scale) for weight in reversed(law)])
    return np.array(laws, dtype=float).reshape(len(laws), len(stoichiometry))


class Coordinates(NamedTuple):
    """Independent species y = `pick` x. A change in them changes all species by `link` Δy.

    They are NumPy matrices if they follow from the structure, and JAX ones if from the values.
    """

    pick: Any
    link: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Subsystem:
    """The moving species and the totals that they conserve among themselves.

    Attributes:
        members: The positions of the moving species.
        laws: Their conservation laws, over the members only.
        size: The number of species in the whole network.
    """

    members: np.ndarray
    laws: Float[np.ndarray, "laws members"]
    size: int

    @property
    def rank(self) -> int:
        """The number of independent species."""
        return len(self.members) - len(self.laws)

    @functools.cached_property
    def mask(self) -> np.ndarray:
        """Which of all species are members."""
        return np.isin(np.arange(self.size), self.members)

    @functools.cached_property
    def coordinates(self) -> Coordinates:
        """Coordinates that eliminate the earliest species of each law."""
        (tied, laws), identity = self.ties, np.eye(self.size)
        kept = np.setdiff1d(self.members, tied)
        return Coordinates(identity[kept], identity[:, kept] - identity[:, tied] @ laws[:, kept])

    @functools.cached_property
    def ties(self) -> tuple[np.ndarray, Float[np.ndarray, "laws species"]]:
        """The species that `coordinates` eliminates, and for each the law in which only it is 1."""
        eliminated, laws = column_basis(self.laws)
        return self.members[eliminated], laws @ np.eye(self.size)[self.members]

    def coordinates_at(self, levels: Float[Array, " species"]) -> Coordinates:
        """Coordinates that eliminate the most abundant species of each law.

        An eliminated species is a difference of the others, so a rare one would lose its digits.
        """
        if not len(self.laws):
            return self.coordinates
        abundance = jnp.nan_to_num(jnp.abs(lax.stop_gradient(levels)[self.members]))
        rows, columns = (jnp.arange(size) for size in self.laws.shape)

        def eliminate(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            laws, pivots = state
            open_entries = jnp.abs(laws) * (pivots.sum(axis=1, keepdims=True) == 0)
            column = jnp.argmax(jnp.where(open_entries.max(axis=0) > 1e-9, abundance, -1.0))
            row = jnp.argmax(open_entries[:, column])
            pivot_law = laws[row] / laws[row, column]
            cleared = laws - jnp.outer(laws[:, column], pivot_law)
            laws = jnp.where((rows == row)[:, None], pivot_law, cleared)
            return laws, pivots + jnp.outer(rows == row, columns == column)

        start = (jnp.asarray(self.laws), jnp.zeros(self.laws.shape))
        laws, pivots = lax.fori_loop(0, len(self.laws), eliminate, start)
        is_kept = pivots.sum(axis=0) == 0
        places = is_kept @ np.triu(np.ones((len(columns), len(columns))), 1)
        pick = (is_kept & (places == jnp.arange(self.rank)[:, None])).astype(float)
        embed = np.eye(self.size)[self.members]
        return Coordinates(pick @ embed, embed.T @ (pick.T - pivots.T @ laws @ pick.T))


@functools.lru_cache(maxsize=128)
def subsystem(structure: Structure, names: tuple[str, ...]) -> Subsystem:
    """The subsystem of the species `names`."""
    members = np.array(sorted(structure.index[name] for name in names), dtype=int)
    laws = conservation_laws(structure.directions[members])
    return Subsystem(members, laws, len(structure.species))


@functools.lru_cache(maxsize=128)
def accumulating(structure: Structure) -> tuple[str, ...]:
    """The species that nothing depends on and that no conservation law ties to the others.

    They count firings, so they have no stationary state, and the others' does not involve them.
    In cells that divide there are none.
    """
    if structure.division:
        return ()
    read = structure.reads([*structure.rates, *structure.sizes]) | set(structure.waiting)
    read.update(name for reaction in structure.reactions for name, _ in reaction.reactants)
    order = sorted(structure.species, key=lambda name: name not in read)
    chosen, weights = column_basis(structure.directions[[structure.index[k] for k in order]].T)
    unread = np.array([order[i] not in read for i in chosen], dtype=bool)
    adrift = {name for name, w in zip(order, weights.T, strict=True) if w[unread].any()}
    return tuple(name for name in structure.species if name in adrift)


def non_accumulating(structure: Structure) -> tuple[str, ...]:
    """The species that can have a stationary state."""
    left_out = set(accumulating(structure))
    return tuple(name for name in structure.species if name not in left_out)
