"""What every adapter takes and gives."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np


class Step(NamedTuple):
    """A reaction with propensity constant·n·(n-1)·…, a factor for each entry of `reactants`."""

    reactants: tuple[str, ...]
    products: tuple[str, ...]
    constant: float


class Scheme(NamedTuple):
    """A mass-action network in molecule counts, with names that every tool accepts."""

    initial: dict[str, int]
    steps: tuple[Step, ...]


class Grid(NamedTuple):
    """Equally spaced output times from 0 to `end`."""

    end: float
    points: int

    @property
    def times(self) -> np.ndarray:
        return np.linspace(0, self.end, self.points)


class Outcome(NamedTuple):
    """The last counts of each run, and the total of firings if the tool counts them for free."""

    final: np.ndarray
    firings: int | None = None


# Takes the output times, the number of runs and a positive seed.
Simulator: TypeAlias = Callable[[Grid, int, int], Outcome]


class Setting(NamedTuple):
    """One way to run a tool.

    Attributes:
        label: What the report calls it.
        build: Does the untimed set-up.
        batch: The number of runs must be a multiple of this.
    """

    label: str
    build: Callable[[Scheme], Simulator]
    batch: int = 1


def scheme_of(net) -> Scheme:
    """The same jump process as a mesokin mass-action network."""
    kinetics = net.kinetics()
    if net.structure.varying or not all(r.mass_action for r in net.reactions):
        raise ValueError("the peers are built from mass action with constant rates only")
    sizes = dict(zip(net.species, np.asarray(kinetics.molecules_per_unit), strict=True))
    names = {name: f"X{i}" for i, name in enumerate(net.species)}
    steps = []
    for reaction, rate in zip(net.reactions, np.asarray(kinetics.coefficients), strict=True):
        scale = np.prod([sizes[name] ** count for name, count in reaction.reactants])
        sides = (_repeated(side, names) for side in (reaction.reactants, reaction.products))
        steps.append(Step(*sides, float(rate * float(kinetics.volume) / scale)))
    counts = np.rint(kinetics.initial * kinetics.molecules_per_unit).astype(int).tolist()
    return Scheme(dict(zip(names.values(), counts, strict=True)), tuple(steps))


def _repeated(side: tuple[tuple[str, float], ...], names: dict[str, str]) -> tuple[str, ...]:
    return tuple(names[name] for name, count in side for _ in range(int(count)))
