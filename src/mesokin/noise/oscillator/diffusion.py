"""The variance that each turn of a limit cycle adds to its timing.

With Z the phase response it is the integral of Zᵀ D Z over a turn. That is the LNA's covariance
after one turn from a sharp start, seen along Z, and so the solver can control its error.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mesokin.deterministic.periodic.shooting import Turn, phase_response
from mesokin.network.named import Named
from mesokin.network.state import State
from mesokin.network.structure import Structure
from mesokin.noise.flow import NoiseFlow
from mesokin.noise.reduction import reduction
from mesokin.noise.solve import status_along
from mesokin.noise.sources.weights import Weights, distinct, labels
from mesokin.numerics.compiled import filter_jit
from mesokin.process.status import blank_unless_ok, first_failure

# The rates are checked for their sign at so many phases.
_CHECKED = 64
# An error in the timing of the levels does not matter here, so steps may err this much more.
_LEEWAY = 100.0


@filter_jit
def period_variance(
    turn: Turn, status: Int[Array, ""], weights: Weights | None = None
) -> tuple[Float[Array, ""], Int[Array, ""]]:
    """For a turn that was found with this status; and its own."""
    kinetics = turn.kinetics
    whole = reduction(kinetics.structure, "LNA", (), True)
    flow, slow = NoiseFlow(kinetics, whole, weights), whole.slow.members
    start = flow.join(turn.anchor, jnp.zeros((len(slow),) * 2))
    loose = dataclasses.replace(turn, rtol=_LEEWAY * turn.rtol)
    course = loose.solve(flow, start, turn.period * jnp.linspace(0, 1, _CHECKED))
    response, spread = phase_response(turn)[slow], flow.split(course.states[-1])[1]
    local = jax.vmap(lambda y: whole.linearise(kinetics, State.initial(flow.levels(y))))(
        course.states
    )
    status = first_failure(status, course.status, status_along(local, local.rates))
    return blank_unless_ok(response @ spread @ response / kinetics.volume, status), status


@filter_jit
def period_sources(
    turn: Turn, status: Int[Array, ""], stated: Structure
) -> tuple[Named, Int[Array, ""]]:
    """That variance by the reactions and delays of the `stated` structure."""

    def variance(factors: Array) -> tuple[Array, Array]:
        return period_variance(turn, status, Weights.of(factors, stated, turn.kinetics.structure))

    names = labels(stated, spread_at_start=False)
    parts, found = jax.grad(variance, has_aux=True)(jnp.ones(len(names)))
    kept = jnp.array([i for i, name in enumerate(names) if name])
    return Named(distinct([name for name in names if name]), parts[kept]), found
