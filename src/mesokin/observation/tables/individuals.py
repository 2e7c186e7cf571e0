"""Which rows, or which columns, of a table are one individual."""

import itertools
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from mesokin.errors import ModelError, listing
from mesokin.observation.tables import headings
from mesokin.observation.tables.cells import is_number
from mesokin.observation.tables.layout import Table

if TYPE_CHECKING:
    import pandas as pd

# That this many cells, and just those with the highest numbers, all vanish and return is no chance.
_MANY_CELLS = 5
# Of the numbers in a sample, quality control may have removed the rest.
_NUMBERS_KEPT = 0.8


def cell_columns(table: Table, clock: str, trusted: bool) -> list[str]:
    """The columns that are cells, in a wide table. `trusted` says that the user has seen to it."""
    others = [name for name in table.cells if name != clock]
    names = [k for k in others if not headings.is_not_a_cell(k, table.subheadings[k])]
    usual = [name for name in names if headings.ONE_OF_MANY.fullmatch(name)]
    if len(usual) < 2:
        usual = [name for name in names if not headings.mentions_summary(name)]
    odd = [name for name in names if name not in usual]
    if usual and odd and not trusted:
        raise ModelError(
            f"{listing(odd)} may not be a cell as {listing(usual, 2)} are: pass ignore={odd} "
            "to leave it out, or ignore=() if it is one"
        )
    return names


def label_names(cells: "pd.DataFrame") -> list[str]:
    """The columns whose name says that they label a cell, or a group of cells."""
    return [k for k in cells if headings.CELL.fullmatch(k) or headings.GROUP.fullmatch(k)]


def label_columns(table: "pd.DataFrame", clock: str, ts: np.ndarray, replicates: bool) -> list[str]:
    """The columns that tell individuals apart in a long table. The last numbers them."""
    cells = {str(name): column for name, column in table.items()}
    codes = {name: _codes(cells[name]) for name in cells} | {clock: _codes(ts)}
    groups = [k for k in cells if headings.GROUP.fullmatch(k) and _is_label(cells[k])]
    found = [name for name in cells if headings.CELL.fullmatch(name) and name != clock]
    # Trackers number every spot, and say in another column to which track it belongs.
    spots = [name for name in found if name.casefold() == "id" and _distinct(codes[name])]
    found = [name for name in found if name not in spots]
    if len(found) > 1:
        raise ModelError(f"{listing(found)} could each be the cell: choose one with cell=")
    if found:
        return _with_groups(found[0], clock, groups, cells, codes, ts, replicates)
    if _distinct(codes[clock]):
        for name in (k for k in groups if _is_surely_group(cells[k]) and _overlap(codes[k], ts)):
            raise ModelError(
                f"the rows of each {name} could be a time course of their own: pass "
                f"cell={name!r}, or cell=() if all are one course"
            )
        return spots
    tracks = [k for k in cells if _is_label(cells[k]) and _distinct(codes[k], codes[clock])]
    if spots and tracks and len(cells) > 3:
        raise ModelError(
            f"{spots[0]} differs in every row, and {tracks[0]} could join rows into tracks: pass "
            f"cell={tracks[0]!r}, or cell={spots[0]!r} if each row is another cell"
        )
    return spots or ([] if replicates else list(filter(headings.WELL.fullmatch, tracks)))


def _with_groups(
    label: str,
    clock: str,
    groups: list[str],
    cells: dict[str, "pd.Series"],
    codes: dict[str, np.ndarray],
    ts: np.ndarray,
    replicates: bool,
) -> list[str]:
    """`label`, after the columns within which it counts anew."""
    ids, times = codes[label], codes[clock]
    if _numbered_at_each_time(cells[label], ts):
        return [*groups, clock, label]
    shared = [name for name in groups if _count(ids, codes[name]) > _count(ids)]
    if shared and not _distinct(ids, times):
        if replicates:
            return [label]
        if _distinct(ids, times, *(codes[name] for name in shared)):
            return [*shared, label]
    shared = [name for name in shared if _is_surely_group(cells[name])]
    shared = shared or [k for k in cells if k != clock and _marks_restarts(codes[k], ids, ts)]
    if not (shared or replicates or _distinct(ids, times)):
        texts = (k for k in cells if not is_number(cells[k].iloc[0]) and _is_label(cells[k]))
        shared = [name for name in texts if _distinct(ids, times, codes[name])][:1]
    if shared:
        raise ModelError(
            f"one {label} has several values of {listing(shared)}: pass cell={[*shared, label]} "
            f"if these are different cells, or cell={label!r} if they are the same"
        )
    return [label]


