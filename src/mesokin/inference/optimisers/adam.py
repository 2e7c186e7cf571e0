"""Minimising a particle filter's noisy cost: Adam, and then Newton steps on averaged gradients."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mesokin.inference.objective import Objective, Point
from mesokin.inference.optimisers.curvature import Matrix, differenced, whitening
from mesokin.inference.optimisers.lbfgs import Minimum
from mesokin.inference.transform import Limits, Vector
from mesokin.numerics.compiled import jit

_RATES = (0.08, 0.03)
_WINDOW = 20
# The rate falls after a window that lowers the cost by less than this.
_LEAST_WINDOW_GAIN = 0.5
_MOST_ROUNDS = 8
_FEWEST_REPEATS, _MOST_REPEATS = 2, 64
# Convergence, in standard errors: the longest Newton step, and the noise in any direction.
_LONGEST_LAST_STEP = 0.3
_MOST_NOISE = 0.2
# Below this curvature, which is an sd of a factor e, noise leaves a direction as good as flat.
NOISY_FLAT = 1.0


def keys_from(key: PRNGKeyArray) -> Iterator[PRNGKeyArray]:
    return (jax.random.fold_in(key, i) for i in itertools.count())


@functools.cache
def _directions() -> tuple[Any, Any]:
    import optax

    # A short memory, since gradients shrink a thousandfold on the way to the optimum.
    moments = optax.scale_by_adam(b1=0.7, b2=0.9)
    return jit(moments.init), jit(moments.update)


def wander(
    objective: Objective, point: Point, limits: Limits, max_steps: int, keys: Iterator[PRNGKeyArray]
) -> tuple[Point, int]:
    """The mean of the last window of Adam's steps, and their number."""
    init, update = _directions()
    state, steps, rates, window = init(point.x), 0, list(_RATES), [point]
    while rates and steps < max_steps:
        window = [point]
        for _ in range(min(_WINDOW, max_steps - steps)):
            direction, state = update(point.gradient, state)
            trial = objective.reach(
                limits.clip(point.x - rates[0] * np.asarray(direction)), next(keys)
            )
            # After a failure, the next step is from the same place with another gradient.
            trial = trial if trial.ok else objective(point.x, next(keys))
            point, steps = trial if trial.ok else point, steps + 1
            window.append(point)
        moves = np.diff([p.x for p in window], axis=0)
        # A step is independent of the noise in the gradient that follows it.
        if -np.sum(moves * [p.gradient for p in window[1:]]) < _LEAST_WINDOW_GAIN:
            rates.pop(0)
    return _mean(window[len(window) // 2 :]), steps


def _mean(points: list[Point]) -> Point:
    *fields, _ = zip(*points, strict=True)
    x, value, gradient, log_likelihood = (np.mean(field, axis=0) for field in fields)
    return Point(x, float(value), gradient, float(log_likelihood), points[0].status)


def settle(
    objective: Objective, point: Point, limits: Limits, keys: Iterator[PRNGKeyArray]
) -> Minimum:
    """Take Newton steps, averaging more and more, until they and their noise are small."""
    x, repeats, converged, rounds = point.x, _FEWEST_REPEATS, False, 0
    hessian = np.diag(np.linspace(100.0, 101.0, len(x)))
    while not converged and rounds < _MOST_ROUNDS:
        samples = [p for _ in range(4 * repeats) if (p := objective.reach(x, next(keys))).ok]
        if len(samples) < 2 * repeats:
            break
        point, guess = _mean(samples)._replace(x=x), hessian
        hessian = _hessian(objective, x, limits, guess, repeats, keys)
        basis = whitening(hessian, limits.moving(x, point.gradient), NOISY_FLAT)
        slopes = np.array([p.gradient for p in samples]) @ basis
        step, noise = -slopes.mean(axis=0), slopes.std(axis=0, ddof=1) / len(samples) ** 0.5
        change, noisy = basis @ step, noise.max(initial=0.0) / _MOST_NOISE
        converged = (
            rounds > 0 and noisy < 1 and np.all(np.abs(step) < _LONGEST_LAST_STEP + 2 * noise)
        )
        x, rounds = limits.clip(x + change / max(1.0, 2 * np.abs(change).max())), rounds + 1
        repeats = int(np.clip(1.5 * repeats * noisy**2, max(repeats, 4), _MOST_REPEATS))
    return Minimum(point._replace(x=x), hessian, rounds, bool(converged))


def _hessian(
    objective: Objective,
    x: Vector,
    limits: Limits,
    guess: Matrix,
    repeats: int,
    keys: Iterator[PRNGKeyArray],
) -> Matrix:
    """From probes of a whole sd, whose two ends share a key and so some of their noise."""

    def change(probe: Vector) -> Vector:
        centre = np.clip(x, limits.lower + np.abs(probe), limits.upper - np.abs(probe))
        pairs = [
            (objective(centre + probe, key), objective(centre - probe, key))
            for key in itertools.islice(keys, repeats)
        ]
        changes = [(a.gradient - b.gradient) / 2 for a, b in pairs if a.ok and b.ok]
        return np.mean(changes or [0 * probe], axis=0)

    return differenced(change, guess, limits, 1.0, 0.2)
