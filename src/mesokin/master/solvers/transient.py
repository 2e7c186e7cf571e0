"""The master equation along a time course."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.master.generator import Chain, ChainSolution, Rates
from mesokin.master.solvers.breakpoints import is_stepwise, legs_of, unseen_time
from mesokin.master.solvers.uniformisation import propagate
from mesokin.numerics.compiled import jit
from mesokin.process.driver import Driver
from mesokin.process.method import travel
from mesokin.process.schedule import Leg

# The nodes and weights of the fourth-order commutator-free Magnus method.
_GAUSS = (0.5 - math.sqrt(3) / 6, 0.5 + math.sqrt(3) / 6)
_NEAR, _FAR = 0.25 + math.sqrt(3) / 6, 0.25 - math.sqrt(3) / 6
# Halving the step divides the error by 16 or, in stiff modes, by 4: the change is 3 errors or more.
_ERRORS_PER_CHANGE = 3
# A series that has left out more than this has run out of its capacity.
_EXHAUSTED = 1e-3

_across, _generator = jit(Chain.across), jit(Chain.generator)


class Stepping(NamedTuple):
    """The fields of `Truncation` that drive a time course, and its `terms` if differentiated.

    A number of `substeps` that is an array can change without compiling, but only a plain one can
    be differentiated through.
    """

    depth: Float[Any, ""]
    mesh: Float[Any, " mesh"]
    switches: int
    substeps: int | Int[Any, ""]
    capacity: int | None
    variants: Int[Any, " variants"]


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

    def advance(self, known: Propagated, leg: Leg) -> Propagated:
        driver, chain, stepping = self
        rates_in = functools.partial(_held_rates, chain, leg, stepping.substeps)

        def hold(known: Propagated, rates: Rates) -> Propagated:
            generator = _generator(chain, rates.values, leg.epoch)
            p, tail = propagate(driver, generator, known.p, stepping.depth, stepping.capacity)
            return Propagated(p, known.tail + tail, known.invalid | (rates.invalid & (p > 0)).any())

        if is_stepwise(chain.reacting):
            return hold(known, rates_in(0))
        return driver.fold(rates_in, hold, 2 * stepping.substeps, start=known)

    def across(self, known: Propagated, leg: Leg) -> Propagated:
        return known._replace(p=_across(self.chain, known.p, leg.epoch, leg.following))

    def along(self, cut: Leg) -> Propagated:
        """From before the events of t = 0 to the end of each leg."""

        def step(known: Propagated, leg: Leg) -> tuple[Propagated, Propagated]:
            known = travel(self, known, leg)
            return known, known

        step = step if self.stepping.capacity is None else jax.checkpoint(step)
        start = Propagated(self.chain.initial, jnp.zeros(()), jnp.array(False))
        return self.driver.scan(step, start, cut)[1]


@jit
def _held_rates(chain: Chain, leg: Leg, substeps: Any, part: Any) -> Rates:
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


def solve_transient(
    driver: Driver, chain: Chain, ts: Float[Array, " times"], stepping: Stepping
) -> ChainSolution:
    """The distribution at each time. Time steps are checked against half as many."""
    reacting = chain.reacting
    cut, outputs, complete = legs_of(reacting, ts, chain.changes, stepping.mesh, stepping.switches)
    p, tail, invalid = Uniformisation(driver, chain, stepping).along(cut)
    p, tail, error, unresolved = p[outputs], tail[outputs], jnp.zeros((len(ts), 1)), ~complete
    if not is_stepwise(reacting):
        halved = stepping._replace(substeps=stepping.substeps // 2, capacity=None)
        # The work of a series without a capacity is bounded only if the one with it sufficed.
        bounded = tail[-1] < _EXHAUSTED
        checked = cut._replace(start=cut.start * bounded, end=cut.end * bounded)
        frozen, checked = lax.stop_gradient((chain, checked))
        coarse = Uniformisation(driver, frozen, halved).along(checked).p[outputs]
        error = lax.stop_gradient(p - coarse) / _ERRORS_PER_CHANGE
        # The nodes of the steps sample a quarter of a leg at least as finely as `unseen_time` does.
        quarters = jnp.linspace(cut.start, cut.end, 5)
        search = functools.partial(unseen_time, reacting, chain.variants(stepping.variants))
        unseen = lax.map(lambda span: search(*span), (quarters[:-1].ravel(), quarters[1:].ravel()))
        unresolved |= jnp.any(unseen < jnp.inf)
    errors = jnp.abs(error).sum(axis=1), jnp.abs(jnp.sum(error * chain.passed, axis=1))
    return ChainSolution(p * ~chain.lost, p * chain.lost, tail, *errors, invalid[-1], unresolved)
