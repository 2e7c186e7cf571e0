"""exp(Q) p as a Poisson mixture of the powers of a stochastic matrix.

No term is negative, so a probability of 1e-200 has as many correct digits as one of 1/2.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mesokin.master.generator import Generator, Relay, arrivals, inflow
from mesokin.master.space.bursts import Ladders, Recursion, ladders_of, landed
from mesokin.numerics.compiled import jit
from mesokin.numerics.sparse import entry, with_entry
from mesokin.numerics.sweeps import Direction, Form, Operands, Swept, with_derivatives
from mesokin.numerics.tracing import largest_of_members
from mesokin.process.driver import Driver, SliceReport

# The series divides by its mean, which an interval of no length would make zero.
_LEAST_MEAN = 1e-6
# A series that fills its capacity keeps a power for every so many blocks. Most use far less of it.
_LONGEST_STRIDE = 4


def terms_needed(mean: Any, depth: Any, xp: Any = jnp) -> Any:
    """How many terms leave a Poisson tail below exp(-depth), by Chernoff's bound."""
    mean = xp.maximum(mean, _LEAST_MEAN)
    terms = mean + xp.sqrt(2 * mean * depth) + depth
    for _ in range(3):  # Newton's method, which approaches from above
        terms = (depth + terms - mean) / xp.log(terms / mean)
    return xp.ceil(terms) + 1


class PartialSum(NamedTuple):
    """The weighted sum of so many terms, and the next power of the matrix times the start."""

    terms: Int[Array, ""]
    total: Float[Array, " states"]
    power: Float[Array, " states"]

    @classmethod
    def starting(cls, p: Float[Array, " states"], weights: Array | None = None) -> "PartialSum":
        total = jnp.zeros_like(p) if weights is None else jnp.zeros((len(weights), len(p)))
        return cls(jnp.zeros((), int), total, p)


