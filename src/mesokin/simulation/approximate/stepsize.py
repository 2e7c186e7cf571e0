"""How long a step may be if the propensities are to change little during it.

The bounds on the mean and the spread of each species' change are those of Cao, Gillespie and
Petzold. They say nothing at a high-count equilibrium, where all changes are relatively small but a
step longer than the relaxation time inflates the variance, so that time is a bound too.
"""

import abc
import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mesokin.errors import ModelError
from mesokin.network.expression import COMPARISONS, Call
from mesokin.network.structure import Structure
from mesokin.numerics.interval import Interval
from mesokin.process.switches import cause_of, event_switches, nodes_of, rate_switches
from mesokin.simulation.approximate.channels import (
    Channels,
    PerLane,
    PerReaction,
    PerSpecies,
    padded,
)
from mesokin.simulation.engine import pair
from mesokin.simulation.engine.lanes import Lanes, Segment, state_of
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.model import JumpModel, times
from mesokin.simulation.engine.simulator import Simulator

# The share of its distance from a threshold that a species is expected to cover in one step.
_APPROACH = 0.25


class Leeway(NamedTuple):
    """What the state allows a step to do.

    Attributes:
        allowed: The molecules by which each species may change. Infinite if nothing depends on it.
        response: How much each propensity changes, at most and to first order, if every count n
            changes by n + 1.
    """

    allowed: PerSpecies
    response: PerReaction


class _Dependence(NamedTuple):
    """Which species matter to a step, and how.

    Attributes:
        order: The highest mass-action order among the reactions that read each species; at least
            1 if a law reads it or a reaction consumes it; 0 if no propensity depends on it.
        changing: Whether some reaction changes each species.
        readers: For each changing species, the reactions whose varying rate reads it.
        thresholds: For each changing species, the switches and corners that read it.
    """

    order: Float[np.ndarray, " species"]
    changing: Bool[np.ndarray, " species"]
    readers: dict[int, tuple[int, ...]]
    thresholds: dict[int, tuple[Call, ...]]


@dataclasses.dataclass(frozen=True)
class Approximate(Simulator):
    """A simulator whose step fires every reaction, and changes no propensity by over `epsilon`."""

    epsilon: float = 0.03

    def __post_init__(self) -> None:
        if not (isinstance(self.epsilon, numbers.Real) and 0 < self.epsilon < 1):
            raise ModelError(
                "epsilon is the relative change that a propensity may make in one step: it must be "
                f"a plain number between 0 and 1, such as 0.03, not {self.epsilon!r}"
            )
        object.__setattr__(self, "epsilon", float(self.epsilon))

    @abc.abstractmethod
    def step(self, channels: Channels, lanes: Lanes) -> Lanes: ...

    def run(self, model: JumpModel, lanes: Lanes, horizon: Array, steps: int | Array) -> Lanes:
        lanes = pair.in_step(model.layout, lanes)
        if not model.structure.reactions:
            return lanes._replace(t=jnp.maximum(lanes.t, lanes.stop))
        channels = Channels.of(model, lanes.segment, horizon)

        def one(_: Array, lanes: Lanes) -> Lanes:
            return pair.in_step(model.layout, self.step(channels, lanes))

        return lax.fori_loop(0, steps, one, lanes)

    def service_cost(self, layout: ReactionLayout) -> float:
        return 1.0 if layout.has_segments else 0.25


def leeway(channels: Channels, counts: PerSpecies, t: PerLane, epsilon: float) -> Leeway:
    """The changes that move no propensity by more than `epsilon` of itself, and cross nothing."""
    dependence, counts = _dependence(channels.structure), jnp.maximum(counts, 0.0)
    response = _mass_action_response(channels, counts, t)
    order = jnp.broadcast_to(dependence.order[:, None], counts.shape)
    if dependence.readers:
        law_response, law_order = _law_response(channels, counts, t)
        response, order = response + law_response, jnp.maximum(order, law_order)
    allowed = jnp.where(order > 0, epsilon * counts / order, jnp.inf)
    for i, switches in dependence.thresholds.items():
        measure = functools.partial(_distance, i, switches, epsilon)
        distance = channels.model.per_lane(measure, counts, channels.segment, t)
        allowed = allowed.at[i].min(_APPROACH * distance)
    return Leeway(allowed, response)


def longest_step(
    channels: Channels, counts: PerSpecies, propensities: PerReaction, room: Leeway, epsilon: float
) -> PerLane:
    """The step that keeps each species within its allowance and resolves the fastest relaxation."""
    drift, variance = jnp.abs(channels.change(propensities)), channels.change(propensities, 2)
    pace = jnp.maximum(drift / room.allowed, variance / room.allowed**2)
    pace = jnp.where(variance > 0, pace, 0.0).max(axis=0)
    # The step is of second order: h relaxation times leave a relative error of about h² / 6.
    relaxation = fastest_relaxation(channels, counts, room.response) / math.sqrt(2 * epsilon)
    return 1 / jnp.maximum(pace, relaxation)


def fastest_relaxation(channels: Channels, counts: PerSpecies, response: PerReaction) -> PerLane:
    """A bound on the Jacobian's eigenvalues: its largest row sum, with species scaled by count."""
    matters = _dependence(channels.structure).order[:, None] > 0
    rates = channels.change(response, 1) / (jnp.maximum(counts, 0.0) + 1)
    return jnp.where(matters, rates, 0.0).max(axis=0)


def steady_in_time(
    bounds: Interval, step: PerLane, epsilon: float
) -> Bool[Array, "reactions lanes"]:
    """Whether the clock moves each propensity by at most `epsilon`, or by next to no firings."""
    spread = bounds.hi - bounds.lo
    return (spread <= epsilon * bounds.lo) | (spread * step <= 1e-3 * epsilon**2)


