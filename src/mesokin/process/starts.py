"""The parts of a `Population`: groups of species that start independently of all others.

Each has three views that agree: moments, draws, and probabilities on states. In the last, the
species that are not `counted` are summed over, and have a count of 0.
"""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError, listing
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.stacking import stack_values
from mesokin.numerics import lattice
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import no_derivative_by
from mesokin.numerics.lattice import nearest_count

Moments = tuple[Float[Array, " names"], Float[Array, "names names"]]
# Values, and a zero that carries their log-density's derivative if they have none themselves.
Draw = tuple[Array, Float[Array, ""]]
# The values of the species in some states, and the probability of each state.
Sample = tuple[Float[Array, "states species"], Float[Array, " states"]]
Counts = Float[Any, "states names"]
Mask = Bool[np.ndarray, " names"]

# States less likely than this are left out of a support: it is well below any error bound.
_NEGLIGIBLE = 1e-40
# A unit that is meant to be one molecule can miss that by a rounded Avogadro number.
_ONE_MOLECULE = 0.999


@runtime_checkable
class StationaryResult(Protocol):
    """A result that can serve as `start=`."""

    def as_start(self) -> tuple[Named, Float[Array, "species species"], Any]:
        """Its mean, its covariance and its `Units`."""
        ...

    def as_sample(self) -> Sample | None:
        """Its states, if it knows more than its moments."""
        ...


def is_distribution(value: object) -> bool:
    """Whether `value` is a NumPyro distribution, or quacks like one."""
    return hasattr(value, "sample") and hasattr(value, "event_shape")


class Sharp(NamedTuple):
    """Species that start at given numbers."""

    names: tuple[str, ...]
    values: list[Array] | Array

    def mean(self, kinetics: Kinetics) -> Array:
        return jnp.array(self.values, float)

    def moments(self, kinetics: Kinetics) -> Moments:
        return self.mean(kinetics), jnp.zeros((len(self.names),) * 2)

    def draw(self, kinetics: Kinetics, key: PRNGKeyArray) -> Draw:
        return self.mean(kinetics), jnp.zeros(())

    def probabilities(self, kinetics: Kinetics, counts: Counts, counted: Mask) -> Array:
        molecules = self.mean(kinetics) * _sizes(kinetics, self) * counted
        here = jnp.all(counts == nearest_count(molecules), axis=1)
        return here.astype(float) * (1 + no_derivative_by(molecules))

    def support(self, kinetics: Kinetics, counted: Mask, most: int) -> Counts:
        return nearest_count(np.array([self.values], float) * _sizes(kinetics, self) * counted)


