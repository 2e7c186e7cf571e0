"""Minimising a particle filter's noisy cost: Adam, and then Newton steps on averaged gradients."""

import itertools

import numpy as np

from mesokin.inference.objective import Keys, Objective, Point
from mesokin.inference.optimisers.curvature import differenced, eigenpairs, probe_lengths, whitening
from mesokin.inference.optimisers.minimum import Minimum
from mesokin.inference.transform import Matrix, Vector

# Adam's steps in each coordinate, first to travel and then to settle, judged a window at a time.
_RATES, _WINDOW = (0.08, 0.03), 20
# Of the gradient's mean and square: short, since it shrinks a thousandfold on the way.
_MEMORIES = np.array([[0.7], [0.9]])
# The rate falls after a window that lowers the cost by less than this.
_LEAST_WINDOW_GAIN = 0.5
# Of Newton's method: the longest step in a coordinate, its rounds, and the keys for each probe.
_LONGEST_STEP, _MOST_ROUNDS = 0.5, 8
_FEWEST_REPEATS, _MOST_REPEATS = 2, 64
# Convergence, in standard errors: the longest Newton step, and the noise in any direction.
_LONGEST_LAST_STEP = 0.3
_MOST_NOISE = 0.2
# Below this curvature, which is an sd of a factor e, noise leaves a direction as good as flat.
NOISY_FLAT = 1.0


def wander(objective: Objective, point: Point, max_steps: int, keys: Keys) -> tuple[Point, int]:
    """The mean of the last window of Adam's steps, and their number."""
    moments, steps, rates, window = np.zeros((2, len(point.x))), 0, list(_RATES), [point]
    while rates and steps < max_steps:
        window = [point]
        for _ in range(min(_WINDOW, max_steps - steps)):
            moments += (1 - _MEMORIES) * ([point.gradient, point.gradient**2] - moments)
            mean, square = moments / (1 - _MEMORIES ** (steps + 1))
            x = objective.limits.clip(point.x - rates[0] * mean / (np.sqrt(square) + 1e-8))
            trial = objective.reach(x, next(keys))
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
    numbers = ("x", "cost", "gradient", "log_likelihood")
    means = {name: np.mean([getattr(p, name) for p in points], axis=0) for name in numbers}
    return points[0]._replace(**means)


def settle(objective: Objective, point: Point, keys: Keys) -> Minimum:
    """Take Newton steps, averaging more and more, until they and their noise are small."""
    x, limits, repeats, converged, rounds = point.x, objective.limits, _FEWEST_REPEATS, False, 0
    # A first guess at sds of a tenth, unequal so that its axes are the coordinates.
    hessian = np.diag(np.linspace(100.0, 101.0, len(x)))
    while not converged and rounds < _MOST_ROUNDS:
        samples = [p for _ in range(4 * repeats) if (p := objective.reach(x, next(keys))).ok]
        if len(samples) < 2 * repeats:
            break
        point, hessian = _mean(samples), _hessian(objective, x, hessian, repeats, keys)
        basis = whitening(hessian, limits.moving(x, point.gradient), NOISY_FLAT)
        slopes = np.array([p.gradient for p in samples]) @ basis
        step, noise = -slopes.mean(axis=0), slopes.std(axis=0, ddof=1) / len(samples) ** 0.5
        excess_noise = noise.max(initial=0.0) / _MOST_NOISE
        short = np.all(np.abs(step) < _LONGEST_LAST_STEP + 2 * noise)
        converged, change = rounds > 0 and excess_noise < 1 and short, basis @ step
        x = limits.clip(x + change / max(1.0, np.abs(change).max() / _LONGEST_STEP))
        repeats = int(np.clip(1.5 * repeats * excess_noise**2, max(repeats, 4), _MOST_REPEATS))
        rounds += 1
    return Minimum(point._replace(x=x), hessian, rounds, bool(converged))


def _hessian(objective: Objective, x: Vector, guess: Matrix, repeats: int, keys: Keys) -> Matrix:
    """From probes of a whole sd, whose two ends share a key and so some of their noise."""
    lower, upper = objective.limits

    def change(probe: Vector) -> Vector:
        centre = np.clip(x, lower + np.abs(probe), upper - np.abs(probe))
        pairs = [
            (objective(centre + probe, key), objective(centre - probe, key))
            for key in itertools.islice(keys, repeats)
        ]
        changes = [(a.gradient - b.gradient) / 2 for a, b in pairs if a.ok and b.ok]
        return np.mean(changes or [0 * probe], axis=0)

    values, axes = eigenpairs(guess, lower < upper)
    lengths = probe_lengths(values, sds=1.0, longest=0.2)
    return differenced(list(map(change, (axes * lengths).T)), axes, lengths)
