"""Markov chains in the coordinates of a space: NUTS, and particle marginal Metropolis-Hastings."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mesokin.inference.curvature import Matrix, whitening
from mesokin.inference.lbfgs import Minimum
from mesokin.inference.likelihood import Likelihood
from mesokin.inference.search import require_possible
from mesokin.inference.space import Space, Vector
from mesokin.inference.surface import OUTGROWN, Point, Surface, cost, goes_forward
from mesokin.results.progress import progress_bar
from mesokin.results.status import Status

# The choices of sub-steps or states are made to suffice this many sds from the centre.
_COVERED = 4.0
# The fractions of the warm-up at which Metropolis proposals take on the chains' covariance.
_WINDOWS = (0.0, 0.1, 0.2, 0.35, 0.6, 1.0)
_ACCEPTANCE = 0.2


class Chains(NamedTuple):
    """`failed` marks a divergent transition, or a proposal whose choices did not suffice."""

    x: Float[np.ndarray, "chains draws coordinates"]
    log_density: Float[np.ndarray, "chains draws"]
    acceptance: Float[np.ndarray, "chains draws"]
    failed: Bool[np.ndarray, "chains draws"]


def _gathered(chains: list[list[tuple]]) -> Chains:
    return Chains(*(np.array([[draw[i] for draw in chain] for chain in chains]) for i in range(4)))


def nuts(
    surface: Surface,
    mode: Minimum,
    shape: tuple[int, int],
    warmup: int,
    keys: Iterator[PRNGKeyArray],
) -> Chains:
    """NumPyro's kernel, in coordinates that the curvature at the mode makes round."""
    centre, (count, draws), surface.lenient = mode.point.x, shape, False
    basis = whitening(mode.hessian, np.ones(len(centre), bool), flat=1.0)
    for x in centre + _COVERED * np.vstack([basis.T, -basis.T]):
        if surface(x).status in OUTGROWN:
            surface.choose(x)
    target, chains = jax.device_put((surface.likelihood, surface.space, centre, basis)), []
    with progress_bar("sampling", total=count * (warmup + draws)) as bar:
        for _ in range(count):
            z = 1.5 * np.asarray(jax.random.normal(next(keys), centre.shape))
            while not (point := surface(centre + basis @ z)).ok and z.any():
                z = np.where(np.abs(z) < 1e-3, 0.0, z / 2)
            state = _begin(target, (z, point.cost, point.gradient @ basis), warmup, next(keys))
            chains.append([])
            for _ in range(warmup + draws):
                state = _transition(target, state, warmup)
                x = centre + basis @ np.asarray(state.z)
                found = (-float(state.potential_energy), float(state.accept_prob))
                chains[-1].append((x, *found, bool(state.diverging)))
                bar.update()
    return _gathered([chain[warmup:] for chain in chains])


Target = tuple[Likelihood, Space, Array, Array]


def _kernel(target: Target, known: tuple, warmup: int, key: PRNGKeyArray) -> tuple[Any, Any]:
    """The first state, given the position, potential and gradient, and the transition."""
    from numpyro.infer.hmc import hmc
    from numpyro.infer.util import ParamInfo

    likelihood, space, centre, basis = target

    def potential(z: Array) -> Array:
        value, outcome = cost(centre + basis @ z, likelihood, space, key)
        return jnp.where(outcome.status == Status.OK, value, jnp.inf)

    begin, transition = hmc(potential)
    options = {"dense_mass": True, "trajectory_length": None, "target_accept_prob": 0.85}
    options["forward_mode_differentiation"] = goes_forward(centre)
    return begin(ParamInfo(*known), warmup, rng_key=key, **options), transition


@functools.partial(jax.jit, static_argnums=2)
def _begin(target: Target, known: tuple, warmup: int, key: PRNGKeyArray) -> Any:
    state = _kernel(target, known, warmup, key)[0]
    # Weakly typed numbers would make the second transition compile anew.
    return jax.tree.map(lambda x: x.astype(x.dtype), state)


@functools.partial(jax.jit, static_argnums=2)
def _transition(target: Target, state: Any, warmup: int) -> Any:
    known = (state.z, state.potential_energy, state.z_grad)
    return _kernel(target, known, warmup, state.rng_key)[1](state)


_cost = jax.jit(cost)


def _estimate(surface: Surface, x: Vector, key: PRNGKeyArray) -> Point:
    """A point without its gradient."""
    value, (log_likelihood, status, _) = _cost(x, surface.likelihood, surface.space, key)
    value = float(value) if status == Status.OK and jnp.isfinite(value) else np.inf
    return Point(x, value, 0 * x, float(log_likelihood), Status(int(status)))


def metropolis(
    surface: Surface, shape: tuple[int, int], warmup: int, keys: Iterator[PRNGKeyArray]
) -> Chains:
    """A random walk on an unbiased estimate of the likelihood (Andrieu and others 2010).

    After the warm-up the proposal is fixed and a point keeps its estimate, which makes it exact.
    """
    rng = np.random.default_rng(np.asarray(jax.random.key_data(next(keys))))
    (count, draws), start, size = shape, surface.space.start, len(surface.space.start)
    points = [_estimate(surface, start, next(keys))] * count
    require_possible(points[0].status)
    basis, scale = 0.1 * np.eye(size), 2.4 / size**0.5

    def advance(point: Point, spread: Matrix, adapting: bool) -> tuple[Point, float, bool]:
        trial = _estimate(surface, point.x + spread @ rng.normal(size=size), next(keys))
        if adapting and trial.outgrown and surface.choose(trial.x):
            trial = _estimate(surface, trial.x, next(keys))
        chance = np.exp(min(point.cost - trial.cost, 0.0)) if trial.ok else 0.0
        bar.update()
        return trial if rng.random() < chance else point, chance, trial.outgrown

    with progress_bar("sampling", total=count * (warmup + draws)) as bar:
        for first, last in itertools.pairwise(round(warmup * share) for share in _WINDOWS):
            visited, stretch = [], scale
            for step in range(last - first):
                # Far from the mode estimates are noisy, and a lucky one would hold a chain there.
                if last < warmup and step % 5 == 0:
                    fresh = [_estimate(surface, point.x, next(keys)) for point in points]
                    points = [
                        new if new.ok else old for new, old in zip(fresh, points, strict=True)
                    ]
                points, chances, _ = zip(
                    *(advance(p, stretch * basis, True) for p in points), strict=True
                )
                stretch *= np.exp((np.mean(chances) - _ACCEPTANCE) / (1 + step / 10) ** 0.5)
                visited.append([point.x for point in points])
            basis = _adapted(np.array(visited[len(visited) // 3 :]), stretch / scale * basis)
        if surface.choose(np.mean([point.x for point in points], axis=0)):
            points = [_estimate(surface, point.x, next(keys)) for point in points]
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
