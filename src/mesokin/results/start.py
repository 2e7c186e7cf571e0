"""Where a time course starts: the `start=` argument of every method.

A start is None for the network's initial values, a stationary result, a NumPyro distribution over
all species, or a mapping from some species to numbers or distributions.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.errors import ModelError, unknown_name
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.results.result import Result
from mesokin.results.units import Units

Start: TypeAlias = Any


def is_distribution(value: object) -> bool:
    """Whether `value` is a NumPyro distribution, or quacks like one."""
    return hasattr(value, "sample") and hasattr(value, "event_shape")


def as_arrays(start: Start) -> Start:
    """`start` as a pytree whose numbers are arrays, so that new ones recompile nothing."""
    if isinstance(start, Mapping):
        start = dict(start)
    elif isinstance(start, str):
        raise ModelError(
            'only a fit takes start="stationary": here pass a stationary result, such as lna(net), '
            "master_equation(net) or fit.start"
        )
    elif not (start is None or isinstance(start, Result) or is_distribution(start)):
        raise ModelError(
            "start takes a stationary result, a distribution, or a mapping from species to "
            f"numbers or distributions, not {type(start).__name__}"
        )
    return jax.tree.map(lambda x: jnp.asarray(x, float) if isinstance(x, int | float) else x, start)


def start_moments(
    kinetics: Kinetics, start: Start
) -> tuple[Float[Array, " species"], Float[Array, "species species"]]:
    """The mean and covariance of the starting levels."""
    species = kinetics.structure.species
    names, mean, covariance = _moments(kinetics, start)
    places = _places(kinetics, names)
    embed = jnp.eye(len(species))[:, places] * kinetics.relative_volumes[:, None]
    levels = kinetics.initial.at[places].set(mean) * kinetics.relative_volumes
    return levels, embed @ covariance @ embed.T


def _moments(kinetics: Kinetics, start: Start) -> tuple[tuple[str, ...], Array, Array]:
    species = kinetics.structure.species
    if start is None:
        return (), jnp.zeros(0), jnp.zeros((0, 0))
    if isinstance(start, Result):
        mean, covariance, units = start.as_start()
        _places(kinetics, mean.names)
        factors = to_model_units(kinetics, units, mean.names)
        return mean.names, mean.array * factors, covariance * jnp.outer(factors, factors)
    if is_distribution(start):
        check_shape(start, (len(species),), f"one value for each of {species}")
        covariance = getattr(start, "covariance_matrix", None)
        return species, start.mean, jnp.diag(start.variance) if covariance is None else covariance
    for name, value in start.items():
        check_shape(value, (), f"one value for {name}")
    means = [x.mean if is_distribution(x) else x for x in start.values()]
    variances = [x.variance if is_distribution(x) else 0.0 for x in start.values()]
    return tuple(start), jnp.array(means, float), jnp.diag(jnp.array(variances, float))


def is_random(start: Start) -> bool:
    """Whether runs from `start` begin at different values."""
    if isinstance(start, Mapping):
        return any(map(is_distribution, start.values()))
    return start is not None


def draw(distribution: Any, key: PRNGKeyArray) -> tuple[Array, Float[Array, ""]]:
    """A draw, and a zero that carries its log-density's derivative if the draw itself has none."""
    value = jnp.asarray(distribution.sample(key), float)
    if distribution.has_rsample:
        return value, jnp.zeros(())
    value = lax.stop_gradient(value)
    log_density = jnp.sum(distribution.log_prob(value))
    return value, log_density - lax.stop_gradient(log_density)


def draw_start(
    kinetics: Kinetics, start: Start, key: PRNGKeyArray
) -> tuple[Float[Array, " species"], Float[Array, ""]]:
    """One run's initial values in model units, and the second result of `draw`."""
    names, values, _ = _moments(kinetics, start)
    log_density = jnp.zeros(())
    if isinstance(start, Result):
        *_, units = start.as_start()
        factors = to_model_units(kinetics, units, names)
        sizes = kinetics.molecules_per_unit[_places(kinetics, names)]
        values = start.draw_start(key, factors * sizes) / sizes
    elif is_distribution(start):
        values, log_density = draw(start, key)
    elif start is not None:
        for i, source in enumerate(start.values()):
            if is_distribution(source):
                value, term = draw(source, jax.random.fold_in(key, i))
                values, log_density = values.at[i].set(value), log_density + term
    return kinetics.initial.at[_places(kinetics, names)].set(values), log_density


def _places(kinetics: Kinetics, names: tuple[str, ...]) -> np.ndarray:
    index = kinetics.structure.index
    for name in names:
        if name not in index:
            raise unknown_name(name, index, "species")
    return np.array([index[name] for name in names], dtype=int)


def check_shape(value: Any, shape: tuple[int, ...], expected: str) -> None:
    """Refuse a number or distribution whose draws do not have this shape."""
    found = value.shape() if is_distribution(value) else np.shape(value)
    if found != shape:
        raise ModelError(f"start must give {expected}, not values of shape {found}")


def to_model_units(
    kinetics: Kinetics, units: Units, names: tuple[str, ...]
) -> Float[Array, " names"]:
    """What turns a result's values, which may have been converted, into this network's units."""
    own: Named = Units.of(kinetics, names).concentration
    return units.concentration.select(names).array / own.array
