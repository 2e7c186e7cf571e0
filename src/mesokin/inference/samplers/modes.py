"""The peaks of a posterior, from descents that start all over the prior."""

from typing import Any, NamedTuple

import numpy as np

from mesokin.inference.intervals.sandwich import Sandwich
from mesokin.inference.objective import Keys, Objective, Point
from mesokin.inference.optimisers.curvature import whitening
from mesokin.inference.optimisers.minimum import Minimum, descend, minimise
from mesokin.inference.optimisers.search import optimum
from mesokin.inference.transform import Matrix, Vector

# They find a basin that holds a tenth of the prior 97 times in 100, for a few per cent of the work.
_STARTS = 32
# Of the descent to a mode. That from a start takes a fifth, and ends when a step promises this.
_MOST_STEPS, _ROUGH_GAIN = 500, 1e-4
# A start that fails is moved halfway to the first mode, at most this often.
_RETREATS = 3
# Within this many sds, two descents ended at one mode.
_SAME = 2.0
# A mode is left out if the logarithm of its mass is this far below the largest.
_NEGLIGIBLE = 8.0


class Mode(NamedTuple):
    """A peak, and its sds as the columns of `basis`.

    Attributes:
        stretch: What widens draws about it, if an approximate likelihood makes it too narrow.
    """

    centre: Vector
    basis: Matrix
    stretch: Matrix
    cost: float
    log_volume: float

    def at(self, z: Any) -> Any:
        return self.centre + self.basis @ z

    def holds(self, x: Vector) -> bool:
        return bool(np.linalg.norm(np.linalg.solve(self.basis, x - self.centre)) < _SAME)

    @property
    def log_mass(self) -> float:
        """By Laplace's approximation, up to a constant."""
        return self.log_volume - self.cost


def find_modes(objective: Objective, keys: Keys) -> list[Mode]:
    """Those that matter, the largest first."""
    transform, limits = objective.transform, objective.limits
    modes = [_mode(objective, optimum(objective, objective.first(), _MOST_STEPS, keys))]
    # New sub-steps or states for a far corner of the prior could cost more than all the sampling.
    own = objective.branch(choices=0)
    # The weights of a rate function have countless equivalent modes.
    for _ in range(_STARTS if transform.unknowns.weights is None else 0):
        point = _usable(own, transform.scattered(next(keys)), modes[0].centre)
        if point.ok:
            point, _ = descend(own, point, limits, _MOST_STEPS // 5, least_gain=_ROUGH_GAIN)
        if _is_new(point, modes):
            found = minimise(own, point, limits, _MOST_STEPS)
            modes += [_mode(own, found)] if _is_new(found.point, modes) else []
    modes.sort(key=lambda mode: -mode.log_mass)
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass - _NEGLIGIBLE]


def _usable(objective: Objective, x: Vector, centre: Vector) -> Point:
    point = objective(x)
    for _ in range(_RETREATS):
        point = point if point.ok else objective((point.x + centre) / 2)
    return point


def _is_new(point: Point, modes: list[Mode]) -> bool:
    """Whether it is at no known mode, and could have mass. No mode's sd is taken as above 1."""
    promising = -point.cost > max(mode.log_mass for mode in modes) - _NEGLIGIBLE
    return promising and not any(mode.holds(point.x) for mode in modes)


def _mode(objective: Objective, minimum: Minimum) -> Mode:
    x = minimum.point.x
    basis = whitening(minimum.hessian, np.ones(len(x), bool), flat=1.0)
    sandwich = Sandwich.of(objective.scores(x), basis)
    # The open-faced sandwich (Shaby 2014).
    stretch = sandwich.stretch if sandwich.understated else np.eye(len(x))
    return Mode(x, basis, stretch, minimum.point.cost, np.linalg.slogdet(basis)[1])
