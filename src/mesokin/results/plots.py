"""The figures behind every result's `plot`, whose `style` is any options of matplotlib's."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import ArrayLike

from mesokin.network.named import Named, as_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Names = str | Sequence[str] | None

METHOD_COLOURS = {
    "rate equations": "tab:brown",
    "LNA": "tab:blue",
    "ssLNA": "tab:green",
    "hLNA": "tab:red",
    "master equation": "tab:purple",
    "simulation": "black",
    "SSA": "black",
    "wSSA": "goldenrod",
    "swSSA": "teal",
    "guided wSSA": "slategrey",
    "steered sampling": "mediumvioletred",
    "EKF": "tab:cyan",
    "UKF": "tab:olive",
    "RBPF": "tab:pink",
    "JumpFilter": "navy",
}
"""The colour of each method in figures that compare them, by the name that its result gives it."""

_MOST_BY_DEFAULT = 10


def chosen(names: Names, available: Sequence[str]) -> list[str]:
    """The names to draw. By default, as many of the first as there are distinct colours."""
    return list(available[:_MOST_BY_DEFAULT] if names is None else as_names(names))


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


def styled(name: str, count: int, style: Mapping[str, Any]) -> dict[str, Any]:
    """The options for drawing one of `count` names. The user's label joins the name, if needed."""
    label = literal(name)
    if "label" in style:
        label = style["label"] if count == 1 else f"{label}, {style['label']}"
    return {**style, "label": label}


def time_course(
    ts: ArrayLike,
    centres: Mapping[str, ArrayLike],
    ax: "Axes | None",
    ylabel: str,
    style: Mapping[str, Any],
    bands: Mapping[str, tuple[ArrayLike, ArrayLike]] | None = None,
    paths: Mapping[str, ArrayLike] | None = None,
) -> "Axes":
    """A line for each name, with its band and thin single paths."""
    ax, times = axes(ax), np.asarray(ts)
    for name in centres:
        line = ax.plot(times, np.asarray(centres[name]), **styled(name, len(centres), style))[0]
        colour = line.get_color()
        if bands is not None:
            ax.fill_between(times, *np.asarray(bands[name]), color=colour, alpha=0.2, lw=0)
        if paths is not None and np.size(paths[name]):
            ax.plot(times, np.asarray(paths[name]).T, color=colour, lw=0.5, alpha=0.6)
    ax.set(xlabel="time", ylabel=ylabel)
    ax.legend(frameon=False)
    return ax


def mean_and_sd(
    ts: ArrayLike,
    mean: Named,
    sd: Named,
    ax: "Axes | None",
    style: Mapping[str, Any],
    paths: Mapping[str, ArrayLike] | None = None,
) -> "Axes":
    """A line for each mean, with a band of ± one standard deviation."""
    bands = {name: (mean[name] - sd[name], mean[name] + sd[name]) for name in mean}
    return time_course(ts, mean, ax, "mean ± sd", style, bands, paths)


def bars(
    values: Mapping[str, ArrayLike],
    ax: "Axes | None",
    xlabel: str,
    style: Mapping[str, Any],
    errors: Mapping[str, ArrayLike] | None = None,
) -> "Axes":
    """A horizontal bar for each name, the first on top."""
    ax = axes(ax)
    lengths = np.array([values[name] for name in values], float)
    xerr = None if errors is None else np.array([errors[name] for name in values], float)
    options = {"xerr": xerr, "color": np.where(lengths < 0, "C3", "C0"), **style}
    ax.barh(list(map(literal, values)), lengths, **options)
    ax.axvline(0, color="black", lw=0.8)
    ax.yaxis.set_inverted(True)
    ax.set_xlabel(xlabel)
    return ax
