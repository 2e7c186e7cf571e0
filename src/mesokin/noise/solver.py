"""From the arguments of `lna` and its reductions to what computes their noise."""

import contextlib
from typing import Any, NamedTuple

from jax.tree_util import Partial
from jaxtyping import ArrayLike

from mesokin.deterministic.solver.integrate import RTOL
from mesokin.deterministic.steady.state import require_stationary, steady_levels
from mesokin.errors import ModelError, listing
from mesokin.network.draws import is_draw
from mesokin.network.expression import names_in
from mesokin.network.network import Network
from mesokin.network.structure import Structure
from mesokin.noise import solve
from mesokin.noise.cells import as_quadrature
from mesokin.noise.cycle import course
from mesokin.noise.cycle import stationary as dividing
from mesokin.noise.cycle.life import require_cycles
from mesokin.noise.delayed import stationary as delayed
from mesokin.noise.draws import require_affine_draws
from mesokin.noise.mixture import as_cells, mixture, resting_cells
from mesokin.noise.pooled import Pooled
from mesokin.noise.reduction import Reduction
from mesokin.noise.result import Noise
from mesokin.noise.slow_scale.choice import Solver
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process import features
from mesokin.process.arguments import (
    Sampling,
    as_count,
    as_number,
    as_sampling,
    checked_times,
    require_network,
)
from mesokin.process.population import Population, Start
from mesokin.process.quadrature import Quadrature, alike
from mesokin.process.stages import Stages, as_stage_counts, count_stages, in_stages, is_gamma


class Options(NamedTuple):
    """The arguments of `lna` after the network."""

    ts: ArrayLike | None = None
    start: Start = None
    sampling: Sampling | None = None
    stages: Stages = None
    quadrature: Quadrature | int | None = None
    rtol: float = RTOL
    max_steps: int | None = None


def solver_of(net: Network, options: Options, reduced: bool = True) -> tuple[Structure, Solver]:
    """Check the network, and return what computes its noise under any reduction, as a pytree.

    The reductions are those of the structure that comes first: one cell's, with delays in stages.

    Args:
        reduced: Whether any but the full LNA will be asked for. Only that can do without stages.
    """
    ts, start, sampling, stages, quadrature, rtol, max_steps = options
    if ts is None:
        if start is not None:
            raise ModelError("start= applies to a time course: pass ts as well")
        require_stationary(net, features.STATIONARY_LINEAR_NOISE)
    else:
        require_network(net)
        features.require(net.structure, features.LINEAR_NOISE)
        ts = checked_times(ts)
    sampling = _checked_sampling(sampling, net.structure, at_rest=ts is None)
    cycle, stages = (0, stages) if ts is None else _stages_of_cycle(net, stages)
    if net.structure.steps:
        net = _staged(net, stages, ts is not None or reduced or bool(net.structure.division))
    structure, cells = net.structure, resting_cells(start, net) or as_cells(start, net)
    require_affine_draws(structure)
    if ts is not None:
        varied = structure.species if isinstance(cells, Pooled) else cells.varied(structure)
        features.require(structure, features.LINEAR_NOISE, varied)
        if cycle:
            course.require_stages(structure, cycle)
    elif structure.division:
        require_cycles(structure)
    elif not (structure.varied or structure.steps):
        return structure, Partial(solve.stationary, net, *steady_levels(net))
    settings = ts, sampling, cycle, as_number(rtol), max_steps
    if not structure.varied:
        return structure, Partial(_one_cell, *settings, net, cells)
    one, given = Partial(_one_cell, *settings), as_quadrature(quadrature, structure)
    return alike(net).structure, Partial(mixture, one, net, cells, as_number(rtol), given)


def _staged(net: Network, stages: Stages, necessary: bool) -> Network:
    """With its delays in stages, unless they are left to the spectrum, which takes any delay."""
    steps = net.structure.steps.values()
    others = [step for step in steps if not is_gamma(step.after)]
    if necessary and others:
        raise ModelError(
            f"in cells that divide, or with fast species, linear noise needs a gamma delay, and "
            f"`{others[0]}` has none: draw it from a gamma, or use "
            f"{'stationary' if net.structure.division else 'lna'}"
        )
    if necessary:
        return in_stages(net, as_stage_counts(net, stages))
    # Stages have no derivative by a CV.
    if not others and (stages is not None or not _may_differentiate_a_cv(net)):
        with contextlib.suppress(ModelError):
            return in_stages(net, as_stage_counts(net, stages))
    return net


def _may_differentiate_a_cv(net: Network) -> bool:
    delays = (step.after for step in net.structure.steps.values())
    return is_traced(net) and any(names_in(x.args[1]) for x in delays if is_draw(x))


def _one_cell(
    ts: Any,
    sampling: Sampling,
    cycle: int,
    rtol: ArrayLike,
    max_steps: int | None,
    net: Network,
    start: Population,
    reduction: Reduction,
) -> Noise:
    if cycle:
        return course.time_course(net, ts, start, sampling, cycle, rtol, max_steps, reduction)
    if ts is not None:
        return solve.time_course(net, ts, start, rtol, max_steps, reduction)
    if net.structure.division:
        return dividing.stationary(net, sampling, rtol, max_steps, reduction)
    stationary = delayed.stationary if net.structure.steps else solve.stationary
    return stationary(net, *steady_levels(net), reduction)


def _stages_of_cycle(net: Network, given: Stages) -> tuple[int, Stages]:
    """Those of a gamma cycle or else 0, and what is `given` for the delays, which come first."""
    after = net.structure.division and net.structure.division.after
    if after is None or not is_gamma(after):
        return 0, given
    own, others = (given[-1], given[:-1]) if isinstance(given, tuple | list) else (given, given)
    known = own is None or concrete(net) is not None
    return count_stages(net, after) if known else as_count(own, "stages"), others


def _checked_sampling(sampling: object, structure: Structure, *, at_rest: bool) -> Sampling:
    sampling = as_sampling(sampling, structure, at_rest=at_rest)
    if sampling == "population" and (selected := _deciding_the_cycle(structure)):
        raise ModelError(
            f"the cycle differs between cells with {listing(selected)}, so the quickest take over "
            'a population, which linear noise cannot follow: use sampling="lineage", or simulate'
        )
    return sampling


def _deciding_the_cycle(structure: Structure) -> list[str]:
    """The names with a `~` that the length of the cycle reads, however indirectly."""
    assert structure.division is not None
    assert structure.division.after is not None
    read = set(names_in(structure.division.after))
    definitions = {**structure.derived, **structure.formulas}
    for name in reversed(structure.evaluation_order):
        read.update(names_in(definitions[name]) if name in read else ())
    return [name for name in structure.varied if name in read]
