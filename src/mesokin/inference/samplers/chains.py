"""Markov chains in the coordinates of a space: NUTS, and particle marginal Metropolis-Hastings."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mesokin.inference.likelihoods.likelihood import Likelihood
from mesokin.inference.objective import OUTGROWN, Objective, Point, cost, goes_forward
from mesokin.inference.optimisers.curvature import Matrix
from mesokin.inference.optimisers.search import SCATTER, require_possible, scattered
from mesokin.inference.samplers.modes import Mode
from mesokin.inference.transform import ParameterTransform, Vector
from mesokin.numerics.compiled import jit
from mesokin.process.driver import progress_bar
from mesokin.process.status import Status

# The choices of sub-steps or states are made to suffice this many sds from the centre.
_COVERED = 4.0
# The fractions of the warm-up at which Metropolis proposals take on the chains' covariance.
_WINDOWS = (0.0, 0.1, 0.2, 0.35, 0.6, 1.0)
_ACCEPTANCE = 0.2
# For each Metropolis chain, this many draws from the prior compete to be a start.
_CANDIDATES = 25


class Chains(NamedTuple):
    """`failed` marks a divergent transition, or a proposal whose choices did not suffice."""

    x: Float[np.ndarray, "chains draws coordinates"]
    log_density: Float[np.ndarray, "chains draws"]
    acceptance: Float[np.ndarray, "chains draws"]
    failed: Bool[np.ndarray, "chains draws"]


def _gathered(chains: list[list[tuple]]) -> Chains:
    return Chains(*(np.array([[draw[i] for draw in chain] for chain in chains]) for i in range(4)))


def nuts(
    objective: Objective,
    modes: list[Mode],
    shape: tuple[int, int],
    warmup: int,
    keys: Iterator[PRNGKeyArray],
) -> Chains:
    """NumPyro's kernel, in coordinates z that the curvature at a mode makes round.

    Between its transitions a chain may jump to the same z of another mode.
    """
    (count, draws), objective.lenient = shape, False
    for mode in modes:
        for x in mode.centre + _COVERED * np.vstack([mode.basis.T, -mode.basis.T]):
            if objective(x).status in OUTGROWN:
                objective.choose(x)
    targets = [
        jax.device_put((objective.likelihood, objective.transform, *mode[:2])) for mode in modes
    ]
    rng, chains = np.random.default_rng(np.asarray(jax.random.key_data(next(keys)))), []
    with progress_bar("sampling", total=count * (warmup + draws)) as bar:
        for chain in range(count):
            i = chain % len(modes)
            state = _begin(targets[i], _near(objective, modes[i], rng), warmup, next(keys))
            chains.append([])
            for _ in range(warmup + draws):
                state = _transition(targets[i], state, warmup)
                i, state = _jump(objective, modes, i, state, rng)
                x = modes[i].at(modes[i].stretch @ np.asarray(state.z))
                found = (-float(state.potential_energy), float(state.accept_prob))
                chains[-1].append((x, *found, bool(state.diverging)))
                bar.update()
    return _gathered([chain[warmup:] for chain in chains])


def _near(
    objective: Objective, mode: Mode, rng: np.random.Generator
) -> tuple[Vector, float, Vector]:
    """A random z that does not fail, with its potential and gradient."""
    z = 1.5 * rng.normal(size=len(mode.centre))
    while not (point := objective(mode.at(z))).ok and z.any():
        z = np.where(np.abs(z) < 1e-3, 0.0, z / 2)
    return z, point.cost, point.gradient @ mode.basis


def _jump(
    objective: Objective, modes: list[Mode], i: int, state: Any, rng: np.random.Generator
) -> tuple[int, Any]:
    """A Metropolis step from mode i to a random one, whose ratio includes their volumes."""
    if (j := int(rng.integers(len(modes)))) == i:
        return i, state
    point = objective(modes[j].at(np.asarray(state.z)))
    gain = float(state.potential_energy) - point.cost + modes[j].log_volume - modes[i].log_volume
    if not np.log(rng.random()) < gain:
        return i, state
    known = jax.device_put((np.float64(point.cost), point.gradient @ modes[j].basis))
    return j, state._replace(potential_energy=known[0], z_grad=known[1])


Target = tuple[Likelihood, ParameterTransform, Array, Array]


def _kernel(target: Target, known: tuple, warmup: int, key: PRNGKeyArray) -> tuple[Any, Any]:
    """The first state, given the position, potential and gradient, and the transition."""
    from numpyro.infer.hmc import hmc
    from numpyro.infer.util import ParamInfo

    likelihood, transform, centre, basis = target

    def potential(z: Array) -> Array:
        value, outcome = cost(centre + basis @ z, likelihood, transform, key)
        return jnp.where(outcome.status == Status.OK, value, jnp.inf)

    begin, transition = hmc(potential)
    options = {"dense_mass": True, "trajectory_length": None, "target_accept_prob": 0.85}
    options["forward_mode_differentiation"] = goes_forward(centre)
    return begin(ParamInfo(*known), warmup, rng_key=key, **options), transition


@functools.partial(jit, static_argnums=2)
def _begin(target: Target, known: tuple, warmup: int, key: PRNGKeyArray) -> Any:
    state = _kernel(target, known, warmup, key)[0]
    # Weakly typed numbers would make the second transition compile anew.
    return jax.tree.map(lambda x: x.astype(x.dtype), state)


@functools.partial(jit, static_argnums=2)
def _transition(target: Target, state: Any, warmup: int) -> Any:
    known = (state.z, state.potential_energy, state.z_grad)
    return _kernel(target, known, warmup, state.rng_key)[1](state)


_cost = jit(cost)


def _estimate(objective: Objective, x: Vector, key: PRNGKeyArray) -> Point:
    """A point without its gradient."""
    value, (log_likelihood, status, _) = _cost(x, objective.likelihood, objective.transform, key)
    value = float(value) if status == Status.OK and jnp.isfinite(value) else np.inf
    return Point(x, value, 0 * x, float(log_likelihood), Status(int(status)))


def _dispersed(objective: Objective, count: int, keys: Iterator[PRNGKeyArray]) -> list[Point]:
    """The best of the model's values and of draws from the prior, so that R-hat can see modes."""
    start, reach = objective.transform.start, np.log(SCATTER)
    points = [_estimate(objective, start, next(keys))]
    require_possible(points[0].status)
    for _ in range(_CANDIDATES * count):
        # Much faster rates could take a simulation for ever.
        x = np.clip(scattered(objective.transform, next(keys)), start - reach, start + reach)
        points.append(_estimate(objective, x, next(keys)))
    usable = sorted((point for point in points if point.ok), key=lambda point: point.cost)
    return list(itertools.islice(itertools.cycle(usable), count))


