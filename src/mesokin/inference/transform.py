"""The names to estimate with their ranges and priors, and coordinates to search or sample in."""

import functools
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
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mesokin.errors import ModelError, unknown_name
from mesokin.inference.likelihoods.experiment import WEIGHTS, settable
from mesokin.network.named import as_names
from mesokin.network.network import Network
from mesokin.numerics.compiled import jit
from mesokin.observation.observables import Observation
from mesokin.process.priors import as_distribution, as_prior, as_range, support

# At a bound, rounding or a difference for the curvature may step outside a prior's support. So the
# prior is read this fraction within it.
_WITHIN = 1e-12
Vector = Float[np.ndarray, " coordinates"]
Matrix = Float[np.ndarray, "coordinates coordinates"]
Mask = Bool[np.ndarray, " coordinates"]

# Without a bound, a search goes this factor from the starting value and no further.
REACH = 1e6
# Further starts lie within this factor of the first, unless bounds or a prior say where.
SCATTER = 10.0
# A cost that falls by less than this for each unit of a coordinate has levelled off there.
STILL_FALLING = 0.05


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
    if isinstance(owner, Network) and name in owner.initial:
        return float(np.asarray(owner.initial)[owner.initial.position(name)])
    if name in owner.parameters:
        return float(np.asarray(owner.parameters)[owner.parameters.position(name)])
    return float(owner[name])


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


class Limits(NamedTuple):
    """Of each coordinate."""

    lower: Vector
    upper: Vector

    def clip(self, x: Vector) -> Vector:
        return np.clip(x, self.lower, self.upper)

    def holding(self, i: int, value: float) -> "Limits":
        """With one coordinate fixed."""
        here = np.arange(len(self.lower)) == i
        return Limits(np.where(here, value, self.lower), np.where(here, value, self.upper))

    def moving(self, x: Vector, gradient: Vector) -> Mask:
        """The coordinates that no limit keeps from going downhill."""
        return ~((x <= self.lower) & (gradient >= 0) | (x >= self.upper) & (gradient <= 0))


class ParameterTransform(eqx.Module):
    """A coordinate x for each name, and then one for each weight of the rate functions.

    A value is `unit * exp(x)` if it is `logged`, or `unit * sinh(x)` if it may change sign, so that
    a step in x is a factor. Bounds become `limits`, on which an optimum may lie.

    Attributes:
        initial: The value that each name starts from.
    """

    unknowns: Unknowns
    initial: Float[np.ndarray, " names"]
    logged: tuple[bool, ...] = eqx.field(static=True)

    def __init__(self, unknowns: Unknowns) -> None:
        values, (low, high) = unknowns.values, unknowns.bounds.T
        on_bound = ((values == low) | (values == high)) & (values != 0)
        self.unknowns, self.logged = unknowns, tuple((low >= 0).tolist())
        self.initial = np.where(on_bound, values, _inside(unknowns))

    @property
    def names(self) -> tuple[str, ...]:
        return self.unknowns.names

    @property
    def unit(self) -> Any:
        return abs(self.initial) + (self.initial == 0)

    def scalars(self, x: Any) -> Any:
        """The value of each name. NumPy's arrays stay on the host."""
        x, xp = x[..., : len(self.names)], np if isinstance(x, np.ndarray) else jnp
        return self.unit * xp.where(np.array(self.logged, bool), xp.exp(x), xp.sinh(x))

    def coordinates(self, scalars: np.ndarray) -> np.ndarray:
        """The inverse of `scalars`. It is not finite where no coordinate gives the value."""
        ratios = scalars / self.unit
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.where(self.logged, np.log(ratios), np.arcsinh(ratios))

    def slopes(self, x: Vector) -> Float[np.ndarray, " names"]:
        """The derivative of each name by its coordinate."""
        x = x[: len(self.names)]
        return self.unit * np.where(self.logged, np.exp(x), np.cosh(x))

    def values(self, x: Any) -> dict[str, Any]:
        """What a likelihood takes."""
        values = dict(zip(self.names, self.scalars(x), strict=True))
        if (weights := self.unknowns.weights) is not None:
            values[WEIGHTS] = ravel_pytree(weights)[1](jnp.asarray(x[len(self.names) :]))
        return values

    def log_prior(self, x: Array) -> Float[Array, ""]:
        """The density of the values, whose mode does not depend on the coordinates."""
        return self.unknowns.log_prior(self.scalars(x), x[len(self.names) :])

    def prior_root(self, x: Array) -> Float[Array, " coordinates"]:
        """A vector whose Jacobian J gives the prior's curvature as JᵀJ."""
        here = lax.stop_gradient(x)
        # The names' priors are independent, so that one product gives the diagonal.
        curvature = -jax.jvp(jax.grad(self.log_prior), (here,), (jnp.ones_like(here),))[1]
        return x * jnp.sqrt(jnp.where(curvature > 0, curvature, 0.0))

    @property
    def start(self) -> Vector:
        weights = map(np.ravel, jax.tree.leaves(self.unknowns.weights))
        return np.concatenate([self.coordinates(self.initial), *weights])

    def _ends(self, factor: float) -> Float[np.ndarray, "2 names"]:
        """The bounds' coordinates or, where they have none, about this `factor` from the start."""
        ends = self.coordinates(self.unknowns.bounds.T)
        far = self.coordinates(self.initial) + math.log(factor) * np.array([[-1], [1]])
        return np.where(np.isfinite(ends), ends, far)

    @property
    def limits(self) -> Limits:
        """Where a search may go."""
        lower, upper = self._ends(REACH)
        far = np.full(len(self.start) - len(self.names), np.inf)
        return Limits(np.append(lower, -far), np.append(upper, far))

    def held_back(self, x: Vector, gradient: Vector) -> tuple[str, ...]:
        """The names that the reach of the search, and no bound, keeps from a better likelihood."""
        stopped = ~self.limits.moving(x, gradient) & (np.abs(gradient) > STILL_FALLING)
        bounded = np.isclose(self.scalars(x)[:, None], self.unknowns.bounds, atol=0).any(axis=1)
        return tuple(itertools.compress(self.names, stopped[: len(self.names)] & ~bounded))

    def located(self, values: Mapping[str, float]) -> Vector:
        """The start, with other values for some names. One beyond a limit is moved onto it."""
        if not isinstance(values, Mapping):
            raise ModelError('starts= takes a number, or a list such as [{"k": 1}, {"k": 10}]')
        for name in values.keys() - {*self.names}:
            raise ModelError(f"{name} is in starts= but not in free=")
        scalars = np.array(
            [values.get(k, x) for k, x in zip(self.names, self.initial, strict=True)]
        )
        if not np.isfinite(scalars).all():
            raise ModelError(f"the values in starts= must be finite, not {dict(values)}")
        named = self.coordinates(np.clip(scalars, *self.unknowns.bounds.T))
        return self.limits.clip(np.append(named, self.start[len(self.names) :]))

    def scattered(self, key: PRNGKeyArray) -> Vector:
        """A random start: from the prior, or even in the coordinates between the bounds."""
        rng, priors = host_generator(key), self.unknowns.priors
        named, weights = rng.uniform(*self._ends(SCATTER)), self.start[len(self.names) :]
        drawn = [
            priors[name].sample(jax.random.fold_in(key, i)) if name in priors else np.nan
            for i, name in enumerate(self.names)
        ]
        drawn = self.coordinates(np.array(drawn, float))
        weights = rng.normal(weights, weights.std()) if len(weights) else weights
        return self.limits.clip(np.append(np.where(np.isfinite(drawn), drawn, named), weights))


