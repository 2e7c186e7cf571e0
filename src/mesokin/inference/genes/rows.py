"""The estimates of some genes as rows of the result, each with a status in words."""

import itertools
from typing import Any

import numpy as np

from mesokin.errors import listing
from mesokin.inference.genes.search import ROUGH_ERROR, Estimates
from mesokin.inference.transform import REACH, STILL_FALLING, ParameterTransform
from mesokin.network.structure import Structure

OK = "ok"
COMBINATION = ("combination", "combination_value", "combination_low", "combination_high")


def columns_of(names: tuple[str, ...]) -> list[str]:
    ends = [f"{name}_{end}" for name in names for end in ("low", "high")]
    return [*names, *ends, *COMBINATION, "log_likelihood", "status"]


def status_row(fault: str) -> dict[str, Any]:
    return {"combination": "", "status": fault}


def row_of(
    found: Estimates, i: int, transform: ParameterTransform, structure: Structure, species: str
) -> dict[str, Any]:
    """What is not known is left out."""
    best, names = found.best, transform.names
    if best.cost[i] == np.inf:
        return status_row("failed: the master equation has no solution at any start")
    if best.errors[i].sum() >= ROUGH_ERROR:
        return status_row(
            "too many states: the fit needs more of them or of time steps, so set bounds="
        )
    if not best.possible[i]:
        return status_row("impossible counts: even the best fit gives a cell next to no chance")
    x, reach = best.x[i], found.reach[i]
    values = transform.scalars(x)
    row = {**dict(zip(names, values, strict=True)), "log_likelihood": best.log_likelihood[i]}
    pulled = np.abs(best.gradient[i]).max() > STILL_FALLING
    if pulled and (runaway := transform.held_back(x, best.gradient[i])):
        return row | status_row(f"not converged: {listing(runaway)} moved by a factor of {REACH:g}")
    if not found.converged[i]:
        return row | status_row("not converged: raise max_steps= or starts=")
    is_open = np.isinf(reach)
    ends = transform.scalars(x + (np.where(is_open, 0.0, reach) * [-1, 1]).T).T
    bounds = transform.unknowns.bounds
    ends = np.where(is_open, bounds, ends.clip(bounds[:, :1], bounds[:, 1:]))
    row |= dict(zip(columns_of(names)[len(names) :], ends.ravel(), strict=False))
    if found.powers[i].any():
        return row | _combination(
            found, i, dict(zip(names, values, strict=True)), structure, species
        )
    undetermined = listing(itertools.compress(names, is_open.any(axis=1)))
    return row | status_row(f"undetermined: {undetermined}" if undetermined else OK)


def _combination(
    found: Estimates, i: int, values: dict[str, float], structure: Structure, species: str
) -> dict[str, Any]:
    powers, (below, above) = found.powers[i], found.combined_reach[i]
    first, second = itertools.compress(values, powers)
    making, removing = (_read_by_rates(structure, species, sign) for sign in (1, -1))
    kind = "combination"
    if powers.sum():
        text, value = f"{first} * {second}", values[first] * values[second]
    else:
        if first in making and second not in making:
            first, second, below, above = second, first, above, below
        text, value = f"{second} / {first}", values[second] / values[first]
        if second in making and first not in making | removing:
            kind = "burst size"
    numbers = value, value * np.exp(-below), value * np.exp(above)
    status = f"{kind} only: the data fix {text}, but neither alone"
    return dict(zip(COMBINATION, (text, *numbers), strict=True)) | {"status": status}


def _read_by_rates(structure: Structure, species: str, sign: int) -> set[str]:
    """The names in the rates of the reactions that make single molecules, or that remove them."""
    pairs = zip(structure.reactions, structure.rates, strict=True)
    return set(structure.reads([rate for x, rate in pairs if sign * x.change.get(species, 0) > 0]))
