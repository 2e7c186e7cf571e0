"""A data file as a grid of cells, and those cells as numbers."""

import csv
import io
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mesokin.errors import ModelError, unknown_name

if TYPE_CHECKING:
    import pandas as pd

_SEPARATORS = ("\t", ";", ",")
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "nd", "n.d.", "-", "<na>")
_NUMBER = re.compile(r"[-+−]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?")
_WITH_MARK = r"[+-]?\d*{mark}\d+(?:[eE][+-]?\d+)?"
_LIKE_THOUSANDS = r"[+-]?[1-9]\d{{0,2}}{mark}\d{{3}}"


def read_grids(path: Path, sheet: str | int | None, encoding: str) -> dict[str, "pd.DataFrame"]:
    """The file's cells, indexed by line: as each separator would cut them, or sheet by sheet."""
    import pandas as pd

    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return _read_sheets(path, sheet)
    try:
        text = path.read_text(encoding=encoding)
    except LookupError:
        raise ModelError(
            f"there is no encoding {encoding!r}: what Windows calls ANSI is "
            'encoding="cp1252" in western languages, and its Unicode is "utf-16"'
        ) from None
    except UnicodeError:
        # Some instruments give their text files the suffix .xls, so that alone says nothing.
        if path.suffix.lower() in _OTHER_WORKBOOKS:
            raise ModelError(
                f"{path.suffix} workbooks cannot be read: save it as xlsx. If it is text that an "
                'instrument wrote, name its encoding, such as encoding="utf-16"'
            ) from None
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


def _read_sheets(path: Path, sheet: str | int | None) -> dict[str, "pd.DataFrame"]:
    # pandas would read an error such as #DIV/0! as an empty cell.
    import openpyxl
    import pandas as pd

    try:
        book = openpyxl.load_workbook(path, data_only=True)
    except (ValueError, KeyError, zipfile.BadZipFile) as error:
        raise ModelError(f"cannot be read as a workbook: {error}") from None
    pages = {page.title: page for page in book.worksheets}
    if isinstance(sheet, int) and -len(pages) <= sheet < len(pages):
        sheet = list(pages)[sheet]
    if sheet is not None and sheet not in pages:
        raise unknown_name(sheet, pages, "sheet")
    grids = {
        f"sheet {name}": pd.DataFrame(list(page.values), dtype=object)
        for name, page in pages.items()
        if sheet in (None, name)
    }
    return {name: grid.set_axis(grid.index + 1) for name, grid in grids.items()}


def tidied(grid: "pd.DataFrame", missing: Collection[str]) -> "pd.DataFrame":
    """The cells without surrounding space, and None for each that marks a missing value."""
    import pandas as pd

    marks = {*_MISSING, *(mark.casefold() for mark in missing)}

    def tidy(cell: Any) -> Any:
        if isinstance(cell, str):
            return None if cell.strip().casefold() in marks else cell.strip()
        return None if pd.isna(cell) else cell

    cells = np.frompyfunc(tidy, 1, 1)(grid.to_numpy(object))
    return pd.DataFrame(cells, grid.index, dtype=object)


def is_number(cell: Any) -> bool:
    """Whether a cell holds a number, with either decimal mark."""
    return cell is not None and _NUMBER.fullmatch(str(cell)) is not None


def starts_as_number(cell: Any) -> bool:
    """Whether a cell could hold a time: a number, `0:10:00`, `10 min` or a date."""
    return cell is not None and re.match(r"[-+−]?[.,]?\d", str(cell)) is not None


def decimal_mark(table: "pd.DataFrame", separator: str) -> str:
    """The decimal mark that the cells use, if they leave no doubt."""
    texts = [
        (place, cell) for place, *row in table.itertuples() for cell in row if isinstance(cell, str)
    ]
    found = {
        mark: [item for item in texts if re.fullmatch(_WITH_MARK.format(mark=f"[{mark}]"), item[1])]
        for mark in ",."
    }
    if found[","] and found["."]:
        (a, first), (b, second) = found[","][0], found["."][0]
        raise ModelError(
            f"{a} has {first} but {b} has {second}: use one decimal mark, and no "
            "thousands separator"
        )
    mark = "," if found[","] else "."
    pattern = _LIKE_THOUSANDS.format(mark=f"[{mark}]")
    doubtful = found[mark] and (mark == "," or separator == ";")
    if doubtful and all(re.fullmatch(pattern, cell) for _, cell in found[mark]):
        place, cell = found[mark][0]
        raise ModelError(
            f"{place}: the {mark!r} in {cell} could mark decimals or thousands: pass "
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
