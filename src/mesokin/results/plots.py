"""The figures behind every result's `plot`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Names = str | Sequence[str] | None

METHOD_COLOURS = {"LNA": "C0", "ssLNA": "C2", "hLNA": "C3", "simulation": "black"}

_MOST_BY_DEFAULT = 10


def chosen(names: Names, available: Sequence[str]) -> list[str]:
    """The names to draw. By default, as many of the first as there are distinct colours."""
    if names is None:
        return list(available[:_MOST_BY_DEFAULT])
    return [names] if isinstance(names, str) else list(names)


def literal(name: str) -> str:
    """A label that shows `name` as it is.

    Matplotlib takes text between dollar signs for mathematics, and a legend leaves out a label
    that starts with an underscore.
    """
    return ("\N{ZERO WIDTH SPACE}" if name.startswith("_") else "") + name.replace("$", r"\$")


def axes(ax: "Axes | None") -> "Axes":
    """`ax`, or new axes."""
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(6.4, 3.8), layout="constrained")[1] if ax is None else ax


def time_course(
    ts: ArrayLike,
    centres: Mapping[str, ArrayLike],
    ax: "Axes | None",
    ylabel: str,
    spreads: Mapping[str, ArrayLike] | None = None,
    paths: Mapping[str, ArrayLike] | None = None,
) -> "Axes":
    """A line for each name, with a band of ± its spread and thin single paths."""
    ax, times = axes(ax), np.asarray(ts)
    for name in centres:
        centre = np.asarray(centres[name])
        colour = ax.plot(times, centre, label=literal(name))[0].get_color()
        if spreads is not None:
            spread = np.asarray(spreads[name])
            ax.fill_between(times, centre - spread, centre + spread, color=colour, alpha=0.2, lw=0)
        if paths is not None and np.size(paths[name]):
            ax.plot(times, np.asarray(paths[name]).T, color=colour, lw=0.5, alpha=0.6)
    ax.set(xlabel="time", ylabel=ylabel)
    ax.legend(frameon=False)
    return ax


def bars(
    values: Mapping[str, ArrayLike],
    ax: "Axes | None",
    xlabel: str,
    errors: Mapping[str, ArrayLike] | None = None,
) -> "Axes":
    """A horizontal bar for each name, the first on top."""
    ax = axes(ax)
    lengths = np.array([values[name] for name in values], float)
    xerr = None if errors is None else np.array([errors[name] for name in values], float)
    labels = list(map(literal, values))
    ax.barh(labels, lengths, xerr=xerr, color=np.where(lengths < 0, "C3", "C0"))
    ax.axvline(0, color="black", lw=0.8)
    ax.yaxis.set_inverted(True)
    ax.set_xlabel(xlabel)
    return ax
