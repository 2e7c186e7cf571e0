"""The runs in independent groups, and the generator as a matrix fitted to them.

Each half of the groups is given the fit of the other half, which keeps the estimates unbiased.
The scatter between the groups shows how good they are.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from mesokin.network.named import Named
from mesokin.network.state import Regime, State
from mesokin.simulation.controls.basis import Basis
from mesokin.simulation.engine.block import FinishedChunk
from mesokin.simulation.engine.model import JumpModel

# Run r is in group r mod 8.
HALF = 4
GROUPS = 2 * HALF
# What is added to the variance of a function, as a share of it and as an amount.
_RIDGE, _LEAST_VARIANCE = 1e-10, 1e-14


class Sample(NamedTuple):
    """One half of the runs at some times. `assigned` is the derivative of their `parameters`."""

    counts: Float[Array, "species groups times runs"]
    parameters: Float[Array, "assigned groups times runs"]
    score: Float[Array, "size groups times runs"]
    assigned: Float[Array, "assigned size groups times runs"]
    t: Float[Array, "groups times runs"]
    counted: Bool[Any, "groups 1 runs"]

    @property
    def freedom(self) -> Float[Array, "groups 1 1"]:
        return jnp.maximum(self.counted.sum(axis=-1, keepdims=True) - 1.0, 1.0)

    def mean(self, values: Float[Array, "*rows groups times runs"]) -> Float[Array, "groups *rows"]:
        shares = self.counted / ((self.freedom + 1) * self.t.shape[1])
        return jnp.einsum("...gtr,gr->g...", values, shares[:, 0])

    def centred(self, values: Float[Array, "*rows groups times runs"]) -> Array:
        """About the mean of each group at each time. What does not vary gives exact zeros."""
        values = jnp.where(self.counted, values - values[..., :1], 0.0)
        mean = values.sum(axis=-1, keepdims=True) / (self.freedom + 1)
        return jnp.where(self.counted, values - mean, 0.0)

    def covariances(self, first: Array, second: Array) -> Float[Array, "groups first second"]:
        """Those of each group, of values that are `centred`."""
        sums = jnp.einsum("igtr,jgtr->gij", first, second)
        return sums / (self.freedom * self.t.shape[1])

    def pooled(self, first: Array, second: Array) -> Float[Array, "*first second"]:
        """The mean of the groups' `covariances`, for which only the second need be centred."""
        return jnp.tensordot(
            first, second / (HALF * self.freedom * self.t.shape[1]), [(-3, -2, -1)] * 2
        )


class Runs(NamedTuple):
    """A finished chunk with every species recorded, and the time of each group's records.

    Attributes:
        size, n: The runs in the chunk, and in the whole ensemble.
        centre, scale: What standardises the counts.
    """

    finished: FinishedChunk
    ts: Float[Array, "groups records"]
    size: Int[Array, ""]
    n: int
    model: JumpModel
    centre: Float[Array, " species"]
    scale: Float[Array, " species"]

    @classmethod
    def of(
        cls, finished: FinishedChunk, ts: Array, size: Array, n: int, model: JumpModel
    ) -> "Runs":
        # A few runs show the range of the counts well enough.
        counts = finished.counts[: 2 * GROUPS]
        return cls(finished, ts, size, n, model, counts.mean((0, 1)), counts.std((0, 1)) + 0.5)

    def sample(self, half: Array, records: Int[Array, " times"], since: Any = None) -> Sample:
        """With the score of the whole run so far, or only `since` earlier records."""

        def chosen(values: Array, records: Array = records) -> Array:
            runs = np.arange(len(values)).reshape(-1, GROUPS).T[:HALF, None] + HALF * half
            values = values.at[runs, records[:, None]].get(mode="promise_in_bounds")
            return jnp.moveaxis(values, (0, 1, 2), (-3, -2, -1))

        finished = self.finished
        score, assigned = finished.score
        numbers = np.arange(len(score)).reshape(-1, GROUPS).T[:HALF, None] + HALF * half
        recent = chosen(score) if since is None else chosen(score) - chosen(score, since)
        t = jnp.broadcast_to(self.ts[numbers[..., :1], records[:, None]], recent.shape[1:])
        counts, parameters = chosen(finished.counts), chosen(finished.parameters)
        return Sample(counts, parameters, recent, chosen(assigned), t, numbers < self.size)

    def functions(self, basis: Basis, sample: Sample, jump: Any = 0.0) -> Array:
        """The basis at the sample, or after a jump from it."""
        places = np.array(basis.species)
        origin, scale = (
            x[:, None, None, None] for x in (self.centre[places] - jump, self.scale[places])
        )
        return basis((sample.counts[places] - origin) * (1 / scale))


