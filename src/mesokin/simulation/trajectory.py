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
from mesokin.process.arguments import as_count
from mesokin.process.driver import SliceReport, Visible, is_plain
from mesokin.process.population import Start
from mesokin.results.trajectory import Trajectory
from mesokin.results.units import Units
from mesokin.simulation.engine import block as blocks
from mesokin.simulation.engine.block import Block
from mesokin.simulation.engine.lanes import assigned_in
from mesokin.simulation.engine.plan import BlockPlan
from mesokin.simulation.engine.progress import report
from mesokin.simulation.ensemble.chunking import require_room
from mesokin.simulation.ensemble.problem import (
    EnsembleProblem,
    Runs,
    pose,
    prepare,
    require_finite_work,
)
from mesokin.simulation.exact.ssa import Exact

# The length of the log that compiled code fills before it returns.
_STEPS = 4096


def trajectory(
    net: Network, *, t_max: float, key: PRNGKeyArray, run: int = 0, start: Start = None
) -> Trajectory:
    """Every firing and event of one exact run: number `run` of `simulate` with the same key.

    Its length is not known beforehand, so it cannot be called under a transform.
    """
    problem = pose(
        net, jnp.asarray(t_max, float)[None], key, as_count(run + 1, "run + 1"), start, None
    )
    if not is_plain(problem):
        raise ModelError("a trajectory has no fixed length: under a transform use simulate")
    structure = net.structure
    plan = BlockPlan(Exact().layout(structure, False), Exact(), lanes=1, depth=1, recorded=())
    runs, block = _begin(plan, problem, run)
    rows: list[tuple] = [
        (np.zeros(1), np.full(1, -1), *(np.asarray(x)[None] for x in _state(block)))
    ]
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
    read = jax.vmap(functools.partial(kinetics.read, structure.outputs))
    levels = quotient(jnp.asarray(counts), kinetics.volume)
    values = read(State(ts, levels, Regime(Named(structure.assigned, jnp.asarray(parameters)))))
    units = Units.of(kinetics, structure.outputs)
    named = Named(structure.outputs, values)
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


def _state(block: Block) -> tuple[Array, Array]:
    segment = block.lanes.segment
    parameters = jnp.zeros(0) if segment is None else assigned_in(segment).array[:, 0]
    return block.lanes.counts[:, 0], parameters


@functools.partial(jit, static_argnums=0)
def _log(plan: BlockPlan, runs: Runs, block: Block) -> tuple[Block, SliceReport, tuple[Array, ...]]:
    """Take steps and services one at a time, noting the state after each and whether it is new."""
    chunk, numbers = runs.chunk, np.append(plan.layout.order, -1)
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
        differs = [jnp.any(a != b) for a, b in zip(_state(block), _state(after), strict=True)]
        changed = (after.run[0] == 0) & ((reaction >= 0) | differs[0] | differs[1])
        return after, (changed, jnp.minimum(lanes.t, lanes.stop)[0], reaction, *_state(after))

    block, log = lax.scan(once, block, length=_STEPS)
    return block, report(plan, chunk, block), log
