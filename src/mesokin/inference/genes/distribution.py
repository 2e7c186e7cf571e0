"""One gene's distribution of counts and its derivatives, at a cost that no fast rate raises.

Everything is made of implicit Euler steps, each an elimination without subtraction. So no
probability is ever negative, and a tiny one keeps its digits. The stationary distribution is one
step of immense length. Along time, courses with different numbers of steps are extrapolated to
infinitely many, in the logarithms, and the last order of that estimates the error.

Transitions out of the states are blocked, so too few states show as probability near their edge.
"""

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
from mesokin.master.generator import Chain
from mesokin.master.space.band import diagonals, narrowed
from mesokin.master.space.graph import Counts, Graph, explore
from mesokin.master.space.transitions import Transitions, transitions_of
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.numerics.banded import Factors, eliminate_step, occupation
from mesokin.numerics.kernel import in_one_kernel
from mesokin.process.population import Population
from mesokin.process.schedule import Schedule, knots_of, legs

# The step to the stationary distribution. It leaves about its inverse on the way from the start.
_FOREVER = 1e100
LEAST_CHANCE = 1e-90
# It keeps the logarithm of an impossible count finite.
FLOOR = 1e-290
# The steps in each leg of the courses, before any doubling.
_STEPS = np.array([2, 3, 4, 6, 8])
# A leg shorter than this share of the whole, as `t > 0` makes one, takes a single step.
_INSTANT = 1e-12
# Far out in a tail the courses say nothing of their limit, which may rise only this far above them.
_MOST_EXTRAPOLATED = 5.0
# The states beyond this share of a bound are its edge.
EDGE = 7 / 8


class Course(NamedTuple):
    """The distinct times of the cells, and further stops that show brief pulses."""

    ts: Float[np.ndarray, " times"]
    mesh: Float[np.ndarray, " stops"]


class Model(eqx.Module):
    """What all genes share.

    Attributes:
        resting: The network until t = 0, if cells start from its stationary distribution.
        room: For the jumps of the schedule.
        stepwise: Whether the rates are constant between those jumps and the inputs' knots.
    """

    net: Network
    resting: Network | None
    course: Course | None
    transform: ParameterTransform
    name: str = eqx.field(static=True)
    room: int = eqx.field(static=True)
    stepwise: bool = eqx.field(static=True)

    @property
    def transitions(self) -> Transitions:
        return transitions_of(self.net.structure, [self.name])


