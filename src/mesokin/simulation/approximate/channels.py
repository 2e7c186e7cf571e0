"""All reactions of all lanes at once, for the methods in which a step fires every one of them.

Mass action is read from the index tables, so that the code does not grow with the network.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mesokin.network.structure import Structure
from mesokin.numerics.interval import Interval, enclose
from mesokin.simulation.engine.lanes import Segment, state_of
from mesokin.simulation.engine.model import NEGLIGIBLE_FIRINGS, JumpModel, times

PerSpecies = Float[Array, "species lanes"]
PerReaction = Float[Array, "reactions lanes"]
PerLane = Float[Array, " lanes"]

# Beyond this many entries, the stoichiometry is applied by index and not as a matrix.
_DENSE_ENTRIES = 4000


class Channels(NamedTuple):
    """The reactions of a block's lanes, in the network's order, within their segments.

    Counts need not be whole, and a negative one is read as zero.

    Attributes:
        scales: Each propensity per combination of reactants, leaving out a rate that varies.
        horizon: The last output time.
    """

    model: JumpModel
    segment: Segment | None
    scales: PerReaction
    horizon: Float[Array, ""]

    @classmethod
    def of(cls, model: JumpModel, segment: Segment | None, horizon: Array) -> "Channels":
        numbers = model.numbers
        scales = jnp.concatenate([numbers.scales, numbers.table_scales])
        scales = scales[np.argsort(model.layout.order)]
        return cls(model, segment, scales if model.varied else scales[:, None], horizon)

    @property
    def structure(self) -> Structure:
        return self.model.structure

    def propensities(
        self, counts: PerSpecies, t: PerLane
    ) -> tuple[PerReaction, Bool[Array, " lanes"]]:
        """The propensities, and whether all of a lane's are valid."""
        combinations = self.combinations(counts)
        values = times(combinations, self.spread(self.laws(counts, t)))
        valid = (values * self.horizon >= -NEGLIGIBLE_FIRINGS) & (values < jnp.inf)
        return jnp.maximum(values, 0.0), valid.all(axis=0)

    def bounds(self, counts: PerSpecies, start: PerLane, end: PerLane) -> Interval:
        """Bounds on each propensity over a window of time, at fixed counts."""

        def one(
            model: JumpModel, counts: Array, segment: Segment, start: Array, end: Array
        ) -> Interval:
            varying = model.structure.varying
            return enclose(lambda t: _laws(model, counts, segment, t, varying), start, end).bounds

        laws = self.model.per_lane(one, counts, self.segment, start, end)
        combinations = self.combinations(counts)
        return Interval(*(jnp.maximum(times(combinations, self.spread(x)), 0.0) for x in laws))

    def factors(self, counts: PerSpecies) -> list[PerReaction]:
        """The mass-action factors: n, n - 1 and m for `2 N + M`, padded with ones."""
        tables, rows = self.structure.tables, padded(counts, 1.0)
        return [
            jnp.maximum(rows[column] - offset[:, None], 0.0)
            for column, offset in zip(tables.factors.T, tables.offsets.T, strict=True)
        ]

    def combinations(self, counts: PerSpecies) -> PerReaction:
        """The propensities without the rates that vary."""
        tables, product = self.structure.tables, self.scales
        for factor in self.factors(counts):
            product = product * factor
        for column, needed in zip(tables.changed.T, tables.needed.T[..., None], strict=True):
            if needed.any():
                lacking = (needed > 0) & (padded(counts, 1.0)[column] <= needed - 1)
                product = jnp.where(lacking, 0.0, product)
        return product

    def laws(
        self, counts: PerSpecies, t: PerLane, reactions: Sequence[int] | None = None
    ) -> Float[Array, "chosen lanes"]:
        """The rate constants or whole laws of these reactions, by default all that vary."""
        chosen = self.structure.varying if reactions is None else reactions
        return self.model.per_lane(
            functools.partial(_laws, reactions=chosen), counts, self.segment, t
        )

    def spread(self, laws: Float[Array, "varying lanes"], fill: float = 1.0) -> PerReaction:
        """A row for every reaction, from one for each that varies."""
        varying, size = self.structure.varying, len(self.structure.reactions)
        if not varying:
            return jnp.full((size, laws.shape[1]), fill)
        rows = np.full(size, len(varying))
        rows[list(varying)] = np.arange(len(varying))
        return padded(laws, fill)[rows]

    def change(self, firings: PerReaction, power: int | None = None) -> PerSpecies:
        """The stoichiometry, or that power of its absolute value, times `firings`."""
        structure, tables = self.structure, self.structure.tables

        def weights(change: np.ndarray) -> np.ndarray:
            return change if power is None else np.abs(change) ** power

        size = len(structure.species)
        if size * len(firings) <= _DENSE_ENTRIES:
            return jnp.asarray(weights(structure.stoichiometry)) @ firings
        rows, places = np.nonzero(tables.change)
        terms = weights(tables.change[rows, places])[:, None] * firings[rows]
        return jnp.zeros((size, firings.shape[1])).at[tables.changed[rows, places]].add(terms)


def padded(rows: Float[Array, "rows lanes"], fill: float) -> Float[Array, "rows+1 lanes"]:
    """With the extra row that the padding of an index table points to."""
    return jnp.pad(rows, ((0, 1), (0, 0)), constant_values=fill)


def _laws(
    model: JumpModel, counts: Array, segment: Segment | None, t: Array, reactions: Sequence[int]
) -> Float[Array, " chosen"]:
    scope = model.scope(state_of(jnp.maximum(counts, 0.0), t, segment))
    return jnp.array([scope.value(model.structure.rates[j]) for j in reactions], float)
