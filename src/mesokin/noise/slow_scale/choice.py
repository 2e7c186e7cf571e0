"""Choosing fast species, and judging a split against the full LNA."""

from collections.abc import Callable

import numpy as np

from mesokin.errors import SolveError, listing
from mesokin.network.subsystem import non_accumulating, subsystem
from mesokin.noise.reduction import Reduction, reduction
from mesokin.noise.result import Noise
from mesokin.noise.slow_scale.timescales import TOLERANCE, candidate_splits
from mesokin.process.status import Status

Solver = Callable[[Reduction], Noise]


def choose_fast(full: Noise, solve: Solver) -> tuple[str, ...]:
    """The largest set of fast species whose ssLNA is well separated and agrees with `full`."""
    whole = full._reduction
    structure, names = whole.structure, non_accumulating(whole.structure)
    system = subsystem(structure, names)
    rows = [full.species.index(name) for name in names]
    last = () if whole.stationary else -1
    jacobian = np.asarray(full._local.jacobian)[last][np.ix_(rows, rows)]
    pick, link = system.coordinates
    candidates = candidate_splits(
        jacobian,
        structure.stoichiometry[system.members],
        np.asarray(pick)[:, system.members],
        np.asarray(link)[system.members],
    )
    faults = []
    for members in candidates:
        fast = tuple(names[i] for i in members)
        fault = fault_of(solve(reduction(structure, "ssLNA", fast, whole.stationary)), full)
        if fault is None:
            return fast
        faults.append(f"with {listing(fast, 6)} fast, {fault}")
    cause = "; ".join(faults[:3]) or "no two timescales of the network differ tenfold"
    raise SolveError(
        f"no species can be treated as fast ({cause}): use lna, or name them with fast="
    )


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
