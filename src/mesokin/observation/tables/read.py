"""Time courses from the tables that laboratories save."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from mesokin.errors import ModelError, unknown_name
from mesokin.network.named import Named, as_names
from mesokin.observation.data import Data
from mesokin.observation.tables import headings
from mesokin.observation.tables.cells import as_numbers, decimal_mark, read_grids, tidied
from mesokin.observation.tables.individuals import (
    by_individual,
    cell_columns,
    label_columns,
    label_names,
)
from mesokin.observation.tables.layout import Table, find_table
from mesokin.observation.tables.times import FORMATS, SECONDS, TimeOptions, as_times, time_column

if TYPE_CHECKING:
    import pandas as pd


class _Reading(NamedTuple):
    """What both layouts need to turn a table's cells into data."""

    clock: str
    heading: str
    separator: str
    decimal: str | None
    times: TimeOptions
    replicates: bool


def read_data(
    source: "str | os.PathLike[str] | pd.DataFrame",
    *,
    time: str | None = None,
    cell: str | Sequence[str] | None = None,
    observable: str | None = None,
    replicates: bool = False,
    time_unit: str | None = None,
    time_zero: Any = None,
    time_format: str | None = None,
    ignore: str | Sequence[str] | None = None,
    missing: str | Sequence[str] = (),
    transposed: bool | None = None,
    header: int | None = None,
    decimal: str | None = None,
    sheet: str | int | None = None,
    encoding: str = "utf-8-sig",
) -> Data:
    """Read a CSV, TSV or xlsx file or a DataFrame: a time column and a column for each quantity.

    Where a table can be read in two ways, the error names the option that settles it.

    Args:
        source: The file or table.
        time: The time column, if it is not called `time` or `t`, with or without a unit.
        cell: The column or columns that tell individuals apart, if not `cell`, `track` or the
            like. With `cell=()` there is none. With `observable`, the columns that are cells.
        observable: Says that each column is one individual's course of this observable. Blanks,
            summaries, temperatures and cycle numbers are left out.
        replicates: Whether rows with the same time are repeated measurements of one state.
        time_unit: The model's unit, `"ms"`, `"s"`, `"min"`, `"h"` or `"d"`. Times such as
            `1:30:00`, and numbers whose heading states a unit, are converted to it.
        time_zero: The time that is t = 0, written as the file writes times.
        time_format: `"h:mm"` or `"mm:ss"`, for times such as `10:30`.
        ignore: Columns to leave out.
        missing: Further words that mark a missing value, such as `"OVRFLW"`.
        transposed: Whether the times run along a row, for a file that leaves it in doubt.
        header: The line that names the time, if several tables follow each other.
        decimal: `"."` or `","`, for a file that leaves it in doubt.
        sheet: The sheet of a workbook, if several hold data.
        encoding: That of a text file.
    """
    import pandas as pd

    _check_choice("decimal", decimal, (".", ","))
    _check_choice("time_unit", time_unit, tuple(SECONDS))
    _check_choice("time_format", time_format, FORMATS)
    if not isinstance(source, str | os.PathLike | pd.DataFrame):
        raise ModelError(
            f"read_data takes a file's path or a DataFrame, not {type(source).__name__}"
        )

    def rank(name: str) -> int | None:
        if time is None:
            return headings.time_rank(name)
        return int(name != time) if _same(name, time) else None

    try:
        if isinstance(source, pd.DataFrame):
            if transposed is None and rank(str(source.index.name)) is not None:
                transposed = False
            frame = source.reset_index() if any(source.index.names) else source
            grids = {"": pd.DataFrame([list(frame.columns), *frame.to_numpy(object)], dtype=object)}
        else:
            grids = read_grids(Path(source), sheet, encoding)
        grids = {key: tidied(grid, as_names(missing)) for key, grid in grids.items()}
        if (found := find_table(grids, rank, header, transposed)) is None:
            raise ModelError(
                f"no row names the column {time or 'time'} beside others, with commas, semicolons "
                "or tabs between them: add a header, name the time column with time=, or, for "
                "cells that were measured at rest, add a time column of zeros"
            )
        separator, table = found
        table = table._replace(cells=table.cells.drop(columns=_named(ignore or (), table.cells)))
        clock = time_column(table.cells) if time is None else _named(time, table.cells)[0]
        heading = f"{clock} {table.subheadings[clock]}"
        times = TimeOptions(time_unit, time_zero, time_format)
        reading = _Reading(clock, heading, separator, decimal, times, replicates)
        if observable:
            return _wide(table, reading, observable, cell, trusted=ignore is not None)
        return _long(table.cells, reading, cell)
    except OSError as error:
        raise ModelError(f"{source}: {error.strerror}") from None
    except ModelError as error:
        if isinstance(source, pd.DataFrame):
            raise ModelError(re.sub(r"\bline (?=\d)", "row ", str(error))) from None
        raise ModelError(f"{source}: {error}") from None


