"""Stationary statistics from long runs."""

import warnings

import numpy as np
from jaxtyping import PRNGKeyArray

from mesokin.deterministic.ode import ode
from mesokin.deterministic.steady import without_stationary_value
from mesokin.errors import MesokinWarning, ModelError, SolveError, listing
from mesokin.network.network import Network
from mesokin.network.requirements import as_count, require_autonomous, require_network
from mesokin.network.subsystem import accumulating, lasting
from mesokin.noise.linear import lna
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.results.ensemble import Ensemble
from mesokin.results.stationary import Stationary, Timing
from mesokin.simulation.method import Method
from mesokin.simulation.simulate import run_ensemble

_SAMPLES = 256
_RELAXATIONS = 40


def stationary(
    net: Network,
    *,
    key: PRNGKeyArray,
    n: int = 256,
    timing: Timing | tuple[float, float] | None = None,
    method: Method | None = None,
) -> Stationary:
    """The stationary mean and noise, with standard errors, from `n` long independent runs.

    Args:
        net: The network. Runs start from its initial values.
        key: A JAX random key.
        n: The number of runs. Errors fall as 1 / √n.
        timing: `(burn_in, duration)`: how long each run settles, and how long it is then sampled.
            By default `stationary_timing(net)`, which needs concrete values and a steady state.
        method: As in `simulate`.
    """
    require_network(net)
    require_autonomous(net.structure)
    if as_count(n) < 2:
        raise ModelError("standard errors need at least 2 runs")
    burn_in, duration = stationary_timing(net) if timing is None else timing
    ts = burn_in + duration * np.linspace(0, 1, _SAMPLES)
    absent = without_stationary_value(net.structure)
    names = [name for name in net.structure.outputs if name not in absent]
    runs = run_ensemble(net, ts, key, n, method, None, None, names)
    assert isinstance(runs, Ensemble)
    result = Stationary(
        runs, tuple(absent.items()), lasting(net.structure), accumulating(net.structure)
    )
    if not is_traced(result) and (drifting := result.drifting):
        warnings.warn(
            f"the runs have not settled: {listing(drifting)} still drift after the burn-in of "
            f"{float(burn_in):.3g}, as happens near a second stable state; pass a longer timing=",
            MesokinWarning,
            stacklevel=2,
        )
    return result


def stationary_timing(net: Network) -> Timing:
    """A burn-in and a duration that suit the network's own timescales.

    The burn-in is the time that the rate equations need to come within a tenth of a standard
    deviation of their steady state, and three more of the slowest relaxation time. The duration
    is 40 relaxation times.
    """
    known = concrete(net)
    if known is None:
        raise ModelError(
            "choosing the length of the runs needs concrete values: under jit or vmap pass "
            "timing=, for example timing=stationary_timing(net) from outside the transform"
        )
    try:
        noise = lna(known)
    except SolveError as error:
        cause = str(error).partition(":")[0]
        raise SolveError(
            f"cannot choose the length of the runs, since {cause}: pass timing=(burn_in, duration)"
        ) from None
    relaxation = noise.relaxation_time or 1.0
    ts = relaxation * np.geomspace(0.1, 1e6, 141)
    mean, sd = (np.asarray(x.select(noise.species)) for x in (noise.mean, noise.sd))
    course = np.asarray(ode(known, ts, rtol=1e-6).values.select(noise.species))
    molecule = 1 / np.asarray(noise.units.molecules.select(noise.species))
    away = (np.abs(course - mean) > 0.1 * sd + 1e-3 * molecule + 1e-5 * mean).any(axis=1)
    return Timing(float(ts[away].max(initial=0.0) + 3 * relaxation), _RELAXATIONS * relaxation)
