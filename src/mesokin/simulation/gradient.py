"""A chunk run to its end inside a transform, with the likelihood-ratio derivative rule."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

from mesokin.errors import ModelError
from mesokin.network.functions import Function
from mesokin.numerics.derivatives import refuse_derivative, spoil
from mesokin.numerics.tracing import in_any_member
from mesokin.process.switches import on_clock, rate_switches
from mesokin.simulation import block as blocks
from mesokin.simulation.block import Chunk, Outcome, Plan
from mesokin.simulation.layout import Layout
from mesokin.simulation.model import Model
from mesokin.simulation.score import flat

_STEPS_BETWEEN_AUDITS = 100_000


def run_chunk(plan: Plan, chunk: Chunk, molecules: Float[Array, "*runs species"]) -> Outcome:
    """Do all runs of a chunk. `molecules` is there to have its derivative marked as missing."""
    return _run(plan, chunk.model, chunk.ts, molecules, chunk._replace(model=None, ts=None))


def _to_end(plan: Plan, chunk: Chunk) -> Outcome:
    def work(chunk: Chunk) -> Outcome:
        block = lax.while_loop(
            lambda block: in_any_member(blocks.unfinished(chunk, block)),
            lambda block: blocks.advance(plan, chunk, block, jnp.array(_STEPS_BETWEEN_AUDITS)),
            blocks.begin(plan, chunk),
        )
        return blocks.outcome(plan, chunk, block)

    # On a CPU one block already fills the cache, so the members of a batch take turns.
    return (sequential_vmap(work) if plan.fixed_steps is None and plan.lanes >= 64 else work)(chunk)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(plan: Plan, model: Model, ts: Array, molecules: Array, rest: Chunk) -> Outcome:
    return _to_end(plan, rest._replace(model=model, ts=ts))


@_run.defjvp
def _run_jvp(plan: Plan, primals: tuple, tangents: tuple) -> tuple[Outcome, Outcome]:
    if not plan.method.fires_singly:
        raise ModelError(f"{plan.method.title} has no gradient: use exact simulation, or lna")
    reason = "simulation has first derivatives only: for higher ones use lna"
    model, ts, _, rest = refuse_derivative(primals, reason)
    change, ts_change, molecules_change, _ = tangents
    outcome = _to_end(dataclasses.replace(plan, scored=True), rest._replace(model=model, ts=ts))

    direction = _flat_per_run(change, plan.capacity)
    score, assigned = outcome.score
    counted = (jnp.arange(plan.capacity) < rest.size)[:, None, None]
    # Scaling by a mask would spread a NaN cotangent to every entry, so entries are selected.
    missing = undifferentiable(model, plan.capacity) | jnp.any(
        counted & ~jnp.isfinite(score), axis=(0, 1)
    )
    usable = jnp.where(missing, 0.0, direction)
    unknown = (
        spoil(jnp.where(missing, direction, 0.0)).sum(axis=-1)
        + spoil(
            jnp.where(plan.layout.whole | _read_species(plan.layout), molecules_change, 0.0)
        ).sum(axis=-1)
        + spoil(ts_change).sum()
    )[:, None]
    log_weight = jnp.einsum("rtp,rp->rt", jnp.where(missing | ~counted, 0.0, score), usable)
    # A species outside all reactions keeps its initial value, and so that value's derivative.
    free = ~plan.layout.whole[np.array(plan.recorded, int)]
    carried = jnp.where(free, molecules_change[..., None, np.array(plan.recorded, int)], 0.0)
    tangent = Outcome(
        counts=carried + spoil(jnp.broadcast_to(unknown[..., None], outcome.counts.shape)),
        parameters=jnp.einsum("rtap,rp->rta", assigned, usable),
        log_weight=log_weight + spoil(jnp.broadcast_to(unknown, log_weight.shape)),
        score=None,
        firings=np.zeros(outcome.firings.shape, jax.dtypes.float0),
        status=np.zeros((), jax.dtypes.float0),
    )
    return outcome._replace(score=None), tangent


def _flat_per_run(model: Model, runs: int) -> Float[Array, "runs size"]:
    return model.per_lane(lambda one, _: flat(one), jnp.zeros(runs)).T


def _read_species(layout: Layout) -> np.ndarray:
    return np.array([name in layout.read for name in layout.structure.species])


def _switching_times(model: Model, function: Function) -> set[str | int]:
    """The names and the leaves of its own that a rate function compares with a clock."""
    structure = model.structure
    clocks = {name for name in function.reads if structure.reads([name]) & {*structure.clocks}}
    groups = function.compared(model.modules[function.index]) if clocks else []
    return set().union(*(group for group in groups if group & clocks))


def undifferentiable(model: Model, runs: int) -> np.ndarray:
    """Which of the model's numbers move a jump in time or in whole molecules, as a flat mask."""
    structure = model.structure
    assignments = [pair for event in structure.events for pair in event.assignments]
    names = structure.reads([event.condition for event in structure.events])
    names |= structure.reads(
        [p for pair in assignments if pair[0] in structure.index for p in pair]
    )
    names |= structure.reads(on_clock(structure, rate_switches(structure)))
    timed = {function: _switching_times(model, function) for function in structure.functions}
    names |= structure.reads([x for found in timed.values() for x in found if isinstance(x, str)])
    for _ in assignments:
        names |= structure.reads([value for target, value in assignments if target in names])

    shapes = jax.eval_shape(lambda: model.per_lane(lambda one, _: one, jnp.zeros(runs)))
    marks = jax.tree.map(lambda x: np.zeros(x.shape[:-1], bool), shapes)
    for group in (marks.numbers.constants, marks.numbers.sizes):
        for name in names & group.keys():
            group[name][...] = True
    for function, found in timed.items():
        for i, leaf in enumerate(jax.tree.leaves(marks.modules[function.index])):
            leaf[...] = i in found
    for name, course in marks.inputs.items():
        course.ts[...] = name in names or course.kind == "step"
        course.values[...] = name in names
    return np.concatenate([np.zeros(0, bool), *map(np.ravel, jax.tree.leaves(marks))])
