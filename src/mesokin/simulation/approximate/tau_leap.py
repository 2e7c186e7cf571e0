"""Adaptive tau-leaping.

Reactions that change only abundant species leap, by the weak trapezoidal rule of Anderson and
Koyama. The others are critical: they fire singly, by thinning, and the first candidate ends the
leap. With every reaction critical a step is an exact one. A burst is always critical.
"""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from mesokin.numerics import streams
from mesokin.numerics.interval import Interval
from mesokin.numerics.poisson import poisson
from mesokin.numerics.streams import Stream
from mesokin.process import features
from mesokin.simulation.approximate import stepsize
from mesokin.simulation.approximate.channels import (
    Channels,
    PerLane,
    PerReaction,
    PerSpecies,
    padded,
)
from mesokin.simulation.engine import pair
from mesokin.simulation.engine.aftermath import aftermath
from mesokin.simulation.engine.discontinuities import watch
from mesokin.simulation.engine.lanes import Lanes, select, shortest_step
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.model import JumpModel

Marks = Bool[Array, "reactions lanes"]

# A leap that is expected to fire fewer reactions than this gives way to an exact step.
_WORTHWHILE = 3.0
# The multiples of epsilon by which a critical propensity can grow during a leap and still be seen.
_MARGIN = 5.0


@dataclasses.dataclass(frozen=True)
class TauLeap(stepsize.Approximate):
    """Tau-leaping, for networks in which most firings involve only abundant species.

    Counts stay whole and non-negative, and conserved totals exact. Where a leap would gain nothing
    the steps are exact, though slower than those of `Exact`.

    Args:
        epsilon: The relative change that a propensity may make in one leap.
    """

    title: ClassVar[str] = "Tau-leaping"
    family: ClassVar[features.Family] = features.TAU_LEAPING

    def step(self, channels: Channels, lanes: Lanes) -> Lanes:
        return _step(channels, self.epsilon, lanes)

    def fresh_memory(self, model: JumpModel, lanes: Lanes) -> PerLane:
        """The longest leap to try, which falls when one fails."""
        return jnp.full_like(lanes.t, jnp.inf)


def _step(channels: Channels, epsilon: float, lanes: Lanes) -> Lanes:
    active, counts, t = lanes.t < lanes.stop, lanes.counts, lanes.t
    propensities, valid = channels.propensities(counts, t)
    leaping, longest = _partition(channels, counts, t, propensities, epsilon)
    shortest, layout = shortest_step(t), channels.model.layout
    window = jnp.maximum(jnp.minimum(pair.least(layout, longest), lanes.memory), shortest)
    window = jnp.where(active, jnp.minimum(window, lanes.stop - t), 0.0)
    bounds = Interval(propensities, propensities)
    if channels.structure.clocks:
        bounds = channels.bounds(counts, t, t + window)
    leaping &= jnp.sum(bounds.hi * leaping, axis=0) * window >= _WORTHWHILE
    leaping = pair.both(layout, leaping)
    leaps, highest = leaping.any(axis=0), pair.most(layout, bounds.hi)
    ceiling = jnp.where(leaping, 0.0, highest).sum(axis=0) * (1 + _MARGIN * epsilon * leaps)
    fits = ceiling < jnp.inf
    if channels.structure.clocks:
        fits &= jnp.all(~leaping | stepsize.steady_in_time(bounds, window, epsilon), axis=0)

    fits = pair.both(layout, fits)
    wait = streams.exponential(lanes.stream, 0) / ceiling
    tau = jnp.where(fits & valid, jnp.minimum(wait, window), 0.0)
    end = jnp.where(tau >= lanes.stop - t, lanes.stop, t + tau)
    own = streams.skip(lanes.stream, 2)
    counts, firings, sound = lax.cond(
        leaps.any(),
        lambda: _leap(channels, own, counts, t, tau, propensities, leaping),
        lambda: (counts, jnp.zeros_like(t), jnp.ones_like(leaps)),
    )
    fits &= pair.both(layout, sound) | ~leaps

    # The state and the time at the end of the leap decide what the candidate fires, if anything.
    propensities, still_valid = channels.propensities(counts, end)
    target = jnp.where(wait < window, streams.uniform(lanes.stream, 1) * ceiling, jnp.inf)
    single = _chosen(layout, jnp.where(leaping, 0.0, propensities), target)
    moved = lanes._replace(
        counts=counts + channels.change(single),
        t=end,
        firings=lanes.firings + (firings + single.sum(axis=0)).astype(int),
    )
    if channels.structure.bursts:
        fired = layout.none + jnp.matmul(layout.numbers - layout.none, single.astype(int))
        moved = aftermath(channels.model, moved, counts, fired)
    # A rate need not be valid at the stop itself, where the segment may be about to end.
    valid &= jnp.where(fits, still_valid | (end >= lanes.stop), window > shortest)
    lanes = select(active & fits, moved, lanes)
    lanes = lanes._replace(
        t=jnp.where(active & ~valid, jnp.nan, lanes.t),
        stream=streams.skip(lanes.stream, 2 + 2 * len(propensities), active),
        memory=jnp.where(active, stepsize.next_limit(lanes.memory, window, fits), lanes.memory),
    )
    return watch(channels.model, lanes, active & fits & valid)


