"""What the chunks of an ensemble leave, put together again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.numerics.tracing import is_traced
from mesokin.process.driver import Driver, Visible
from mesokin.process.status import Status
from mesokin.results.readouts import Readouts
from mesokin.results.summary import PowerSums, merge
from mesokin.results.units import Units
from mesokin.simulation.ensemble.chunking import Chunking
from mesokin.simulation.ensemble.keep import Kept, Paths


class Part(NamedTuple):
    """What some runs leave. `diagnostics` are the simulator's, summed over the runs."""

    kept: Any
    diagnostics: Any
    status: Int[Any, ""]


class Outcome(NamedTuple):
    """All that the result of an ensemble is made of."""

    ts: Float[Array, " times"]
    kept: Paths | PowerSums
    status: Int[Array, ""]
    units: Units
    readouts: Readouts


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
