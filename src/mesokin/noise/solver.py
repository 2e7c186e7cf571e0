"""From the arguments of `lna` and its reductions to what computes their noise."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import jax
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike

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
from mesokin.noise.sources.weights import Weights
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

Steady = tuple[Array, Array]
_STATIC = {"static": True}


class Options(NamedTuple):
    """The arguments of `lna` after the network."""

    ts: ArrayLike | None = None
    start: Start = None
    sampling: Sampling | None = None
    stages: Stages = None
    quadrature: Quadrature | int | None = None
    rtol: float = RTOL
    max_steps: int | None = None


# An Equinox module would take several times as long to make.
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A checked network and options. Called with a reduction of its `structure`, it gives noise.

    Attributes:
        net: With its delays in stages, if they can be.
        steady: The steady levels and their status, where all reductions share them.
        stated: The structure of the network as it was given.
        cycle: The stages of a gamma cycle along time, or 0.
    """

    net: Network
    start: Population | Pooled
    ts: Any
    rtol: Any
    steady: Steady | None
    stated: Structure = dataclasses.field(metadata=_STATIC)
    sampling: Sampling = dataclasses.field(metadata=_STATIC)
    cycle: int = dataclasses.field(metadata=_STATIC)
    max_steps: int | None = dataclasses.field(metadata=_STATIC)
    quadrature: Quadrature | None = dataclasses.field(metadata=_STATIC)

    @property
    def structure(self) -> Structure:
        """That of one cell."""
        return (alike(self.net) if self.stated.varied else self.net).structure

    @property
    def settings(self) -> tuple[Any, Any, Any, Any, Any]:
        """The first arguments of `one_cell`."""
        return self.ts, self.sampling, self.cycle, self.rtol, self.max_steps

    def __call__(self, reduction: Reduction) -> Noise:
        if self.stated.varied:
            one = Partial(one_cell, *self.settings)
            return mixture(one, self.net, self.start, self.rtol, self.quadrature, reduction)
        assert isinstance(self.start, Population)
        return one_cell(*self.settings, self.net, self.start, reduction, None, self.steady)


def pose(net: Network, options: Options, reduced: bool = True) -> Problem:
    """Check the network and the options.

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
    stated, steady = net.structure, None
    sampling = _checked_sampling(sampling, stated, at_rest=ts is None)
    cycle, stages = (0, stages) if ts is None else _stages_of_cycle(net, stages)
    if stated.steps:
        net = _staged(net, stages, ts is not None or reduced or bool(stated.division))
    structure, cells = net.structure, resting_cells(start, net) or as_cells(start, net)
    require_affine_draws(structure)
    if ts is not None:
        varied = structure.species if isinstance(cells, Pooled) else cells.varied(structure)
        features.require(structure, features.LINEAR_NOISE, varied)
        if cycle:
            course.require_stages(structure, cycle)
    elif structure.division:
        require_cycles(structure)
    elif not structure.varied:
        steady = steady_levels(net)
    choices = sampling, cycle, max_steps, as_quadrature(quadrature, structure)
    return Problem(net, cells, ts, as_number(rtol), steady, stated, *choices)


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


def one_cell(
    ts: Any,
    sampling: Sampling,
    cycle: int,
    rtol: ArrayLike,
    max_steps: int | None,
    net: Network,
    start: Population,
    reduction: Reduction,
    weights: Weights | None = None,
    steady: Steady | None = None,
) -> Noise:
    """The noise of a network that has no `~`, by the way that suits it."""
    last = rtol, max_steps, reduction, weights
    if cycle:
        return course.time_course(net, ts, start, sampling, cycle, *last)
    if ts is not None:
        return solve.time_course(net, ts, start, *last)
    if net.structure.division:
        return dividing.stationary(net, sampling, *last)
    stationary = delayed.stationary if net.structure.steps else solve.stationary
    return stationary(net, *(steady or steady_levels(net)), reduction, weights)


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
