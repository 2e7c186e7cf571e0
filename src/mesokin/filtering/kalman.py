"""The extended and unscented Kalman filters, and their Rauch-Tung-Striebel smoother."""

import abc
import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from mesokin.filtering.filter import Filter, FilterPlan, Keep, Record, standardised, with_copy
from mesokin.filtering.individuals import DataRow
from mesokin.filtering.loops import Packed, scan_needed
from mesokin.filtering.problem import FilterProblem
from mesokin.filtering.split import Split, find_split
from mesokin.filtering.system import Point, System
from mesokin.network.named import as_names
from mesokin.noise.transition import GaussianTransition
from mesokin.numerics import gaussian
from mesokin.numerics.gaussian import Affine, Gaussian
from mesokin.process.method import travel


@dataclasses.dataclass(frozen=True)
class KalmanFilter(Filter):
    """A filter whose belief is one Gaussian. Its kinds differ in how they linearise."""

    @abc.abstractmethod
    def transition(self, system: System) -> GaussianTransition:
        """What carries the belief from row to row."""

    @abc.abstractmethod
    def reading(self, system: System, x: Gaussian, row: DataRow) -> Affine:
        """From the state to the data."""

    def plan(self, problem: FilterProblem) -> FilterPlan:
        # It samples nothing, and holds each parameter as its logarithm.
        return FilterPlan(self, Split((), problem.states))

    def begin(self, system: System, key: PRNGKeyArray, earlier: Any) -> Gaussian:
        theta = system.prior() if earlier is None else earlier.part(slice(system.states, None))
        return system.initial(theta)

    def take_in(
        self, system: System, belief: Any, rows: DataRow, key: PRNGKeyArray, keep: Keep
    ) -> tuple[Gaussian, Record | Packed]:
        own, smooth = slice(system.size), keep == Keep.HISTORY

        def step(belief: Gaussian, row: DataRow) -> tuple[Gaussian, Record | Packed]:
            earlier = with_copy(belief) if smooth else belief
            prior = travel(self.transition(system), earlier, row.leg)
            posterior, record = update(prior, row)
            if keep != Keep.LIKELIHOOD:
                record = record._replace(visited=jnp.stack([belief.mean, prior.mean[own]]))
            record = record._replace(history=posterior if smooth else None)
            return posterior.part(own), record if system.steps.reversible else Packed.of(record)

        def update(prior: Gaussian, row: DataRow) -> tuple[Gaussian, Record]:
            (y, present), before = system.measured(row), prior.part(own)
            seen = gaussian.observe(prior, self.reading(system, before, row), y, present)
            record = Record(
                log_likelihood=seen.log_density + system.log_weight(before.mean, row),
                innovations=(seen.deviates, seen.log_sds),
            )
            if keep == Keep.LIKELIHOOD:
                return seen.posterior, record
            both = jax.tree.map(lambda *x: jnp.stack(x), before, seen.posterior.part(own))
            mean, variance = jax.vmap(system.read, (0, None))(both, row)
            forecast = seen.forecast.mean, gaussian.diagonal(seen.forecast.covariance)
            return seen.posterior, record._replace(
                predicted=(mean[0], variance[0]),
                filtered=(mean[1], variance[1]),
                residuals=standardised(y, *forecast, row),
            )

        return scan_needed(system.steps, step, belief, rows, rows.spare)

    def smooth(self, system: System, history: Gaussian, rows: DataRow) -> tuple[Array, Array]:
        def back(later: Gaussian, joint: Gaussian) -> tuple[Gaussian, Gaussian]:
            return gaussian.step_back(gaussian.backward(joint), later), later

        last = jax.tree.map(lambda x: x[-1], history).part(slice(system.size))
        return jax.vmap(system.read)(lax.scan(back, last, history, reverse=True)[1], rows)


@dataclasses.dataclass(frozen=True)
class EKF(KalmanFilter):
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

    def transition(self, system: System) -> GaussianTransition:
        return system.transition

    def reading(self, system: System, x: Gaussian, row: DataRow) -> Affine:
        return system.reading(x.mean, row)


def is_own_pilot(plan: FilterPlan) -> bool:
    """Whether the filter is an EKF."""
    return plan.method == EKF(plan.method.fast_species)


def pilot_of(plan: FilterPlan, problem: FilterProblem) -> FilterPlan:
    """The EKF that stands in for this filter."""
    if is_own_pilot(plan):
        return plan
    rough = any(channel.noise != "normal" for channel in problem.observation.channels)
    return EKF().plan(problem)._replace(rough=rough)


@dataclasses.dataclass(frozen=True)
class UKF(KalmanFilter):
    """The unscented Kalman filter, which sees the curvature of rates and observables."""

    title: ClassVar[str] = "Unscented Kalman filter"

    def plan(self, problem: FilterProblem) -> FilterPlan:
        curved = find_split(problem.model, problem.observation).sampled
        return super().plan(problem)._replace(curved=curved)

    def transition(self, system: System) -> GaussianTransition:
        return system.transition._replace(approximate=gaussian.unscented)

    def reading(self, system: System, x: Gaussian, row: DataRow) -> Affine:
        def local(z: Point) -> Affine:
            mean, variance = system.expected(z, row)
            # A point where a log-normal signal is not positive has no image.
            undefined = jnp.where(jnp.isfinite(system.log_weight(z, row)), 0.0, jnp.nan)
            return Affine(mean + undefined, jnp.zeros((len(mean), 0)), jnp.diag(variance))

        return gaussian.unscented(local, x)