class Distributed(NamedTuple):
    """Species that follow a NumPyro distribution. `stream` tells its draws from those of others."""

    names: tuple[str, ...]
    distribution: Any
    stream: int | None

    def mean(self, kinetics: Kinetics) -> Array:
        return jnp.atleast_1d(self._known("mean"))

    def moments(self, kinetics: Kinetics) -> Moments:
        distribution, mean = self.distribution, self.mean(kinetics)
        kind = type(distribution).__name__
        if self._entrywise is not None:
            return mean, jnp.diag(jnp.atleast_1d(self._known("variance")))
        if kind.startswith("Multinomial"):
            return mean, jnp.diag(mean) - jnp.outer(mean, distribution.probs)
        if kind.endswith("MultivariateNormal"):
            return mean, distribution.covariance_matrix
        raise self._unknown("covariance")

    def draw(self, kinetics: Kinetics, key: PRNGKeyArray) -> Draw:
        key = key if self.stream is None else jax.random.fold_in(key, self.stream)
        values, log_density = draw_from(self.distribution, key)
        return jnp.atleast_1d(values), log_density

    def probabilities(self, kinetics: Kinetics, counts: Counts, counted: Mask) -> Array:
        sizes = _sizes(kinetics, self)
        if self._entrywise is not None:
            return jnp.where(counted, self._masses(counts, sizes), 1.0).prod(axis=1)
        if not (self.distribution.support.is_discrete and counted.all()):
            raise ModelError(
                f"the master equation takes a joint {type(self.distribution).__name__} only if it "
                "is discrete and all its species are followed: give start a mapping with one "
                "distribution for each species"
            )
        return self._masses(counts, sizes)[:, 0]

    def support(self, kinetics: Kinetics, counted: Mask, most: int) -> Counts:
        sizes = _sizes(kinetics, self)
        moments = np.column_stack([self._known("mean"), self._known("variance")])
        if not np.isfinite(moments[counted]).all():
            raise self._unknown("finite mean and variance")
        discrete = self.distribution.support.is_discrete
        if discrete and sizes[counted].min() < _ONE_MOLECULE:
            raise ModelError(
                f"the start of {listing(self.names)} has discrete values that are less than a "
                "molecule apart: raise volume=, give a continuous distribution, or use simulate"
            )
        counts = np.zeros((1, len(sizes)))
        for i in np.flatnonzero(counted):
            (mean, variance), size = moments[i], sizes[i]
            if discrete:
                axis = nearest_count(lattice.count_range(mean, variance, most) * size)
            else:
                axis = lattice.count_range(mean * size, variance * size**2, most)
            if self._entrywise is not None:
                axis = axis[np.asarray(self._masses(axis[:, None], sizes))[:, i] > _NEGLIGIBLE]
            counts = product(counts, [i], axis[:, None], most)
        return counts[np.asarray(self.probabilities(kinetics, counts, counted)) > _NEGLIGIBLE]

    @property
    def _entrywise(self) -> Any:
        """The distribution of each species by itself, if they are independent."""
        distribution = self.distribution
        if type(distribution).__name__ == "Independent":
            distribution = distribution.base_dist
        return None if distribution.event_shape else distribution

    def _masses(self, counts: Counts, sizes: Any) -> Array:
        """The chance of each count or, for a joint distribution, of each row."""
        distribution = self._entrywise or self.distribution
        mass = _discrete_mass if distribution.support.is_discrete else _continuous_mass
        try:
            return mass(distribution, counts, sizes).reshape(len(counts), -1)
        except NotImplementedError:
            raise self._unknown("cumulative distribution") from None

    def _known(self, moment: str) -> Array:
        try:
            return jnp.asarray(getattr(self.distribution, moment), float)
        except NotImplementedError:
            raise self._unknown(moment) from None

    def _unknown(self, moment: str) -> ModelError:
        kind = type(self.distribution).__name__
        return ModelError(
            f"this method needs the {moment} of the start, and the {kind} of {listing(self.names)} "
            "gives none: pass a distribution that does, or use simulate"
        )