class Unconstrained(ParameterTransform):
    """A sampler's coordinates, which have no bounds: NumPyro's `bijections` lead to each range.

    Importing NumPyro takes a good part of a small fit's time, so only samplers come here.
    """

    bijections: dict[int, Any]

    def __init__(self, unknowns: Unknowns) -> None:
        from numpyro.distributions import biject_to, constraints

        self.unknowns, self.initial = unknowns, _inside(unknowns)
        self.logged, bijections = (False,) * len(unknowns.names), {}
        for i, (low, high) in enumerate(unknowns.bounds):
            if np.isfinite([low, high]).all():
                bijections[i] = biject_to(constraints.interval(low, high))
            elif np.isfinite(low):
                bijections[i] = biject_to(constraints.greater_than(low))
            elif np.isfinite(high):
                bijections[i] = biject_to(constraints.less_than(high))
        self.bijections = jax.tree.map(np.float64, bijections)

    def scalars(self, x: Any) -> Any:
        return _through(False, self.bijections, x, super().scalars(x))

    def coordinates(self, scalars: np.ndarray) -> np.ndarray:
        return np.asarray(_through(True, self.bijections, scalars, super().coordinates(scalars)))

    def log_prior(self, x: Array) -> Float[Array, ""]:
        """The density of the coordinates."""
        stretches = jnp.log(self.unit * jnp.cosh(x[: len(self.names)]))
        for i, bijection in self.bijections.items():
            stretches = stretches.at[i].set(bijection.log_abs_det_jacobian(x[i], bijection(x[i])))
        return super().log_prior(x) + stretches.sum()

    def _ends(self, factor: float) -> Float[np.ndarray, "2 names"]:
        # From a start beside one bound, the middle of a range must be in reach.
        start = self.coordinates(self.initial)
        middle = np.where(np.isfinite(self.unknowns.bounds).all(axis=1), 0.0, start)
        return np.sort([start, middle], axis=0) + math.log(factor) * np.array([[-1], [1]])


@functools.partial(jit, static_argnums=0)
def _through(inverse: bool, bijections: dict[int, Any], given: Array, others: Array) -> Array:
    """The images of what is `given`, where there is a bijection, and elsewhere the `others`."""
    for i, bijection in bijections.items():
        others = others.at[..., i].set((bijection.inv if inverse else bijection)(given[..., i]))
    return others


def host_generator(key: PRNGKeyArray) -> np.random.Generator:
    """For a few draws on the host, where JAX would compile for each shape."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def _inside(unknowns: Unknowns) -> Float[np.ndarray, " names"]:
    """The values, but with any that is not strictly within its bounds moved there."""

    def inside(value: float, low: float, high: float) -> float:
        if low < value < high:
            return value
        if math.isfinite(low) and math.isfinite(high):
            return math.sqrt(low * high) if low > 0 else (low + high) / 2
        return low + (abs(low) or 1.0) if math.isfinite(low) else high - (abs(high) or 1.0)

    return np.array(list(map(inside, unknowns.values, *unknowns.bounds.T)), float)
