"""The time column: which it is, and its numbers, durations or dates as times."""

import datetime
import re
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mesokin.errors import ModelError, listing
from mesokin.observation.tables import headings
from mesokin.observation.tables.cells import as_numbers
from mesokin.observation.tables.individuals import label_names

if TYPE_CHECKING:
    import pandas as pd

SECONDS = {"ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
FORMATS = ("h:mm", "mm:ss")

_CLOCK = re.compile(r"(?:(\d+)(?:\.| days?,? ))?(\d+):([0-5]\d)(?::([0-5]\d))?([.,]\d+)?")
_AMOUNT = re.compile(rf"(\d+(?:\.\d+)?) ?({headings.TIME_UNIT})\b\s*", re.I)
_STAMP = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d.*)?|\d\d?(?::\d\d){1,2} ?[AP]M", re.I)
# A workbook holds a duration of a day or more as a date counted from here.
_EXCEL_ZERO = datetime.datetime(1899, 12, 31)


class TimeOptions(NamedTuple):
    """`time_unit`, `time_zero` and `time_format` of `read_data`."""

    unit: str | None
    zero: Any
    format: str | None


def time_column(cells: "pd.DataFrame") -> str:
    """The column whose name says that it is the time."""
    ranks = {name: rank for name in cells if (rank := headings.time_rank(name)) is not None}
    if not ranks:
        raise ModelError("no column is left that names the time: name one with time=")
    best = min(ranks.values())
    found = [name for name, rank in ranks.items() if rank == best]
    if best == headings.BARE_T and headings.time_unit_in(found[0]) is None:
        found += [name for name in cells if headings.TIME_WORD.fullmatch(name)]
    if len(found) > 1:
        raise ModelError(f"{listing(found)} could each be the time: choose one with time=")
    if found == ["T"] and not _spans_time(cells, "T"):
        raise ModelError(
            'T could be the time, a temperature or a species: pass time="T", or name the time '
            "column with time="
        )
    return found[0]


def _spans_time(cells: "pd.DataFrame", name: str) -> bool:
    """Whether it stands where times do, first among the numbers, and starts near zero."""
    earlier = cells.columns[: list(cells.columns).index(name)].drop(label_names(cells), "ignore")
    if any(np.isfinite(as_numbers(cells.loc[:, other], ".")[0]).any() for other in earlier):
        return False
    values = as_numbers(cells.loc[:, name].map(lambda cell: str(cell).replace(",", ".")), ".")[0]
    values = values[np.isfinite(values)]
    return len(values) == 0 or values.min() <= values.max() / 2


def as_times(
    cells: "pd.Series", heading: str, decimal: str, options: TimeOptions, continued: np.ndarray
) -> np.ndarray:
    """The times. `continued` marks the rows that follow one of the same individual."""
    import pandas as pd

    for place in cells.index[cells.isna().to_numpy()]:
        raise ModelError(f"{place}: the time is missing")
    stated = headings.time_unit_in(heading)
    zero = pd.Series([0 if options.zero is None else options.zero], ["time_zero"], object)
    numbers, others = as_numbers(cells, decimal)
    if others.empty:
        if np.isnan(origin := as_numbers(zero, ".")[0][0]):
            raise ModelError(f"the times are numbers, so time_zero is one, not {options.zero!r}")
        if options.unit and not stated:
            raise ModelError(
                f"the heading {cells.name} states no unit that time_unit= could convert from: "
                "add one, as in time (s), or leave time_unit= out"
            )
        if not (options.unit and stated):
            return numbers - origin
        return (numbers - origin) * SECONDS[stated] / SECONDS[options.unit]

    form = options.format or _format_of(cells, heading)
    # Where most cells are plain numbers, the fault is in the others.
    for place, cell in others.items():
        _seconds(cell, form, place, cells.name)
    seconds = np.array([_seconds(cell, form, place, cells.name) for place, cell in cells.items()])
    _refuse_midnight(cells, seconds, continued)
    if options.zero is None:
        _refuse_time_of_day(cells, seconds)
    elif _is_stamp(options.zero) != _is_stamp(cells.iloc[0]):
        raise ModelError(f"write time_zero as the times are written, such as '{cells.iloc[0]}'")
    if (unit := options.unit or stated) is None:
        warnings.warn(
            f"times such as {cells.iloc[-1]} were read as seconds: pass the model's unit of time, "
            'as time_unit="s", "min" or "h"',
            stacklevel=4,
        )
    # Dates, counted from 1970, are exact to a microsecond only.
    elapsed = np.round(seconds - _seconds(zero.iloc[0], form, "time_zero", cells.name), 6)
    return elapsed / SECONDS[unit or "s"]


