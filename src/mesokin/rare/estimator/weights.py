"""Biased firing, and the weight that undoes the bias.

A sampler fires reaction j at the rate γ_j a_j. Holding a state for a time τ then multiplies the
weight by exp(τ Σ (γ_j − 1) a_j), and firing j divides it by γ_j. Where a_j moves with time, only
its lower bound over the wait is multiplied, so the integral is still a product and stays exact.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mesokin.network.scope import Scope
from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure
from mesokin.numerics import streams
from mesokin.numerics.interval import enclose
from mesokin.rare.estimator.problem import RareProblem
from mesokin.rare.target import Target
from mesokin.simulation.engine.lanes import Lanes, Segment, assigned_in, state_of
from mesokin.simulation.engine.model import Counts, JumpModel

Matrix = Float[Array, "reactions lanes"]
Vector = Float[Array, " lanes"]

# An unbiased lane feels this much of the bias, which rounds to nothing beside a propensity. Its
# weight needs the whole bias, and dividing gets that back in half the time of computing it again.
_MUTED = 2.0**-200


class Situation(NamedTuple):
    """What a sampler may look at.

    Attributes:
        distances: To each clause, now and then after each reaction.
        t: The time of the last firing or stop.
        left: The time until `t_max`.
        stage: The number of the present stretch of time.
        span: Its length.
    """

    structure: Structure
    counts: Counts
    propensities: Matrix
    distances: list[Float[Array, "1+reactions lanes"]]
    t: Vector
    left: Vector
    stage: Int[Array, ""]
    span: Float[Array, ""]


class Weight(NamedTuple):
    """The log of each lane's weight, and what its path has met.

    Attributes:
        negative: Whether a factor has been negative.
        triggered: Whether the condition of each of the network's own events has held.
        founder: The lane that each descends from at t = 0, if lanes have models of their own.
    """

    log: Vector
    negative: Bool[Array, " lanes"]
    triggered: Bool[Array, "events lanes"]
    founder: Int[Array, " lanes"] | None = None


class Weighting(NamedTuple):
    """A rule for the factors γ as the jump step's `Bias`, during one stretch of time.

    Attributes:
        unbiased: The lanes that fire at the true rates. They are weighed as if they did not.
    """

    factors: Callable[[Situation], Matrix]
    problem: RareProblem
    stage: Int[Array, ""]
    span: Float[Array, ""]
    unbiased: Bool[Array, " lanes"] | None

    @property
    def _strength(self) -> Vector | float:
        return 1.0 if self.unbiased is None else jnp.where(self.unbiased, _MUTED, 1.0)

    def added(self, model: JumpModel, lanes: Lanes, horizon: Array) -> Matrix:
        assert lanes.segment is not None
        end = jnp.minimum(lanes.segment.until, horizon)
        floors = jnp.stack(model.per_lane(_floors, lanes.counts, lanes.segment, lanes.t, end))
        distances = distances_of(self.problem.target, model, lanes, model.structure.stoichiometry)
        timing = (lanes.t, self.problem.t_max - lanes.t, self.stage, self.span)
        factors = self.factors(Situation(model.structure, lanes.counts, floors, distances, *timing))
        # No other reaction may make up for a negative rate in the total.
        excess = jnp.where(factors < 0, -jnp.inf, factors - 1)
        return jnp.where(floors > 0, excess * floors, 0.0) * self._strength

    def weigh(
        self, model: JumpModel, lanes: Lanes, added: Matrix, t: Vector, reaction: Array
    ) -> Weight:
        assert lanes.segment is not None
        added = added * (1 / self._strength)
        when = t if model.layout.timed else lanes.t
        propensities = model.per_lane(_propensities, lanes.counts, lanes.segment, when)
        own_rate, own_added, total_added = 1.0, 0.0, 0.0
        for j in range(len(added)):
            own_rate = jnp.where(reaction == j, propensities[j], own_rate)
            own_added = jnp.where(reaction == j, added[j], own_added)
            total_added += added[j]
        fires = (t < lanes.stop) & (reaction < model.layout.none)
        change = total_added * (jnp.minimum(t, lanes.stop) - lanes.t)
        change -= streams.log(jnp.where(fires, (own_rate + own_added) / own_rate, 1.0))

        weight = lanes.memory.weight
        drawn = (lanes.reaction >= 0) & ~lanes.segment.halted
        return weight._replace(
            log=jnp.where(drawn, weight.log + change, weight.log),
            negative=weight.negative | (drawn & (total_added == -jnp.inf)),
        )


def reweighted(lanes: Lanes, **fields: Array) -> Lanes:
    """The lanes with other fields in their `Weight`."""
    weight = lanes.memory.weight._replace(**fields)
    return lanes._replace(memory=lanes.memory._replace(weight=weight))


def distances_of(
    target: Target, model: JumpModel, lanes: Lanes, change: np.ndarray | None = None
) -> list[Float[Array, "1+moves lanes"]]:
    """Each lane's distance to each clause, now and after each column of changes in the counts."""
    steps = np.zeros((len(lanes.counts), 1)) if change is None else np.pad(change, ((0, 0), (1, 0)))
    # Mapping over the lanes would put them first, and XLA vectorises only along the last axis.
    counts = [row + step[:, None] for row, step in zip(lanes.counts, steps, strict=True)]
    scope = scope_of(model, lanes, counts)
    return [jnp.broadcast_to(distance, counts[0].shape) for distance in target.distances(scope)]


def scope_of(model: JumpModel, lanes: Lanes, counts: Any) -> Scope:
    """All names but the time, for all lanes at once, if they had these counts."""
    parameters = assigned_in(lanes.segment)
    assigned = dict(zip(parameters, parameters.array, strict=True))
    return model.scope(State(0.0, counts, Regime(assigned)))


def _propensities(model: JumpModel, counts: Counts, segment: Segment, t: Array) -> list[Array]:
    return [jnp.maximum(a, 0.0) for a in model.unrolled(state_of(counts, t, segment))]


def _floors(
    model: JumpModel, counts: Counts, segment: Segment, start: Array, end: Array
) -> list[Array]:
    """Lower bounds on one lane's propensities over a window of time."""
    if not model.layout.timed:
        return _propensities(model, counts, segment, start)

    def at(t: Array) -> Array:
        return jnp.stack(_propensities(model, counts, segment, t))

    return list(enclose(at, start, jnp.maximum(start, end)).bounds.lo)
