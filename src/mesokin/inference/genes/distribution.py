"""One gene's distribution of counts and its derivatives, at a cost that no fast rate raises.

Everything is made of implicit Euler steps, each an elimination without subtraction. So no
probability is ever negative, and a tiny one keeps its digits. The stationary distribution is one
step of immense length. Along time, courses with different numbers of steps are extrapolated to
infinitely many, in the logarithms, and the last order of that estimates the error.

Transitions out of the states are blocked, so too few states show as probability near their edge.
"""

import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.inference.likelihoods.experiment import with_values
from mesokin.inference.transform import ParameterTransform
from mesokin.master.solvers.classes import fixed_points
from mesokin.master.space.band import diagonals, narrowed
from mesokin.master.space.graph import Counts, Graph, explore
from mesokin.master.space.transitions import Transitions, transitions_of
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import Regime, State
from mesokin.numerics.banded import Factors, eliminate_step, occupation
from mesokin.numerics.kernel import BLOCK, in_one_kernel, scan_in_blocks
from mesokin.process.population import Population
from mesokin.process.schedule import Schedule, knots_of, legs

# The step to the stationary distribution. It leaves about its inverse on the way from the start.
_FOREVER = 1e100
LEAST_CHANCE = 1e-90
# It keeps the logarithm of an impossible count finite.
FLOOR = 1e-290
# A rate that is negative by less than this is zero.
_ROUNDING = 1e-10
# The steps in each leg of the courses, before any doubling.
_STEPS = np.array([2, 3, 4, 6, 8])
# A leg shorter than this share of the whole, as `t > 0` makes one, takes a single step.
_INSTANT = 1e-12
# Far out in a tail the courses say nothing of their limit, which may rise only this far above them.
_MOST_EXTRAPOLATED = 5.0
# More states than this are padded to whole blocks.
_MOST_UNBLOCKED = 600
# The states beyond this share of a bound are its edge.
EDGE = 7 / 8


class Course(eqx.Module):
    """The distinct times of the cells, and further stops that show brief pulses.

    Attributes:
        room: For the jumps of the schedule.
        stepwise: Whether the rates are constant between those jumps and the inputs' knots.
    """

    ts: Float[Any, " times"]
    mesh: Float[Any, " stops"]
    room: int = eqx.field(static=True)
    stepwise: bool = eqx.field(static=True)


class Model(eqx.Module):
    """What all genes share.

    Attributes:
        resting: The network until t = 0, if cells start from its stationary distribution.
        nonlinear: The same with its bursts whole, if it may have a mode beyond a valley.
    """

    net: Network
    resting: Network | None
    nonlinear: Network | None
    course: Course | None
    transform: ParameterTransform
    name: str = eqx.field(static=True)

    @property
    def transitions(self) -> Transitions:
        return transitions_of(self.net.structure, [self.name])


