"""An ensemble as it was asked for, and what each run starts from: values, counts and a stream."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from mesokin.deterministic.flow import RateFlow
from mesokin.deterministic.solver.integrate import integrate
from mesokin.errors import ModelError, SolveError
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network
from mesokin.network.state import Regime, State
from mesokin.numerics import streams
from mesokin.numerics.compiled import jit
from mesokin.numerics.lattice import nearest_count
from mesokin.numerics.replicas import mark_sampled
from mesokin.process import features
from mesokin.process.arguments import as_key, as_times, require_network, times_valid
from mesokin.process.population import Population, Start
from mesokin.process.status import Status, first_failure
from mesokin.simulation.engine.block import ASTRONOMICAL, BlockPlan, Chunk
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.model import MOST_MOLECULES, JumpModel

# A run's key is the user's with its number folded in, and `fold_in` takes 32 bits.
_MOST_RUNS = 2**32


class EnsembleProblem(eqx.Module):
    """An ensemble as the user asked for it."""

    net: Network
    ts: Float[Array, " times"]
    key: PRNGKeyArray
    start: Population


class Runs(NamedTuple):
    """A chunk's runs before they begin. Arrays have a first axis of runs if they differ.

    Attributes:
        log_density: Zero, with the derivative of the log-density of the run's discrete draws.
        molecules: The initial counts before rounding.
    """

    kinetics: Kinetics
    chunk: Chunk
    log_density: Float[Array, " runs"]
    molecules: Float[Array, "*runs species"]


def pose(
    net: Network, ts: ArrayLike, key: PRNGKeyArray, n: int, start: Start, vary: Mapping | None
) -> EnsembleProblem:
    """The checked arguments of any kind of simulation."""
    require_network(net)
    features.require(net.structure, features.SIMULATION)
    if n > _MOST_RUNS:
        raise ModelError(f"one key gives at most {_MOST_RUNS:,} runs: split it and call again")
    net, cells = Population.of(start).varying(net, vary, n)
    return mark_sampled(EnsembleProblem(net, as_times(ts), as_key(key), cells))


def prepare(plan: BlockPlan, problem: EnsembleProblem, first: Array, size: Array) -> Runs:
    """The `size` runs from number `first` on. Run i depends only on the key and i."""
    numbers = first + jnp.minimum(jnp.arange(plan.capacity), jnp.maximum(size - 1, 0))
    keys = jax.vmap(lambda i: jax.random.fold_in(problem.key, i))(numbers)
    varied, differ = bool(problem.start.vary), bool(problem.start.varied(problem.net.structure))

    def one(number: Array, key: PRNGKeyArray) -> tuple:
        kinetics, (initial, log_density) = problem.start.cell(problem.net, number, key)
        counts, molecules, status = starting_counts(plan, kinetics, initial, differ)
        status = first_failure((~times_valid(problem.ts), Status.INVALID_VALUES), status)
        own = JumpModel.of(kinetics, plan.layout).numbers
        return kinetics, own, counts, molecules, log_density, status

    if differ:
        axes = (0, -1) if varied else (None, None)
        starts = jax.vmap(one, out_axes=(*axes, -1, 0, 0, 0))(numbers, keys)
    else:
        starts = one(numbers[0], keys[0])
    kinetics, own, counts, molecules, log_density, status = starts
    model = JumpModel.of(problem.net.kinetics(), plan.layout)
    model = dataclasses.replace(model, numbers=own, varied=varied)
    seeds = streams.seeds(problem.key, numbers)
    chunk = Chunk(model, counts, seeds, size, problem.ts, jnp.max(status))
    return Runs(kinetics, chunk, jnp.broadcast_to(log_density, numbers.shape), molecules)


def starting_counts(
    plan: BlockPlan, kinetics: Kinetics, initial: Float[Array, " species"], differ: bool
) -> tuple[Float[Array, " species"], Float[Array, " species"], Int[Array, ""]]:
    """A run's counts; the molecules before rounding, which alone have a derivative; a status.

    Args:
        differ: Whether runs start differently, so that some may well start with no molecules.
    """
    sizes, whole = kinetics.molecules_per_unit, plan.layout.whole
    # No molecules are none in any volume, so that its derivative is not lost with theirs.
    molecules = initial * jnp.where(initial > 0, sizes, lax.stop_gradient(sizes))
    counts = lax.stop_gradient(jnp.where(whole, nearest_count(molecules), molecules))
    too_many = Status.TOO_MANY_FIRINGS if plan.method.fires_singly else Status.OVERFLOW
    status = first_failure(
        (~dataclasses.replace(kinetics, initial=initial).valid, Status.INVALID_VALUES),
        (jnp.any(whole & (counts >= MOST_MOLECULES)), too_many),
        (not differ and _vanishes(plan.layout, molecules, counts), Status.NO_MOLECULES),
    )
    return counts, molecules, status


def _vanishes(
    layout: ReactionLayout, molecules: Float[Array, " species"], counts: Float[Array, " species"]
) -> Bool[Array, ""]:
    """Whether rounding removes every molecule, or a species that no reaction can bring back."""
    structure, size = layout.structure, len(counts)
    lost = (molecules > 0) & (counts == 0)
    needs = [[structure.index[name] for name, _ in r.reactants] for r in structure.reactions]
    width = max([1, *map(len, needs)])
    reactants = np.array([[*row, *[size] * (width - len(row))] for row in needs], int).reshape(
        -1, width
    )
    products = np.where(structure.tables.change > 0, structure.tables.changed, size)

    def spread(state: tuple[Array, Array]) -> tuple[Array, Array]:
        present = state[0]
        reached = present.at[products].max(present[reactants].all(axis=1)[:, None])
        return reached, jnp.any(reached != present)

    reachable, _ = lax.while_loop(
        lambda s: s[1], spread, (jnp.append(counts > 0, True), lost.any())
    )
    return jnp.any(lost & ~reachable[:-1]) | (lost.any() & ~jnp.any((counts > 0) & layout.whole))


def require_finite_work(problem: EnsembleProblem) -> None:
    """Refuse runs whose firings, as the rate equations predict them, are astronomically many."""
    firings = float(_expected_firings(problem))
    if firings > ASTRONOMICAL:
        estimate = f" (about {firings:.0e} each)" if np.isfinite(firings) else ""
        status = Status.TOO_MANY_FIRINGS
        raise SolveError(f"{status.cause}{estimate}: {status.remedy}", status.cause)


@jit
def _expected_firings(problem: EnsembleProblem) -> Array:
    kinetics, end = problem.net.kinetics(), problem.ts[-1]
    ts = end * np.unique(np.append(np.geomspace(1e-12, 1, 300), np.linspace(0, 1, 300)))
    levels = problem.start.mean(kinetics)
    course = integrate(RateFlow(kinetics), levels, ts, rtol=1e-3, max_steps=5000)
    rates = jax.vmap(kinetics.rates)(State(ts, course.states, Regime(course.parameters)))
    # A solve that fails part-way still gives a lower bound. So does each interval's lower end.
    totals = jnp.nan_to_num(rates.sum(axis=1), posinf=0.0, neginf=0.0)
    return kinetics.volume * jnp.sum(jnp.minimum(totals[1:], totals[:-1]) * jnp.diff(ts))