class States(eqx.Module):
    """The states within a bound on each species, in a band, and one more that is padding.

    Attributes:
        start: The probability of each before any step.
        members: The states with each count of the measured species.
        edges: For each species, the states near a bound that cuts anything off.
    """

    graph: Graph
    start: Float[Any, " states"]
    members: Int[Any, "most counts"]
    edges: Bool[Any, "species states"]
    width: int = eqx.field(static=True)

    @classmethod
    def within(cls, model: Model, seed: Counts, bounds: np.ndarray, most: int) -> "States":
        transitions = model.transitions
        whole = explore(transitions, seed, lambda x: np.all(x <= bounds, axis=-1), most)
        graph = narrowed(transitions, whole).resized(int(whole.inner.sum()) + 1)
        cut = whole.counts[whole.real].max(axis=0) > bounds
        edges = cut & graph.inner[:, None] & (graph.counts > EDGE * bounds)
        start = graph.inner & np.all(graph.counts == seed, axis=1)
        hops = abs(graph.targets - np.arange(len(start)))[graph.inner[graph.targets]]
        place = model.net.structure.index[model.name]
        members = _members(graph.counts[:-1, place].astype(int), int(bounds[place]))
        return cls(graph, start * 1.0, members, edges.T, int(hops.max(initial=1)))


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
        edges: The probability near the bound on each species.
        valid: Whether the rates made sense, and the schedule had room.
    """

    logs: Float[Array, "times counts"]
    rough: Float[Array, "times counts"]
    edges: Float[Array, "times species"]
    valid: Bool[Array, ""]


class _Legs(NamedTuple):
    """Their times, and the values in each of the parameters that events assign."""

    start: Float[Array, "*legs"]
    end: Float[Array, "*legs"]
    assigned: Float[Array, "*legs names"]


def solve(
    model: Model, states: States, x: Array, doublings: Int[Array, ""]
) -> tuple[Float[Array, "times counts coordinates"], Solved]:
    """The derivatives of the log-probabilities by `x`, and the solution."""
    if model.course is None:

        def at_rest(x: Array) -> tuple[Array, Solved]:
            p, valid = _first(model, states, x)
            logs, edges = _seen(states, p)
            return logs[None], Solved(logs[None], logs[None], edges[None], valid)

        return in_one_kernel(lambda: jax.jacfwd(at_rest, has_aux=True)(x))

    # A kernel may not hold the sorting of the legs, so they come in with their slopes.
    slopes, (cut, outputs, complete) = jax.jacfwd(_legs, 1, has_aux=True)(model, x)

    def along_time(move: Array) -> tuple[Array, Solved]:
        moved = jax.tree.map(lambda at, slope: at + (slope * move).sum(axis=-1), cut, slopes)
        found = _extrapolated(model, states, x + move, moved, outputs, doublings)
        return found.logs, found._replace(valid=found.valid & complete)

    return in_one_kernel(lambda: jax.jacfwd(along_time, has_aux=True)(jnp.zeros_like(x)))


def _kinetics(model: Model, net: Network, x: Array) -> Kinetics:
    return with_values(net, model.transform.values(x)).kinetics()


def _legs(model: Model, x: Array) -> tuple[_Legs, tuple[_Legs, Array, Array]]:
    assert model.course is not None
    (ts, mesh), kinetics = model.course, _kinetics(model, model.net, x)
    schedule = Schedule.of(kinetics, kinetics.initial_levels, ts[-1], model.room)  # pyright: ignore[reportArgumentType]
    leg, outputs = legs(ts, schedule.times, jnp.append(knots_of(kinetics), mesh))  # pyright: ignore[reportArgumentType]
    names, own = kinetics.structure.assigned, schedule.regimes.parameters
    assigned = jnp.zeros((len(leg.end), 0))
    if names:
        assigned = jnp.stack([own[name][leg.epoch] for name in names], axis=1)
    cut = _Legs(leg.start, leg.end, assigned)
    return cut, (cut, outputs, schedule.complete & ~schedule.endless)


def _step(
    model: Model, states: States, kinetics: Kinetics, t: Any, assigned: Array, length: Any
) -> tuple[Factors, Bool[Array, ""]]:
    """The factors of an implicit step with the rates of the time `t`, and if those are valid."""
    graph, transitions = states.graph, model.transitions
    counts = graph.counts
    if not transitions.counted.all():
        counts = jnp.where(transitions.counted, counts, Population.of(None).counts(kinetics))
    values = jnp.broadcast_to(assigned, (len(counts), len(assigned)))
    named, passed = Named(kinetics.structure.assigned, values), jnp.zeros(len(counts), bool)
    rates, invalid = Chain(kinetics, graph, counts, states.start, passed, named, transitions).rates(
        t
    )
    onward, back = diagonals(graph.sources, graph.targets, length * rates, states.width)
    return eliminate_step(onward, back), _total(invalid * 1.0) == 0


def _first(model: Model, states: States, x: Array) -> tuple[Float[Array, " states"], Array]:
    """The distribution at t = 0, and whether the rates before it were valid."""
    if model.resting is None:
        return states.start, jnp.array(True)
    kinetics = _kinetics(model, model.resting, x)
    factors, valid = _step(model, states, kinetics, 0.0, jnp.zeros(0), _FOREVER)
    return occupation(factors, states.start, often=True), valid


def _seen(states: States, p: Float[Array, " states"]) -> tuple[Array, Float[Array, " species"]]:
    chances = sum(p.at[row].get(mode="promise_in_bounds") for row in states.members)
    edges = [_total(lax.stop_gradient(p) * edge) for edge in states.edges]
    return jnp.log(chances + FLOOR), jnp.stack(edges)


def _total(values: Float[Array, " states"]) -> Float[Array, ""]:
    """As a product, since a long sum would keep the loops around it out of one kernel."""
    return values @ jnp.ones_like(values)


def _extrapolated(
    model: Model, states: States, x: Array, cut: _Legs, outputs: Array, doublings: Array
) -> Solved:
    kinetics, (first, valid) = _kinetics(model, model.net, x), _first(model, states, x)

    def travel(count: Array, p: Array, leg: _Legs) -> tuple[Array, tuple]:
        count = jnp.where(leg.end - leg.start > _INSTANT * cut.end[-1], count, 1)
        length = (leg.end - leg.start) / count

        def factored(i: Any) -> tuple[Factors, Array]:
            t = leg.start + (i + 0.5) * length
            return _step(model, states, kinetics, t, leg.assigned, length)

        fixed = factored(0) if model.stepwise else None

        def step(i: Array, known: tuple[Array, Array]) -> tuple[Array, Array]:
            factors, valid = fixed or factored(i)
            return occupation(factors, known[0], often=True), known[1] & valid

        p, valid = lax.fori_loop(0, count, step, (p, jnp.array(True)))
        return p, (*_seen(states, p), valid | (length == 0))

    def course(count: Array) -> tuple:
        logs, edges, valid = lax.scan(lambda *given: travel(count, *given), first, cut)[1]
        # What has met the edge at any time may be missing later.
        return logs[outputs], edges.max(axis=0), valid.all()

    logs, edges, valids = lax.map(course, jnp.left_shift(_STEPS, doublings))
    fine, rough = (
        jnp.minimum(_limit(_STEPS[i:], logs[i:]), logs[-1] + _MOST_EXTRAPOLATED) for i in (0, 1)
    )
    return Solved(fine, rough, edges[-1:], valid & valids.all())


def _limit(steps: np.ndarray, values: Array) -> Array:
    """Where the polynomial in the length of a step through these `values` is at length 0."""
    weights = (math.prod(n / (n - m) for m in steps.tolist() if m != n) for n in steps.tolist())
    return sum(w * value for w, value in zip(weights, values, strict=True))  # pyright: ignore[reportReturnType]
