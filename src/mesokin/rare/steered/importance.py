"""The importance function of a guide for few molecules, which is fitted to the master equation.

For each clause of the event and each knot in time, the log-odds of h are a curve in the distance
plus a plane in the counts that turns along the distance.
"""

import functools
import math
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.rare.estimator.problem import RareProblem
from mesokin.rare.estimator.weights import Matrix, Situation
from mesokin.rare.steered.guide import STAGES, STRATA, SteeringGuide

NODES, PLANES = STRATA, 8
# A reaction that the guide wrongly holds back must still fire now and then.
_LEAST_FACTOR = math.exp(-4)
# Any reaction may be this many times faster, or fast enough to fire this often in a stage.
_LARGEST_FACTOR, _MOST_FORCED_FIRINGS = 20.0, 30.0
# Log-odds that stand for certainty. Their exponential is still a float.
_CERTAIN = 600.0


def largest_factor(firings: Any, xp: ModuleType = jnp) -> Any:
    """The limit on the factor of a reaction that would fire this often in a stage if left alone."""
    return xp.maximum(_LARGEST_FACTOR, _MOST_FORCED_FIRINGS / (firings + 1e-300))


class DistanceGrid(NamedTuple):
    """Where the nodes of the curve stand: at every step or, for a far target, ever further apart.

    Node i is at the distance 1 + i + `stretch` i². The planes stand at the `anchors`, which crowd
    towards the target: there the curve bends most, and fast reactions need the planes to follow it.
    """

    last: Any
    stretch: Any
    anchors: Float[Any, " planes"]

    @classmethod
    def spanning(cls, highest: float, start: float) -> "DistanceGrid":
        last = float(np.clip(np.ceil(highest - 1 - 1e-6), 1, NODES - 1))
        anchors = 1 + np.arange(PLANES) + max(start - PLANES, 0.0) * np.linspace(0, 1, PLANES) ** 3
        return cls(last, max(highest - 1 - last, 0.0) / last**2, anchors)

    def distance(self, node: Any) -> Any:
        return 1 + node + self.stretch * node**2

    def position(self, distance: Any, xp: ModuleType = jnp) -> Any:
        """The place of a distance among the nodes. The curve goes on straight for a few beyond."""
        above = xp.maximum(distance - 1, 0.0)
        return xp.minimum(2 * above / (1 + xp.sqrt(1 + 4 * self.stretch * above)), self.last + 3)

    def shares(self, distance: Any, xp: ModuleType = jnp) -> list[Any]:
        """How much each plane counts at a distance."""
        passed = [
            xp.clip((distance - low) * (1 / (high - low)), 0, 1)
            for low, high in pairwise(self.anchors)
        ]
        return [before - after for before, after in pairwise([1.0, *passed, 0.0])]


class Ramps(NamedTuple):
    """Ranges of a count, or of a weighted sum of counts. The log-odds may bend at their ends."""

    weights: Float[Any, "ramps species"]
    low: Float[Any, " ramps"]
    high: Float[Any, " ramps"]

    def passed(self, counts: Float[Any, "*states species"]) -> Float[Any, "*states ramps"]:
        """How much of each range lies below the count."""
        return ((counts @ self.weights.T - self.low) / (self.high - self.low)).clip(0.0, 1.0)