def _format_of(cells: "pd.Series", heading: str) -> str | None:
    """What `10:30` means, if the file says."""
    if re.search(r"(?<!:)\bmm?:ss\b", heading, re.I):
        return "mm:ss"
    if re.search(r"\bhh?:mm\b(?!:)", heading, re.I):
        return "h:mm"
    # Readers that leave out the hours at first add them from 1:00:00 on.
    return "mm:ss" if any(str(cell).count(":") == 2 for cell in cells) else None


def _is_stamp(cell: Any) -> bool:
    if isinstance(cell, datetime.date):
        return cell.year > _EXCEL_ZERO.year + 1
    return _STAMP.fullmatch(str(cell)) is not None


def _seconds(cell: Any, form: str | None, place: Any, column: Any) -> float:
    import pandas as pd

    if _is_stamp(cell):
        if not pd.isna(stamp := pd.to_datetime(cell, errors="coerce")):
            return stamp.timestamp()
    elif isinstance(cell, datetime.datetime):
        return (cell - _EXCEL_ZERO).total_seconds()
    elif isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    sign = -1 if str(cell)[0] in "-−" else 1
    text = str(cell).lstrip("-−")
    if clock := _CLOCK.fullmatch(text):
        days, first, second, third, fraction = clock.groups()
        if third is None and form is None:
            raise ModelError(
                f"{place}: {cell!r} in the column {column} could be hours and minutes, or minutes "
                'and seconds: pass time_format="h:mm" or "mm:ss"'
            )
        last = 60 if third is None and form == "h:mm" else 1
        fields = [int(field) for field in (third, second, first) if field is not None]
        count = sum(field * 60**i for i, field in enumerate(fields))
        count += float(f"0.{fraction[1:]}") if fraction else 0.0
        return sign * (int(days or 0) * SECONDS["d"] + count * last)
    spaced = re.sub(r"(?<=[a-z])(?=\d)", " ", text)
    if text == "0" or (text and not _AMOUNT.sub("", spaced)):
        amounts = _AMOUNT.findall(spaced)
        return sign * sum(float(n) * SECONDS[headings.time_unit_in(u) or ""] for n, u in amounts)
    raise ModelError(
        f"{place}: {str(cell)!r} in the column {column} is not a time: write all times as plain "
        "numbers, or all in a form such as 1:30:00, 90 min or 2027-01-31 14:30"
    )


def _refuse_midnight(cells: "pd.Series", seconds: np.ndarray, continued: np.ndarray) -> None:
    """A spreadsheet shows 24:10:00 as 0:10:00, which would be sorted to the start."""
    steps = np.diff(seconds)
    usual = 1.5 * steps.max(initial=0.0)
    for i in np.flatnonzero(continued[1:] & (steps < 0) & (steps + SECONDS["d"] <= usual)).tolist():
        raise ModelError(
            f"{cells.index[i + 1]}: the clock starts again after {cells.iloc[i]}: write 24:10:00 "
            "and so on, which a spreadsheet does in the format [h]:mm:ss, or add the dates"
        )


def _refuse_time_of_day(cells: "pd.Series", seconds: np.ndarray) -> None:
    first = cells.iloc[int(seconds.argmin())]
    if _is_stamp(first):
        raise ModelError(f"the times are dates: say when t = 0 is, as in time_zero='{first}'")
    # A course that starts within an hour, or within a few of its own steps, counts from its start.
    late = seconds.min() > max(SECONDS["h"], 3 * np.diff(np.unique(seconds)).max(initial=0.0))
    if late and seconds.max() < SECONDS["d"] and re.fullmatch(r"[\d:.]+", str(first)):
        raise ModelError(
            f"{first} could be a time of day or the time since the start: say when t = 0 is, with "
            f"time_zero='{first}' or time_zero=0"
        )