def next_limit(limit: PerLane, tried: PerLane, fitted: Bool[Array, " lanes"]) -> PerLane:
    """The longest step to try next. A step cut short by something else says nothing of it."""
    return jnp.where(fitted, jnp.maximum(limit, 1.25 * tried), tried / 2)


def _mass_action_response(channels: Channels, counts: PerSpecies, t: PerLane) -> PerReaction:
    factors, columns = channels.factors(counts), channels.structure.tables.factors.T
    moves = jnp.where(_dependence(channels.structure).changing[:, None], counts + 1, 0.0)
    response = jnp.zeros(())
    for k, column in enumerate(columns):
        others = factors[:k] + factors[k + 1 :]
        response += math.prod(others, start=padded(moves, 0.0)[column])
    rates = jnp.abs(channels.spread(channels.laws(counts, t)))
    return _finite(response * channels.scales * rates)


def _law_response(
    channels: Channels, counts: PerSpecies, t: PerLane
) -> tuple[PerReaction, PerSpecies]:
    """The response through varying rates, and the highest order of those that read each species.

    A law's order is the sum of its elasticities: 4 for the foot of a Hill function of exponent 4.
    """
    structure, readers = channels.structure, _dependence(channels.structure).readers
    place = {j: k for k, j in enumerate(structure.varying)}
    rows = {i: np.array([place[j] for j in reactions]) for i, reactions in readers.items()}
    laws = channels.laws(counts, t)
    slopes, elasticities = jnp.zeros_like(laws), jnp.zeros_like(laws)
    for i, reactions in readers.items():
        nudged, nudge = _nudged(counts, i)
        slope = _finite(jnp.abs(channels.laws(nudged, t, reactions) - laws[rows[i]]) / nudge)
        slopes = slopes.at[rows[i]].add(slope * (counts[i] + 1))
        elasticity = times(slope * counts[i], 1 / jnp.abs(laws[rows[i]]))
        elasticities = elasticities.at[rows[i]].add(elasticity)
    orders = elasticities + _orders(structure)[list(structure.varying), None]
    highest = jnp.stack([orders[row].max(axis=0) for row in rows.values()])
    response = channels.combinations(counts) * channels.spread(slopes, 0.0)
    return response, jnp.zeros_like(counts).at[np.array(list(readers))].set(highest)


def _distance(
    i: int,
    switches: tuple[Call, ...],
    epsilon: float,
    model: JumpModel,
    counts: Array,
    segment: Segment | None,
    t: Array,
) -> Float[Array, ""]:
    """How many molecules of species `i` lie between one lane and the nearest of these flips."""

    def causes(counts: Array) -> Array:
        scope = model.scope(state_of(counts, t, segment))
        return jnp.array([scope.value(cause_of(switch)) for switch in switches], float)

    (nudged, nudge), cause = _nudged(counts, i), causes(counts)
    rounds = np.array([switch.op not in COMPARISONS for switch in switches])
    gap = cause - jnp.where(rounds, jnp.round(cause), 0.0)
    distances = jnp.abs(gap * nudge / (causes(nudged) - cause))
    # A staircase in a rate is as good as a slope where each stair is within the tolerance.
    in_event = np.array([switch in event_switches(model.structure) for switch in switches])
    harmless = rounds & ~in_event & (epsilon * jnp.abs(cause) > 1)
    return jnp.where(jnp.isnan(distances) | harmless, jnp.inf, distances).min()


def _nudged(counts: Array, i: int) -> tuple[Array, Array]:
    """One molecule more of species `i`, or as many as stand out from rounding; and how many."""
    nudge = jnp.maximum(1.0, 1e-7 * counts[i])
    return counts.at[i].add(nudge), nudge


def _finite(x: Array) -> Array:
    # A rate that is undefined at a state is for the step to report, if it ever gets there.
    return jnp.where(jnp.isfinite(x), x, 0.0)


def _orders(structure: Structure) -> np.ndarray:
    return np.sum(structure.tables.factors < len(structure.species), axis=1)


@functools.lru_cache(maxsize=128)
def _dependence(structure: Structure) -> _Dependence:
    tables, order = structure.tables, np.zeros(len(structure.species) + 1)
    order[tables.changed[tables.change < 0]] = 1
    np.maximum.at(order, tables.factors, _orders(structure)[:, None])
    changing = {structure.species[i] for i in np.unique(tables.changed[tables.change != 0])}

    def by_species(items: dict) -> dict[int, tuple]:
        found: dict[int, tuple] = {}
        for item, expr in items.items():
            for i in sorted(structure.index[name] for name in structure.reads([expr]) & changing):
                found[i] = (*found.get(i, ()), item)
        return found

    readers = by_species({j: structure.rates[j] for j in structure.varying})
    order[list(readers)] = np.maximum(order[list(readers)], 1)
    switches = (*rate_switches(structure), *event_switches(structure), *_corners(structure))
    thresholds = by_species({switch: switch for switch in switches})
    changes = np.array([name in changing for name in structure.species])
    return _Dependence(order[:-1], changes, readers, thresholds)


def _corners(structure: Structure) -> Iterator[Call]:
    """Where a `min` or a `max` in a rate or a trigger changes its mind, as comparisons."""
    laws = [structure.rates[j] for j in structure.varying]
    for node in nodes_of(structure, [*laws, *(event.condition for event in structure.events)]):
        if isinstance(node, Call) and node.op in ("min", "max"):
            yield from (Call("<", pair) for pair in itertools.combinations(node.args, 2))
