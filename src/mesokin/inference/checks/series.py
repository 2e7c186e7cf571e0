"""The residuals of one observable in one experiment, in the form that the tests read."""

import enum
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mesokin.inference.likelihoods.condition import Condition
from mesokin.inference.likelihoods.residuals import Residuals

Values = Float[np.ndarray, " values"]

# Times are pooled until they hold this many values, whose mean is then close to normal.
_FEWEST_IN_GROUP = 20
# A misfit along a course is smooth, so that longer stretches show it better. Snapshots stand alone.
_MOST_STRETCHES, _MOST_SNAPSHOTS = 8, 64
# Ranks closer than this to each other, or to 0 or 1, differ by rounding.
_RESOLVED = 1e-10


class Kind(enum.Enum):
    STATISTICS = enum.auto()
    AVERAGES = enum.auto()
    COURSES = enum.auto()
    SNAPSHOTS = enum.auto()


class Series(NamedTuple):
    """Values in the order of their cells, and within a cell in that of time.

    Attributes:
        z: Under the model they are uncorrelated, with mean 0 and variance 1.
        squares: Those of `z`. A count stands for a range of z, and has the means over that range.
        normal: Whether the model says that they are normal too, or have lighter tails.
        groups: The snapshot or stretch of time that each belongs to, numbered from 0.
    """

    name: str
    kind: Kind
    normal: bool
    ts: Values
    z: Values
    squares: Values
    cells: Int[np.ndarray, " values"]
    groups: Int[np.ndarray, " values"]
    ranks: Float[np.ndarray, "values 2"] | None

    @property
    def counts(self) -> Int[np.ndarray, " groups"]:
        return np.bincount(self.groups)

    def by_group(self, values: Values) -> Float[np.ndarray, " groups"]:
        """The mean of each."""
        return np.bincount(self.groups, values) / self.counts


def series_of(condition: Condition, residuals: Residuals) -> Iterator[Series]:
    """One for each observable that has values. All statistics make one."""
    kind, ts = _kind(condition.term), np.atleast_2d(residuals.ts)
    channels = condition.observation.channels if condition.observation else ()
    for j, name in enumerate([channel.name for channel in channels] or ["statistics"]):
        if residuals.ranks is None:
            z, ranks = np.reshape(residuals.deviates, (*ts.shape, -1))[..., j], None  # pyright: ignore[reportCallIssue, reportArgumentType]
            # A value that was certain has a deviate of exactly zero.
            kept = np.isfinite(z) & ~np.isnan(ts) & ((z != 0) | (kind != Kind.COURSES))
            z, squares = z[kept], z[kept] ** 2
            normal = kind == Kind.STATISTICS or (
                kind == Kind.AVERAGES and channels[j].noise in ("normal", "lognormal")
            )
        else:
            ranks, normal = np.reshape(residuals.ranks, (*ts.shape, -1, 2))[..., j, :], True
            kept = np.isfinite(ranks.sum(axis=-1) + ts)
            ranks = np.clip(ranks[kept], _RESOLVED, 1 - _RESOLVED)
            z, squares = _normal_scores(ranks)
        if kept.any():
            most = _MOST_SNAPSHOTS if kind == Kind.SNAPSHOTS else _MOST_STRETCHES
            groups = time_groups(ts[kept], _FEWEST_IN_GROUP, most)
            yield Series(name, kind, normal, ts[kept], z, squares, kept.nonzero()[0], groups, ranks)


def _kind(term: Any) -> Kind:
    if term.follows_cells:
        return Kind.COURSES
    if not term.wiring.measured:
        return Kind.STATISTICS
    return Kind.SNAPSHOTS if term.forward.snapshots else Kind.AVERAGES


def time_groups(ts: Values, fewest: int, most: int) -> Int[np.ndarray, " values"]:
    """Neighbouring times share one of at `most` numbers, until they hold the `fewest` values."""
    _, places, counts = np.unique(ts, return_inverse=True, return_counts=True)
    least, numbers = max(fewest, len(ts) // most), []
    number, held, left = 0, 0, len(ts)
    for count in counts.tolist():
        if min(held, left) >= least:
            number, held = number + 1, 0
        numbers.append(number)
        held, left = held + count, left - count
    return np.array(numbers)[places]


def _normal_scores(ranks: Float[np.ndarray, "values 2"]) -> tuple[Values, Values]:
    """The mean and mean square of a standard normal value that lies between two quantiles."""
    distinct, places = np.unique(ranks.ravel(), return_inverse=True)
    quantiles = np.array(list(map(statistics.NormalDist().inv_cdf, distinct.tolist())))
    ends = quantiles[places].reshape(-1, 2).T
    density, width = np.exp(-(ends**2) / 2) / (2 * np.pi) ** 0.5, ranks[:, 1] - ranks[:, 0]
    point, width = width < _RESOLVED, np.maximum(width, _RESOLVED)
    mean = -np.diff(density, axis=0)[0] / width
    square = 1 - np.diff(ends * density, axis=0)[0] / width
    return np.where(point, ends[0], mean), np.where(point, ends[0] ** 2, square)
