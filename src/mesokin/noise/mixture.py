"""The linear noise of cells that differ: that of each, and the differences between their means."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike

from mesokin.deterministic.steady.state import steady_levels
from mesokin.errors import ModelError, listing
from mesokin.network.network import Network
from mesokin.noise.cells import (
    Cells,
    Values,
    both_rules,
    each_cell,
    sufficient,
    usual_quadrature,
)
from mesokin.noise.pooled import Pooled, disagree, pooled_covariance
from mesokin.noise.reduction import Reduction
from mesokin.noise.result import Noise
from mesokin.noise.solve import stationary
from mesokin.numerics.compiled import filter_jit
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process.population import Population, Start
from mesokin.process.quadrature import Quadrature, alike
from mesokin.process.stages import shown
from mesokin.process.status import Status, blank_unless_ok, first_failure

# Gives the noise of a network without `~`, from a start.
CellSolver = Callable[[Network, Population, Reduction], Noise]

# The two rules may differ by so many times the solver's tolerance.
_TOLERANCES = 500


def resting_cells(start: Start, net: Network) -> Pooled | None:
    """The cells of a stationary `start` that differ as these do, and each have their own rest."""
    pooled = start._dynamics if isinstance(start, Noise) else None
    if not (isinstance(pooled, Pooled) and pooled.net is not None and net.structure.varied):
        return None
    if _kinds(pooled.net) != _kinds(net):
        raise ModelError(
            f"the cells of this start differ in {listing(name for name, _ in _kinds(pooled.net))}, "
            "so the network must draw the same names in the same way"
        )
    return pooled


def _kinds(net: Network) -> list[tuple[str, str]]:
    return [(shown(name), draw.op) for name, draw in net.structure.varied.items()]


def as_cells(start: Start, net: Network) -> Population:
    """`start=` for a network in stages."""
    if isinstance(start, Noise) and (staged := start.in_stages_of(net.structure)) is not None:
        return Population(staged, {})
    return Population.of(start).in_stages(net.structure)


def own_start(start: Start | Pooled, values: Values | None) -> Start:
    """That of one cell, which had these `values` while it came to rest."""
    if not isinstance(start, Pooled):
        return start
    assert start.net is not None
    assert start.reduction is not None
    earlier = alike(start.net).set(values)
    return stationary(earlier, *steady_levels(earlier), start.reduction)


def over_cells(
    solve: Callable[..., tuple[Any, Array]],
    net: Network,
    start: Start | Pooled,
    quadrature: Quadrature,
    *arguments: Any,
) -> Cells:
    """`solve(net, start, *arguments)` for each cell. It gives a result and a status."""

    def one(shared: tuple, values: tuple[Values, Values | None]) -> tuple[Any, Array]:
        net, start, *arguments = shared
        return solve(net.set(values[0]), own_start(start, values[1]), *arguments)

    values, weights = both_rules(net, quadrature)
    earlier = None
    if isinstance(start, Pooled) and start.net is not None:
        earlier = both_rules(start.net, quadrature)[0]
    return each_cell(one, (alike(net), start, *arguments), (values, earlier), weights)


def mixture(
    solve: CellSolver,
    net: Network,
    start: Population | Pooled,
    rtol: ArrayLike,
    quadrature: Quadrature | None,
    reduction: Reduction,
) -> Noise:
    """Without a `quadrature`, the usual one, which is refined if the values are known."""
    arguments = solve, net, start, rtol, reduction
    if quadrature is not None:
        return _mixed(*arguments, quadrature)
    if (known := concrete(arguments)) is None:
        return _mixed(*arguments, usual_quadrature(net))
    quadrature, noise = sufficient(known[1], usual_quadrature(net), Partial(_mixed, *known))
    return _mixed(*arguments, quadrature) if is_traced(arguments) else noise


def _member(net: Network, start: Start, solve: CellSolver, reduction: Reduction) -> tuple:
    noise = solve(net, as_cells(start, net), reduction)
    cells = noise._dynamics if isinstance(noise._dynamics, Pooled) else Pooled("cells that differ")
    return dataclasses.replace(noise, _dynamics=cells, _steady=None), noise.status


@filter_jit
def _mixed(
    solve: CellSolver,
    net: Network,
    start: Population | Pooled,
    rtol: ArrayLike,
    reduction: Reduction,
    quadrature: Quadrature,
) -> Noise:
    members, weights, status = over_cells(_member, net, start, quadrature, solve, reduction)
    typical = jax.tree.map(lambda x: x[jnp.argmax(weights[0])], members)
    mean = members.mean.like(jnp.tensordot(weights, members.mean.array, 1))
    means, centres = (x.select(members.variance.names).array for x in (members.mean, mean))
    squares = members.variance.array + (means - centres[:, None]) ** 2
    variance = jnp.einsum("rc,rc...->r...", weights, squares)
    coarse = disagree(centres, variance, _TOLERANCES * rtol, rtol)
    status = first_failure(status, (coarse, Status.TOO_FEW_NODES))

    per_level = typical._per_level
    covariances = members._covariance * per_level * per_level.mT
    covariance = pooled_covariance(
        weights[0], members.mean.select(members.species).array, covariances
    )
    cells = dataclasses.replace(typical._dynamics, quadrature=quadrature, parameters=None)
    if reduction.stationary and not (net.structure.division or net.structure.steps):
        cells = dataclasses.replace(cells, net=net, reduction=reduction)
    mixed = {
        "_mean": mean.like(mean.array[0]),
        "_variance": members.variance.like(variance[0]),
        "_covariance": covariance / (per_level * per_level.mT),
        "_local": typical._local._replace(rates=jnp.tensordot(weights[0], members._local.rates, 1)),
    }
    mixed = blank_unless_ok(mixed, status, net)
    return dataclasses.replace(typical, status=status, _dynamics=cells, **mixed)
