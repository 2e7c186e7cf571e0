"""The mean time until a condition holds, and how far to trust it."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.results import plots
from mesokin.results.result import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

Scalar = Float[Array, ""]


class PassageTime(Result):
    """The mean time until a condition first holds.

    Attributes:
        time: It is infinite if some cells never meet the condition.
        stderr: The standard error, which is 0 for an exact result.
        interval: A 95% interval or, for an exact result, what the truncation leaves open.
        firings: The reactions fired, without those of the pilots.
        choice: The method with all that was chosen for it. Pass it back as `method=`.
        method: The name of the method that ran.
    """

    time: Scalar
    stderr: Scalar
    interval: tuple[Scalar, Scalar]
    firings: Int[Array, ""]
    choice: Any
    status: Int[Array, ""]
    method: str = eqx.field(static=True)
    condition: str = eqx.field(static=True)

    def _title(self) -> str:
        return f"Mean time until {self.condition}, by {self.method}"

    def _table(self) -> "pd.DataFrame":
        import pandas as pd

        names = ("time", "stderr", "low", "high", "firings")
        values = (self.time, self.stderr, *self.interval, self.firings)
        return pd.DataFrame({"value": dict(zip(names, map(float, values), strict=True))})

    def _notes(self) -> list[str]:
        if np.isfinite(self.time):
            return []
        return [
            "Some cells never meet the condition, as when a species can die out: add that to the "
            "condition with `or`, or use first_passage for the times of the others."
        ]

    def plot(self, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw the time and its interval. Results drawn on the same axes stack up."""
        self._require_single()
        value = (self.time, *self.interval)
        return plots.estimate(self.condition, self.method, value, ax, "mean time", style)
