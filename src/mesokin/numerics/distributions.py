"""The distributions that a model can draw from, in the parameters that biologists quote.

The continuous ones map a standard normal score to a value, so that one Gauss-Hermite rule serves
them all and a value is a smooth function of the parameters.
"""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special, stats
from jaxtyping import Array, PRNGKeyArray

# A spread of zero has no density. This one changes no variance beyond rounding.
_LEAST_CV = 1e-8
# Below this the series of `_gamma_logarithm` has all digits, and Newton's method would lose some.
_SERIES_BELOW = 1e-3


class Fixed(NamedTuple):
    """One value, where a draw could stand."""

    mean: Any

    @property
    def variance(self) -> Any:
        return 0 * self.mean

    @property
    def third_cumulant(self) -> Any:
        return 0 * self.mean

    @property
    def valid(self) -> Any:
        return abs(self.mean) < jnp.inf

    def sample(self, key: PRNGKeyArray) -> Array:
        return jnp.asarray(self.mean, float)

    def log_mass(self, n: Any) -> Array:
        return jnp.where(n == self.mean, 0.0, -jnp.inf)


class Geometric(NamedTuple):
    """On 0, 1, 2, ..."""

    mean: Any

    @property
    def variance(self) -> Any:
        return self.mean * (1 + self.mean)

    @property
    def third_cumulant(self) -> Any:
        return self.variance * (1 + 2 * self.mean)

    @property
    def valid(self) -> Any:
        return _is_size(self.mean)

    def sample(self, key: PRNGKeyArray) -> Array:
        return jnp.floor(jax.random.exponential(key) / jnp.log1p(1 / jnp.asarray(self.mean)))

    def log_mass(self, n: Any) -> Array:
        return _times_log(n, self.mean) - (n + 1) * jnp.log1p(self.mean)


class Poisson(NamedTuple):
    mean: Any

    @property
    def variance(self) -> Any:
        return self.mean

    @property
    def third_cumulant(self) -> Any:
        return self.mean

    @property
    def valid(self) -> Any:
        return _is_size(self.mean)

    def sample(self, key: PRNGKeyArray) -> Array:
        return jax.random.poisson(key, self.mean).astype(float)

    def log_mass(self, n: Any) -> Array:
        return _times_log(n, self.mean) - self.mean - special.gammaln(n + 1.0)


class Binomial(NamedTuple):
    """How many of `n` molecules are kept, each with the chance `p`."""

    n: Any
    p: Any

    @property
    def mean(self) -> Any:
        return self.n * self.p

    @property
    def variance(self) -> Any:
        return self.n * self.p * (1 - self.p)

    @property
    def third_cumulant(self) -> Any:
        return self.variance * (1 - 2 * self.p)

    @property
    def valid(self) -> Any:
        return _is_size(self.n) & (self.p >= 0) & (self.p <= 1)

    def sample(self, key: PRNGKeyArray) -> Array:
        return jax.random.binomial(key, self.n, self.p, dtype=float)

    def log_mass(self, n: Any) -> Array:
        others = jnp.maximum(self.n - n, 0.0)
        ways = special.gammaln(self.n + 1.0) - special.gammaln(n + 1.0)
        chance = _times_log(n, self.p) + _times_log(others, 1 - self.p)
        return jnp.where(n <= self.n, ways - special.gammaln(others + 1) + chance, -jnp.inf)


class Gamma(NamedTuple):
    """With a whole shape, 1 / cv², it is the time through so many equal stages."""

    mean: Any
    cv: Any

    @property
    def variance(self) -> Any:
        return (self.mean * self.cv) ** 2

    @property
    def valid(self) -> Any:
        return _is_size(self.mean) & _is_size(self.cv)

    @property
    def shape(self) -> Array:
        return jnp.maximum(self.cv, _LEAST_CV) ** -2

    def sample(self, key: PRNGKeyArray) -> Array:
        return self.mean * jax.random.gamma(key, self.shape) / self.shape

    def log_density(self, x: Any) -> Array:
        return stats.gamma.logpdf(x, self.shape, scale=self.mean / self.shape)

    def survival(self, x: Any) -> Array:
        return special.gammaincc(self.shape, self.shape * x / self.mean)

    def at_score(self, z: Any) -> tuple[Array, Array]:
        """The value whose deviance is z², and its density over the normal's, up to a factor."""
        w = z / jnp.sqrt(self.shape)
        logarithm, slope = _gamma_logarithm(w)
        return self.mean * jnp.exp(logarithm), slope


