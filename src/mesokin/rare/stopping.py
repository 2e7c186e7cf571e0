"""How many runs an estimate takes, and whether to believe it."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mesokin.rare.guide import STAGES, Guide
from mesokin.rare.paths import WORK_PER_STAGE, block_width
from mesokin.rare.tally import Tally, t_quantile
from mesokin.rare.weights import Sampler

FEWEST_REPLICAS = 32
LARGEST_ERROR = 0.1
LARGEST_SHARE = 1 / 8
FEWEST_EFFECTIVE_PATHS = 200
_FEWEST_PATHS_IN_A_REPLICA = 4
_FIRST_PATHS = 1024
# A first round that may be the last aims at this many firings, if that leaves it `_FIRST_PATHS`.
_FIRST_FIRINGS = 2e7
# Sampling gives up once an error of `LARGEST_ERROR` seems to need this many budgets. A guide has
# splitting to fall back on, and the first hits of single paths say little of how many will follow.
_PATIENCE_WITH_A_GUIDE, _PATIENCE_WITH_SPLITTING, _PATIENCE_WITH_PATHS = 1 / 30, 1.0, 5.0


class Rule(Protocol):
    """Decides on rounds of runs. No one path may take more than a replica's share of `budget`."""

    @property
    def budget(self) -> Float[Any, ""]: ...

    def first_round(self, sampler: Sampler) -> tuple[Any, Any]:
        """The runs to begin with, and the lanes of a block that each takes."""
        ...

    def next_round(self, sampler: Sampler, tally: Tally) -> Float[Array, ""]:
        """The further runs, which are 0 to stop."""
        ...


class Stop(NamedTuple):
    """The rule of an estimate.

    Attributes:
        rtol: The half-width of the interval to reach, over the estimate.
        budget: The work that may be spent.
        runs: The exact number of runs, or 0 to go by `rtol`.
    """

    rtol: Float[Any, ""]
    budget: Float[Any, ""]
    runs: Float[Any, ""]

    def first_round(self, sampler: Sampler) -> tuple[Any, Any]:
        runs, size = (FEWEST_REPLICAS, block_width()) if sampler.resampled else (_FIRST_PATHS, 1)
        if isinstance(sampler, Guide):
            size = self._replica_size(sampler)
        return jnp.where(self.runs > 0, jnp.minimum(runs, self.runs), runs), size

    def _replica_size(self, guide: Guide) -> Float[Array, ""]:
        """The paths of the largest replicas that the budget allows and that fill a block."""
        runs, width = jnp.where(self.runs > 0, self.runs, FEWEST_REPLICAS), block_width()
        cost = jnp.maximum(guide.firings, WORK_PER_STAGE * STAGES)
        enough = jnp.maximum(_FIRST_FIRINGS, _FIRST_PATHS * cost)
        enough = jnp.where((self.rtol > 0) & (self.runs == 0), enough, jnp.inf)
        paths = jnp.minimum(0.85 * self.budget, enough) / (runs * cost)
        return jnp.maximum(width // jnp.ceil(width / paths), _FEWEST_PATHS_IN_A_REPLICA)

    def next_round(self, sampler: Sampler, tally: Tally) -> Float[Array, ""]:
        shortfall = (half_width(tally) / self.rtol) ** 2
        reliable = is_reliable(tally, sampler)
        # Overshooting a little makes it rare to stop just because the spread looked small.
        growth = jnp.nan_to_num(1.2 * shortfall, nan=4.0).clip(jnp.where(reliable, 1.25, 2.0), 4.0)
        finished = jnp.where(reliable, shortfall <= 1, self._is_hopeless(sampler, tally))
        wanted = jnp.where(finished, 0.0, jnp.ceil(tally.runs * (growth - 1)))
        wanted = jnp.where(self.runs > 0, self.runs - tally.runs, wanted)
        affordable = jnp.floor(0.98 * (self.budget / tally.work - 1) * tally.runs)
        # A last round that the budget cuts to almost nothing is not worth its start.
        futile = (affordable < 0.02 * tally.runs) & (affordable < wanted)
        return jnp.where(futile, 0.0, jnp.minimum(wanted, affordable))

    def _is_hopeless(self, sampler: Sampler, tally: Tally) -> Bool[Array, ""]:
        patience = _PATIENCE_WITH_SPLITTING if sampler.resampled else _PATIENCE_WITH_PATHS
        patience = _PATIENCE_WITH_A_GUIDE if isinstance(sampler, Guide) else patience
        error = jnp.where(tally.hits > 0, tally.relative_error, 1.0)
        needed = tally.work * jnp.maximum(error / LARGEST_ERROR, 1.0) ** 2
        return is_poor(tally, sampler) | ((self.rtol > 0) & (needed > patience * self.budget))


def is_reliable(tally: Tally, sampler: Sampler) -> Bool[Array, ""]:
    """Whether the error is small, and rests on enough runs to be believed."""
    if sampler.resampled:
        spread = tally.largest_share <= LARGEST_SHARE
    else:
        spread = tally.effective_runs >= FEWEST_EFFECTIVE_PATHS
    return (tally.hits > 0) & (tally.relative_error <= LARGEST_ERROR) & spread & ~is_poor(tally, sampler)


def is_poor(tally, sampler):
    return (tally.path_variance > 64) & isinstance(sampler, Guide)


def half_width(tally: Tally) -> Float[Array, ""]:
    """Of the 95% interval, over the estimate."""
    return t_quantile(tally.runs - 1) * tally.relative_error
