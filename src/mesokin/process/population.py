"""How cells differ: what `start=` and `vary=` mean, for every method.

`start` replaces the amounts of some species at t = 0, and nothing else. It is a stationary result,
a NumPyro distribution over all species, or a mapping from species to numbers or distributions.
`vary` gives each cell a network of its own, as `net.set` would, so that derived values follow.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.network.kinetics import Kinetics, stack_values
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.structure import Structure
from mesokin.numerics import lattice
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import no_derivative_by
from mesokin.numerics.lattice import nearest_count

Start: TypeAlias = Any
Moments = tuple[Float[Array, " names"], Float[Array, "names names"]]
# Values, and a zero that carries their log-density's derivative if they have none themselves.
Draw = tuple[Array, Float[Array, ""]]
# The values of the species in some states, and the probability of each state.
Sample = tuple[Float[Array, "states species"], Float[Array, " states"]]
Counts = Float[Any, "states names"]
Mask = Bool[np.ndarray, " names"]

# States less likely than this are left out of a support: it is well below any error bound.
_NEGLIGIBLE = 1e-40
# A species whose sd is within this share of its mean varies by rounding error alone.
_CONSTANT = 1e-9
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


class Population(eqx.Module):
    """The cells that a method follows, as moments, as draws, or as probabilities on states."""

    start: Start
    vary: dict[str, Any]

    @classmethod
    def of(cls, start: Start) -> "Population":
        """From `start=`. Numbers become arrays, so that new ones recompile nothing."""
        if isinstance(start, Population):
            return start
        if isinstance(start, str):
            raise ModelError(
                'only a fit takes start="stationary": here pass a stationary result, such as '
                "lna(net), master_equation(net) or fit.start"
            )
        if isinstance(start, StationaryResult):
            start = Equilibrated.of(start)
        elif isinstance(start, Mapping):
            start = dict(start)
        elif not (start is None or is_distribution(start)):
            raise ModelError(
                "start takes a stationary result, a distribution, or a mapping from species to "
                f"numbers or distributions, not {type(start).__name__}"
            )
        return cls(jax.tree.map(_as_array, start), {})

    def varying(
        self, net: Network, vary: Mapping[str, Any] | None, n: int
    ) -> tuple[Network, "Population"]:
        """With `vary=` for `n` cells; and first the network with every varied name made free."""
        checked, declared = {}, net.declared_values() if vary else {}
        for name, source in (vary or {}).items():
            if name not in declared:
                raise unknown_name(name, declared)
            if name == "volume" or name in net.inputs:
                raise ModelError(
                    f"{name} cannot differ between runs: vary a parameter that scales it"
                )
            if name in self.given(net.structure):
                raise ModelError(f"both start= and vary= give {name}: leave it out of one")
            checked[name] = _checked_source(name, source, n)
        derived = {name: net[name] for name in checked if name in net.structure.derived}
        return net.set(derived) if derived else net, Population(self.start, checked)

    def parts(self, structure: Structure) -> list["Part"]:
        """The start, as groups of species that are independent of each other."""
        start = self.start
        parts: list[Part] = []
        if isinstance(start, Equilibrated):
            parts = [start]
        elif is_distribution(start):
            _check_shape(
                start, (len(structure.species),), f"one value for each of {structure.species}"
            )
            parts = [Distributed(structure.species, start, None)]
        elif start is not None:
            for name, value in start.items():
                _check_shape(value, (), f"one value for {name}")
            sharp = {name: x for name, x in start.items() if not is_distribution(x)}
            parts = [Sharp(tuple(sharp), list(sharp.values()))]
            parts += [
                Distributed((k,), x, i) for i, (k, x) in enumerate(start.items()) if k not in sharp
            ]
        for name in (name for part in parts for name in part.names):
            if name not in structure.index:
                raise unknown_name(name, structure.species, "species")
        return parts

    def given(self, structure: Structure) -> tuple[str, ...]:
        """The species that do not start at the network's own values."""
        return tuple(name for part in self.parts(structure) for name in part.names)

    def varied(self, structure: Structure) -> tuple[str, ...]:
        """The names that differ between cells from the start."""
        spread = (part for part in self.parts(structure) if not isinstance(part, Sharp))
        return (*self.vary, *(name for part in spread for name in part.names))

    def moments(self, kinetics: Kinetics) -> Moments:
        """The mean and covariance of the starting levels."""
        scale = kinetics.relative_volumes
        mean, covariance = kinetics.initial, jnp.zeros((len(scale),) * 2)
        for part in self.parts(kinetics.structure):
            places, (own_mean, own_covariance) = _places(kinetics, part), part.moments(kinetics)
            mean = mean.at[places].set(own_mean)
            covariance = covariance.at[np.ix_(places, places)].set(own_covariance)
        return _scaled((mean, covariance), scale)

    def mean(self, kinetics: Kinetics) -> Float[Array, " species"]:
        """The mean of the starting levels, also where their covariance is not known."""
        mean = kinetics.initial
        for part in self.parts(kinetics.structure):
            mean = mean.at[_places(kinetics, part)].set(part.mean(kinetics))
        return mean * kinetics.relative_volumes

    def molecules(self, kinetics: Kinetics) -> Float[Array, " species"]:
        """The mean in molecules."""
        return self.mean(kinetics) * kinetics.volume

    def counts(self, kinetics: Kinetics) -> Float[Array, " species"]:
        """The same, in whole molecules for the species that react."""
        molecules = self.molecules(kinetics)
        return jnp.where(kinetics.structure.whole, nearest_count(molecules), molecules)

    def draw(self, kinetics: Kinetics, key: PRNGKeyArray) -> Draw:
        """One cell's initial values, in model units."""
        values, log_density = kinetics.initial, jnp.zeros(())
        for part in self.parts(kinetics.structure):
            own, term = part.draw(kinetics, key)
            values, log_density = values.at[_places(kinetics, part)].set(own), log_density + term
        return values, log_density

    def cell(
        self, net: Network, number: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[Kinetics, Draw]:
        """The numbers of one cell's own network, and its initial values."""
        values, log_density = {}, jnp.zeros(())
        for i, (name, source) in enumerate(self.vary.items()):
            if is_distribution(source):
                values[name], term = _draw(source, jax.random.fold_in(key, i + 1))
                log_density += term
            else:
                values[name] = jnp.take(source, number, mode="clip")
        kinetics = (net.set(values) if values else net).kinetics()
        initial, term = self.draw(kinetics, jax.random.fold_in(key, 0))
        return kinetics, (initial, log_density + term)

    def probabilities(self, kinetics: Kinetics, counts: Counts, known: Mask) -> Array:
        """The chance that a draw rounds to each of these states.

        A state has the molecules of the `known` species that react, and 0 for the others.
        """
        p = jnp.where(self._varied_constants(kinetics, known).any(), 0.0, jnp.ones(len(counts)))
        for part, places, counted in self._counted_parts(kinetics, known):
            p *= part.probabilities(kinetics, counts[:, places], counted)
        return p

    def support(self, kinetics: Kinetics, known: Mask, most: int) -> Counts:
        """The states that hold all the `probabilities`, for `kinetics` on the host."""
        species = np.array(kinetics.structure.species)
        if varied := species[np.asarray(self._varied_constants(kinetics, known))].tolist():
            raise ModelError(
                f"{listing(varied)} is in no reaction, so the master equation needs one value for "
                "it in the start: give a number, or use simulate"
            )
        counts = np.zeros((1, len(species)))
        for part, places, counted in self._counted_parts(kinetics, known):
            counts = _product(counts, places, part.support(kinetics, counted, most), most)
        return counts

    def _counted_parts(self, kinetics: Kinetics, known: Mask) -> Iterator[tuple["Part", Any, Mask]]:
        """Each part that a state shows, the network's own values too; where, and which species."""
        structure, given = kinetics.structure, self.given(kinetics.structure)
        others = tuple(name for name in structure.species if name not in given)
        own = Sharp(others, Named(structure.species, kinetics.initial).select(others).array)
        for part in (own, *self.parts(structure)):
            places = _places(kinetics, part)
            if (counted := (known & structure.whole)[places]).any():
                yield part, places, counted

    def _varied_constants(self, kinetics: Kinetics, known: Mask) -> Any:
        """The `known` species that differ between cells, but are in no reaction and so no state."""
        structure = kinetics.structure
        suspects = known & ~structure.whole & np.isin(structure.species, self.varied(structure))
        if not suspects.any():
            return suspects
        mean, covariance = self.moments(kinetics)
        return suspects & (jnp.diag(covariance) > (_CONSTANT * mean) ** 2)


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
        values, log_density = _draw(self.distribution, key)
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
            counts = _product(counts, [i], axis[:, None], most)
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
        moments = _scaled((mean.array, covariance), scale)
        return cls(mean.names, moments, sample and (sample[0] * scale, sample[1]))

    def mean(self, kinetics: Kinetics) -> Array:
        return self.moments(kinetics)[0]

    def moments(self, kinetics: Kinetics) -> Moments:
        return _scaled(self.concentrations, self._units(kinetics))

    def draw(self, kinetics: Kinetics, key: PRNGKeyArray) -> Draw:
        if self.sample is None:
            sizes = _sizes(kinetics, self)
            counts = lattice.draw_counts(key, *_scaled(self.moments(kinetics), sizes))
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
            mean, covariance = _scaled(self.concentrations, sizes)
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
            return lattice.likely_counts(*_scaled(jax.device_get(self.concentrations), sizes), most)
        values, chances = jax.device_get(self.sample)
        return np.unique(nearest_count(values[chances > _NEGLIGIBLE] * sizes), axis=0)

    def _units(self, kinetics: Kinetics) -> Float[Array, " names"]:
        """This network's units in one of concentration."""
        own = [kinetics.structure.unit_of(name).concentration for name in self.names]
        return 1 / stack_values(own, kinetics.scope(kinetics.at_start))


Part = Sharp | Distributed | Equilibrated


def _places(kinetics: Kinetics, part: Part) -> Int[np.ndarray, " names"]:
    return np.array([kinetics.structure.index[name] for name in part.names], int)


def _sizes(kinetics: Kinetics, part: Part) -> Any:
    return kinetics.molecules_per_unit[_places(kinetics, part)]


def _scaled(moments: tuple[Any, Any], factors: Any) -> tuple[Any, Any]:
    return moments[0] * factors, moments[1] * factors[:, None] * factors


def _product(counts: Counts, places: Any, own: Counts, most: int) -> Counts:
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


def _as_array(leaf: Any) -> Any:
    return jnp.asarray(leaf, float) if isinstance(leaf, int | float) else leaf


def _draw(distribution: Any, key: PRNGKeyArray) -> Draw:
    value = jnp.asarray(distribution.sample(key), float)
    if distribution.has_rsample:
        return value, jnp.zeros(())
    value = lax.stop_gradient(value)
    log_density = jnp.sum(distribution.log_prob(value))
    return value, log_density - lax.stop_gradient(log_density)


def _check_shape(value: Any, shape: tuple[int, ...], expected: str) -> None:
    found = value.shape() if is_distribution(value) else np.shape(value)
    if found != shape:
        raise ModelError(f"start must give {expected}, not values of shape {found}")


def _checked_source(name: str, source: Any, n: int) -> Any:
    if not is_distribution(source) and hasattr(source, "rvs"):
        raise ModelError(f"vary takes NumPyro's distributions: for {name}, pass its .rvs({n})")
    source = source if is_distribution(source) else jnp.asarray(source, float)
    shape, wanted = (source.shape(), ()) if is_distribution(source) else (source.shape, (n,))
    if shape != wanted:
        raise ModelError(
            f"vary takes a scalar distribution or one value for each of the {n} runs, "
            f"but {name} has shape {shape}"
        )
    return source
