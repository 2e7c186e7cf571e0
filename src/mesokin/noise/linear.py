"""The linear noise approximation and its reductions to the slow species."""

import warnings
from collections.abc import Iterable
from typing import Any

from jax.tree_util import Partial
from jaxtyping import ArrayLike

from mesokin.deterministic.solver.integrate import RTOL
from mesokin.deterministic.steady.state import require_stationary, steady_levels
from mesokin.errors import MesokinWarning, ModelError, listing
from mesokin.network.named import as_names
from mesokin.network.network import Network
from mesokin.network.structure import Structure
from mesokin.noise import solve
from mesokin.noise.reduction import MethodName, reduction
from mesokin.noise.result import Noise
from mesokin.noise.slow_scale.choice import Solver, choose_fast, fault_of
from mesokin.numerics.tracing import concrete
from mesokin.process import features
from mesokin.process.arguments import checked_times, require_network
from mesokin.process.population import Population, Start

Fast = Iterable[str] | str | None


def lna(
    net: Network,
    ts: ArrayLike | None = None,
    *,
    start: Start = None,
    rtol: float = RTOL,
    max_steps: int | None = None,
) -> Noise:
    """The linear noise approximation: Gaussian fluctuations about the rate equations.

    It is exact in mean and covariance if no reaction is above first order, and otherwise needs
    one stable state and noise that is small beside the mean.

    Args:
        net: The network.
        ts: Output times. Without them the noise is stationary.
        start: Where a time course starts, if not sharply at the initial values.
        rtol: As in `ode`.
        max_steps: As in `ode`.
    """
    solver = _solver(net, ts, start, rtol, max_steps)
    return Noise.checked(solver(reduction(net.structure, "LNA", (), ts is None)))


def sslna(
    net: Network,
    ts: ArrayLike | None = None,
    *,
    fast: Fast = None,
    start: Start = None,
    rtol: float = RTOL,
    max_steps: int | None = None,
) -> Noise:
    """The slow-scale LNA: the slow species' noise, with all that the fast ones pass on to them.

    Takes the arguments of `lna`, and `fast`, the fast species. By default they are chosen, which
    needs concrete values. A split that you give is checked against the full LNA whenever the
    values are concrete, with a warning if it is poor.
    """
    return _reduced("ssLNA", net, ts, fast, start, rtol, max_steps)


def hlna(
    net: Network,
    ts: ArrayLike | None = None,
    *,
    fast: Fast = None,
    start: Start = None,
    rtol: float = RTOL,
    max_steps: int | None = None,
) -> Noise:
    """The LNA of `heuristic_network`, which ignores the noise of binding and unbinding.

    It shows what the usual shortcut predicts, and is wrong however large the volume. Takes the
    arguments of `sslna`.
    """
    return _reduced("hLNA", net, ts, fast, start, rtol, max_steps)


def pahlajani(
    net: Network,
    ts: ArrayLike | None = None,
    *,
    fast: Fast = None,
    start: Start = None,
    rtol: float = RTOL,
    max_steps: int | None = None,
) -> Noise:
    """The reduction of Pahlajani, Atzberger and Khammash: the ssLNA without the fast noise.

    It holds only where that noise is negligible, as for bursts much smaller than one molecule.
    Takes the arguments of `sslna`.
    """
    return _reduced("Pahlajani", net, ts, fast, start, rtol, max_steps)


def fast_species(net: Network, fast: Fast = None) -> tuple[str, ...]:
    """The fast species as given or, by default, as chosen at the steady state."""
    if fast is None:
        return _chosen(net.structure, _solver(net, None, None, RTOL, None), stationary=True)
    return as_names(fast)


def _chosen(structure: Structure, solver: Solver, stationary: bool) -> tuple[str, ...]:
    known = concrete(solver)
    if known is None:
        raise ModelError(
            "choosing fast species needs concrete values: under jit or vmap pass fast=, "
            "for example fast=sslna(net).fast from a call outside the transform"
        )
    return choose_fast(known(reduction(structure, "LNA", (), stationary)).checked(), known)


def _reduced(
    method: MethodName, net: Network, ts: ArrayLike | None, fast: Fast, *options: Any
) -> Noise:
    solver = _solver(net, ts, *options)
    structure, stationary = net.structure, ts is None
    names = _chosen(structure, solver, stationary) if fast is None else fast_species(net, fast)
    split = reduction(structure, method, names, stationary)
    if not stationary:
        _require_events_on_slow(structure, names)
    noise = solver(split).checked()
    if method == "hLNA":
        split.warn_if_heuristic_is_ambiguous()
    # Under `grad` alone the values are known, and with them the steady state already found.
    if fast is not None and (known := concrete((solver, noise))) and known[1].ok:
        solver, ours = known
        if method != "ssLNA":
            ours = solver(reduction(structure, "ssLNA", names, stationary))
        if fault := fault_of(ours, solver(reduction(structure, "LNA", (), stationary))):
            message = f"with {listing(names)} fast, {fault}: choose other fast species, or use lna"
            warnings.warn(message, MesokinWarning, stacklevel=3)
    return noise


def _solver(
    net: Network, ts: ArrayLike | None, start: Start, rtol: float, max_steps: int | None
) -> Solver:
    """Check the network, and return what computes its noise under any reduction, as a pytree."""
    if ts is not None:
        require_network(net)
        cells = Population.of(start)
        features.require(net.structure, features.LINEAR_NOISE, cells.varied(net.structure))
        return Partial(solve.time_course, net, checked_times(ts), cells, rtol, max_steps)
    if start is not None:
        raise ModelError("start= applies to a time course: pass ts as well")
    require_stationary(net, features.STATIONARY_LINEAR_NOISE)
    return Partial(solve.stationary, net, *steady_levels(net))


def _require_events_on_slow(structure: Structure, fast: tuple[str, ...]) -> None:
    for event in structure.events:
        for target, value in event.assignments:
            if target not in fast and not structure.reads([value]).isdisjoint(fast):
                raise ModelError(f"the event `{event}` copies a fast species' noise: use lna")
