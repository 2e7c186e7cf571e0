"""Named arrays as pandas tables."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import ArrayLike

from mesokin.network.named import Named

if TYPE_CHECKING:
    import pandas as pd


def by_time(ts: ArrayLike, values: Named) -> "pd.DataFrame":
    """A row for each time and a column for each name."""
    import pandas as pd

    index = pd.Index(np.asarray(ts), name="time")
    return pd.DataFrame(np.asarray(values), index=index, columns=pd.Index(values.names))


def statistics(ts: ArrayLike | None, columns: Mapping[str, Named]) -> "pd.DataFrame":
    """A row for each name or, along a time course, for each time with columns (statistic, name)."""
    import pandas as pd

    if ts is not None:
        return pd.concat({title: by_time(ts, named) for title, named in columns.items()}, axis=1)
    series = {k: pd.Series(np.asarray(v), index=pd.Index(v.names)) for k, v in columns.items()}
    return pd.concat(series, axis=1, sort=False)


def keeping_text(table: "pd.DataFrame") -> "pd.DataFrame":
    """The same table, whose labels stay text when it is written to a spreadsheet or a page."""
    from mesokin.results.frame import SafeFrame

    return SafeFrame(table)
