"""The derivative of E ψ along time.

Time is cut into bins with one fit each. In each bin every group of runs is looked at once, at a
random time, which makes the integral over the bin unbiased however wide that is.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mesokin.numerics import streams
from mesokin.simulation.controls.basis import Basis
from mesokin.simulation.controls.calibration import calibrated
from mesokin.simulation.controls.regression import (
    GROUPS,
    HALF,
    Estimate,
    Fit,
    Moments,
    Runs,
    Sample,
    each_half,
    mapped,
    member,
    moments,
)
from mesokin.simulation.engine.plan import Chunk

# So many bins, which narrow towards the end, are cut again at the output times.
BINS = 16
# The fit of a bin leans on its neighbours, and on all bins, for states that it has seldom seen.
_NEIGHBOURS, _ALL_BINS = 0.3, 1e-4
# No run forks its stream by this label.
_LABEL = 2**40
# The exponential is a series of so many terms, of a matrix that is halved to this norm.
_TERMS, _NORM, _MOST_HALVINGS = 6, 0.25, 60
# The fit has a derivative too if the products for all its exponentials take no more than this.
_MOST_ALGEBRA = 2**26


def along_time(basis: Basis, chunk: Chunk) -> tuple[Float[Array, "groups records"], Callable]:
    """When to record each group; and what gives, from those runs, the outputs and their scores."""
    ts = chunk.ts
    cuts = jnp.concatenate([ts[-1] * (1 - (np.arange(1, BINS) / BINS) ** 2), ts])
    order = jnp.argsort(cuts, stable=True)
    ends, is_output = cuts[order], order >= BINS - 1
    starts = jnp.append(0.0, ends[:-1])
    widths, closing = ends - starts, jnp.argsort(order)[BINS - 1 :]

    # Fast species remember only the last moments of a bin, so those are looked at more often.
    roots = _stratified(chunk, len(ends))
    visits = jnp.maximum(ends - widths * roots**2, starts).reshape(GROUPS, -1)
    visited = 1 + jnp.arange(len(ends)) + jnp.cumsum(is_output) - is_output
    outputs = visited[closing] + 1
    records = jnp.zeros((GROUPS, 1 + len(ends) + len(ts))).at[:, visited].set(visits)

    def scores(runs: Runs) -> tuple[Array, Array]:
        size = runs.finished.score[0].shape[-1]
        # Rates that jump within a bin would add more noise through E ψ than they take away.
        steady = not basis.layout.structure.events
        responds = steady and basis.size**3 * size * len(ends) <= _MOST_ALGEBRA

        def at_start(half: Array) -> Array:
            sample = runs.sample(half, jnp.zeros(1, int))
            return sample.mean(runs.functions(basis, sample))

        def at_visit(record: Array) -> Moments:
            return each_half(lambda h: moments(basis, runs, runs.sample(h, record[None]), responds))

        start = Estimate(each_half(at_start), jnp.zeros((2, HALF, basis.size, size)))
        estimates = _solved(start, lax.map(at_visit, visited), widths, roots)

        def at_output(edge: Array) -> Array:
            def sample(half: Array, _: Array) -> Sample:
                return runs.sample(half, visited[edge, None] + 1)

            return calibrated(basis, runs, sample, 1, member(estimates, edge), responds)[:, 0, 0]

        return outputs, lax.map(at_output, closing).swapaxes(0, 1)

    return records.at[:, outputs].set(ts), scores


def _stratified(chunk: Chunk, bins: int) -> Float[Array, "2 groups bins"]:
    """Uniform numbers, of which the groups of a half have one in each part of (0, 1)."""
    own = streams.fork(streams.of_runs(chunk.root, chunk.first), _LABEL)
    uniform = streams.uniform(streams.branch(own, 2 * bins)).reshape(2, 1, bins)
    return (uniform + np.arange(HALF)[:, None] / HALF) % 1


def _solved(
    start: Estimate, found: Moments, widths: Float[Array, " bins"], roots: Array
) -> Estimate:
    """The estimates of both halves at the end of each bin."""
    borrowed = jax.tree.map(_with_other_bins, found[:3])

    def across_bin(y: Estimate, given: tuple[Moments, Array, Array]) -> tuple[Estimate, Estimate]:
        both, width, roots = given

        def advanced(half: Array) -> Estimate:
            fit, own = Fit.of(member(both, 1 - half)), roots[half]

            def flow(matrix: Array, start: Array, sources: Array, others: Array) -> Array:
                # What the other half expects is integrated exactly, and only the rest at random.
                expected = width * others.mean(axis=0)
                kicks = 2 * own[:, None] * (width * sources - expected)
                return _flow(width * matrix, start, expected, kicks, own**2)

            forth, back, _ = fit.whitening
            sources = (fit.sources(member(both, h)) for h in (half, 1 - half))
            return mapped(back, fit.apply(flow, mapped(forth, member(y, half)), *sources))

        return (each_half(advanced),) * 2

    given = (Moments._make((*borrowed, *found[3:])), widths, jnp.moveaxis(roots, -1, 0))
    return lax.scan(across_bin, start, given)[1]


def _with_other_bins(moment: Float[Array, "bins ..."]) -> Float[Array, "bins ..."]:
    padded = jnp.concatenate([moment[:1], moment, moment[-1:]])
    return moment + _NEIGHBOURS * (padded[:-2] + padded[2:]) + _ALL_BINS * moment.mean(axis=0)


def _flow(
    matrix: Float[Array, "basis basis"],
    start: Float[Array, "groups basis"],
    source: Float[Array, " basis"],
    kicks: Float[Array, "groups basis"],
    ages: Float[Array, " groups"],
) -> Float[Array, "groups basis"]:
    """y(1) if y' = `matrix` y + `source`, and each group had a kick at the time 1 - age.

    It scales and squares. A kick goes through those squares that are binary digits of its age.
    Vectors are rows here, and so the matrices are transposed.
    """
    halvings = jnp.ceil(jnp.log2(jnp.abs(lax.stop_gradient(matrix)).sum(axis=0).max() / _NORM))
    halvings = jnp.clip(jnp.nan_to_num(halvings), 0, _MOST_HALVINGS)
    small = matrix.T * jnp.where(halvings < _MOST_HALVINGS, 2**-halvings, jnp.nan)
    digits = jnp.append(0.0, ages * 2**halvings)[:, None]
    first = jnp.vstack([source * 2**-halvings, kicks])
    is_source = np.arange(len(first))[:, None] == 0

    # The exponential is held less 1, which keeps the digits of slow modes.
    def horner(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        excess, rows = sums
        shares = jnp.where(is_source, 1 / (_TERMS + 1 - i), digits % 1 / (_TERMS - i))
        return small + excess @ small / (_TERMS + 1 - i), first + shares * (rows @ small)

    def square(level: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        excess, rows = sums
        taken = is_source | (jnp.floor(digits * 2.0**-level) % 2 == 1)
        return 2 * excess + excess @ excess, (1 + is_source) * rows + taken * (rows @ excess)

    series = lax.fori_loop(0, _TERMS, horner, (small, first))
    excess, rows = lax.fori_loop(0, halvings.astype(int), square, series)
    return start + start @ excess + rows[0] + rows[1:]
