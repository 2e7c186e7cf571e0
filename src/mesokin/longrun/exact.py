"""The stationary master equation, where it is cheap, in place of runs that cannot be trusted."""

import dataclasses
from typing import Self

import equinox as eqx
from jaxtyping import Array, Float

from mesokin.errors import SolveError
from mesokin.master.equation import solve_parts
from mesokin.master.posing import pose
from mesokin.master.result import Distribution
from mesokin.master.task import Goal
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.subsystem import non_accumulating
from mesokin.process.arguments import Sampling
from mesokin.process.starts import Sample
from mesokin.results.curves import SampleSpectrum
from mesokin.results.moments import Errors
from mesokin.results.stationary import Stationary
from mesokin.results.units import Units

# A few seconds for each solve.
_MOST_STATES, _MOST_WORK = 200_000, 1e10


def solve_if_cheap(
    net: Network, effort: float = 1.0, sampling: Sampling | None = None
) -> Distribution:
    """`master_equation(net)`, or a `TooLargeError` if that would take long."""
    goal = Goal(1e-8, most_states=int(effort * _MOST_STATES), most_work=effort * _MOST_WORK)
    return solve_parts(
        [pose(net, None, None, None, non_accumulating(net.structure), sampling)], goal
    )


class ExactStationary(Stationary):
    """Stationary statistics that come from the master equation, so their `stderr` is 0.

    Attributes:
        exact: The whole distribution.
        reason: Why the runs were not used.
    """

    exact: Distribution
    reason: str = eqx.field(static=True)

    @classmethod
    def instead_of(cls, sampled: Stationary, exact: Distribution, reason: str) -> Self:
        fields = {
            field.name: getattr(sampled, field.name) for field in dataclasses.fields(Stationary)
        }
        return cls(**fields, exact=exact, reason=reason)

    @property
    def _solved(self) -> tuple[str, ...]:
        """The names of the runs, but for those that read an age which has been summed over."""
        return tuple(name for name in self.runs.mean.names if name in self.exact.mean.names)

    def _named(self, array: Array) -> Named:
        reason = f"is not given by the master equation, which answered since {self.reason}"
        lost = ((name, reason) for name in self.runs.mean.names if name not in self._solved)
        return Named(self._solved, array, (*self._absent, *lost))

    @property
    def drifting(self) -> tuple[str, ...]:
        return ()

    @property
    def mean(self) -> Named:
        return self._named(self.exact.mean.select(self._solved).array)

    @property
    def variance(self) -> Named:
        return self._named(self.exact.variance.select(self._solved).array)

    @property
    def stderr(self) -> Errors:
        return Errors(*[self._named(0 * self.mean.array)] * len(Errors._fields))

    def cov(self, first: str, second: str) -> Float[Array, ""]:
        return self.exact.cov(first, second)

    def probability(self, condition: str) -> Float[Array, ""]:
        return self.exact.probability(condition)

    def spectrum(self) -> SampleSpectrum:
        raise SolveError(
            f"there is no sample spectrum, since {self.reason}: pass a longer timing=, or take "
            "the spectrum of simulate(net, ts, start=result)"
        )

    def as_start(self) -> tuple[Named, Float[Array, "species species"], Units]:
        return self.exact.as_start()

    def as_sample(self) -> Sample:
        return self.exact.as_sample()

    def _rescaled(self, factors: Named) -> Self:
        exact = self.exact._rescaled(factors.select(self.exact.mean.names))
        return dataclasses.replace(super()._rescaled(factors), exact=exact)

    def _title(self) -> str:
        return self.exact._title()

    def _notes(self) -> list[str]:
        return [*super()._notes(), f"Solved exactly, since {self.reason}"]