class Estimate(NamedTuple):
    """Each group's estimate of the mean of some functions, and of its derivative."""

    value: Float[Array, "groups basis"]
    slope: Float[Array, "groups basis size"]


class Moments(NamedTuple):
    """What a fit needs from one half of the runs.

    Attributes:
        spread, drift: Cov(ψ, ψ) and Cov(L ψ, ψ).
        response: Cov(∂L ψ, ψ), if the fit is to have a derivative.
        functions, generated: The plain estimates for ψ and for L ψ.
    """

    spread: Float[Array, "basis basis"]
    drift: Float[Array, "basis basis"]
    response: Float[Array, "size basis basis"] | None
    functions: Estimate
    generated: Estimate


def can_change(basis: Basis, runs: Runs) -> Bool[Array, " species"]:
    """Whether any jump that changes a species has a rate, in half of the runs at their end."""
    sample = runs.sample(jnp.array(0), jnp.array([runs.ts.shape[1] - 1]))
    possible = jnp.any((_rates(basis, runs.model, sample)[0] != 0) & sample.counted, axis=(1, 2, 3))
    return jnp.any(possible[:, None] & (np.array(list(basis.jumps)) != 0), axis=0)


def moments(basis: Basis, runs: Runs, sample: Sample, with_response: bool) -> Moments:
    """Those of a sample. A response needs rates that are the same at all of its times."""
    values = runs.functions(basis, sample)

    def of_jump(given: tuple[Array, ...]) -> list[Array]:
        jump, *rates = given
        change = runs.functions(basis, sample, jump) - values
        return [jnp.where(sample.counted, x, 0.0) for x in (change, *rates)]

    # A loop makes XLA store these, where it would compute them anew wherever they are read.
    jumps = np.array(list(basis.jumps))
    changes, rates, slopes = lax.map(of_jump, (jumps, *_rates(basis, runs.model, sample)))

    def generated(rates: Array) -> Array:
        return sum(jnp.expand_dims(a, -4) * d for a, d in zip(rates, changes, strict=True))  # pyright: ignore[reportReturnType]

    size, both = basis.size, jnp.concatenate([values, generated(rates)])
    means, both = sample.mean(both), sample.centred(both)
    fitted = sample.pooled(both, both[:size])
    scored = sample.covariances(both, sample.centred(sample.score))
    if with_response:
        direct = generated(slopes)
        response, direct = sample.pooled(direct, both[:size]), sample.mean(direct).swapaxes(1, 2)
        # The groups are seen at different times, which shows the fit how the means move.
        apart = (means - means.mean(axis=0))[:, :size] / HALF
        fitted += means.T @ apart
        response += jnp.einsum("gip,gj->pij", direct, apart)
    else:
        direct = jnp.einsum("jigtr,jkgtr->gik", changes, slopes)
        response, direct = None, direct / ((sample.freedom + 1) * sample.t.shape[1])
    plain = Estimate(means[:, :size], scored[:, :size])
    moving = Estimate(means[:, size:], scored[:, size:] + direct)
    return Moments(fitted[:size], fitted[size:], response, plain, moving)


