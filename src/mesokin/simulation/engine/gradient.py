"""A chunk run to its end inside a transform, with the likelihood-ratio derivative rule."""

import functools
from collections.abc import Iterable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

from mesokin.network.draws import draws_in, is_draw
from mesokin.network.expression import Call, Expr
from mesokin.network.functions import Function
from mesokin.numerics.derivatives import refuse_derivative, spoil
from mesokin.numerics.kernel import TAKES_ANYTHING
from mesokin.process.driver import Traced
from mesokin.process.switches import rate_switches
from mesokin.simulation.controls.scored import Controls, with_scores
from mesokin.simulation.engine import block as blocks
from mesokin.simulation.engine.block import FinishedChunk
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.model import JumpModel
from mesokin.simulation.engine.plan import BlockPlan, Chunk
from mesokin.simulation.engine.progress import advance
from mesokin.simulation.engine.score import flat

# From this width on one block fills a CPU's cache, so the members of a `vmap` take turns.
_CACHE_FILLING_LANES = 64
FIRST_ONLY = "simulation has first derivatives only: for higher ones use lna"


def run_chunk(
    plan: BlockPlan,
    chunk: Chunk,
    molecules: Float[Array, "*runs species"],
    controls: Controls | None = None,
) -> FinishedChunk:
    """Do all runs of a chunk. `molecules` is there to have its derivative marked as missing."""
    rest = chunk._replace(model=None, ts=None)
    return _run(plan, controls, chunk.model, chunk.ts, molecules, rest)


def _to_end(plan: BlockPlan, chunk: Chunk) -> FinishedChunk:
    # An older XLA is apt to abort on a large kernel amid other code, whose constants it copies in.
    plan = plan.in_turn_if_faster() if TAKES_ANYTHING else plan

    def work(chunk: Chunk) -> FinishedChunk:
        in_slices = functools.partial(advance, plan, chunk._replace(times=len(chunk.ts)))
        return blocks.finish(plan, chunk, Traced().run_to_end(in_slices, blocks.begin(plan, chunk)))

    in_turn = plan.serial or (plan.fixed_steps is None and plan.lanes >= _CACHE_FILLING_LANES)
    return (sequential_vmap(work) if in_turn and not plan.layout.paired else work)(chunk)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run(
    plan: BlockPlan,
    controls: Controls | None,
    model: JumpModel,
    ts: Array,
    molecules: Array,
    rest: Chunk,
) -> FinishedChunk:
    return _to_end(plan, rest._replace(model=model, ts=ts))


@_run.defjvp
def _run_jvp(
    plan: BlockPlan, controls: Controls | None, primals: tuple, tangents: tuple
) -> tuple[FinishedChunk, FinishedChunk]:
    model, ts, _, rest = refuse_derivative(primals, FIRST_ONLY)
    change, ts_change, molecules_change, _ = tangents
    if not plan.method.fires_singly:
        return _without_score(plan, rest._replace(model=model, ts=ts), tangents[:3])
    finished = with_scores(_to_end, plan, rest._replace(model=model, ts=ts), controls)

    direction = _flat_per_run(change, plan.capacity)
    score, assigned = finished.score
    counted = (jnp.arange(plan.capacity) < rest.size)[:, None, None]
    # Scaling by a mask would spread a NaN cotangent to every entry, so entries are selected.
    invalid = jnp.any(counted & ~jnp.isfinite(score), axis=1)
    missing = undifferentiable(model, plan.capacity) | invalid
    usable = jnp.where(missing, 0.0, direction)
    rounded = jnp.where(plan.layout.whole | _read_species(plan.layout), molecules_change, 0.0)
    unknown = sum(spoil(x).sum() for x in (jnp.where(missing, direction, 0.0), rounded, ts_change))

    def or_unknown(known: Array, like: Array) -> Array:
        return known + spoil(jnp.broadcast_to(unknown, like.shape))

    score = jnp.where(missing[:, None] | ~counted, 0.0, score)
    parameters = jnp.where(assigned == 0, 0.0, assigned * usable[:, None, None]).sum(axis=-1)
    # A species outside all reactions keeps its initial value, and so that value's derivative.
    recorded = np.array(plan.recorded, int)
    carried = jnp.where(plan.layout.whole[recorded], 0.0, molecules_change[..., None, recorded])
    finished = finished._replace(score=None)
    return finished, jax.tree.map(_no_change, finished)._replace(
        counts=or_unknown(carried, finished.counts),
        parameters=or_unknown(parameters, finished.parameters),
        log_weight=or_unknown(jnp.einsum("rtp,rp->rt", score, usable), finished.log_weight),
    )


