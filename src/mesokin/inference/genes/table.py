"""A table of counts, cells by genes, which is read a few genes at a time."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mesokin.errors import ModelError, unknown_name

if TYPE_CHECKING:
    import pandas as pd

Counts = Float[np.ndarray, "genes cells"]

_TIME = "time"
# Counts that were stored as floating-point numbers may be this far from whole.
_ROUNDING = 1e-6


class Cells(NamedTuple):
    """What is known of each cell, whatever the gene. Cells without `times` are at rest."""

    times: Float[np.ndarray, " cells"] | None
    capture: Float[np.ndarray, " cells"]


class CountTable(NamedTuple):
    """The genes' names, the cells, and the way to some genes' counts.

    Attributes:
        labels: The columns that hold only text, and so no gene.
    """

    genes: "pd.Index"
    cells: Cells
    columns: Callable[[slice], Any]
    labels: tuple[str, ...] = ()

    def counts(self, genes: slice) -> tuple[Counts, np.ndarray]:
        """With NaN for what is missing; and why each gene cannot be fitted, or an empty text."""
        values, text = _numbers(self.columns(genes))
        whole = np.round(values)
        with np.errstate(invalid="ignore"):
            faults = {
                "not numbers: some counts are text": text,
                "all missing": np.isnan(values).all(axis=1),
                "infinite counts": np.isinf(values).any(axis=1),
                "negative counts": (whole < 0).any(axis=1),
                "fractional counts: pass raw counts": (abs(values - whole) > _ROUNDING).any(axis=1),
                "all zero": ~(whole > 0).any(axis=1),
            }
        return whole, np.select(list(faults.values()), list(faults), "").astype(object)


def read_counts(counts: Any, times: Any, capture: Any) -> CountTable:
    """From a DataFrame, AnnData, or a dense or sparse array. None is made dense as a whole."""
    import pandas as pd

    if isinstance(counts, pd.DataFrame):
        return _of_frame(counts, times, capture)
    annotated = all(hasattr(counts, name) for name in ("X", "obs", "var_names"))
    matrix: Any = counts.X if annotated else counts
    if hasattr(matrix, "to_memory"):  # AnnData's sparse matrix in a file
        matrix = matrix.to_memory()
    if hasattr(matrix, "tocsc"):
        matrix = matrix.tocsc()
    if isinstance(matrix, list | tuple):
        matrix = np.array(matrix, object)
    if len(shape := getattr(matrix, "shape", ())) != 2:
        raise ModelError(
            "counts must be a table of cells by genes, such as a DataFrame, AnnData or an array, "
            f"not {type(matrix).__name__}" + (f" of shape {shape}" if shape else "")
        )
    _require_filled(*shape)
    notes = counts.obs if annotated else pd.DataFrame(index=range(shape[0]))
    genes = pd.Index(counts.var_names if annotated else range(shape[1]), name="gene")
    cells = _cells(notes, _column_of_times(notes, times), capture, labelled=annotated)
    return CountTable(genes, cells, lambda some: matrix[:, some])


def _of_frame(frame: "pd.DataFrame", times: Any, capture: Any) -> CountTable:
    times = _column_of_times(frame, times)
    cells = _cells(frame, times, capture, labelled=True)
    named = [x for x in (_TIME, times, capture) if isinstance(x, str)]
    others = np.array([name not in named for name in frame.columns], bool)
    text = np.array([x.kind not in "biuf" for x in frame.dtypes], bool) & others
    for i in np.flatnonzero(text):
        values, unreadable = _numbers(frame.iloc[:, [i]])
        text[i] = unreadable[0] and np.isnan(values).all()
    (places,) = np.nonzero(others & ~text)
    _require_filled(len(frame), len(places))
    genes, labels = frame.columns[places].to_flat_index(), tuple(map(str, frame.columns[text]))
    return CountTable(genes.rename("gene"), cells, lambda x: frame.iloc[:, places[x]], labels)


def _require_filled(cells: int, genes: int) -> None:
    if not (cells and genes):
        raise ModelError(f"the table has {cells} cells and {genes} genes, so nothing to fit")


def _numbers(block: Any) -> tuple[Counts, Bool[Any, " genes"]]:
    """With NaN for what is missing or is text, and which genes have any text."""
    import pandas as pd

    frame = pd.DataFrame(block.toarray() if hasattr(block, "toarray") else block)
    if all(dtype.kind in "biuf" for dtype in set(frame.dtypes)):
        return frame.to_numpy(float, na_value=np.nan).T, np.zeros(frame.shape[1], bool)
    entries = frame.to_numpy(object).T
    values = np.array([pd.to_numeric(row, errors="coerce") for row in entries], object)
    missing = pd.isna(values)
    return np.where(missing, np.nan, values).astype(float), (missing & pd.notna(entries)).any(
        axis=1
    )


def _column_of_times(notes: "pd.DataFrame", times: Any) -> Any:
    """A gene may well be called TIME, so only the very name counts."""
    return _TIME if times is None and _TIME in notes.columns else times


def _cells(notes: "pd.DataFrame", times: Any, capture: Any, labelled: bool) -> Cells:
    chances = _for_each_cell(notes, capture, "capture", labelled)
    if len(bad := chances[~((chances > 0) & (chances <= 1))]):
        raise ModelError(f"capture is a chance above 0 and up to 1 in every cell, not {bad[0]:g}")
    if times is None:
        return Cells(None, chances)
    ts = _for_each_cell(notes, times, "times", labelled)
    if len(bad := ts[~np.isfinite(ts)]):
        raise ModelError(f"every cell needs a time, not {bad[0]:g}: leave out those with none")
    return Cells(ts, chances)


def _for_each_cell(notes: "pd.DataFrame", given: Any, option: str, labelled: bool) -> np.ndarray:
    import pandas as pd

    if isinstance(given, str):
        if given not in notes.columns:
            raise unknown_name(given, map(str, notes.columns), f"column for {option}=,")
        given = notes[given]
    if labelled and isinstance(given, pd.Series) and not given.index.equals(notes.index):
        if not (given.index.is_unique and notes.index.isin(given.index).all()):
            raise ModelError(
                f"{option}= has other labels than the cells have: pass its values, in their order"
            )
        given = given.loc[notes.index]
    try:
        return np.broadcast_to(np.asarray(given, float), len(notes))
    except (TypeError, ValueError):
        raise ModelError(
            f"{option}= takes a number, one for each of the {len(notes)} cells, or the name of a "
            "column that holds them"
        ) from None
