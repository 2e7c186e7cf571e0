"""The stationary LNA to the next order, with the errors that this reveals."""

from typing import TYPE_CHECKING

import jax.numpy as jnp

from mesokin.deterministic.steady.multistability import Roots, find_roots, is_linear
from mesokin.network.named import Named
from mesokin.network.state import State
from mesokin.network.text.syntax import is_hidden
from mesokin.noise.accuracy.corrected import Corrected
from mesokin.noise.accuracy.error_estimate import Expansion, estimated_errors
from mesokin.noise.accuracy.expansion import next_order
from mesokin.noise.spectrum import Process
from mesokin.numerics.compiled import jit
from mesokin.numerics.gaussian import with_slope
from mesokin.numerics.linalg import congruence
from mesokin.numerics.tracing import concrete
from mesokin.process.status import Status, blank_unless_ok, first_failure
from mesokin.results.units import Units

if TYPE_CHECKING:
    from mesokin.noise.result import Noise


def correct(noise: "Noise") -> Corrected:
    """Of one stationary result of the full LNA."""
    return _corrected(noise, _roots(noise))


def _roots(noise: "Noise") -> Roots | None:
    assert noise._steady is not None
    kinetics = noise._steady[0]
    if is_linear(kinetics.structure):
        return None
    known = concrete(kinetics)
    return find_roots(kinetics if known is None else known, thorough=known is not None)


@jit
def _corrected(noise: "Noise", roots: Roots | None) -> Corrected:
    assert noise._steady is not None
    assert isinstance(noise._dynamics, Process)
    (kinetics, levels), mean, process = noise._steady, noise.mean, noise._dynamics
    coordinates = noise._reduction.slow.coordinates_at(levels)
    # The estimate follows every species, and so the stages of a delay too.
    hidden = tuple(filter(is_hidden, noise._reduction.species))
    *added, spread = next_order(kinetics, levels, coordinates, process, (*mean.names, *hidden))
    added = jnp.stack(added)
    undefined = ~jnp.isfinite(mean.like(added[:, : len(mean)]).select(noise.species).array).all()
    status = first_failure(noise.status, (undefined, Status.NOT_FINITE))
    # The LNA's result may have been converted from the model's units.
    scale = Units.of(kinetics, mean.names).molecules.array / noise.units.molecules.array
    scale = jnp.stack([scale, scale**2])
    moments = mean.like(jnp.stack([mean.array, noise.variance.array]) / scale)
    if hidden:
        own, readout = with_slope(lambda x: kinetics.read(hidden, State.initial(x)), levels)
        variance = jnp.diag(congruence(readout @ coordinates.link, process.covariance))
        both = jnp.hstack([moments.array, jnp.stack([own, variance])])
        moments = Named((*mean.names, *hidden), both)
    lna = Expansion(kinetics, levels, coordinates, process, spread, moments, added)
    better, errors = (
        x[:, : len(mean)] for x in (moments.array + added, estimated_errors(lna, roots))
    )
    parts = *(better * scale), *errors
    return Corrected(noise.units, status, *blank_unless_ok(tuple(map(mean.like, parts)), status))
