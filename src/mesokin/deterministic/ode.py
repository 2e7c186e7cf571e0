"""The rate equations along time."""

import dataclasses

import jax
from jaxtyping import Array, ArrayLike, Float

from mesokin.deterministic.bursts import with_mean_bursts
from mesokin.deterministic.flow import RateFlow
from mesokin.deterministic.solver.integrate import RTOL, integrate
from mesokin.errors import ModelError
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import Regime, State
from mesokin.numerics.compiled import filter_jit
from mesokin.process import features
from mesokin.process.arguments import as_number, require_network
from mesokin.process.output_times import Timed, at_times, marked
from mesokin.process.population import Population, Start
from mesokin.process.status import blank_unless_ok
from mesokin.results.readouts import Readouts
from mesokin.results.solution import Solution
from mesokin.results.units import Units


def ode(
    net: Network,
    ts: ArrayLike,
    *,
    start: Start = None,
    rtol: float = RTOL,
    atol: float | None = None,
    max_steps: int | None = None,
) -> Solution:
    """Solve the rate equations from t = 0. The defaults suit stiff networks and any units.

    Args:
        net: The network.
        ts: The output times.
        start: Where to start, if not from the initial values. Of a distribution, the mean is used.
        rtol: The relative tolerance of each step.
        atol: The absolute tolerance. By default each species gets its own, `rtol` times a
            millionth of its largest value so far.
        max_steps: The steps after which the solve fails. By default 200,000.
    """
    require_network(net)
    features.require(structure := net.structure, features.RATE_EQUATIONS)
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
    kinetics, names = net.kinetics(), net.structure.outputs
    levels = start.mean(kinetics)
    flow = RateFlow(with_mean_bursts(kinetics))
    course = integrate(flow, levels, ts, rtol=rtol, atol=atol, max_steps=max_steps)
    states = State(ts, course.states, Regime(course.parameters))
    values = Named(names, jax.vmap(lambda state: kinetics.read(names, state))(states))

    def units_at(state: State) -> Units:
        return Units.of(kinetics, names, kinetics.scope(state))

    units = jax.vmap(units_at)(states) if net.structure.resized else Units.of(kinetics, names)
    readouts = Readouts.of(kinetics, ts, course.parameters)
    values, readouts = blank_unless_ok((values, readouts), course.status)
    readouts = dataclasses.replace(readouts, clock=readouts.clock | {"t": ts})
    timed = ts, values, readouts.clock, readouts.parameters, net.structure.resized and units
    return marked(Solution(ts, values, readouts, units, course.status, net.species), timed)
