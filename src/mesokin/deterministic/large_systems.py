"""The linear solve of a step, for networks of hundreds of species.

The dense way differentiates the drift once for each species and inverts the result. Here a few
derivatives of the rates give the whole Jacobian. Species that do not touch each other, as most
complexes do not, are then eliminated together, and only a small core is left to invert.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mesokin.network.structure import Structure
from mesokin.network.subsystem import Coordinates
from mesokin.numerics.linalg import inverse

Vector = Float[Array, " size"]
Solver = Callable[[Vector], Vector]

# A round of elimination has to remove this share of the species to be worth its products.
_LEAST_SHARE = 0.15


class _Pattern(NamedTuple):
    """Which rate reads which species, and a colour for each species that no rate reads twice."""

    reactions: Int[np.ndarray, " entries"]
    species: Int[np.ndarray, " entries"]
    colours: Int[np.ndarray, " species"]


@functools.lru_cache(maxsize=128)
def _pattern(structure: Structure) -> _Pattern:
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
    return _Pattern(entries[:, 0], entries[:, 1], np.array(colours))


def linear_solver(
    structure: Structure,
    rates: Callable[[Vector], Float[Array, " reactions"]],
    levels: Vector,
    mass: np.ndarray,
    coordinates: Coordinates,
) -> Callable[[Array], Solver]:
    """What `rosenbrock_step` needs, where the drift is the stoichiometry times `rates`.

    The row of each species that a conservation law ties to the others holds that law instead.
    """
    (reactions, species, colours), tables, size = _pattern(structure), structure.tables, len(levels)
    kept = np.nonzero(coordinates.pick)[1]
    tied = np.setdiff1d(np.arange(size), kept)
    laws = np.eye(size)[tied] - coordinates.link[tied] @ coordinates.pick
    rows, columns = np.broadcast_arrays(tables.changed[reactions], species[:, None])
    wanted = np.isin(rows, kept)
    rows, columns = rows[wanted], columns[wanted]
    filled = np.zeros((size, size), bool)
    filled[rows, columns], filled[tied] = True, laws != 0
    is_kept = np.isin(np.arange(size), kept)
    order, rounds = _elimination_order(filled, is_kept & (mass > 0))
    place = np.argsort(order)

    directions = (colours == np.arange(colours.max() + 1)[:, None]).astype(float)
    slopes = jax.vmap(jax.linearize(rates, levels)[1])(directions)[colours[species], reactions]
    entries = (tables.change[reactions] * slopes[:, None])[wanted]

    def for_shift(shift: Array) -> Solver:
        law, member = np.nonzero(laws)
        at = np.concatenate([rows, kept, tied[law]]), np.concatenate([columns, kept, member])
        values = jnp.concatenate([-entries, shift * mass[kept], laws[law, member]])
        matrix = jnp.zeros((size, size)).at[place[at[0]], place[at[1]]].add(values)
        solve = _eliminated(matrix, rounds)

        def solve_in_order(b: Vector) -> Vector:
            x = solve(jnp.where(is_kept, b, 0.0)[order])[place]
            # This makes the totals hold to the rounding of a sum, and not of the whole solve.
            return x.at[tied].set(coordinates.link[tied] @ x[kept])

        return solve_in_order

    return for_shift


def _elimination_order(
    filled: Bool[np.ndarray, "size size"], eligible: Bool[np.ndarray, " size"]
) -> tuple[Int[np.ndarray, " size"], list[int]]:
    """An order of the species, and the sizes of the diagonal blocks that it puts first."""
    left, order, rounds = np.arange(len(filled)), [], []
    while True:
        touching, free, chosen = filled | filled.T, eligible[left], np.zeros(len(left), bool)
        for i in np.argsort(touching.sum(axis=1), kind="stable"):
            if free[i]:
                chosen[i], free = True, free & ~touching[i]
        if not _LEAST_SHARE * len(left) < chosen.sum() < len(left):
            return np.concatenate([*order, left]), rounds
        order.append(left[chosen])
        rounds.append(int(chosen.sum()))
        left, rest = left[~chosen], filled[~chosen]
        fill = rest[:, chosen].astype(np.float32) @ filled[chosen][:, ~chosen]
        filled = rest[:, ~chosen] | (fill > 0)


def _eliminated(matrix: Float[Array, "size size"], rounds: list[int]) -> Solver:
    """The solver of a matrix whose first block is diagonal, as is that of its Schur complement."""
    if not rounds:
        core = inverse(matrix)
        return lambda b: core @ b
    n = rounds[0]
    pivots, below = jnp.diag(matrix[:n, :n]), matrix[n:, :n]
    beside = matrix[:n, n:] / pivots[:, None]
    solve_rest = _eliminated(matrix[n:, n:] - below @ beside, rounds[1:])

    def solve(b: Vector) -> Vector:
        first = b[:n] / pivots
        rest = solve_rest(b[n:] - below @ first)
        return jnp.concatenate([first - beside @ rest, rest])

    return solve
