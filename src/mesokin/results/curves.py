"""Spectra and autocorrelations: values by name along frequencies or lags."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mesokin.errors import ModelError
from mesokin.network.named import Named
from mesokin.numerics.tracing import is_traced
from mesokin.results import plots, tables

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

POWER, PHASE_RESPONSE = "power spectrum", "phase response"
# What the points are called in a table and on an axis, where they are not lags.
_POINTS = {POWER: ("omega", "angular frequency"), PHASE_RESPONSE: ("phase", "phase")}
_LAGS = ("lag", "lag")


@jax.tree_util.register_pytree_node_class
class Curves(Named):
    """Values by name that also have a table and a plot.

    Attributes:
        quantity: What they are, which tells whether they run along frequencies, phases or lags.
        points: Those, unless they were traced. They are static, which leaves it one leaf.
    """

    __slots__ = ("points", "quantity")

    @classmethod
    def of(cls, values: Named, quantity: str, points: ArrayLike) -> Self:
        known = None if is_traced(points) else tuple(np.ravel(points).tolist())
        return cls.tree_unflatten((values.names, values.absent, quantity, known), (values.array,))

    def tree_flatten(self) -> tuple[tuple[Array], tuple]:
        return (self.array,), (self.names, self.absent, self.quantity, self.points)

    @classmethod
    def tree_unflatten(cls, static: tuple, leaves: tuple[Array]) -> Self:
        new = cls(static[0], leaves[0], static[1])
        new.quantity, new.points = static[2:]
        return new

    def _by_member(self) -> Float[np.ndarray, "members points names"]:
        if self.points is None:
            raise ModelError(
                "its frequencies or lags were traced, and are not kept: read values by name"
            )
        return np.asarray(self).reshape(-1, len(self.points), len(self))

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each frequency or lag, and for a batch each member."""
        import pandas as pd

        values, title = self._by_member(), _POINTS.get(self.quantity, _LAGS)[0]
        levels: Any = [range(len(values)), self.points]
        index = pd.MultiIndex.from_product(levels, names=["member", title])
        index = index if len(values) > 1 else index.droplevel(0)
        table = pd.DataFrame(values.reshape(-1, len(self)), index, pd.Index(self.names))
        return tables.keeping_text(table)

    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw a line for each name: a spectrum on log axes, and a batch from light to dark."""
        values, names, colours = self._by_member(), plots.chosen(names, self.names), {}
        for number, member in enumerate(values):
            shade = {"shade": plots.Shade(number, len(values), colours)} if len(values) > 1 else {}
            lines = {name: member[:, self.position(name)] for name in names}
            ax = _draw(self.points, lines, ax, self.quantity, style | shade)
        return plots.axes(ax)


class SampleSpectrum(NamedTuple):
    """A power spectrum estimated from runs, on the scale of `Noise.spectrum`."""

    omega: Float[Array, " frequencies"]
    power: Named
    stderr: Named

    def _curves(self, values: Named) -> Curves:
        omega = np.asarray(self.omega).reshape(-1, self.omega.shape[-1])
        if np.any(omega != omega[0]):
            raise ModelError("the members of this batch have different frequencies: pick one")
        return Curves.of(values, POWER, omega[0])

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each frequency, with columns (statistic, name)."""
        import pandas as pd

        parts = {"power": self.power, "stderr": self.stderr}
        both = {title: self._curves(values).to_dataframe() for title, values in parts.items()}
        return tables.keeping_text(pd.concat(both, axis=1))

    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw it on log axes, with a band of ± one standard error unless it is a batch."""
        if self.omega.ndim > 1:
            return self._curves(self.power).plot(names, ax=ax, **style)
        power = self.power.select(plots.chosen(names, self.power.names))
        bands = {k: (x - self.stderr[k], x + self.stderr[k]) for k, x in power.items()}
        return _draw(self.omega, power, ax, POWER, style, bands)


def _draw(
    points: Any, lines: Mapping, ax: "Axes | None", quantity: str, style: Mapping, bands: Any = None
) -> "Axes":
    ax = plots.time_course(points, lines, ax, quantity, style, bands)
    ax.set_xlabel(_POINTS.get(quantity, _LAGS)[1])
    if quantity == POWER:
        ax.set_xscale("log", nonpositive="mask")
        ax.set_yscale("log", nonpositive="mask")
        ax.tick_params(axis="x", which="minor", labelbottom=False)
    return ax
