"""The distribution of a delay, in the forms that integrals over the past and spectra need."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Complex, Float

from mesokin.network.draws import source_of
from mesokin.network.kinetics import Kinetics
from mesokin.numerics.distributions import Gamma, LogNormal, Normal, Source, Uniform

# Neither no delay nor no spread has a density. These change no result beyond rounding.
_SHORTEST, _LEAST_CV = 1e-20, 1e-6
# The ends of the panels of a quadrature, as standard normal scores. Beyond them lies 6e-14.
_SCORES = np.linspace(-7.5, 7.5, 31)
_POINTS_PER_PANEL = 5
# A quadrature must give the mean delay to this share.
_TOLERANCE = 1e-6
# Below this CV a drawn delay makes a spectrum oscillate, as a fixed one does.
_SHARP = 0.1

Rule = tuple[Float[Array, "*nodes"], Float[Array, "*nodes"]]


class Kernel(eqx.Module):
    """The distribution of one step's delay."""

    mean: Float[Array, ""]

    # How many derivatives smoother a kink comes out, or None if it is smoothed away.
    smoothing: ClassVar[int | None] = None

    @property
    def valid(self) -> Bool[Array, ""]:
        """Whether the quadrature holds, which it cannot for a normal delay that can be negative."""
        delays, weights = self.rule()
        return jnp.abs(jnp.sum(weights * delays) / self.mean - 1) <= _TOLERANCE

    @property
    @abc.abstractmethod
    def lags(self) -> list[Array]:
        """How long after a jump in the starts the completions jump or bend."""

    @abc.abstractmethod
    def rule(self) -> Rule:
        """Delays and their weights."""

    @property
    def periods(self) -> list[Array]:
        """The τ of each factor exp(-sτ) that keeps the `transform` oscillating."""
        return self.lags

    @abc.abstractmethod
    def transform(self, s: Complex[Array, ""], turns: Any) -> Complex[Array, ""]:
        """E exp(-s delay) in the upper right quadrant, with the factor of each period turned."""


class FixedKernel(Kernel):
    """All steps take the same time."""

    smoothing: ClassVar[int | None] = 1

    @property
    def lags(self) -> list[Array]:
        return [self.mean]

    def rule(self) -> Rule:
        return self.mean[None], jnp.ones(1)

    def transform(self, s: Complex[Array, ""], turns: Any) -> Complex[Array, ""]:
        return jnp.exp(-s * self.mean) * turns[0]


class DrawnKernel(Kernel):
    """A density, cut into panels on which it is smooth in a coordinate x of the delay.

    Attributes:
        edges: The ends of the panels, in x.
        total: What the `density` sums to.
    """

    cv: Float[Array, ""]
    edges: Float[Array, " panels+1"]
    total: Float[Array, ""]

    @classmethod
    def of(cls, mean: Array, cv: Array) -> Self:
        kernel = cls(mean, _at_least(cv, _LEAST_CV), jnp.zeros(0), jnp.ones(()))
        kernel = dataclasses.replace(kernel, edges=lax.stop_gradient(kernel._edges()))
        return dataclasses.replace(kernel, total=kernel.rule()[1].sum())

    @abc.abstractmethod
    def _edges(self) -> Array: ...

    @abc.abstractmethod
    def _density(self, x: Array) -> Array: ...

    def delay_at(self, x: Array) -> Array:
        return self.mean * jnp.exp(x)

    def _coordinate(self, delay: Array) -> Array:
        return jnp.log(jnp.maximum(delay / self.mean, 1e-290))

    @property
    def lags(self) -> list[Array]:
        return [self.delay_at(self.edges[0])]

    @property
    def periods(self) -> list[Array]:
        return [jnp.where(self.cv < _SHARP, self.mean, 0.0)]

    def rule(self) -> Rule:
        return self._between(self.edges[:-1], self.edges[1:])

    def part(self, shortest: Array, longest: Array, panel: tuple[Array, Array]) -> Rule:
        """The rule for the delays in this range that lie between two `edges`."""
        return self._between(*(jnp.clip(self._coordinate(u), *panel) for u in (shortest, longest)))

    def _between(self, low: Array, high: Array) -> Rule:
        points, weights = gauss_legendre(_POINTS_PER_PANEL)
        width = (high - low)[..., None]
        x = low[..., None] + width * points
        return self.delay_at(x), width * weights * self._density(x) / self.total


class _Gamma(DrawnKernel):
    def _edges(self) -> Array:
        ratios = Gamma(1.0, self.cv).at_score(jnp.asarray(_SCORES))[0]
        return jnp.log(jnp.maximum(ratios, 1e-250))

    def _density(self, x: Array) -> Array:
        return jnp.exp((x - jnp.expm1(x)) / self.cv**2)

    def transform(self, s: Complex[Array, ""], turns: Any) -> Complex[Array, ""]:
        z = s * self.mean * self.cv**2
        log_modulus = jnp.log1p(z.real * (2 + z.real) + z.imag**2) / 2
        return (
            jnp.exp(-(log_modulus + 1j * jnp.arctan(z.imag / (1 + z.real))) / self.cv**2) * turns[0]
        )


