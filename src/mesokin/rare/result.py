"""The probability of a rare event, and how far to trust it."""

from typing import TYPE_CHECKING, Any, NamedTuple

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int

from mesokin.results import plots
from mesokin.results.result import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

Scalar = Float[Array, ""]


class Diagnostics(NamedTuple):
    """What the samples showed. These are kept when an estimate fails, and have no derivative.

    Attributes:
        estimate: The mean of the runs, whether or not it can be trusted.
        relative_error: Its standard error, over the estimate.
        variance: The variance of one run.
        runs: The independent paths or, for steered sampling, replicas.
        effective_runs: (Σw)² / Σw² over the runs.
        largest_share: The largest run's share of the sum.
        hits: The paths that met the event.
        forecast: The log-probability that the guide expected, or NaN without one.
        check: What splitting gave when it checked the estimate, or NaN if it did not.
        check_error: Its standard error, over that value.
        converged: Whether the interval is within `rtol`.
    """

    estimate: Scalar
    relative_error: Scalar
    variance: Scalar
    runs: Int[Array, ""]
    effective_runs: Scalar
    largest_share: Scalar
    hits: Int[Array, ""]
    forecast: Scalar
    check: Scalar
    check_error: Scalar
    converged: Bool[Array, ""]


class RareEvent(Result):
    """The probability that a condition holds at some time up to `t_max`.

    Attributes:
        log_probability: Its natural logarithm, which does not underflow.
        stderr: The standard error, which is 0 for an exact result.
        interval: A 95% interval or, for an exact result, the bounds on its error.
        firings: The reactions fired, those of the pilots included and those of the check not.
        diagnostics: None for an exact result.
        choice: The method with all that was chosen for it. Pass it back as `method=`.
        method: The name of the method that ran.
    """

    probability: Scalar
    log_probability: Scalar
    stderr: Scalar
    interval: tuple[Scalar, Scalar]
    firings: Int[Array, ""]
    diagnostics: Diagnostics | None
    choice: Any
    status: Int[Array, ""]
    method: str = eqx.field(static=True)
    condition: str = eqx.field(static=True)

    def _title(self) -> str:
        return f"Probability of {self.condition}, by {self.method}"

    def _table(self) -> "pd.DataFrame":
        import pandas as pd

        rows = {
            "probability": self.probability,
            "log_probability": self.log_probability,
            "stderr": self.stderr,
            "low": self.interval[0],
            "high": self.interval[1],
            "firings": self.firings,
        }
        if self.diagnostics is not None:
            rows |= {name: getattr(self.diagnostics, name) for name in ("runs", "effective_runs")}
        return pd.DataFrame({"value": {name: float(value) for name, value in rows.items()}})

    def _notes(self) -> list[str]:
        if self.diagnostics is None or self.diagnostics.converged:
            return []
        return ["The runs ended before the interval was within rtol."]

    def plot(self, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw the probability and its interval. Results drawn on the same axes stack up."""
        self._require_single()
        value = (self.probability, *self.interval)
        return plots.estimate(self.condition, self.method, value, ax, "probability", style)
