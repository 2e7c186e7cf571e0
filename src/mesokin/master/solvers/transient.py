"""The master equation along a time course."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.master.delays.layers import Windows
from mesokin.master.generator import Chain, ChainSolution, Rates
from mesokin.master.solvers.adjoint import differentiable_march
from mesokin.master.solvers.breakpoints import Itinerary, by_the_clock, is_stepwise, unseen_time
from mesokin.master.solvers.implicit import BandedChain, Course, Implicit, march
from mesokin.master.solvers.scanning import along_legs
from mesokin.master.solvers.uniformisation import Blocks, propagate
from mesokin.numerics.compiled import jit
from mesokin.process.driver import Driver, Visible
from mesokin.process.method import travel
from mesokin.process.schedule import Leg

# The nodes and weights of the fourth-order commutator-free Magnus method.
_GAUSS = (0.5 - math.sqrt(3) / 6, 0.5 + math.sqrt(3) / 6)
_NEAR, _FAR = 0.25 + math.sqrt(3) / 6, 0.25 - math.sqrt(3) / 6
# Halving the step divides the error by 16 or, in stiff modes, by 4: the change is 3 errors or more.
ERRORS_PER_CHANGE = 3
# A series that has left out more than this has run out of its capacity.
_EXHAUSTED = 1e-3
# A gradient that would keep more numbers than this sums each leg's series once more instead.
_MOST_KEPT = 5e7

_across, _generator, _banded = jit(Chain.across), jit(Chain.generator), jit(BandedChain.of)


class Stepping(NamedTuple):
    """The fields of `Truncation` that drive a time course, and its `terms` if differentiated.

    A number of `substeps` or of implicit steps that is an array can change without compiling, but
    only a plain one can be differentiated through. A visible driver takes a `batch` of legs.
    """

    variants: Int[Any, " variants"]
    depth: Any = None
    substeps: Any = None
    capacity: int | None = None
    implicit: Implicit | None = None
    batch: int = 1


class Propagated(NamedTuple):
    """The distribution, a bound on what the series left out, and whether a rate was invalid."""

    p: Float[Array, "*legs states"]
    tail: Float[Array, " *legs"]
    invalid: Bool[Array, " *legs"]


class Uniformisation(NamedTuple):
    """The `Method` that sums a series for each part of a leg in which it holds the rates still."""

    driver: Driver
    chain: Chain
    stepping: Stepping
    windows: Windows | None = None

    def advance(self, known: Propagated, leg: Leg) -> Propagated:
        driver, chain, stepping, windows = self
        rates_in: Any = functools.partial(held_rates, chain, leg, stepping.substeps)
        if windows is not None:
            rates_in = functools.partial(_held_in_windows, chain, windows, leg, stepping.substeps)

        def hold(known: Propagated, rates: Rates) -> Propagated:
            generator = _generator(chain, rates.values, leg.epoch)
            p, tail = propagate(driver, generator, known.p, stepping.depth, stepping.capacity)
            return Propagated(p, known.tail + tail, known.invalid | (rates.invalid & (p > 0)).any())

        parts = 1 if is_stepwise(chain.reacting) else 2 * stepping.substeps
        if stepping.capacity is None:  # A leg of no length matters only to derivatives.
            return driver.fold(rates_in, hold, parts * (leg.end > leg.start), start=known)
        if is_stepwise(chain.reacting):
            return hold(known, rates_in(0))
        return driver.fold(rates_in, hold, parts, start=known)

    def across(self, known: Propagated, leg: Leg) -> Propagated:
        if self.chain.timeline is None:
            return known
        return known._replace(p=_across(self.chain, known.p, leg.epoch, leg.following))

    def shows(self, known: Propagated) -> Propagated:
        return known

    def at_outputs(self, itinerary: Itinerary) -> Propagated:
        """From before the events of t = 0 to each output time."""
        start = Propagated(self.chain.initial, np.zeros(()), np.array(False))  # pyright: ignore[reportArgumentType]
        if (branches := itinerary.branches) is None:
            return itinerary.at_outputs(self.along(itinerary.legs, start))
        trunk = self._replace(windows=branches.trunk).along(itinerary.legs, start)

        def branch(own: tuple[Propagated, Leg, Array, Windows]) -> Propagated:
            start, legs, output, windows = own
            found = self._replace(windows=windows).along(legs, start)
            return jax.tree.map(lambda x: x[output], found)

        found = lax.map(jax.checkpoint(branch), (itinerary.at_outputs(trunk), *branches[:3]))
        return found._replace(invalid=jnp.cumsum(found.invalid) > 0)

    def along(self, legs: Leg, start: Propagated) -> Propagated:
        """To the end of each leg."""
        if (capacity := self.stepping.capacity) is None:
            return along_legs(self, start, legs, self.stepping.batch)[1]

        def step(known: Propagated, leg: Leg) -> tuple[Propagated, Propagated]:
            known = travel(self, known, leg)
            return known, known

        vectors = Blocks.of(capacity).kept + 4 * len(self.chain.graph.sources)
        if vectors * len(start.p) * len(legs.end) > _MOST_KEPT:
            step = jax.checkpoint(step)
        return lax.scan(step, start, legs)[1]


@jit
def held_rates(chain: Chain, leg: Leg, substeps: Any, part: Any) -> Rates:
    """The rates to hold for a unit of time. A stepwise leg has one part, others two a substep."""
    start, end = leg.start, leg.end
    if is_stepwise(chain.reacting):
        rates = chain.rates(start)
        return Rates(rates.values * (end - start), rates.invalid & (end > start))
    h = (end - start) / substeps
    offsets = jnp.where(part % 2, jnp.array(_GAUSS[::-1]), jnp.array(_GAUSS))
    nodes = start + h * (part // 2 + offsets)
    # Rounding must not put a node at the end of the leg, where the rates may jump.
    last = lax.stop_gradient(jnp.maximum(start, end * (1 - jnp.finfo(float).eps)))
    rates = jax.vmap(chain.rates)(jnp.where(nodes > last, last, nodes))
    mixed = _NEAR * rates.values[0] + _FAR * rates.values[1]
    return Rates(h * jnp.where(mixed < 0, 0.0, mixed), rates.invalid[0] & (h > 0))


def _held_in_windows(chain: Chain, windows: Windows, leg: Leg, substeps: Any, part: Any) -> Rates:
    values, invalid = held_rates(chain, by_the_clock(leg), substeps, part)
    return Rates(values * chain.by_move(windows.at((leg.start + leg.end) / 2))[:, None], invalid)


def most_dropped(chain: Chain, legs: Leg) -> Float[Array, ""]:
    """The highest rate of the bursts that are too large for their range."""
    if not chain.timed.any():
        return chain.dropped(0.0).max()
    samples = jnp.linspace(legs.start, legs.end, 5).ravel()
    return lax.map(lambda t: chain.dropped(t).max(), lax.stop_gradient(samples)).max()


def solve_transient(
    driver: Driver, chain: Chain, itinerary: Itinerary, stepping: Stepping
) -> ChainSolution:
    """The distribution at each output time."""
    solver = _by_series if stepping.implicit is None else _by_implicit_steps
    return solver(driver, chain, itinerary, stepping)


def _by_series(
    driver: Driver, chain: Chain, itinerary: Itinerary, stepping: Stepping
) -> ChainSolution:
    """Time steps are checked against half as many."""
    p, tail, invalid = Uniformisation(driver, chain, stepping).at_outputs(itinerary)
    errors, unresolved = (0 * tail, 0 * tail), ~itinerary.complete
    if not is_stepwise(chain.reacting):
        halved = stepping._replace(substeps=stepping.substeps // 2, capacity=None)
        # The work of a series without a capacity is bounded only if the one with it sufficed.
        bounded = tail[-1] < _EXHAUSTED
        frozen, checked = lax.stop_gradient((chain, itinerary.scaled(bounded)))
        coarse = Uniformisation(driver, frozen, halved).at_outputs(checked).p
        error = lax.stop_gradient(p - coarse) / ERRORS_PER_CHANGE
        errors = jnp.abs(error).sum(axis=1), jnp.abs(jnp.sum(error * chain.passed, axis=1))
        unresolved |= hides_a_pulse(chain, itinerary.every_leg, stepping.variants)
    if any(chain.transitions.ranges):
        tail += _dropped_in_all(chain, itinerary)
    p, lost, leaked = _apart(chain, p)
    return ChainSolution(p, lost, leaked, tail, errors[0], errors[1], invalid[-1], unresolved)


def hides_a_pulse(chain: Chain, legs: Leg, variants: Int[Any, " variants"]) -> Bool[Array, ""]:
    """The nodes of the steps sample a quarter of a leg at least as finely as `unseen_time` does."""
    quarters = jnp.linspace(legs.start, legs.end, 5)
    search = functools.partial(unseen_time, chain.reacting, chain.variants(variants))
    unseen = lax.map(lambda span: search(*span), (quarters[:-1].ravel(), quarters[1:].ravel()))
    return jnp.any(unseen < jnp.inf)


@jit
def _dropped_in_all(chain: Chain, itinerary: Itinerary) -> Float[Array, ""]:
    """A bound on the chance that any burst of the whole course is too large for its range."""
    last = itinerary.legs if itinerary.branches is None else itinerary.branches.legs
    duration = lax.stop_gradient(last.end.max() - itinerary.legs.start[0])
    return duration * most_dropped(chain, itinerary.every_leg)


def _by_implicit_steps(
    driver: Driver, chain: Chain, itinerary: Itinerary, stepping: Stepping
) -> ChainSolution:
    assert stepping.implicit is not None
    band, tolerance, most = stepping.implicit
    # Beyond those that the states keep room for, each leg takes a step and may end in a jump.
    most += 2 * len(itinerary.jumps)
    variants, banded = chain.variants(stepping.variants), _banded(chain, band)
    course = Course(
        chain, band, banded, itinerary.legs, itinerary.jumps, variants, tolerance, jnp.asarray(most)
    )
    if isinstance(driver, Visible):
        found = march(driver, course, batch=stepping.batch)
    else:
        found = differentiable_march(course, capacity=most if isinstance(most, int) else 0)
    p, errors = itinerary.at_outputs((found.p[:, band.rows], found.errors))
    # A relative error counts against each probability plus the floor.
    passed = lax.stop_gradient(p) @ chain.passed + len(band.states) * tolerance.floor
    passing = errors.relative * passed + errors.forced
    tail = jnp.where(found.taken < most, 0.0, jnp.full_like(passing, jnp.inf))
    (p, lost, leaked), flags = _apart(chain, p), (found.invalid, ~itinerary.complete)
    return ChainSolution(p, lost, leaked, tail, errors.total, passing, *flags, found.taken)


@jit
def _apart(chain: Chain, p: Float[Array, "times states"]) -> tuple[Array, Array, Array]:
    """What is within the truncation, what is beyond it in the end, and how much at each time."""
    lost = lax.stop_gradient(p) * chain.lost
    return p * ~chain.lost, lost[-1], lost.sum(axis=1)
