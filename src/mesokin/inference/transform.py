"""The coordinates in which free parameters are searched or sampled, with bounds and priors."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float

from mesokin.errors import ModelError, unknown_name
from mesokin.inference.likelihoods.condition import WEIGHTS, settable
from mesokin.network.named import as_names
from mesokin.network.network import Network
from mesokin.observation.observables import Observation
from mesokin.process.priors import as_distribution, as_prior, as_range, support

Vector = Float[np.ndarray, " coordinates"]

# Without a bound, a search goes this factor from the starting value and no further.
REACH = 1e6
# A cost that falls by less than this for each unit of a coordinate has levelled off there.
_STILL_FALLING = 0.05


class Limits(NamedTuple):
    """The limits of each coordinate."""

    lower: Vector
    upper: Vector

    def clip(self, x: Vector) -> Vector:
        return np.clip(x, self.lower, self.upper)

    def holding(self, i: int, value: float) -> "Limits":
        """With one coordinate fixed."""
        here = np.arange(len(self.lower)) == i
        return Limits(np.where(here, value, self.lower), np.where(here, value, self.upper))

    def moving(self, x: Vector, gradient: Vector) -> Bool[np.ndarray, " coordinates"]:
        """The coordinates that no limit keeps from going downhill."""
        return ~((x <= self.lower) & (gradient >= 0) | (x >= self.upper) & (gradient <= 0))


class ParameterTransform(eqx.Module):
    """A coordinate x for each name, and then one for each weight of the rate functions.

    A value is `origin + unit * f(x)`, where f is exp, sinh or the logistic function.

    Attributes:
        bounds: The least and the greatest value of each name.
        start: The coordinates of the starting values.
        box: Where a search may go.
        sampling: Whether x is unbounded and the prior is its density, as a sampler needs.
    """

    names: tuple[str, ...] = eqx.field(static=True)
    kinds: tuple[str, ...] = eqx.field(static=True)
    origin: Float[np.ndarray, " names"]
    unit: Float[np.ndarray, " names"]
    bounds: Float[np.ndarray, "names 2"]
    start: Vector
    limits: Limits
    weights: Any
    priors: dict[str, Any]
    sampling: bool = eqx.field(static=True)

    def scalars(self, x: Any, xp: Any = jnp) -> Any:
        """The value of each name."""
        x, kinds = x[..., : len(self.names)], np.array(self.kinds, str)
        others = xp.where(kinds == "signed", xp.sinh(x), 1 / (1 + xp.exp(-x)))
        return self.origin + self.unit * xp.where(kinds == "log", xp.exp(x), others)

    def coordinate(self, i: int, value: float) -> float:
        """Of one name's value, which is not finite if no coordinate gives that value."""
        ratio = np.float64(value - self.origin[i]) / self.unit[i]
        with np.errstate(invalid="ignore", divide="ignore"):
            inverses = {"signed": np.arcsinh(ratio), "interval": np.log(ratio / (1 - ratio))}
            return float(inverses.get(self.kinds[i], np.log(ratio)))

    def slopes(self, x: Any, xp: Any = jnp) -> Any:
        """The derivative of each name by its coordinate."""
        x, kinds = x[: len(self.names)], np.array(self.kinds, str)
        others = xp.where(kinds == "signed", xp.cosh(x), 1 / (2 + 2 * xp.cosh(x)))
        return self.unit * xp.where(kinds == "log", xp.exp(x), others)

    def values(self, x: Any) -> dict[str, Any]:
        """What a likelihood takes."""
        scalars = self.scalars(x, np if isinstance(x, np.ndarray) else jnp)
        values = dict(zip(self.names, scalars, strict=True))
        if self.weights is not None:
            values[WEIGHTS] = ravel_pytree(self.weights)[1](jnp.asarray(x[len(self.names) :]))
        return values

    def held_back(self, x: Vector, gradient: Vector) -> tuple[str, ...]:
        """The names that the reach of the search, and no bound, keeps from a better likelihood."""
        named = len(self.names)
        stopped = (~self.limits.moving(x, gradient) & (np.abs(gradient) > _STILL_FALLING))[:named]
        bounded = np.isclose(self.scalars(x, np)[:, None], self.bounds, atol=0).any(axis=1)
        return tuple(itertools.compress(self.names, stopped & ~bounded))

    def log_prior(self, x: Array) -> Float[Array, ""]:
        # At a bound, rounding or a difference for the curvature may step outside a support.
        scalars, bounds = self.scalars(x), jnp.asarray(self.bounds)
        inside = jnp.clip(
            scalars, *(bounds * (1 + jnp.sign(bounds) * jnp.array([1e-12, -1e-12]))).T
        )
        scalars = scalars - lax.stop_gradient(scalars) + lax.stop_gradient(inside)
        values = {WEIGHTS: x[len(self.names) :], **dict(zip(self.names, scalars, strict=True))}
        terms = (prior.log_prob(values[name]).sum() for name, prior in self.priors.items())
        stretch = jnp.log(jnp.abs(self.slopes(x))).sum() if self.sampling else jnp.zeros(())
        return sum(terms, stretch)


