"""The check of a fit: all its tests, and one verdict."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mesokin.errors import ModelError
from mesokin.inference import figures
from mesokin.inference.checks.series import series_of
from mesokin.inference.checks.tests import Curve, Finding, findings
from mesokin.inference.objective import Objective
from mesokin.inference.transform import Vector
from mesokin.results import tables

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The chance of rejecting a right model is at most about this.
SIZE = 0.05
# The p-values rest on the central limit theorem, which says little of smaller ones.
_SMALLEST_SHOWN = 1e-6
_MOST_COMPLAINTS, _MOST_PANELS = 3, 16


class _Row(NamedTuple):
    """`experiment` counts from 1, and is None unless there are several."""

    experiment: int | None
    observable: str
    finding: Finding

    @property
    def subject(self) -> str:
        return self.observable + (f" in experiment {self.experiment}" if self.experiment else "")


class Check:
    """How the data compare with what a fitted model would give.

    Attributes:
        p_value: Of all the tests together: the smallest, times their number.
        rejected: Whether that is below 0.05.
        ok: The opposite.
    """

    def __init__(self, rows: Sequence[_Row], spare: int, converged: bool) -> None:
        self._rows, self._spare, self._converged = list(rows), spare, converged
        self.p_value = float(min([1.0, *(len(rows) * row.finding.p_value for row in rows)]))
        self.rejected = self.p_value < SIZE
        self.ok = not self.rejected

    def _rejects(self, row: _Row) -> bool:
        return bool(row.finding.p_value * len(self._rows) < SIZE)

    def _worst_first(self) -> list[_Row]:
        return sorted(self._rows, key=lambda row: row.finding.p_value)

    @property
    def verdict(self) -> str:
        """The sentence that stands in the fit's summary."""
        tiny = self.p_value < _SMALLEST_SHOWN
        chance = f"p < {_SMALLEST_SHOWN:g}" if tiny else f"p = {self.p_value:.2g}"
        if self.rejected:
            worst = list(filter(self._rejects, self._worst_first()))[:_MOST_COMPLAINTS]
            complaints = "; ".join(row.finding.complaint.format(row.subject) for row in worst)
            what = "the model" if self._converged else "these values, which are no optimum"
            return f"The data reject {what} ({chance}): {complaints}."
        if self._spare <= 0:
            return "The data are too few to check the model: they are no more than its parameters."
        return f"The data are consistent with the model ({chance})."

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each test of each observable. `value` is the size of the departure."""
        import pandas as pd

        rows = [(*row[:2], *row.finding[:4], self._rejects(row)) for row in self._rows]
        titles = ["experiment", "observable", "test", "value", "time", "p_value", "rejected"]
        table = pd.DataFrame(rows, columns=pd.Index(titles))
        several = any(row.experiment for row in self._rows)
        return tables.keeping_text(table if several else table.drop(columns="experiment"))

    def plot(self) -> "Figure":
        """Draw each test, over the band of a right model. Of many, the 16 worst are drawn."""
        if not self._rows:
            raise ModelError("there are no residuals to draw: the model leaves no value in doubt")
        shown = {id(row) for row in self._worst_first()[:_MOST_PANELS]}

        def panel(row: _Row) -> figures.Panel:
            colour = "C3" if self._rejects(row) else "C0"
            title = f"{row.subject}: {row.finding.test}"
            return title, lambda ax: _draw(ax, row.finding.curve, colour)

        return figures.grid([panel(row) for row in self._rows if id(row) in shown])

    def __repr__(self) -> str:
        options: Any = {"index": False, "na_rep": "", "max_rows": 40}
        table = self.to_dataframe().to_string(float_format="{:.3g}".format, **options)
        return "\n".join(["Check of the fit", table, self.verdict])


def _draw(ax: "Axes", curve: Curve, colour: str) -> None:
    x, margin = curve.x, np.broadcast_to(curve.margin, curve.x.shape)
    if len(x) == 1:
        ax.axhspan(curve.centre - margin[0], curve.centre + margin[0], color="0.88", lw=0)
        ax.set_xticks(x)
    else:
        ax.fill_between(x, curve.centre - margin, curve.centre + margin, color="0.88", lw=0)
    ax.axhline(curve.centre, color="black", lw=0.8)
    ax.plot(x, curve.y, ".-" if curve.y.ndim == 1 else "-", color=colour, lw=0.8)
    ax.set(xlabel=curve.xlabel, ylabel=curve.ylabel)


def check_at(objective: Objective, x: Vector, converged: bool = True) -> Check:
    """It takes one evaluation, of the program that the search has compiled."""
    conditions = objective.likelihood.conditions
    pairs = zip(conditions, objective.residuals(x), strict=True)
    numbered = [(i, series) for i, pair in enumerate(pairs, 1) for series in series_of(*pair)]
    # A parameter that a prior or a bound holds takes up no degree of freedom.
    inside = (objective.limits.lower < x) & (x < objective.limits.upper)
    alone = len(numbered) == 1 and inside.all() and not objective.transform.unknowns.priors
    rows = [
        _Row(i if len(conditions) > 1 else None, series.name, finding)
        for i, series in numbered
        for finding in findings(series, len(x), bool(alone))
    ]
    return Check(rows, sum(len(series.z) for _, series in numbered) - len(x), converged)
