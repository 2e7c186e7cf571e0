"""The linear noise approximation and its reductions to the slow species."""

import warnings
from collections.abc import Iterable

from jax.tree_util import Partial
from jaxtyping import ArrayLike

from mesokin.deterministic.solver.integrate import RTOL
from mesokin.errors import MesokinWarning, ModelError, listing
from mesokin.network.named import as_names
from mesokin.network.network import Network
from mesokin.noise.reduction import MethodName, Reduction, reduction
from mesokin.noise.result import Noise
from mesokin.noise.slow_scale.choice import choose_fast, fault_of, unreduced_event
from mesokin.noise.solver import Options, Problem, pose
from mesokin.noise.sources.split import sources
from mesokin.numerics.tracing import concrete
from mesokin.process.arguments import Sampling
from mesokin.process.population import Start
from mesokin.process.quadrature import Quadrature
from mesokin.process.stages import Stages

Fast = Iterable[str] | str | None


def lna(
    net: Network,
    ts: ArrayLike | None = None,
    *,
    start: Start = None,
    sampling: Sampling | None = None,
    stages: Stages = None,
    quadrature: Quadrature | int | None = None,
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
        sampling: Which dividing cells: "lineage" or "population". At rest it must be given.
        stages: `noise.stages` of an earlier call, where `jit` or `vmap` hides a gamma delay's CV.
        quadrature: `noise.quadrature` of an earlier call, or the nodes for each value with a `~`.
        rtol: As in `ode`.
        max_steps: As in `ode`.
    """
    options = Options(ts, start, sampling, stages, quadrature, rtol, max_steps)
    problem = pose(net, options, reduced=False)
    return _solved(problem, reduction(problem.structure, "LNA", (), ts is None))


def sslna(
    net: Network,
    ts: ArrayLike | None = None,
    *,
    fast: Fast = None,
    start: Start = None,
    sampling: Sampling | None = None,
    stages: Stages = None,
    quadrature: Quadrature | int | None = None,
    rtol: float = RTOL,
    max_steps: int | None = None,
) -> Noise:
    """The slow-scale LNA: the slow species' noise, with all that the fast ones pass on to them.

    Takes the arguments of `lna`, and `fast`, the fast species. By default they are chosen, which
    needs concrete values. A split that you give is checked against the full LNA whenever the
    values are concrete, with a warning if it is poor.
    """
    options = Options(ts, start, sampling, stages, quadrature, rtol, max_steps)
    return _reduced("ssLNA", net, fast, options)


def hlna(
    net: Network,
    ts: ArrayLike | None = None,
    *,
    fast: Fast = None,
    start: Start = None,
    sampling: Sampling | None = None,
    stages: Stages = None,
    quadrature: Quadrature | int | None = None,
    rtol: float = RTOL,
    max_steps: int | None = None,
) -> Noise:
    """The LNA of `heuristic_network`, which ignores the noise of binding and unbinding.

    It shows what the usual shortcut predicts, and is wrong however large the volume. Takes the
    arguments of `sslna`.
    """
    options = Options(ts, start, sampling, stages, quadrature, rtol, max_steps)
    return _reduced("hLNA", net, fast, options)


def pahlajani(
    net: Network,
    ts: ArrayLike | None = None,
    *,
    fast: Fast = None,
    start: Start = None,
    sampling: Sampling | None = None,
    stages: Stages = None,
    quadrature: Quadrature | int | None = None,
    rtol: float = RTOL,
    max_steps: int | None = None,
) -> Noise:
    """The reduction of Pahlajani, Atzberger and Khammash: the ssLNA without the fast noise.

    It holds only where that noise is negligible, as for bursts much smaller than one molecule.
    Takes the arguments of `sslna`.
    """
    options = Options(ts, start, sampling, stages, quadrature, rtol, max_steps)
    return _reduced("Pahlajani", net, fast, options)


def fast_species(net: Network, fast: Fast = None) -> tuple[str, ...]:
    """The fast species as given or, by default, as chosen at the steady state."""
    if fast is None:
        return _chosen(pose(net, Options()))
    return as_names(fast)


def _solved(problem: Problem, split: Reduction) -> Noise:
    noise = Noise.checked(problem(split))
    # No one else holds this result yet, and `dataclasses.replace` would add a quarter to the call.
    object.__setattr__(noise, "_sources", Partial(sources, problem))
    return noise


def _chosen(problem: Problem) -> tuple[str, ...]:
    known = concrete(problem)
    if known is None:
        raise ModelError(
            "choosing fast species needs concrete values: under jit or vmap pass fast=, "
            "for example fast=sslna(net).fast from a call outside the transform"
        )
    full = known(reduction(known.structure, "LNA", (), known.ts is None))
    return choose_fast(full.checked(), known)


def _reduced(method: MethodName, net: Network, fast: Fast, options: Options) -> Noise:
    problem, stationary = pose(net, options), options.ts is None
    structure = problem.structure
    names = _chosen(problem) if fast is None else fast_species(net, fast)
    split = reduction(structure, method, names, stationary)
    if reason := unreduced_event(split):
        raise ModelError(f"{reason}: use lna")
    noise = _solved(problem, split)
    if method == "hLNA":
        split.warn_if_heuristic_is_ambiguous()
    # Under `grad` alone the values are known, and with them the steady state already found.
    if fast is not None and (known := concrete((problem, noise))) and known[1].ok:
        solver, ours = known
        if method != "ssLNA":
            ours = solver(reduction(structure, "ssLNA", names, stationary))
        if fault := fault_of(ours, solver(reduction(structure, "LNA", (), stationary))):
            message = f"with {listing(names)} fast, {fault}: choose other fast species, or use lna"
            warnings.warn(message, MesokinWarning, stacklevel=3)
    return noise