def _numbered_at_each_time(labels: "pd.Series", ts: np.ndarray) -> bool:
    """Whether these are snapshots, in which cell 1 of one sample is not cell 1 of the next.

    Each sample then holds the first numbers, as many as it has cells. A track that ends or has a
    gap may have any number.
    """
    import pandas as pd

    names = labels.map(_label)
    ranks = pd.factorize(names, sort=all(isinstance(name, int) for name in names))[0] + 1
    samples = pd.Series(ranks).groupby(ts)
    sizes, tops = np.asarray(samples.nunique()), np.asarray(samples.max())
    if len(tops) < 2 or np.any(sizes < _NUMBERS_KEPT * tops):
        return False
    around = np.minimum(np.maximum.accumulate(tops), np.maximum.accumulate(tops[::-1])[::-1])
    returning, gapless = (around - tops).max(), np.array_equal(sizes, tops)
    if gapless and returning >= _MANY_CELLS:
        return True
    restless = gapless and np.diff(sizes).all()
    telling = (returning and np.ptp(sizes) > 1) or sizes.min() >= _MANY_CELLS
    if returning >= _MANY_CELLS or (restless and telling):
        raise ModelError(
            f"{labels.name} seems to count anew at each time, as in snapshots: pass cell=() if "
            f"each row is another cell, or cell={labels.name!r} if cells were followed over time"
        )
    return False


def _marks_restarts(column: np.ndarray, ids: np.ndarray, ts: np.ndarray) -> bool:
    """Whether a column changes just where a cell's rows go back in time, to another course."""
    order = np.argsort(ids, kind="stable")
    same = np.diff(ids[order]) == 0
    restarts, changes = same & (np.diff(ts[order]) <= 0), same & (np.diff(column[order]) != 0)
    starts = np.flatnonzero(np.r_[True, restarts | ~same, True])
    # Rows in no order make many courses of a single row.
    lone = np.mean(np.diff(starts) == 1) > 0.25
    return bool(restarts.any() and np.array_equal(restarts, changes) and not lone)


def _overlap(group: np.ndarray, ts: np.ndarray) -> bool:
    """Whether groups take turns in time, where the phases of one course would follow each other."""
    return int(np.count_nonzero(np.diff(group[np.argsort(ts)]))) >= _count(group)


def _is_surely_group(column: "pd.Series") -> bool:
    return not (
        headings.GROUP_OR_QUANTITY.fullmatch(str(column.name)) and is_number(column.iloc[0])
    )


def _is_label(column: "pd.Series") -> bool:
    """Whether it holds names or whole numbers, more than one, that rows share."""
    if not 1 < column.nunique() <= len(column) / 2:
        return False
    return not any(is_number(x) and not isinstance(_label(x), int) for x in column.unique())


def _codes(column: Any) -> np.ndarray:
    import pandas as pd

    return pd.factorize(column, use_na_sentinel=False)[0]


def _count(*codes: np.ndarray) -> int:
    """The number of different combinations."""
    return len(set(zip(*(column.tolist() for column in codes), strict=True)))


def _distinct(*codes: np.ndarray) -> bool:
    return _count(*codes) == len(codes[0])


def by_individual(
    labels: "pd.DataFrame", ts: np.ndarray, values: np.ndarray
) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """The individuals in order of appearance, and a padded row of times and values for each."""
    if (unlabelled := labels.isna().to_numpy().any(axis=1)).any():
        raise ModelError(
            f"{labels.index[int(np.argmax(unlabelled))]}: {listing(labels.columns)} is missing"
        )
    keys = [tuple(map(_label, row)) for row in labels.to_numpy(object)]
    numbers = {key: i for i, key in enumerate(dict.fromkeys(keys))}
    for label in set(itertools.chain(*numbers)):
        if headings.SUMMARY.fullmatch(str(label)):
            raise ModelError(f"the row {label!r} looks like a summary, not a cell: delete it")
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
