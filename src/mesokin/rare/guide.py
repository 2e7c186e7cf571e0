"""A guide: an approximation of h, the chance of still meeting the event from a state.

Firing each reaction in proportion to a_j h(after) / h(now) would give every path the same weight.
A poor guide costs variance and never bias.
"""

import abc
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.rare.weights import Sampler

STAGES = 32
# The knots, as fractions of the time span. They crowd towards the end, where h changes fastest.
KNOTS = 1 - np.linspace(1, 0, STAGES + 1) ** 2
RUNGS = 96
EVENNESS = 0.2
DEFENCE = 0.25


class Guide(Sampler):
    """A sampler whose paths are also resampled at each knot, by their weight times h.

    Attributes:
        evenness: The share of the paths that resampling spreads evenly over the rungs.
        forecast: log h at the start.
        firings: What one path takes.
    """

    evenness: Float[Any, ""]
    defence: Float[Any, ""]
    forecast: Float[Any, ""]
    firings: Float[Any, ""]

    title: ClassVar[str] = "steered sampling"
    resampled: ClassVar[bool] = True

    @abc.abstractmethod
    def suits(self, clauses: int, species: int) -> bool:
        """Whether it has the shape for such an event and network."""

    @abc.abstractmethod
    def log_chance(
        self, knot: Int[Array, ""], t: Float[Array, ""], counts: Array, levels: list[Array]
    ) -> Float[Array, " lanes"]:
        """log h at a knot, which stands at time `t`."""

    @abc.abstractmethod
    def rungs(self, levels: list[Array]) -> Float[Array, " lanes"]:
        """How far each lane is from its nearest clause, from 0 to below `RUNGS`."""

    def on_device(self) -> Self:
        """The guide with arrays of one type for all its numbers, so that it compiles once."""
        return jax.device_put(jax.tree.map(lambda x: np.asarray(x, float), self))
