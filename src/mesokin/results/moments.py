"""The measures of noise that follow from a mean and a variance, and their standard errors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from mesokin.network.named import ByName, Named
from mesokin.results.units import Convertible, scaled


class Errors(NamedTuple):
    """The standard error of each statistic of a sample."""

    mean: Named
    variance: Named
    fano: Named
    cv: Named


class Moments(Convertible, ByName):
    """For a result that has `mean`, `variance` and `units`. Indexing it gives the mean."""

    @property
    def _by_name(self) -> Named:
        return self.mean

    @property
    def mean(self) -> Named:
        raise NotImplementedError

    @property
    def variance(self) -> Named:
        raise NotImplementedError

    @property
    def sd(self) -> Named:
        """The standard deviation."""
        return root(self.variance)

    @property
    def fano(self) -> Named:
        """The variance of the molecule count over its mean: 1 for a Poisson distribution."""
        return self._over_mean(scaled(self.variance, self.units.factors("molecules")))

    @property
    def cv(self) -> Named:
        """The standard deviation over the mean."""
        return self._over_mean(self.sd)

    def _over_mean(self, values: Named) -> Named:
        return values.like(ratio(values.array, self.mean.select(values.names).array))

    def _errors(self, of_mean: Array, of_variance: Array, between: Array) -> Errors:
        """By the delta method, from the sampling (co)variances of the mean and the variance."""
        mean, variance = self.mean.array, self.variance.array

        def relative(power: float) -> Array:
            square = (
                power**2 * ratio(of_variance, variance**2, 0.0)
                - 2 * power * ratio(between, mean * variance, 0.0)
                + ratio(of_mean, mean**2)
            )
            return jnp.sqrt(jnp.maximum(square, 0.0))

        spreads = (jnp.sqrt(jnp.maximum(x, 0.0)) for x in (of_mean, of_variance))
        fano = self._over_mean(scaled(self.variance, self.units.molecules))
        ratios = jnp.abs(fano.array) * relative(1.0), jnp.abs(self.cv.array) * relative(0.5)
        return Errors(*map(self.mean.like, (*spreads, *ratios)))


def bessel(n: Any) -> Any:
    """The factor that makes the variance of a sample of `n` unbiased."""
    return jnp.nan if isinstance(n, int) and n <= 1 else n / (n - 1)


def weighted_errors(variance: Array, heavy: Sequence[Array], runs: Array) -> tuple[Array, ...]:
    """The sampling (co)variances of a weighted mean and variance, for `Moments._errors`.

    Args:
        heavy: The first four moments about the weighted mean, under the squares of the weights.
        runs: The effective number.
    """
    m1, m2, m3, m4 = heavy
    terms = (m2, m4 - 2 * variance * m2 + variance**2, m3 - variance * m1)
    return tuple(x / (runs - 1) for x in terms)


def root(variance: Named) -> Named:
    """The square root, with a derivative of 0 at zero, where a sharp start puts every variance."""
    zero = variance.array == 0
    return variance.like(jnp.sqrt(jnp.where(zero, 1.0, variance.array)) * ~zero)


def ratio(top: Array, bottom: Array, undefined: float = jnp.nan) -> Array:
    """`top / bottom`, where a zero below spoils neither the other entries nor their gradients."""
    zero = bottom == 0
    return top / jnp.where(zero, 1.0, bottom) * ~zero + jnp.where(zero, undefined, 0.0)