def _partition(
    channels: Channels, counts: PerSpecies, t: PerLane, propensities: PerReaction, epsilon: float
) -> tuple[Marks, PerLane]:
    """The reactions that may leap, and for how long. One firing of any other changes too much."""
    tables, room = channels.structure.tables, stepsize.leeway(channels, counts, t, epsilon)
    allowed, leaping = padded(room.allowed, jnp.inf), jnp.ones(propensities.shape, bool)
    if bursts := channels.structure.bursts:
        leaping &= ~np.isin(np.arange(len(leaping)), [x.reaction for x in bursts])[:, None]
    for column, change in zip(tables.changed.T, tables.change.T, strict=True):
        leaping &= abs(change)[:, None] <= allowed[column]
    propensities, room = propensities * leaping, room._replace(response=room.response * leaping)
    longest = stepsize.longest_step(channels, counts, propensities, room, epsilon)
    futile = propensities.sum(axis=0) * longest < _WORTHWHILE
    return leaping & ~futile, jnp.where(futile, jnp.inf, longest)


def _leap(
    channels: Channels,
    stream: Stream,
    counts: PerSpecies,
    t: PerLane,
    tau: PerLane,
    propensities: PerReaction,
    leaping: Marks,
) -> tuple[PerSpecies, PerLane, Bool[Array, " lanes"]]:
    """The counts after a leap, its firings, and whether it kept to states that can occur."""
    size = len(propensities)

    def half(state: tuple, stream: Stream) -> tuple[tuple, None]:
        counts, firings, sound, rates = state
        means = jnp.where(leaping & sound, rates * (tau / 2), 0.0)
        fired = _firings(channels.model.layout, stream, means)
        counts += channels.change(fired)
        # Extrapolating through the midpoint cancels the first half's error in mean and variance.
        midway, valid = channels.propensities(counts, t + tau / 2)
        sound &= valid & jnp.all(counts >= 0, axis=0)
        rates = jnp.maximum(2 * midway - rates, 0.0)
        return (counts, firings + fired.sum(axis=0), sound, rates), None

    start = (counts, jnp.zeros_like(t), jnp.ones(t.shape, bool), propensities)
    halves = streams.branch(stream, 2 * size).reshape(2, size, -1)
    return lax.scan(half, start, halves)[0][:3]


def _firings(layout: ReactionLayout, stream: Stream, means: PerReaction) -> PerReaction:
    """Poisson numbers. Those of a pair have in common all that their means do."""
    if not layout.paired:
        return poisson(stream, means)
    common = pair.least(layout, means)
    own = jnp.stack([stream, streams.fork(stream, 0)])
    return poisson(own, jnp.stack([common, means - common])).sum(axis=0)


def _chosen(layout: ReactionLayout, propensities: PerReaction, target: PerLane) -> PerReaction:
    """One firing of the reaction at `target` in the running sum; none if that is past its end."""
    widths = pair.most(layout, propensities)
    ends = lax.associative_scan(jnp.add, widths)
    beyond = (ends > target) & (widths > 0)
    index = jnp.arange(len(propensities))[:, None]
    first = jnp.where(beyond, index, len(propensities)).min(axis=0)
    # In a pair each reaction is as wide as in either run, and fires in its own share of that.
    fires = (index == first) & (ends - target <= propensities) if layout.paired else index == first
    return fires.astype(float)
