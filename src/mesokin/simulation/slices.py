"""One chunk of runs, or one on each device, driven from Python in slices of work."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from mesokin.numerics.compiled import jit
from mesokin.process.status import raise_if_concrete
from mesokin.simulation import block as blocks
from mesokin.simulation.block import Block, Plan
from mesokin.simulation.keep import Kept, Paths, condense
from mesokin.simulation.runs import Problem, Runs, prepare

# Compiled code cannot be interrupted, so it is given work in slices of about this many seconds.
_SLICE = 0.1
_CPU_OPTIONS = {
    # XLA leaves half of an AVX-512 register empty unless told otherwise.
    "xla_cpu_prefer_vector_width": 512,
    # Each core has a chunk already. Splitting large operations among them too is slower than one.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
EACH, SAME = PartitionSpec("chunks"), PartitionSpec()


def _begin(plan: Plan, problem: Problem, first: Array, size: Array) -> tuple[Runs, Block]:
    runs = prepare(plan, problem, first, size)
    return runs, blocks.begin(plan, runs.chunk)


def _advance(plan: Plan, runs: Runs, block: Block, budget: Array) -> tuple[Block, Array]:
    """The block after a slice of work, and its report: whether to go on, runs done, status."""
    block = blocks.advance(plan, runs.chunk, block, budget)
    going, done = blocks.unfinished(runs.chunk, block), blocks.progress(plan, runs.chunk, block)
    return block, jnp.array([going, done, block.status], float)


def _finish(plan: Plan, kept: Kept, runs: Runs, block: Block) -> tuple[Any, Array]:
    outcome = blocks.outcome(plan, runs.chunk, block)
    part = condense(plan, kept, runs, outcome)
    part = part._replace(log_weight=None) if isinstance(part, Paths) else part
    return (part, outcome.strays), outcome.status


@functools.lru_cache(maxsize=64)
def stages_for(plan: Plan, kept: Kept, mesh: Mesh | None) -> tuple[Callable, Callable, Callable]:
    """`_begin`, `_advance` and `_finish`; with a mesh, for one chunk on each of its devices."""
    begin, advance = functools.partial(_begin, plan), functools.partial(_advance, plan)
    finish = functools.partial(_finish, plan, kept)
    jit_in_place = functools.partial(jit, donate_argnums=1, compiler_options=_CPU_OPTIONS)
    if mesh is None:
        return jit(begin), jit_in_place(advance), jit(finish)
    each, same = NamedSharding(mesh, EACH), NamedSharding(mesh, SAME)
    # Reports and results go to every host, so that all take the same decisions.
    advance = _sharded(mesh, advance, EACH, EACH, SAME)
    return (
        jit(_sharded(mesh, begin, SAME, EACH, EACH)),
        jit_in_place(advance, out_shardings=(each, same)),
        jit(_sharded(mesh, finish, EACH, EACH), out_shardings=same),
    )


def _sharded(mesh: Mesh, function: Callable, *specs: PartitionSpec) -> Callable:
    """`function` on every device. What differs between them has a first axis of devices."""

    def local(*args: Any) -> Any:
        pairs = zip(args, specs, strict=True)
        own = (jax.tree.map(lambda x: x[0], arg) if spec == EACH else arg for arg, spec in pairs)
        return jax.tree.map(lambda x: x[None], function(*own))

    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=EACH, check_vma=False)


def work_through(
    stages: tuple[Callable, Callable, Callable],
    problem: Problem,
    span: tuple[Any, Any],
    report: Callable[[np.ndarray], None],
) -> Any:
    """Drive one chunk, or one on each device, to its end. Gives what is kept, and the strays."""
    begin, advance, finish = stages
    runs, block = begin(problem, *span)
    budget, going = 256.0, True
    while going:
        started = time.perf_counter()
        block, state = advance(runs, block, np.int64(budget))
        going, done, status = np.asarray(state).T
        raise_if_concrete(status.max(), ())
        report(done)
        going = going.any()
        # Hosts have their own clocks but must agree on the budget.
        seconds = (
            time.perf_counter() - started if jax.process_count() == 1 else _SLICE * budget / 2**14
        )
        budget = max(1.0, budget * min(8.0, _SLICE / seconds))
    part, status = finish(runs, block)
    raise_if_concrete(np.asarray(status).max(), ())
    return part
