"""Biased firing, and the weight that undoes the bias.

A sampler fires reaction j at the rate γ_j a_j. Holding a state for a time τ then multiplies the
weight by exp(τ Σ (γ_j − 1) a_j), and firing j divides it by γ_j. Where a_j moves with time, only
its lower bound over the wait is multiplied, so the integral is still a product and stays exact.
"""

import abc
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure
from mesokin.numerics import streams
from mesokin.numerics.interval import enclose
from mesokin.rare.target import Target
from mesokin.simulation.engine.lanes import Lanes, Segment, assigned_in, state_of
from mesokin.simulation.engine.model import Counts, JumpModel

Matrix = Float[Array, "reactions lanes"]
Vector = Float[Array, " lanes"]


class Situation(NamedTuple):
    """What a sampler may look at.

    Attributes:
        levels: For each clause, the level now and then after each reaction.
        t: The time of the last firing or stop.
        left: The time until `t_max`.
        stage: The number of the present stretch of time.
        span: Its length.
    """

    structure: Structure
    counts: Counts
    propensities: Matrix
    levels: list[Float[Array, "1+reactions lanes"]]
    t: Vector
    left: Vector
    stage: Int[Array, ""]
    span: Float[Array, ""]


class Sampler(eqx.Module):
    """A rule for the factors γ. Its numbers are leaves, so new ones compile nothing."""

    title: ClassVar[str]
    # Whether its paths are resampled, so that a run is a whole replica of them.
    resampled: ClassVar[bool] = False

    @abc.abstractmethod
    def factors(self, now: Situation) -> Matrix:
        """γ for each reaction. One that is negative fails the run."""


class Weight(NamedTuple):
    """The log of each lane's weight, and what its path has met.

    Attributes:
        negative: Whether a factor has been negative.
        triggered: Whether the condition of each of the network's own events has held.
    """

    log: Vector
    negative: Bool[Array, " lanes"]
    triggered: Bool[Array, "events lanes"]


class Weighting(NamedTuple):
    """A sampler as the jump step's `Bias`, during one stretch of time."""

    sampler: Sampler
    target: Target
    t_max: Float[Array, ""]
    stage: Int[Array, ""]
    span: Float[Array, ""]

    def added(self, model: JumpModel, lanes: Lanes, horizon: Array) -> Matrix:
        assert lanes.segment is not None
        end = jnp.minimum(lanes.segment.until, horizon)
        floors = jnp.stack(model.per_lane(_floors, lanes.counts, lanes.segment, lanes.t, end))
        levels = levels_around(self.target, model, lanes, model.structure.stoichiometry)
        timing = (lanes.t, self.t_max - lanes.t, self.stage, self.span)
        factors = self.sampler.factors(
            Situation(model.structure, lanes.counts, floors, levels, *timing)
        )
        return jnp.where(floors > 0, jnp.where(factors < 0, -jnp.inf, factors - 1) * floors, 0.0)

    def weigh(
        self, model: JumpModel, lanes: Lanes, added: Matrix, t: Vector, reaction: Array
    ) -> Weight:
        assert lanes.segment is not None
        when = t if model.structure.clocks else lanes.t
        true = model.per_lane(_propensities, lanes.counts, lanes.segment, when)
        fires = (t < lanes.stop) & (reaction < model.layout.none)
        a, more, total = 1.0, 0.0, 0.0
        for j in range(len(added)):
            a, more = jnp.where(reaction == j, true[j], a), jnp.where(reaction == j, added[j], more)
            total += added[j]
        change = total * (jnp.minimum(t, lanes.stop) - lanes.t)
        change -= streams.log(jnp.where(fires, (a + more) / a, 1.0))
        weight, drawn = lanes.memory.weight, (lanes.reaction >= 0) & ~lanes.segment.halted
        negative = weight.negative | (drawn & (total == -jnp.inf))
        log = jnp.where(drawn, weight.log + change, weight.log)
        return weight._replace(log=log, negative=negative)


def levels_around(
    target: Target, model: JumpModel, lanes: Lanes, change: Float[np.ndarray, "species moves"]
) -> list[Float[Array, "1+moves lanes"]]:
    """Each clause's level in each lane, now and after each of these changes."""
    assert lanes.segment is not None
    # Mapping over the lanes would put them first, and XLA vectorises only along the last axis.
    steps, parameters = np.pad(change, ((0, 0), (1, 0))), assigned_in(lanes.segment)
    counts = [row + step[:, None] for row, step in zip(lanes.counts, steps, strict=True)]
    assigned = dict(zip(parameters, parameters.array, strict=True))
    scope = model.scope(State(0.0, counts, Regime(assigned)))
    return [jnp.broadcast_to(level, counts[0].shape) for level in target.levels(scope)]


def _propensities(model: JumpModel, counts: Counts, segment: Segment, t: Array) -> list[Array]:
    return [jnp.maximum(a, 0.0) for a in model.unrolled(state_of(counts, t, segment))]


def _floors(
    model: JumpModel, counts: Counts, segment: Segment, start: Array, end: Array
) -> list[Array]:
    """Lower bounds on one lane's propensities over a window of time."""
    if not model.structure.clocks:
        return _propensities(model, counts, segment, start)

    def at(t: Array) -> Array:
        return jnp.stack(_propensities(model, counts, segment, t))

    return list(enclose(at, start, jnp.maximum(start, end)).bounds.lo)
