"""The rate equations along time."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from mesokin.deterministic.bursts import with_mean_bursts
from mesokin.deterministic.delays.course import follow
from mesokin.deterministic.flow import RateFlow
from mesokin.deterministic.solver.integrate import RTOL, integrate
from mesokin.errors import ModelError
from mesokin.network.division import BIRTH
from mesokin.network.draws import is_draw
from mesokin.network.expression import names_in
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import Regime, State
from mesokin.numerics.compiled import filter_jit
from mesokin.process import features
from mesokin.process.arguments import Sampling, as_number, as_sampling, require_network
from mesokin.process.output_times import Timed, at_times, marked
from mesokin.process.population import Population, Start
from mesokin.process.stages import count_stages, in_stages, is_gamma
from mesokin.process.status import blank_unless_ok
from mesokin.results.readouts import Readouts
from mesokin.results.solution import Solution
from mesokin.results.units import Units

# Cycles that add up to an output time can pass it by this share in rounding, and still count.
_DRIFT = 1e-12
_MOST_STAGES = 64


def ode(
    net: Network,
    ts: ArrayLike,
    *,
    start: Start = None,
    sampling: Sampling | None = None,
    rtol: float = RTOL,
    atol: float | None = None,
    max_steps: int | None = None,
) -> Solution:
    """Solve the rate equations from t = 0. The defaults suit stiff networks and any units.

    Args:
        net: The network.
        ts: The output times.
        start: Where to start, if not from the initial values. Of a distribution, the mean is used.
        sampling: Which dividing cells are followed. Here all are alike, so it makes no difference.
        rtol: The relative tolerance of each step.
        atol: The absolute tolerance. By default each species gets its own, `rtol` times a
            millionth of its largest value so far.
        max_steps: The steps after which the solve fails. By default 200,000, or 50,000 with delays.
    """
    require_network(net)
    features.require(structure := net.structure, features.RATE_EQUATIONS)
    as_sampling(sampling, structure, at_rest=False)
    if start is not None and structure.resized:
        raise ModelError(
            f"start= is ambiguous for {structure.resized[0]}, whose compartment changes size: "
            "give the initial values with net.set"
        )
    options = net, Population.of(start), as_number(rtol), as_number(atol), max_steps
    return Solution.checked(at_times(_solve, ts, len(structure.outputs), *options))


@filter_jit
def _solve(
    ts: Float[Array, " times"],
    net: Network,
    start: Population,
    rtol: ArrayLike,
    atol: ArrayLike | None,
    max_steps: int | None,
) -> tuple[Solution, Timed]:
    kinetics, names, staged = net.kinetics(), net.structure.outputs, _in_few_stages(net)
    solved = kinetics if staged is net else staged.kinetics()
    options = {"rtol": rtol, "atol": atol, "max_steps": max_steps}
    states, status = _states(solved, start.mean(kinetics), ts, options)
    values = Named(names, jax.vmap(lambda state: solved.read(names, state))(states))

    def units_at(state: State) -> Units:
        return Units.of(kinetics, names, solved.scope(state))

    units = jax.vmap(units_at)(states) if net.structure.resized else Units.of(kinetics, names)
    readouts = Readouts.of(kinetics, ts, states.regime.parameters)
    values, readouts = blank_unless_ok((values, readouts), status)
    readouts = dataclasses.replace(readouts, clock=readouts.clock | {"t": ts})
    timed = ts, values, readouts.clock, readouts.parameters, net.structure.resized and units
    return marked(Solution(ts, values, readouts, units, status, net.species), timed)


def _in_few_stages(net: Network) -> Network:
    """With chains of stages for the gamma delays that are sure to have a small whole shape."""
    counts = {}
    for j, step in net.structure.steps.items():
        if is_draw(step.after) and is_gamma(step.after) and not names_in(step.after.args[1]):
            with contextlib.suppress(ModelError):
                counts[j] = count_stages(net, step.after)
    # The history takes whatever stages cannot.
    with contextlib.suppress(ModelError):
        return in_stages(net, {j: count for j, count in counts.items() if count <= _MOST_STAGES})
    return net


def _states(
    kinetics: Kinetics, levels: Float[Array, " given"], ts: Float[Array, " times"], options: dict
) -> tuple[State, Int[Array, ""]]:
    """The state at each time, and the status. Hidden species start at zero."""
    structure = kinetics.structure
    solved_at = ts * (1 + _DRIFT) if structure.division else ts
    if structure.steps:
        course = follow(kinetics, levels, solved_at, **options)
    else:
        if hidden := len(structure.species) - len(levels):
            levels = jnp.pad(levels, (0, hidden))
        course = integrate(RateFlow(with_mean_bursts(kinetics)), levels, solved_at, **options)
    if structure.division:
        ts += lax.stop_gradient(jnp.maximum(course.parameters[BIRTH] - ts, 0.0))
    return State(ts, course.states, Regime(course.parameters)), course.status
