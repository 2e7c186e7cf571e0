"""An ensemble as it was asked for, and what each run starts from: values, counts and a stream."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from mesokin.deterministic.flow import RateFlow
from mesokin.deterministic.solver.integrate import integrate
from mesokin.errors import ModelError, SolveError
from mesokin.network.division import CYCLE
from mesokin.network.draws import is_draw
from mesokin.network.kinetics import Kinetics
from mesokin.network.network import Network
from mesokin.network.state import Regime, State
from mesokin.numerics import streams
from mesokin.numerics.compiled import jit
from mesokin.numerics.lattice import nearest_count, snapped
from mesokin.numerics.replicas import mark_sampled
from mesokin.numerics.tracing import is_traced
from mesokin.process import features
from mesokin.process.arguments import as_key, checked_times, require_network, times_valid
from mesokin.process.driver import is_plain
from mesokin.process.population import Population, Start, own_draws, reached_from
from mesokin.process.status import Status, first_failure
from mesokin.simulation.engine.layout import ReactionLayout
from mesokin.simulation.engine.model import MOST_MOLECULES, JumpModel
from mesokin.simulation.engine.plan import BlockPlan, Chunk
from mesokin.simulation.engine.progress import ASTRONOMICAL

# A run's key is the user's with its number folded in, and `fold_in` takes 32 bits.
_MOST_RUNS = 2**32
_ALL_ALIKE = Population.of(None)


class EnsembleProblem(NamedTuple):
    """An ensemble as the user asked for it.

    Attributes:
        molecules: What all runs start with instead, in the species for which it is not NaN.
    """

    net: Network
    ts: Float[Any, " times"]
    key: PRNGKeyArray
    start: Population
    molecules: Float[Array, " species"] | None = None

    @property
    def runs_differ(self) -> bool:
        """Whether they do from the start."""
        given = self.start.start is not None
        return self.models_differ or bool(given and self.start.varied(self.net.structure))

    @property
    def models_differ(self) -> bool:
        """Whether each has a network of its own."""
        return bool(self.start.vary or own_draws(self.net.structure))


class Runs(NamedTuple):
    """A chunk's runs before they begin. Arrays have a first axis of runs if they differ.

    Attributes:
        log_density: Zero, with the derivative of the log-density of the run's discrete draws.
        molecules: The initial counts before rounding.
    """

    kinetics: Kinetics
    chunk: Chunk
    log_density: Float[Array, "*runs"]
    molecules: Float[Array, "*runs species"]


def pose(
    net: Network, ts: ArrayLike, key: PRNGKeyArray, n: int, start: Start, vary: Mapping | None
) -> EnsembleProblem:
    """The checked arguments of any kind of simulation."""
    require_network(net)
    features.require(net.structure, features.SIMULATION)
    if n > _MOST_RUNS:
        raise ModelError(f"one key gives at most {_MOST_RUNS:,} runs: split it and call again")
    cells = _ALL_ALIKE if start is None else Population.of(start)
    if vary is not None:
        net, cells = cells.varying(net, vary, n)
    problem = EnsembleProblem(net, checked_times(ts), as_key(key), cells)
    if net.structure.sizes and is_plain(net):
        _require_whole_bursts(net, reached_from(net.structure, cells.vary))
    return mark_sampled(problem) if is_traced(problem) else problem


def _require_whole_bursts(net: Network, varied: set[str]) -> None:
    """Refuse at once the constant sizes that would fail a run at their first firing."""
    structure, start = net.structure, net.scope()
    for reaction in structure.reactions:
        for name, size in (burst for half in reaction.halves for burst in half.bursts):
            if is_draw(size) or not varied.isdisjoint(structure.reads([size])):
                continue
            if not (value := float(snapped(start.value(size)))).is_integer() or value < 0:
                raise ModelError(
                    f"{reaction.label} makes {value:g} molecules of {name}, and simulation needs a "
                    "whole number that is not negative: draw it, as in poisson(mean), or use lna"
                )


def prepare(plan: BlockPlan, problem: EnsembleProblem, first: Array, size: Array) -> Runs:
    """`draw_runs`, with the checks that concrete values get on the host."""
    runs, alike = draw_runs(plan, problem, first, size), not problem.runs_differ
    status = first_failure(
        (~times_valid(problem.ts), Status.INVALID_VALUES),
        runs.chunk.status,
        (alike and vanishes(plan.layout, runs.molecules), Status.NO_MOLECULES),
    )
    return runs._replace(chunk=runs.chunk._replace(status=status))


def draw_runs(
    plan: BlockPlan, problem: EnsembleProblem, first: Array, size: Array, listed_from: Any = 0
) -> Runs:
    """The `size` runs from number `first` on. Run i depends only on the key and i.

    The arrays for `vary=` begin with the values of run `listed_from`.
    """

    def one(number: Array, key: PRNGKeyArray) -> tuple:
        kinetics, (initial, log_density) = problem.start.cell(
            problem.net, number - listed_from, key, plan.layout.tilted, plan.layout.widened
        )
        counts, molecules, status = starting_counts(plan, kinetics, initial, problem.molecules)
        return kinetics, JumpModel.of(kinetics, plan.layout), counts, molecules, log_density, status

    def with_own_key(number: Array) -> tuple:
        kinetics, model, *rest = one(number, jax.random.fold_in(problem.key, number))
        return kinetics, model.numbers, *rest

    if problem.runs_differ:
        varied = problem.models_differ
        numbers = first + jnp.minimum(jnp.arange(plan.capacity), jnp.maximum(size - 1, 0))
        axes = (0, -1) if varied else (None, None)
        starts = jax.vmap(with_own_key, out_axes=(*axes, -1, 0, 0, 0))(numbers)
        kinetics, own, counts, molecules, log_density, statuses = starts
        model, status = JumpModel.of(problem.net.kinetics(), plan.layout), statuses.max()
        model = dataclasses.replace(model, numbers=own, varied=varied)
    else:
        kinetics, model, counts, molecules, log_density, status = one(first, problem.key)
    root, ts = streams.root_of(problem.key), problem.ts
    chunk = Chunk(model, counts, root, first, size, ts, len(ts), status)
    return Runs(kinetics, chunk, log_density, molecules)


def starting_counts(
    plan: BlockPlan,
    kinetics: Kinetics,
    initial: Float[Array, " species"],
    instead: Float[Array, " species"] | None = None,
) -> tuple[Float[Array, " species"], Float[Array, " species"], Int[Array, ""]]:
    """A run's counts; the molecules before rounding, which alone have a derivative; a status."""
    sizes, whole = kinetics.molecules_per_unit, plan.layout.whole
    # No molecules are none in any volume, so that its derivative is not lost with theirs.
    molecules = initial * jnp.where(initial > 0, sizes, lax.stop_gradient(sizes))
    molecules = molecules if instead is None else jnp.where(jnp.isnan(instead), molecules, instead)
    counts = lax.stop_gradient(jnp.where(whole, nearest_count(molecules), molecules))
    too_many = Status.TOO_MANY_FIRINGS if plan.method.fires_singly else Status.OVERFLOW
    status = first_failure(
        (~dataclasses.replace(kinetics, initial=initial).valid, Status.INVALID_VALUES),
        (jnp.any(whole & (molecules >= MOST_MOLECULES)), too_many),
    )
    if CYCLE in kinetics.constants:
        status = first_failure(status, (jnp.isnan(kinetics.constants[CYCLE]), Status.BAD_DRAW))
    return counts, molecules, status


