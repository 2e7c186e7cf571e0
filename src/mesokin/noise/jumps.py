"""What one firing changes, by its moments. Only bursts make that random."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mesokin.network.kinetics import Kinetics
from mesokin.network.state import State
from mesokin.network.structure import Structure
from mesokin.numerics.product import product


class Jumps(NamedTuple):
    """The mean and the variance of each change, in molecules. Bursts are independent."""

    mean: Float[Any, "species reactions"]
    variance: Float[Any, "species reactions"]

    def scatter(self, rates: Float[Array, " reactions"], effect: Float[Any, "n species"]) -> Array:
        """What the sizes' variance adds to the diffusion of the `effect` of each molecule."""
        return product(effect * product(self.variance, rates), effect.T)


def jump_moments(kinetics: Kinetics, state: State) -> Jumps:
    structure = kinetics.structure
    if not structure.bursts:
        return Jumps(structure.stoichiometry, np.zeros(structure.stoichiometry.shape))
    sizes = kinetics.burst_sizes(state)
    return Jumps(
        structure.stoichiometry + _placed(structure, [size.mean for size in sizes]),
        _placed(structure, [size.variance for size in sizes]),
    )


def _placed(structure: Structure, values: Sequence[Any]) -> Float[Array, "species reactions"]:
    """One value for each burst, summed where the stoichiometry has its place."""
    reactions, species, _ = zip(*structure.bursts, strict=True)
    rows = np.equal.outer(np.arange(len(structure.species)), species)
    columns = np.equal.outer(reactions, np.arange(len(structure.reactions)))
    return product(rows * jnp.array(values, float), 1.0 * columns)