class LogNormal(NamedTuple):
    mean: Any
    cv: Any

    @property
    def variance(self) -> Any:
        return (self.mean * self.cv) ** 2

    @property
    def valid(self) -> Any:
        return _is_size(self.mean) & _is_size(self.cv)

    @property
    def sigma(self) -> Array:
        """The standard deviation of the logarithm."""
        return jnp.sqrt(jnp.log1p(jnp.maximum(self.cv, _LEAST_CV) ** 2))

    def sample(self, key: PRNGKeyArray) -> Array:
        return self.at_score(jax.random.normal(key))[0]

    def log_density(self, x: Any) -> Array:
        return stats.norm.logpdf(self._score(x)) - jnp.log(x * self.sigma)

    def survival(self, x: Any) -> Array:
        positive = x > 0
        return jnp.where(positive, special.ndtr(-self._score(jnp.where(positive, x, 1.0))), 1.0)

    def at_score(self, z: Any) -> tuple[Array, Array]:
        return self.mean * jnp.exp(self.sigma * (z - self.sigma / 2)), jnp.ones_like(z)

    def _score(self, x: Any) -> Array:
        return jnp.log(x / self.mean) / self.sigma + self.sigma / 2


class Normal(NamedTuple):
    mean: Any
    sd: Any

    @property
    def variance(self) -> Any:
        return self.sd**2

    @property
    def valid(self) -> Any:
        return (abs(self.mean) < jnp.inf) & _is_size(self.sd)

    def sample(self, key: PRNGKeyArray) -> Array:
        return self.at_score(jax.random.normal(key))[0]

    def log_density(self, x: Any) -> Array:
        return stats.norm.logpdf(x, self.mean, self.sd)

    def survival(self, x: Any) -> Array:
        return special.ndtr((self.mean - x) / self.sd)

    def at_score(self, z: Any) -> tuple[Array, Array]:
        return self.mean + self.sd * z, jnp.ones_like(z)


class Uniform(NamedTuple):
    low: Any
    high: Any

    @property
    def mean(self) -> Any:
        return (self.low + self.high) / 2

    @property
    def variance(self) -> Any:
        return (self.high - self.low) ** 2 / 12

    @property
    def valid(self) -> Any:
        return _is_size(self.high - self.low)

    def sample(self, key: PRNGKeyArray) -> Array:
        return self.at_share(jax.random.uniform(key))

    def log_density(self, x: Any) -> Array:
        return stats.uniform.logpdf(x, self.low, self.high - self.low)

    def survival(self, x: Any) -> Array:
        return jnp.clip((self.high - x) / (self.high - self.low), 0.0, 1.0)

    def at_score(self, z: Any) -> tuple[Array, Array]:
        return self.at_share(special.ndtr(z)), jnp.ones_like(z)

    def at_share(self, share: Any) -> Array:
        """The value that this share of draws is below."""
        return self.low + (self.high - self.low) * jnp.asarray(share)


Count: TypeAlias = Geometric | Poisson | Binomial
Continuous: TypeAlias = Gamma | LogNormal | Normal | Uniform
Source: TypeAlias = Fixed | Count | Continuous

# By the names that a model calls them.
COUNTS: dict[str, type[Count]] = {"geometric": Geometric, "poisson": Poisson, "binomial": Binomial}
DRAWS: dict[str, type[Count | Continuous]] = COUNTS | {
    "gamma": Gamma,
    "lognormal": LogNormal,
    "normal": Normal,
    "uniform": Uniform,
}


def _is_size(x: Any) -> Any:
    return (x >= 0) & (x < jnp.inf)


def _times_log(n: Any, x: Any) -> Array:
    """n log x, which is 0 where n is, in its derivative too."""
    return n * jnp.log(jnp.where(n == 0, 1.0, x))


def _gamma_logarithm(w: Array) -> tuple[Array, Array]:
    """The y of the sign of w with exp(y) - 1 - y = w² / 2, and dy/dw."""
    small = jnp.abs(w) < _SERIES_BELOW
    v = jnp.where(small, 1.0, w)

    def improve(_: int, y: Array) -> Array:
        return y - (jnp.expm1(y) - y - v**2 / 2) / jnp.expm1(y)

    # Both starts lie beyond the root of a convex function, from where Newton's method cannot fail.
    y = lax.fori_loop(
        0, 6, improve, jnp.where(v > 0, jnp.log1p(jnp.abs(v) + v**2 / 2), v - v**2 / 2)
    )
    series = w * (1 - w / 6 + w**2 / 36 - w**3 / 270), 1 - w / 3 + w**2 / 12 - 2 * w**3 / 135
    return jnp.where(small, series[0], y), jnp.where(small, series[1], v / jnp.expm1(y))
