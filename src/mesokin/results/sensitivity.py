"""The sensitivities of a statistic, with their standard errors if it was sampled."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Int

from mesokin.errors import ModelError
from mesokin.network.named import Named
from mesokin.results import plots, tables
from mesokin.results.batch import over_members
from mesokin.results.result import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


@jax.tree_util.register_pytree_node_class
class SensitivityErrors(Named):
    """Those of the parameters, which also give those of the `others` when asked by name."""

    __slots__ = ("others",)

    def __init__(self, parameters: Named, others: Named) -> None:
        super().__init__(parameters.names, parameters.array, parameters.absent)
        self.others = others

    def __getitem__(self, name: str) -> Array:
        return self.others[name] if name in self.others else super().__getitem__(name)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.like(self.array), self.others), None

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "SensitivityErrors":
        return cls(*leaves)


class Sensitivity(Result):
    """d ln f / d ln k: the percentage by which f changes when k changes by 1%.

    It reads as a mapping over the parameters, and also gives a species or `"volume"` by name. NaN
    marks a derivative that does not exist.

    Attributes:
        value: f itself.
        parameters: The sensitivity to each parameter.
        initial: The sensitivity to each initial value, and so to the conserved totals.
        volume: That to the volume at fixed concentrations. None if the volume is derived.
        stderr: The standard errors of `parameters`, if f is estimated by simulation. By name it
            also gives those of a species and of the volume.
        value_stderr: That of `value`, likewise.
        replicas: How many independent estimates it rests on.
    """

    value: Array
    parameters: Named
    initial: Named
    volume: Array | None
    stderr: Named | None
    status: Int[Array, ""]
    value_stderr: Array | None = None
    replicas: int = eqx.field(static=True, default=1)

    def __getitem__(self, name: str) -> Array:
        if name == "volume" and self.volume is not None:
            return self.volume
        return (self.initial if name in self.initial else self.parameters)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.parameters)

    def __len__(self) -> int:
        return len(self.parameters)

    def keys(self) -> Any:
        return self.parameters.keys()

    def values(self) -> Any:
        return self.parameters.values()

    def items(self) -> Any:
        return self.parameters.items()

    def largest(self, count: int | None = None) -> Named:
        """The `count` parameters that matter most, in order."""
        sizes = np.abs(np.asarray(self.parameters)).reshape(-1, len(self)).max(axis=0, initial=0.0)
        order = np.argsort(-sizes.round(9), kind="stable")[:count]
        return self.parameters.select([self.parameters.names[i] for i in order])

    def _title(self) -> str:
        if self.value.ndim:
            return "d ln f / d ln k"
        stderr = 0.0 if self.value_stderr is None else float(self.value_stderr)
        return f"d ln f / d ln k at f = {_with_error(float(self.value), stderr)}"

    def _summary(self) -> "pd.DataFrame":
        import pandas as pd

        table = self._table()
        if self.stderr is None:
            return table
        values, errors = table["sensitivity"], table["stderr"]
        if not self.value.ndim:
            values, errors = values.to_frame(), errors.to_frame()
        cells = {k: list(map(_with_error, values[k], errors[k])) for k in values.columns}
        return pd.DataFrame(cells, values.index)

    def _table(self) -> "pd.DataFrame":
        names = (*self.largest(), *(() if self.volume is None else ("volume",)))
        sources = {"sensitivity": self} | ({} if self.stderr is None else {"stderr": self.stderr})
        columns = {}
        for title, source in sources.items():
            entries = np.array([source[name] for name in names], float)
            columns[title] = Named(names, np.moveaxis(entries, 0, -1))  # pyright: ignore[reportArgumentType]
        if not self.value.ndim:
            return tables.statistics(None, columns)
        rows = {k: v.like(v.array.reshape(-1, len(v))) for k, v in columns.items()}
        return tables.statistics(np.arange(self.value.size), rows).rename_axis(index="entry")

    @over_members
    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw bars, by default of the largest sensitivities."""
        if self.value.ndim:
            raise ModelError("bars show the sensitivities of one number: have f return one")
        names = plots.chosen(names, self.largest().names)
        values = {name: self[name] for name in names}
        return plots.bars(values, ax, "d ln f / d ln k", style, self.stderr)


def _with_error(value: float, stderr: float) -> str:
    """`value ± stderr`, both to the second digit of the error."""
    if not 0 < stderr < np.inf:
        return f"{value:.6g}"
    decimals = 1 - int(np.floor(np.log10(stderr)))
    style = f".{max(decimals, 0)}f" if decimals < 7 else ".6g"
    return " ± ".join(format(round(x, decimals), style) for x in (value, stderr))
