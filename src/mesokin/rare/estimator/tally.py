"""Running sums over independent estimates, kept as logarithms."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.numerics.compiled import jit
from mesokin.process.status import first_failure

Scalar = Float[Any, ""]


class WeightTally(NamedTuple):
    """A run is one path or, with resampling, one replica.

    Attributes:
        paths: Those that all runs began with.
        log_sum: Of the runs' estimates.
        log_squares: Of their squares.
        log_largest: Of the largest one.
        hits: The paths that met the event.
        work: The firings or, if paths fire less often than they are resampled, what that costs.
        gradient: The weighted mean score of the hits, if paths carried it.
        triggered: The share of the estimate that comes after the trigger of each event.
        occupancy: Where the weight has been, if the runs were splitting.
    """

    runs: Scalar
    paths: Scalar
    log_sum: Scalar
    log_squares: Scalar
    log_largest: Scalar
    hits: Scalar
    firings: Scalar
    work: Scalar
    gradient: Float[Any, " numbers"]
    triggered: Float[Any, " events"]
    occupancy: Float[Any, "*bins"]
    status: Int[Any, ""]

    @property
    def log_mean(self) -> Scalar:
        return self.log_sum - jnp.log(self.runs)

    @property
    def effective_runs(self) -> Scalar:
        """(Σw)² / Σw²."""
        return jnp.where(self.hits > 0, jnp.exp(2 * self.log_sum - self.log_squares), 0.0)

    @property
    def relative_variance(self) -> Scalar:
        """The variance of one run over the square of the mean."""
        return jnp.maximum(self.runs / self.effective_runs - 1, 0.0) * self.runs / (self.runs - 1)

    @property
    def relative_error(self) -> Scalar:
        return jnp.sqrt(self.relative_variance / self.runs)

    @property
    def path_variance(self) -> Scalar:
        """What that implies for one path."""
        return self.relative_variance * self.paths / self.runs

    @property
    def largest_share(self) -> Scalar:
        return jnp.exp(self.log_largest - self.log_sum)


def empty_like(tally: WeightTally) -> WeightTally:
    """The tally of no runs, with the shapes of this one."""
    zeros, nothing = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), tally), np.float64(-np.inf)
    return zeros._replace(log_sum=nothing, log_squares=nothing, log_largest=nothing)


@jit
def merge(a: WeightTally, b: WeightTally) -> WeightTally:
    """The tally of both sets of runs."""
    return WeightTally(
        a.runs + b.runs,
        a.paths + b.paths,
        jnp.logaddexp(a.log_sum, b.log_sum),
        jnp.logaddexp(a.log_squares, b.log_squares),
        jnp.maximum(a.log_largest, b.log_largest),
        a.hits + b.hits,
        a.firings + b.firings,
        a.work + b.work,
        blend(a.log_sum, a.gradient, b.log_sum, b.gradient),
        blend(a.log_sum, a.triggered, b.log_sum, b.triggered),
        a.occupancy + b.occupancy,
        first_failure(a.status, b.status),
    )


def blend(log_a: Scalar, a: Array, log_b: Scalar, b: Array) -> Array:
    """The mean of two vectors, given the logs of their weights."""
    share = jnp.where(log_b > -jnp.inf, jnp.exp(log_b - jnp.logaddexp(log_a, log_b)), 0.0)
    return a + share * (b - a)


def grouped_logsumexp(logs: Float[Array, " lanes"], groups: Int[Array, " lanes"]) -> Array:
    """The log of the sum over each group, by its number."""
    top = jax.ops.segment_max(logs, groups, len(logs))
    top = jnp.where(top > -jnp.inf, top, 0.0)
    return top + jnp.log(jax.ops.segment_sum(jnp.exp(logs - top[groups]), groups, len(logs)))


def t_quantile(freedom: Scalar) -> Scalar:
    """The 97.5% point of Student's t, by its Cornish-Fisher series: within 0.2% from 5 on."""
    x = 1 / freedom
    return 1.959964 + x * (2.372271 + x * (2.822499 + x * (2.555850 + x * 1.589534)))
