"""The master equation along a time course."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.master.generator import Chain, Rates
from mesokin.master.solvers import breakpoints as clock
from mesokin.master.solvers.uniformisation import propagate
from mesokin.numerics.compiled import filter_jit

_GAUSS = (0.5 - math.sqrt(3) / 6, 0.5 + math.sqrt(3) / 6)
_NEAR, _FAR = 0.25 + math.sqrt(3) / 6, 0.25 - math.sqrt(3) / 6


class ChainSolution(NamedTuple):
    """A solution on a fixed set of states. A stationary one has a single time.

    Attributes:
        lost: The error that each state of the rim stands for.
        tail: A bound on the mass that the series left out.
        stepping: The estimated error of the time steps, summed over the states.
        passing: The same for the probability of having passed.
        invalid: Whether probability reached a state with an invalid propensity.
        unresolved: Whether a rate may switch or pulse between the breakpoints, unseen.
    """

    probabilities: Float[Array, "times states"]
    lost: Float[Array, "times states"]
    tail: Float[Array, " times"]
    stepping: Float[Array, " times"]
    passing: Float[Array, " times"]
    invalid: Bool[Array, ""]
    unresolved: Bool[Array, ""]


class Stepping(NamedTuple):
    """The fields of `Truncation` that drive a time course. Whole numbers that are arrays can change
    without compiling, but only plain ones can be differentiated through."""

    depth: Float[Any, ""]
    mesh: Float[Any, " mesh"]
    switches: int
    substeps: int | Int[Any, ""]
    capacity: int | None
    variants: Int[Any, " variants"] | None


class Marched(NamedTuple):
    """The distribution, a bound on what the series left out, and whether a rate was invalid."""

    p: Float[Array, "*intervals states"]
    tail: Float[Array, " *intervals"]
    invalid: Bool[Array, " *intervals"]


March = Callable[[Chain, clock.Stops, Stepping], Marched]


@filter_jit
def solve_transient(chain: Chain, ts: Float[Array, " times"], stepping: Stepping) -> ChainSolution:
    """The distribution at each time, in one traced computation."""
    return solve_by(_march, chain, ts, stepping)


def solve_by(
    march: March, chain: Chain, ts: Float[Array, " times"], stepping: Stepping
) -> ChainSolution:
    """The distribution at each time. Time steps are checked against half as many."""
    stops = clock.stops(chain.kinetics, ts, stepping.mesh, stepping.switches, chain.changes)
    times, _, outputs, unseen = stops
    p, tail, invalid = march(chain, stops, stepping)
    p, tail, change = p[outputs - 1], tail[outputs - 1], jnp.zeros((len(ts), 1))
    if not clock.is_stepwise(chain.kinetics):
        halved = stepping._replace(substeps=stepping.substeps // 2, capacity=None)
        # The work of a series without a capacity is bounded only if the one with it sufficed.
        frozen = lax.stop_gradient((chain, stops._replace(times=times * (tail[-1] < 1e-3))))
        coarse = march(*frozen, halved)[0][outputs - 1]
        # Halving the step divides the error by 16 or, in stiff modes, by 4.
        change = lax.stop_gradient(p - coarse) / 3
        variants = None if stepping.variants is None else chain.variants(stepping.variants)
        check = functools.partial(clock.too_coarse, chain.kinetics, chain.counts[0], variants)
        parts = _quarters(times)
        unseen |= lax.map(lambda span: check(*span), (parts[:-1], parts[1:])).any()
    errors = (jnp.abs(change).sum(axis=1), jnp.abs(jnp.sum(change * chain.passed, axis=1)))
    return ChainSolution(p * ~chain.lost, p * chain.lost, tail, *errors, invalid[-1], unseen)


def _quarters(times: Float[Array, " stops"]) -> Float[Array, " parts"]:
    """The spans that the nodes of the time steps sample at least as finely as `too_coarse` does."""
    starts = times[:-1, None] + jnp.diff(times)[:, None] * jnp.arange(4) / 4
    return jnp.append(starts, times[-1])


def held_rates(chain: Chain, start: Array, end: Array, substeps: Any, i: Any) -> Rates:
    """The rates to hold for a unit of time in part `i` of an interval.

    Stepwise rates make one part. For others the fourth-order commutator-free Magnus method takes
    two for each substep.
    """
    if clock.is_stepwise(chain.kinetics):
        rates = chain.rates(start)
        return Rates(rates.values * (end - start), rates.invalid & (end > start))
    h = (end - start) / substeps
    last = lax.stop_gradient(jnp.maximum(start, end * (1 - 2.0**-52)))
    nodes = start + h * (i // 2 + jnp.where(i % 2, jnp.array(_GAUSS[::-1]), jnp.array(_GAUSS)))
    rates = jax.vmap(chain.rates)(jnp.where(nodes > last, last, nodes))
    mixed = _NEAR * rates.values[0] + _FAR * rates.values[1]
    return Rates(h * jnp.where(mixed < 0, 0.0, mixed), rates.invalid[0] & (h > 0))


def _march(chain: Chain, stops: clock.Stops, stepping: Stepping) -> Marched:
    @jax.checkpoint
    def cross(state: Marched, span: tuple[Array, ...]) -> tuple[Marched, Marched]:
        start, end, epoch, following = span

        def hold(i: Any, state: Marched) -> Marched:
            rates, invalid = held_rates(chain, start, end, stepping.substeps, i)
            p, tail = propagate(
                chain.flow(rates, epoch), state.p, stepping.depth, stepping.capacity
            )
            return Marched(p, state.tail + tail, state.invalid | jnp.any(invalid & (p > 0)))

        if clock.is_stepwise(chain.kinetics):
            state = hold(0, state)
        else:
            state = lax.fori_loop(0, 2 * stepping.substeps, jax.checkpoint(hold), state)
        state = state._replace(p=chain.across(state.p, epoch, following))
        return state, state

    start = Marched(chain.initial, jnp.zeros(()), jnp.array(False))
    times, epochs = stops.times, stops.epochs
    return lax.scan(cross, start, (times[:-1], times[1:], epochs[:-1], epochs[1:]))[1]
