"""The Gaussian noise of one reduction, at the steady state or along a time course."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from mesokin.deterministic.solver.integrate import integrate
from mesokin.deterministic.steady.state import without_stationary_value
from mesokin.network.division import AGE
from mesokin.network.draws import is_draw
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import Regime, State
from mesokin.noise.flow import NoiseFlow
from mesokin.noise.paths import Dynamics
from mesokin.noise.reduction import Linearisation, Reduction
from mesokin.noise.result import Noise
from mesokin.noise.sources.weights import Weights
from mesokin.noise.spectrum import Process
from mesokin.numerics.compiled import filter_jit, jit
from mesokin.numerics.linalg import congruence
from mesokin.numerics.lyapunov import is_stable
from mesokin.numerics.product import product
from mesokin.process.arguments import as_number
from mesokin.process.output_times import Timed, at_times, marked
from mesokin.process.population import Population
from mesokin.process.stages import shown, shown_outputs
from mesokin.process.status import Status, blank_unless_ok, first_failure
from mesokin.results.units import Units


@functools.partial(jit, static_argnames="reduction")
def stationary(
    net: Network,
    levels: Float[Array, " species"],
    status: Int[Array, ""],
    reduction: Reduction,
    weights: Weights | None = None,
) -> Noise:
    """The noise about the full network's steady `levels`, which were found with `status`."""
    kinetics, slow = net.kinetics(), reduction.slow
    local = reduction.linearise(kinetics, State.initial(levels), weights)
    pick, link = slow.coordinates_at(levels)
    if len(slow.members) < slow.size:
        pick, link = pick[:, slow.members], link[slow.members]
    mean, readout = read(reduction, kinetics, State.initial(levels))
    source = congruence(pick, local.diffusion) / kinetics.volume
    drift = product(product(pick, local.jacobian), link)
    process = Process.stationary(drift, source, product(readout, link))
    status = first_failure(
        status,
        (has_negative_rate(local, local.rates), Status.NEGATIVE),
        (~is_stable(local.fast_jacobian), Status.FAST_UNSTABLE),
        (~jnp.isfinite(process.covariance).all(), Status.UNSTABLE),
    )
    variance = jnp.sum(product(process.readout, process.covariance) * process.readout, axis=1)
    covariance = congruence(link, process.covariance)
    parts = (mean, variance, covariance, local, process, (kinetics, levels))
    return noise_of(reduction, kinetics, None, status, parts)


def time_course(
    net: Network,
    ts: ArrayLike,
    start: Population,
    rtol: ArrayLike,
    max_steps: int | None,
    reduction: Reduction,
    weights: Weights | None,
) -> Noise:
    """The noise from t = 0. Fast species begin at their quasi-steady state."""
    size = len(net.species) * (len(net.species) + len(net.structure.reactions))
    arguments = net, start, as_number(rtol), max_steps, reduction, weights
    return at_times(_time_course, ts, 8 * size, *arguments)


@filter_jit
def _time_course(
    ts: Float[Array, " times"],
    net: Network,
    start: Population,
    rtol: ArrayLike,
    max_steps: int | None,
    reduction: Reduction,
    weights: Weights | None,
) -> tuple[Noise, Timed]:
    kinetics, slow = net.kinetics(), reduction.slow.members
    flow = NoiseFlow(kinetics, reduction, weights)
    levels, covariance = starting_moments(start, kinetics, weights)
    initial = flow.join(levels, kinetics.volume * covariance[np.ix_(slow, slow)])
    course = integrate(flow, initial, ts, rtol=rtol, max_steps=max_steps)

    def at(y: Array, t: Array, parameters: Named) -> tuple:
        levels, spread = flow.split(y)
        covariance = (spread + spread.T) / (2 * kinetics.volume)
        state = State(t, levels, Regime(parameters))
        mean, readout = read(reduction, kinetics, state)
        variance = jnp.sum(product(readout, covariance) * readout, axis=1)
        local = reduction.linearise(kinetics, state)
        # Rounding can leave the variance of a species that has died out just below zero.
        variance = jnp.where(variance < 0, 0 * variance, variance)
        return mean, variance, covariance, local, readout

    *parts, local, readout = jax.vmap(at)(course.states, ts, course.parameters)
    rates = jnp.append(local.rates, kinetics.rates(State.initial(levels)))
    status = first_failure(course.status, status_along(local, rates))
    dynamics = Dynamics(flow, course.states, course.parameters, readout)
    noise = noise_of(reduction, kinetics, ts, status, (*parts, local, dynamics, None))
    assert isinstance(noise._dynamics, Dynamics)
    timed = ts, noise._mean, noise._variance, noise._covariance, noise._local, noise._dynamics[1:]
    return marked(noise, timed)


