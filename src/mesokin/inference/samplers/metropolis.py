"""Particle marginal Metropolis-Hastings: a random walk on an unbiased estimate of the likelihood.

After the warm-up the proposal is fixed and a point keeps its estimate, which makes the chain exact
(Andrieu and others 2010).
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mesokin.inference.objective import OUTGROWN, Keys, Objective, cost, require_possible
from mesokin.inference.samplers.chains import MOST_FAILED, Chains, run_chains
from mesokin.inference.transform import SCATTER, host_generator
from mesokin.numerics.compiled import jit
from mesokin.process.status import Status

# The fractions of the warm-up at which proposals take on the chains' covariance since the last.
_WINDOWS = np.array([0.1, 0.2, 0.35, 0.6, 1.0])
# The sd that is assumed of each coordinate at first, and the draws for each that a guess is worth.
_FIRST_SD, _WEIGHT_OF_GUESS = 0.1, 10
# For a Gaussian the best steps are this many sds long, and about this share of them is accepted.
_BEST_LENGTH, _ACCEPTANCE = 2.4, 0.2
# Far from the mode estimates are noisy, and a lucky one would hold a chain there. So until the
# last window, one step in so many only renews them.
_RENEWAL = 5
# For each chain, this many draws from the prior compete to be a start.
_CANDIDATES = 25


class _Walk(NamedTuple):
    """The chains share one proposal, whose sds are the columns of `basis`.

    Attributes:
        stretch: What the proposal is widened by within a window, to keep up the acceptance.
        visited: NumPyro's running covariance of each chain within the window.
        outgrown: The last proposal of each chain for which the choices did not suffice.
    """

    latest: Chains
    step: Int[Array, ""]
    basis: Float[Array, "coordinates coordinates"]
    stretch: Float[Array, ""]
    visited: Any
    outgrown: Float[Array, "chains coordinates"]
    key: PRNGKeyArray


@jit
def _estimate(posterior: tuple, x: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
    """The log-density, and the status."""
    likelihood, transform = posterior
    value, outcome = cost(x, likelihood, transform, key)
    usable = (outcome.status == Status.OK) & jnp.isfinite(value)
    return jnp.where(usable, -value, -jnp.inf), outcome.status


def _step(target: tuple[tuple, Int[Array, " windows"]], walk: _Walk) -> _Walk:
    (posterior, ends), (x, density, _, _) = target, walk.latest
    key, moving, estimating, deciding = jax.random.split(walk.key, 4)
    renewing = (walk.step < ends[-2]) & (walk.step % _RENEWAL == 0)
    length = jnp.where(renewing, 0.0, walk.stretch * _BEST_LENGTH / x.shape[1] ** 0.5)
    proposed = x + length * jax.random.normal(moving, x.shape) @ walk.basis.T
    trials = (proposed, jax.random.split(estimating, len(x)))
    estimate, status = lax.map(lambda trial: _estimate(posterior, *trial), trials)
    chance = jnp.where(renewing, 1.0, jnp.exp(jnp.minimum(estimate - density, 0.0)))
    chance = jnp.where(estimate > -jnp.inf, chance, 0.0)
    taken = jax.random.uniform(deciding, chance.shape) < chance
    failed = jnp.isin(status, np.array(OUTGROWN))
    x, density = jnp.where(taken[:, None], proposed, x), jnp.where(taken, estimate, density)
    outgrown = jnp.where(failed[:, None], proposed, walk.outgrown)
    walk = walk._replace(latest=Chains(x, density, chance, failed), outgrown=outgrown, key=key)
    walk = lax.cond(walk.step < ends[-1], _adapted, lambda walk, *_: walk, walk, ends, renewing)
    return walk._replace(step=walk.step + 1)


def _adapted(walk: _Walk, ends: Int[Array, " windows"], renewing: Bool[Array, ""]) -> _Walk:
    from numpyro.infer.hmc_util import welford_covariance

    age = walk.step - jnp.where(ends <= walk.step, ends, 0).max()
    excess = jnp.where(renewing, 0.0, walk.latest.acceptance.mean() - _ACCEPTANCE)
    # Robbins and Monro's shrinking steps let it settle.
    stretch = walk.stretch * jnp.exp(excess / jnp.sqrt(1 + age / 10))
    visited = jax.vmap(welford_covariance(diagonal=False)[1])(walk.latest.x, walk.visited)
    (_, squares, counts), weight = visited, _WEIGHT_OF_GUESS * len(walk.basis)
    guess = stretch**2 * walk.basis @ walk.basis.T
    covariance = (squares.sum(axis=0) + weight * guess) / (counts.sum() + weight)
    anew = (jnp.linalg.cholesky(covariance), 1.0, jax.tree.map(jnp.zeros_like, visited))
    closing = jnp.any(walk.step + 1 == ends)
    basis, stretch, visited = jax.tree.map(
        lambda *pair: jnp.where(closing, *pair), anew, (walk.basis, stretch, visited)
    )
    return walk._replace(basis=basis, stretch=stretch, visited=visited)


def _dispersed(objective: Objective, chains: int, keys: Keys) -> Chains:
    """The best of the model's values and of draws from the prior, so that R-hat can see modes."""
    transform, rng = objective.transform, host_generator(next(keys))
    start, reach = transform.start, np.log(SCATTER)
    posterior = jax.device_put((objective.likelihood.unlabelled(), transform))
    require_possible(Status(int(_estimate(posterior, start, next(keys))[1])))
    offsets = (
        np.array([transform.scattered(next(keys)) for _ in range(_CANDIDATES * chains)]) - start
    )
    # Much faster rates could take a simulation for ever. One limit for all would unite the chains.
    limits = reach * rng.uniform(0.5, 1.0, offsets.shape)
    x = np.vstack([start, start + np.clip(offsets, -limits, limits)])
    densities = np.array([_estimate(posterior, point, next(keys))[0] for point in x])
    usable = np.argsort(-densities)[: max(1, np.isfinite(densities).sum())]
    best = list(itertools.islice(itertools.cycle(usable), chains))
    return Chains(x[best], densities[best], np.zeros(chains), np.zeros(chains, bool))


def metropolis(objective: Objective, chains: int, warmup: int, draws: int, keys: Keys) -> Chains:
    """A warm-up that ends at the limit of its sub-steps or states is repeated with more."""
    first, ends = _dispersed(objective, chains, keys), np.round(warmup * _WINDOWS).astype(int)
    size, last_window = first.x.shape[1], range(min(ends[-2], warmup - 1), warmup)
    nothing = (0 * first.x, np.zeros((chains, size, size)), np.zeros(chains, int))
    zero, one, basis = jax.device_put((np.int64(0), np.float64(1), _FIRST_SD * np.eye(size)))
    walk = _Walk(first, zero, basis, one, nothing, first.x, next(keys))
    for x in first.x:
        objective.choose(x)
    while True:
        target = ((objective.likelihood.unlabelled(), objective.transform), ends)
        late, walk = run_chains(_step, target, walk._replace(step=zero), last_window, "warm-up")
        outgrown = np.asarray(walk.outgrown)[late.failed.any(axis=1)]
        rechosen = [objective.choose(x) for x in (*outgrown, late.x.mean(axis=(0, 1)))]
        if not (any(rechosen) and late.failed.mean() > MOST_FAILED):
            target = ((objective.likelihood.unlabelled(), objective.transform), ends)
            return run_chains(_step, target, walk, range(draws), "sampling")[0]
