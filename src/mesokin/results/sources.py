"""A variance as the sum of its sources."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.network.named import Named
from mesokin.network.structure import Structure
from mesokin.results import plots, tables
from mesokin.results.batch import over_members
from mesokin.results.moments import ratio
from mesokin.results.result import Result

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Sources(Result):
    """The part of a variance that each source is responsible for. It reads as a mapping.

    A reaction goes by its name or by its equation, as in `sources["M -> M + P"]`.

    Attributes:
        parts: In the units of the variance. Along a time course each has an axis of times.
        ts: The output times, or None if stationary.
    """

    parts: Named
    ts: Float[Array, " times"] | None
    status: Int[Array, ""]
    _of: str = eqx.field(static=True)
    # Those of the reactions, which come first among the parts.
    _equations: tuple[str, ...] = eqx.field(static=True)

    def _known_as(self, name: str) -> str:
        if name in self.parts or not isinstance(name, str):
            return name
        places = [i for i, text in enumerate(self._equations) if text == "".join(name.split())]
        return self.parts.names[places[0]] if len(places) == 1 else name

    def __getitem__(self, name: str) -> Array:
        return self.parts[self._known_as(name)]

    def __contains__(self, name: str) -> bool:
        return self._known_as(name) in self.parts

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self.parts)

    def keys(self) -> Any:
        return self.parts.keys()

    def values(self) -> Any:
        return self.parts.values()

    def items(self) -> Any:
        return self.parts.items()

    @property
    def total(self) -> Array:
        """The sum of the parts, which is the variance."""
        return self.parts.array.sum(axis=-1)

    @property
    def shares(self) -> Named:
        """Each part over the total."""
        return self.parts.like(ratio(self.parts.array, self.total[..., None]))

    def largest(self, count: int | None = None) -> Named:
        """The `count` largest parts, in order. Along a time course they rank by their peaks."""
        sizes = np.nan_to_num(np.asarray(self.parts)).reshape(-1, len(self)).max(axis=0)
        order = np.argsort(-(sizes / (sizes.max() or 1.0)).round(9), kind="stable")[:count]
        return self.parts.select([self.parts.names[i] for i in order])

    def _title(self) -> str:
        return f"Sources of {self._of}"

    def _table(self) -> "pd.DataFrame":
        ranked = self.largest()
        if self.ts is not None:
            return tables.by_time(self.ts, ranked)
        shares = self.shares.select(ranked.names)
        return tables.statistics(None, {"variance": ranked, "share": shares})

    @over_members
    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw bars, by default of the largest parts, or each part along time."""
        parts = {name: self[name] for name in plots.chosen(names, self.largest().names)}
        label = plots.literal(f"part of {self._of}")
        if self.ts is None:
            return plots.bars(parts, ax, label, style)
        return plots.time_course(self.ts, parts, ax, label, style)


def equations_of(structure: Structure) -> tuple[str, ...]:
    """Those of the reactions, without spaces."""
    return tuple("".join(reaction.equation.split()) for reaction in structure.reactions)
