"""What each run starts from: its values, its whole molecule counts and its random stream."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network
from mesokin.numerics import streams
from mesokin.process.arguments import times_valid
from mesokin.process.population import Population
from mesokin.process.status import Status, first_failure
from mesokin.simulation.block import Chunk, Plan
from mesokin.simulation.layout import Layout
from mesokin.simulation.model import Model


class Problem(eqx.Module):
    """An ensemble as the user asked for it."""

    net: Network
    ts: Float[Array, " times"]
    key: PRNGKeyArray
    start: Population


class Runs(NamedTuple):
    """A chunk's runs before they begin. Arrays have a first axis of runs if they differ.

    Attributes:
        log_density: Zero, with the derivative of the log-density of the run's discrete draws.
        molecules: The initial counts before rounding, where there are any; else the values.
    """

    kinetics: Kinetics
    chunk: Chunk
    log_density: Float[Array, " runs"]
    molecules: Float[Array, "*runs species"]


def prepare(plan: Plan, problem: Problem, first: Array, size: Array) -> Runs:
    """The `size` runs from number `first` on. Run i depends only on the key and i."""
    numbers = first + jnp.minimum(jnp.arange(plan.capacity), jnp.maximum(size - 1, 0))
    keys = jax.vmap(lambda i: jax.random.fold_in(problem.key, i))(numbers)
    varied, differ = bool(problem.start.vary), bool(problem.start.varied(problem.net.structure))

    def one(number: Array, key: PRNGKeyArray) -> tuple:
        kinetics, (initial, log_density) = problem.start.cell(problem.net, number, key)
        molecules = initial * kinetics.molecules_per_unit
        counts = jnp.where(plan.layout.whole, jnp.floor(molecules + 0.5), molecules)
        vanished = False if differ else _vanishes(plan.layout, molecules, counts)
        valid = dataclasses.replace(kinetics, initial=initial).valid & times_valid(problem.ts)
        too_many = jnp.any(plan.layout.whole & (counts >= 2.0**53))
        status = first_failure(
            (~valid, Status.INVALID_VALUES),
            (too_many, Status.TOO_MANY_FIRINGS if plan.method.fires_singly else Status.OVERFLOW),
            (vanished, Status.NO_MOLECULES),
        )
        exposed = jnp.where(initial > 0, molecules, initial)
        return (
            kinetics,
            Model.of(kinetics, plan.layout).numbers,
            counts,
            exposed,
            log_density,
            status,
        )

    if differ:
        shared = 0 if varied else None
        axes = (shared, -1 if varied else None, -1, 0, 0, 0)
        kinetics, own, counts, exposed, log_density, status = jax.vmap(one, out_axes=axes)(
            numbers, keys
        )
    else:
        kinetics, own, counts, exposed, log_density, status = one(numbers[0], keys[0])
    model = Model.of(problem.net.kinetics(), plan.layout)
    model = dataclasses.replace(model, numbers=own, varied=varied)
    seeds = streams.seeds(problem.key, numbers)
    chunk = Chunk(model, lax.stop_gradient(counts), seeds, size, problem.ts, jnp.max(status))
    return Runs(kinetics, chunk, jnp.broadcast_to(log_density, numbers.shape), exposed)


def _vanishes(
    layout: Layout, molecules: Float[Array, " species"], counts: Float[Array, " species"]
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
