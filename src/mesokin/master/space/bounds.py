"""The bounds on each count that truncate the state space, and how they grow."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from mesokin.master.space.bursts import sources_at
from mesokin.master.space.graph import Counts
from mesokin.master.space.transitions import Transitions
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import UNCHANGED, State
from mesokin.numerics.compiled import jit

Vector = Float[np.ndarray, " species"]

# The path need only be rough, and ends after so many steps or once a count has exploded.
_MOST_STEPS = 1000
_ASTRONOMICAL = 1e12


class CountBounds(NamedTuple):
    """The range that the bulk of the probability covers, and a margin below and above it."""

    low: Vector
    high: Vector
    margins: Float[np.ndarray, "2 species"]

    @classmethod
    def around(cls, counts: Counts) -> "CountBounds":
        """Six standard deviations of a Poisson distribution on either side, and a few molecules."""
        ends = np.stack([counts.min(axis=0), counts.max(axis=0)])
        return cls(ends[0], ends[1], 6 * np.sqrt(ends) + 8)

    def for_bursts(self, means: Vector, tails: Vector) -> "CountBounds":
        """Wider for counts that are fed by bursts, whose tails fall by e over so many molecules."""
        ends = np.stack([self.low, self.high])
        return self._replace(margins=6 * np.sqrt(ends * (1 + means)) + 8 + 3 * means + 17 * tails)

    def including(self, counts: Vector) -> "CountBounds":
        """The bounds with margins that reach at least this far."""
        needed = np.stack([self.low - counts, counts - self.high])
        return self._replace(margins=np.maximum(self.margins, needed))

    def beyond(self, counts: Float[np.ndarray, "*states species"]) -> np.ndarray:
        """Whether each count is below its bound and, along a first axis, whether it is above."""
        return np.stack([counts < self.low - self.margins[0], counts > self.high + self.margins[1]])

    def contains(self, counts: Float[np.ndarray, "*states species"]) -> Bool[np.ndarray, "*states"]:
        return np.asarray(~self.beyond(counts).any(axis=(0, -1)))

    def grown(
        self, rim: Counts, lost: Float[np.ndarray, " states"], allowed: float
    ) -> "CountBounds":
        """Wider on each side through which more than its share of the `allowed` loss went."""
        leaks = np.einsum("fsk,s->fk", self.beyond(rim), lost)
        leaking = leaks > allowed / max(np.count_nonzero(leaks), 1)
        if not leaking.any():
            return self
        # A tail falls at least exponentially, so the margin needed goes with the log of the loss.
        wanted = np.log(max(allowed, 1e-300) / 100) / np.log(np.clip(leaks, 1e-300, 0.5))
        wider = self._replace(margins=self.margins * np.where(leaking, wanted.clip(1.25, 2), 1))
        # An event or a burst can land far beyond the rim.
        return wider.including(rim[np.argmax(lost)])


def mean_path(
    kinetics: Kinetics,
    transitions: Transitions,
    start: Vector,
    end: float | None,
    stopped: Callable[[np.ndarray], np.ndarray],
) -> Counts:
    """Rough counts along the rate equations, to place the first bounds.

    It leaves out events, for its faults cost only time.
    SciPy's solver needs no compilation, which would take longer than most master equations do.
    """
    from scipy.integrate import LSODA

    def rates(t: float, counts: np.ndarray) -> np.ndarray:
        values = np.asarray(_propensities(kinetics, np.maximum(counts, 0.0), float(t)))
        return np.nan_to_num(values[transitions.reactions], posinf=0.0).clip(0)

    def drift(t: float, counts: np.ndarray) -> np.ndarray:
        firing = rates(t, counts)
        change = firing @ transitions.change
        sources = sources_at(kinetics, transitions, np.maximum(counts, 0.0))
        for burst, source in zip(transitions.bursts, sources, strict=True):
            change[burst.species] += firing[burst.reaction] * np.nan_to_num(source.mean)
        return change

    if end is None:
        end = float(_ASTRONOMICAL / max(rates(0.0, start).sum(), 1e-12))
    longest = end / 50 if kinetics.structure.clocks else np.inf
    path = [start]
    if end > 0:
        solver = LSODA(drift, 0.0, start, end, max_step=longest, rtol=1e-3, atol=1e-2)
        with warnings.catch_warnings(action="ignore"):
            while solver.status == "running" and len(path) < _MOST_STEPS:
                solver.step()
                if not np.all(solver.y < _ASTRONOMICAL):
                    break
                path.append(np.maximum(solver.y, 0.0))
                if stopped(path[-1]):
                    break
    return np.array(path) * transitions.counted


@jit
def _propensities(kinetics: Kinetics, counts: Array, t: Array) -> Array:
    return kinetics.propensities(State(t, counts, UNCHANGED))
