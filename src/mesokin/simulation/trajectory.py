"""Every firing of a single run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from mesokin.errors import ModelError
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.state import Regime, State
from mesokin.numerics.compiled import jit
from mesokin.numerics.lattice import quotient
from mesokin.process.arguments import Sampling, as_count
from mesokin.process.driver import SliceReport, Visible, is_plain
from mesokin.process.population import Start
from mesokin.results.trajectory import Trajectory
from mesokin.results.units import Units
from mesokin.simulation.engine import block as blocks
from mesokin.simulation.engine import rules
from mesokin.simulation.engine.block import Block
from mesokin.simulation.engine.lanes import assigned_in
from mesokin.simulation.engine.plan import BlockPlan, Chunk
from mesokin.simulation.engine.progress import report
from mesokin.simulation.ensemble.chunking import require_room
from mesokin.simulation.ensemble.problem import (
    EnsembleProblem,
    Runs,
    pose,
    prepare,
    require_finite_work,
)
from mesokin.simulation.ensemble.weights import require_lineage
from mesokin.simulation.exact.room import with_enough_room
from mesokin.simulation.exact.ssa import Exact

# The length of the log that compiled code fills before it returns.
_STEPS = 4096


def trajectory(
    net: Network,
    *,
    t_max: float,
    key: PRNGKeyArray,
    run: int = 0,
    start: Start = None,
    sampling: Sampling | None = None,
) -> Trajectory:
    """Every firing and event of one exact run: number `run` of `simulate` with the same key.

    Its length is not known beforehand, so it cannot be called under a transform.
    """
    problem = pose(
        net, jnp.asarray(t_max, float)[None], key, as_count(run + 1, "run + 1"), start, None
    )
    if not is_plain(problem):
        raise ModelError("a trajectory has no fixed length: under a transform use simulate")
    require_lineage(sampling, net.structure, "a trajectory")
    return with_enough_room(functools.partial(_trajectory, problem, run), Exact())


def _trajectory(problem: EnsembleProblem, run: int, method: Exact) -> Trajectory:
    structure = problem.net.structure
    plan = BlockPlan(method.layout(structure, False), method, lanes=1, depth=1, recorded=())
    runs, block = _begin(plan, problem, run)
    first = _state(runs.chunk, block, jnp.zeros(1))
    rows: list[tuple] = [(np.zeros(1), np.full(1, -1), *(np.asarray(x)[None] for x in first))]
    width = len(structure.outputs) + len(structure.species) + 2

    def advance(state: tuple[Block, int], _: object) -> tuple[tuple[Block, int], SliceReport]:
        block, report, (changed, *columns) = _log(plan, runs, state[0])
        rows.append(tuple(np.asarray(column)[np.asarray(changed)] for column in columns))
        length = state[1] + len(rows[-1][0])
        require_room(1, length, width, "shorten t_max, or use simulate with output times")
        return (block, length), report

    with Visible("simulating", 1, if_long=lambda: require_finite_work(problem)) as driver:
        block, _ = driver.run_to_end(advance, (block, 0))

    ts, reactions, counts, parameters = map(np.concatenate, zip(*rows, strict=True))
    kinetics = runs.kinetics
    if problem.models_differ:
        kinetics = jax.tree.map(lambda x: x[0], kinetics)
    read = jax.vmap(functools.partial(kinetics.read, structure.outputs))
    levels = quotient(jnp.asarray(counts), kinetics.volume)
    states = State(ts, levels, Regime(Named(structure.assigned, jnp.asarray(parameters))))
    units = Units.of(kinetics, structure.outputs)
    if structure.resized:
        units = jax.vmap(lambda x: Units.of(kinetics, structure.outputs, kinetics.scope(x)))(states)
    named = Named(structure.outputs, read(states))
    return Trajectory(
        jnp.asarray(ts),
        jnp.asarray(reactions),
        named,
        jnp.asarray(problem.ts[0]),
        units,
        block.status,
    )


@functools.partial(jit, static_argnums=0)
def _begin(plan: BlockPlan, problem: EnsembleProblem, run: int) -> tuple[Runs, Block]:
    runs = prepare(plan, problem, jnp.asarray(run), jnp.array(1))
    return runs, blocks.begin(plan, runs.chunk)


def _state(chunk: Chunk, block: Block, t: Array) -> tuple[Array, Array]:
    model, counts, segment = blocks.model_of(chunk, block), block.lanes.counts, block.lanes.segment
    if model.structure.ruled:
        counts = model.per_lane(rules.counts_at, counts, t, segment)
    parameters = jnp.zeros(0) if segment is None else assigned_in(segment).array[:, 0]
    return counts[:, 0], parameters


@functools.partial(jit, static_argnums=0)
def _log(plan: BlockPlan, runs: Runs, block: Block) -> tuple[Block, SliceReport, tuple[Array, ...]]:
    """Take steps and services one at a time, noting the state after each and whether it is new."""
    chunk, others = runs.chunk, [-1] * (1 + len(plan.layout.completions))
    numbers = np.append(plan.layout.order, others)
    model = blocks.model_of(chunk, block)

    def step(block: Block) -> Block:
        return block._replace(lanes=plan.method.run(model, block.lanes, chunk.ts[-1], 1))

    def serve(block: Block) -> Block:
        return blocks.serve(plan, chunk, block)

    def once(block: Block, _: None) -> tuple[Block, tuple[Array, ...]]:
        lanes = block.lanes
        due = (lanes.t < lanes.stop)[0]
        after = lax.cond(due, step, serve, block)
        reaction = jnp.where(due, jnp.asarray(numbers)[lanes.reaction[0]], -1)
        t = jnp.minimum(lanes.t, lanes.stop)
        old, new = _state(chunk, block, t), _state(chunk, after, t)
        differs = [jnp.any(a != b) for a, b in zip(old, new, strict=True)]
        changed = (reaction >= 0) | differs[0] | differs[1]
        if model.structure.ruled:
            # Such a variable changes all along, and is noted at the end of each of its steps.
            changed |= ~due & ~after.lanes.segment.halted[0]  # pyright: ignore[reportOptionalMemberAccess]
        return after, (changed & (after.run[0] == 0), t[0], reaction, *new)

    block, log = lax.scan(once, block, length=_STEPS)
    return block, report(plan, chunk, block), log
