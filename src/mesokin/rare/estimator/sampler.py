"""What a sampler is, how many of its runs an estimate takes, and whether to believe it."""

import abc
import functools
from typing import Any, ClassVar, NamedTuple, Protocol

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mesokin.numerics.compiled import jit
from mesokin.rare.estimator.paths import Batch, block_width, launch
from mesokin.rare.estimator.problem import RareProblem
from mesokin.rare.estimator.tally import WeightTally, t_quantile
from mesokin.rare.estimator.weights import Matrix, Situation

FEWEST_REPLICAS, FEWEST_PATHS = 32, 1024
# Beyond these the runs are too skewed for their spread to give the error: the relative standard
# error, the share of one replica, and the effective number of single paths.
_LARGEST_ERROR, _LARGEST_SHARE, _FEWEST_EFFECTIVE_PATHS = 0.1, 1 / 8, 200
# Aiming a little high makes it rare to stop just because the spread looked small.
_OVERSHOOT = 1.2
# The limits on how much a round multiplies the runs. An unreliable spread is a poor forecast.
_LEAST_GROWTH, _LEAST_UNRELIABLE_GROWTH, _MOST_GROWTH = 1.25, 2.0, 4.0
# The share of the rest of the budget that is kept for runs that take longer than the earlier ones.
# A last round that would add less than this share to the runs is not worth its start.
_SLACK = 0.02


class Sampler(eqx.Module):
    """A rule for the factors γ. Its numbers are leaves, so new ones compile nothing."""

    title: ClassVar[str]
    # Whether its paths are resampled, so that a run is a whole replica of them.
    resampled: ClassVar[bool] = False
    # Whether it prefers some routes to the event, and so may miss others.
    biased: ClassVar[bool] = True
    # It gives up once a reliable estimate seems to need this many budgets. The first hits of single
    # paths say little of how many will follow.
    patience: ClassVar[float] = 5.0
    # The variance of a path, over p², beyond which no number of runs is believed.
    most_variance: ClassVar[float] = float("inf")

    @abc.abstractmethod
    def factors(self, now: Situation) -> Matrix:
        """γ for each reaction. One that is negative fails the run."""

    def run(self, problem: RareProblem, batch: Batch, scored: bool) -> WeightTally:
        """The tally of one batch."""
        return _single_paths(self, problem, batch, scored)

    def run_size(self, runs: Any, budget: Any, may_stop_early: Any) -> Any:
        """The lanes of a block that each of the first `runs` takes."""
        return block_width() if self.resampled else 1

    def is_reliable(self, tally: WeightTally) -> Bool[Array, ""]:
        """Whether the error is small, and rests on enough runs to be believed."""
        if self.resampled:
            even = tally.largest_share <= _LARGEST_SHARE
        else:
            even = tally.effective_runs >= _FEWEST_EFFECTIVE_PATHS
        precise = (tally.hits > 0) & (tally.relative_error <= _LARGEST_ERROR)
        return precise & even & (tally.path_variance <= self.most_variance)

    def flaw(self, tally: WeightTally) -> str:
        """What makes the estimate unreliable."""
        if not tally.hits:
            return f"none of {int(tally.runs):,} runs met the event"
        if tally.path_variance > self.most_variance:
            return f"the variance of its paths is {float(tally.path_variance):.0f} times p²"
        if not tally.relative_error <= _LARGEST_ERROR:
            return f"its relative standard error is {float(tally.relative_error):.0%}"
        if self.resampled:
            return f"one of {int(tally.runs)} replicas holds {float(tally.largest_share):.0%} of it"
        return f"its effective sample size is only {float(tally.effective_runs):.0f}"


@functools.partial(jit, static_argnums=3)
def _single_paths(
    sampler: Sampler, problem: RareProblem, batch: Batch, scored: bool
) -> WeightTally:
    runner, block = launch(problem, sampler.factors, batch, block_width(), scored)
    return runner.tally(runner.through(block, (jnp.zeros(()), problem.t_max), jnp.array(0)))


class StoppingRule(Protocol):
    """Decides on rounds of runs. No one path may take more than a replica's share of `budget`."""

    @property
    def budget(self) -> Float[Any, ""]: ...

    def first_round(self, sampler: Sampler) -> tuple[Any, Any]:
        """The runs to begin with, and the lanes of a block that each takes."""
        ...

    def next_round(self, sampler: Sampler, tally: WeightTally) -> Float[Array, ""]:
        """The further runs, which are 0 to stop."""
        ...


class Precision(NamedTuple):
    """The stopping rule of an estimate.

    Attributes:
        rtol: The half-width of the interval to reach, over the estimate.
        budget: The work that may be spent.
        runs: The exact number of runs, if that is to count in place of `rtol`.
    """

    rtol: Float[Any, ""]
    budget: Float[Any, ""]
    runs: Float[Any, ""] | None

    def first_round(self, sampler: Sampler) -> tuple[Any, Any]:
        runs = FEWEST_REPLICAS if sampler.resampled else FEWEST_PATHS
        if self.runs is None:
            return runs, sampler.run_size(runs, self.budget, self.rtol > 0)
        return jnp.minimum(runs, self.runs), sampler.run_size(self.runs, self.budget, False)

    def next_round(self, sampler: Sampler, tally: WeightTally) -> Float[Array, ""]:
        wanted = self._still_needed(sampler, tally) if self.runs is None else self.runs - tally.runs
        affordable = jnp.floor((1 - _SLACK) * (self.budget / tally.work - 1) * tally.runs)
        futile = (affordable < _SLACK * tally.runs) & (affordable < wanted)
        return jnp.where(futile, 0.0, jnp.minimum(wanted, affordable))

    def _still_needed(self, sampler: Sampler, tally: WeightTally) -> Float[Array, ""]:
        shortfall = (t_quantile(tally.runs - 1) * tally.relative_error / self.rtol) ** 2
        reliable = sampler.is_reliable(tally)
        least = jnp.where(reliable, _LEAST_GROWTH, _LEAST_UNRELIABLE_GROWTH)
        growth = jnp.nan_to_num(_OVERSHOOT * shortfall, nan=_MOST_GROWTH).clip(least, _MOST_GROWTH)
        finished = jnp.where(reliable, shortfall <= 1, self._is_hopeless(sampler, tally))
        return jnp.where(finished, 0.0, jnp.ceil(tally.runs * (growth - 1)))

    def _is_hopeless(self, sampler: Sampler, tally: WeightTally) -> Bool[Array, ""]:
        error = jnp.where(tally.hits > 0, tally.relative_error, 1.0)
        needed = tally.work * jnp.maximum(error / _LARGEST_ERROR, 1.0) ** 2
        too_slow = (self.rtol > 0) & (needed > sampler.patience * self.budget)
        return too_slow | (tally.path_variance > sampler.most_variance)