def require_molecules(layout: ReactionLayout, molecules: Float[np.ndarray, " species"]) -> None:
    """Refuse a concrete start that `vanishes`."""
    if _rounded_away(layout, molecules).any() and _vanishes(layout, molecules):
        raise SolveError(Status.NO_MOLECULES.message, Status.NO_MOLECULES.cause)


def _rounded_away(layout: ReactionLayout, molecules: Any) -> Bool[Any, " species"]:
    return (molecules > 0) & (nearest_count(molecules) == 0) & layout.whole


def vanishes(layout: ReactionLayout, molecules: Float[Array, " species"]) -> Bool[Array, ""]:
    """Whether rounding removes every molecule, or a species that no reaction can bring back.

    Where runs start differently, some may well start with no molecules.
    """
    structure, size = layout.structure, len(molecules)
    lost = _rounded_away(layout, lax.stop_gradient(molecules))
    left = (molecules > 0) & ~lost
    needs = [[structure.index[name] for name, _ in r.reactants] for r in structure.reactions]
    makes = [
        [structure.index[name] for name in r.changed if r.sizes or r.change[name] > 0]
        for r in structure.reactions
    ]
    reactants, products = _table(needs, size), _table(makes, size)

    def spread(state: tuple[Array, Array]) -> tuple[Array, Array]:
        present = state[0]
        reached = present.at[products].max(present[reactants].all(axis=1)[:, None])
        return reached, jnp.any(reached != present)

    reachable, _ = lax.while_loop(lambda s: s[1], spread, (jnp.append(left, True), lost.any()))
    return jnp.any(lost & ~reachable[:-1]) | (lost.any() & ~jnp.any(left & layout.whole))


def _table(rows: list[list[int]], padding: int) -> Int[np.ndarray, "rows width"]:
    width = max([1, *map(len, rows)])
    return np.array([[*x, *[padding] * (width - len(x))] for x in rows], int).reshape(-1, width)


_vanishes = jit(vanishes, static_argnums=0)


def require_finite_work(problem: EnsembleProblem) -> None:
    """Refuse runs whose firings, as the rate equations predict them, are astronomically many."""
    structure = problem.net.structure
    if structure.steps or structure.ruled:
        return  # The rates at the means do not count their firings, so the audit is left to judge.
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
