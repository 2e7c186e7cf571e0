"""Pilot runs, which show where the paths go and are no part of the estimate."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from mesokin.process.status import raise_if_concrete
from mesokin.rare.estimator.paths import Batch, block_width
from mesokin.rare.estimator.problem import RareProblem, SideRuns
from mesokin.rare.steered.guide import SMALLEST_REPLICA, SteeringGuide, run_steered

# Enough for a rough error, and few enough to leave each replica paths to resample.
_REPLICAS = 16
_FEWEST_PATHS, _MOST_PATHS = 16, 1024
# What one pilot may take of the budget, for all clauses together. A fit takes up to six.
_BUDGET_SHARE = 1 / 12
# A pilot that is this many errors below another has missed a route.
_SIGMAS = 3


class Pilot(NamedTuple):
    """What the paths of a pilot did.

    Attributes:
        counts: Of each path at the end of each stage that it lived through.
        assigned: The mean of each assigned parameter over those paths.
        error: The relative standard error of the estimate, which is 1 if a single replica met it.
        variance: What that implies for one path, over the square of the estimate.
    """

    counts: Float[np.ndarray, "visits species"]
    knots: Int[np.ndarray, " visits"]
    log_weights: Float[np.ndarray, " visits"]
    assigned: Float[np.ndarray, "stages assigned"]
    log_estimate: float
    error: float
    variance: float
    firings_per_path: float


@dataclasses.dataclass
class PilotRunner:
    """Runs pilots, and keeps count of what they cost."""

    problem: RareProblem
    budget: float
    batches: int = 0
    firings: float = 0.0
    work: float = 0.0

    def run(self, guide: SteeringGuide, last: Pilot | None, spread: bool = False) -> Pilot:
        """As many paths as the `last` pilot shows to be affordable or, without one, a trial.

        To `spread` furthest they form as few replicas as they can, and so give no error.
        """
        paths = SMALLEST_REPLICA
        if last is not None:
            share = _BUDGET_SHARE * self.budget / len(self.problem.target.clauses)
            paths = int(np.clip(share / (last.firings_per_path + 1), _FEWEST_PATHS, _MOST_PATHS))
        count = -(-paths // block_width())
        runs = 1 if spread else min(-(-_REPLICAS // count), paths // SMALLEST_REPLICA)
        size, replicas = paths // (count * runs), count * runs
        shape = (np.int64(runs), np.int64(size), np.float64(self.budget / _FEWEST_PATHS))
        guide, problem = guide.on_device(), self.problem.aside(SideRuns.PILOTS)
        numbers = self.batches + np.arange(count)
        results = [run_steered(guide, problem, Batch(n, *shape), False) for n in numbers]  # pyright: ignore[reportArgumentType]
        tally, ends = jax.tree.map(lambda *xs: np.stack(xs), *results)
        raise_if_concrete(tally.status.max(), None)
        self.batches += count
        self.firings += float(tally.firings.sum())
        self.work += float(tally.work.sum())

        alive = ends.log_weight > -np.inf
        assigned = np.einsum("bkpl,bkl->kp", ends.assigned, alive)
        total, squares = (np.logaddexp.reduce(x) for x in (tally.log_sum, tally.log_squares))
        concentration = np.exp(squares - 2 * total) if total > -np.inf else 1.0
        squared_error = max(replicas * concentration - 1, 0.0) / max(replicas - 1, 1)
        return Pilot(
            counts=np.moveaxis(ends.counts, 2, 3)[alive],
            knots=np.nonzero(alive)[1] + 1,
            log_weights=ends.log_weight[alive],
            assigned=assigned / np.maximum(alive.sum(axis=(0, 2)), 1)[:, None],
            log_estimate=float(total - np.log(replicas)),
            error=float(np.sqrt(squared_error)),
            variance=float(squared_error * replicas * size),
            firings_per_path=float(tally.firings.sum()) / (replicas * size),
        )


def best_of(pilots: list[Pilot]) -> int:
    """The place of the pilot with the least variance, the latest among equals.

    A guide that misses a route has a small variance too, but a low estimate gives it away.
    """
    # One lucky path proves little, yet an unbiased estimate is rarely a thousand times too high.
    least = max(x.log_estimate + _SIGMAS * np.log(max(1 - x.error, 0.1)) for x in pilots)
    whole = [i for i, x in enumerate(pilots) if x.log_estimate + _SIGMAS * x.error >= least]
    return min(reversed(whole), key=lambda i: pilots[i].variance)
