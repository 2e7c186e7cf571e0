"""What a peer is asked to simulate, and the check that it simulated the same process."""

from typing import NamedTuple

import numpy as np

from peers.interface import Grid

# In standard errors. The largest of thousands of gaps is taken, and it passes 4 by chance.
TOLERANCE = 6.0


class Workload(NamedTuple):
    """Output times, and what an untimed ensemble of mesokin's gave on them.

    Attributes:
        firings: The mean number of firings in a run.
        final: The last counts of each run.
    """

    label: str
    grid: Grid
    firings: float
    final: np.ndarray

    def deviation(self, final: np.ndarray) -> float | None:
        """The largest gap between a peer's mean last counts and ours, in standard errors.

        It is None if there are too few runs to tell.
        """
        runs = len(final)
        mean, variance = self.final.mean(axis=0), self.final.var(axis=0, ddof=1)
        # The mean of a rare or on-off species is far from normal over a few runs.
        normal = (variance >= 1) & (runs * mean**2 >= 9 * variance)
        if not normal.any():
            return None
        error = np.sqrt(variance[normal] * (1 / runs + 1 / len(self.final)))
        return float(np.max(np.abs(final.mean(axis=0) - mean)[normal] / error))
