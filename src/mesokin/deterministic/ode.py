"""The rate equations along time."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mesokin.deterministic.flow import RateFlow
from mesokin.deterministic.integrate import RTOL, integrate
from mesokin.errors import ModelError
from mesokin.network.expression import Call, Expr, is_condition, walk
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.requirements import as_times, require_network
from mesokin.network.structure import Structure
from mesokin.numerics.compiled import filter_jit
from mesokin.results.readings import Readings
from mesokin.results.solution import Solution
from mesokin.results.start import Start, as_arrays, start_moments
from mesokin.results.status import blank_unless_ok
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
    _require_crossable_conditions(net.structure)
    if start is not None and net.structure.resized:
        raise ModelError(
            f"start= is ambiguous for {net.structure.resized[0]}, whose compartment changes size: "
            "give the initial values with net.set"
        )
    return _solve(net, as_times(ts), as_arrays(start), rtol, atol, max_steps).checked()


def _require_crossable_conditions(structure: Structure) -> None:
    flowing = {name for reaction in structure.reactions for name in reaction.change}
    for event in structure.events:
        for node in walk(event.condition):
            if not (isinstance(node, Call) and node.op in ("==", "!=")):
                continue
            if not flowing.isdisjoint(_read_smoothly(structure, node.args)):
                raise ModelError(
                    f"the event `{event}` tests a species for equality, which continuous values "
                    "pass straight through: use >= or <="
                )


def _read_smoothly(structure: Structure, expressions: Iterable[Expr]) -> set[str]:
    """The names that the expressions read other than through a comparison or a rounding."""
    names, pending = set(), list(expressions)
    while pending:
        if isinstance(expr := pending.pop(), str) and expr not in names:
            names.add(expr)
            pending.append(structure.running.get(expr, 0.0))
        elif isinstance(expr, Call) and not (is_condition(expr) or expr.op in ("floor", "ceil")):
            pending += expr.args
    return names


@filter_jit
def _solve(
    net: Network,
    ts: Float[Array, " times"],
    start: Start,
    rtol: float,
    atol: float | None,
    max_steps: int | None,
) -> Solution:
    kinetics, names = net.kinetics(), net.structure.outputs
    levels, _ = start_moments(kinetics, start)
    course = integrate(RateFlow(kinetics), levels, ts, rtol=rtol, atol=atol, max_steps=max_steps)
    points = (course.states, ts, course.parameters)
    values = Named(names, jax.vmap(lambda *point: kinetics.read(names, *point))(*points))

    def units_at(levels: Array, t: Array, parameters: Named) -> Units:
        scope = kinetics.scope(levels / kinetics.relative_volumes, t, parameters)
        return Units.of(kinetics, names, scope)

    units = jax.vmap(units_at)(*points) if net.structure.resized else Units.of(kinetics, names)
    inputs = [jax.vmap(given)(ts) for given in net.inputs.values()]
    changing = Named(
        ("t", *net.inputs, *course.parameters),
        jnp.column_stack([ts, *inputs, course.parameters.array]),
    )
    values, readings = blank_unless_ok((values, Readings.of(kinetics, changing)), course.status)
    return Solution(ts, values, readings, units, course.status, net.species)
