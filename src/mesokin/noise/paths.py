"""Sample paths of the linear Langevin equation."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.deterministic.solver.integrate import integrate
from mesokin.network.named import Named
from mesokin.noise.flow import NoiseFlow
from mesokin.noise.spectrum import Process, transition
from mesokin.numerics.compiled import filter_jit
from mesokin.numerics.linalg import psd_factor
from mesokin.process.status import blank_unless_ok


class Dynamics(NamedTuple):
    """What it takes to carry a fluctuation from one output of a time course to the next."""

    flow: NoiseFlow
    states: Float[Array, "times size"]
    parameters: Named
    readout: Float[Array, "times names slow"]


@filter_jit
def fluctuations(
    dynamics: Process | Dynamics, ts: Float[Array, " times"], key: PRNGKeyArray, n: int
) -> Float[Array, "runs times names"]:
    """Deviations from the mean. Run i depends only on the key and i."""
    if isinstance(dynamics, Process):
        first = psd_factor(dynamics.covariance)
        steps = jax.vmap(functools.partial(transition, dynamics))(jnp.diff(ts))
        readout = jnp.broadcast_to(dynamics.readout, (len(ts), *dynamics.readout.shape))
    else:
        first, steps = _transitions(dynamics, ts)
        readout = dynamics.readout

    def advance(state: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        decay, factor, draw = step
        state = decay @ state + factor @ draw
        return state, state

    def run(i: Array) -> Array:
        draws = jax.random.normal(jax.random.fold_in(key, i), (len(ts), len(first)))
        _, later = lax.scan(advance, first @ draws[0], (*steps, draws[1:]))
        return jnp.einsum("tnr,tr->tn", readout, jnp.vstack([first @ draws[0], later]))

    return jax.vmap(run)(jnp.arange(n))


def _transitions(dynamics: Dynamics, ts: Array) -> tuple[Array, tuple[Array, Array]]:
    """Restart at each output with no noise, and solve to the next.

    The covariance reached is the noise gained on the way, and the mean's derivative by its start
    is the propagator.
    """
    flow, slow = dynamics.flow, dynamics.flow.reduction.slow.members
    volume = flow.kinetics.volume

    def interval(point: tuple[Array, Array, Array, Named]) -> tuple[Array, Array]:
        t0, t1, state, parameters = point
        levels, covariance = flow.split(state)

        def onward(slow_levels: Array) -> tuple[Array, Array]:
            start = flow.join(levels.at[slow].set(slow_levels), jnp.zeros_like(covariance))
            course = integrate(flow, start, t1[None], resume=(t0, parameters, None), rtol=1e-6)
            end, gained = flow.split(blank_unless_ok(course.states[0], course.status))
            return end[slow], gained

        decay, gained = jax.jacfwd(onward, has_aux=True)(levels[slow])
        return decay, psd_factor(gained / volume)

    earlier = jax.tree.map(lambda x: x[:-1], (dynamics.states, dynamics.parameters))
    first = psd_factor(flow.split(dynamics.states[0])[1] / volume)
    return first, lax.map(interval, (ts[:-1], ts[1:], *earlier))
