"""The sparse Jacobian of the rate equations, and the linear solve of an implicit step.

Species that no rate reads together share a direction, so a few derivatives give every entry.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.deterministic.bursts import bursts_as_reactions, with_mean_bursts
from mesokin.network.kinetics import Kinetics
from mesokin.network.state import State
from mesokin.network.structure import Structure
from mesokin.network.subsystem import Subsystem
from mesokin.numerics.kernel import on_cpu
from mesokin.numerics.sparse import take, times
from mesokin.numerics.sparse_lu import SparseLU

Vector = Float[Array, " size"]
LinearSolver = Callable[[Array], Callable[[Vector], Vector]]


class _System(NamedTuple):
    """The terms of shift M - J: first those of J, then the diagonal, then the laws.

    The row of each species that a conservation law ties to the others holds that law instead. So
    the matrix stays regular however long the step, and every increment keeps the totals.

    Attributes:
        slopes: For each term of J, its place among the derivatives of the rates.
        changes: What it is multiplied by.
        masses: The diagonal of M, in the rows that have an equation of motion.
        constants: The entries of the other rows.
    """

    slopes: Int[np.ndarray, " terms"]
    changes: Float[np.ndarray, " terms"]
    masses: Float[np.ndarray, " kept"]
    constants: Float[np.ndarray, " constants"]
    plan: SparseLU


def linear_solver(
    kinetics: Kinetics, state: State, totals: Subsystem, moving: Bool[np.ndarray, " species"]
) -> LinearSolver:
    """What `rosenbrock_step` needs at this state.

    Args:
        totals: The species whose conservation laws are to hold exactly.
        moving: The species with a differential equation. Other members of `totals` have an
            algebraic one, and the rest stand still.
    """
    kinetics = with_mean_bursts(kinetics)
    system = _system(kinetics.structure, totals, tuple(moving), on_cpu())
    terms = -system.changes * take(_slopes(kinetics, state).ravel(), system.slopes)

    def for_shift(shift: Array) -> Callable[[Vector], Vector]:
        return system.plan.solver(
            lax.concatenate([terms, shift * system.masses, system.constants], 0)
        )

    return for_shift


def turnover(kinetics: Kinetics, state: State, doubt: Vector | float = 1.0) -> Vector:
    """The size of the terms that cancel in each species' drift, which sets its rounding.

    `doubt` is how many roundings each level may be off by.
    """
    kinetics = with_mean_bursts(kinetics)
    structure, slopes = kinetics.structure, _slopes(kinetics, state)
    reactions, species, colours = _pattern(structure)
    read = np.zeros(slopes.shape, int)
    read[colours[species], reactions] = species
    felt = jnp.abs(slopes * take(doubt * state.amounts, read)).sum(axis=0)
    return times(np.abs(structure.stoichiometry), jnp.abs(kinetics.rates(state)) + felt)


def _slopes(kinetics: Kinetics, state: State) -> Float[Array, "colours reactions"]:
    """The derivative of each rate by the one species of each colour that it reads."""

    def rates(levels: Vector) -> Array:
        return kinetics.rates(state.holding(levels))

    colours = _pattern(kinetics.structure)[2]
    directions = 1.0 * (colours == np.arange(colours.max(initial=0) + 1)[:, None])
    return jax.vmap(lambda x: jax.jvp(rates, (state.amounts,), (x,))[1])(directions)


def can_leak(structure: Structure, totals: Subsystem, moving: Bool[np.ndarray, " species"]) -> bool:
    """Whether a solve can put rounding error into a species that nothing makes."""
    plan = _system(bursts_as_reactions(structure), totals, tuple(moving), on_cpu()).plan
    return bool(len(plan.constraints)) or plan.eliminated < len(plan.order)


@functools.lru_cache(maxsize=128)
def _system(structure: Structure, totals: Subsystem, flags: tuple, sparse: bool) -> _System:
    moving, size = np.array(flags, bool), len(flags)
    tied, laws = totals.ties
    constrained = np.isin(np.arange(size), tied) | ~(moving | totals.mask)
    fixed_rows = np.diag(1.0 * constrained)
    fixed_rows[tied] = laws
    kept, fixed = np.flatnonzero(~constrained), np.nonzero(fixed_rows)

    reactions, species, colours = _pattern(structure)
    rows = structure.tables.changed[reactions]
    entry, place = np.nonzero(np.isin(rows, kept))
    plan = SparseLU.of(
        np.concatenate([rows[entry, place], kept, fixed[0]]),
        np.concatenate([species[entry], kept, fixed[1]]),
        pivoted=(~moving & totals.mask) | (not sparse),
        constraints=constrained,
    )
    return _System(
        slopes=(colours[species] * len(structure.reactions) + reactions)[entry],
        changes=structure.tables.change[reactions[entry], place],
        masses=1.0 * moving[kept],
        constants=fixed_rows[fixed],
        plan=plan,
    )


@functools.lru_cache(maxsize=128)
def _pattern(structure: Structure) -> tuple[np.ndarray, np.ndarray, Int[np.ndarray, " species"]]:
    """Which rate reads which species, and a colour for each species that no rate reads twice."""
    index = structure.index
    read = [{name for name, _ in r.reactants if r.mass_action} for r in structure.reactions]
    for j in structure.varying:
        read[j] |= structure.reads([structure.rates[j]]) & index.keys()
    readers: list[list[int]] = [[] for _ in index]
    for j, names in enumerate(read):
        for name in names:
            readers[index[name]].append(j)
    used: list[set[int]] = [set() for _ in read]
    colours = []
    for reactions in readers:
        taken = set().union(*(used[j] for j in reactions))
        colours.append(next(colour for colour in itertools.count() if colour not in taken))
        for j in reactions:
            used[j].add(colours[-1])
    entries = np.array([(j, i) for i, js in enumerate(readers) for j in js], int).reshape(-1, 2)
    return entries[:, 0], entries[:, 1], np.array(colours, int)
