"""The fits of many genes."""

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.inference.genes.rows import OK
from mesokin.network.network import Network
from mesokin.results import plots, tables

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_ROWS_SHOWN, _STATUSES_SHOWN = 10, 12


class GeneFits:
    """A fit for each gene. Indexing by a gene's name gives its row of `to_dataframe()`.

    Attributes:
        genes: Their names, in the order of the table.
        names: The parameters that were estimated.
        level: That of the intervals.
    """

    def __init__(
        self,
        net: Network,
        table: "pd.DataFrame",
        names: tuple[str, ...],
        level: float,
        labels: tuple[str, ...],
    ) -> None:
        self._net, self._table, self._labels = net, table, labels
        self.genes, self.names, self.level = table.index, names, level

    def __getitem__(self, gene: Hashable) -> "pd.Series":
        if gene not in self:
            raise unknown_name(gene, map(str, self.genes), "gene")
        if not isinstance(place := self.genes.get_loc(gene), int | np.integer):
            raise ModelError(f"several genes are called {gene}: to_dataframe() has them all")
        return self._table.iloc[place].copy()

    def __contains__(self, gene: Hashable) -> bool:
        return gene in self.genes

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.genes)

    def __len__(self) -> int:
        return len(self.genes)

    def _ipython_key_completions_(self) -> list[str]:
        return list(map(str, self.genes))

    def network(self, gene: Hashable) -> Network:
        """The model at one gene's estimates."""
        row: Any = self[gene]
        if np.isnan(row["log_likelihood"]):
            raise ModelError(f"{gene} has no estimates ({row['status']})")
        return self._net.set({name: row[name] for name in self.names})

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each gene: its estimates and intervals, `log_likelihood` and `status`.

        The interval of `k` is `k_low` to `k_high`, and a side that the data leave open is at its
        bound. Where they fix two parameters only as a ratio or a product, `combination` names it,
        with `combination_value`, `combination_low` and `combination_high`.
        """
        return tables.keeping_text(self._table.copy())

    def plot(self, names: plots.Names = None) -> "Figure":
        """Draw each parameter's estimates in rising order, with their intervals.

        An interval that is open runs to the edge of the axes, and its estimate is grey.
        """
        import matplotlib.pyplot as plt

        table: Any = self._table
        names = plots.chosen(names, self.names)
        for name in {*names} - {*self.names}:
            raise unknown_name(name, self.names, "parameter")
        panels = {k: table[[k, f"{k}_low", f"{k}_high"]] for k in names}
        if len(common := table["combination"][table["combination"] != ""].mode()):
            own = table[table["combination"] == common[0]]
            panels[common[0]] = own[["combination_value", "combination_low", "combination_high"]]
        size = (3.2 * len(panels), 3.4)
        figure, axes = plt.subplots(
            1, len(panels), figsize=size, layout="constrained", squeeze=False
        )
        for ax, (name, columns) in zip(axes[0], panels.items(), strict=True):
            _draw_ranked(ax, columns.dropna().to_numpy(float))
            ax.set(xlabel="genes, ranked", ylabel=plots.literal(name))
        return figure

    def __repr__(self) -> str:
        table, show = self._table, "{:.4g}".format
        shown = table[[*self.names]].copy()
        kinds = [status.partition(":")[0] for status in table["status"]]
        shown = shown.assign(
            log_likelihood=table["log_likelihood"].map("{:.2f}".format), status=kinds
        )
        counts: Any = table["status"].value_counts()
        lines = [
            f"Fits of {len(self):,} genes by the master equation",
            shown.to_string(float_format=show, max_rows=_ROWS_SHOWN),
            *(f"{count:>7,}  {status}" for status, count in counts[:_STATUSES_SHOWN].items()),
        ]
        if rest := counts[_STATUSES_SHOWN:].sum():
            lines.append(f"{rest:>7,}  others")
        if self._labels:
            lines.append(f"Left out, as text: {listing(self._labels)}.")
        lines.append(f"to_dataframe() has the {100 * self.level:g}% intervals.")
        if counts.get(OK, 0) < len(self):
            lines[-1] += " Where one is open, other values fit as well as the estimate."
        return "\n".join(lines)


def _draw_ranked(ax: Any, rows: np.ndarray) -> None:
    if not len(rows):
        return
    values, low, high = rows[np.argsort(rows[:, 0])].T
    logged, ranks = bool(np.all(values > 0)), np.arange(1, len(rows) + 1)
    closed = np.isfinite(low) & np.isfinite(high) & ((low > 0) | (not logged))
    ax.set_yscale("log" if logged else "linear")
    ax.scatter(ranks, values, s=6, c=np.where(closed, "C0", "0.45"), zorder=3)
    ax.vlines(ranks[closed], low[closed], high[closed], color="C0", alpha=0.3)
    bottom, top = ax.get_ylim()
    low, high = low[~closed].clip(bottom, top), high[~closed].clip(bottom, top)
    ax.vlines(ranks[~closed], low, high, color="0.6", alpha=0.15)
    ax.set_ylim(bottom, top)
