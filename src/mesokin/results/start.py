"""Where a time course starts: the `start=` argument of every method.

A start is None for the network's initial values, a stationary result, a NumPyro distribution over
all species, or a mapping from some species to numbers or distributions.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mesokin.errors import ModelError, unknown_name
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.results.result import Result
from mesokin.results.units import Units

Start: TypeAlias = Any


def is_distribution(value: object) -> bool:
    """Whether `value` is a NumPyro distribution, or quacks like one."""
    return hasattr(value, "sample") and hasattr(value, "event_shape")


def start_moments(
    kinetics: Kinetics, start: Start
) -> tuple[Float[Array, " species"], Float[Array, "species species"]]:
    """The mean and covariance of the starting levels."""
    species = kinetics.structure.species
    names, mean, covariance = _moments(kinetics, start)
    for name in names:
        if name not in kinetics.structure.index:
            raise unknown_name(name, species, "species")
    places = np.array([kinetics.structure.index[name] for name in names], dtype=int)
    embed = np.eye(len(species))[:, places] * kinetics.relative_volumes[:, None]
    levels = kinetics.initial.at[places].set(mean) * kinetics.relative_volumes
    return levels, embed @ covariance @ embed.T


def _moments(kinetics: Kinetics, start: Start) -> tuple[tuple[str, ...], Array, Array]:
    species = kinetics.structure.species
    if start is None:
        return (), jnp.zeros(0), jnp.zeros((0, 0))
    if isinstance(start, Result):
        mean, covariance, units = start.as_start()
        factors = to_model_units(kinetics, units, mean.names)
        return mean.names, mean.array * factors, covariance * jnp.outer(factors, factors)
    if is_distribution(start):
        check_shape(start, (len(species),), f"one value for each of {species}")
        covariance = getattr(start, "covariance_matrix", None)
        return species, start.mean, jnp.diag(start.variance) if covariance is None else covariance
    if isinstance(start, Mapping):
        for name, value in start.items():
            check_shape(value, (), f"one value for {name}")
        means = [x.mean if is_distribution(x) else x for x in start.values()]
        variances = [x.variance if is_distribution(x) else 0.0 for x in start.values()]
        return tuple(start), jnp.array(means, float), jnp.diag(jnp.array(variances, float))
    raise ModelError(
        "start takes a stationary result, a distribution, or a mapping from species to numbers "
        f"or distributions, not {type(start).__name__}"
    )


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
