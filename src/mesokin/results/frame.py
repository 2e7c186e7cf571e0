"""A pandas table that can be written out safely, whatever its labels say.

Column names and cell labels come from users' files. They are escaped only on the way out, so that
`table.cell == "-dox"` still finds its rows.
"""

import importlib.util
import re
from typing import Any

import pandas as pd

from mesokin.errors import ModelError
from mesokin.network.text.syntax import NUMBER

_FORMULA = re.compile(rf"(?![-+]?{NUMBER}\Z)\s*[-+=@\t\r]")


class SafeFrame(pd.DataFrame):
    """A DataFrame whose text no spreadsheet, notebook or LaTeX takes for code."""

    @property
    def _constructor(self) -> type["SafeFrame"]:
        return SafeFrame

    def to_csv(self, *args: Any, **options: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._quoted(options).to_csv(*args, **options)

    def to_excel(self, *args: Any, **options: Any) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        self._quoted(options).to_excel(*args, **options)

    def to_latex(self, *args: Any, **options: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        if importlib.util.find_spec("jinja2") is None:
            raise ModelError("pandas writes LaTeX with the package jinja2: pip install jinja2")
        return super().to_latex(*args, **({"escape": True} | options))

    def _repr_html_(self) -> str | None:
        with pd.option_context("display.html.use_mathjax", False):
            return super()._repr_html_()

    def _quoted(self, options: dict[str, Any]) -> pd.DataFrame:
        """A plain copy to write. It takes over the choice of columns, as it renames them."""
        columns = options.pop("columns", None)
        table = pd.DataFrame(self if columns is None else self[list(columns)], copy=True)
        for i, dtype in enumerate(table.dtypes):
            if not pd.api.types.is_numeric_dtype(dtype):
                table.isetitem(i, table.iloc[:, i].map(_as_text))
        table = table.rename(index=_as_text, columns=_as_text)
        return table.rename_axis(index=_as_text, columns=_as_text)


def _as_text(cell: Any) -> Any:
    """With a leading apostrophe, if a spreadsheet would take it for a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
