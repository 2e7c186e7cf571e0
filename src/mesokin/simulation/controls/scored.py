"""A chunk that is run with its scores, sharpened by control variates where it can have any."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool

from mesokin.simulation.controls.basis import Basis, basis_for
from mesokin.simulation.controls.course import BINS, along_time
from mesokin.simulation.controls.regression import GROUPS, Runs, can_change
from mesokin.simulation.controls.rest import at_rest
from mesokin.simulation.engine.block import FinishedChunk
from mesokin.simulation.engine.plan import BlockPlan, Chunk
from mesokin.simulation.engine.score import flat

_FEWEST_RUNS = 2 * GROUPS
# At rest a run is worth at least so many independent samples.
_SAMPLES_AT_REST = 16
# A fit to a species that fewer runs than this have changed is noisy, and biases what it sharpens.
_FEWEST_CHANGED = 8 * GROUPS
# Each sample needs the derivative of every rate by every number: at most so many, times the basis.
_MOST_SLOPES = 2**18


class Controls(NamedTuple):
    """What the control variates are for: these names, from `n` runs in chunks of `runs`."""

    names: tuple[str, ...]
    n: int
    runs: int
    at_rest: bool


def with_scores(
    run: Callable[[BlockPlan, Chunk], FinishedChunk],
    plan: BlockPlan,
    chunk: Chunk,
    controls: Controls | None,
) -> FinishedChunk:
    """`run(plan, chunk)` with scores. The runs are the same with control variates as without."""
    plan, basis = dataclasses.replace(plan, scored=True), None
    # Rates in time make the error of a bin's few visits common to its groups, where none shows it.
    steady = not (chunk.model.varied or plan.layout.timed)
    if controls and controls.runs >= _FEWEST_RUNS and steady:
        samples = controls.runs * (_SAMPLES_AT_REST if controls.at_rest else 1)
        fits = 1 if controls.at_rest else BINS + len(chunk.ts)
        basis = basis_for(plan.layout, controls.names, chunk.counts.ndim == 1, samples, fits)
    if basis is None or controls is None or plan.capacity % GROUPS:
        return run(plan, chunk)
    if basis.size * len(basis.jumps) * len(flat(chunk.model)) > _MOST_SLOPES:
        return run(plan, chunk)

    prepare = at_rest if controls.at_rest else along_time
    everything = dataclasses.replace(plan, recorded=tuple(range(len(chunk.counts))))
    records, _ = prepare(basis, chunk)
    finished = run(everything, chunk._replace(ts=records[0], own_ts=records))

    # LAPACK can deadlock on a batch, and the loops are as long as each member needs.
    @sequential_vmap
    def sharpened(chunk: Chunk, finished: FinishedChunk) -> tuple[jax.Array, jax.Array]:
        records, scores = prepare(basis, chunk)
        return scores(Runs.of(finished, records, chunk.size, controls.n, chunk.model))

    outputs, sharp = sharpened(chunk, finished)
    plain, assigned = (x[:, outputs] for x in finished.score)
    counted = (jnp.arange(plan.capacity) < chunk.size)[:, None, None]
    sound = jnp.all(jnp.isfinite(sharp + plain) | ~counted, axis=(0, 1))
    runs = Runs.of(finished, records, chunk.size, controls.n, chunk.model)
    known = _well_sampled(basis, runs, counted)
    sound = sound & (known[-1] if controls.at_rest else known[outputs, None])
    return finished._replace(
        counts=finished.counts[:, outputs][..., np.array(plan.recorded, int)],
        parameters=finished.parameters[:, outputs],
        log_weight=jnp.zeros(plain.shape[:2]),
        score=(jnp.where(sound & (chunk.size >= _FEWEST_RUNS), sharp, plain), assigned),
    )


def _well_sampled(
    basis: Basis, runs: Runs, counted: Bool[Array, "runs 1 1"]
) -> Bool[Array, " records"]:
    """Whether, by each record, every species has changed in enough runs, or is knocked out."""
    counts = runs.finished.counts[..., np.array(basis.species)]
    changed = jnp.sum((jnp.cumsum(counts != counts[:, :1], axis=1) > 0) & counted, axis=0)
    knocked_out = (changed[-1] == 0) & ~can_change(basis, runs)
    return jnp.all((changed >= jnp.minimum(_FEWEST_CHANGED, runs.size // 2)) | knocked_out, axis=-1)
