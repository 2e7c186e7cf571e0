"""What the reports share: their budget of firings, their notes, and their lines of text."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from mesokin.errors import MesokinWarning, SolveError
from mesokin.noise.sensitivity import Sensitivity
from mesokin.results.sources import Sources

RUNS = 128
FIRINGS = 5e8
_MOST_FIRINGS = 4e9


def require_affordable(effort: float, firings: ArrayLike) -> None:
    """Refuse a simulation of this total `effort`, in which each run has so many `firings`."""
    if effort > _MOST_FIRINGS:
        raise SolveError(
            f"each run needs about {firings:.0e} firings; "
            "lower volume= (--volume), or insist with a number of runs (--runs)"
        )


def attempted(
    notes: list[str], what: str, compute: Callable[[], Any], tolerated: Any = SolveError
) -> Any:
    """What it computes, or None. A failure or a warning is added to the `notes`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MesokinWarning)
        try:
            result = compute()
        except tolerated as error:
            notes.append(f"No {what}: {error}")
            return None
    doubts = (f"Warning: {w.message}" for w in caught if w.category is MesokinWarning)
    notes.extend(doubt for doubt in doubts if doubt not in notes)
    return result


def cell(value: Any, error: Any) -> str:
    """A value, with as many digits as any error warrants."""
    if np.isnan(value):
        return "-"
    if error is None or not error > 1e-9 * abs(value):
        return f"{float(value):.7g}"
    digits = max(2, 2 + int(np.floor(np.log10(abs(value) or error)) - np.floor(np.log10(error))))
    return f"{float(f'{float(value):.{digits}g}'):.10g} ± {float(f'{float(error):.2g}'):.10g}"


def largest_sensitivities(title: str, results: Mapping[str, Sensitivity]) -> str:
    return _section(
        title,
        {
            name: [
                f"{k} {float(x):+.2f}" for k, x in found.largest(5).items() if not abs(x) < 0.005
            ]
            for name, found in results.items()
        },
    )


def largest_shares(title: str, results: Mapping[str, Sources]) -> str:
    def terms(sources: Sources) -> list[str]:
        shares = sources.shares.select(sources.largest(4).names).items()
        return [f"{float(share):.0%} {name}" for name, share in shares if share >= 0.005]

    return _section(title, {name: terms(sources) for name, sources in results.items()})


def _section(title: str, rows: Mapping[str, list[str]]) -> str:
    width = max(map(len, rows), default=0)
    lines = [f"{name:<{width}}  {'   '.join(terms) or 'none'}" for name, terms in rows.items()]
    return "\n".join([title, *lines]) if lines else ""
