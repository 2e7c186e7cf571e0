"""One timed call, and how often to repeat it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

REPEATS = 3
# Calls that last this long in all have averaged out what further repeats would remove.
ENOUGH_SECONDS = 5.0


class Timing(NamedTuple):
    """One timed call.

    Attributes:
        label: The setting and workload.
        deviation: How far the means are from mesokin's, in standard errors, if compared.
        trial: Whether it only served to choose the setting.
    """

    label: str
    runs: int
    firings: float
    seconds: float
    deviation: float | None = None
    trial: bool = False

    @property
    def rate(self) -> float:
        """Firings per second."""
        return self.firings / self.seconds


def repeated(measure: Callable[[], Timing], done: int = 0, spent: float = 0.0) -> Iterator[Timing]:
    """The timings to take the best of, given that `done` of them took `spent` seconds already."""
    while done < REPEATS and spent < ENOUGH_SECONDS:
        timing = measure()
        yield timing
        done, spent = done + 1, spent + timing.seconds
