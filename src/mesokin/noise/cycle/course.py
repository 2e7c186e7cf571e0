"""The linear noise along time of cells whose cycles are gamma, with a whole shape."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mesokin.deterministic.solver.integrate import integrate
from mesokin.errors import ModelError, TooLargeError
from mesokin.network.division import AGE
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure
from mesokin.noise import solve
from mesokin.noise.cycle.life import require_linear_noise, undivided
from mesokin.noise.cycle.staged import StagedFlow
from mesokin.noise.pooled import DIVIDING, Pooled
from mesokin.noise.reduction import Reduction
from mesokin.noise.result import Noise
from mesokin.noise.sources.weights import Weights
from mesokin.numerics.compiled import filter_jit
from mesokin.process.arguments import Sampling
from mesokin.process.population import Population
from mesokin.process.stages import checked_shape
from mesokin.process.status import Status, first_failure

# An implicit step inverts a matrix of this size.
_MOST_EQUATIONS = 2500


def require_stages(structure: Structure, stages: int) -> None:
    """Refuse cells of which the stage of the cycle does not say enough."""
    division = structure.division
    assert division is not None
    events = (x for event in structure.events if event is not division for x in event.expressions)
    laws = (*structure.rates, *structure.sizes, *events, *(value for _, value in division.stated))
    if AGE in structure.reads(laws) or any(k not in structure.index for k, _ in division.stated):
        raise ModelError(
            f"along time, linear noise follows `{division}` by its stages, so nothing may read the "
            "age, and division may assign no parameter: give the cycle a fixed length, or simulate"
        )
    require_linear_noise(structure)
    if stages * len(structure.species) ** 2 > _MOST_EQUATIONS:
        raise TooLargeError(
            f"`{division}` has too many stages for so many species: raise its CV, or simulate"
        )


@filter_jit
def time_course(
    net: Network,
    ts: Float[Array, " times"],
    start: Population,
    sampling: Sampling,
    stages: int,
    rtol: ArrayLike,
    max_steps: int | None,
    reduction: Reduction,
    weights: Weights | None,
) -> Noise:
    """The noise from t = 0, when all cells are born."""
    division = net.structure.division
    assert division is not None
    assert division.after is not None
    if reduction.fast_names:
        raise ModelError(f"along time only the full LNA follows `{division}`: use lna")
    kinetics = undivided(net)
    rate = checked_shape(net, division.after, stages) / net.scope().value(division.after)
    daughters = 1 + (sampling != "lineage")
    flow = StagedFlow(kinetics, jnp.asarray(rate), reduction, stages, daughters, weights)
    first = flow.starting(*solve.starting_moments(start, kinetics, weights))
    course = integrate(flow, first, ts, rtol=rtol, max_steps=max_steps)

    def at(y: Array, t: Array, parameters: Named) -> tuple:
        levels, moments = flow.split(y)
        state, covariance = State(t, levels, Regime(parameters)), moments.second.sum(axis=0)
        mean, readout = solve.read(reduction, kinetics, state)
        variance = jnp.sum((readout @ covariance) * readout, axis=1)
        variance = jnp.where(variance < 0, 0 * variance, variance)
        return mean, variance, covariance, reduction.linearise(kinetics, state)

    *parts, local = jax.vmap(at)(course.states, ts, course.parameters)
    invalid = ~(net.kinetics().valid & jnp.isfinite(rate))
    status = first_failure(
        (invalid, Status.INVALID_VALUES), course.status, solve.status_along(local, local.rates)
    )
    cells = Pooled(DIVIDING[sampling], stages=(stages,), parameters=course.parameters)
    return solve.noise_of(reduction, kinetics, ts, status, (*parts, local, cells, None))
