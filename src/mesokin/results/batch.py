"""The table and the plot of a batch of results from `vmap`, from those of its members."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mesokin.errors import ModelError
from mesokin.results import plots

if TYPE_CHECKING:
    import pandas as pd

Plot = TypeVar("Plot", bound=Callable[..., Any])

_ALL_FAILED = "every member of this batch failed: its status says why"


def _members(batch: Any) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Those that succeeded, with their places."""
    for place in map(tuple, np.argwhere(np.asarray(batch.ok)).tolist()):
        yield place, jax.tree.map(functools.partial(_at, place), batch)


def _at(place: tuple[int, ...], leaf: Any) -> Any:
    # On the host, indexing compiles nothing. Keys have no form there.
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf[place]
    return jax.device_put(np.asarray(leaf)[place])


def stacked(batch: Any, table_of: Callable[[Any], Any], most: int | None = None) -> "pd.DataFrame":
    """The members' tables under an outer index. That of a failed one is NaN.

    Args:
        most: Stop after so many that succeeded.
    """
    import pandas as pd

    found = {place: table_of(x) for place, x in itertools.islice(_members(batch), most)}
    if not found:
        raise ModelError(_ALL_FAILED)
    first, shape = next(iter(found.values())), np.shape(batch.status)
    blank = pd.DataFrame(np.nan, first.index, first.columns)
    places = [place for place in np.ndindex(shape) if len(found) != most or place <= max(found)]
    names = ["member"] if len(shape) == 1 else [f"axis {i}" for i in range(len(shape))]
    return pd.concat([found.get(place, blank) for place in places], keys=places, names=names)


def over_members(plot: Plot) -> Plot:
    """Let a result's `plot` draw a batch, with its members in shades from light to dark."""

    @functools.wraps(plot)
    def each(result: Any, *args: Any, ax: Any = None, **style: Any) -> Any:
        if not np.ndim(result.status):
            return plot(result, *args, ax=ax, **style)
        members, colours = [member for _, member in _members(result)], {}
        if not members:
            raise ModelError(_ALL_FAILED)
        for number, member in enumerate(members):
            shade = plots.Shade(number, len(members), colours)
            ax = plot(member, *args, ax=ax, shade=shade, **style)
        failed = np.size(result.status) - len(members)
        title = f"{len(members)} members, from light to dark" + f"; {failed} failed" * bool(failed)
        ax.set_title(title, fontsize="medium")
        return ax

    return each  # pyright: ignore[reportReturnType]
