"""What a filter gives the forward pass that runs it."""

import abc
import dataclasses
import enum
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mesokin.filtering.individuals import DataRow, Individual
from mesokin.filtering.loops import Packed
from mesokin.filtering.priors import bounds_of
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.split import Split
from mesokin.filtering.system import System
from mesokin.noise.stepping import FixedSteps
from mesokin.numerics.gaussian import Gaussian


class Keep(enum.Enum):
    """What a forward pass is to record. Each has all of those before it."""

    LIKELIHOOD = enum.auto()
    MOMENTS = enum.auto()
    HISTORY = enum.auto()


class Record(NamedTuple):
    """What a filter reports of one row. Moments are pairs of means and variances.

    Attributes:
        filtered: The moments that `System.read` gives, after the row's data.
        predicted: The same before them.
        residuals: The data less their prediction, in standard deviations.
        ess: A particle filter's effective sample size.
        innovations: A Kalman filter's `deviates` and `log_sds`, as `gaussian.observe` gives them.
        visited: A Kalman filter's mean at both ends of the row, which tells its timescales.
        history: What the smoother needs, if it is to run.
        status: That of a particle filter's simulator.
    """

    log_likelihood: Float[Array, ""]
    filtered: Any = None
    predicted: Any = None
    residuals: Any = None
    ess: Any = None
    innovations: Any = None
    visited: Any = None
    history: Any = None
    status: Any = None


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
    def plan(self, problem: FilterProblem) -> "FilterPlan":
        """How it will go about a problem."""

    def effective_sizes(self, records: Record) -> Array | None:
        """Of its particles at each row, if it has any."""
        return None

    @property
    def fewest_particles(self) -> float:
        """The effective size below which its particles have collapsed."""
        return 0.0

    @abc.abstractmethod
    def begin(self, system: System, key: PRNGKeyArray, earlier: Any) -> Any:
        """The belief at t = 0. The estimated parameters continue from an `earlier` one, if any."""

    @abc.abstractmethod
    def take_in(
        self, system: System, belief: Any, rows: DataRow, key: PRNGKeyArray, keep: Keep
    ) -> tuple[Any, Record | Packed]:
        """Cross a block of rows and take in their data."""

    @abc.abstractmethod
    def smooth(self, system: System, history: Any, rows: DataRow) -> tuple[Array, Array]:
        """The moments that `System.read` gives at each row, in the light of the later ones."""


class FilterPlan(NamedTuple):
    """The choices that shape a forward pass. `split` and `rough` are as in `System`.

    Attributes:
        curved: The species in which noise meets curvature, whose timescales sub-steps must resolve.
    """

    method: Filter
    split: Split
    curved: tuple[str, ...] = ()
    rough: bool = False
    keep: Keep = Keep.MOMENTS

    def system(self, problem: FilterProblem, steps: FixedSteps, individual: Individual) -> System:
        sde = problem.sde(individual.ts, individual.columns, self.method.fast_species)
        bounds = tuple(map(bounds_of, problem.priors))
        carried = problem.carried if self.method.exact else ()
        return System(
            problem, sde, individual.schedule, steps, bounds, self.split, carried, self.rough
        )


def with_copy(x: Gaussian) -> Gaussian:
    """The state twice over. The copy stays behind and so learns what later data say of it."""
    return Gaussian(jnp.tile(x.mean, 2), jnp.tile(x.covariance, (2, 2)))


def standardised(y: Array, mean: Array, variance: Array, row: DataRow) -> Array:
    """Residuals: NaN where there is no measurement, and 0 where there was no doubt."""
    residuals = (y - mean) / jnp.sqrt(jnp.where(variance <= 0, jnp.inf, variance))
    return jnp.where(row.present, residuals, jnp.nan)