def starting_moments(
    start: Population, kinetics: Kinetics, weights: Weights | None
) -> tuple[Array, Array]:
    levels, covariance = start.moments(kinetics)
    return levels, covariance if weights is None else covariance * weights.start


def status_along(local: Linearisation, typical: Array) -> Int[Array, ""]:
    """Of a stack of linearisations, given some `typical` rates."""
    return first_failure(
        (has_negative_rate(local, typical), Status.NEGATIVE),
        (~jax.vmap(is_stable)(local.fast_jacobian).all(), Status.FAST_UNSTABLE),
    )


def has_negative_rate(local: Linearisation, typical: Array) -> Array:
    return jnp.any(local.rates < -1e-9 * jnp.abs(typical).max(initial=0.0) - 1e-200)


def _absent(reduction: Reduction) -> tuple[dict[str, str], dict[str, str]]:
    """The names that have no mean and those that have no variance, each with the reason."""
    structure, fast = reduction.structure, set(reduction.fast_names)
    no_mean = without_stationary_value(structure) if reduction.stationary else {}
    if not reduction.stationary and structure.division and is_draw(structure.division.after):
        ageing = (name for name in structure.formulas if AGE in structure.reads([name]))
        no_mean = dict.fromkeys(ageing, "follows the age, which stages do not tell: use simulate")
    reason = f"and the {reduction.method} gives the noise of slow species only: use lna"
    no_variance = dict.fromkeys(reduction.shown_fast, f"is a fast species, {reason}")
    for name in structure.formulas:
        if not fast.isdisjoint(structure.reads([name])):
            no_variance.setdefault(name, f"depends on a fast species, {reason}")
    no_mean = {shown(name): shown(why) for name, why in no_mean.items()}
    return no_mean, no_variance | no_mean


def outputs(reduction: Reduction) -> tuple[list[str], ...]:
    """The names that have a mean, and those that have a variance."""
    names = shown_outputs(reduction.structure)
    return tuple([name for name in names if name not in absent] for absent in _absent(reduction))


def _named(reduction: Reduction, values: Array, absent: dict[str, str]) -> Named:
    names = [name for name in shown_outputs(reduction.structure) if name not in absent]
    return Named(names, values, tuple(absent.items()))


def read(
    reduction: Reduction, kinetics: Kinetics, state: State
) -> tuple[Array, Float[Array, "names slow"]]:
    """The means, and how the names that have a variance respond to the slow species."""
    levels = state.amounts
    with_mean, with_variance = outputs(reduction)
    readout = jax.jacfwd(lambda x: kinetics.read(with_variance, state.holding(x)))(levels)
    return kinetics.read(with_mean, state), readout[:, reduction.slow.members]


def noise_of(
    reduction: Reduction, kinetics: Kinetics, ts: Array | None, status: Array, parts: tuple
) -> Noise:
    mean, variance, covariance, local, dynamics, steady = blank_unless_ok(parts, status)
    no_mean, no_variance = _absent(reduction)
    mean = _named(reduction, mean, no_mean)
    return Noise(
        ts=ts,
        units=Units.of(kinetics, mean.names),
        status=status,
        _mean=mean,
        _variance=_named(reduction, variance, no_variance),
        _covariance=reduction.shown(covariance),
        _local=local,
        _volume=kinetics.volume,
        _dynamics=dynamics,
        _steady=steady,
        _reduction=reduction,
    )
