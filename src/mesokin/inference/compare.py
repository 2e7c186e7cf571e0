"""Ranking fits of the same data by information criteria."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mesokin.errors import ModelError, listing, unknown_name
from mesokin.inference.measured import mismatch
from mesokin.inference.result import Fit
from mesokin.results import plots, tables

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Comparison:
    """Fits of the same data, from the lowest AIC up. Index it by name for a fit.

    Attributes:
        fits: By name, in that order.
        best: The name of the first.
    """

    def __init__(self, fits: Mapping[Any, Fit]) -> None:
        self.fits = dict(sorted(fits.items(), key=lambda named: named[1].aic))
        self.best = next(iter(self.fits))

    def __getitem__(self, name: Any) -> Fit:
        if name not in self.fits:
            raise unknown_name(name, map(str, self.fits), "fit")
        return self.fits[name]

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each fit. `weight` is Akaike's: its share of the support among these fits."""
        import pandas as pd

        fits = self.fits.values()
        aic, bic = np.array([(fit.aic, fit.bic) for fit in fits]).T
        support = np.exp((aic.min() - aic) / 2)
        columns = {
            "parameters": [fit.size for fit in fits],
            "log_likelihood": [fit.log_likelihood for fit in fits],
            "aic": aic,
            "delta_aic": aic - aic.min(),
            "weight": support / support.sum(),
            "bic": bic,
            "delta_bic": bic - bic.min(),
            "converged": [fit.converged for fit in fits],
        }
        return tables.keeping_text(pd.DataFrame(columns, pd.Index(list(self.fits))))

    def plot(self, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw how far each fit is behind the best, by both criteria."""
        ax, table, places = plots.axes(ax), self.to_dataframe(), np.arange(len(self.fits))
        for shift, criterion in ((-0.2, "AIC"), (0.2, "BIC")):
            behind = table[f"delta_{criterion.lower()}"]
            bars = ax.barh(places + shift, behind, 0.4, **plots.styled(criterion, 2, style))
            ax.bar_label(bars, fmt="%.1f", padding=2, fontsize="small")
        ax.set_yticks(places, [plots.literal(str(name)) for name in self.fits])
        ax.yaxis.set_inverted(True)
        ax.margins(x=0.1)
        ax.set_xlabel("difference from the best fit")
        ax.legend(frameon=False)
        return ax

    def _notes(self) -> list[str]:
        fits = {str(name): fit for name, fit in self.fits.items()}
        by_bic = min(fits, key=lambda name: fits[name].bic)
        notes = [f"AIC and BIC prefer {by_bic}."]
        if by_bic != str(self.best):
            notes = [f"AIC prefers {self.best}, and BIC prefers {by_bic}."]
        caveats = {
            "Not converged, so they may belong higher": lambda fit: not fit.converged,
            "At a posterior's mode, which is below the likelihood's": lambda fit: fit.has_priors,
            "With the Monte Carlo error of a particle filter": lambda fit: fit.likelihood.random,
        }
        caveats["Rejected by the data, however they rank"] = _is_rejected
        for caveat, applies in caveats.items():
            if names := [name for name, fit in fits.items() if applies(fit)]:
                notes.append(f"{caveat}: {listing(names)}.")
        if len(titles := dict.fromkeys(fit.likelihood.title for fit in fits.values())) > 1:
            notes.append(f"The methods differ ({listing(titles)}), so this ranks them too.")
        return notes

    def __repr__(self) -> str:
        table = self.to_dataframe().to_string(float_format="{:.2f}".format)
        return "\n".join([f"Comparison of {len(self.fits)} fits", table, *self._notes()])


def _is_rejected(fit: Fit) -> bool:
    return fit.converged and fit.check().rejected


def compare(fits: Mapping[Any, Fit] | Sequence[Fit]) -> Comparison:
    """Rank fits of the same data by AIC and BIC.

    ```python
    print(compare({"two states": two, "three states": three}))
    ```

    Args:
        fits: By name. Those in a list are named by their places, from 0.

    Raises:
        ModelError: Two of the likelihoods are not of the same measurements, or not on one scale.
    """
    named = dict(enumerate(fits)) if isinstance(fits, list | tuple) else fits
    if not isinstance(named, Mapping) or not named:
        raise ModelError('compare takes fits in a list, or by name as in {"two": fit2, ...}')
    for name, fit in named.items():
        if not isinstance(fit, Fit):
            raise ModelError(f"compare takes results of fit, and {name} is a {type(fit).__name__}")
    (first, reference), *others = named.items()
    for name, fit in others:
        if reason := mismatch(reference.likelihood, fit.likelihood):
            raise ModelError(
                f"the likelihoods of the fits {first!r} and {name!r} cannot be compared: {reason}"
            )
    return Comparison(named)