class ImportanceFunction(NamedTuple):
    """The log-odds of meeting one clause.

    Attributes:
        curve: The value at each node.
        planes: The coefficients of the counts, of the distance and of 1.
        steps: The coefficients of the ramps.
    """

    grid: DistanceGrid
    ramps: Ramps
    curve: Float[Any, "*knots nodes"]
    planes: Float[Any, "*knots planes species+2"]
    steps: Float[Any, "*knots planes ramps"]

    @classmethod
    def flat(cls, grid: DistanceGrid, species: int) -> "ImportanceFunction":
        shapes = ((NODES,), (PLANES, species + 2), (PLANES, 0))
        ramps = Ramps(np.zeros((0, species)), np.zeros(0), np.ones(0))
        return cls(grid, ramps, *(np.zeros((STAGES + 1, *shape)) for shape in shapes))

    def between(self, first: Int[Array, ""], second: Int[Array, ""]) -> "ImportanceFunction":
        """The average of two knots."""
        return ImportanceFunction(*self[:2], *((x[first] + x[second]) / 2 for x in self[2:]))

    def forecast(self, start: np.ndarray, distance: float) -> float:
        """log h at the start."""
        curve = np.interp(self.grid.position(distance, np), np.arange(NODES), self.curve[0])
        planes = self.planes[0] @ np.append(start, [distance, 1.0])
        planes += self.steps[0] @ self.ramps.passed(start)
        return float(-np.logaddexp(0.0, -curve - planes @ self.grid.shares(distance, np)))

    def log_odds(
        self,
        counts: Float[Array, "species lanes"],
        change: Float[np.ndarray, "species moves"],
        distances: Float[Array, "1+moves lanes"],
    ) -> Float[Array, "1+moves lanes"]:
        """The value at one knot, now and after each change."""
        position = self.grid.position(distances)
        node = jnp.minimum(position, self.grid.last - 1).astype(jnp.int32)
        below, above = (
            x.at[node].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for x in (self.curve[:-1], self.curve[1:])
        )
        slopes, by_distance, constant = self.planes[:, :-2], self.planes[:, -2], self.planes[:, -1]
        change = np.pad(change, ((0, 0), (1, 0)))
        now = slopes @ counts
        moved = (slopes @ change + constant[:, None])[..., None]
        if len(self.ramps.low):
            passed = self.ramps.passed(counts.T + change.T[:, None])
            moved += jnp.einsum("pk,mlk->pml", self.steps, passed)
        total = below + (position - node) * (above - below)
        for m, share in enumerate(self.grid.shares(distances)):
            total += share * (now[m] + moved[m] + by_distance[m] * distances)
        return total


class FittedGuide(SteeringGuide):
    """An importance function for each clause.

    Attributes:
        log_mixture: The log of how much each counts in h. A pilot follows one alone.
    """

    functions: tuple[ImportanceFunction, ...]
    log_mixture: Float[Any, " clauses"]

    def suits(self, problem: RareProblem) -> bool:
        shape = (len(self.functions), self.functions[0].ramps.weights.shape[1])
        return shape == (len(problem.target.clauses), len(problem.layout.structure.species))

    def factors(self, now: Situation) -> Matrix:
        knots, change = (now.stage, now.stage + 1), now.structure.stoichiometry
        chances = self._chances(knots, now.counts, change, now.distances)[0]
        largest = largest_factor(now.propensities * now.span)
        return jnp.clip(chances[1:] / chances[0], _LEAST_FACTOR, largest)

    def log_chance(
        self, knot: Int[Array, ""], t: Float[Array, ""], counts: Array, distances: list[Array]
    ) -> Float[Array, " lanes"]:
        chances, log_unit = self._chances(
            (knot, knot), counts, np.zeros((len(counts), 0)), distances
        )
        return jnp.log(chances[0]) + log_unit

    def _chances(
        self, knots: tuple[Array, Array], counts: Array, change: np.ndarray, distances: list[Array]
    ) -> tuple[Float[Array, "1+moves lanes"], Float[Array, " lanes"]]:
        """h now and after each change, in a unit that keeps it near 1; and the log of that unit.

        It takes no logarithm, which XLA does not vectorise.
        """
        logs = []
        for function, distance, mix in zip(
            self.functions, distances, self.log_mixture, strict=True
        ):
            log_odds = function.between(*knots).log_odds(counts, change, distance)
            logs.append(jnp.where(distance > 0, log_odds, _CERTAIN) + mix)
        log_unit = jnp.minimum(functools.reduce(jnp.maximum, [x[0] for x in logs]), 0.0)
        odds = sum(jnp.exp(jnp.minimum(x - log_unit, _CERTAIN)) for x in logs)
        return odds / (1 + odds * jnp.exp(log_unit)), log_unit

    def strata(self, distances: list[Array]) -> Float[Array, " lanes"]:
        places = (v.grid.position(x[0]) for v, x in zip(self.functions, distances, strict=True))
        nearest = functools.reduce(jnp.minimum, map(jnp.subtract, places, self.log_mixture))
        return jnp.minimum(nearest, NODES - 1.0)
