"""Whether a solve has come to its steady state, for outputs at t = ∞.

Following the equations there, events and all, gives derivatives also where the steady state is one
of a continuum, as when a condition switches a reaction off.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from mesokin.deterministic.flow import Vector
from mesokin.deterministic.solver.control import Attempt, Pace
from mesokin.deterministic.solver.discontinuities import Discontinuities
from mesokin.deterministic.steady.relaxation import EXTINCT
from mesokin.network.state import State
from mesokin.numerics.sparse import times

# At rest a step changes a species by less than the first share of it, and its drift is less than
# the second share of the terms that cancel there.
_STILL, _BALANCED = 1e-6, 1e-12
# A rate that follows the clock must be in balance at this multiple of the time too.
_LATER = 1e3


def has_settled(jumps: Discontinuities, pace: Pace, tried: Attempt, wanted: Array) -> Array:
    """Whether nothing will change after the step that was `tried` at this `pace`."""
    step, position = tried.interpolant.step, tried.position
    size, peak = jnp.abs(position.y), tried.memory.peak
    extinct = size <= EXTINCT * peak
    still = jnp.all((jnp.abs(position.y - step.start) <= _STILL * size) | extinct)
    due = wanted & tried.accepted & still & (position.branch.until >= jumps.horizon)
    if (queue := position.branch.regime.memory.queue) is not None:
        due &= jnp.all(queue.times == jnp.inf)
    return lax.cond(due, lambda: _in_balance(jumps, pace.end, tried, extinct), lambda: due)


def _in_balance(
    jumps: Discontinuities, t: Array, tried: Attempt, extinct: Array
) -> Bool[Array, ""]:
    """Stillness alone is fooled by a slow mode that has not begun to move."""
    kinetics, y, probe = jumps.smooth.kinetics, tried.position.y, tried.memory.probe
    stoichiometry, regime = kinetics.structure.stoichiometry, tried.position.branch.frozen

    def rates(y: Vector, t: Array = t) -> Array:
        return kinetics.rates(State(t, y, regime))

    slopes = jax.jacfwd(rates)(y)

    def cancels(terms: Array, sizes: Array, target: Array | float = 0.0) -> Array:
        drift, turnover = times(stoichiometry, terms) - target, times(abs(stoichiometry), sizes)
        return ~(jnp.abs(drift) > _BALANCED * turnover)

    # What has died out need not reach zero for the species that it feeds to be in balance.
    doubt = jnp.abs(y) * jnp.where(extinct, 2 / _BALANCED, 1.0)
    sizes = jnp.abs(rates(y)) + (jnp.abs(slopes) * doubt).sum(axis=1)
    balanced = cancels(rates(y), sizes)
    if "t" in kinetics.structure.clocks:
        balanced &= cancels(rates(y, _LATER * (1 + t)), sizes)
    if probe is None:
        return jnp.all(balanced | extinct)
    # A start at the steady state is at rest at once, but its derivatives are not. They are once the
    # probe has stopped, or only grows, as it does by a species that is absent and would multiply.
    change = (slopes * probe).sum(axis=1)
    growth = jnp.sum(probe * times(stoichiometry, change)) / (jnp.sum(probe**2) + 1e-300)
    stopped = cancels(change, jnp.abs(slopes).sum(axis=1), jnp.maximum(growth, 0.0) * probe)
    return jnp.all((balanced | extinct) & stopped)
