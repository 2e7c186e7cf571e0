"""The LNA with its next-order corrections, whose size estimates its error."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Int

from mesokin.errors import listing
from mesokin.network.named import Named
from mesokin.results import plots, tables
from mesokin.results.moments import Moments, ratio
from mesokin.results.result import Result
from mesokin.results.units import Units, scaled

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_LARGE_ERROR = 0.1


class Corrected(Result, Moments):
    """Stationary means and variances to one order in 1 / volume beyond the LNA.

    `mean`, `variance`, `sd`, `fano` and `cv` are indexed by name and include the corrections.
    """

    units: Units
    status: Int[Array, ""]
    _lna_mean: Named
    _lna_variance: Named
    _added_mean: Named
    _added_variance: Named

    @property
    def mean(self) -> Named:
        return self._lna_mean.like(self._lna_mean.array + self._added_mean.array)

    @property
    def variance(self) -> Named:
        return self._lna_variance.like(self._lna_variance.array + self._added_variance.array)

    @property
    def mean_error(self) -> Named:
        """The estimated relative error of the LNA's mean: the correction's size over it."""
        return _relative(self._added_mean, self._lna_mean)

    @property
    def variance_error(self) -> Named:
        """The estimated relative error of the LNA's variance."""
        return _relative(self._added_variance, self._lna_variance)

    def _rescaled(self, factors: Named) -> Self:
        return dataclasses.replace(
            self,
            units=self.units.after(factors),
            _lna_mean=scaled(self._lna_mean, factors),
            _lna_variance=scaled(self._lna_variance, factors, 2),
            _added_mean=scaled(self._added_mean, factors),
            _added_variance=scaled(self._added_variance, factors, 2),
        )

    def _title(self) -> str:
        return "LNA with next-order corrections, stationary"

    def _table(self) -> "pd.DataFrame":
        columns = ("mean", "variance", "fano", "cv", "mean_error", "variance_error")
        return tables.statistics(None, {name: getattr(self, name) for name in columns})

    def _notes(self) -> list[str]:
        worst = jnp.maximum(self.mean_error.array, self.variance_error.array).tolist()
        doubtful = [k for k, error in zip(self.mean, worst, strict=True) if error > _LARGE_ERROR]
        advice = "use simulation or the master equation"
        note = f"The LNA's estimated error is above {_LARGE_ERROR:.0%} for {listing(doubtful)}"
        return [f"{note}: {advice}"] if doubtful else []

    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw bars of the estimated relative error of the LNA's variances."""
        self._require_single()
        errors = self.variance_error.select(plots.chosen(names, self.mean.names))
        return plots.bars(errors, ax, "estimated relative error of the LNA's variance", style)


def _relative(added: Named, base: Named) -> Named:
    from_nothing = jnp.where((base.array == 0) & (added.array != 0), jnp.inf, 0.0)
    return base.like(jnp.abs(ratio(added.array, base.array, 0.0)) + from_nothing)
