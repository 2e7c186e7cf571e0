"""Choosing fast species, and judging a split against the full LNA."""

from collections.abc import Callable

import numpy as np

from mesokin.errors import SolveError, listing
from mesokin.network.draws import draws_in
from mesokin.network.subsystem import non_accumulating, subsystem
from mesokin.network.text.syntax import is_hidden
from mesokin.noise.reduction import Reduction, reduction
from mesokin.noise.result import Noise
from mesokin.noise.slow_scale.timescales import TOLERANCE, candidate_splits
from mesokin.process.stages import shown_species
from mesokin.process.status import Status

Solver = Callable[[Reduction], Noise]


def choose_fast(full: Noise, solve: Solver) -> tuple[str, ...]:
    """The largest set of fast species whose ssLNA is well separated and agrees with `full`."""
    whole = full._reduction
    structure, names = whole.structure, non_accumulating(whole.structure)
    system = subsystem(structure, names)
    rows = [whole.slow_names.index(name) for name in names]
    last = () if whole.stationary else -1
    jacobian = np.asarray(full._local.jacobian)[last][np.ix_(rows, rows)]
    pick, link = system.coordinates
    candidates = candidate_splits(
        jacobian,
        structure.directions[system.members],
        np.asarray(pick)[:, system.members],
        np.asarray(link)[system.members],
    )
    faults = []
    for members in candidates:
        chosen = {names[i] for i in members}
        # A species that waits is fast only if all its stages are. Its free pool may stand still.
        moving = chosen | {k for k in names if not structure.directions[structure.index[k]].any()}
        species = shown_species(structure).items()
        if not (fast := tuple(k for k, x in species if chosen & x.keys() and moving >= x.keys())):
            continue
        split = reduction(structure, "ssLNA", fast, whole.stationary)
        fault = unreduced_event(split) or fault_of(solve(split), full)
        if fault is None:
            return fast
        faults.append(f"with {listing(fast, 6)} fast, {fault}")
    cause = "; ".join(faults[:3]) or "no two timescales of the network differ tenfold"
    raise SolveError(
        f"no species can be treated as fast ({cause}): use lna, or name them with fast="
    )


def unreduced_event(split: Reduction) -> str | None:
    """Why the slow species' noise cannot be followed across an event, or None if it can."""
    structure, fast = split.structure, split.fast_names
    # The totals that fast species keep among themselves are slow, and have no variance here.
    pairs = zip(fast, split.fast.laws.T, strict=True)
    tied = {name for name, weights in pairs if weights.any() and not is_hidden(name)}
    for event in structure.events:
        for target, value in event.assignments:
            if target not in fast and not structure.reads([value]).isdisjoint(fast):
                return f"the event `{event}` copies a fast species' noise"
            if target in tied and draws_in(value):
                return f"the event `{event}` makes the total of {target} and its other forms random"
    return None


def fault_of(noise: Noise, full: Noise) -> str | None:
    """Why a slow-scale result cannot be trusted, or None if it can.

    Good separation measures are not enough: there are networks where both are near 0.004 and a
    variance is still off by a factor of two.
    """
    if not noise.ok:
        return Status(int(noise.status)).cause
    eps1, eps2 = noise.separation
    if not max(eps1, eps2) < TOLERANCE:
        return f"the timescales are poorly separated (ε1 = {eps1:.2g}, ε2 = {eps2:.2g})"
    if not full.ok:
        return None
    for statistic in ("variance", "mean"):
        ours, exact = (
            np.atleast_2d(getattr(x, statistic).select(noise.species)) for x in (noise, full)
        )
        scale = np.maximum(np.abs(exact), np.abs(ours)).max(axis=0)
        errors = np.abs(ours - exact) / (scale + 1e-12 * scale.max() + 1e-300)
        time, worst = np.unravel_index(errors.argmax(), errors.shape)
        if errors[time, worst] > TOLERANCE:
            return (
                f"the ssLNA gives {noise.species[worst]} the {statistic} {ours[time, worst]:.4g} "
                f"where the full LNA gives {exact[time, worst]:.4g}"
            )
    return None
