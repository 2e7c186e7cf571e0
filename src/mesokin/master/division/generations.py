"""Dividing cells at rest: from one birth to the next, until that changes nothing.

No step subtracts, so small probabilities keep their digits. A derivative follows the same
generations, over which it settles as fast as the distribution does.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.master.division.ages import Weights, weights_of
from mesokin.master.division.cycle import span_of
from mesokin.master.generator import Chain, ChainSolution, Rates
from mesokin.master.solvers.breakpoints import Itinerary, holds_between_switches
from mesokin.master.solvers.transient import (
    ERRORS_PER_CHANGE,
    held_rates,
    hides_a_pulse,
    most_dropped,
)
from mesokin.master.solvers.uniformisation import Blocks, mean_firings, weighted_sums
from mesokin.numerics.distributions import Fixed
from mesokin.numerics.tracing import in_any_member
from mesokin.process.cycles import Cycle
from mesokin.process.schedule import Leg

Vector = Float[Array, " states"]

# A generation that changes the distribution by less than this, in all, is the last.
_SETTLED = 1e-12
_FEWEST = 3


class Generations(NamedTuple):
    """The fields of `Truncation` that drive them. A plain number for the `most` has derivatives."""

    variants: Int[Any, " variants"]
    depth: Any
    substeps: int
    terms: int
    most: Any


class Lived(NamedTuple):
    """The cells of one generation as they divide and as they are seen, and what they may lack."""

    dividing: Vector
    seen: Vector
    tail: Float[Array, ""]
    invalid: Bool[Array, ""]


class Life(NamedTuple):
    """A cycle cut into pieces, in each of which the rates are held still."""

    chain: Chain
    cycle: Cycle
    legs: Leg
    method: Generations
    weights: Weights | None = None
    firings: Float[Array, "legs pieces"] | None = None

    @property
    def pieces(self) -> int:
        return pieces_of_a_leg(holds_between_switches(self.chain.reacting), self.method.substeps)

    def rates(self, leg: Leg, piece: Array) -> Rates:
        """Those to hold for a unit of time."""
        if not holds_between_switches(self.chain.reacting):
            return held_rates(self.chain, leg, self.method.substeps, piece)
        (values, invalid), length = self.chain.rates((leg.start + leg.end) / 2), leg.end - leg.start
        return Rates(values * length / self.pieces, invalid & (length > 0))

    def weighed(self) -> "Life":
        """With the weights of all pieces, which every generation shares."""

        def weigh(leg: Leg, piece: Array) -> tuple[Weights, Array]:
            generator = self.chain.generator(self.rates(leg, piece).values, leg.epoch)
            # The rates are worked out again for each generation, and may be rounded otherwise.
            firings = mean_firings(generator) * (1 + 1e-12)
            start, end = leg.start + (leg.end - leg.start) * (piece + np.arange(2)) / self.pieces
            return weights_of(self.cycle, start, end, firings, blocks.size * blocks.most), firings

        blocks, pieces = Blocks.of(self.method.terms), jnp.arange(self.pieces)
        weights, firings = lax.map(
            lambda leg: lax.map(jax.checkpoint(lambda i: weigh(leg, i)), pieces), self.legs
        )
        return self._replace(weights=weights, firings=firings)

    def lived(self, born: Vector) -> Lived:
        chain, method = self.chain, self.method

        def along(state: tuple, own: tuple[Leg, Weights, Array]) -> tuple[tuple, None]:
            def through(state: tuple, own: tuple[Array, Weights, Array]) -> tuple[tuple, None]:
                (p, averages, tail, invalid), (piece, weights, firings) = state, own
                rates = self.rates(leg, piece)
                series = (chain.generator(rates.values, leg.epoch), firings, p)
                sums, more = weighted_sums(*series, *weights[:2], method.depth, method.terms)
                invalid |= jnp.any(rates.invalid & (sums[0] > 0))
                return (sums[0], averages + sums[1:], tail + more, invalid), None

            leg = own[0]
            p, *rest = lax.scan(through, state, (jnp.arange(self.pieces), *own[1:]))[0]
            return (chain.across(p, leg.epoch, leg.following), *rest), None

        first = born, jnp.zeros((2, len(born))), jnp.zeros(()), jnp.array(False)
        legs: Any = self.legs, self.weights, self.firings
        p, (ending, seen), *flags = lax.scan(along, first, legs)[0]
        return Lived(
            p if isinstance(self.cycle.length, Fixed) else ending, seen / seen.sum(), *flags
        )


def pieces_of_a_leg(still: bool, substeps: int) -> int:
    """Rates that hold `still` need pieces only for the average over ages, and others two a step."""
    return substeps // 2 if still else 2 * substeps


class Progress(NamedTuple):
    """The newborn cells after so many generations, and the last of these.

    Attributes:
        lost: What it took beyond the truncation.
        changes: By how much it changed the newborn cells, and by how much the one before it did.
    """

    taken: Int[Array, ""]
    born: Vector
    seen: Vector
    lost: Vector
    changes: Float[Array, "2"]
    tail: Float[Array, ""]
    invalid: Bool[Array, ""]


def solve_cycles(chain: Chain, itinerary: Itinerary, method: Generations) -> ChainSolution:
    """The distribution over cells of all ages. Its `tail` is infinite if it has not settled."""
    assert itinerary.cycle is not None
    life = Life(chain, itinerary.cycle, _until_division(itinerary), method).weighed()
    last = _settled(life)
    life, known = lax.stop_gradient((life, last))
    assert life.weights is not None
    ratio = jnp.clip(known.changes[0] / (known.changes[1] + 1e-300), 0.0, 1 - 1 / known.taken)
    # For about so many generations an error in one of them is remembered.
    memory = jnp.maximum(1 / (1 - ratio), 1 + known.taken / 10)

    totals, errors = (x.sum(axis=(0, 1)) for x in life.weights[1:])
    stepping, unresolved = memory * errors[1] + errors[2] / totals[2], ~itinerary.complete
    if not holds_between_switches(chain.reacting):
        coarse = life._replace(method=method._replace(substeps=method.substeps // 2)).weighed()
        lived = coarse.lived(known.born)
        changes = _newborn(life.chain, lived.dividing)[0] - known.born, lived.seen - known.seen
        stepping += (
            memory * jnp.abs(changes[0]).sum() + jnp.abs(changes[1]).sum()
        ) / ERRORS_PER_CHANGE
        unresolved |= hides_a_pulse(life.chain, life.legs, method.variants)

    tail = known.taken * known.tail + memory * (known.changes[0] + _left_out(life.cycle, totals[1]))
    if any(chain.transitions.ranges):
        tail += known.taken * life.legs.end[-1] * most_dropped(life.chain, life.legs)
    tail = jnp.where(known.changes[0] < _SETTLED, tail, jnp.inf)
    lost = known.taken * known.lost + known.seen * chain.lost
    p, leaked, tail, stepping = (
        x[None] for x in (last.seen * ~chain.lost, lost.sum(), tail, stepping)
    )
    flags = known.invalid, unresolved
    return ChainSolution(p, lost, leaked, tail, stepping, stepping, *flags, known.taken)


def _until_division(itinerary: Itinerary) -> Leg:
    """With no length for the legs after the end, not even in their derivative."""
    legs, outputs = itinerary.legs, itinerary.outputs
    assert outputs is not None
    after, end = jnp.arange(len(legs.end)) > outputs[0], lax.stop_gradient(legs.end[-1])
    return legs._replace(
        start=jnp.where(after, end, legs.start), end=jnp.where(after, end, legs.end)
    )


def _left_out(cycle: Cycle, ending: Array) -> Float[Array, ""]:
    """The cycles that are negative or longer than the longest, and the ages that these reach."""
    if isinstance(length := cycle.length, Fixed):
        return jnp.zeros(())
    longest = span_of(cycle).longest
    return jnp.abs(1 - ending) + length.survival(longest) * longest / length.mean


def _newborn(chain: Chain, dividing: Vector) -> tuple[Vector, Vector]:
    """Their distribution, before their molecules are thinned; and what is lost instead."""
    assert chain.timeline is not None
    assert chain.timeline.births is not None
    p, starting = chain.timeline.births(dividing), chain.timeline.opening.member
    return p * starting / jnp.sum(p * starting), lax.stop_gradient(p) * ~starting


def _settled(life: Life) -> Progress:
    def going(state: Progress) -> Array:
        return (state.taken < _FEWEST) | (state.changes[0] >= _SETTLED)

    def generation(state: Progress) -> Progress:
        dividing, seen, tail, invalid = life.lived(state.born)
        born, lost = _newborn(life.chain, dividing)
        change = lax.stop_gradient(jnp.abs(born - state.born).sum())
        # A series that has run out of terms would only waste the others.
        changes = jnp.stack([jnp.where(tail < 1e-3, change, 0.0), state.changes[0]])
        return Progress(state.taken + 1, born, seen, lost, changes, tail, state.invalid | invalid)

    initial, zero = life.chain.initial, jnp.zeros(())
    none = jnp.zeros_like(initial)
    first = Progress(jnp.zeros((), int), initial, none, none, jnp.ones(2), zero, zero > 0)
    if not isinstance(most := life.method.most, int):
        return lax.while_loop(lambda x: going(x) & (x.taken < most), generation, first)

    @jax.checkpoint
    def unless_settled(state: Progress, _: None) -> tuple[Progress, None]:
        return lax.cond(in_any_member(going(state)), generation, lambda x: x, state), None

    return lax.scan(unless_settled, first, length=most)[0]