class Equilibrated(eqx.Module):
    """Species that start as in a stationary result, in concentrations, which any network can read.

    Without a `sample`, they are counts that have these moments.
    """

    names: tuple[str, ...] = eqx.field(static=True)
    concentrations: Moments
    sample: Sample | None

    @classmethod
    def of(cls, result: StationaryResult) -> "Equilibrated":
        (mean, covariance, units), sample = result.as_start(), result.as_sample()
        scale = units.concentration.select(mean.names).array
        moments = rescaled((mean.array, covariance), scale)
        return cls(mean.names, moments, sample and (sample[0] * scale, sample[1]))

    def mean(self, kinetics: Kinetics) -> Array:
        return self.moments(kinetics)[0]

    def moments(self, kinetics: Kinetics) -> Moments:
        return rescaled(self.concentrations, self._units(kinetics))

    def draw(self, kinetics: Kinetics, key: PRNGKeyArray) -> Draw:
        if self.sample is None:
            sizes = _sizes(kinetics, self)
            counts = lattice.draw_counts(key, *rescaled(self.moments(kinetics), sizes))
            return counts / sizes, jnp.zeros(())
        values, chances = self.sample
        drawn = jax.random.choice(key, values, p=lax.stop_gradient(chances))
        # Whole numbers have no derivative, and the dependence shown here lets callers say so.
        dependence = chances @ lax.stop_gradient(values)
        drawn += dependence - lax.stop_gradient(dependence)
        return drawn * self._units(kinetics), jnp.zeros(())

    def probabilities(self, kinetics: Kinetics, counts: Counts, counted: Mask) -> Array:
        sizes = self._units(kinetics) * _sizes(kinetics, self) * counted
        if self.sample is None:
            mean, covariance = rescaled(self.concentrations, sizes)
            sharp = jnp.where(jnp.diag(covariance) == 0, mean, 0.0)
            p = lattice.count_probabilities(counts, mean, covariance)
            return p * (1 + no_derivative_by(sharp))
        states, chances = nearest_count(self.sample[0] * sizes), self.sample[1]
        # States that come to the same counts hand their chances to the first of them.
        totals = jnp.zeros_like(chances).at[lattice.find_rows(states, states)[0]].add(chances)
        places, found = lattice.find_rows(counts, states)
        return jnp.where(found, totals[places], 0.0)

    def support(self, kinetics: Kinetics, counted: Mask, most: int) -> Counts:
        sizes = np.asarray(self._units(kinetics)) * _sizes(kinetics, self) * counted
        if self.sample is None:
            mean, covariance = rescaled(jax.device_get(self.concentrations), sizes)
            return lattice.likely_counts(mean, covariance, most)
        values, chances = jax.device_get(self.sample)
        return np.unique(nearest_count(values[chances > _NEGLIGIBLE] * sizes), axis=0)

    def _units(self, kinetics: Kinetics) -> Float[Array, " names"]:
        """This network's units in one of concentration."""
        own = [kinetics.structure.unit_of(name).concentration for name in self.names]
        return 1 / stack_values(own, kinetics.scope(kinetics.at_start))


Part = Sharp | Distributed | Equilibrated


def places_of(kinetics: Kinetics, part: Part) -> Int[np.ndarray, " names"]:
    return np.array([kinetics.structure.index[name] for name in part.names], int)


def _sizes(kinetics: Kinetics, part: Part) -> Any:
    return kinetics.molecules_per_unit[places_of(kinetics, part)]


def rescaled(moments: tuple[Any, Any], factors: Any) -> tuple[Any, Any]:
    return moments[0] * factors, moments[1] * factors[:, None] * factors


def product(counts: Counts, places: Any, own: Counts, most: int) -> Counts:
    """Each of the `counts` with each of `own` in its `places`."""
    lattice.require_few(len(counts) * len(own), most)
    joined = np.repeat(counts, len(own), axis=0)
    joined[:, places] = np.tile(own, (len(counts), 1))
    return joined


@jit
def _discrete_mass(distribution: Any, counts: Counts, sizes: Array) -> Array:
    values = jnp.round(counts / sizes)
    hit = nearest_count(values * sizes) == counts
    hit = hit.all(axis=1) if distribution.event_shape else hit
    # Outside the support a log-probability, or its derivative, may be NaN.
    inside = hit & distribution.support(values)
    values = jnp.where(inside.reshape(len(values), -1), values, jnp.round(distribution.mean))
    return jnp.where(inside, jnp.exp(distribution.log_prob(values)), 0.0)


@jit
def _continuous_mass(distribution: Any, counts: Counts, sizes: Array) -> Array:
    edges = jnp.stack([counts - 0.5, counts + 0.5]) / sizes
    inside = distribution.support(edges)
    below = distribution.cdf(jnp.where(inside, edges, distribution.mean))
    below = jnp.where(inside, below, edges > distribution.mean)
    return below[1] - below[0]


def draw_from(distribution: Any, key: PRNGKeyArray) -> Draw:
    value = jnp.asarray(distribution.sample(key), float)
    if distribution.has_rsample:
        return value, jnp.zeros(())
    value = lax.stop_gradient(value)
    log_density = jnp.sum(distribution.log_prob(value))
    return value, log_density - lax.stop_gradient(log_density)
