"""The `start=` argument as a distribution over states."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.errors import ModelError, TooLargeError, listing
from mesokin.master.result import Distribution
from mesokin.master.space.graph import ALTERNATIVES, Counts, Graph, keys_of
from mesokin.master.space.transitions import Transitions
from mesokin.network.kinetics import Kinetics
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import without_derivative
from mesokin.numerics.lattice import count_weights
from mesokin.process.population import Population, Start, is_distribution
from mesokin.results.result import Result

Vector = Float[Array, " states"]

# Starting states less likely than this are left out.
_NEGLIGIBLE = 1e-40
_GAUSSIAN_DRAWS = 256


def mean_molecules(kinetics: Kinetics, cells: Population) -> Float[Array, " species"]:
    """The mean starting counts, before rounding."""
    return cells.mean(kinetics) * kinetics.volume


def rounded(kinetics: Kinetics, molecules: Float[Array, " species"]) -> Float[Array, " species"]:
    """Whole molecules of the species that react. The others keep their value."""
    return jnp.where(kinetics.structure.whole, jnp.floor(molecules + 0.5), molecules)


def _random(kinetics: Kinetics, transitions: Transitions, start: Start) -> dict[int, Any]:
    """The distribution of each species that matters and has one of its own."""
    index = kinetics.structure.index
    given = start.items() if isinstance(start, Mapping) else ()
    random = {index[k]: v for k, v in given if is_distribution(v) and transitions.known[index[k]]}
    if fixed := [kinetics.structure.species[i] for i in random if not transitions.counted[i]]:
        raise ModelError(
            f"{listing(fixed)} is in no reaction, so the master equation needs one value for it"
        )
    return random


def _mass(distribution: Any, counts: Array, size: Array) -> Array:
    """The probability that a draw, in model units, rounds to these molecule counts."""
    if not distribution.support.is_discrete:
        edges = (counts + jnp.array([[-0.5], [0.5]])) / size
        inside = distribution.support(edges)
        below = distribution.cdf(jnp.where(inside, edges, distribution.mean))
        below = jnp.where(inside, below, edges > distribution.mean)
        return below[1] - below[0]
    values = jnp.round(counts / size)
    possible = (jnp.floor(values * size + 0.5) == counts) & distribution.support(values)
    values = jnp.where(possible, values, jnp.round(distribution.mean))
    return jnp.exp(distribution.log_prob(values)) * possible


def _joint_mass(distribution: Any, counts: Any, sizes: Any) -> Array:
    if not distribution.support.is_discrete:
        raise ModelError(
            "the master equation cannot round a continuous distribution over all species: "
            "give start a mapping with one distribution for each species"
        )
    values = jnp.round(counts / sizes)
    whole = jnp.all(jnp.floor(values * sizes + 0.5) == counts, axis=1)
    inside = distribution.support(values).reshape(len(values), -1).all(axis=1)
    logs = distribution.log_prob(values).reshape(len(values), -1).sum(axis=1)
    return jnp.where(whole & inside, jnp.exp(logs), 0.0)


def _moment_mass(
    kinetics: Kinetics, transitions: Transitions, graph: Graph, start: Result
) -> Vector:
    """Counts with a result's mean and covariance, as simulation draws them."""
    mean, covariance = (
        x * kinetics.volume**k for k, x in enumerate(Population.of(start).moments(kinetics), 1)
    )
    covariance = covariance * np.outer(transitions.counted, transitions.counted)
    weights = count_weights(
        graph.counts * transitions.counted, mean * transitions.counted, covariance
    )
    return weights * graph.real / jnp.sum(weights * graph.real)


def _solved_mass(
    transitions: Transitions, graph: Graph, start: Distribution, kinetics: Kinetics
) -> Vector:
    """An earlier solution on these states, matched by hash."""
    counts, keys = _solved_counts(kinetics, transitions, start), keys_of(graph.counts)
    keys = jnp.where(graph.real, keys, np.uint64(2**64 - 1))
    order = jnp.argsort(keys)
    places = order[jnp.searchsorted(keys[order], keys_of(counts))]
    found = keys[places] == keys_of(counts)
    return jnp.zeros(len(keys)).at[places].add(start.probabilities * found)


def _solved_counts(kinetics: Kinetics, transitions: Transitions, start: Distribution) -> Array:
    """The states of an earlier solution, with this network's values for the species it lacks."""
    own = rounded(kinetics, kinetics.initial * kinetics.molecules_per_unit)
    columns = [
        start.molecules[name] if name in start.molecules else own[i]
        for i, name in enumerate(kinetics.structure.species)
    ]
    return (
        lax.stop_gradient(jnp.stack(jnp.broadcast_arrays(*columns), axis=1)) * transitions.counted
    )


