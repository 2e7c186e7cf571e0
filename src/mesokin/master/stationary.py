"""The stationary distribution, from the time that an excursion from one state spends in the rest.

An excursion ends when it comes back to that anchor or leaves the truncation. The error is then
the rate of leaving times the time it would take to come back, for which the longest return time
from inside stands in.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.errors import SolveError
from mesokin.master.generator import Chain, arrivals, inflow
from mesokin.master.moves import Moves
from mesokin.master.states import Graph, adjacency, connect, reachable
from mesokin.master.transient import Solved
from mesokin.numerics.banded import Factors, eliminate, occupation
from mesokin.results.status import Status

Vector = Float[Array, " states"]
Matrix = Float[Array, "moves states"]

# Derivatives lose as many digits as the anchor is less likely than the likeliest state.
_UNLIKELY_ANCHOR = 1e3
_MOST_ANCHORS = 8


@functools.partial(jax.jit, static_argnums=2)
def solve_stationary(
    chain: Chain, anchor: Int[Array, ""], bandwidth: int
) -> tuple[Solved, Bool[Array, ""]]:
    """The solution, and whether some probability is trapped away from the anchor."""
    graph, rates = chain.graph, chain.rates()
    frozen, arriving = lax.stop_gradient(rates.values), arrivals(graph.sources, rates.values)
    anchor, factors = _anchored(graph, frozen, anchor, bandwidth)
    here = jnp.arange(len(graph.inner)) == anchor
    away, leaving = graph.inner & ~here, rates.values.sum(axis=0)

    def balance(x: Vector) -> Vector:
        return jnp.where(away, leaving * x - inflow(graph.sources, arriving, x * away), x)

    times = here + lax.custom_linear_solve(
        balance,
        inflow(graph.sources, arriving, here * 1.0) * away,
        solve=lambda _, b: occupation(factors, b),
        transpose_solve=lambda _, b: occupation(factors.transposed, b),
    )
    p = times / times.sum()

    settled, start, arriving = lax.stop_gradient((p, chain.initial, arriving))
    approach = occupation(factors, start * away)
    visited = (settled > 0) | (approach > 0) | (start > 0)
    longest = jnp.max(jnp.where(visited, occupation(factors.transposed, away * 1.0), 0.0))
    # A start from which the chain escapes before it has ever met the anchor is an error too.
    lost = (inflow(graph.sources, arriving, settled * longest + approach) + start) * chain.lost
    ending = occupation(factors.transposed, _exits(graph, frozen, away))
    trapped = jnp.any(visited & (ending < 1 - 1e-6))
    none = jnp.zeros(1)
    return Solved(p[None], lost[None], none, none, none, jnp.any(rates.invalid & visited)), trapped


def _anchored(
    graph: Graph, rates: Matrix, guess: Int[Array, ""], bandwidth: int
) -> tuple[Int[Array, ""], Factors]:
    """An anchor that is nearly as likely as any state, and the factors for it."""

    def attempt(state: tuple) -> tuple:
        anchor = state[1]
        away = graph.inner & (jnp.arange(len(graph.inner)) != anchor)
        factors = _factor(graph, rates, away, bandwidth)
        first = jnp.zeros(len(away)).at[graph.targets[:, anchor]].add(rates[:, anchor])
        times = jnp.nan_to_num(occupation(factors, first * away))
        better = jnp.where(times.max() > _UNLIKELY_ANCHOR, jnp.argmax(times), anchor)
        return anchor, better, factors, state[3] + 1

    band = jnp.zeros((len(graph.inner), bandwidth))
    start = (guess - 1, guess, Factors(band, band, band[:, 0]), 0)
    found = lax.while_loop(lambda s: (s[0] != s[1]) & (s[3] < _MOST_ANCHORS), attempt, start)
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


def narrowed(moves: Moves, graph: Graph) -> Graph:
    """The same graph with its inner states in an order that keeps neighbours close."""
    from scipy.sparse import csgraph

    size = int(graph.inner.sum())
    links = adjacency(graph, graph.inner[graph.targets])[:size, :size]
    order = csgraph.reverse_cuthill_mckee(links)
    order = np.append(order, np.arange(size, graph.real.sum()))
    return connect(moves, graph.counts[order], graph.inner[order])


def choose_anchor(
    graph: Graph, rates: np.ndarray, initial: np.ndarray, near: Float[np.ndarray, " species"]
) -> int:
    """A state close to `near` to which the chain keeps coming back."""
    from scipy.sparse import csgraph

    links = adjacency(graph, rates > 0)
    candidates = reachable(links, initial > 0) & graph.inner
    _, labels = csgraph.connected_components(links, connection="strong")
    here, there = (labels[ends] for ends in links.nonzero())
    closed = np.setdiff1d(labels[candidates], here[here != there])
    if len(closed) > 1:
        raise SolveError(Status.SEVERAL_FATES.message)
    if len(closed):
        candidates &= labels == closed[0]
    distance = np.sum((graph.counts - near) ** 2 / (near + 1), axis=1)
    return int(np.argmin(np.where(candidates, distance, np.inf)))
