"""One branch of steady states, by pseudo-arclength continuation, with its bifurcations.

A fold, a Hopf point or nothing at all may happen within an ordinary step. Where anything else seems
to, the step is halved. That brings it either to a branch point, or round the sharp bend of a branch
that only passes close to another, as those of a slightly asymmetric toggle do.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Complex

from mesokin.deterministic.steady.curve import Curve, Place, corrected, delayed_roots
from mesokin.errors import SolveError

_LONGEST_STEP, _FINE_STEP, _SHORTEST_STEP, _GROWTH = 0.02, 1e-4, 1e-8, 1.5
# The angle by which the tangent may turn in a step, in radians.
_MOST_TURN = 0.2
_MOST_POINTS, _MOST_AXES = 20_000, 8
# A slope of the parameter below this is rounding error.
_LEVEL = 1e-11
# Places this close are the same.
SAME = 1e-6
# The share of an eigenvalue's size below which its real part is rounding error.
_NEUTRAL = 1e-11


class Kind(enum.Enum):
    """What happens at a point of a branch."""

    REGULAR = ""
    FOLD = "fold"
    HOPF = "Hopf"
    BRANCH_POINT = "branch point"
    LOST = "lost"


class Stability(NamedTuple):
    """How small departures from a steady state develop.

    Attributes:
        growing: The number of eigenvalues with a positive real part.
        decays: Whether all have a negative one.
        eigenvalues: In falling order of their real parts. With delays, which have no end of them,
            these stand-ins have the right signs, and the frequency of any that is on the axis.
    """

    growing: int
    decays: bool
    eigenvalues: Complex[np.ndarray, " rank"]

    @classmethod
    def of(cls, jacobian: np.ndarray) -> "Stability":
        eigenvalues = np.sort_complex(np.linalg.eigvals(jacobian))[::-1]
        real, noise = eigenvalues.real, _NEUTRAL * np.abs(eigenvalues)
        return cls(int(np.sum(real > noise)), bool(np.all(real < -noise)), eigenvalues)

    @classmethod
    def with_delays(cls, growing: int, frequency: float) -> "Stability":
        return cls(growing, not growing, frequency * np.append(np.full(growing, 1 + 1j), 1j - 1))


class Point(NamedTuple):
    """A steady state on a branch.

    Attributes:
        orientation: The sign of Newton's determinant, which changes only at a branch point.
        frequency: The angular one of the oscillations that begin at a Hopf point.
    """

    place: Place
    tangent: Place
    orientation: float
    stability: Stability
    kind: Kind = Kind.REGULAR
    frequency: float = 0.0

    @property
    def growing(self) -> int:
        return self.stability.growing

    @property
    def stable(self) -> bool:
        return self.stability.decays and self.kind in (Kind.REGULAR, Kind.LOST)

    def eigenvalue(self, rank: int) -> complex:
        """That which has so many to its right."""
        eigenvalues = self.stability.eigenvalues
        return eigenvalues[min(rank, len(eigenvalues) - 1)]

    def reversed(self) -> "Point":
        return self._replace(tangent=-self.tangent, orientation=-self.orientation)


class Tracer(NamedTuple):
    """A curve, and the part of it that is wanted.

    Attributes:
        ends: The range of the parameter's coordinate.
        ceilings: The coordinates beyond which a species has run off to infinity.
        substances: The species that cannot be negative.
    """

    curve: Curve
    ends: tuple[float, float]
    ceilings: Place
    substances: Bool[np.ndarray, " members"]

    def point(self, guess: Place, normal: Place) -> Point | None:
        """That in the plane through `guess`, if there is one nearby."""
        place, tangent, matrix, jacobian, converged = map(
            np.asarray, corrected(self.curve, guess, normal)
        )
        if not converged:
            return None
        stability = Stability.of(jacobian)
        if self.curve.net.structure.steps:
            growing, frequency = map(float, delayed_roots(self.curve, place))
            if not growing >= 0:
                return None
            stability = Stability.with_delays(int(growing), frequency)
        return Point(place, tangent, np.linalg.slogdet(matrix)[0], stability)

    def passes(self, places: np.ndarray, place: Place) -> bool:
        """Whether the stretch of curve through these `places` goes through that one."""
        chords, offsets = np.diff(places, axis=0), place - places[:-1]
        lengths = np.linalg.norm(chords, axis=1) + 1e-300
        shares = (np.sum(chords * offsets, axis=1) / lengths / lengths).clip(0, 1)
        distances = np.linalg.norm(offsets - shares[:, None] * chords, axis=1)
        if np.abs(places - place).max(axis=1).min() < SAME:
            return True
        for i in np.flatnonzero(distances < _MOST_TURN * lengths):
            found = self.point(places[i] + shares[i] * chords[i], chords[i] / lengths[i])
            if found is not None and np.abs(found.place - place).max() < SAME:
                return True
        return False

    def branch(self, seed: Point) -> list[Point]:
        """The whole branch through a point. One that is a closed loop ends where it starts."""
        onward = self._followed(seed)
        if len(onward) > 1 and onward[-1] is seed:
            return onward
        points = [*(x.reversed() for x in self._followed(seed.reversed())[:0:-1]), *onward]
        return points if points[0].place[-1] <= points[-1].place[-1] else points[::-1]

    def _followed(self, seed: Point) -> list[Point]:
        """In the direction of the tangent."""
        points, step = [seed], _LONGEST_STEP / 4
        while not self._is_leaving(here := points[-1]):
            if len(points) > _MOST_POINTS:
                raise SolveError(
                    f"a branch of steady states has no end after {_MOST_POINTS:,} steps: "
                    "narrow the range"
                )
            if (there := self._next(here, step)) is None:
                if step < _SHORTEST_STEP:
                    return [*points[:-1], here._replace(kind=Kind.LOST)]
                step /= 2
                continue
            if (negative := self._negative(there)).any():
                shares = here.place[:-1][negative] / (here.place - there.place)[:-1][negative]
                return [*points, _interpolated(here, there, shares.min())]
            if len(points) > 2 and self.passes(np.stack([here.place, there.place]), seed.place):
                return [*points, *self._bifurcations(here, seed), seed]
            points += [*self._bifurcations(here, there), there]
            step = min(_GROWTH * step, _LONGEST_STEP)
        return points

    def _is_leaving(self, point: Point) -> bool:
        end = self.ends[int(point.tangent[-1] > 0)]
        runs_off = (np.abs(point.place) > self.ceilings) & (point.place * point.tangent > 0)
        return abs(point.place[-1] - end) < 1e-12 or bool(runs_off.any())

    def _negative(self, point: Point) -> Bool[np.ndarray, " members"]:
        return self.substances & (point.place[:-1] < -1e-12)

    def _next(self, here: Point, step: float) -> Point | None:
        """The point one step on, unless the step is too long."""
        if step > 10 * _SHORTEST_STEP:
            there = self._ahead(here, step, here.tangent)
            return there if there and self._is_resolved(here, there, step) else None
        # A law with `min` or `max` has a corner at any scale. Some coordinate goes on through it.
        for axis in np.argsort(-np.abs(here.tangent))[:_MOST_AXES]:
            there = self._ahead(here, step, _along(here.tangent, axis))
            onward = there and there.orientation == here.orientation
            if there and onward and np.linalg.norm(there.place - here.place) < 100 * step:
                return there
        return None

    def _ahead(self, here: Point, step: float, normal: Place) -> Point | None:
        """One step on or, if that is beyond the range, at its end."""
        guess = here.place + step * here.tangent
        if (end := np.clip(guess[-1], *self.ends)) != guess[-1]:
            guess = here.place + (end - here.place[-1]) / here.tangent[-1] * here.tangent
            normal = _along(here.tangent, -1)
        there = self.point(guess, normal)
        inside = there and self.ends[0] - 1e-12 <= there.place[-1] <= self.ends[1] + 1e-12
        return there if inside else None

    def _is_resolved(self, here: Point, there: Point, step: float) -> bool:
        chord = there.place - here.place
        chord = chord / np.linalg.norm(chord)
        if min(here.tangent @ there.tangent, here.tangent @ chord) < np.cos(_MOST_TURN):
            return False
        unclear = _change(here, there) is Kind.BRANCH_POINT or self._negative(there).any()
        return step < _FINE_STEP or not (unclear or _dips(here, there, chord[-1]))

    def _bifurcations(self, here: Point, there: Point) -> list[Point]:
        kind, crossing = _change(here, there), min(here.growing, there.growing)
        if kind is Kind.REGULAR:
            return []

        def test(point: Point) -> float:
            """What passes through zero."""
            turns = kind is Kind.FOLD or here.growing == there.growing
            return point.tangent[-1] if turns else point.eigenvalue(crossing).real

        before, after = test(here), test(there)
        tiny = np.linalg.norm(there.place - here.place) < 1000 * _SHORTEST_STEP
        # Newton's method has no unique solution at a branch point, but the step there is fine.
        if kind is Kind.BRANCH_POINT or tiny:
            found = _interpolated(
                here, there, before / (before - after) if before * after < 0 else 0.5
            )
        elif before * after < 0:
            found = self._root(here, there, test)
        else:  # One of them is neutral, to within rounding.
            found = min(here, there, key=lambda point: abs(test(point)))
        frequency = abs(found.eigenvalue(crossing).imag) if kind is Kind.HOPF else 0.0
        return [found._replace(kind=kind, frequency=frequency)]

    def _root(self, here: Point, there: Point, test: Callable[[Point], float]) -> Point:
        from scipy.optimize import brentq

        chord, known = there.place - here.place, {0.0: here, 1.0: there}

        def at(share: float) -> Point:
            found = known.get(share) or self.point(here.place + share * chord, chord)
            if found is None:
                value = self.curve.scale.values(here.place)[-1]
                raise SolveError(
                    f"a bifurcation near {self.curve.name} = {value:.6g} could not be located, "
                    "for rounding error or an undefined rate: leave it out of the range"
                )
            return known.setdefault(share, found)

        # The roots of delay equations cannot be counted when one is right on the axis.
        xtol = 1e-6 if self.curve.net.structure.steps else 1e-12
        return at(brentq(lambda share: test(at(share)), 0.0, 1.0, xtol=xtol))  # pyright: ignore[reportArgumentType]


def _along(tangent: Place, axis: int) -> Place:
    """The unit vector of one coordinate, in the direction in which that is moving."""
    return np.sign(tangent[axis]) * np.eye(len(tangent))[axis]


def _dips(here: Point, there: Point, mean: float) -> bool:
    """Whether the parameter's slope, with this `mean`, nearly vanishes on the way.

    Near a cusp two folds fit into one step, and show in nothing else.
    """
    first, last, share = here.tangent[-1], there.tangent[-1], np.linspace(0, 1, 17)
    slopes = first + (last - first) * share + (6 * mean - 3 * (first + last)) * share * (1 - share)
    slopes *= np.sign(first)
    return bool(first * last > _LEVEL**2 and slopes.min() < 0.1 * slopes.max())


def _change(here: Point, there: Point) -> Kind:
    """What lies between two close points. Whatever is not simple counts as a branch point."""
    turns = here.tangent[-1] * there.tangent[-1] < 0
    fewer, more = sorted((here.growing, there.growing))
    if here.orientation != there.orientation:
        return Kind.BRANCH_POINT
    if turns:
        return Kind.FOLD if more - fewer == 1 else Kind.BRANCH_POINT
    if more == fewer:
        return Kind.REGULAR
    crossing = np.array([here.eigenvalue(fewer), there.eigenvalue(fewer)])
    rotates = np.all(np.abs(np.imag(crossing)) > 1e-3 * np.abs(crossing))
    return Kind.HOPF if rotates and (more - fewer) % 2 == 0 else Kind.BRANCH_POINT


def _interpolated(here: Point, there: Point, share: float) -> Point:
    """A branch point between two that are very close."""
    place = here.place + share * (there.place - here.place)
    return here._replace(place=place, kind=Kind.BRANCH_POINT)