def _check_choice(option: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise ModelError(f"{option} is {' or '.join(map(repr, choices))}, not {value!r}")


def _same(a: str, b: str) -> bool:
    return a.casefold() == b.casefold()


def _named(names: str | Sequence[str], cells: "pd.DataFrame") -> list[str]:
    """The column of each name, in another letter case if there is none in the same."""
    columns = []
    for name in map(str, as_names(names)):
        matches = [name] if name in cells else [k for k in cells if _same(k, name)]
        if not matches:
            raise unknown_name(name, cells, "column")
        columns.append(matches[0])
    return columns


def _wide(
    table: Table, reading: _Reading, name: str, cell: str | Sequence[str] | None, trusted: bool
) -> Data:
    """A column for each individual."""
    clock = reading.clock
    labels = _named(cell, table.cells) if cell else cell_columns(table, clock, trusted)
    for label in filter(headings.CELL.fullmatch, labels):
        raise ModelError(
            f"observable= makes each column a cell, but {label} seems to number the cells: leave "
            f"observable= out, or pass ignore={label!r}"
        )
    cells = table.cells.loc[:, [clock, *labels]]
    # A plate reader that was stopped early lists the other cycles with no time, or with 0:00:00.
    unread = cells[labels].isna().all(axis=1) & (cells[clock].isna() | cells[clock].duplicated())
    cells = cells.loc[~unread]
    decimal = reading.decimal or decimal_mark(cells, reading.separator)
    continued = np.full(len(cells), not reading.replicates)
    ts = as_times(cells.loc[:, clock], reading.heading, decimal, reading.times, continued)
    columns, texts = _numeric(cells.loc[:, labels], decimal)
    for label, reason in texts.items():
        raise ModelError(f"{label} {reason}: leave it out with ignore={label!r}")
    order = np.argsort(ts, kind="stable")
    values = np.stack(list(columns.values()))[:, order]
    return Data(ts[order], {name: values}, labels, reading.replicates)


def _long(cells: "pd.DataFrame", reading: _Reading, cell: str | Sequence[str] | None) -> Data:
    """A row for each individual and time."""
    clock = reading.clock
    if "POSITION_T" in cells and "TRACK_ID" in cells and cell != ():
        cells = cells.dropna(subset="TRACK_ID")  # TrackMate also lists the spots in no track
        if cells.empty:
            raise ModelError("no spot has a TRACK_ID: pass cell=() to read them as snapshots")
    given = None if cell is None else _named(cell, cells)
    marks = [name for name in given or label_names(cells) if name != clock]
    decimal = reading.decimal or decimal_mark(cells.drop(columns=marks), reading.separator)
    same_labels = np.asarray((cells[marks] == cells[marks].shift()).all(axis=1))
    continued = same_labels & (not reading.replicates)
    ts = as_times(cells.loc[:, clock], reading.heading, decimal, reading.times, continued)
    labels = label_columns(cells, clock, ts, reading.replicates) if given is None else given
    # A group that was found, such as the replicate, stays a column by which to select rows.
    measured = cells.drop(columns=[clock, *(labels[-1:] if given is None else labels)])
    columns, texts = _numeric(measured, decimal)
    values = np.stack(list(columns.values()), axis=-1)
    if labels:
        individuals, ts, values = by_individual(cells.loc[:, labels], ts, values)
    else:
        order = np.argsort(ts, kind="stable")
        individuals, ts, values = None, ts[order], values[order]
    named = Named(tuple(columns), jax.device_put(values), tuple(texts.items()))
    return Data(ts, named, individuals, reading.replicates)


def _numeric(cells: "pd.DataFrame", decimal: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The columns of numbers, and for each column of text the reason why it is left out."""
    columns, texts = {}, {}
    for name, column in cells.items():
        numbers, others = as_numbers(column, decimal)
        if others.empty:
            columns[name] = numbers
        elif np.isfinite(numbers).any():
            text = str(others.iloc[0])
            raise ModelError(
                f"{others.index[0]}: {text!r} in the column {name} is not a finite number: write "
                f"plain numbers, or pass missing={text!r} or ignore={name!r}"
            )
        else:
            texts[name] = f"is a column of text, such as {str(others.iloc[0])!r}, not of numbers"
    if not columns:
        name, reason = next(iter(texts.items()), ("there", "is no column of measurements"))
        raise ModelError(f"{name} {reason}")
    return columns, texts


def as_data(data: Any) -> Any:
    """A DataFrame as `read_data` reads it, and anything else as it is."""
    if isinstance(data, Data):
        return data
    import pandas as pd

    return read_data(data) if isinstance(data, pd.DataFrame) else data
