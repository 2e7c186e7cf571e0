"""The bins of a weighted ensemble: many ways to divide the paths, none of which needs a guide.

One grid over all species would have more bins than there are paths. So the paths are binned several
times over, each time by a few coordinates, and a path that is unusual in any binning is kept.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.network.division import BIRTH, CYCLE
from mesokin.network.expression import Expr
from mesokin.rare.estimator.paths import PathRunner
from mesokin.rare.estimator.problem import RareProblem
from mesokin.rare.estimator.weights import Vector, distances_of, scope_of
from mesokin.simulation.engine.lanes import Lanes
from mesokin.simulation.engine.model import JumpModel
from mesokin.simulation.engine.queue import due_by

Label = Int[Array, " lanes"]

# The bins of a binning are hashed to this many places.
_SLOT_BITS = 12
SLOTS = 2**_SLOT_BITS
# 2⁶⁴ over the golden ratio: Fibonacci hashing keeps neighbouring labels apart.
_SCATTER = np.uint64(0x9E3779B97F4A7C15)
# Bins to the standard deviation of a Poisson count.
_FINE, _COARSE = 4.0, 1.0
# An assigned parameter is binned by all but this many bits of its float: four bins to a doubling.
_DROPPED_BITS = 50
# The coarse bins to a doubling of a variable with a rate rule, and how far such bins reach.
_PER_DOUBLING, _FARTHEST = 4.0, 128.0
# What is left of a drawn cycle has twice this many bins up to the mean length.
_OF_A_CYCLE = 3.0
_PERIODS = 12
# A bin gets few paths if it would bring under this share of the probability, even if all its weight
# met the event in every stage.
_NEGLIGIBLE = 0.03
# Smaller weights count as this one, so that their sums and ratios stay within floats.
_LEAST_LOG_WEIGHT = -600.0


class Binned(NamedTuple):
    """Each lane's bin in each binning, its weight, and how much each binning counts."""

    slots: Int[Array, "binnings lanes"]
    weights: Vector
    shares: Float[np.ndarray, " binnings"]

    @classmethod
    def of(cls, runner: PathRunner, lanes: Lanes, periods: int = 1) -> "Binned":
        assert lanes.segment is not None
        problem, model = runner.problem, runner.model_of(lanes)
        to_clauses, to_waypoints = (
            [] if target is None else [x[0] for x in distances_of(target, model, lanes)]
            for target in (problem.target, problem.waypoints)
        )
        coordinates = [*_coordinates(runner, lanes), *to_waypoints]
        logs = lanes.memory.weight.log
        weights = jnp.where(logs > -jnp.inf, jnp.exp(jnp.maximum(logs, _LEAST_LOG_WEIGHT)), 0.0)
        regime = _regime(model, lanes)
        if periods > 1:
            # Lanes stop at the end of the stage or, if they have met the event, before it.
            period = jnp.ceil(periods * lanes.stop.max() / problem.t_max - 1e-9)
            regime = _joint(regime, period.astype(int))
        slots = _slots(to_clauses, coordinates, regime)
        return cls(slots, weights, binning_shares(problem))

    def copies(
        self, probability: Float[Array, ""], emphasis: Float[Array, "binnings slots"] | None = None
    ) -> Vector:
        """How many copies each lane is to have, on average.

        The occupied bins of a binning get equal parts and their `emphasis` on top, unless their
        weight is small beside the `probability` of one stage. Within a bin the copies go by weight.
        """
        binnings = len(self.slots)
        places = self.slots + SLOTS * jnp.arange(binnings, dtype=jnp.int32)[:, None]
        in_range = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        totals = jnp.zeros(binnings * SLOTS).at[places].add(self.weights, **in_range)
        totals = totals.at[places].get(**in_range)
        parts = self.weights / (totals + _NEGLIGIBLE * probability + 1e-300)
        occupied = parts.sum(axis=1) + 1e-300
        # A binning with many bins needs more paths, but must not take them all.
        even = self.shares / jnp.sqrt(occupied)
        per_bin = (even / (even @ occupied))[:, None]
        if emphasis is not None:
            per_bin += emphasis.ravel().at[places].get(**in_range)
        wanted = jnp.sum(parts * per_bin, axis=0)
        return len(wanted) * wanted / (wanted.sum() + 1e-300)


def periods_of(problem: RareProblem) -> int:
    """The parts of the time span that have bins, and so an emphasis, of their own.

    Where splitting is the only method, it also has to learn when a path must be how far.
    """
    return 1 if problem.can_be_guided else _PERIODS


