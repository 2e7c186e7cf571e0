"""The search behind a fit, which can be stopped and taken up again."""

import itertools
import math
import numbers
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from jaxtyping import PRNGKeyArray

from mesokin.errors import ModelError, listing
from mesokin.inference.checks.check import Check, check_at
from mesokin.inference.intervals.normal import Intervals, NoIntervals
from mesokin.inference.intervals.profiles import Profiles
from mesokin.inference.objective import (
    OUTGROWN,
    Keys,
    Objective,
    OutOfTimeError,
    Point,
    Progress,
    keys_from,
)
from mesokin.inference.optimisers.minimum import Minimum
from mesokin.inference.optimisers.search import best_start, optimum
from mesokin.inference.transform import REACH, Vector
from mesokin.process.arguments import as_count, as_key

# From the better points that profiles find. More would mean a rugged likelihood.
_MOST_RESTARTS = 4
_GO_ON = "fit.resume() goes on from the best point so far"


class Search(NamedTuple):
    """The options of `fit` that do not concern the likelihood."""

    starts: int
    level: float
    max_steps: int
    key: PRNGKeyArray | None

    def checked(self) -> Self:
        if not 0 < self.level < 1:
            raise ModelError(f"level must be between 0 and 1, such as 0.95, not {self.level}")
        counts = {name: as_count(getattr(self, name), name) for name in ("starts", "max_steps")}
        return self._replace(**counts)

    def keys(self, objective: Objective, drawn: bool) -> Any:
        # Even unused keys would have to be compiled.
        needed = objective.likelihood.random or (drawn and self.starts > 1)
        return keys_from(as_key(self.key)) if needed else itertools.repeat(None)


class Estimate(NamedTuple):
    """Where a search ended.

    Attributes:
        intervals: They hold the objective and the best point too.
        ends: The log-likelihood that each of several starts led to, best first.
        fault: Why the point is no optimum, if it is none.
        check: Of the model, if the point is an optimum.
        begun: If several starts were cut short, how far each had come, by its number.
    """

    intervals: Intervals
    steps: int
    ends: list[float]
    fault: str | None
    key: PRNGKeyArray | None
    check: Check | None = None
    begun: dict[int, Vector] | None = None


def deadline_in(seconds: Any) -> float:
    """The time on the monotonic clock at which `max_seconds` is used up."""
    if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
        raise ModelError(f"max_seconds must be a positive number, not {seconds!r}")
    return math.inf if seconds is None else time.monotonic() + float(seconds)


def estimate(
    objective: Objective,
    search: Search,
    deadline: float,
    earlier: Estimate | None = None,
    given: Sequence[Any] = (),
) -> Estimate:
    """The optimum or, at the deadline or Ctrl-C, the best point so far.

    Args:
        given: The values of each start, if they are not to be drawn.
    """
    progress = Progress(deadline)
    progress.begun = dict(enumerate(map(objective.transform.located, given)))
    steps, ends = (earlier.steps, earlier.ends) if earlier else (0, [])
    starts = 1 if ends else search.starts
    if earlier:
        progress.begun = earlier.begun or {
            0: (earlier.intervals.better or earlier.intervals.best).x
        }
    keys = search.keys(objective, drawn=len(progress.begun) < starts)
    try:
        with objective.showing("fitting"), objective.recording(progress):
            point, reached = best_start(objective, starts, search.max_steps, keys, progress.begun)
            ends = ends or reached
            found, intervals, check, fault = _settle(objective, point, search, keys)
        key = next(keys)
        objective.likelihood.review(objective.transform.values(found.point.x), key)
    except (KeyboardInterrupt, OutOfTimeError) as stop:
        if not progress.lowest:
            raise
        cause = "its time ran out" if isinstance(stop, OutOfTimeError) else "it was interrupted"
        point, objective.likelihood = progress.best()
        if earlier and earlier.intervals.best.cost < point.cost:
            point, objective.likelihood = (
                earlier.intervals.best,
                earlier.intervals.objective.likelihood,
            )
        begun = progress.positions() if starts > 1 and not ends else None
        stopped = NoIntervals(objective, point)
        return Estimate(
            stopped, steps + progress.steps, ends, f"{cause}: {_GO_ON}", next(keys), begun=begun
        )
    return Estimate(intervals, steps + found.steps, ends, fault, key, check)


def intervals_at(
    objective: Objective, found: Minimum, level: float
) -> tuple[Intervals, Check | None]:
    """Intervals that allow for the check of the model, and that check if there is an optimum."""
    check = check_at(objective, found.point.x) if found.converged else None
    kind = Intervals if objective.likelihood.random else Profiles
    return kind(objective, found, level, rejected=bool(check and check.rejected)), check


def _settle(
    objective: Objective, point: Point, search: Search, keys: Keys
) -> tuple[Minimum, Intervals, Check | None, str | None]:
    """The optimum, its intervals, its check, and why it is no optimum, if it is none."""
    restarts = 0
    while True:
        found = optimum(objective, point, search.max_steps, keys)
        fault = _fault(objective, found, search.max_steps)
        intervals, check = intervals_at(objective, found, search.level)
        if not fault:
            intervals.check()
        if intervals.better is None:
            return found, intervals, check, fault
        if restarts == _MOST_RESTARTS:
            return (
                found,
                intervals,
                check,
                "its profiles keep finding better optima: try several starts=",
            )
        point, restarts = objective.reach(intervals.better.x), restarts + 1


def _fault(objective: Objective, found: Minimum, max_steps: int) -> str | None:
    if runaway := objective.transform.held_back(found.point.x, found.point.gradient):
        return (
            f"{listing(runaway)} moved by a factor of {REACH:g} with the likelihood still rising: "
            "start nearer, or set bounds="
        )
    if found.converged:
        return None
    if found.point.status in OUTGROWN:
        return "the master equation needs too many states there: set bounds=, or use LNA()"
    if found.steps >= max_steps:
        return f"it ran out of its {max_steps} steps: raise max_steps, or call fit.resume()"
    if objective.likelihood.random:
        return "the gradient is too noisy: use more particles, or start from a fit with EKF()"
    return (
        "no step improves it although the gradient is not zero, as beside a kink or values at "
        "which the model fails: set bounds=, or try several starts="
    )
