"""A guide for few molecules, which is fitted to the backward master equation.

For each clause of the event and each knot in time, the log-odds of h are a curve in the level plus
a plane in the counts that turns along the level.
"""

import functools
import math
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.rare.guide import RUNGS, STAGES, Guide
from mesokin.rare.weights import Matrix, Situation

PLANES = 8

_LEAST_FACTOR = math.exp(-4)


def largest_factor(firings: Any, xp: ModuleType = jnp) -> Any:
    """The limit on the factor of a reaction that would fire this often in a stage if left alone.

    It lets any reaction, however slow, fire almost at once.
    """
    return xp.maximum(20.0, 30.0 / (firings + 1e-300))


class Ladder(NamedTuple):
    """Where the nodes of the curve stand: on every level or, for a far target, ever further apart.

    Node i is at level 1 + i + `stretch` i². The planes stand at the levels `posts`, which crowd
    towards the target: there the curve bends most, and fast reactions need the planes to follow it.
    """

    last: Any
    stretch: Any
    posts: Float[Any, " planes"]

    @classmethod
    def spanning(cls, highest: float, start: float) -> "Ladder":
        last = float(np.clip(np.ceil(highest - 1 - 1e-6), 1, RUNGS - 1))
        posts = 1 + np.arange(PLANES) + max(start - PLANES, 0.0) * np.linspace(0, 1, PLANES) ** 3
        return cls(last, max(highest - 1 - last, 0.0) / last**2, posts)

    def level(self, node: Any) -> Any:
        return 1 + node + self.stretch * node**2

    def position(self, level: Any, xp: ModuleType = jnp) -> Any:
        """The place of a level among the nodes. The curve goes on straight for a few beyond."""
        above = xp.maximum(level - 1, 0.0)
        return xp.minimum(2 * above / (1 + xp.sqrt(1 + 4 * self.stretch * above)), self.last + 3)

    def shares(self, level: Any, xp: ModuleType = jnp) -> list[Any]:
        """How much each plane counts at a level."""
        passed = [
            xp.clip((level - low) * (1 / (high - low)), 0, 1) for low, high in pairwise(self.posts)
        ]
        return [before - after for before, after in pairwise([1.0, *passed, 0.0])]


class Marks(NamedTuple):
    """Ranges of a count, or of a weighted sum of counts. The log-odds may bend at their ends."""

    weights: Float[Any, "marks species"]
    low: Float[Any, " marks"]
    high: Float[Any, " marks"]

    def passed(self, counts: Float[Any, "*states species"]) -> Float[Any, "*states marks"]:
        """How much of each range lies below the count."""
        return ((counts @ self.weights.T - self.low) / (self.high - self.low)).clip(0.0, 1.0)


class Value(NamedTuple):
    """The log-odds of meeting one clause.

    Attributes:
        curve: The value at each node.
        planes: The coefficients of the counts, of the level and of 1.
        steps: The coefficients of the marks.
    """

    ladder: Ladder
    marks: Marks
    curve: Float[Any, "*knots nodes"]
    planes: Float[Any, "*knots planes species+2"]
    steps: Float[Any, "*knots planes marks"]

    @classmethod
    def flat(cls, ladder: Ladder, species: int) -> "Value":
        shapes = ((RUNGS,), (PLANES, species + 2), (PLANES, 0))
        marks = Marks(np.zeros((0, species)), np.zeros(0), np.ones(0))
        return cls(ladder, marks, *(np.zeros((STAGES + 1, *shape)) for shape in shapes))

    def between(self, first: Int[Array, ""], second: Int[Array, ""]) -> "Value":
        """The average of two knots."""
        return Value(*self[:2], *((x[first] + x[second]) / 2 for x in self[2:]))

    def log_odds(
        self,
        counts: Float[Array, "species lanes"],
        change: Float[np.ndarray, "species moves"],
        levels: Float[Array, "1+moves lanes"],
    ) -> Float[Array, "1+moves lanes"]:
        """The value at one knot, now and after each change."""
        position = self.ladder.position(levels)
        node = jnp.minimum(position, self.ladder.last - 1).astype(jnp.int32)
        below, above = (
            x.at[node].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for x in (self.curve[:-1], self.curve[1:])
        )
        slopes, by_level, constant = self.planes[:, :-2], self.planes[:, -2], self.planes[:, -1]
        change = np.pad(change, ((0, 0), (1, 0)))
        now, moved = slopes @ counts, (slopes @ change + constant[:, None])[..., None]
        if len(self.marks.low):
            passed = self.marks.passed(counts.T + change.T[:, None])
            moved += jnp.einsum("pk,mlk->pml", self.steps, passed)
        total = below + (position - node) * (above - below)
        for m, share in enumerate(self.ladder.shares(levels)):
            total += share * (now[m] + moved[m] + by_level[m] * levels)
        return total


class FittedGuide(Guide):
    """A value for each clause.

    Attributes:
        ignored: For each clause 0, or infinity to leave it out.
    """

    values: tuple[Value, ...]
    ignored: Float[Any, " clauses"]

    def suits(self, clauses: int, species: int) -> bool:
        return (len(self.values), self.values[0].marks.weights.shape[1]) == (clauses, species)

    def factors(self, now: Situation) -> Matrix:
        knots, change = (now.stage, now.stage + 1), now.structure.stoichiometry
        chances = self._chances(knots, now.counts, change, now.levels)[0]
        largest = largest_factor(now.propensities * now.span)
        return jnp.clip(chances[1:] / chances[0], _LEAST_FACTOR, largest)

    def log_chance(
        self, knot: Int[Array, ""], t: Float[Array, ""], counts: Array, levels: list[Array]
    ) -> Float[Array, " lanes"]:
        chances, log_unit = self._chances((knot, knot), counts, np.zeros((len(counts), 0)), levels)
        return jnp.log(chances[0]) + log_unit

    def _chances(
        self, knots: tuple[Array, Array], counts: Array, change: np.ndarray, levels: list[Array]
    ) -> tuple[Float[Array, "1+moves lanes"], Float[Array, " lanes"]]:
        """h now and after each change, in a unit that keeps it near 1; and the log of that unit.

        It takes no logarithm, which XLA does not vectorise.
        """
        logs = [
            jnp.where(level > 0, value.between(*knots).log_odds(counts, change, level), 1e3) - out
            for value, level, out in zip(self.values, levels, self.ignored, strict=True)
        ]
        log_unit = jnp.minimum(functools.reduce(jnp.maximum, [x[0] for x in logs]), 0.0)
        odds = sum(jnp.exp(jnp.minimum(x - log_unit, 600.0)) for x in logs)
        return odds / (1 + odds * jnp.exp(log_unit)), log_unit

    def rungs(self, levels: list[Array]) -> Float[Array, " lanes"]:
        places = (v.ladder.position(x[0]) for v, x in zip(self.values, levels, strict=True))
        nearest = functools.reduce(jnp.minimum, map(jnp.add, places, self.ignored))
        return jnp.minimum(nearest, RUNGS - 1.0)