def initial_probabilities(
    kinetics: Kinetics, transitions: Transitions, graph: Graph, cells: Population
) -> Vector:
    """The probability of each state at t = 0. It sums to less than 1 if states are missing."""
    start, sizes, molecules = (
        cells.start,
        kinetics.molecules_per_unit,
        mean_molecules(kinetics, cells),
    )
    sharp, names = transitions.counted.copy(), kinetics.structure.species
    if isinstance(start, Distribution):
        sharp &= [name not in start.molecules for name in names]
        p = _solved_mass(transitions, graph, start, kinetics)
    elif isinstance(start, Result):
        p = _moment_mass(kinetics, transitions, graph, start)
        sharp = sharp & (jnp.diag(Population.of(start).moments(kinetics)[1]) == 0)
    elif is_distribution(start):
        if not transitions.counted.all():
            raise ModelError(
                "not every species is followed here, so start cannot be one distribution over "
                "all of them: give a mapping with a distribution for each species"
            )
        sharp[:], p = False, _joint_mass(start, graph.counts, sizes)
    else:
        random = _random(kinetics, transitions, start)
        sharp[list(random)] = False
        p = jnp.all((graph.counts == jnp.floor(molecules + 0.5)) | ~sharp, axis=1) * 1.0
        for i, distribution in random.items():
            p = p * _mass(distribution, graph.counts[:, i], sizes[i])
    unknown = without_derivative(jnp.where(sharp, molecules, 0.0)).sum()
    return p * graph.real * (1 + (unknown - lax.stop_gradient(unknown)))


def starting_states(
    kinetics: Kinetics, transitions: Transitions, cells: Population, most: int
) -> Counts:
    """The states that the start can be in or, for a Gaussian one, a sample of them."""
    start = cells.start
    if isinstance(start, Distribution):
        counts = np.asarray(_solved_counts(kinetics, transitions, start))
        return counts[np.asarray(start.probabilities) > _NEGLIGIBLE]
    sizes = np.asarray(kinetics.molecules_per_unit)
    if isinstance(start, Result):
        keys = jax.random.split(jax.random.key(0), _GAUSSIAN_DRAWS)
        return (
            np.floor(np.asarray(_draws(kinetics, start, keys)) * sizes + 0.5) * transitions.counted
        )
    mean, variance = map(np.asarray, _count_moments(kinetics, start))
    if not np.isfinite(variance).all():
        raise ModelError("the master equation needs a start with a finite mean and variance")
    reach = np.where(
        variance > 0, np.ceil(20 * np.sqrt(variance) + 40 * variance / (mean + 1e-9)), 0
    )
    reach, centre = (
        (reach + 20 * (reach > 0)) * transitions.counted,
        np.floor(mean + 0.5) * transitions.counted,
    )
    _require_few(reach.max(), most)
    axes = [np.arange(max(c - r, 0), c + r + 1) for c, r in zip(centre, reach, strict=True)]
    for i, distribution in _random(kinetics, transitions, start).items():
        axes[i] = axes[i][np.asarray(_mass(distribution, axes[i], sizes[i])) > _NEGLIGIBLE]
    _require_few(np.prod([float(len(axis)) for axis in axes]), most)
    counts = functools.reduce(_extend, axes, np.zeros((1, 0)))
    if is_distribution(start):
        counts = counts[np.asarray(_joint_mass(start, counts, sizes)) > _NEGLIGIBLE]
    return counts


def _extend(counts: Counts, axis: np.ndarray) -> Counts:
    return np.column_stack([np.repeat(counts, len(axis), axis=0), np.tile(axis, len(counts))])


def _require_few(count: float | np.floating, most: int) -> None:
    if count > most:
        raise TooLargeError(f"the start alone spans more than {most:,} states: {ALTERNATIVES}")


@jit
def _count_moments(kinetics: Kinetics, start: Start) -> tuple[Array, Array]:
    mean, covariance = Population.of(start).moments(kinetics)
    return mean * kinetics.volume, jnp.diag(covariance) * kinetics.volume**2


@jit
def _draws(kinetics: Kinetics, start: Start, keys: Array) -> Float[Array, "draws species"]:
    return jax.vmap(lambda key: Population.of(start).draw(kinetics, key)[0])(keys)
