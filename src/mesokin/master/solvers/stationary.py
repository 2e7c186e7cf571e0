"""The stationary distribution, from the time that an excursion from one state spends in the rest.

An excursion ends when it comes back to that anchor. Each closed class of states has one, and is
weighted by the chance that the start leads to it.

Transitions out of the truncation are blocked, not lost: a mode that leaked would seem short-lived.
The error is the rate of blocked ones times the longest time to come back, which so includes the
lifetime of the slowest mode.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mesokin.master.generator import Chain, ChainSolution, arrivals, inflow
from mesokin.master.solvers.classes import ClosedClasses
from mesokin.master.space.band import diagonals
from mesokin.master.space.graph import Graph
from mesokin.master.space.unfolding import unfolded, unfolded_rates
from mesokin.numerics.banded import Factors, eliminate, occupation
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import without_derivative
from mesokin.numerics.kernel import in_one_kernel

Vector = Float[Array, " states"]
Matrix = Float[Array, "transitions states"]
Mask = Bool[Array, " states"]

# Derivatives lose as many digits as the anchor is less likely than the likeliest state.
_UNLIKELY_ANCHOR = 1e3
# Each move of an anchor is to a far likelier state, so a few are enough.
_MOST_ANCHORS = 8
# Beyond this time to come back, the chance of the way there may have underflowed.
_LONGEST = 1e280
# An implicit derivative loses as many digits as there are firings on the way back to the anchor.
_MOST_FIRINGS = 1e12


class Excursions(NamedTuple):
    """What happens on the way to the anchors, with no derivative.

    Attributes:
        times: The time spent in each state, for each unit of time at an anchor.
        approach: The time spent in each state on the way from the start.
        back: The time that it takes from each state.
        ending: The chance of ever arriving from there.
    """

    anchors: Mask
    factors: Factors
    times: Vector
    approach: Vector
    back: Vector
    ending: Vector


@functools.partial(jit, static_argnums=(2, 3))
def solve_stationary(
    chain: Chain, closed: ClosedClasses, bandwidth: int, differentiable: bool
) -> ChainSolution:
    """The solution. Its `tail` is infinite if probability is trapped away from the anchors."""
    graph, every, invalid, start, lasting = _with_bursts_under_way(chain)
    rates = every * graph.inner[graph.targets]
    frozen, arriving = lax.stop_gradient(rates), arrivals(graph.sources, rates)
    found = _excursions(graph, frozen, lax.stop_gradient(start), closed, bandwidth)
    anchors, factors, times, approach, back, ending = found
    away, leaving = graph.inner & ~anchors, rates.sum(axis=0)

    def balance(x: Vector) -> Vector:
        return jnp.where(away, leaving * x - inflow(graph.sources, arriving, x * away), x)

    def stay(entering: Vector) -> Vector:
        """The time spent in each state before an anchor is reached."""
        if closed.multimodal:
            return occupation(factors_of(graph, rates, away, bandwidth), entering * away)
        return lax.custom_linear_solve(
            balance,
            entering * away,
            solve=lambda _, b: in_one_kernel(lambda: occupation(factors, b)),
            transpose_solve=lambda _, b: in_one_kernel(lambda: occupation(factors.transposed, b)),
        )

    if differentiable:
        times = stay(inflow(graph.sources, arriving, anchors * 1.0))
    times += anchors
    times = times if lasting is None else times * lasting
    if closed.several:
        approach = stay(start) if differentiable else approach
        arrived = (start + inflow(graph.sources, arriving, approach)) * anchors
        total = functools.partial(_sum_by_class, closed)
        p = times * total(arrived) / jnp.where(closed.classes < 0, 1.0, total(times))
        # Other values may open a class, and a rate that would do so has no derivative.
        opening = (closed.classes >= 0) & (closed.classes[graph.targets] != closed.classes)
        leak = without_derivative(jnp.sum(rates * opening, axis=0)) @ lax.stop_gradient(p)
        p = p * (1 + (leak - lax.stop_gradient(leak)))
    else:
        p, leak = times / times.sum(), 0.0

    settled, approach, start, every = lax.stop_gradient((p, approach, start, every))
    if lasting is not None:  # The time within bursts counts for the error, and for nothing else.
        within = found.times + anchors
        settled = (
            within * _sum_by_class(closed, settled) / _sum_by_class(closed, within).clip(1e-300)
        )
    recurrent = (closed.classes >= 0) & (_sum_by_class(closed, settled) != 0)
    visited = recurrent | (settled > 0) | (approach > 0) | (start > 0)
    back = jnp.where(visited, back, 0.0)
    trapped = jnp.any(visited & ~((ending > 1 - 1e-6) & (back < _LONGEST))) | (leak > 0)
    # A blocked transition on the way from the start might have led to another class.
    exposure = jnp.nan_to_num(settled * back.max() + approach).clip(max=_LONGEST)
    lost = inflow(graph.sources, arrivals(graph.sources, every), exposure) + start
    copies = chain.transitions.copies
    lost = _folded(lost, copies) * chain.lost
    if differentiable and not closed.multimodal:
        firings = (settled @ back + approach.sum() * closed.several) * frozen.sum(axis=0).max()
        p = jnp.where(firings < _MOST_FIRINGS, p, without_derivative(p))
    none, tail = jnp.zeros(1), jnp.where(trapped, jnp.inf, jnp.zeros(1))
    if any(chain.transitions.ranges):
        tail += exposure[::copies] @ chain.dropped(0.0)
    return ChainSolution(
        _folded(p, copies)[None],
        lost,
        lost.sum()[None],
        tail,
        none,
        none,
        jnp.any(invalid & visited),
        jnp.array(False),
    )


def _with_bursts_under_way(chain: Chain) -> tuple[Graph, Matrix, Mask, Vector, Mask | None]:
    """The `unfolded` graph, its rates, the invalid states, the start, and where time passes."""
    # A network with a stationary distribution does not read the time.
    (rates, invalid), copies = chain.rates(0.0), chain.transitions.copies
    if copies == 1:
        return chain.graph, rates, invalid, chain.initial, None
    # Any speed would do. At this one a whole burst is as brief as the briefest state.
    fastest, bursts = rates.sum(axis=0).max() + 1e-100, []
    for going in chain.continuing():
        speed = lax.stop_gradient(fastest / (1 - going))
        bursts.append((speed * going, speed * (1 - going) * chain.graph.inner))
    lasting = jnp.arange(len(invalid) * copies) % copies == 0
    invalid, start = (jnp.repeat(x, copies) for x in (invalid, chain.initial))
    graph = unfolded(chain.graph, chain.transitions, jnp)
    return graph, unfolded_rates(rates, bursts, jnp), invalid & lasting, start * lasting, lasting


def _folded(values: Array, copies: int) -> Vector:
    return values if copies == 1 else values.reshape(-1, copies).sum(axis=1)


def _sum_by_class(closed: ClosedClasses, values: Array) -> Array:
    """For each state, the sum over its class. A lone class may spread to any state."""
    if not closed.several:
        return values.sum()
    return jax.ops.segment_sum(values, closed.classes + 1, len(values))[closed.classes + 1]


def _most_by_class(closed: ClosedClasses, values: Array) -> Array:
    if not closed.several:
        return values.max()
    return jax.ops.segment_max(values, closed.classes + 1, len(values))[closed.classes + 1]


def _excursions(
    graph: Graph, rates: Matrix, start: Vector, closed: ClosedClasses, bandwidth: int
) -> Excursions:
    """From anchors that are nearly as likely as any state of their class."""
    places, arriving = jnp.arange(len(graph.inner)), arrivals(graph.sources, rates)

    def attempt(state: tuple) -> tuple:
        anchors = state[1]
        away = graph.inner & ~anchors
        factors = factors_of(graph, rates, away, bandwidth)
        first = inflow(graph.sources, arriving, anchors * 1.0)
        sides = [first * away, start * away, away * 1.0, _exits(graph, rates, away)]
        found = Excursions(anchors, factors, *_two_each_way(factors, sides))
        # A mode so deep that the way out of it underflows shows as a trap.
        trapped = (factors.pivots == jnp.inf) & (closed.classes >= 0)
        times = jnp.where(trapped, jnp.inf, jnp.nan_to_num(found.times))
        most = _most_by_class(closed, times)
        best = _most_by_class(closed, jnp.where(times == most, places, -1))
        return found, jnp.where(most > _UNLIKELY_ANCHOR, places == best, anchors), state[2] + 1

    def moving(state: tuple) -> Array:
        return jnp.any(state[0].anchors != state[1]) & (state[2] < _MOST_ANCHORS)

    band, none = jnp.zeros((len(places), bandwidth)), jnp.zeros(len(places))
    unknown = Excursions(~closed.anchors, Factors(band, band, none), none, none, none, none)
    return lax.while_loop(moving, attempt, (unknown, closed.anchors, 0))[0]


def _two_each_way(factors: Factors, sides: list[Vector]) -> Float[Array, "4 states"]:
    """Two occupations and two of the transposed chain, in a loop so that only one is compiled."""

    def solve(item: tuple[Array, Vector]) -> Vector:
        pairs = (factors[:2], factors.transposed[:2])
        onward, back = (jnp.where(item[0] < 2, *pair) for pair in pairs)
        return occupation(Factors(onward, back, factors.pivots), item[1])

    return in_one_kernel(lambda: lax.map(solve, (jnp.arange(4), jnp.stack(sides))))


def _exits(graph: Graph, rates: Matrix, away: Bool[Array, " states"]) -> Vector:
    return jnp.where(away, jnp.sum(rates * ~away[graph.targets], axis=0), 1.0)


def factors_of(
    graph: Graph, rates: Matrix, away: Bool[Array, " states"], bandwidth: int
) -> Factors:
    """Those of the chain that ends when it leaves the states `away`."""
    within, exits = rates * (away & away[graph.targets]), _exits(graph, rates, away)
    onward, back = diagonals(graph.sources, graph.targets, within, bandwidth)
    return in_one_kernel(lambda: eliminate(onward, back, exits))
