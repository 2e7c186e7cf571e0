"""What a filter gives the sweep that runs it."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.filtering.rows import Row
from mesokin.filtering.stepping import Stepper
from mesokin.filtering.system import System
from mesokin.numerics.gaussian import Gaussian


class Record(NamedTuple):
    """What a filter reports of one row. Moments are pairs of means and variances.

    Attributes:
        filtered: The moments that `System.read` gives, after the row's data.
        predicted: The same before them.
        residuals: The data less their prediction, in standard deviations.
        extra: The effective sample size of a particle filter, or a Gaussian filter's states.
        history: What the smoother needs, if it is to run.
    """

    log_likelihood: Float[Array, ""]
    filtered: tuple[Array, Array]
    predicted: tuple[Array, Array]
    residuals: Float[Array, " observables"]
    extra: Any
    history: Any = None


@dataclasses.dataclass(frozen=True)
class Filter(abc.ABC):
    """A way to carry a belief about the state from row to row.

    Attributes:
        random: Whether it draws particles, and so needs a key and gives a noisy likelihood.
        exact: Whether it follows the jump process itself, in whole molecules.
    """

    title: ClassVar[str]
    random: ClassVar[bool] = False
    exact: ClassVar[bool] = False

    @property
    def fast_species(self) -> tuple[str, ...]:
        """Those that it holds at their quasi-steady state."""
        return ()

    @abc.abstractmethod
    def begin(self, system: System, stepper: Stepper, key: PRNGKeyArray, earlier: Any) -> Any:
        """The belief at t = 0. The estimated parameters continue from an `earlier` one, if any."""

    @abc.abstractmethod
    def advance(
        self, system: System, stepper: Stepper, belief: Any, rows: Row, key: PRNGKeyArray, lag: bool
    ) -> tuple[Any, Record]:
        """Cross a block of rows and take in their data. With `lag`, keep the history."""

    @abc.abstractmethod
    def smooth(self, system: System, history: Any, rows: Row) -> tuple[Array, Array]:
        """The moments that `System.read` gives at each row, in the light of the later ones."""


def with_copy(x: Gaussian) -> Gaussian:
    """The state twice over. The copy stays behind and so learns what later data say of it."""
    return Gaussian(jnp.tile(x.mean, 2), jnp.tile(x.covariance, (2, 2)))


def standardised(y: Array, mean: Array, variance: Array, row: Row) -> Array:
    """Residuals: NaN where there is no measurement, and 0 where there was no doubt."""
    residuals = (y - mean) / jnp.sqrt(jnp.where(variance <= 0, jnp.inf, variance))
    return jnp.where(row.present, residuals, jnp.nan)
