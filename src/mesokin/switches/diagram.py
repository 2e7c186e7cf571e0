"""A bifurcation diagram: its branches, and the points at which their stability changes."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mesokin.deterministic.steady.branch import Kind
from mesokin.errors import ModelError
from mesokin.network.named import ByName, Named
from mesokin.numerics.padding import sliced
from mesokin.results import plots, tables
from mesokin.results.moments import ratio, root
from mesokin.results.result import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

# An axis that spans this factor is drawn on a logarithmic scale.
_LOGARITHMIC = 50
_MARKERS = {Kind.FOLD: "o", Kind.HOPF: "D", Kind.BRANCH_POINT: "s"}


def _frame(values: Named) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(np.asarray(values), columns=pd.Index(values.names))


class Bifurcations(Result, ByName):
    """Points of one kind, in rising order of the parameter.

    `folds["k"]` has the parameter at each, `folds["P"]` a species, and `folds[0]` all values at the
    first.

    Attributes:
        values: The parameter, the species and the formulas.
        period: At Hopf points, that of the oscillations which begin there.
    """

    values: Named
    period: Float[Array, " points"] | None
    status: Int[Array, ""]
    kind: str = eqx.field(static=True)

    @property
    def _by_name(self) -> Named:
        return self.values

    def __len__(self) -> int:
        return len(self.values.array)

    def __iter__(self) -> Iterator[Named]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: str | int) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        if isinstance(index, int | np.integer):
            return self.values.like(sliced(self.values.array, range(len(self))[index]))
        return self.values[index]

    def _title(self) -> str:
        return f"{len(self)} {self.kind}{'s' * (len(self) != 1)}"

    def _table(self) -> "pd.DataFrame":
        table = _frame(self.values)
        return table if self.period is None else table.assign(period=np.asarray(self.period))

    def __repr__(self) -> str:
        return super().__repr__() if len(self) else f"<no {self.kind}s>"


class Branch(Result, ByName):
    """One connected curve of steady states. Index it by the parameter, a species or a formula.

    `variance`, `sd`, `fano` and `cv` are the LNA's about each state, and NaN unless it is stable.

    Attributes:
        values: Those at each point, in the order of the curve.
        stable: Whether each point is.
    """

    values: Named
    stable: Bool[Array, " points"]
    status: Int[Array, ""]
    # The variance and the Fano factor, or why there are none.
    _noise: tuple[Named, Named] | None
    _refusal: str = eqx.field(static=True)
    _kinds: tuple[Kind, ...] = eqx.field(static=True)

    @property
    def _by_name(self) -> Named:
        return self.values

    def __len__(self) -> int:
        return len(self._kinds)

    def _checked_noise(self) -> tuple[Named, Named]:
        if self._noise is None:
            raise ModelError(self._refusal)
        return self._noise

    @property
    def variance(self) -> Named:
        return self._checked_noise()[0]

    @property
    def sd(self) -> Named:
        return root(self.variance)

    @property
    def fano(self) -> Named:
        return self._checked_noise()[1]

    @property
    def cv(self) -> Named:
        sd = self.sd
        return sd.like(ratio(sd.array, self.values.select(sd.names).array))

    def _title(self) -> str:
        return "Branch of steady states"

    def _table(self) -> "pd.DataFrame":
        table = _frame(self.values)
        table.insert(1, "stable", np.asarray(self.stable), allow_duplicates=True)
        table.insert(2, "point", [kind.value for kind in self._kinds], allow_duplicates=True)
        if self._noise is None:
            return table
        return table.join(_frame(self.variance).pow(0.5).add_prefix("sd of "))

    def _stretches(self) -> Iterator[tuple[bool, slice]]:
        """Those that are stable or unstable throughout. Neighbours share their bifurcation."""
        stable, first = np.asarray(self.stable), 0
        for is_stable, steps in itertools.groupby(stable[1:] | stable[:-1]):
            last = first + len(list(steps))
            yield bool(is_stable), slice(first, last + 1)
            first = last


class Continuation(Result):
    """The steady states of a network along a parameter.

    Attributes:
        branches: Each connected curve of them.
        folds: Where two steady states meet and vanish.
        hopf: Where oscillations begin or end.
        branch_points: Where branches cross, as at the pitchfork of a symmetric toggle.
        parameter: Its name in the results. That of an initial value ends in `(0)`.
    """

    branches: tuple[Branch, ...]
    folds: Bifurcations
    hopf: Bifurcations
    branch_points: Bifurcations
    status: Int[Array, ""]
    parameter: str = eqx.field(static=True)

    def _title(self) -> str:
        found = [x._title() for x in (self.folds, self.hopf, self.branch_points) if len(x)]
        branches = f"{len(self.branches)} branch{'es' * (len(self.branches) != 1)}"
        return f"Steady states along {self.parameter}: {', '.join([branches, *found])}"

    def _table(self) -> "pd.DataFrame":
        import pandas as pd

        names: list[Any] = ["branch", None]
        return pd.concat(dict(enumerate(x._table() for x in self.branches)), names=names)

    def _summary(self) -> "pd.DataFrame":
        """The ends of each branch, and its bifurcations."""
        rows = [
            kind is not Kind.REGULAR or i in (0, len(branch) - 1)
            for branch in self.branches
            for i, kind in enumerate(branch._kinds)
        ]
        columns = len(self.branches[0].values) + 2
        return tables.keeping_text(self._table().iloc[rows, :columns].droplevel(1))

    def plot(
        self,
        names: plots.Names = None,
        *,
        noise: bool = True,
        ax: "Axes | None" = None,
        **style: Any,
    ) -> "Axes":
        """Draw stable branches solid and unstable ones dashed, with their bifurcations.

        With `noise`, a stable one has a band of ± one standard deviation.
        """
        ax = plots.axes(ax)
        names = plots.chosen(names, self.branches[0].values.names[1:])
        for name in names:
            self._draw(ax, name, plots.styled(name, len(names), style))
        for kind, points in zip(_MARKERS, (self.folds, self.hopf, self.branch_points), strict=True):
            if len(points):
                x = np.tile(points[self.parameter], len(names))
                y = np.concatenate([points[name] for name in names])
                ax.plot(x, y, _MARKERS[kind], color="black", fillstyle="none", label=kind.value)
        along = np.concatenate([branch[self.parameter] for branch in self.branches])
        ax.set_xscale("log" if 0 < _LOGARITHMIC * along.min() < along.max() else "linear")
        ax.set(xlabel=plots.literal(self.parameter), ylabel=plots.axis_label("value", names))
        return plots.with_legend(self._with_bands(ax, names) if noise else ax)

    def _draw(self, ax: "Axes", name: str, options: dict[str, Any]) -> None:
        stretches = [(branch, *x) for branch in self.branches for x in branch._stretches()]
        # The legend shows the first, so that is a stable one.
        for branch, stable, rows in sorted(stretches, key=lambda x: not x[1]):
            x, y = (np.asarray(branch[k])[rows] for k in (self.parameter, name))
            (line,) = ax.plot(x, y, **{"ls": "-" if stable else "--", "gid": name, **options})
            options = {**options, "color": line.get_color(), "label": None}

    def _with_bands(self, ax: "Axes", names: list[str]) -> "Axes":
        # The LNA diverges at a bifurcation, which must not set the scale.
        low, high = ax.get_ylim()
        ax.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
        colours = {line.get_gid(): line.get_color() for line in ax.lines}
        for branch, name in itertools.product(self.branches, names):
            if branch._noise is not None and name in branch.variance and name in colours:
                x, y = np.asarray(branch[self.parameter]), np.asarray(branch[name])
                sd = np.sqrt(np.asarray(branch.variance[name]))
                ax.fill_between(x, y - sd, y + sd, color=colours[name], alpha=0.2, lw=0)
        return ax
