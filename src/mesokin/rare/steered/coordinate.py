"""The reaction coordinate: a state's distance to one clause, in NumPy, for building a guide."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from mesokin.master.condition import scope_at
from mesokin.master.space.transitions import Transitions
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.state import Regime, State
from mesokin.numerics.compiled import jit
from mesokin.rare.target import Target

CountArray = Float[np.ndarray, "*states species"]


class ReactionCoordinate(NamedTuple):
    """The distances and the propensities at any states."""

    kinetics: Kinetics
    moves: Transitions
    target: Target
    clause: int
    t_max: float

    def distances(self, counts: CountArray) -> Float[np.ndarray, "*states"]:
        with np.errstate(all="ignore"):
            distances = self.target.distances(scope_at(self.kinetics, counts, np), np)[self.clause]
        return np.broadcast_to(distances, counts.shape[:-1])

    def missing(self, counts: CountArray) -> Float[np.ndarray, "*states bounds"]:
        """The steps by which each bound fails, which are negative where it holds with room."""
        missing = self.target.missing(scope_at(self.kinetics, counts, np))[self.clause]
        return np.stack([np.broadcast_to(x, counts.shape[:-1]) for x in missing], axis=-1)

    def around(self, counts: CountArray) -> Float[np.ndarray, "*states 1+moves species"]:
        """Each state, and then where each move would take it."""
        return counts[..., None, :] + np.pad(self.moves.change, ((1, 0), (0, 0)))

    def propensities(
        self, counts: Float[np.ndarray, "states species"], t: float, assigned: np.ndarray
    ) -> Float[np.ndarray, "states moves"]:
        """With 0 for one that is invalid, as it may well be at a state that no path reaches."""
        setting = (self.kinetics, float(t), assigned)
        values = in_chunks(_propensities, setting, 2048, counts)[:, self.moves.reactions]
        return np.where((values > 0) & (values < np.inf), values, 0.0)


def in_chunks(function: Callable, shared: Any, size: int, *rows: np.ndarray) -> Any:
    """`function(shared, *rows)` on `size` rows at a time, so that it compiles once."""
    count = len(rows[0])
    chunks = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
    found = [function(shared, *(x[chunk] for x in rows)) for chunk in chunks]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *found)


@jit
def _propensities(setting: tuple[Kinetics, Array, Array], counts: Array) -> Array:
    kinetics, t, assigned = setting
    regime = Regime(Named(kinetics.structure.assigned, assigned))
    return jax.vmap(lambda n: kinetics.propensities(State(t, n, regime)))(counts)