class Series(NamedTuple):
    """The mean of the Poisson weights, and the stochastic matrix as its diagonal and the rest.

    Attributes:
        weights: Those of several sums, in place of the one with Poisson weights.
    """

    mean: Float[Array, ""]
    staying: Float[Array, " states"]
    moving: Generator
    arriving: Float[Array, "transitions states"]
    ladders: tuple[Ladders, ...] = ()
    weights: Float[Array, "sums terms"] | None = None

    @classmethod
    def of(cls, generator: Generator, mean: Array, weights: Array | None = None) -> "Series":
        staying = (mean - generator.rates.sum(axis=0)) / mean
        moving = generator._replace(rates=generator.rates / mean)
        ladders = tuple(ladders_of(x, moving.sources, moving.targets) for x in moving.recursions)
        return cls(mean, staying, moving, arrivals(moving.sources, moving.rates), ladders, weights)

    def weight(self, n: Array) -> Array:
        if self.weights is not None:
            return self.weights.T[n][..., None]
        return jnp.exp(n * jnp.log(self.mean) - self.mean - gammaln(n + 1.0))

    def times(self, p: Float[Array, " states"]) -> Float[Array, " states"]:
        """The matrix times `p`."""
        p = self.fired(p)
        return p if self.moving.relay is None else self.moving.relay(p)

    def fired(self, p: Float[Array, " states"]) -> Float[Array, " states"]:
        """The same, before the events that a firing sets off."""
        if not self.ladders:
            return self.staying * p + inflow(self.moving.sources, self.arriving, p)
        total = self.staying * p + inflow(self.moving.sources, self.arriving, p, self.plain)
        for recursion, ladders in zip(self.moving.recursions, self.ladders, strict=True):
            total += landed(recursion, ladders, self.beginning(recursion, p))
        return total

    @property
    def plain(self) -> list[int]:
        """The moves that are neither recursions nor their links."""
        others = {i for x in self.moving.recursions for i in (x.move, *x.links)}
        return [i for i in range(len(self.arriving)) if i not in others]

    def beginning(self, recursion: Recursion, p: Array) -> Float[Array, " states"]:
        """The flow into the states at which its bursts begin."""
        return inflow(self.moving.sources, self.arriving, p, [recursion.move])

    def add(self, count: Any, partial: PartialSum) -> PartialSum:
        """With `count` more terms."""

        def add_one(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            total, power = sums
            return total + self.weight(partial.terms + i) * power, self.times(power)

        return PartialSum(partial.terms + count, *lax.fori_loop(0, count, add_one, partial[1:]))


class _Record(NamedTuple):
    """What a sum of so many `blocks` leaves for its derivatives.

    Attributes:
        felt: The blocks up to the last that changed any probability by more than rounding does.
        powers: The one at the start of every `stride`th block.
    """

    mean: Float[Array, ""]
    blocks: Int[Array, ""]
    felt: Int[Array, ""]
    stride: Int[Array, ""]
    powers: Float[Array, "kept+1 states"]


class _Adjoint(NamedTuple):
    """The gradient by a power, and by the rates and all chances through the later powers."""

    power: Float[Array, " states"]
    rates: Float[Array, "transitions states"]
    chances: Float[Array, "outcomes unsettled"] | None
    recursions: tuple[Recursion, ...]


class Blocks(NamedTuple):
    """The `Sweeps` of a series in at `most` so many blocks, each of `size` terms.

    The way back finds a block's powers again from one that was `kept`, so the memory of a gradient
    is about √terms vectors.
    """

    size: int
    most: int
    kept: int

    @classmethod
    def of(cls, capacity: int) -> "Blocks":
        size = max(4, math.isqrt(capacity) // 2)
        most = math.ceil(capacity / size)
        return cls(size, most, math.ceil(most / _LONGEST_STRIDE))

    def add(self, series: Series, start: PartialSum, count: Array) -> tuple[PartialSum, _Record]:
        """The sum of `count` blocks."""
        stride = lax.div(count + self.kept - 1, self.kept)

        def add_block(i: Array, state: tuple[PartialSum, Array, Array]) -> tuple:
            partial, felt, powers = state
            # The last block to write to a place is the one that starts a stride.
            powers = with_entry(powers, lax.div(i + stride - 1, stride), partial.power)
            longer = series.add(self.size, partial)
            return longer, jnp.where(jnp.any(longer.total != partial.total), i + 1, felt), powers

        state = start, jnp.zeros_like(count), jnp.zeros((self.kept + 1, len(start.power)))
        partial, felt, powers = lax.fori_loop(0, count, add_block, state)
        return partial, _Record(series.mean, count, felt, stride, powers)

    def forwards(self, form: Form, given: Operands, changed: Direction) -> Swept:
        (generator, p, table), record = form.unpacked(given.point, changed), given.record
        series = Series.of(generator, record.mean, table)
        partial, _ = self.add(series, PartialSum.starting(p, table), record.blocks)
        return [partial.total], jnp.array(True)

    def backwards(self, form: Form, given: Operands, changed: Direction) -> Swept:
        (generator, p, table), record = form.unpacked(given.point, changed), given.record
        series = Series.of(generator, record.mean, table)
        by_total, relay = given.weights, generator.relay
        assert by_total is not None
        if changed:
            record = self.add(series, PartialSum.starting(p, table), record.blocks)[1]
        # The last blocks serve a bound on the tail, and often change no digit of the sum.
        blocks = record.blocks
        if table is None:
            blocks = jnp.where(_has_zeros(generator, given.outputs), blocks, record.felt)

        def back_over_block(done: Array, state: tuple) -> tuple[_Adjoint, Array, Array | None]:
            block = blocks - 1 - done
            powers = self._powers(series, record, block, state[1])
            weights = series.weight(self.size * block + jnp.arange(self.size))

            def back(later: _Adjoint, term: tuple[Array, Array]) -> tuple[_Adjoint, None]:
                direct = (
                    term[1] * by_total if table is None else jnp.sum(term[1] * by_total, axis=0)
                )
                return _back_over_term(series, later, term[0], direct), None

            by_table = state[2]
            if table is not None:
                own = jnp.sum(by_total[:, None] * powers, axis=-1)
                by_table = lax.dynamic_update_slice_in_dim(by_table, own, self.size * block, 1)
            return lax.scan(back, state[0], (powers, weights), reverse=True)[0], powers, by_table

        like = _Adjoint(p, generator.rates, relay and relay.chances, generator.recursions)
        last = jax.tree.map(jnp.zeros_like, like)
        state = last, jnp.zeros((self.size, len(p))), jax.tree.map(jnp.zeros_like, table)
        first, _, by_table = lax.fori_loop(0, blocks, back_over_block, state)
        relay = relay and dataclasses.replace(relay, chances=first.chances)
        by_generator = generator._replace(
            rates=first.rates / series.mean, relay=relay, recursions=first.recursions
        )
        gradient = jax.tree.leaves((by_generator, first.power, by_table))
        return [gradient[i] for i in form.wanted or ()], jnp.array(True)

    def _powers(self, series: Series, record: _Record, block: Array, room: Array) -> Array:
        """Those of one block, written over the `room` that the last one took."""

        def write(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            power, powers = state
            return series.times(power), with_entry(powers, i, power)

        def fill(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            return lax.fori_loop(0, self.size, write, state)

        kept = entry(record.powers, lax.div(block, record.stride))
        return lax.fori_loop(0, lax.rem(block, record.stride) + 1, fill, (kept, room))[1]


def _has_zeros(generator: Generator, total: Float[Array, " states"]) -> Bool[Array, ""]:
    """Whether a possible transition has no rate, or leads to a state with no probability.

    A derivative can then be large where the value is not, so it needs even the unfelt blocks.
    """
    possible = generator.targets < len(total) - 1
    return jnp.any(possible & ((generator.rates == 0) | (_at_targets(generator, total) == 0)))


def _at_targets(generator: Generator, x: Array) -> Float[Array, "transitions states"]:
    return x.at[generator.targets].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _back_over_term(series: Series, later: _Adjoint, power: Array, direct: Array) -> _Adjoint:
    """From the gradient by the next power to that by this one, whose own term gives `direct`."""
    (by_fired, by_rates, by_chances, _), (_, rates, _, targets, relay, _) = later, series.moving
    if relay is not None:
        by_relay, by_fired = jax.vjp(Relay.__call__, relay, series.fired(power))[1](by_fired)
        by_chances += by_relay.chances
    if series.ladders:
        return _back_over_bursts(
            series, later._replace(power=by_fired, chances=by_chances), power, direct
        )
    # Reading at the targets is the transpose of reading at the sources, and needs no scatter.
    by_power = direct + series.staying * by_fired + inflow(targets, rates, by_fired)
    gains = _at_targets(series.moving, by_fired) - by_fired
    return _Adjoint(by_power, by_rates + power * gains, by_chances, ())


def _back_over_bursts(series: Series, later: _Adjoint, power: Array, direct: Array) -> _Adjoint:
    """The same where some moves go on by recursions, from the gradient by what has `fired`."""
    moving, by_recursions = series.moving, []
    ahead = _at_targets(moving, later.power)
    for recursion, ladders in zip(moving.recursions, series.ladders, strict=True):
        flow = series.beginning(recursion, power)
        pull = jax.vjp(lambda x, flow, ladders=ladders: landed(x, ladders, flow), recursion, flow)[
            1
        ]
        by_recursion, by_flow = pull(later.power)
        by_recursions.append(by_recursion)
        own = np.arange(len(ahead))[:, None] == recursion.move
        ahead = jnp.where(own, _at_targets(moving, by_flow), ahead)
    return _Adjoint(
        direct + series.staying * later.power + jnp.sum(moving.rates * ahead, axis=0),
        later.rates + power * (ahead - later.power),
        later.chances,
        jax.tree.map(jnp.add, later.recursions, tuple(by_recursions)),
    )


def propagate(
    driver: Driver, generator: Generator, p: Array, depth: ArrayLike, capacity: int | None
) -> tuple[Float[Array, " states"], Float[Array, ""]]:
    """`p` after a unit of time at these rates, and a bound on the mass of the terms left out.

    With a `capacity`, the most terms to sum, it can be differentiated in either mode.
    """
    series, needed, partial = _begin(generator, p, depth)
    if capacity is None:
        return _end(
            series, p, driver.run_to_end(functools.partial(_slice, series, needed), partial)
        )
    return _end(series, p, _in_blocks(generator, series, partial, needed, capacity))


def weighted_sums(
    generator: Generator,
    mean: Float[Array, ""],
    p: Float[Array, " states"],
    weights: Float[Array, "sums terms"],
    totals: Float[Array, " sums"],
    depth: ArrayLike,
    capacity: int,
) -> tuple[Float[Array, "sums states"], Float[Array, ""]]:
    """`propagate`, with several rows of `weights` that add up to their `totals` over all terms."""
    series, first = Series.of(generator, mean, weights), generator.first
    assert first is not None
    moving = lax.dynamic_slice_in_dim(p, first, len(series.staying))
    start, needed = PartialSum.starting(moving, weights), terms_needed(mean, depth)
    terms, total, _ = _in_blocks(generator, series, start, needed, capacity)
    return lax.dynamic_update_slice_in_dim(totals[:, None] * p, total, first, 1), _tail(mean, terms)


def _in_blocks(
    generator: Generator, series: Series, start: PartialSum, needed: Array, capacity: int
) -> PartialSum:
    blocks = Blocks.of(capacity)
    count = jnp.sum(blocks.size * jnp.arange(blocks.most) < needed)
    summed, record = blocks.add(*lax.stop_gradient((series, start)), count)
    point = generator, start.power, series.weights
    return summed._replace(total=with_derivatives(blocks, point, record, summed.total))


def mean_firings(generator: Generator) -> Float[Array, ""]:
    """The mean of a series: the most firings to expect from any state in a unit of time."""
    return lax.stop_gradient(jnp.maximum(generator.rates.sum(axis=0).max(), _LEAST_MEAN))


@jit
def _begin(generator: Generator, p: Array, depth: Array) -> tuple[Series, Array, PartialSum]:
    mean = mean_firings(generator)
    series = Series.of(generator, mean)
    if generator.first is not None:
        p = lax.dynamic_slice_in_dim(p, generator.first, len(series.staying))
    return series, terms_needed(mean, depth), PartialSum.starting(p)


@jit
def _slice(series: Series, needed: Array, partial: PartialSum, budget: Array) -> tuple:
    needed = largest_of_members(needed.astype(int))
    partial = series.add(jnp.minimum(budget, needed - partial.terms), partial)
    return partial, SliceReport(partial.terms < needed, partial.terms)


@jit
def _end(series: Series, p: Array, partial: PartialSum) -> tuple[Array, Array]:
    (terms, total, _), first = partial, series.moving.first
    p = total if first is None else lax.dynamic_update_slice_in_dim(p, total, first, 0)
    return p, _tail(series.mean, terms)


def _tail(mean: Array, terms: Array) -> Float[Array, ""]:
    chernoff = jnp.exp(terms - mean - terms * jnp.log(terms / mean))
    return jnp.where(terms > mean, chernoff, 1.0)
