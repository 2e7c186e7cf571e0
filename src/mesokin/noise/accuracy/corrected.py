"""The LNA with its next-order corrections, whose size estimates its error."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Array, Int

from mesokin.errors import listing
from mesokin.network.named import Named
from mesokin.results import plots, tables
from mesokin.results.batch import over_members
from mesokin.results.moments import Moments
from mesokin.results.result import Result
from mesokin.results.units import Units, scaled

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

LARGE_ERROR = 0.1


class Corrected(Result, Moments):
    """Stationary means and variances to one order in 1 / volume beyond the LNA.

    `mean`, `variance`, `sd`, `fano` and `cv` are indexed by name and include the corrections.

    Attributes:
        mean_error: The estimated error of the LNA's mean, relative to it. It is infinite where the
            noise is too large for any estimate, and the corrections then mean nothing either.
        variance_error: Likewise of its variance.
    """

    units: Units
    status: Int[Array, ""]
    _mean: Named
    _variance: Named
    mean_error: Named
    variance_error: Named

    @property
    def mean(self) -> Named:
        return self._mean

    @property
    def variance(self) -> Named:
        return self._variance

    def _rescaled(self, factors: Named) -> Self:
        mean, variance = scaled(self._mean, factors), scaled(self._variance, factors, 2)
        units = self.units.after(factors)
        return dataclasses.replace(self, units=units, _mean=mean, _variance=variance)

    def _title(self) -> str:
        return "LNA with next-order corrections, stationary"

    def _table(self) -> "pd.DataFrame":
        columns = ("mean", "variance", "fano", "cv", "mean_error", "variance_error")
        return tables.statistics(None, {name: getattr(self, name) for name in columns})

    def _summary(self) -> "pd.DataFrame":
        table = self._table()
        return table.assign(**{k: table[k].map(percent) for k in ("mean_error", "variance_error")})

    def _notes(self) -> list[str]:
        return self.doubts()

    def doubts(self) -> list[str]:
        """A sentence for the species whose error is large, and one for those with no estimate."""
        worst = np.maximum(self.mean_error.array, self.variance_error.array)
        names, notes, above = np.array(self.mean.names), [], f"above {LARGE_ERROR:.0%} for"
        if unknown := listing(names[np.isinf(worst)]):
            cause = "the noise is too large, or reaches a steep rate law or another state"
            notes.append(
                f"The LNA's error has no estimate, and may be {above} {unknown}, since {cause}"
            )
        if large := listing(names[(worst > LARGE_ERROR) & np.isfinite(worst)]):
            notes.append(f"The LNA's estimated error is {above} {large}")
        return [f"{note}: use simulation or the master equation" for note in notes]

    @over_members
    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw bars of the estimated relative error of the LNA's variances."""
        errors = self.variance_error.select(plots.chosen(names, self.mean.names))
        known = {k: x for k, x in errors.items() if x < np.inf}
        bars = known | {f"{k} (unknown)": 0.0 for k in errors if k not in known}
        return plots.bars(bars, ax, "estimated relative error of the LNA's variance", style)


def percent(error: float) -> str:
    """An estimated error to two digits."""
    return "unknown" if np.isinf(error) else f"{float(f'{round(100 * error, 6):.2g}'):g}%"
