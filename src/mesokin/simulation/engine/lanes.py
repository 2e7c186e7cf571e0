"""The state of the runs in progress, one to a lane. Lanes are the last axis of every array.

Lanes run out of step. Each takes steps until its clock passes its own `stop`, and then idles
until the block serves it: records an output, fires an event, or starts its next run.
"""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mesokin.network.named import Named
from mesokin.network.state import UNCHANGED, Regime, State
from mesokin.numerics.interval import Interval
from mesokin.numerics.streams import Stream
from mesokin.simulation.engine.model import Counts
from mesokin.simulation.engine.queue import Queue

Tree = TypeVar("Tree")


class Widening(NamedTuple):
    """For draws from the tails: the length of the run, and the log of their weight so far."""

    span: Float[Array, " lanes"]
    log_weight: Float[Array, " lanes"]

    def after(self, log_weight: Array | float) -> "Widening":
        return self._replace(log_weight=self.log_weight + log_weight)


class Segment(NamedTuple):
    """A stretch of a run from one discontinuity to the next, and all that holds still in it.

    Attributes:
        until: When it ends, at the latest.
        halted: Whether it has ended, so that the lane must not take another step.
        regime: The assigned parameters, the events' memory, and the present pieces of inputs and
            of variables with a rate rule.
        window: The length of time to try next for bounding the rates that depend on time.
        rounds: The events fired at this instant.
        stride: The length of the next step of the rate rules.
        widening: None unless the layout is widened.
        ranges: Between which values each variable with a rate rule stays, if rates read one.
    """

    until: Float[Array, " lanes"]
    halted: Bool[Array, " lanes"]
    regime: Regime
    window: Float[Array, " lanes"]
    rounds: Int[Array, " lanes"]
    stride: Float[Array, " lanes"] | None = None
    widening: Widening | None = None
    ranges: tuple[Interval, ...] | None = None


class Lanes(NamedTuple):
    """The runs in progress.

    Attributes:
        counts: The molecules of each species.
        t: When the next reaction fires. It is NaN once a propensity has been invalid.
        reaction: Which one. It is drawn one step and applied the next, or XLA would recompute
            every propensity once for each species. It can be one of the layout's `completions`.
        stop: The time past which the lane must not go unserved; -∞ once its run is over.
        stream: The run's random numbers.
        firings: The reactions fired so far.
        segment: None if the network has nothing to stop for but outputs.
        memory: What the method keeps besides.
        score: The derivative of the path's log-likelihood, if one is wanted.
        queues: The steps under way, for each delayed step of the network.
        fault: The status of the run's bursts and steps, if the network has any.
    """

    counts: Counts
    t: Float[Array, " lanes"]
    reaction: Int[Array, " lanes"]
    stop: Float[Array, " lanes"]
    stream: Stream
    firings: Int[Array, " lanes"]
    segment: Segment | None
    memory: Any
    score: Any
    queues: tuple[Queue, ...] | None = None
    fault: Int[Array, " lanes"] | None = None


def state_of(counts: Counts, t: Array, segment: Segment | None) -> State:
    """That of one lane."""
    return State(t, counts, UNCHANGED if segment is None else segment.regime)


def assigned_in(segment: Segment | None) -> Named:
    """The parameters that events assign."""
    return Named((), jnp.zeros(0)) if segment is None else segment.regime.assigned


def shortest_step(t: Array) -> Array:
    """About the least that the clock can advance."""
    return 4e-16 * jnp.abs(t) + 1e-100


def select(condition: Bool[Array, " lanes"], chosen: Tree, otherwise: Tree) -> Tree:
    """Lane by lane, one tree or the other."""
    return jax.tree.map(lambda a, b: b if a is b else jnp.where(condition, a, b), chosen, otherwise)
