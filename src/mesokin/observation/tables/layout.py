"""Where the tables are in a grid of cells, and which way their times run."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from mesokin.errors import ModelError, listing
from mesokin.observation.tables import headings
from mesokin.observation.tables.cells import is_number, starts_as_number

if TYPE_CHECKING:
    import pandas as pd

# How surely a name is that of the time, as `headings.time_rank` gives it.
TimeRank: TypeAlias = Callable[[str], int | None]


class Table(NamedTuple):
    """Cells with a row for each time, indexed by their place in the file, as in "line 7".

    Attributes:
        subheadings: For each column, what further header rows say, such as its unit.
    """

    cells: "pd.DataFrame"
    subheadings: dict[str, str]


class _Row(NamedTuple):
    line: int
    cells: np.ndarray
    filled: np.ndarray
    after_gap: bool

    @property
    def first(self) -> Any:
        return self.cells[self.filled[0]]

    @property
    def names_cells(self) -> bool:
        return any(word.fullmatch(str(self.first)) for word in (headings.CELL, headings.WELL))


class _Header(NamedTuple):
    """A row that names the time in `column`. From `first_time` on, it may hold the times itself."""

    row: _Row
    column: int
    rank: int
    first_time: int | None

    @property
    def name(self) -> Any:
        return self.row.cells[self.column]

    def heads(self, row: _Row) -> bool:
        """Whether `row` is plainly a row of measurements in this header's table."""
        numbers = (i for i in row.filled if i != self.column and is_number(row.cells[i]))
        if starts_as_number(row.cells[self.column]):
            return next(numbers, None) is not None
        if self.first_time is None or headings.COUNTER.fullmatch(str(row.first)):
            return False
        return len(list(itertools.islice(numbers, 2))) == 2


class _Block(NamedTuple):
    header: _Header
    rows: list[_Row]


def find_table(
    grids: dict[str, "pd.DataFrame"], rank: TimeRank, line: int | None, transposed: bool | None
) -> tuple[str, Table] | None:
    """The one table, with the separator or sheet that gave it. `line` is that of its header."""
    found = {key: list(_blocks(_rows(grid), rank, transposed)) for key, grid in grids.items()}
    if line is not None:
        lines = sorted({block.header.row.line for blocks in found.values() for block in blocks})
        if lines and line not in lines:
            raise ModelError(
                f"header= takes the line that names the time: {listing(map(str, lines))}"
            )
        found = {k: [b for b in blocks if b.header.row.line == line] for k, blocks in found.items()}
    if not (found := {key: blocks for key, blocks in found.items() if blocks}):
        return None
    if len(found) > 1 and all(key.startswith("sheet") for key in found):
        raise ModelError(f"{listing(found)} all hold data: choose one with sheet=")
    key = max(found, key=lambda key: max(len(block.header.row.filled) for block in found[key]))
    block, *others = found[key]
    if others:
        lines = [block.header.row.line for block in found[key]]
        raise ModelError(
            f"lines {listing(map(str, lines))} each start a table, as for several channels: "
            f"choose one with header={lines[0]}"
        )
    if not block.rows:
        raise ModelError("there are no rows below the header")
    across = _runs_across(block) if transposed is None else transposed
    return key, _checked(_across(block, rank) if across else _down(block))


def _rows(grid: "pd.DataFrame") -> list[_Row]:
    """The rows that are not empty."""
    cells, filled = grid.to_numpy(object), grid.notna().to_numpy()
    used = [row.any() for row in filled]
    return [
        _Row(line, cells[i], np.flatnonzero(filled[i]), i > 0 and not used[i - 1])
        for i, line in enumerate(grid.index)
        if used[i]
    ]


def _blocks(rows: list[_Row], rank: TimeRank, transposed: bool | None) -> Iterator[_Block]:
    """Each header that has measurements below it or, if none has, the last."""
    blocks: list[_Block] = []
    measured = False
    for row in rows:
        header = _as_header(row, rank)
        if blocks and (header is None or _continues(blocks[-1].header, header, measured)):
            blocks[-1].rows.append(row)
            measured = measured or blocks[-1].header.heads(row)
        elif header is not None:
            # A header with no measurements below it is part of a title, such as `Time  10:15`.
            blocks = [*(blocks if measured else blocks[:-1]), _Block(header, [])]
            measured = False
    if not measured and len(blocks) > 1:
        blocks.pop()
    elif not measured and transposed is not False:
        blocks = list(itertools.islice(_without_time_heading(rows, transposed), 1)) or blocks
    for block in blocks:
        yield _without_footer(block, is_last=block is blocks[-1])


def _as_header(row: _Row, rank: TimeRank) -> _Header | None:
    words = ((i, x) for i, x in enumerate(row.cells) if isinstance(x, str) and not is_number(x))
    ranked = [(found, i) for i, word in words if (found := rank(word)) is not None]
    if not ranked or len(row.filled) < 2:
        return None
    best, column = min(ranked)
    return _Header(row, column, best, _first_time(row, column))


def _first_time(row: _Row, column: int) -> int | None:
    """Where the times start, if the row ends in several to the right of `column`."""
    backwards = row.filled[row.filled > column][::-1]
    times = list(itertools.takewhile(lambda i: starts_as_number(row.cells[i]), backwards))
    return times[-1] if len(times) > 1 else None


def _continues(header: _Header, later: _Header, measured: bool) -> bool:
    """Whether a later row that names the time is still part of the table under `header`."""
    if header.heads(later.row) and later.rank > header.rank:
        return True  # a cell or a species that is called T
    if measured:
        return later.rank > header.rank
    # TrackMate writes its header three times, in other words.
    same_columns = set(later.row.filled) <= set(header.row.filled) and len(later.row.filled) > 2
    return same_columns and later.column == header.column and header.first_time is None