class States(eqx.Module):
    """The states within a bound on each species, in a band, and at least one more that is padding.

    Attributes:
        start: The probability of each before any step.
        members: The states with each count of the measured species.
        bounds: On each species, or infinity if nothing lies beyond it.
        edges: For each species, the states near its bound.
    """

    graph: Graph
    start: Float[Any, " states"]
    members: Int[Any, "most counts"]
    bounds: Float[Any, " species"]
    edges: Bool[Any, "species states"]
    width: int = eqx.field(static=True)

    @classmethod
    def within(cls, model: Model, seed: Counts, bounds: np.ndarray, most: int) -> "States":
        moves = model.transitions.moves
        whole = explore(moves, seed, lambda x: np.all(x <= bounds, axis=-1), most)
        count = int(whole.inner.sum())
        graph = narrowed(moves, whole).resized(count + 1)
        if count > _MOST_UNBLOCKED:
            graph = graph.resized(BLOCK * (count // BLOCK + 1))
        cutting = np.where(whole.counts[whole.real].max(axis=0) > bounds, bounds, np.inf)
        edges = graph.inner[:, None] & (graph.counts > EDGE * cutting)
        start = graph.inner & np.all(graph.counts == seed, axis=1)
        hops = abs(graph.targets - np.arange(len(start)))[graph.inner[graph.targets]]
        place = model.net.structure.index[model.name]
        members = _members(graph.counts[:count, place].astype(int), int(bounds[place]))
        return cls(graph, start * 1.0, members, cutting, edges.T, int(hops.max(initial=1)))


def _members(counts: Int[np.ndarray, " inner"], bound: int) -> Int[np.ndarray, "most counts"]:
    """A table to gather by, which is quicker than a scatter. Its gaps point to the padding."""
    order = np.argsort(counts, stable=True)
    ranks = np.arange(len(counts)) - np.searchsorted(counts[order], counts[order])
    members = np.full((ranks.max() + 1, bound + 1), len(counts), np.int32)
    members[ranks, counts[order]] = order
    return members


class Solved(NamedTuple):
    """The log-probabilities of the counts, and what judges them.

    Attributes:
        rough: The same to one order less in the time step.
        highest: The most probability that each state has had at the end of any leg.
    """

    logs: Float[Array, "times counts"]
    rough: Float[Array, "times counts"]
    highest: Float[Array, " states"]


class _Legs(NamedTuple):
    """Their times, and the values in each of the parameters that events assign."""

    start: Float[Array, "*legs"]
    end: Float[Array, "*legs"]
    assigned: Float[Array, "*legs names"]


class _Step(NamedTuple):
    """A rate that makes no sense spoils the solution if a cell can reach its `invalid` state."""

    factors: Factors
    invalid: Bool[Array, " states"]

    def __call__(self, p: Float[Array, " states"]) -> Float[Array, " states"]:
        p = occupation(self.factors, p, often=True, scan=scan_in_blocks)
        return p + jnp.where(self.invalid & (p > 0), jnp.nan, 0.0)


def solve(
    model: Model, states: States, x: Array, doublings: Int[Array, ""]
) -> tuple[Float[Array, "times counts coordinates"], Solved]:
    """The derivatives of the log-probabilities by `x`, and the solution."""
    if model.course is None:

        def at_rest(x: Array) -> tuple[Array, Solved]:
            p = _first(model, states, x)
            logs = _logs(states, p)[None]
            return logs, Solved(logs, logs, p)

        return in_one_kernel(lambda: jax.jacfwd(at_rest, has_aux=True)(x))

    # A kernel may not hold the sorting of the legs, so they come in with their slopes.
    slopes, (cut, outputs, complete) = jax.jacfwd(_legs, 1, has_aux=True)(model, x)

    def along_time(move: Array) -> tuple[Array, Solved]:
        moved = jax.tree.map(lambda at, slope: at + (slope * move).sum(axis=-1), cut, slopes)
        found = _extrapolated(model, states, x + move, moved, outputs, doublings)
        return found.logs, found._replace(logs=jnp.where(complete, found.logs, jnp.nan))

    return in_one_kernel(lambda: jax.jacfwd(along_time, has_aux=True)(jnp.zeros_like(x)))


def has_mode_beyond(model: Model, states: States, x: Array) -> Bool[Any, " species"]:
    """Whether the rate equations rest beyond each bound, which no edge need show."""
    if (net := model.nonlinear) is None:
        return np.zeros(len(states.bounds), bool)
    kinetics, transitions = _kinetics(model, net, x), transitions_of(net.structure, [model.name])
    start = Population.of(None).counts(kinetics)
    counts, found = fixed_points(kinetics, transitions, start, thorough=False)
    highest = jnp.where(found[:, None], counts, 0.0).max(axis=0)
    return jnp.pad(highest, (0, len(states.bounds) - len(highest))) > states.bounds


def _kinetics(model: Model, net: Network, x: Array) -> Kinetics:
    return with_values(net, model.transform.values(x)).kinetics()


def _legs(model: Model, x: Array) -> tuple[_Legs, tuple[_Legs, Array, Array]]:
    course, kinetics = model.course, _kinetics(model, model.net, x)
    assert course is not None
    schedule = Schedule.of(kinetics, kinetics.initial_levels, course.ts[-1], course.room)
    leg, outputs = legs(course.ts, schedule.times, jnp.append(knots_of(kinetics), course.mesh))
    names, own = kinetics.structure.assigned, schedule.regimes.parameters
    assigned = jnp.zeros((len(leg.end), 0))
    if names:
        assigned = jnp.stack([own[name][leg.epoch] for name in names], axis=1)
    cut = _Legs(leg.start, leg.end, assigned)
    return cut, (cut, outputs, schedule.complete & ~schedule.endless)


def _step(
    model: Model, states: States, kinetics: Kinetics, t: Any, assigned: Array, length: Any
) -> _Step:
    """An implicit step with the rates of the time `t`."""
    graph, transitions = states.graph, model.transitions
    counts = graph.counts
    if not transitions.counted.all():
        counts = jnp.where(transitions.counted, counts, Population.of(None).counts(kinetics))
    regime = Regime(Named(kinetics.structure.assigned, assigned))
    reacting = transitions.some_of(kinetics, slice(None))
    every = jax.vmap(lambda n: reacting.propensities(State(t, n, regime)), out_axes=1)(counts)
    possible = graph.targets < len(counts) - 1
    invalid = functools.reduce(jnp.logical_or, possible & ~(every > -_ROUNDING))
    rates = jnp.where(possible & (every >= 0), length * every, 0.0)
    onward, back = diagonals(graph.sources, graph.targets, rates, states.width)
    return _Step(eliminate_step(onward, back, scan_in_blocks), invalid)


def _first(model: Model, states: States, x: Array) -> Float[Array, " states"]:
    """The distribution at t = 0."""
    if model.resting is None:
        return states.start
    kinetics = _kinetics(model, model.resting, x)
    return _step(model, states, kinetics, 0.0, jnp.zeros(0), _FOREVER)(states.start)


def _logs(states: States, p: Float[Array, " states"]) -> Float[Array, " counts"]:
    chances = sum(p.at[row].get(mode="promise_in_bounds") for row in states.members)
    return jnp.log(chances + FLOOR)


def _extrapolated(
    model: Model, states: States, x: Array, cut: _Legs, outputs: Array, doublings: Array
) -> Solved:
    kinetics, first = _kinetics(model, model.net, x), _first(model, states, x)

    def travel(count: Array, known: tuple[Array, Array], leg: _Legs) -> tuple[tuple, Array]:
        count = jnp.where(leg.end - leg.start > _INSTANT * cut.end[-1], count, 1)
        length = (leg.end - leg.start) / count

        def step(i: Any) -> _Step:
            t = leg.start + (i + 0.5) * length
            return _step(model, states, kinetics, t, leg.assigned, length)

        fixed = step(0) if model.course and model.course.stepwise else None
        p = lax.fori_loop(0, count, lambda i, p: (fixed or step(i))(p), known[0])
        return (p, jnp.maximum(known[1], lax.stop_gradient(p))), _logs(states, p)

    def course(count: Array) -> tuple[Array, Array]:
        known = first, lax.stop_gradient(first)
        (_, highest), logs = lax.scan(functools.partial(travel, count), known, cut)
        return logs[outputs], highest

    logs, highest = lax.map(course, jnp.left_shift(_STEPS, doublings))
    fine, rough = (
        jnp.minimum(_limit(_STEPS[i:], logs[i:]), logs[-1] + _MOST_EXTRAPOLATED) for i in (0, 1)
    )
    return Solved(fine, rough, highest[-1])


def _limit(steps: np.ndarray, values: Array) -> Array:
    """Where the polynomial in the length of a step through these `values` is at length 0."""
    weights = (math.prod(n / (n - m) for m in steps.tolist() if m != n) for n in steps.tolist())
    return sum(w * value for w, value in zip(weights, values, strict=True))  # pyright: ignore[reportReturnType]
