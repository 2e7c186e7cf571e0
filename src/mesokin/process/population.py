"""How cells differ: what `start=` and `vary=` mean, for every method.

`start` replaces the amounts of some species at t = 0, and nothing else. It is a stationary result,
a NumPyro distribution over all species, or a mapping from species to numbers or distributions.
`vary` gives each cell a network of its own, as `net.set` would, so that derived values follow.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.network.kinetics import Kinetics, stack_values
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.structure import Structure

Start: TypeAlias = Any
Moments = tuple[Float[Array, " names"], Float[Array, "names names"]]
# Values, and a zero that carries their log-density's derivative if they have none themselves.
Draw = tuple[Array, Float[Array, ""]]


@runtime_checkable
class StationaryResult(Protocol):
    """A result that can serve as `start=`."""

    def as_start(self) -> tuple[Named, Float[Array, "species species"], Any]:
        """Its mean, its covariance and its `Units`."""
        ...

    def draw_start(self, key: PRNGKeyArray, sizes: Float[Array, " species"]) -> Array:
        """The molecule counts of one cell, given the molecules per unit of value."""
        ...


def is_distribution(value: object) -> bool:
    """Whether `value` is a NumPyro distribution, or quacks like one."""
    return hasattr(value, "sample") and hasattr(value, "event_shape")


class Population(eqx.Module):
    """The cells that a method follows, as moments or as draws."""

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
        if isinstance(start, Mapping):
            start = dict(start)
        elif not (start is None or isinstance(start, StationaryResult) or is_distribution(start)):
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
        if isinstance(start, StationaryResult):
            parts = [Solved(start.as_start()[0].names, start)]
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
        return mean * scale, covariance * jnp.outer(scale, scale)

    def mean(self, kinetics: Kinetics) -> Float[Array, " species"]:
        """The mean of the starting levels, also where their covariance is not known."""
        mean = kinetics.initial
        for part in self.parts(kinetics.structure):
            mean = mean.at[_places(kinetics, part)].set(part.mean(kinetics))
        return mean * kinetics.relative_volumes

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


class Sharp(NamedTuple):
    """Species that start at given numbers."""

    names: tuple[str, ...]
    values: list[Array]

    def mean(self, kinetics: Kinetics) -> Array:
        return jnp.array(self.values, float)

    def moments(self, kinetics: Kinetics) -> Moments:
        return self.mean(kinetics), jnp.zeros((len(self.names),) * 2)

    def draw(self, kinetics: Kinetics, key: PRNGKeyArray) -> Draw:
        return self.mean(kinetics), jnp.zeros(())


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
        if not getattr(distribution, "base_dist", distribution).event_shape:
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

    def _known(self, moment: str) -> Array:
        try:
            return jnp.asarray(getattr(self.distribution, moment), float)
        except NotImplementedError:
            raise self._unknown(moment) from None

    def _unknown(self, moment: str) -> ModelError:
        kind = type(self.distribution).__name__
        return ModelError(
            f"this method needs the {moment} of the start, and the {kind} of {listing(self.names)} "
            "gives none: pass a MultivariateNormal with its moments, or use simulate"
        )


class Solved(NamedTuple):
    """Species that start as in a stationary result, which may be in other units."""

    names: tuple[str, ...]
    result: StationaryResult

    def mean(self, kinetics: Kinetics) -> Array:
        return self.moments(kinetics)[0]

    def moments(self, kinetics: Kinetics) -> Moments:
        (mean, covariance, _), factors = self.result.as_start(), self._factors(kinetics)
        return mean.array * factors, covariance * jnp.outer(factors, factors)

    def draw(self, kinetics: Kinetics, key: PRNGKeyArray) -> Draw:
        sizes = kinetics.molecules_per_unit[_places(kinetics, self)]
        return self.result.draw_start(key, self._factors(kinetics) * sizes) / sizes, jnp.zeros(())

    def _factors(self, kinetics: Kinetics) -> Float[Array, " names"]:
        """What turns the result's values into this network's units."""
        own = [kinetics.structure.unit_of(name).concentration for name in self.names]
        theirs = self.result.as_start()[2].concentration.select(self.names).array
        return theirs / stack_values(own, kinetics.scope(kinetics.at_start))


Part = Sharp | Distributed | Solved


def _places(kinetics: Kinetics, part: Part) -> Int[np.ndarray, " names"]:
    return np.array([kinetics.structure.index[name] for name in part.names], int)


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
