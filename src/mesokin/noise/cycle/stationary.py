"""The linear noise of dividing cells of all ages.

A cell's mean and covariance at each age follow from those at birth. Over the ages, the variance is
the mean of the variances plus the variance of the means.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mesokin.network.network import Network
from mesokin.network.state import State
from mesokin.noise import solve
from mesokin.noise.cycle.birth import recurring, recurring_covariance
from mesokin.noise.cycle.life import Life, Lifetime
from mesokin.noise.draws import drawn_noise
from mesokin.noise.pooled import DIVIDING, Pooled, disagree, pooled_covariance
from mesokin.noise.reduction import Reduction
from mesokin.noise.result import Noise
from mesokin.noise.sources.weights import Weights
from mesokin.numerics.compiled import filter_jit
from mesokin.numerics.gaussian import mixture
from mesokin.numerics.linalg import congruence
from mesokin.process.arguments import Sampling
from mesokin.process.status import Status, first_failure

# Of the rougher rule over the ages, which errs many times as much as the one that is used.
_TOLERANCE = 1e-5


@filter_jit
def stationary(
    net: Network,
    sampling: Sampling,
    rtol: ArrayLike,
    max_steps: int | None,
    reduction: Reduction,
    factors: Weights | None,
) -> Noise:
    """The noise of cells with timed cycles, in the long run."""
    life = Life.of(net, sampling, rtol, max_steps, reduction, factors)
    (birth, lifetime, status), rule = recurring(life), life.rule
    kinetics, slow = life.flow.kinetics, reduction.slow.members
    at_birth, births_disagree = _covariance_at_birth(life, lifetime)

    def at(state: State, gained: Array, response: Array) -> tuple:
        covariance = gained + congruence(response[np.ix_(slow, slow)], at_birth)
        mean, readout = solve.read(reduction, kinetics, state)
        variance = jnp.sum((readout @ covariance) * readout, axis=1)
        return mean, variance, covariance, reduction.linearise(kinetics, state)

    means, variances, covariances, local = jax.vmap(at)(*lifetime[:3])
    with_mean, with_variance = solve.outputs(reduction)
    noisy = np.isin(with_mean, with_variance)
    moments = jax.vmap(mixture, (0, None, None))(rule.present, means[:, noisy], variances)
    weights, levels = rule.present[0], lifetime.states.amounts[:, slow]
    unresolved = disagree(*moments, _TOLERANCE, rtol) | births_disagree
    status = first_failure(
        (~net.kinetics().valid, Status.INVALID_VALUES),
        (~(jnp.abs(rule.missing) < _TOLERANCE), Status.UNRESOLVED_AGES),
        (life.fires_at(birth), Status.EVENT_AT_BIRTH),
        status,
        solve.status_along(local, local.rates),
        (~jnp.isfinite(at_birth).all(), Status.NO_CYCLE),
        (unresolved, Status.UNRESOLVED_AGES),
    )
    median = jnp.argmax(jnp.cumsum(weights) >= 0.5)
    typical = jax.tree.map(lambda x: x[median], local)._replace(rates=weights @ local.rates)
    cells = Pooled(DIVIDING[sampling])
    covariance = pooled_covariance(weights, levels, covariances)
    parts = weights @ means, moments[1][0], covariance, typical, cells, None
    return solve.noise_of(reduction, kinetics, None, status, parts)


def _covariance_at_birth(life: Life, lifetime: Lifetime) -> tuple[Float[Array, "slow slow"], Array]:
    """And whether the rougher rule gives other daughters."""
    reduction, weights = life.flow.reduction, life.rule.past
    slow = np.ix_(reduction.slow.members, reduction.slow.members)

    def divided(mother: State, gained: Array, response: Array) -> tuple[Array, Array, Array]:
        levels, sharing = life.inherited(mother, jnp.eye(len(response)))
        drawn = drawn_noise(reduction.structure, functools.partial(life.divided, mother))
        noise = congruence(sharing[slow], gained) + drawn[slow]
        return levels[reduction.slow.members], noise, sharing[slow] @ response[slow]

    daughters, noises, heredities = jax.vmap(divided)(*life.at_ends(lifetime[:3]))
    source = pooled_covariance(weights[0], daughters, noises)
    variances = jnp.diagonal(noises, axis1=1, axis2=2)
    moments = jax.vmap(mixture, (0, None, None))(weights, daughters, variances)
    covariance = recurring_covariance(weights[0], heredities, source)
    return covariance, disagree(*moments, _TOLERANCE, life.rtol)
