"""What a fit says of each cell's own values."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.inference import figures
from mesokin.inference.likelihoods.condition import Condition
from mesokin.inference.likelihoods.experiment import Values
from mesokin.inference.likelihoods.mixed.courses import MixedCourses
from mesokin.inference.likelihoods.time_series import TimeSeriesTerm
from mesokin.network.named import ByName, Named
from mesokin.network.network import Network
from mesokin.results import plots, tables

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class CellEstimates(ByName):
    """Each cell's own values, given its data and the fitted population. Index it by name.

    Attributes:
        mean: By name, the posterior mean of each cell, which indexing gives too.
        stderr: Likewise its posterior sd. It takes the population's parameters as known.
        individuals: The cells' labels, in that order.
    """

    def __init__(self, individuals: Sequence[Any], mean: Named, stderr: Named) -> None:
        self.individuals, self.mean, self.stderr = tuple(individuals), mean, stderr

    @classmethod
    def of(cls, condition: Condition, values: Values, key: PRNGKeyArray | None) -> Self:
        term, net = condition.term, condition.model
        if not (isinstance(net, Network) and net.structure.varied):
            raise ModelError("these cells share all their values: give one a `~` in the network")
        if isinstance(condition, MixedCourses):
            found = condition.checked(values)
            return cls(term.data.individuals, *jax.device_put((found.mean, found.sd)))
        if not isinstance(term, TimeSeriesTerm):
            raise ModelError(
                "a cell's own values need its time course, as an individual of the data: a "
                "snapshot or an average tells only of the population"
            )
        # A filter carries the parameters along, so its last word on them has seen all the data.
        run, ts = term.run(condition.setting(values), key), np.atleast_2d(term.data.ts)  # pyright: ignore[reportArgumentType]
        names = [name for name in net.structure.varied if name not in net.species]
        last = np.arange(len(ts)), np.sum(~np.isnan(ts), axis=1) - 1
        tables = (np.reshape(x.select(names).array, (*ts.shape, -1)) for x in (run.mean, run.sd))
        reason = "is an initial value, which this filter does not keep: use EKF() or UKF()"
        absent = tuple((name, reason) for name in net.structure.varied if name in net.species)
        found = (Named(names, jax.device_put(x[last]), absent) for x in tables)
        return cls(term.data.individuals or [0], *found)

    @property
    def _by_name(self) -> Named:
        return self.mean

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each cell, with columns such as `k` and `k_stderr`."""
        import pandas as pd

        columns = {}
        for name in self.mean:
            columns |= {name: self.mean[name], f"{name}_stderr": self.stderr[name]}
        index = pd.Index(self.individuals, name="cell", tupleize_cols=False)
        return tables.keeping_text(pd.DataFrame(jax.device_get(columns), index, list(columns)))

    def plot(self, names: plots.Names = None) -> "Figure":
        """Draw the cells in the order of each value, with two standard errors to each side."""

        def draw(ax: "Axes", name: str) -> None:
            mean, stderr = np.asarray(self.mean[name]), np.asarray(self.stderr[name])
            order = np.argsort(mean)
            ax.errorbar(np.arange(len(mean)) + 1, mean[order], 2 * stderr[order], fmt=".", lw=0.6)
            ax.set(xlabel="cell, by rank", ylabel=plots.literal(name))

        names = plots.chosen(names, self.mean.names)
        return figures.grid([(name, lambda ax, name=name: draw(ax, name)) for name in names])

    def __repr__(self) -> str:
        table = self.to_dataframe().to_string(
            float_format="{:.5g}".format, max_rows=20, min_rows=10
        )
        return f"The own values of {len(self.individuals):,} cells\n{table}"
