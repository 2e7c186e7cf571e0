"""Pilot runs, which show where the paths go and are no part of the estimate."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from mesokin.errors import SolveError
from mesokin.process.status import Status
from mesokin.rare.guide import Guide
from mesokin.rare.paths import Batch, Experiment, Trail, block_width, run_batch
from mesokin.rare.tally import Tally

# Folded into the key, so that the pilots share no random numbers with the estimate.
_OWN_KEY = 2**32 - 1
_TRIAL_PATHS = 4
_REPLICAS = 16
_FEWEST_PATHS, _MOST_PATHS = 16, 1024
# What one round may take of the budget, for all clauses together.
_ROUND_SHARE = 1 / 12


class Round(NamedTuple):
    """What the paths of a pilot did.

    Attributes:
        error: The relative standard error of the estimate, which is 1 if a single replica met it.
        variance: What that implies for one path, over the square of the estimate.
    """

    counts: np.ndarray
    knots: np.ndarray
    log_weights: np.ndarray
    assigned: np.ndarray
    log_estimate: float
    error: float
    variance: float
    firings_per_path: float


@dataclasses.dataclass
class Pilots:
    """Runs pilots, and keeps count of what they cost."""

    experiment: Experiment
    budget: float
    batches: int = 0
    firings: float = 0.0
    work: float = 0.0

    def run(self, guide: Guide, last: Round | None, spread: bool = False) -> Round:
        """As many paths as the `last` round shows to be affordable or, without one, a trial.

        To `spread` furthest they form as few replicas as they can, and so give no error.
        """
        paths = _TRIAL_PATHS
        if last is not None:
            share = _ROUND_SHARE * self.budget / len(self.experiment.target.clauses)
            paths = int(np.clip(share / (last.firings_per_path + 1), _FEWEST_PATHS, _MOST_PATHS))
        count = -(-paths // block_width())
        runs = 1 if spread else min(-(-_REPLICAS // count), paths // _TRIAL_PATHS)
        size = paths // (count * runs)
        problem = self.experiment.problem
        problem = dataclasses.replace(problem, key=jax.random.fold_in(problem.key, _OWN_KEY))
        experiment = dataclasses.replace(
            self.experiment, problem=problem, sampler=guide.on_device()
        )
        allowance = np.float64(self.budget / _FEWEST_PATHS)
        numbers = self.batches + np.arange(count)
        batches = [Batch(n, np.int64(runs), np.int64(size), allowance) for n in numbers]  # pyright: ignore[reportArgumentType]
        results = [run_batch(experiment, batch, False) for batch in batches]
        tally: Tally
        trail: Trail
        tally, trail = jax.tree.map(lambda *xs: np.stack(xs), *results)
        if tally.status.any():
            raise SolveError(Status(int(tally.status.max())).message)
        self.batches += count
        self.firings += tally.firings.sum()
        self.work += tally.work.sum()

        alive = np.asarray(trail.log_weight) > -np.inf
        assigned = np.moveaxis(np.asarray(trail.assigned), 2, 3)
        typical = (assigned * alive[..., None]).sum(axis=(0, 2))
        total, squares = (np.logaddexp.reduce(x) for x in (tally.log_sum, tally.log_squares))
        share = np.exp(squares - 2 * total) if total > -np.inf else 1.0
        replicas = count * runs
        relative = max(replicas * share - 1, 0.0) / max(replicas - 1, 1)
        return Round(
            np.moveaxis(np.asarray(trail.counts), 2, 3)[alive],
            np.nonzero(alive)[1] + 1,
            np.asarray(trail.log_weight)[alive],
            typical / np.maximum(alive.sum(axis=(0, 2)), 1)[:, None],
            float(total - np.log(replicas)),
            float(np.sqrt(relative)),
            float(relative * replicas * size),
            float(tally.firings.sum()) / (replicas * size),
        )


def best_of(rounds: list[Round]) -> int:
    """The place of the pilot with the least variance, the latest among equals.

    A guide that misses a route has a small variance too, but a low estimate gives it away.
    """
    # One lucky path proves little, yet an unbiased estimate is rarely hundreds of times too high.
    least = max(x.log_estimate + 3 * np.log(max(1 - x.error, 0.1)) for x in rounds)
    whole = [i for i, x in enumerate(rounds) if x.log_estimate + 3 * x.error >= least]
    return min(reversed(whole), key=lambda i: rounds[i].variance)