def metropolis(
    objective: Objective, shape: tuple[int, int], warmup: int, keys: Iterator[PRNGKeyArray]
) -> Chains:
    """A random walk on an unbiased estimate of the likelihood (Andrieu and others 2010).

    After the warm-up the proposal is fixed and a point keeps its estimate, which makes it exact.
    """
    rng = np.random.default_rng(np.asarray(jax.random.key_data(next(keys))))
    (count, draws), size = shape, len(objective.transform.start)
    points = _dispersed(objective, count, keys)
    basis, scale = 0.1 * np.eye(size), 2.4 / size**0.5

    def advance(point: Point, spread: Matrix, adapting: bool) -> tuple[Point, float, bool]:
        trial = _estimate(objective, point.x + spread @ rng.normal(size=size), next(keys))
        if adapting and trial.outgrown and objective.choose(trial.x):
            trial = _estimate(objective, trial.x, next(keys))
        chance = np.exp(min(point.cost - trial.cost, 0.0)) if trial.ok else 0.0
        bar.update()
        return trial if rng.random() < chance else point, chance, trial.outgrown

    with progress_bar("sampling", total=count * (warmup + draws)) as bar:
        for first, last in itertools.pairwise(round(warmup * share) for share in _WINDOWS):
            visited, stretch = [], scale
            for step in range(last - first):
                # Far from the mode estimates are noisy, and a lucky one would hold a chain there.
                if last < warmup and step % 5 == 0:
                    fresh = [_estimate(objective, point.x, next(keys)) for point in points]
                    points = [
                        new if new.ok else old for new, old in zip(fresh, points, strict=True)
                    ]
                points, chances, _ = zip(
                    *(advance(p, stretch * basis, True) for p in points), strict=True
                )
                stretch *= np.exp((np.mean(chances) - _ACCEPTANCE) / (1 + step / 10) ** 0.5)
                visited.append([point.x for point in points])
            basis = _adapted(np.array(visited[len(visited) // 3 :]), stretch / scale * basis)
        if objective.choose(np.mean([point.x for point in points], axis=0)):
            points = [_estimate(objective, point.x, next(keys)) for point in points]
        chains = []
        for point in points:
            chains.append([])
            for _ in range(draws):
                point, chance, failed = advance(point, scale * basis, False)
                chains[-1].append((point.x, -point.cost, chance, failed))
    return _gathered(chains)


def _adapted(visited: Float[np.ndarray, "steps chains coordinates"], basis: Matrix) -> Matrix:
    """A root of the covariance within the chains, with a little of the one before."""
    if not len(visited):
        return basis
    offsets = (visited - visited.mean(axis=0)).reshape(-1, len(basis))
    weight = 10 * len(basis)
    return np.linalg.cholesky(
        (offsets.T @ offsets + weight * basis @ basis.T) / (len(offsets) + weight)
    )
