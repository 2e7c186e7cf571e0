"""Measured time courses of one individual or many."""

import dataclasses
import datetime
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.network.named import Named
from mesokin.numerics.tracing import is_traced
from mesokin.results import plots, tables

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Data(eqx.Module):
    """Columns of measurements over time. `read_data` and `Observation.sample` make one.

    ```python
    Data([1, 2, 3], {"signal": [0.5, np.nan, 1.1]})
    ```

    Args:
        ts: The times, in order: one row for all, or a row for each individual. NaN pads the end of
            a shorter row. Negative times are before the stimulus, and `inf` is the steady state.
        values: For each column, an array of shape (times,) or (individuals, times). NaN and
            masked values are missing.
        individuals: A label for each individual, by default its number.
        replicates: Whether rows with the same time are repeated measurements of one state.
    """

    ts: Float[Array, "*individuals times"]
    values: Named
    individuals: tuple[Any, ...] | None = eqx.field(static=True)
    replicates: bool = eqx.field(static=True)

    def __init__(
        self,
        ts: ArrayLike | Sequence,
        values: Mapping[str, Any],
        individuals: Sequence[Any] | None = None,
        replicates: bool = False,
    ) -> None:
        xp: Any = jnp if is_traced(ts, values) else np
        if isinstance(values, Named):
            # On the host, taking a column compiles nothing.
            values = values.like(xp.asarray(values.array))
        times = _as_floats(ts, "the times")
        columns = [_as_floats(values[name], name) for name in values]
        shapes = {column.shape for column in columns}
        shape = next(iter(shapes), ())
        if len(shapes) != 1 or len(shape) not in (1, 2) or times.shape not in (shape, shape[-1:]):
            raise ModelError(
                "data need columns of one shape, (times,) or (individuals, times), and a time for "
                f"each value, not times of shape {times.shape} and columns of {sorted(shapes)}"
            )
        if not all(shape):
            raise ModelError("the data have no rows")
        if individuals is not None and (len(individuals),) != shape[:-1]:
            raise ModelError(f"{len(individuals)} individuals do not fit columns of shape {shape}")
        if not is_traced(times):
            _check_times(np.asarray(times))
        self.ts = jax.device_put((jnp if is_traced(ts) else np).broadcast_to(times, shape))
        absent = values.absent if isinstance(values, Named) else ()
        self.values = Named(tuple(values), jax.device_put(xp.stack(columns, -1)), absent)
        labels = range(len(self.ts)) if individuals is None else individuals
        self.individuals = tuple(labels) if len(shape) == 2 else None
        self.replicates = replicates

    @property
    def columns(self) -> tuple[str, ...]:
        return self.values.names

    def find(self, name: str) -> str | None:
        """The column called `name`, in any letter case if that leaves no doubt."""
        known = (*self.columns, *dict(self.values.absent))
        matches = [column for column in known if column.casefold() == name.casefold()]
        return name if name in known else matches[0] if len(matches) == 1 else None

    def __getitem__(self, name: str) -> Float[Array, "*individuals times"]:
        return self.values[self.find(name) or name]

    def __contains__(self, name: str) -> bool:
        return self.find(name) in self.columns

    def individual(self, label: Any) -> "Data":
        """The time course of one individual, without padding."""
        row = place_of(label, self.individuals)
        ts, values = np.asarray(self.ts)[row], np.asarray(self.values)[row]
        kept = ~np.isnan(ts)
        columns = dict(zip(self.columns, values[kept].T, strict=True))
        return dataclasses.replace(self, ts=ts[kept], values=columns, individuals=None)

    def to_dataframe(self) -> "pd.DataFrame":
        """A long table, which `read_data` reads back."""
        return long_table(self.ts, self.individuals, self.values)

    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw each column, with a line for each individual, or as points if they are snapshots."""
        ax, names = plots.axes(ax), plots.chosen(names, self.columns)
        ts = np.asarray(self.ts)
        # Rows with one time are different cells or repeats, which no course passes through in turn.
        points = ts.shape[-1] == 1 or np.any(np.diff(ts) == 0)
        for i, name in enumerate(names):
            options = plots.styled(name, len(names), style)
            values = np.asarray(self[name])
            if points:
                lines = ax.plot(ts.ravel(), values.ravel(), f"C{i}.")
            else:
                lines = ax.plot(ts.T, values.T, f"C{i}.-", lw=0.5)
            for j, line in enumerate(lines):
                line.set(**options | ({"label": None} if j else {}))
        ax.set(xlabel="time", ylabel=plots.axis_label("value", names))
        ax.legend(frameon=False)
        return ax

    def __repr__(self) -> str:
        if is_traced(self) or not eqx.is_array(self.ts) or self.ts.ndim > 2:
            return f"<Data of {listing(self.columns)}>"
        table = self.to_dataframe()
        who = "" if self.individuals is None else f" of {len(self.individuals):,} individuals"
        rows = table.to_string(index=False, max_rows=20, min_rows=10, max_cols=12)
        return f"Data: {len(table):,} rows{who}\n{rows}"


def _as_floats(values: Any, name: str) -> Any:
    """An array of floats, with NaN where `values` is masked."""
    if is_traced(values):
        return jnp.asarray(values, float)
    array = np.ma.asarray(values)
    timed = (datetime.timedelta, datetime.date, datetime.time, np.timedelta64, np.datetime64)
    # NumPy would count them in whatever unit it stores them in, such as microseconds.
    if array.dtype.kind in "mM" or (
        array.dtype == object and any(isinstance(x, timed) for x in array.flat)
    ):
        raise ModelError(
            f"{name} must be numbers in the model's unit, not durations or dates: divide by that "
            'unit, as in ts / np.timedelta64(1, "m"), or give read_data a table and time_unit='
        )
    return np.ma.filled(array.astype(float), np.nan)


def _check_times(ts: np.ndarray) -> None:
    if np.any(ts == -np.inf):
        raise ModelError("times must be finite, or inf for the steady state")
    if np.any(ts[..., 1:] < ts[..., :-1]) or np.any(np.diff(np.isnan(ts).astype(int)) < 0):
        raise ModelError("the times of each individual must be in order, with NaN only at the end")


def place_of(label: Any, individuals: tuple[Any, ...] | None) -> int:
    """The row of the individual with this label."""
    if label not in (individuals or ()):
        raise unknown_name(label, map(repr, individuals or ()), "individual")
    return (individuals or ()).index(label)


def long_table(ts: Array, individuals: tuple[Any, ...] | None, values: Named) -> "pd.DataFrame":
    """A row for each individual and time."""
    import pandas as pd

    times = np.asarray(ts).ravel()
    rows = np.asarray(values).reshape(len(times), -1)
    table = pd.DataFrame(rows, columns=pd.Index(values.names))
    table.insert(0, "time", times, allow_duplicates=True)
    if individuals is not None:
        labels = [label for label in individuals for _ in range(ts.shape[-1])]
        table.insert(0, "cell", pd.Series(labels), allow_duplicates=True)
    return tables.keeping_text(table.loc[~np.isnan(times)].reset_index(drop=True))