def _rates(
    basis: Basis, model: JumpModel, sample: Sample
) -> tuple[Float[Array, "jumps *samples"], Float[Array, "jumps size *samples"]]:
    """The rates of the jumps, and their derivatives by the model's numbers."""
    vector, unflatten = ravel_pytree(model)

    def one(counts: Array, parameters: Array, assigned: Array, t: Array) -> tuple[Array, Array]:
        def rates(vector: Array, parameters: Array) -> Array:
            regime = Regime(Named(model.structure.assigned, parameters))
            return basis.rates(unflatten(vector), State(t, counts, regime))

        value, linear = jax.linearize(rates, vector, parameters)
        return value, jax.vmap(linear, out_axes=1)(np.eye(len(vector)), assigned.T)

    given = (sample.counts, sample.parameters, sample.assigned, sample.t)
    found = jax.vmap(one, -1, -1)(*(x.reshape(*x.shape[:-3], sample.t.size) for x in given))
    rates, slopes = (x.reshape(*x.shape[:-1], *sample.t.shape) for x in found)
    return rates, slopes


class Whitening(NamedTuple):
    """To coordinates of unit variance and back. `seen` projects on those that vary at all."""

    forth: Float[Array, "basis basis"]
    back: Float[Array, "basis basis"]
    seen: Float[Any, "basis basis"]

    @classmethod
    def of(cls, spread: Float[Array, "basis basis"]) -> "Whitening":
        ridge, identity = _RIDGE * jnp.diag(spread) + _LEAST_VARIANCE, np.eye(len(spread))
        back = jnp.linalg.cholesky(spread + ridge * identity)
        forth = solve_triangular(back, identity, lower=True)
        return cls(forth, back, identity - (forth * ridge) @ forth.T)


class Fit(NamedTuple):
    """The generator as a matrix K, and perhaps its derivative, in whitened coordinates."""

    whitening: Whitening
    matrix: Float[Array, "basis basis"]
    slopes: Float[Array, "size basis basis"] | None

    @classmethod
    def of(cls, found: Moments) -> "Fit":
        forth, _, seen = whitening = Whitening.of(found.spread)
        matrix = forth @ found.drift @ forth.T
        # What the runs say nothing about must not build up, so it decays at the average rate.
        rate = jnp.abs(jnp.trace(matrix)) / jnp.maximum(jnp.trace(seen), 1.0)
        slopes = None if found.response is None else forth @ found.response @ forth.T
        return cls(whitening, matrix - rate * (np.eye(len(seen)) - seen), slopes)

    def sources(self, found: Moments) -> Estimate:
        """The estimates for L ψ - K ψ, in the coordinates of the fit."""
        given = (mapped(self.whitening.forth, x) for x in (found.functions, found.generated))
        return self.apply(lambda matrix, values, rates: rates - values @ matrix.T, *given)

    def apply(self, function: Callable[..., Array], *given: Estimate) -> Estimate:
        """`function(K, *values)`, and its derivative."""
        values, slopes = zip(*given, strict=True)

        def along(change: Array | None, *slopes: Array) -> tuple[Array, Array]:
            if change is None:
                return jax.jvp(functools.partial(function, self.matrix), values, slopes)
            return jax.jvp(function, (self.matrix, *values), (change, *slopes))

        return Estimate(*jax.vmap(along, (0, *[-1] * len(given)), (None, -1))(self.slopes, *slopes))


def mapped(matrix: Float[Array, "basis basis"], estimate: Estimate) -> Estimate:
    return Estimate(estimate.value @ matrix.T, matrix @ estimate.slope)


def each_half(function: Callable[[Array], Any]) -> Any:
    return lax.map(function, jnp.arange(2))


def member(tree: Any, index: Array) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def mean_over(function: Callable[[Array], Any], count: Any) -> Any:
    """The mean of `function(i)` for i up to `count`."""
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, np.int64(0)))

    def add(i: Array, total: Any) -> Any:
        return jax.tree.map(lambda x, term: x + term / count, total, function(i))

    return lax.fori_loop(0, count, add, zeros)
