"""The variance of one name, by its sources."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.noise import solver
from mesokin.noise.mixture import as_cells, over_cells
from mesokin.noise.pooled import Pooled
from mesokin.noise.reduction import Reduction
from mesokin.noise.result import Noise
from mesokin.noise.solve import outputs
from mesokin.noise.solver import Problem
from mesokin.noise.sources.shapley import shapley_effects
from mesokin.noise.sources.weights import Weights, distinct, labels
from mesokin.numerics.compiled import filter_jit
from mesokin.process.population import Population, Start
from mesokin.process.quadrature import points_of
from mesokin.process.status import Status, blank_unless_ok, first_failure
from mesokin.results.sources import Sources, equations_of

DIVISION = "division"


def sources(problem: Problem, noise: Noise, name: str) -> Sources:
    """Of the `noise` that solves this problem."""
    row = np.int64(noise.variance.position(name))
    problem = dataclasses.replace(problem, ts=noise.ts, quadrature=noise.quadrature)
    parts, status = _split(problem, noise._reduction, row, noise.units.molecules, noise.status)
    title = f"the variance of {name} ({noise.method})"
    return Sources(parts, noise.ts, status, title, equations_of(problem.stated))


@filter_jit
def _split(
    problem: Problem, reduction: Reduction, row: Int[Array, ""], molecules: Named, status: Array
) -> tuple[Named, Int[Array, ""]]:
    """For the name in this `row` of the variances, in the unit that has so many `molecules`."""
    stated, net, start = problem.stated, problem.net, problem.start
    arguments = problem, reduction, row, molecules
    if stated.varied:
        assert problem.quadrature is not None
        (parts, means), weights, found = over_cells(
            _of_cell, net, start, problem.quadrature, *arguments
        )
        points = points_of(net, problem.quadrature)
        between = shapley_effects(points, weights[0, : len(points)], means[: len(points)])
        parts = jnp.concatenate([jnp.tensordot(weights[0], parts, 1), between], axis=-1)
    else:
        (parts, _), found = _of_cell(net, start, *arguments)
    spread = isinstance(start, Pooled) or bool(start.varied(net.structure))
    names = [*labels(stated, spread), stated.division and DIVISION, *stated.varied]
    kept = [i for i, label in enumerate(names) if label]
    # A part of nothing can come out just below zero.
    parts = jnp.where(parts < 0, 0 * parts, parts)[..., np.array(kept, int)]
    status = first_failure(status, found, (~jnp.isfinite(parts).all(), Status.NOT_FINITE))
    parts = blank_unless_ok(parts, status, net)
    return Named(distinct([label for label in names if label]), parts), status


def _of_cell(
    net: Network,
    start: Start | Population,
    problem: Problem,
    reduction: Reduction,
    row: Int[Array, ""],
    molecules: Named,
) -> tuple[tuple[Float[Array, "*times sources"], Float[Array, "*times"]], Int[Array, ""]]:
    """The part of each of the `labels` and then what is left to division; and the mean."""
    names, cells = outputs(reduction)[1], as_cells(start, net)

    def variance(factors: Array) -> tuple[Array, tuple]:
        weights = Weights.of(factors, problem.stated, net.structure)
        noise = solver.one_cell(*problem.settings, net, cells, reduction, weights, problem.steady)
        scale = (noise.units.molecules.select(names).array / molecules.select(names).array)[row]
        mean = scale * noise.mean.select(names).array[..., row]
        total = scale**2 * noise.variance.array[..., row]
        return total, (total, mean, noise.status)

    # At rest one adjoint solve gives every part.
    derivative = jax.grad if problem.ts is None else jax.jacfwd
    factors = jnp.ones(len(labels(problem.stated, True)))
    parts, (total, mean, status) = derivative(variance, has_aux=True)(factors)
    # Sharing, and the differences in age and in the length of cycles, have no factor.
    rest = total - parts.sum(axis=-1)
    return (jnp.concatenate([parts, rest[..., None]], axis=-1), mean), status