class _LogNormal(DrawnKernel):
    @property
    def _sigma(self) -> Array:
        return jnp.sqrt(jnp.log1p(self.cv**2))

    def _edges(self) -> Array:
        return self._sigma * (_SCORES - self._sigma / 2)

    def _density(self, x: Array) -> Array:
        return jnp.exp(-((x / self._sigma + self._sigma / 2) ** 2) / 2)

    def transform(self, s: Complex[Array, ""], turns: Any) -> Complex[Array, ""]:
        # Below the real axis the integrand decays where it would oscillate.
        scores = np.linspace(-9, 9, 91) - 1j * lax.stop_gradient(jnp.minimum(2, 1 / self._sigma))
        delays = self.delay_at(self._sigma * (scores - self._sigma / 2))
        weights = jnp.exp(-(scores**2) / 2)
        return jnp.sum(weights * jnp.exp(-s * delays)) / weights.sum() * turns[0]


class _Normal(DrawnKernel):
    def _edges(self) -> Array:
        return jnp.maximum(_SCORES, -1 / self.cv)

    def _density(self, x: Array) -> Array:
        return jnp.exp(-(x**2) / 2)

    def delay_at(self, x: Array) -> Array:
        return self.mean * (1 + self.cv * x)

    def _coordinate(self, delay: Array) -> Array:
        return (delay / self.mean - 1) / self.cv

    def transform(self, s: Complex[Array, ""], turns: Any) -> Complex[Array, ""]:
        # Where the decay is so fast that the negative tail would count, nothing survives.
        z, limit = s * self.mean, self.cv**-2
        z = jnp.where(z.real < limit, z, limit + 1j * z.imag)
        return jnp.exp(-z + (z * self.cv) ** 2 / 2) * turns[0]


class _Uniform(_Normal):
    smoothing: ClassVar[int | None] = 2

    def _edges(self) -> Array:
        return jnp.linspace(-(3**0.5), 3**0.5, 9)

    def _density(self, x: Array) -> Array:
        return jnp.ones_like(x)

    @property
    def lags(self) -> list[Array]:
        return [self.delay_at(self.edges[0]), self.delay_at(self.edges[-1])]

    @property
    def periods(self) -> list[Array]:
        low, high = self.lags
        return [jnp.maximum(low, 0.0), high - low]

    def transform(self, s: Complex[Array, ""], turns: Any) -> Complex[Array, ""]:
        low, width = self.lags[0], self.periods[1]
        z = s * width
        spread = mean_decay(z) + (1 - turns[1]) * jnp.exp(-z) / jnp.where(z == 0, 1.0, z)
        return jnp.exp(-s * low) * turns[0] * spread


def kernels_of(kinetics: Kinetics) -> tuple[Kernel, ...]:
    """One for each of the structure's `steps`."""
    scope = kinetics.scope(kinetics.at_start)
    return tuple(_kernel(source_of(x.after, scope)) for x in kinetics.structure.steps.values())


def all_hold(kernels: tuple[Kernel, ...]) -> Bool[Array, ""]:
    return jnp.stack([kernel.valid for kernel in kernels]).all()


def _kernel(source: Source) -> Kernel:
    mean = _at_least(source.mean, _SHORTEST)
    match source:
        case Gamma(_, cv):
            return _Gamma.of(mean, cv)
        case LogNormal(_, cv):
            return _LogNormal.of(mean, cv)
        case Normal(_, sd):
            return _Normal.of(mean, sd / mean)
        case Uniform(low, high):
            return _Uniform.of(mean, (high - low) / (12**0.5 * mean))
    return FixedKernel(mean)


def _at_least(value: ArrayLike, floor: float) -> Array:
    """Below the floor, the derivative is that at the floor."""
    value = jnp.asarray(value, float)
    return jnp.where(value < floor, floor + (value - lax.stop_gradient(value)), value)


def mean_decay(z: Array) -> Array:
    """(1 - exp(-z)) / z, with all its digits near 0."""
    small = jnp.abs(z) < 1e-2
    x, large = jnp.where(small, z, 0.0), jnp.where(small, 1.0, z)
    series = 1 - x / 2 * (1 - x / 3 * (1 - x / 4 * (1 - x / 5 * (1 - x / 6 * (1 - x / 7)))))
    return jnp.where(small, series, (1 - jnp.exp(-large)) / large)


def outcomes(rule: Rule, hazard: Array) -> tuple[Array, Array]:
    """For steps that are cut off at this rate: the share that is completed, and the mean wait."""
    delays, weights = rule
    waits = delays * mean_decay(hazard * delays)
    return jnp.sum(weights * jnp.exp(-hazard * delays)), jnp.sum(weights * waits)


@functools.cache
def gauss_legendre(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights on the interval from 0 to 1."""
    points, weights = np.polynomial.legendre.leggauss(count)
    return (points + 1) / 2, weights / 2
