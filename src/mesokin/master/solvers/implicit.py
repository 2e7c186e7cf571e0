"""Implicit steps, whose number follows how fast the distribution changes, not how fast it reacts.

Each solves one banded system without subtraction. Steps are chosen so that the error stays small
both summed over the states and relative to each probability above a floor. The chain never enlarges
an error in either sense, so the errors estimated for the steps add up to one for the whole.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.master.generator import Chain, carried
from mesokin.master.solvers import bdf
from mesokin.master.solvers.breakpoints import clear_of_pulses, is_stepwise
from mesokin.master.solvers.scanning import along_legs
from mesokin.master.space.band import Band, diagonals
from mesokin.network.named import Named
from mesokin.numerics.banded import Factors, eliminate_step, occupation
from mesokin.numerics.compiled import jit
from mesokin.numerics.kernel import in_one_kernel
from mesokin.process.driver import Driver, SliceReport
from mesokin.process.schedule import Leg

# The errors of derivatives are not watched, and these may move where the distribution does not. So
# steps start at this share of a leg and then grow slowly, and under a smooth input they stay below
# the second share of the whole course.
_FIRST_SHARE, _LONGEST_SHARE = 1e-3, 5e-3
# A step this short for its time is taken whatever its error, as one must where a rate leaves zero.
_SHORTEST = 1e-14


class Tolerance(NamedTuple):
    """The error allowed in one step: in all, and relative to each probability plus the floor."""

    total: Float[Any, ""]
    relative: Float[Any, ""]
    floor: Float[Any, ""]


class Implicit(NamedTuple):
    """The choices of implicit steps, with the `most` to take. New states have no `band` yet."""

    band: Band
    tolerance: Tolerance
    most: Any


class BandedChain(NamedTuple):
    """A chain in the order of a band, with the rates that do not read the clock worked out."""

    chain: Chain
    rates: Float[Array, "transitions rows"]
    invalid: Bool[Array, " rows"]
    diagonals: tuple[Float[Array, "rows width"], Float[Array, "rows width"]]

    @classmethod
    def of(cls, chain: Chain, band: Band) -> "BandedChain":
        chain = chain.reordered(band.states, band.rows)
        rates, invalid = chain.rates(0.0, fixed := np.flatnonzero(~chain.timed))
        band_of_rates = _diagonals(chain, fixed, lax.stop_gradient(rates), band.width)
        return cls(chain, rates, invalid, band_of_rates)

    def factors(self, t: Array, reach: Array) -> tuple[Factors, Bool[Array, " rows"]]:
        """Those of 1 - reach Q(t), and the states with an invalid rate."""
        timed, width = np.flatnonzero(self.chain.timed), self.diagonals[0].shape[1]
        rates, invalid = self.chain.rates(t, timed)
        pairs = zip(self.diagonals, _diagonals(self.chain, timed, rates, width), strict=True)
        onward, back = (reach * (fixed + changing) for fixed, changing in pairs)
        factors = in_one_kernel(lambda: eliminate_step(onward, back))
        return factors, self.invalid | invalid

    def change(self, t: Array, p: Float[Array, " rows"]) -> Float[Array, " rows"]:
        """Q(t) p."""
        graph, timed, total = self.chain.graph, self.chain.timed, jnp.zeros_like(p)
        changing = self.chain.rates(t, np.flatnonzero(timed)).values
        for rates, among in ((self.rates, ~timed), (changing, timed)):
            for rate, j in zip(rates, np.flatnonzero(among), strict=True):
                total += carried(rate * p, graph.sources[j], graph.targets[j]) - rate * p
        return total


def _diagonals(chain: Chain, among: np.ndarray, rates: Array, width: int) -> tuple[Array, Array]:
    return diagonals(chain.graph.sources[among], chain.graph.targets[among], rates, width)


class Steps(NamedTuple):
    """Steps as they were taken. One of order 0 crosses the jump at the end of its leg.

    Attributes:
        share: Its length, as a share of its leg.
        position: Where it ends, likewise.
    """

    p: Float[Array, "*steps rows"]
    leg: Int[Array, "*steps"]
    order: Int[Array, "*steps"]
    share: Float[Array, "*steps"]
    position: Float[Array, "*steps"]


class Errors(NamedTuple):
    """Sums over the steps: of their total errors, and of their largest relative ones.

    Attributes:
        forced: The total errors of the steps whose relative ones were too large to count.
    """

    total: Float[Array, "*legs"]
    relative: Float[Array, "*legs"]
    forced: Float[Array, "*legs"]


class March(NamedTuple):
    """How far the steps have come.

    Attributes:
        earlier: The latest distributions, newest first, with the `gaps` between them.
        held: How many steps have been taken since the equations last jumped.
        step: The length to try next, and the `stride` in which to search it for pulses.
        done: The time since the start of the leg, or infinity at its end.
        taken: How many steps, which `record` lists if they are to be differentiated.
    """

    earlier: Float[Array, "held rows"]
    gaps: Float[Array, " held"]
    held: Int[Array, ""]
    order: Int[Array, ""]
    step: Float[Array, ""]
    stride: Float[Array, ""]
    done: Float[Array, ""]
    leg: Int[Array, ""]
    taken: Int[Array, ""]
    errors: Errors
    invalid: Bool[Array, " rows"]
    record: Steps | None

    @classmethod
    def start(cls, p: Float[Array, " rows"], recorded: int | None) -> "March":
        """With room to record so many steps."""
        zero, none, record = jnp.zeros(()), jnp.zeros((), int), None
        if recorded is not None:
            one = Steps(p, none, none, zero, zero)
            record = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(recorded, *x.shape)), one)
        earlier, gaps = jnp.broadcast_to(p, (bdf.HELD, len(p))), jnp.ones(bdf.HELD)
        errors, valid = Errors(zero, zero, zero), jnp.zeros(len(p), bool)
        lengths = (zero, zero + jnp.inf, zero)
        return cls(earlier, gaps, none, none + 1, *lengths, none, none, errors, valid, record)

    def noting(self, step: Steps) -> Steps | None:
        """The record with this step next. One that is not counted is written over."""
        write = functools.partial(
            lax.dynamic_update_index_in_dim, index=self.taken, axis=0, allow_negative_indices=False
        )
        return None if self.record is None else jax.tree.map(write, self.record, step)


class Course(NamedTuple):
    """All that the steps read.

    Attributes:
        whole: The chain in its own order, in which events act.
        jumps: Whether the equations may jump at the end of each leg.
        variants: A cell for each way in which the rates may pulse.
        most: The most steps to take.
    """

    whole: Chain
    band: Band
    banded: BandedChain
    legs: Leg
    jumps: Bool[Array, " legs"]
    variants: Named
    tolerance: Tolerance
    most: Int[Any, ""]

    def across(self, p: Float[Array, " rows"], leg: Leg) -> Float[Array, " rows"]:
        return self.whole.across(p[self.band.rows], leg.epoch, leg.following)[self.band.states]


class BackwardDifferentiation(NamedTuple):
    """The `Method` of implicit steps, along the legs of its course in their order."""

    driver: Driver
    course: Course

    def advance(self, known: March, leg: Leg) -> March:
        steps = functools.partial(_slice, self.course, leg, known.taken)
        return self.driver.run_to_end(steps, _entered(known, leg))

    def across(self, known: March, leg: Leg) -> March:
        return _crossed(self.course, known, leg)

    def shows(self, known: March) -> tuple[Float[Array, " rows"], Errors]:
        return known.earlier[0], known.errors


class Marched(NamedTuple):
    """The distribution at the end of each leg with its errors, and the steps that it took."""

    p: Float[Array, "legs rows"]
    errors: Errors
    invalid: Bool[Array, ""]
    taken: Int[Array, ""]
    record: Steps | None


def march(driver: Driver, course: Course, recorded: int | None = None, batch: int = 1) -> Marched:
    """From before the events of t = 0 to the end of each leg. It has no derivative."""
    start = March.start(course.banded.chain.initial, recorded)
    last, (p, errors) = along_legs(
        BackwardDifferentiation(driver, course), start, course.legs, batch
    )
    return Marched(p, errors, last.invalid.any(), last.taken, last.record)


@jit
def _entered(known: March, leg: Leg) -> March:
    span = leg.end - leg.start
    fresh = (known.held == 0) | (span == 0)
    step, order = (
        jnp.where(fresh, _FIRST_SHARE * span, known.step),
        jnp.where(fresh, 1, known.order),
    )
    return known._replace(done=0 * span, held=known.held * ~fresh, step=step, order=order)


@jit
def _crossed(course: Course, known: March, leg: Leg) -> March:
    jumps = course.jumps[known.leg]
    if course.whole.timeline is not None:
        p = jnp.where(jumps, course.across(known.earlier[0], leg), known.earlier[0])
        zero = jnp.zeros(())
        record = known.noting(Steps(p, known.leg, zero.astype(int), zero, zero + 1))
        earlier = jnp.concatenate([p[None], known.earlier[1:]])
        known = known._replace(earlier=earlier, taken=known.taken + jumps, record=record)
    return known._replace(held=known.held * ~jumps, leg=known.leg + 1)


@jit
def _slice(
    course: Course, leg: Leg, before: Array, known: March, budget: Array
) -> tuple[March, SliceReport]:
    def going(known: March) -> Array:
        return (known.done < jnp.inf) & (known.taken < course.most)

    last = known.taken + budget
    attempt = functools.partial(_attempt, course, leg)
    known = lax.while_loop(lambda known: going(known) & (known.taken < last), attempt, known)
    return known, SliceReport(going(known), known.taken - before)


def time_in(leg: Leg, position: Array) -> Array:
    """Rounding must not put it at the end of the leg, where the rates may jump."""
    t = leg.start + position * (leg.end - leg.start)
    last = jnp.maximum(leg.start, leg.end * (1 - jnp.finfo(float).eps))
    return t - lax.stop_gradient(jnp.maximum(t - last, 0.0))


def _attempt(course: Course, leg: Leg, known: March) -> March:
    """One step, which is taken if its error allows; and the length and order of the next."""
    span, now = leg.end - leg.start, leg.start + known.done
    left, shortest = span - known.done, _SHORTEST * now + 1e-200
    wanted, stride = _smooth_step(course, known, now, left)
    wanted = jnp.maximum(wanted, shortest)
    parts = jnp.maximum(jnp.ceil(left / wanted), 1.0)
    h = left / parts
    gaps = jnp.where(np.arange(bdf.HELD) > known.held, h, jnp.append(h, known.gaps[:-1]))
    share, position = (jnp.where(span > 0, x / span, 1.0) for x in (h, known.done + h))

    weights, reach = bdf.formula(gaps, known.order)
    factors, invalid = course.banded.factors(time_in(leg, position), reach)
    # Only a probability below the floor can be carried on to a negative one.
    entering = jnp.maximum(_combined(weights, known.earlier), 0.0)
    p = in_one_kernel(lambda: occupation(factors, entering, often=True))

    total, relative, orders = _errors(course.tolerance, known, gaps, p)
    norms = jnp.maximum(total / course.tolerance.total, relative / course.tolerance.relative)
    # An error that is not a number shows in the bound, and no other step would mend it.
    taken = ~(norms[1] > 1) | (jnp.minimum(h, wanted) <= shortest)
    possible = (orders >= 1) & (orders <= jnp.clip(known.held, 1, bdf.MOST_ORDER))
    possible &= taken | (orders <= known.order)
    norms = jnp.where(possible, jnp.nan_to_num(norms, posinf=1e300), jnp.inf)
    factor, limit, order = bdf.next_step(norms, orders, h >= _FIRST_SHARE * span)

    forced = relative[1] > course.tolerance.relative
    added = Errors(total[1], jnp.where(forced, 0.0, relative[1]), jnp.where(forced, total[1], 0.0))
    moved = known._replace(
        earlier=jnp.concatenate([p[None], known.earlier[:-1]]),
        gaps=gaps,
        held=(known.held + 1) * (h > 0),
        done=jnp.where(parts == 1, jnp.inf, known.done + h),
        taken=known.taken + 1,
        errors=jax.tree.map(jnp.add, known.errors, added),
        invalid=known.invalid | (invalid & (p > 0) & (h > 0)),
        record=None,
    )
    after = jax.tree.map(functools.partial(jnp.where, taken), moved, known._replace(record=None))
    step = jnp.minimum(h * jnp.where(taken, factor, jnp.minimum(factor, 0.7)), wanted * limit)
    record = known.noting(Steps(p, known.leg, known.order, share, position))
    return after._replace(step=step, stride=stride, order=order, record=record)


def _smooth_step(course: Course, known: March, now: Array, left: Array) -> tuple[Array, Array]:
    """The step, or less if a pulse in a rate could hide in what is `left` of it; and the stride."""
    reacting = course.whole.reacting
    if is_stepwise(reacting):
        return known.step, known.stride
    step = jnp.minimum(known.step, _LONGEST_SHARE * course.legs.end[-1])
    within = jnp.minimum(step, left)
    clear, stride = clear_of_pulses(reacting, course.variants, now, within, known.stride)
    return jnp.where(clear < within, clear, step), stride


def _errors(tolerance: Tolerance, known: March, gaps: Array, p: Array) -> tuple[Array, ...]:
    """The total and the largest relative error of the step, at its order and at those beside it."""
    orders = known.order + np.array([-1, 0, 1])
    weights = bdf.error_weights(gaps, jnp.clip(orders, 1, bdf.MOST_ORDER))
    # With no past to compare it with, all that a first step changes counts as error.
    weights = jnp.where(known.held == 0, np.eye(bdf.HELD + 1)[1], weights)
    errors = jnp.abs(_combined(weights.T[1:, :, None], known.earlier - p))
    scale = 1 / (jnp.maximum(p, known.earlier[0]) + tolerance.floor)
    total, largest = _folded(jnp.add, errors), _folded(jnp.maximum, errors * scale)
    return total.sum(axis=1), largest.max(axis=1), orders


def _folded(combine: Any, values: Float[Array, "orders rows"]) -> Array:
    """An eighth as long. XLA reduces one entry at a time, but combines arrays in vectors."""
    return functools.reduce(combine, jnp.split(values, 8, axis=1))


def _combined(weights: Array, earlier: Float[Array, "held rows"]) -> Array:
    return functools.reduce(jnp.add, map(jnp.multiply, weights, earlier))
