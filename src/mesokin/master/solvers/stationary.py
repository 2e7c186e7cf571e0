"""The stationary distribution, from the time that an excursion from one state spends in the rest.

An excursion ends when it comes back to that anchor. Each closed class of states has one, and is
weighted by the chance that the start leads to it.

Transitions out of the truncation are blocked, not lost: a mode that leaked would seem short-lived.
The error is the rate of blocked ones times the longest time to come back, which so includes the
lifetime of the slowest mode.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mesokin.master.generator import Chain, ChainSolution, arrivals, inflow
from mesokin.master.solvers.classes import ClosedClasses
from mesokin.master.space.graph import Graph
from mesokin.numerics.banded import Factors, eliminate, occupation
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import without_derivative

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


@functools.partial(jit, static_argnums=2)
def solve_stationary(chain: Chain, closed: ClosedClasses, bandwidth: int) -> ChainSolution:
    """The solution. Its `tail` is infinite if probability is trapped away from the anchors."""
    # A network with a stationary distribution does not read the time.
    graph, (every, invalid) = chain.graph, chain.rates(0.0)
    rates, start = every * graph.inner[graph.targets], chain.initial
    frozen, arriving = lax.stop_gradient(rates), arrivals(graph.sources, rates)
    anchors, factors = _anchored(graph, frozen, closed, bandwidth)
    away, leaving = graph.inner & ~anchors, rates.sum(axis=0)

    def balance(x: Vector) -> Vector:
        return jnp.where(away, leaving * x - inflow(graph.sources, arriving, x * away), x)

    def stay(entering: Vector) -> Vector:
        """The time spent in each state before an anchor is reached."""
        if closed.multimodal:
            return occupation(_factor(graph, rates, away, bandwidth), entering * away)
        return lax.custom_linear_solve(
            balance,
            entering * away,
            solve=lambda _, b: occupation(factors, b),
            transpose_solve=lambda _, b: occupation(factors.transposed, b),
        )

    times = anchors + stay(inflow(graph.sources, arriving, anchors * 1.0))
    if closed.several:
        approach = stay(start)
        arrived = (start + inflow(graph.sources, arriving, approach)) * anchors
        total = functools.partial(_by_class, jax.ops.segment_sum, closed)
        p = times * total(arrived) / jnp.where(closed.classes < 0, 1.0, total(times))
        # Other values may open a class, and a rate that would do so has no derivative.
        opening = (closed.classes >= 0) & (closed.classes[graph.targets] != closed.classes)
        leak = without_derivative(jnp.sum(rates * opening, axis=0)) @ lax.stop_gradient(p)
        p = p * (1 + (leak - lax.stop_gradient(leak)))
    else:
        approach = occupation(factors, lax.stop_gradient(start) * away)
        p, leak = times / times.sum(), 0.0

    settled, approach, start, every = lax.stop_gradient((p, approach, start, every))
    recurrent = (closed.classes >= 0) & (_by_class(jax.ops.segment_sum, closed, settled) != 0)
    visited = recurrent | (settled > 0) | (approach > 0) | (start > 0)
    back = jnp.where(visited, occupation(factors.transposed, away * 1.0), 0.0)
    ending = occupation(factors.transposed, _exits(graph, frozen, away))
    trapped = jnp.any(visited & ~((ending > 1 - 1e-6) & (back < _LONGEST))) | (leak > 0)
    # A blocked transition on the way from the start might have led to another class.
    exposure = jnp.nan_to_num(settled * back.max() + approach).clip(max=_LONGEST)
    lost = (inflow(graph.sources, arrivals(graph.sources, every), exposure) + start) * chain.lost
    if not closed.multimodal:
        firings = (settled @ back + approach.sum() * closed.several) * frozen.sum(axis=0).max()
        p = jnp.where(firings < _MOST_FIRINGS, p, without_derivative(p))
    none, tail = jnp.zeros(1), jnp.where(trapped, jnp.inf, jnp.zeros(1))
    return ChainSolution(
        p[None],
        lost,
        lost.sum()[None],
        tail,
        none,
        none,
        jnp.any(invalid & visited),
        jnp.array(False),
    )


def _by_class(reduce: Callable[..., Array], closed: ClosedClasses, values: Array) -> Array:
    """For each state, a reduction over its class. A lone class may spread to any state."""
    classes = closed.classes + 1 if closed.several else jnp.zeros_like(closed.classes)
    return reduce(values, classes, len(classes))[classes]


def _anchored(
    graph: Graph, rates: Matrix, closed: ClosedClasses, bandwidth: int
) -> tuple[Mask, Factors]:
    """Anchors that are nearly as likely as any state of their class, and the factors for them."""
    places, arriving = jnp.arange(len(graph.inner)), arrivals(graph.sources, rates)

    def attempt(state: tuple) -> tuple:
        anchors = state[1]
        away = graph.inner & ~anchors
        factors = _factor(graph, rates, away, bandwidth)
        first = inflow(graph.sources, arriving, anchors * 1.0)
        times = jnp.nan_to_num(occupation(factors, first * away))
        # A mode so deep that the way out of it underflows shows as a trap.
        times = jnp.where((factors.pivots == jnp.inf) & (closed.classes >= 0), jnp.inf, times)
        most = _by_class(jax.ops.segment_max, closed, times)
        best = _by_class(jax.ops.segment_max, closed, jnp.where(times == most, places, -1))
        better = jnp.where(most > _UNLIKELY_ANCHOR, places == best, anchors)
        return anchors, better, factors, state[3] + 1

    band = jnp.zeros((len(places), bandwidth))
    start = (~closed.anchors, closed.anchors, Factors(band, band, band[:, 0]), 0)
    found = lax.while_loop(lambda s: jnp.any(s[0] != s[1]) & (s[3] < _MOST_ANCHORS), attempt, start)
    return found[0], found[2]


def _exits(graph: Graph, rates: Matrix, away: Bool[Array, " states"]) -> Vector:
    return jnp.where(away, jnp.sum(rates * ~away[graph.targets], axis=0), 1.0)


def _factor(graph: Graph, rates: Matrix, away: Bool[Array, " states"], bandwidth: int) -> Factors:
    here = jnp.arange(len(away))
    within, gap = rates * (away & away[graph.targets]), graph.targets - here
    place = (jnp.minimum(here, graph.targets), jnp.clip(jnp.abs(gap) - 1, 0, bandwidth - 1))
    onward, back = (
        jnp.zeros((len(away), bandwidth)).at[place].add(within * side)
        for side in (gap > 0, gap < 0)
    )
    return eliminate(onward, back, _exits(graph, rates, away))