def binning_shares(problem: RareProblem) -> Float[np.ndarray, " binnings"]:
    """How much each binning counts: those by a clause most, and less where there are many."""
    waypoints = 0 if problem.waypoints is None else len(problem.waypoints.clauses)
    coordinates = sum(map(len, _watched(problem))) + waypoints
    kinds = np.array([len(problem.target.clauses), coordinates, coordinates, 3])
    return np.repeat(np.array([2, 1, 1, 1]) / np.sqrt(kinds), kinds)


def _watched(problem: RareProblem) -> tuple[list[int], list[tuple[int, str, Expr]], list[str]]:
    """What foretells the event: species; what each delayed step makes; and own parameters."""
    structure, causes = problem.layout.structure, problem.causes
    known = np.isin(structure.species, [*causes])
    if not structure.division:
        # An event may wait for species that it assigns. Division assigns them all.
        known |= problem.moves.known
    made = [
        (i, name, size)
        for i, step in enumerate(structure.steps.values())
        for name, size in (*step.products, *step.bursts)
        if name in causes
    ]
    own = [name for name in structure.varied if name in causes and name not in structure.index]
    return np.flatnonzero(known).tolist(), made, own


def _coordinates(runner: PathRunner, lanes: Lanes) -> list[Vector]:
    """The `_watched` values, each on the scale of a count."""
    structure, (species, made, own) = runner.model.structure, _watched(runner.problem)
    found = [
        _like_count(_PER_DOUBLING * jnp.log2(jnp.abs(count)))
        if structure.species[i] in structure.ruled
        else count
        for i, count in zip(species, lanes.counts[np.array(species, int)], strict=True)
    ]
    if lanes.queues is not None:
        # What is on its way, and will arrive in time, is as good as there.
        due = [due_by(queue, runner.problem.t_max) for queue in lanes.queues]
        scope = scope_of(runner.model_of(lanes), lanes, lanes.counts)
        found += [lanes.counts[structure.index[k]] + due[i] * scope.value(n) for i, k, n in made]
    if (founders := runner.founders) is not None:
        found += [_like_count(founders.deviations[k][lanes.memory.weight.founder]) for k in own]
    return found


def _like_count(deviations: Vector) -> Vector:
    """A count that lies so many of its standard deviations from some usual one."""
    return (jnp.clip(deviations, -_FARTHEST, _FARTHEST) + _FARTHEST) ** 2 / 4


def _regime(model: JumpModel, lanes: Lanes) -> Label:
    """What events have done and, if a cycle has been drawn, how much of it is left."""
    assert lanes.segment is not None
    regime, division = lanes.segment.regime, model.structure.division
    assigned = dict(zip(regime.assigned, regime.assigned.array, strict=True))
    birth, cycle = assigned.pop(BIRTH, None), assigned.pop(CYCLE, None)
    labels = [lax.bitcast_convert_type(x, jnp.int64) >> _DROPPED_BITS for x in assigned.values()]
    if division is not None and cycle is not None:
        mean = scope_of(model, lanes, lanes.counts).value(division.after)  # pyright: ignore[reportArgumentType]
        labels.append(_bin((birth + cycle - lanes.stop) / mean, _OF_A_CYCLE))
    return _joint(*regime.memory.held, *labels)


def _slots(
    distances: list[Vector], coordinates: list[Vector], regime: Label
) -> Int[Array, "binnings lanes"]:
    """In the order of `binning_shares`. Lanes whose regimes differ never share a bin."""
    nearest = _bin(functools.reduce(jnp.minimum, distances), _COARSE)
    coarse = [_bin(x, _COARSE) for x in coordinates]
    present = _joint(regime, *(x > 0 for x in coordinates))
    labels = [
        *(_joint(regime, _bin(x, _FINE)) for x in (*distances, *coordinates)),
        *(_joint(regime, x, nearest) for x in coarse),
        *(present, _joint(present, nearest), _joint(regime, *coarse)),
    ]
    scattered = jnp.stack(labels).astype(jnp.uint64) * _SCATTER
    return (scattered >> (64 - _SLOT_BITS)).astype(jnp.int16)


def _bin(x: Vector, per_deviation: float) -> Label:
    """Bins that widen with the square root of a count, as its noise does."""
    return (2 * per_deviation * jnp.sqrt(jnp.abs(x))).astype(int)


def _joint(first: Array, *others: Array) -> Label:
    """One label for each combination of these, but for a few that coincide."""
    return functools.reduce(lambda label, x: label * 1_000_003 + x, others, first.astype(int))
