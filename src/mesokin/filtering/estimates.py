"""Means and bands of named quantities over time."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from mesokin.errors import ModelError
from mesokin.filtering.priors import Bounds
from mesokin.network.named import ByName, Named
from mesokin.numerics.tracing import is_traced
from mesokin.observation.data import long_table, place_of
from mesokin.results import plots
from mesokin.results.moments import root

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Estimates(eqx.Module, ByName):
    """What is believed of each name at each time. Arrays have the shape of the data's times.

    Attributes:
        bounds: Of the estimated parameters whose bands keep within them.
    """

    ts: Float[Array, "*individuals times"]
    mean: Named
    variance: Named
    individuals: tuple[Any, ...] | None = eqx.field(static=True)
    bounds: dict[str, Bounds]

    @property
    def _by_name(self) -> Named:
        return self.mean

    @property
    def sd(self) -> Named:
        return root(self.variance)

    def band(self, name: str, level: float = 0.95) -> tuple[Array, Array]:
        """The lower and upper end of a central interval, from the mean and the variance."""
        if not 0 < level < 1:
            raise ModelError(f"level must be between 0 and 1, such as 0.95, not {level}")
        mean, width = self.mean[name], ndtri((1 + level) / 2) * self.sd[name]
        if (bounds := self.bounds.get(name)) is not None:
            # A batch of results has bounds for each member, along the first axes.
            bounds = Bounds(*(x[(..., *[None] * (mean.ndim - x.ndim))] for x in bounds))
            centre, width = bounds.coordinate(mean), width / (bounds.slope(mean) + 1e-300)
            return bounds.value(centre - width), bounds.value(centre + width)
        return mean - width, mean + width

    def select(self, names: tuple[str, ...]) -> "Estimates":
        """These names only."""
        moments = self.mean.select(names), self.variance.select(names)
        return Estimates(self.ts, *moments, self.individuals, self.bounds)

    def to_dataframe(self) -> "pd.DataFrame":
        """A long table with the columns `NAME` and `NAME_sd`."""
        names = [column for name in self.mean for column in (name, f"{name}_sd")]
        both = jnp.stack([self.mean.array, self.sd.array], -1).reshape(*self.ts.shape, -1)
        return long_table(self.ts, self.individuals, Named(names, both))

    def row_of(self, individual: Any) -> Any:
        """The index of one individual's time course, by default the first's."""
        if individual is None:
            return ... if self.individuals is None else 0
        return place_of(individual, self.individuals)

    def plot(
        self,
        names: plots.Names = None,
        *,
        individual: Any = None,
        ax: "Axes | None" = None,
        **style: Any,
    ) -> "Axes":
        """Draw one individual's means and 95% bands."""
        row, names = self.row_of(individual), plots.chosen(names, self.mean.names)
        means = {name: self[name][row] for name in names}
        bands = {name: (low[row], high[row]) for name in names for low, high in [self.band(name)]}
        ax = plots.time_course(self.ts[row], means, ax, "mean and 95% band", style, bands)
        if self.individuals is not None and len(self.individuals) > 1:
            ax.set_title(plots.literal(f"cell {self.individuals[row]}"), fontsize="medium")
        return ax

    def __repr__(self) -> str:
        batch = eqx.is_array(self.ts) and self.ts.ndim > 1 + (self.individuals is not None)
        if is_traced(self) or batch or not eqx.is_array(self.ts):
            return f"<Estimates of {', '.join(self.mean)}>"
        table = self.to_dataframe()
        return table.to_string(index=False, float_format="{:.6g}".format, max_rows=20, max_cols=12)
