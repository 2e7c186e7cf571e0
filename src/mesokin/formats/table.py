"""A data file or DataFrame as a grid of cells under its header, and those cells as numbers."""

import csv
import io
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mesokin.errors import ModelError

if TYPE_CHECKING:
    import pandas as pd

_SEPARATORS = ("\t", ";", ",")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "nd", "n.d.", "-", "<na>")
_WITH_MARK = r"[+-]?\d*{mark}\d+(?:[eE][+-]?\d+)?"
_LIKE_THOUSANDS = r"[+-]?[1-9]\d{{0,2}}{mark}\d{{3}}"


def read_grids(path: Path, sheet: str | int | None, encoding: str) -> dict[str, "pd.DataFrame"]:
    """The file's cells, indexed by line: as each separator would cut them, or sheet by sheet."""
    import pandas as pd

    if path.suffix.lower() in (".xlsx", ".xlsm"):
        options: Any = {"header": None, "dtype": object, "keep_default_na": False}
        try:
            sheets = pd.read_excel(
                path, sheet if sheet is None else [sheet], engine="openpyxl", **options
            )
        except (ValueError, KeyError, zipfile.BadZipFile) as error:
            raise ModelError(f"cannot be read as a workbook: {error}") from None
        return {f"sheet {name}": grid.set_axis(grid.index + 1) for name, grid in sheets.items()}
    try:
        text = path.read_text(encoding=encoding)
    except UnicodeError:
        raise ModelError(
            f"is not {encoding.removesuffix('-sig')} text: save it as CSV UTF-8 or xlsx, or name "
            'its encoding, such as encoding="cp1252" or "utf-16"'
        ) from None
    grids = {}
    for separator in (mark for mark in _SEPARATORS if mark in text):
        width = 1 + max(line.count(separator) for line in text.splitlines())
        try:
            grid = pd.read_csv(
                io.StringIO(text),
                sep=separator,
                names=range(width),
                dtype=object,
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except (pd.errors.ParserError, csv.Error) as error:
            raise ModelError(f"cannot be read as a table: {error}") from None
        grids[separator] = grid.set_axis(grid.index + 1)
    return grids


def tidy(cell: Any) -> Any:
    """A cell without surrounding space, or None if it marks a missing value."""
    import pandas as pd

    if isinstance(cell, str):
        return None if cell.strip().casefold() in _MISSING else cell.strip()
    return None if pd.isna(cell) else cell


def under_header(grid: "pd.DataFrame", is_time: Callable[[str], bool]) -> "pd.DataFrame | None":
    """The rows below the header, which is the row that names the time and some other column."""
    import pandas as pd

    cells = np.frompyfunc(tidy, 1, 1)(grid.to_numpy(object))
    filled = np.not_equal(cells, None)  # pyright: ignore[reportCallIssue, reportArgumentType]
    header = None
    for i, row in enumerate(cells):
        if filled[i].sum() > 1 and any(isinstance(cell, str) and is_time(cell) for cell in row):
            # Of two such rows with no numbers between them, the first is part of a title.
            header = i
        elif header is not None and any(_starts_as_number(cell) for cell in row):
            break
    if header is None:
        return None
    rows = filled.any(axis=1) & (np.arange(len(cells)) > header)
    columns = filled[header] | filled[rows].any(axis=0)
    names = ["" if cell is None else str(cell) for cell in cells[header, columns]]
    return pd.DataFrame(cells[np.ix_(rows, columns)], grid.index[rows], pd.Index(names), object)


def _starts_as_number(cell: Any) -> bool:
    return cell is not None and re.match(r"[+-]?[.,]?\d", str(cell)) is not None


def decimal_mark(table: "pd.DataFrame", separator: str) -> str:
    """The decimal mark that the cells use, if they leave no doubt."""
    texts = [
        (line, cell) for line, *row in table.itertuples() for cell in row if isinstance(cell, str)
    ]
    found = {
        mark: [item for item in texts if re.fullmatch(_WITH_MARK.format(mark=f"[{mark}]"), item[1])]
        for mark in ",."
    }
    if found[","] and found["."]:
        (a, first), (b, second) = found[","][0], found["."][0]
        raise ModelError(
            f"line {a} has {first} but line {b} has {second}: use one decimal mark, and no "
            "thousands separator"
        )
    mark = "," if found[","] else "."
    pattern = _LIKE_THOUSANDS.format(mark=f"[{mark}]")
    doubtful = found[mark] and (mark == "," or separator == ";")
    if doubtful and all(re.fullmatch(pattern, cell) for _, cell in found[mark]):
        line, cell = found[mark][0]
        raise ModelError(
            f"line {line}: the {mark!r} in {cell} could mark decimals or thousands: pass "
            f"decimal={mark!r}, or save the file without thousands separators"
        )
    return mark


def as_numbers(cells: "pd.Series", decimal: str) -> tuple[np.ndarray, "pd.Series"]:
    """A column's numbers, NaN where it has none, and the cells that hold something else."""

    def number(cell: Any) -> float:
        if isinstance(cell, str):
            if "_" in cell or (decimal == "," and "." in cell):
                return np.nan
            cell = cell.replace(decimal, ".").replace("−", "-")
        try:
            return float(cell)
        except (TypeError, ValueError):
            return np.nan

    numbers = np.array([number(cell) for cell in cells], float)
    return numbers, cells.loc[~np.isfinite(numbers) & cells.notna().to_numpy()]
