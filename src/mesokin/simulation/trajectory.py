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
from mesokin.numerics.tracing import concrete, is_traced
from mesokin.process.arguments import as_count
from mesokin.process.population import Start
from mesokin.process.status import raise_if_concrete
from mesokin.results.trajectory import Trajectory
from mesokin.results.units import Units
from mesokin.simulation import block as blocks
from mesokin.simulation.block import Block, Plan
from mesokin.simulation.jump import Exact
from mesokin.simulation.lanes import assigned_in
from mesokin.simulation.progress import Progress, require_finite_work
from mesokin.simulation.runs import Problem, Runs, prepare
from mesokin.simulation.schedule import require_room
from mesokin.simulation.simulate import pose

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
    if is_traced(problem) or concrete(problem) is None:
        raise ModelError("a trajectory has no fixed length: under a transform use simulate")
    structure = net.structure
    plan = Plan(Exact().layout(structure, False), Exact(), lanes=1, depth=1, recorded=())
    runs, block = _begin(plan, problem, run)
    rows: list[tuple] = [
        (np.zeros(1), np.full(1, -1), *(np.asarray(x)[None] for x in _state(block)))
    ]
    length, width = 0, len(structure.outputs) + len(structure.species) + 2
    with Progress(1, functools.partial(require_finite_work, problem)) as progress:
        while blocks.unfinished(runs.chunk, block):
            block, (changed, *columns) = _log(plan, runs, block)
            rows.append(tuple(np.asarray(column)[np.asarray(changed)] for column in columns))
            length += len(rows[-1][0])
            require_room(1, length, width, "shorten t_max, or use simulate with output times")
            progress.update(0, float(blocks.progress(plan, runs.chunk, block)))
    raise_if_concrete(block.status, None)

    ts, reactions, counts, parameters = map(np.concatenate, zip(*rows, strict=True))
    kinetics = runs.kinetics
    read = jax.vmap(functools.partial(kinetics.read, structure.outputs))
    levels = quotient(jnp.asarray(counts), kinetics.volume)
    values = read(State(ts, levels, Regime(Named(structure.assigned, jnp.asarray(parameters)))))
    units = Units.of(kinetics, structure.outputs)
    named = Named(structure.outputs, values)
    return Trajectory(
        jnp.asarray(ts), jnp.asarray(reactions), named, problem.ts[0], units, block.status
    )


@functools.partial(jit, static_argnums=0)
def _begin(plan: Plan, problem: Problem, run: int) -> tuple[Runs, Block]:
    runs = prepare(plan, problem, jnp.asarray(run), jnp.array(1))
    return runs, blocks.begin(plan, runs.chunk)


def _state(block: Block) -> tuple[Array, Array]:
    mode = block.lanes.mode
    parameters = jnp.zeros(0) if mode is None else assigned_in(mode).array[:, 0]
    return block.lanes.counts[:, 0], parameters


@functools.partial(jit, static_argnums=0)
def _log(plan: Plan, runs: Runs, block: Block) -> tuple[Block, tuple[Array, ...]]:
    """Take steps and services one at a time, noting the state after each and whether it is new."""
    chunk, numbers = runs.chunk, np.append(plan.layout.order, -1)

    def step(block: Block) -> Block:
        return block._replace(lanes=plan.method.run(block.model, block.lanes, chunk.ts[-1], 1))

    def serve(block: Block) -> Block:
        return blocks.refill(plan, chunk, blocks.serve(plan, chunk, block))

    def once(block: Block, _: None) -> tuple[Block, tuple[Array, ...]]:
        lanes = block.lanes
        due = (lanes.t < lanes.stop)[0]
        after = lax.cond(due, step, serve, block)
        reaction = jnp.where(due, jnp.asarray(numbers)[lanes.reaction[0]], -1)
        differs = [jnp.any(a != b) for a, b in zip(_state(block), _state(after), strict=True)]
        changed = (after.run[0] == 0) & ((reaction >= 0) | differs[0] | differs[1])
        return after, (changed, jnp.minimum(lanes.t, lanes.stop)[0], reaction, *_state(after))

    return lax.scan(once, block, length=_STEPS)
