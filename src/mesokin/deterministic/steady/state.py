"""The steady state of a network."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from mesokin.deterministic.delays import rest
from mesokin.deterministic.steady.relaxation import held_steady, relax_to_steady_state
from mesokin.errors import SolveError, listing
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import State
from mesokin.network.structure import Structure
from mesokin.network.subsystem import accumulating, non_accumulating, subsystem
from mesokin.numerics.compiled import jit
from mesokin.numerics.tracing import concrete, is_plain_call
from mesokin.process import features
from mesokin.process.arguments import require_network
from mesokin.process.status import Status, blank_unless_ok, first_failure
from mesokin.results.readouts import Readouts
from mesokin.results.solution import Solution
from mesokin.results.units import Units


def steady_state(net: Network) -> Solution:
    """The stable state that the initial state flows to under the rate equations.

    A bistable network gets the state of the basin that it starts in. Species that only accumulate
    are left out. Derivatives come from the balance equations, not from the search.

    Raises:
        SolveError: If the network oscillates, grows without bound or rests on an unstable state.
    """
    require_stationary(net)
    return as_solution(net, *steady_levels(net)).checked()


def require_stationary(net: Network, family: features.Family = features.STEADY_STATE) -> None:
    """Refuse a network whose structure alone rules out a stationary state."""
    require_network(net)
    structure = net.structure
    features.require(structure, family)
    if accumulating(structure) and not subsystem(structure, non_accumulating(structure)).rank:
        raise SolveError(
            f"the network has no steady state: it is unbounded, since nothing removes "
            f"{listing(accumulating(structure))}; follow it in time with ode(net, ts)",
            Status.UNBOUNDED.cause,
        )


def steady_levels(net: Network) -> tuple[Float[Array, " species"], Int[Array, ""]]:
    """The steady levels, with the species that only accumulate at their initial values."""
    # Under `grad` alone the values are known, and the program of a plain call can search.
    if is_plain_call() or (known := concrete(net)) is None:
        return _searched(net)
    levels, status = _searched(known)
    return with_derivative(net, levels, status), status


@jit
def with_derivative(
    net: Network, levels: Float[ArrayLike, " species"], status: Int[ArrayLike, ""]
) -> Float[Array, " species"]:
    """Steady `levels` that were found with this status, as a function of the network."""
    kinetics = net.kinetics()
    if net.structure.steps:
        return rest.held(kinetics, jnp.asarray(levels), status)
    moving = subsystem(net.structure, non_accumulating(net.structure))
    return held_steady(kinetics, moving, kinetics.at_start, jnp.asarray(levels), status)


@jit
def _searched(net: Network) -> tuple[Float[Array, " species"], Int[Array, ""]]:
    kinetics = net.kinetics()
    if net.structure.steps:
        levels, status = rest.relax(kinetics)
        levels = rest.held(kinetics, levels, status)
    else:
        moving = subsystem(net.structure, non_accumulating(net.structure))
        levels, status = relax_to_steady_state(kinetics, moving, kinetics.at_start)
    return levels, first_failure((~kinetics.valid, Status.INVALID_VALUES), status)


def without_stationary_value(structure: Structure) -> dict[str, str]:
    """The species and formulas that stationary results leave out, each with the reason."""
    reason = "so it has no stationary value: pass ts for a time course"
    adrift = {*accumulating(structure), "t", *structure.inputs}
    absent = dict.fromkeys(accumulating(structure), f"only accumulates, {reason}")
    for name in structure.formulas:
        if causes := sorted(adrift & structure.reads_at_age([name])):
            absent[name] = f"depends on {listing(causes)}, {reason}"
    return absent


@jit
def as_solution(net: Network, levels: Float[Array, " species"], status: Int[Array, ""]) -> Solution:
    """The result for steady `levels`."""
    kinetics, absent = net.kinetics(), without_stationary_value(net.structure)
    names = [name for name in net.structure.outputs if name not in absent]
    # Where a continuum of steady states leaves noise undefined, the state reached is still right.
    status = jnp.where(status == Status.NOT_ISOLATED, Status.OK, status)
    values = Named(names, kinetics.read(names, State.initial(levels)), tuple(absent.items()))
    units = Units.of(kinetics, names, kinetics.scope(State.initial(levels)))
    readouts = Readouts.of(kinetics, None, {})
    species = (non_accumulating(net.structure), accumulating(net.structure))
    return Solution(None, *blank_unless_ok((values, readouts), status), units, status, *species)
