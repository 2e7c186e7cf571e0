"""The stationary covariance with delayed steps, as the integral of its spectrum."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.deterministic.delays.characteristic import Response
from mesokin.deterministic.delays.rest import slowest_rate
from mesokin.network.network import Network
from mesokin.network.state import State
from mesokin.noise.delayed.spectrum import DelayedProcess, WhiteNoises, density
from mesokin.noise.reduction import Reduction
from mesokin.noise.result import Noise
from mesokin.noise.solve import has_negative_rate, noise_of, read
from mesokin.noise.sources.weights import Weights
from mesokin.numerics import filon
from mesokin.numerics.compiled import jit
from mesokin.numerics.linalg import congruence
from mesokin.process.status import Status, first_failure

# The estimated error of each covariance, over the product of the standard deviations.
_TOLERANCE = 1e-7
# The spectrum falls as 1/ω², so this far above the fastest rate the inverse of this is left out.
_TAIL = 1e9


@functools.partial(jit, static_argnames="reduction")
def stationary(
    net: Network,
    levels: Float[Array, " species"],
    status: Int[Array, ""],
    reduction: Reduction,
    weights: Weights | None = None,
) -> Noise:
    """The noise about the steady `levels`, which were found with `status`."""
    kinetics, state = net.kinetics(), State.initial(levels)
    response = Response.at(kinetics, levels)
    sources = WhiteNoises.at(kinetics, levels, response)
    if weights is not None:
        sources = sources.weighted(net.structure, weights)
    fixed = lax.stop_gradient((response, sources))
    fastest = fixed[0].fastest_rate + sum(1 / kernel.mean for kernel in fixed[0].kernels)
    # Where the search has failed there is nothing to refine, and NaN ends that at once.
    slowest = jnp.where(status == Status.OK, slowest_rate(kinetics, levels), jnp.nan)
    panels, resolved = filon.resolved(
        functools.partial(density, *fixed), fixed[0].periods, (slowest, _TAIL * fastest), _TOLERANCE
    )
    spectrum = functools.partial(density, response, sources)
    covariance = filon.integral(spectrum, response.periods, panels, jnp.zeros(()))
    covariance = (covariance + covariance.T) / (2 * np.pi * kinetics.volume)

    link, local = (
        response.coordinates.link[reduction.slow.members],
        reduction.linearise(kinetics, state),
    )
    mean, readout = read(reduction, kinetics, state)
    readout = readout @ link
    variance = jnp.sum((readout @ covariance) * readout, axis=1)
    band = jnp.stack([slowest, fastest])
    process = DelayedProcess(response, sources, panels, band, readout / jnp.sqrt(kinetics.volume))
    status = first_failure(
        status,
        (has_negative_rate(local, local.rates), Status.NEGATIVE),
        (~resolved, Status.UNRESOLVED_SPECTRUM),
    )
    parts = mean, variance, congruence(link, covariance), local, process, (kinetics, levels)
    return noise_of(reduction, kinetics, None, status, parts)
