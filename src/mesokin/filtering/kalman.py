"""The extended and unscented Kalman filters, and their Rauch-Tung-Striebel smoother."""

import abc
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.filtering.filter import Filter, Record, standardised, with_copy
from mesokin.filtering.rows import Row
from mesokin.filtering.stepping import Stepper
from mesokin.filtering.system import Point, System
from mesokin.network.named import as_names
from mesokin.numerics import gaussian
from mesokin.numerics.gaussian import Affine, Gaussian
from mesokin.numerics.linalg import congruence


class Visited(NamedTuple):
    """The mean at the two ends of a row, before its data, which tell its timescales."""

    first: Float[Array, "*rows size"]
    last: Float[Array, "*rows size"]


@dataclasses.dataclass(frozen=True)
class GaussianFilter(Filter):
    """A filter whose belief is one Gaussian. Its kinds differ in how they linearise."""

    @abc.abstractmethod
    def transition(
        self, system: System, stepper: Stepper, x: Gaussian, t: Array, h: Array
    ) -> Affine:
        """Over one sub-step."""

    @abc.abstractmethod
    def reading(self, system: System, x: Gaussian, row: Row) -> Affine:
        """From the state to the data."""

    def begin(self, system: System, stepper: Stepper, key: PRNGKeyArray, earlier: Any) -> Gaussian:
        theta = system.prior() if earlier is None else earlier.part(slice(system.states, None))
        return system.initial(theta)

    def advance(
        self, system: System, stepper: Stepper, belief: Any, rows: Row, key: PRNGKeyArray, lag: bool
    ) -> tuple[Gaussian, Record]:
        return lax.scan(functools.partial(self._step, system, stepper, lag), belief, rows)

    def _step(
        self, system: System, stepper: Stepper, lag: bool, belief: Gaussian, row: Row
    ) -> tuple[Gaussian, Record]:
        own = slice(system.size)

        def substep(x: Gaussian, _: Array, t: Array, h: Array) -> Gaussian:
            return gaussian.propagate(x, self.transition(system, stepper, x.part(own), t, h))

        prior = stepper.cross(row, substep, with_copy(belief) if lag else belief)
        prior = system.settle(prior, row.end)
        y, present = system.measured(row)
        reading = self.reading(system, prior.part(own), row)
        posterior, density, forecast = gaussian.observe(prior, reading, y, present)
        return posterior.part(own), Record(
            log_likelihood=density + system.log_weight(prior.mean[own], row),
            filtered=system.read(posterior, row),
            predicted=system.read(prior, row),
            residuals=standardised(y, forecast.mean, jnp.diag(forecast.covariance), row),
            extra=Visited(belief.mean, prior.mean[own]),
            history=posterior if lag else None,
        )

    def smooth(self, system: System, history: Gaussian, rows: Row) -> tuple[Array, Array]:
        def back(later: Gaussian, joint: Gaussian) -> tuple[Gaussian, Gaussian]:
            return step_back(gaussian.backward(joint), later), later

        last = jax.tree.map(lambda x: x[-1], history).part(slice(system.size))
        return jax.vmap(system.read)(lax.scan(back, last, history, reverse=True)[1], rows)


def step_back(kernel: Affine, later: Gaussian) -> Gaussian:
    """The earlier state, given the `later` one and the result of `gaussian.backward`."""
    covariance = kernel.noise + congruence(kernel.slope, later.covariance)
    return Gaussian(kernel.mean + kernel.slope @ later.mean, covariance)


def linear_reading(system: System, z: Point, row: Row, reference: Point | None = None) -> Affine:
    """The data as a function of the state near `z`, with slope and noise from any `reference`."""
    at = z if reference is None else reference
    slope, variance = jax.jacfwd(system.expected, has_aux=True)(at, row)
    return Affine(system.expected(z, row)[0], slope, jnp.diag(variance))


@dataclasses.dataclass(frozen=True)
class EKF(GaussianFilter):
    """The extended Kalman filter. With Langevin noise, it is the LNA restarted at each time.

    Args:
        fast: Species to hold at their quasi-steady state, which makes it the slow-scale LNA.
    """

    fast: Iterable[str] | str = ()

    title: ClassVar[str] = "Extended Kalman filter"

    def __post_init__(self) -> None:
        object.__setattr__(self, "fast", as_names(self.fast))

    @property
    def fast_species(self) -> tuple[str, ...]:
        return tuple(self.fast)

    def transition(
        self, system: System, stepper: Stepper, x: Gaussian, t: Array, h: Array
    ) -> Affine:
        return stepper.transition(system, x.mean, t, h)

    def reading(self, system: System, x: Gaussian, row: Row) -> Affine:
        return linear_reading(system, x.mean, row)


@dataclasses.dataclass(frozen=True)
class UKF(GaussianFilter):
    """The unscented Kalman filter, which sees the curvature of rates and observables."""

    title: ClassVar[str] = "Unscented Kalman filter"

    def transition(
        self, system: System, stepper: Stepper, x: Gaussian, t: Array, h: Array
    ) -> Affine:
        def image(z: Point) -> tuple[Array, Array]:
            mean, _, noise = stepper.transition(system, z, t, h)
            return mean, noise

        return gaussian.unscented(image, x)

    def reading(self, system: System, x: Gaussian, row: Row) -> Affine:
        def image(z: Point) -> tuple[Array, Array]:
            mean, variance = system.expected(z, row)
            # A point where a log-normal signal is not positive has no image.
            undefined = jnp.where(jnp.isfinite(system.log_weight(z, row)), 0.0, jnp.nan)
            return mean + undefined, jnp.diag(variance)

        return gaussian.unscented(image, x)
