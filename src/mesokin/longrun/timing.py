"""How long runs need to settle, and how long to sample them."""

import jax
import numpy as np
from jaxtyping import Array, Float

from mesokin.deterministic.ode import ode
from mesokin.deterministic.steady.multistability import stable_levels
from mesokin.deterministic.steady.state import require_stationary
from mesokin.errors import ModelError, SolveError
from mesokin.longrun.runs import SAMPLES, LongRuns, has_history, is_timed
from mesokin.longrun.stand_in import some_cells, stand_in
from mesokin.network.division import AGE
from mesokin.network.network import Network
from mesokin.noise import solve
from mesokin.noise.linear import lna
from mesokin.noise.reduction import reduction
from mesokin.noise.result import Noise
from mesokin.numerics.compiled import jit
from mesokin.numerics.tracing import concrete
from mesokin.process import features
from mesokin.process.arguments import require_network
from mesokin.process.cycles import Cycle
from mesokin.process.status import Status
from mesokin.results.stationary import Timing
from mesokin.simulation.engine.simulator import Simulator

# In relaxation times.
_SETTLING, _SAMPLING = 3, 40
# In cycles. With the golden ratio in their spacing, samples meet a fixed cycle at ever new ages.
_SETTLING_CYCLES, _CYCLES = 12, (SAMPLES - 1) / (6 + (3 - 5**0.5) / 2)
# As many as `stationary` runs by default, so that the two share their compiled code.
_PILOTS = 256
_PILOT_SPANS, _MOST_PILOT_FIRINGS = 4.0 ** np.arange(-10, 16), 2e8


def stationary_timing(net: Network) -> Timing:
    """A burn-in and a duration that suit the network's own timescales.

    The burn-in is the time that the rate equations need to come within a tenth of a standard
    deviation of their steady state, and three more of the slowest relaxation time. The duration
    is 40 relaxation times. With several stable states both are 40 of the slowest among them.

    Delays count as exponential for this, and triple the burn-in. If cells differ, it is that of a
    slow one. Dividing cells settle for 12 cycles and are sampled for 40.
    """
    require_network(net)
    if has_history(net.structure):
        require_rest(net)
    return timing_of(net, None)


def require_rest(net: Network) -> None:
    """Refuse a network whose structure gives long runs nothing to settle to."""
    require_network(net)
    structure = net.structure
    if structure.division is None:
        features.require(structure, features.STATIONARY_COUNTS)
        return
    features.require(structure, features.STATIONARY_DIVIDING)
    for event in structure.events:
        stated = [value for _, value in getattr(event, "stated", event.assignments)]
        read = structure.reads_at_age([event.condition, event.delay or 0.0, *stated])
        if clocks := read & {"t", *structure.inputs}:
            raise ModelError(
                f"`{event}` reads {min(clocks)}, so the cells never come to rest: write it in "
                "terms of age, or use simulate"
            )


def timing_of(net: Network, method: Simulator | None) -> Timing:
    """`stationary_timing`, with any pilot runs by this method."""
    known = concrete(net)
    if known is None:
        raise ModelError(
            "choosing the length of the runs needs concrete values: under jit or vmap pass "
            "timing=, for example timing=stationary_timing(net) from outside the transform"
        )
    try:
        if known.structure.division:
            return _of_cycles(known, method)
        return _of_stand_ins(known) if has_history(known.structure) else _timing(known)
    except SolveError as error:
        raise SolveError(
            f"cannot choose the length of the runs, since {error.cause}: "
            "pass timing=(burn_in, duration)"
        ) from None


def _of_cycles(net: Network, method: Simulator | None) -> Timing:
    """Division halves the memory of every count, so the cycle sets the scale."""
    structure = net.structure
    if is_timed(structure):
        cycle, span = max(float(_long_cycle(net, own)) for own in some_cells(net)), 0.0
    else:
        cycle, span = _observed_cycle(net, method)
    delays = sum(float(net.scope().value(step.after)) for step in structure.steps.values())
    return Timing(max(_SETTLING_CYCLES * cycle, span) + _SETTLING * delays, _CYCLES * cycle)


@jit
def _long_cycle(net: Network, own: dict[str, float]) -> Float[Array, ""]:
    """The mean length of the cycle that a lineage is found in, which is twice its mean age."""
    length = Cycle.of(net.kinetics(own), "lineage").length
    return length.mean + length.variance / length.mean


def _observed_cycle(net: Network, method: Simulator | None) -> tuple[float, float]:
    """The same from ever longer pilot runs, and a burn-in in which they divided several times."""
    pilots = LongRuns(net, jax.random.key(0), _PILOTS, method, "lineage")
    for span in _PILOT_SPANS.tolist():
        runs = pilots.sample(Timing(span, span)).runs
        if 4 * (cycle := 2 * float(np.mean(np.asarray(runs[AGE])))) < span:
            return cycle, span
        if np.asarray(runs.firings).sum() > _MOST_PILOT_FIRINGS:
            break
    cause = f"cells seldom or never meet `{net.structure.division}`"
    raise SolveError(cause, cause)


def _of_stand_ins(net: Network) -> Timing:
    average = stand_in(net)
    burn_ins, durations = zip(*(_timing(average.set(own)) for own in some_cells(net)), strict=True)
    # A sharp delay forgets more slowly than an exponential one, and in a loop it rings.
    burn_in = max(burn_ins) * (3 if net.structure.steps else 1)
    return Timing(burn_in, max(float(np.median(durations)), burn_in))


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
