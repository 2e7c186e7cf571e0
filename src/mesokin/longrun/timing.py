"""How long runs need to settle, and how long to sample them."""

import numpy as np

from mesokin.deterministic.ode import ode
from mesokin.deterministic.steady.multistability import stable_levels
from mesokin.deterministic.steady.state import require_stationary
from mesokin.errors import ModelError, SolveError
from mesokin.network.network import Network
from mesokin.noise import solve
from mesokin.noise.linear import lna
from mesokin.noise.reduction import reduction
from mesokin.noise.result import Noise
from mesokin.numerics.tracing import concrete
from mesokin.process.status import Status
from mesokin.results.stationary import Timing

# In relaxation times.
_SETTLING, _SAMPLING = 3, 40


def stationary_timing(net: Network) -> Timing:
    """A burn-in and a duration that suit the network's own timescales.

    The burn-in is the time that the rate equations need to come within a tenth of a standard
    deviation of their steady state, and three more of the slowest relaxation time. The duration
    is 40 relaxation times. With several stable states both are 40 of the slowest among them.
    """
    known = concrete(net)
    if known is None:
        raise ModelError(
            "choosing the length of the runs needs concrete values: under jit or vmap pass "
            "timing=, for example timing=stationary_timing(net) from outside the transform"
        )
    try:
        return _timing(known)
    except SolveError as error:
        raise SolveError(
            f"cannot choose the length of the runs, since {error.cause}: "
            "pass timing=(burn_in, duration)"
        ) from None


def _timing(net: Network) -> Timing:
    require_stationary(net)
    full, ok = reduction(net.structure, "LNA", (), True), np.int32(Status.OK)
    noises = [solve.stationary(net, levels, ok, full) for levels in stable_levels(net)]
    times = [noise.relaxation_time for noise in noises if noise.ok]
    relaxation = max(times, default=0.0) or 1.0
    if len(times) > 1:
        # The rate equations cannot say how long it takes to cross between states.
        return Timing(_SAMPLING * relaxation, _SAMPLING * relaxation)
    approach = _approach(net, lna(net), relaxation)
    return Timing(approach + _SETTLING * relaxation, _SAMPLING * relaxation)


def _approach(net: Network, noise: Noise, relaxation: float) -> float:
    """The last time at which the rate equations are away from their steady state."""
    ts = relaxation * np.geomspace(0.1, 1e6, 141)
    mean, sd = (np.asarray(x.select(noise.species)) for x in (noise.mean, noise.sd))
    course = np.asarray(ode(net, ts, rtol=1e-6).values.select(noise.species))
    molecule = 1 / np.asarray(noise.units.molecules.select(noise.species))
    away = (np.abs(course - mean) > 0.1 * sd + 1e-3 * molecule + 1e-5 * mean).any(axis=1)
    return float(ts[away].max(initial=0.0))