def _without_score(
    plan: BlockPlan, chunk: Chunk, changes: tuple[JumpModel, Array, Array]
) -> tuple[FinishedChunk, FinishedChunk]:
    """The derivative rule of a method that has none: NaN by all that has not been held still."""
    finished, whole = _to_end(plan, chunk), plan.layout.structure.whole
    change, ts_change, molecules_change = changes
    read = jnp.where(whole | _read_species(plan.layout), molecules_change, 0.0)
    unknown = sum(spoil(x).sum() for x in jax.tree.leaves((change, ts_change, read)))
    recorded = np.array(plan.recorded, int)
    carried = jnp.where(whole[recorded], 0.0, molecules_change[..., None, recorded])
    return finished, jax.tree.map(_no_change, finished)._replace(
        counts=carried + spoil(jnp.broadcast_to(unknown, finished.counts.shape)),
        log_weight=spoil(jnp.broadcast_to(unknown, finished.log_weight.shape)),
    )


def _no_change(x: Array) -> Array | np.ndarray:
    return jnp.zeros_like(x) if eqx.is_inexact_array(x) else np.zeros(x.shape, jax.dtypes.float0)


def _flat_per_run(model: JumpModel, runs: int) -> Float[Array, "runs size"]:
    return model.per_lane(lambda one, _: flat(one), jnp.zeros(runs)).T


def _read_species(layout: ReactionLayout) -> np.ndarray:
    return np.array([name in layout.read for name in layout.structure.species])


def _switching_times(model: JumpModel, function: Function) -> set[str | int]:
    """The names and the leaves of its own that a rate function compares with a clock."""
    clocks = set(filter(model.layout.drifts, function.reads))
    groups = function.compared(model.modules[function.index]) if clocks else []
    return set().union(*(group for group in groups if group & clocks))


def unscored(expr: Expr) -> Expr:
    """What `expr` reads other than through the likelihood of its draws. Only its names matter."""
    if not isinstance(expr, Call):
        return expr
    args = expr.args
    if is_draw(expr) and expr.op != "uniform":
        args = args[:1] if expr.op == "binomial" else ()
    return Call("+", tuple(map(unscored, args)))


def unscored_names(layout: ReactionLayout, compared: Iterable[str]) -> set[str]:
    """The names that move a jump in time or in whole molecules.

    Args:
        compared: Those that rate functions compare with a clock.
    """
    structure = layout.structure
    assignments = [
        (target, unscored(structure.as_drawn(target, value)))
        for event in structure.events
        for target, value in event.assignments
    ]
    timing = [x for event in structure.events for x in (event.condition, event.delay or 0.0)]
    names = structure.reads([*timing, *map(unscored, structure.sizes)])
    names |= structure.reads([*layout.rules, *structure.ruled])
    names |= structure.reads(
        [p for pair in assignments if pair[0] in structure.index for p in pair]
    )
    names |= structure.reads(filter(layout.drifts, rate_switches(structure)))
    draws = (x for event in structure.events for _, v in event.assignments for x in draws_in(v))
    names |= structure.reads(unscored(draw) for draw in draws if draw.op == "binomial")
    names |= structure.reads(compared)
    for _ in assignments:
        names |= structure.reads([value for target, value in assignments if target in names])
    return names


def undifferentiable(model: JumpModel, runs: int) -> np.ndarray:
    """Which of the model's numbers have no score, as a flat mask."""
    layout = model.layout
    timed = {function: _switching_times(model, function) for function in model.structure.functions}
    names = unscored_names(layout, [x for xs in timed.values() for x in xs if isinstance(x, str)])
    shapes = jax.eval_shape(lambda: model.per_lane(lambda one, _: one, jnp.zeros(runs)))
    marks = jax.tree.map(lambda x: np.zeros(x.shape[:-1], bool), shapes)
    numbers = marks.numbers
    for group in (numbers.constants, numbers.sizes, numbers.stacked_constants or {}):
        for name in names & group.keys():
            group[name][...] = True
    for function, found in timed.items():
        for i, leaf in enumerate(jax.tree.leaves(marks.modules[function.index])):
            leaf[...] = i in found or function in layout.rules
    for name, course in marks.inputs.items():
        course.ts[...] = name in names or course.kind == "step"
        course.values[...] = name in names
    return np.concatenate([np.zeros(0, bool), *map(np.ravel, jax.tree.leaves(marks))])