def transform_for(
    owners: Sequence[Any],
    free: Iterable[str] | str,
    bounds: Mapping[str, Any] | None = None,
    priors: Mapping[str, Any] | None = None,
    *,
    sampling: bool = False,
) -> ParameterTransform:
    """For the names `free` of a model, which is the first of the `owners`, and its observations."""
    names = _checked_names(owners, free)
    bounds, priors = _by_name(bounds, names, "bounds"), _by_name(priors, names, "priors")
    priors = {name: as_distribution(as_prior(name, prior)) for name, prior in priors.items()}
    model, weights = owners[0], None
    if WEIGHTS in names and getattr(model, "modules", ()) and WEIGHTS not in model.parameters:
        names.remove(WEIGHTS)
        weights = model.modules
        if WEIGHTS in bounds or (
            WEIGHTS in priors and np.isfinite(_support(priors[WEIGHTS])).any()
        ):
            raise ModelError("weights take no bounds, and only a prior without any, such as Normal")
    rows = []
    for name in names:
        value = _value(owners, name)
        low, high = _range(owners, name, value, bounds.get(name), priors.get(name))
        rows.append(
            (low, high, *_coordinate(_inside(value, low, high, sampling), low, high, sampling))
        )
    table = np.array([row[:-1] for row in rows], float).reshape(-1, 7)
    flat = np.asarray(ravel_pytree(weights)[0], float)
    far = np.full(len(flat), np.inf)
    limits = Limits(np.append(table[:, 5], -far), np.append(table[:, 6], far))
    kinds, start = tuple(row[-1] for row in rows), np.append(table[:, 4], flat)
    densities = jax.tree.map(lambda x: jnp.asarray(x, float), priors)
    parts = (table[:, 2], table[:, 3], table[:, :2], start, limits)
    return ParameterTransform(tuple(names), kinds, *parts, weights, densities, sampling)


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


def _support(prior: Any) -> tuple[float, float]:
    low, high = support(prior)
    return float(low), float(high)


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


def _range(
    owners: Sequence[Any], name: str, value: float, bounds: Any, prior: Any
) -> tuple[float, float]:
    given = (math.nan, math.nan) if bounds is None else as_range(name, bounds)
    support = (math.nan, math.nan) if prior is None else _support(prior)
    lows, highs = zip(given, support, _allowed(owners, name), strict=True)
    unsaid = np.isnan(lows[:2]).all() and value > 0 and np.nanmin(highs) > 0
    low, high = float(np.nanmax([*lows, 0.0 if unsaid else math.nan])), float(np.nanmin(highs))
    if not low < high:
        raise ModelError(f"the bounds and the prior of {name} leave it no value that makes sense")
    return low, high


def _inside(value: float, low: float, high: float, strictly: bool) -> float:
    """The starting value or, if a search cannot start from it, one within the range."""
    if low < value < high or (low <= value <= high and value != 0 and not strictly):
        return value
    if math.isfinite(low) and math.isfinite(high):
        return math.sqrt(low * high) if low > 0 else (low + high) / 2
    return low + (abs(low) or 1.0) if math.isfinite(low) else high - (abs(high) or 1.0)


def _coordinate(value: float, low: float, high: float, sampling: bool) -> tuple:
    """The origin and unit, the starting coordinate and its limits, and the kind."""
    reach = math.log(REACH)
    if sampling and math.isfinite(low) and math.isfinite(high):
        x = math.log((value - low) / (high - value))
        return low, high - low, x, min(x, 0) - reach, max(x, 0) + reach, "interval"
    if sampling and (math.isfinite(low) or math.isfinite(high)):
        origin = low if math.isfinite(low) else high
        return origin, value - origin, 0.0, -reach, reach, "log"
    if low >= 0:
        lower = math.log(low / value) if low > 0 else -reach
        return 0.0, value, 0.0, lower, math.log(high / value) if high < math.inf else reach, "log"
    unit = abs(value) or 1.0
    ends = (end / unit if math.isfinite(end) else math.copysign(REACH, end) for end in (low, high))
    return 0.0, unit, math.asinh(value / unit), *map(math.asinh, ends), "signed"
