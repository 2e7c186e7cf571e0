"""Pilot runs, which show where the paths go and are no part of the estimate."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from mesokin.errors import SolveError
from mesokin.rare.guide import Guide
from mesokin.rare.paths import LANES, Batch, Experiment, Trail, run_batch
from mesokin.rare.tally import Tally
from mesokin.results.status import Status

# The pilots' batches are numbered from here, so they share no random numbers with the estimate.
_FIRST_BATCH = 2**40
_TRIAL_PATHS = 4
_FEWEST_PATHS, _MOST_PATHS = 16, 1024
# What one round may take of the budget, for all clauses together.
_ROUND_SHARE = 1 / 12


class Round(NamedTuple):
    """What the paths of a pilot did."""

    counts: np.ndarray
    knots: np.ndarray
    log_weights: np.ndarray
    assigned: np.ndarray
    log_estimate: float
    firings_per_path: float


@dataclasses.dataclass
class Pilots:
    """Runs pilots, and keeps count of what they cost."""

    experiment: Experiment
    budget: float
    batches: int = 0
    firings: float = 0.0
    work: float = 0.0

    def run(self, guide: Guide, last: Round | None) -> Round:
        """A round of as many paths as the `last` one shows to be affordable, or a trial of a few."""
        paths, allowance = _TRIAL_PATHS, np.float64(self.budget / _FEWEST_PATHS)
        if last is not None:
            share = _ROUND_SHARE * self.budget / guide.shape[0]
            paths = int(np.clip(share / (last.firings_per_path + 1), _FEWEST_PATHS, _MOST_PATHS))
        experiment = dataclasses.replace(self.experiment, sampler=guide.on_device())
        count, results = -(-paths // LANES), []
        for _ in range(count):
            numbers = map(np.int64, (_FIRST_BATCH + self.batches, 1, paths // count))
            results.append(
                run_batch(experiment, Batch._make([*numbers, allowance]), False)
            )
            self.batches += 1
        tally: Tally
        trail: Trail
        tally, trail = jax.tree.map(lambda *xs: np.stack(xs), *results)
        if tally.status.any():
            raise SolveError(Status(int(tally.status.max())).message)
        self.firings += tally.firings.sum()
        self.work += tally.work.sum()
        alive = np.asarray(trail.log_weight) > -np.inf
        assigned = np.moveaxis(np.asarray(trail.assigned), 2, 3)
        typical = (assigned * alive[..., None]).sum(axis=(0, 2))
        return Round(
            np.moveaxis(np.asarray(trail.counts), 2, 3)[alive],
            np.nonzero(alive)[1] + 1,
            np.asarray(trail.log_weight)[alive],
            typical / np.maximum(alive.sum(axis=(0, 2)), 1)[:, None],
            float(np.logaddexp.reduce(tally.log_sum) - np.log(count)),
            float(tally.firings.sum()) / paths,
        )
