"""The figures behind every result's `plot`, whose `style` is any options of matplotlib's."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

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
# The share of white in the first member of a batch.
_PALEST = 0.65


class Shade(NamedTuple):
    """Which of a batch's members is being drawn. It travels in a `style`, as `"shade"`.

    Attributes:
        colours: Those that names have been given, which all members share.
    """

    number: int
    members: int
    colours: dict[str, str]

    @property
    def last(self) -> bool:
        return self.number == self.members - 1

    def colour(self, name: str, given: Any) -> tuple[float, ...]:
        """The name's own colour or the `given` one, with more white in earlier members."""
        from matplotlib.colors import to_rgb

        full = np.array(to_rgb(given or self.colours.setdefault(name, f"C{len(self.colours)}")))
        white = _PALEST * (self.members - 1 - self.number) / max(self.members - 1, 1)
        return tuple((full + white * (1 - full)).tolist())


def chosen(names: Names, available: Sequence[str]) -> list[str]:
    """The names to draw. By default, as many of the first as there are distinct colours."""
    return list(available[:_MOST_BY_DEFAULT] if names is None else as_names(names))


def literal(name: str) -> str:
    """A label that shows `name` as it is.

    Matplotlib takes text between dollar signs for mathematics, and a legend leaves out a label
    that starts with an underscore.
    """
    return ("\N{ZERO WIDTH SPACE}" if name.startswith("_") else "") + name.replace("$", r"\$")


def axis_label(quantity: str, names: Collection[str]) -> str:
    """What an axis shows. That of one name says which."""
    if len(names) != 1:
        return quantity
    name = literal(next(iter(names)))
    return name if quantity == "value" else f"{name}: {quantity}"


def axes(ax: "Axes | None") -> "Axes":
    """`ax`, or new axes."""
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(6.4, 3.8), layout="constrained")[1] if ax is None else ax


def styled(name: str, count: int, style: Mapping[str, Any]) -> dict[str, Any]:
    """The options for drawing one of `count` names. The user's label joins the name, if needed."""
    label = literal(name)
    if "label" in style:
        label = style["label"] if count == 1 else f"{label}, {style['label']}"
    options = {**style, "label": label}
    if shade := options.pop("shade", None):
        colour = shade.colour(name, style.get("color"))
        options |= {"color": colour, "label": label if shade.last else f"_{label}"}
    return options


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
    ax.set(xlabel="time", ylabel=axis_label(ylabel, centres))
    return with_legend(ax)


def with_legend(ax: "Axes") -> "Axes":
    """Of a batch, only the last member has labels."""
    if ax.get_legend_handles_labels()[0]:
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


def estimate(
    subject: str,
    method: str,
    value: Sequence[ArrayLike],
    ax: "Axes | None",
    xlabel: str,
    style: Mapping[str, Any],
) -> "Axes":
    """One `value`, which the ends of its interval follow, in a row of its own."""
    ax, (centre, *ends) = axes(ax), np.array(value, float)
    options = {"fmt": "o", "color": METHOD_COLOURS.get(method), **style}
    with np.errstate(invalid="ignore"):
        reach = np.abs(ends - centre)[:, None]
    ax.errorbar([centre], [f"{subject}, {method}"], xerr=reach, **options)
    ax.set_xlabel(xlabel)
    return ax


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
    if shade := options.pop("shade", None):
        # The members share the room of one bar.
        height = 0.8 / shade.members
        places = np.arange(len(values)) - 0.4 + height * (shade.number + 0.5)
        options["color"] = shade.colour("", style.get("color"))
        ax.barh(places, lengths, **{"height": height, **options})
        ax.set_yticks(range(len(values)), list(map(literal, values)))
    else:
        ax.barh(list(map(literal, values)), lengths, **options)
    ax.axvline(0, color="black", lw=0.8)
    ax.yaxis.set_inverted(True)
    ax.set_xlabel(xlabel)
    return ax
