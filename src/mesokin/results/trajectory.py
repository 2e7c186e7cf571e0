"""One run, firing by firing."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.network.named import ByName, Named
from mesokin.results import plots, tables
from mesokin.results.batch import over_members
from mesokin.results.result import Result
from mesokin.results.units import Convertible, Units, scaled_paths

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Trajectory(Result, Convertible, ByName):
    """The values at t = 0 and after every change, each holding until the next. Index it by name.

    Attributes:
        ts: The time of each change.
        reactions: The index in `net.reactions` of what fired; -1 for the start, for events and
            for the completion of a delayed step.
    """

    ts: Float[Array, " changes"]
    reactions: Int[Array, " changes"]
    values: Named
    t_max: Float[Array, ""]
    units: Units
    status: Int[Array, ""]

    @property
    def _by_name(self) -> Named:
        return self.values

    def _rescaled(self, factors: Named) -> Self:
        values = scaled_paths(self.values, factors)
        return dataclasses.replace(self, values=values, units=self.units.after(factors))

    def _title(self) -> str:
        return f"One exact run: {np.sum(self.reactions >= 0):,} firings"

    def _table(self) -> "pd.DataFrame":
        import pandas as pd

        reactions = pd.Index(np.asarray(self.reactions), name="reaction")
        return tables.by_time(self.ts, self.values).set_index(reactions, append=True)

    @over_members
    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw the run as steps."""
        ts = np.append(np.repeat(self.ts, 2)[1:], self.t_max)
        steps = {k: np.repeat(self[k], 2) for k in plots.chosen(names, self.values.names)}
        return plots.time_course(ts, steps, ax, "value", style)
