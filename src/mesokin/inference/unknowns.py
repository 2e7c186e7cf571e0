"""The names to estimate, each with its starting value, its range and any prior."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.errors import ModelError, unknown_name
from mesokin.inference.likelihoods.experiment import WEIGHTS, settable
from mesokin.network.named import as_names
from mesokin.network.network import Network
from mesokin.observation.observables import Observation
from mesokin.process.priors import as_distribution, as_prior, as_range, support

# At a bound, rounding or a difference for the curvature may step outside a prior's support. So the
# prior is read this fraction within it.
_WITHIN = 1e-12


class Unknowns(eqx.Module):
    """`weights` are the rate functions whose arrays are free too, if any are."""

    names: tuple[str, ...] = eqx.field(static=True)
    values: Float[np.ndarray, " names"]
    bounds: Float[np.ndarray, "names 2"]
    weights: Any
    priors: dict[str, Any]

    def log_prior(self, values: Float[Array, " names"], weights: Array) -> Float[Array, ""]:
        low, high = (self.bounds * (1 + jnp.sign(self.bounds) * _WITHIN * np.array([1, -1]))).T
        values = values - lax.stop_gradient(values) + lax.stop_gradient(jnp.clip(values, low, high))
        named = {WEIGHTS: weights, **dict(zip(self.names, values, strict=True))}
        logs = (prior.log_prob(named[name]).sum() for name, prior in self.priors.items())
        return sum(logs, jnp.zeros(()))


def unknowns_of(
    owners: Sequence[Any], free: Iterable[str] | str, bounds: Any, priors: Any
) -> Unknowns:
    """The names `free` of a model, which is the first of the `owners`, and of its observations."""
    names = _checked_names(owners, free)
    bounds, priors = _by_name(bounds, names, "bounds"), _by_name(priors, names, "priors")
    priors = {name: as_distribution(as_prior(name, prior)) for name, prior in priors.items()}
    model, weights = owners[0], None
    if WEIGHTS in names and getattr(model, "modules", ()) and WEIGHTS not in model.parameters:
        names.remove(WEIGHTS)
        weights = model.modules
        if WEIGHTS in bounds or (WEIGHTS in priors and np.isfinite(support(priors[WEIGHTS])).any()):
            raise ModelError("weights take no bounds, and only a prior without any, such as Normal")
    ranges = [_range(owners, name, bounds.get(name), priors.get(name)) for name in names]
    values = np.array([_value(owners, name) for name in names])
    priors = jax.tree.map(lambda x: jnp.asarray(x, float), priors)
    return Unknowns(tuple(names), values, np.reshape(ranges, (-1, 2)), weights, priors)


def _checked_names(owners: Sequence[Any], free: Any) -> list[str]:
    if isinstance(free, Mapping) or not isinstance(free, Iterable):
        raise ModelError(
            'free= takes a list of names such as ["k", "gain"]: set their starting values in the '
            "model, and give ranges as bounds= or priors="
        )
    names = list(dict.fromkeys(as_names(free)))
    known = [name for owner in owners for name in settable(owner)]
    if not names:
        raise ModelError("name at least one parameter to estimate")
    for name in names:
        if name not in known:
            raise unknown_name(name, known, "parameter")
        if name in getattr(owners[0], "inputs", ()):
            raise ModelError(f"{name} is an input: multiply it by a parameter, and estimate that")
    return names


def _by_name(given: Any, names: list[str], option: str) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise ModelError(f'{option}= takes a mapping from names, such as {{"k": (0.1, 10)}}')
    for name in (given or {}).keys() - {*names}:
        raise ModelError(f"{name} is in {option}= but not in free=")
    return dict(given or {})


def _value(owners: Sequence[Any], name: str) -> float:
    owner = next(owner for owner in owners if name in settable(owner))
    return float(owner[name] if isinstance(owner, Network) else owner.parameters[name])


def _allowed(owners: Sequence[Any], name: str) -> tuple[float, float]:
    """The values that make sense, whatever the user asks for."""
    model = owners[0]
    channels = [c for x in owners if isinstance(x, Observation) for c in x.channels]
    if noises := [channel.noise for channel in channels if channel.spread == name]:
        return 0.0, 1.0 if "binomial" in noises else math.inf
    if isinstance(model, Network):
        constants = (r.rate for r in model.structure.reactions if r.mass_action and not r.net_rate)
        if name in (*model.species, "volume", *constants):
            return 0.0, math.inf
    return -math.inf, math.inf


def _range(owners: Sequence[Any], name: str, bounds: Any, prior: Any) -> tuple[float, float]:
    ranges: list[Any] = [_allowed(owners, name)]
    ranges += [] if bounds is None else [as_range(name, bounds)]
    ranges += [] if prior is None else [support(prior)]
    lows, highs = np.array(ranges, float).T
    low, high = np.nanmax(lows), np.nanmin(highs)
    # Unless the user names a lower end, what starts positive stays positive.
    if np.isnan(lows[1:]).all() and _value(owners, name) > 0 and high > 0:
        low = 0.0
    if not low < high:
        raise ModelError(f"the bounds and the prior of {name} leave it no value that makes sense")
    return low, high
