"""Time courses from the tables that laboratories save."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.filtering.data import Data
from mesokin.formats.table import as_numbers, decimal_mark, read_grids, under_header
from mesokin.network.named import Named, as_names

if TYPE_CHECKING:
    import pandas as pd

_UNIT = r"(?:ms|s|secs?|seconds?|mins?|minutes?|h|hrs?|hours?|d|days?)"
_TIME = re.compile(rf"(?:t|times?|time[ _]?points?)(?:[ _/]+{_UNIT}|\s*[(\[].*[)\]])?", re.I)
_CELL = re.compile(r"id|(?:cell|individual|subject|track|run)(?:[ _]?(?:id|number|no))?", re.I)
_SUMMARY = re.compile(r"total|sum|mean|average|avg|median|sd|stdev|sem", re.I)


def read_data(
    source: "str | os.PathLike[str] | pd.DataFrame",
    *,
    time: str | None = None,
    cell: str | Sequence[str] | None = None,
    observable: str | None = None,
    replicates: bool = False,
    decimal: str | None = None,
    sheet: str | int | None = None,
    encoding: str = "utf-8-sig",
) -> Data:
    """Read a CSV, TSV or xlsx file or a DataFrame: a time column and a column for each quantity.

    Args:
        source: The file or table.
        time: The time column, if it is not called `time` or `t`, with or without a unit.
        cell: The column or columns that tell individuals apart, if not `cell`, `individual`,
            `subject`, `track`, `run` or `id`. With `cell=()` there is none.
        observable: Says that each column is one individual's course of this observable.
        replicates: Whether rows with the same time are repeated measurements of one state.
        decimal: `"."` or `","`, for a file that leaves it in doubt.
        sheet: The sheet of a workbook, if several hold data.
        encoding: That of a text file.
    """
    import pandas as pd

    if decimal not in (None, ".", ","):
        raise ModelError(f'decimal is "." or ",", not {decimal!r}')
    if not isinstance(source, str | os.PathLike | pd.DataFrame):
        raise ModelError(
            f"read_data takes a file's path or a DataFrame, not {type(source).__name__}"
        )

    def is_time(name: str) -> bool:
        return _TIME.fullmatch(name) is not None if time is None else _same(name, time)

    try:
        if isinstance(source, pd.DataFrame):
            frame = source.reset_index() if any(source.index.names) else source
            grids = {"": pd.DataFrame([list(frame.columns), *frame.to_numpy(object)], dtype=object)}
        else:
            grids = read_grids(Path(source), sheet, encoding)
        separator, table = _find_table(grids, is_time, time)
        return _arrange(table, separator, is_time, cell, observable, replicates, decimal)
    except OSError as error:
        raise ModelError(f"{source}: {error.strerror}") from None
    except ModelError as error:
        if isinstance(source, pd.DataFrame):
            raise ModelError(re.sub(r"\bline (?=\d)", "row ", str(error))) from None
        raise ModelError(f"{source}: {error}") from None


def _same(a: str, b: str) -> bool:
    return a.casefold() == b.casefold()


def _find_table(
    grids: dict[str, "pd.DataFrame"], is_time: Callable[[str], bool], time: str | None
) -> tuple[str, "pd.DataFrame"]:
    tables = {k: t for k, grid in grids.items() if (t := under_header(grid, is_time)) is not None}
    if not tables:
        raise ModelError(
            f"no row names the column {time or 'time'} beside others, with commas, semicolons or "
            "tabs between them: add a header, name the time column with time=, or, for cells that "
            "were measured at rest, add a time column of zeros"
        )
    if len(tables) > 1 and all(name.startswith("sheet") for name in tables):
        raise ModelError(f"{listing(tables)} all hold data: choose one with sheet=")
    separator, table = max(tables.items(), key=lambda item: sum(map(bool, item[1].columns)))
    if table.empty:
        raise ModelError("there are no rows below the header")
    # An index that pandas or R wrote comes first and has no name. Any other such column is a slip.
    table = table.iloc[:, 1:] if table.columns[0] == "" else table
    names = list(table.columns)
    if "" in names:
        line = table.iloc[:, names.index("")].first_valid_index()
        raise ModelError(
            f"line {line} has a value in a column with no name: name every column, and if numbers "
            "have decimal commas, separate them with semicolons"
        )
    for name in (name for name in names if names.count(name) > 1):
        raise ModelError(f"two columns are called {name}")
    return separator, table


def _only(names: list[str], role: str) -> list[str]:
    if len(names) > 1:
        raise ModelError(f"{listing(names)} could each be the {role}: choose one with {role}=")
    return names


def _arrange(
    table: "pd.DataFrame",
    separator: str,
    is_time: Callable[[str], bool],
    cell: str | Sequence[str] | None,
    observable: str | None,
    replicates: bool,
    decimal: str | None,
) -> Data:
    names = list(table.columns)
    clocks = [name for name in names if is_time(name)]
    # Beside a column that says "time", T is more likely a species or a temperature.
    (clock,) = _only([name for name in clocks if not _same(name, "t")] or clocks, "time")
    if cell is None:
        labels = [] if observable else _only([k for k in names if _CELL.fullmatch(k)], "cell")
    else:
        labels = [_named(name, names) for name in as_names(cell)]
    if labels and observable:
        raise ModelError("with observable= each column is a cell, so cell= does not apply")
    measured = table.drop(columns=labels)
    columns, texts = _numeric(measured, clock, decimal or decimal_mark(measured, separator))
    ts = columns.pop(clock)
    for line, t in zip(table.index, ts, strict=True):
        if not t >= 0:
            fault = "is missing" if np.isnan(t) else "is negative, and every model starts at t = 0"
            raise ModelError(f"line {line}: the time {fault}")
    if not columns or (observable and texts):
        name, reason = next(iter(texts.items()), ("there", "is no column of measurements"))
        raise ModelError(f"{name} {reason}")

    values, order = np.stack(list(columns.values()), axis=-1), np.argsort(ts, kind="stable")
    if observable:
        _refuse_summaries(columns, "column")
        return Data(ts[order], {observable: values[order].T}, list(columns), replicates)
    individuals = None
    if labels:
        individuals, ts, values = _by_individual(table.loc[:, labels], ts, values)
        _refuse_summaries(individuals, "row")
    else:
        ts, values = ts[order], values[order]
    named = Named(tuple(columns), jnp.asarray(values), tuple(texts.items()))
    return Data(ts, named, individuals, replicates)


def _refuse_summaries(individuals: Iterable[Any], kind: str) -> None:
    for label in individuals:
        if _SUMMARY.fullmatch(str(label)):
            raise ModelError(f"the {kind} {label!r} looks like a summary, not a cell: delete it")


def _named(name: str, names: list[str]) -> str:
    for column in sorted(names, key=lambda column: column != name):
        if _same(column, name):
            return column
    raise unknown_name(name, names, "column")


def _numeric(
    table: "pd.DataFrame", clock: str, decimal: str
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The columns of numbers, and for each column of text the reason why it is left out."""
    columns, texts = {}, {}
    for name, cells in table.items():
        numbers, others = as_numbers(cells, decimal)
        if others.empty:
            columns[name] = numbers
        elif name == clock or np.isfinite(numbers).any():
            raise ModelError(
                f"line {others.index[0]}: {str(others.iloc[0])!r} in the column {name} is not a "
                "finite number: write plain numbers, and leave a missing value empty"
            )
        else:
            texts[name] = f"is a column of text, such as {str(others.iloc[0])!r}, not of numbers"
    return columns, texts


def _by_individual(
    labels: "pd.DataFrame", ts: np.ndarray, values: np.ndarray
) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """The individuals in order of appearance, and a padded row of times and values for each."""
    if (unlabelled := labels.isna().to_numpy().any(axis=1)).any():
        raise ModelError(
            f"line {labels.index[int(np.argmax(unlabelled))]}: {listing(labels.columns)} is missing"
        )
    keys = [tuple(map(_label, row)) for row in labels.to_numpy(object)]
    numbers = {key: i for i, key in enumerate(dict.fromkeys(keys))}
    owners = np.array([numbers[key] for key in keys])
    order, lengths = np.lexsort((ts, owners)), np.bincount(owners)
    filled = np.arange(lengths.max()) < lengths[:, None]
    times, table = np.full(filled.shape, np.nan), np.full((*filled.shape, values.shape[1]), np.nan)
    times[filled], table[filled] = ts[order], values[order]
    return [key[0] if len(key) == 1 else key for key in numbers], times, table


def _label(cell: Any) -> Any:
    """A whole number as such, so that a label is the same in a text file and in a workbook."""
    text = str(cell)
    return int(text.removesuffix(".0")) if re.fullmatch(r"(0|[1-9]\d*)(\.0)?", text) else text