def _without_time_heading(rows: list[_Row], transposed: bool | None) -> Iterator[_Block]:
    """Tables whose header is the times alone, as in `well, 0, 10, 20`."""
    for i, row in enumerate(rows):
        if (row.names_cells or transposed) and (start := _first_time(row, 0)) is not None:
            yield _Block(_Header(row, start - 1, 0, start), rows[i + 1 :])


def _without_footer(block: _Block, is_last: bool) -> _Block:
    """Up to the first note below the last measurements. A faulty row stays, to be reported."""
    header, rows = block
    first = next(filter(header.heads, rows), None)
    if first is None:
        return block

    def is_note(row: _Row) -> bool:
        if not any(map(starts_as_number, row.cells)):
            return True
        above = first.cells[row.filled[0]]
        is_label = isinstance(above, str) and not starts_as_number(above)
        is_title = not starts_as_number(row.first) and not (is_label and header.first_time is None)
        return row.after_gap and (is_title or not is_last)

    end = next(i for i in range(len(rows), 0, -1) if header.heads(rows[i - 1]))
    return _Block(header, [*rows[:end], *itertools.takewhile(lambda r: not is_note(r), rows[end:])])


def _runs_across(block: _Block) -> bool:
    """Whether the header holds the times, so that each row is a time course."""
    header, rows = block
    if header.first_time is None:
        return False
    top = [cell for cell in header.row.cells[header.first_time :] if cell is not None]
    side = [row.cells[header.column] for row in rows]
    if header.row.names_cells and headings.time_rank(str(header.name)) is None:
        return True
    if not any(map(starts_as_number, side)):
        return True
    if any(i > header.column for i in header.row.filled[header.row.filled < header.first_time]):
        return False
    if all(map(is_number, top)) != all(map(is_number, side)):
        # Only times are written as 0:10:00.
        if all(":" in str(cell) for cell in top):
            return True
        if all(":" in str(cell) for cell in side):
            return False
    if _counts_from_one(top) and _are_no_cell_numbers(side):
        return False
    raise ModelError(
        f"the times could run along line {header.row.line} ({listing(map(str, top), 3)}) or down "
        f"the column {header.name} ({listing(map(str, side), 3)}): pass transposed=True for the "
        "first, or transposed=False"
    )


def _counts_from_one(cells: Sequence[Any]) -> bool:
    return all(str(cell).removesuffix(".0") == str(i) for i, cell in enumerate(cells, start=1))


def _are_no_cell_numbers(cells: Sequence[Any]) -> bool:
    """Whether they have fractions, start at 0 or below, or rise in equal steps other than 1."""
    if not all(map(is_number, cells)):
        return False
    numbers = np.array([str(cell).replace(",", ".").replace("−", "-") for cell in cells], float)
    steps = set(np.diff(numbers))
    regular = len(steps) == 1 and steps != {1} and len(numbers) > 2
    return bool(numbers[0] <= 0 or regular or np.any(numbers % 1))


def _down(block: _Block) -> Table:
    import pandas as pd

    header, rows = block
    extra = list(itertools.takewhile(lambda row: not any(map(is_number, row.cells)), rows))
    extra = [row for row in extra if not starts_as_number(row.cells[header.column])]
    rows = rows[len(extra) :] or rows
    names = [_joined([cell]) for cell in header.row.cells]
    places = pd.Index([f"line {row.line}" for row in rows])
    cells = pd.DataFrame(np.stack([row.cells for row in rows]), places, pd.Index(names), object)
    below = {name: _joined([row.cells[i] for row in extra]) for i, name in enumerate(names)}
    return Table(cells, below)


def _across(block: _Block, rank: TimeRank) -> Table:
    import pandas as pd

    header, rows = block
    start = header.column + 1 if header.first_time is None else header.first_time
    # A column of numbers is no label: its time is missing or mistyped, which is to be reported.
    between = range(header.column + 1, start)
    start = next((i for i in between if any(is_number(row.cells[i]) for row in rows)), start)
    clock = header.name if rank(str(header.name)) is not None else "time"
    names = [clock, *(_joined(row.cells[:start]) for row in rows)]
    if "" in names:
        raise ModelError(f"line {rows[names.index('') - 1].line} has values but no name")
    grid = np.stack([row.cells[start:] for row in (header.row, *rows)], axis=1)
    places = pd.Index([f"column {start + i + 1}" for i in range(len(grid))])
    cells = pd.DataFrame(grid, places, pd.Index(names), object)
    return Table(cells.dropna(how="all"), dict.fromkeys(names, ""))


def _joined(cells: Any) -> str:
    return " ".join(str(cell) for cell in cells if cell is not None)


def _checked(table: Table) -> Table:
    """With every column named, and named once."""
    cells = table.cells.loc[:, (table.cells.columns != "") | table.cells.notna().to_numpy().any(0)]
    # An index that pandas or R wrote comes first and has no name. Any other such column is a slip.
    cells = cells.iloc[:, 1:] if cells.columns[0] == "" else cells
    names = list(cells.columns)
    if "" in names:
        raise ModelError(
            f"{cells.iloc[:, names.index('')].first_valid_index()} has a value in a column with no "
            "name: name every column, and if numbers have decimal commas, separate them with "
            "semicolons"
        )
    for name in cells.columns[cells.columns.duplicated()]:
        raise ModelError(f"two columns are called {name}")
    return table._replace(cells=cells)
