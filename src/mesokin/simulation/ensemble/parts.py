"""What the chunks of an ensemble leave, put together again."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.network.named import Named
from mesokin.numerics.tracing import is_traced
from mesokin.process.driver import Driver, Visible
from mesokin.process.status import Status
from mesokin.results.ensemble import Ensemble
from mesokin.results.neighbours import Neighbours
from mesokin.results.readouts import Readouts
from mesokin.results.summary import PowerSums, Summary, merge
from mesokin.results.units import Units
from mesokin.simulation.ensemble.chunking import Chunking
from mesokin.simulation.ensemble.keep import Kept, Paths


class Part(NamedTuple):
    """What some runs leave. `diagnostics` are the simulator's, summed over the runs."""

    kept: Any
    diagnostics: Any
    status: Int[Any, ""]


class Outcome(NamedTuple):
    """All that the result of an ensemble is made of.

    Attributes:
        neighbours: What the pairs of runs behind a derivative keep, under a transform.
    """

    ts: Float[Array, " times"]
    kept: Paths | PowerSums
    status: Int[Array, ""]
    units: Units
    readouts: Readouts
    neighbours: Neighbours | None = None


def result_of(outcome: Outcome, kept: Kept, n: int, title: str) -> Ensemble | Summary:
    """What the user gets of `n` runs."""
    ts, part, status, units, readouts, neighbours = outcome
    if neighbours is not None:
        common, pairs = jax.lax.stop_gradient(Outcome(*outcome[:-1])), neighbours.size
        neighbours = neighbours.map(
            lambda x: result_of(common._replace(kept=x), kept, pairs, title)
        )
    if isinstance(part, PowerSums):
        assert kept.streamed is not None
        edges = jax.device_put({name: np.array(cuts) for name, cuts in kept.streamed.histograms})
        return Summary(ts, units, status, part, edges, n, title, _neighbours=neighbours)
    values = Named(kept.names, part.values)
    if part.parameters:
        readouts = dataclasses.replace(readouts, parameters=part.parameters)
    fields = (ts, part.firings, readouts, units, status, values, part.log_weight)
    return Ensemble(*fields, title, kept.population, _neighbours=neighbours)


def gather(
    driver: Driver, chunking: Chunking, kept: Kept, work: Callable[[Any], Part], parts: int
) -> tuple[Part, Int[Array, ""] | Status]:
    """All parts as one, and the simulator's verdict on them, which raises if they are concrete."""
    if parts == 1 and isinstance(driver, Visible):
        whole = without_padding(work(np.int64(0)), chunking.n)
    elif kept.streamed is None:
        whole = without_padding(joined(driver.map(work, parts)), chunking.n)
    else:
        whole = driver.fold(work, merged, parts)
    return whole, chunking.plan.method.review(chunking.plan.layout.structure, whole.diagnostics)


def without_padding(part: Part, runs: int) -> Part:
    if isinstance(part.kept, PowerSums):
        return part
    return part._replace(kept=jax.tree.map(lambda x: x[:runs], part.kept))


def joined(stacked: Part, runs: int | None = None) -> Part:
    """The first `runs` of each part in a row, by default all."""
    paths = jax.tree.map(lambda x: x[:, :runs].reshape(-1, *x.shape[2:]), stacked.kept)
    diagnostics = jax.tree.map(lambda x: x.sum(axis=0), stacked.diagnostics)
    return Part(paths, diagnostics, stacked.status.max())


def merged(a: Part, b: Part) -> Part:
    """The sums of two parts as one, in NumPy or JAX."""
    xp = jnp if is_traced(a, b) else np
    with np.errstate(all="ignore"):
        sums, diagnostics = (
            merge(a.kept, b.kept),
            jax.tree.map(xp.add, a.diagnostics, b.diagnostics),
        )
    return Part(sums, diagnostics, xp.maximum(a.status, b.status))
