"""Initial counts that are drawn from a continuous distribution, and so rounded to whole molecules.

The rounding makes steps, which no quadrature resolves. But each count's chance is known, so such a
draw is made a part of the start.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mesokin.network.draws import source_of
from mesokin.network.expression import Call
from mesokin.network.kinetics import Kinetics
from mesokin.network.structure import Structure
from mesokin.numerics.distributions import COUNTS
from mesokin.numerics.lattice import nearest_count, require_few
from mesokin.process.population import Population
from mesokin.process.starts import Counts, Mask, Moments

# Beyond this normal score lies less than rounding leaves out of any start.
_SCORE = 7.5


def rounded_draws(structure: Structure) -> dict[str, Call]:
    """Those of counted species, if no other value is derived from them."""
    read = structure.reads(structure.derived.values())
    return {
        name: draw
        for name, draw in structure.varied.items()
        if name in structure.index
        and structure.whole[structure.index[name]]
        and not (draw.op in COUNTS or name in read)
    }


class Rounded(NamedTuple):
    """The part of a `Population` for one such species."""

    names: tuple[str]
    drawn: Call

    def _drawn_from(self, kinetics: Kinetics) -> Any:
        return source_of(self.drawn, kinetics.scope(kinetics.at_start))

    def _size(self, kinetics: Kinetics) -> Any:
        return kinetics.molecules_per_unit[kinetics.structure.index[self.names[0]]]

    def mean(self, kinetics: Kinetics) -> Array:
        return jnp.array([self._drawn_from(kinetics).mean], float)

    def moments(self, kinetics: Kinetics) -> Moments:
        return self.mean(kinetics), jnp.array([[self._drawn_from(kinetics).variance]], float)

    def probabilities(self, kinetics: Kinetics, counts: Counts, counted: Mask) -> Array:
        edges = jnp.maximum(counts + np.array([-0.5, 0.5]), 1e-100) / self._size(kinetics)
        above = self._drawn_from(kinetics).survival(edges)
        return jnp.maximum(above[:, 0] - above[:, 1], 0.0)

    def support(self, kinetics: Kinetics, counted: Mask, most: int) -> Counts:
        ends = np.asarray(self._drawn_from(kinetics).at_score(jnp.array([-_SCORE, _SCORE]))[0])
        low, high = nearest_count(ends.clip(0) * self._size(kinetics))
        require_few(high - low, most)
        return np.arange(low, high + 1)[:, None]


class WithRounded(Population):
    """With these draws for the species that the start does not give."""

    draws: tuple[tuple[str, Call], ...] = eqx.field(static=True)

    def parts(self, structure: Structure) -> list[Any]:
        parts = super().parts(structure)
        given = {name for part in parts for name in part.names}
        return [*parts, *(Rounded((name,), x) for name, x in self.draws if name not in given)]
