"""The weighted SSAs, each a rule for the factors on the propensities."""

import functools
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, TypeAlias

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from mesokin.errors import ModelError, unknown_name
from mesokin.network.structure import Structure
from mesokin.numerics.tracing import is_traced
from mesokin.rare.estimator.sampler import Sampler
from mesokin.rare.estimator.weights import Matrix, Situation

ByReaction: TypeAlias = Mapping[str | int, ArrayLike]


class PlainSSA(Sampler):
    """No bias: the fraction of exact runs that meet the event."""

    title: ClassVar[str] = "SSA"
    biased: ClassVar[bool] = False

    def factors(self, now: Situation) -> Matrix:
        return jnp.ones_like(now.propensities)


class WSSA(Sampler):
    """The weighted SSA (Kuwahara and Mura 2008): constant factors, on the true clock.

    ```python
    WSSA({"k3": 0.6, "k6": 1 / 0.6})
    ```

    Args:
        factors: One for each reaction, or a mapping for those that are not 1. A key is a
            reaction's name, its rate constant, or its index in `net.reactions`.
    """

    _values: Float[Array, " keys"]
    _keys: tuple[str | int, ...] | None = eqx.field(static=True)

    title: ClassVar[str] = "wSSA"

    def __init__(self, factors: ByReaction | Sequence[ArrayLike] | Array) -> None:
        self._keys = tuple(factors) if isinstance(factors, Mapping) else None
        values = list(factors.values()) if isinstance(factors, Mapping) else factors
        self._values = _within(values, 0, np.inf, "the factors of WSSA must be positive numbers")

    def factors(self, now: Situation) -> Matrix:
        count = len(now.propensities)
        if self._keys is None and len(self._values) != count:
            raise ModelError(f"WSSA has {len(self._values)} factors for {count} reactions")
        keys = range(count) if self._keys is None else self._keys
        factors = _spread(now.structure, keys, self._values, 1.0)
        return _on_true_clock(factors, now.propensities)


class SWSSA(Sampler):
    """The state-dependent weighted SSA (Roh, Gillespie and Petzold 2010).

    ```python
    SWSSA(encourage={"k6": 0.6}, discourage={"k3": 0.2}, maximum=1.5)
    ```

    Args:
        encourage: Reactions, keyed as for `WSSA`, and the share of the total propensity below
            which each is favoured.
        discourage: Reactions, and the share above which each is held back.
        maximum: Γ, the factor at a share of 0, and its inverse at a share of 1.
    """

    _floors: Float[Array, " encouraged"]
    _ceilings: Float[Array, " discouraged"]
    _maximum: Float[Array, ""]
    _encouraged: tuple[str | int, ...] = eqx.field(static=True)
    _discouraged: tuple[str | int, ...] = eqx.field(static=True)

    title: ClassVar[str] = "swSSA"

    def __init__(
        self,
        encourage: ByReaction | None = None,
        discourage: ByReaction | None = None,
        *,
        maximum: ArrayLike,
    ) -> None:
        up, down = dict(encourage or {}), dict(discourage or {})
        self._encouraged, self._discouraged = tuple(up), tuple(down)
        shares = "the thresholds of SWSSA are shares between 0 and 1"
        self._floors, self._ceilings = (_within([*x.values()], 0, 1, shares) for x in (up, down))
        self._maximum = _within([maximum], 0, np.inf, "maximum must be a positive number")[0]

    def factors(self, now: Situation) -> Matrix:
        _chosen(now.structure, [*self._encouraged, *self._discouraged])
        floors = _spread(now.structure, self._encouraged, self._floors, 1e-300)
        ceilings = _spread(now.structure, self._discouraged, self._ceilings, 2.0)
        shares = now.propensities / sum(now.propensities)
        short = jnp.maximum(1 - shares / floors, 0.0)
        excess = jnp.maximum(shares - ceilings, 0.0) / (1 - ceilings)
        factors = (1 + (self._maximum - 1) * short**2) / (1 + (self._maximum - 1) * excess**2)
        return _on_true_clock(factors, now.propensities)


class GuidedWSSA(Sampler):
    """The guided weighted SSA (Gillespie and Golightly 2019), from a Gaussian forecast.

    Args:
        repair: What to do with negative factors. `"reset"` makes each of them 1. `"shift"` raises
            all until the least is 0.01. `"rescale"` divides all by the least, which is no valid
            process if that is negative, so the estimate then fails.
    """

    repair: Literal["reset", "shift", "rescale"] = eqx.field(static=True, default="reset")

    title: ClassVar[str] = "guided wSSA"

    def __check_init__(self) -> None:
        if self.repair not in ("reset", "shift", "rescale"):
            raise unknown_name(self.repair, ("reset", "shift", "rescale"), "repair")

    def factors(self, now: Situation) -> Matrix:
        a = now.propensities
        distances = functools.reduce(jnp.minimum, now.distances)
        progress = jnp.where(a > 0, distances[0] - distances[1:], 0.0)
        shortfall = distances[0] - sum(progress * a) * now.left
        spread = sum(progress**2 * a) * now.left
        factors = 1 + progress * jnp.where((shortfall >= 0) & (spread > 0), shortfall / spread, 0.0)
        if self.repair == "reset":
            return jnp.where(factors > 0, factors, 1.0)
        least = functools.reduce(jnp.minimum, jnp.where(a > 0, factors, jnp.inf))
        if self.repair == "shift":
            return jnp.where(least > 0, factors, factors + (0.01 - least))
        return jnp.where(least > 0, factors / least, -1.0)


def _on_true_clock(factors: Array, propensities: Matrix) -> Matrix:
    """Factors that change which reaction fires but not when."""
    factors = jnp.where(propensities > 0, factors, 1.0)
    return factors * (sum(propensities) / sum(factors * propensities))


def _within(values: object, low: float, high: float, message: str) -> Float[Array, " values"]:
    """Numbers strictly between two limits. Under a transform one that is not becomes NaN."""
    try:
        array = jnp.asarray(values, float) if is_traced(values) else np.asarray(values, float)
    except (TypeError, ValueError):
        raise ModelError(f"{message}, not {values!r}") from None
    valid = (array > low) & (array < high)
    if array.ndim != 1 or not (is_traced(array) or valid.all()):
        raise ModelError(f"{message}, not {values!r}")
    return jnp.where(valid, array, jnp.nan)


def _chosen(structure: Structure, keys: Sequence[str | int]) -> Bool[np.ndarray, "keys reactions"]:
    """Which reactions each key stands for."""
    labels = [(j, r.name, r.rate) for j, r in enumerate(structure.reactions)]
    chosen = np.array([[key in own for own in labels] for key in keys], bool)
    chosen = chosen.reshape(len(keys), len(labels))
    for key, row in zip(keys, chosen, strict=True):
        if not row.any():
            names = (x for own in labels for x in own[1:] if isinstance(x, str))
            raise unknown_name(key, [*names, *map(str, range(len(labels)))], "reaction")
    for j in np.nonzero(chosen.sum(axis=0) > 1)[0]:
        raise ModelError(f"the reaction {structure.reactions[j].label} is given two biases")
    return chosen


def _spread(
    structure: Structure, keys: Sequence[str | int], values: Array, default: float
) -> Float[Array, "reactions 1"]:
    chosen = _chosen(structure, keys)
    places = np.argmax(np.vstack([chosen, np.ones(chosen.shape[1], bool)]), axis=0)
    return jnp.append(values, default)[places, None]
