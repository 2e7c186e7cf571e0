"""Linear solves with a matrix whose pattern is known when tracing.

Unknowns are eliminated in Markowitz's order, with no pivoting, for as long as that is cheaper than
inverting what is left: the dense core. That suits the matrix of an implicit step, whose diagonal
dominates as soon as the step is short. Off the CPU, where a serial loop is slow, all is core.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mesokin.numerics.kernel import in_one_kernel
from mesokin.numerics.linalg import inverse
from mesokin.numerics.sparse import RowOperations, entry, sum_by, take, with_entry

Places = Int[np.ndarray, " places"]
Vector = Float[Array, " size"]


@dataclasses.dataclass(frozen=True, eq=False)
class SparseLU:
    """The plan of a factorisation. Rows and columns count in the order of elimination.

    Attributes:
        order: The unknown at each place of that order.
        eliminated: How many come before the core.
        slots: Where each entry is kept, given or filled in; `zero` if it stays zero.
        zero: The last slot, which no entry has.
        given: The slot of each term that the matrix is the sum of.
        constraints: The rows that `of` describes.
    """

    order: Places
    eliminated: int
    slots: Int[np.ndarray, "size size"]
    zero: int
    given: Places
    constraints: Places

    @classmethod
    def of(
        cls,
        rows: Places,
        columns: Places,
        pivoted: Bool[np.ndarray, " size"],
        constraints: Bool[np.ndarray, " size"],
    ) -> "SparseLU":
        """For a matrix that is a sum of terms at these rows and columns.

        Args:
            pivoted: The unknowns that must be in the core, since their diagonal may vanish.
            constraints: Rows with 1 on the diagonal, 0 in each other's columns, and 0 for a right
                side. They hold to the rounding of a sum, and not of the whole solve.
        """
        size = len(pivoted)
        filled = np.eye(size, dtype=bool)
        filled[rows, columns] = True
        order, eliminated = _elimination_order(filled, pivoted, constraints)
        place, filled = np.argsort(order), filled[np.ix_(order, order)]
        given = filled.copy()
        for k in range(eliminated):
            filled[np.ix_(*_beyond(filled, k))] = True
        slots = np.full((size, size), filled.sum(), np.int32)
        slots[given] = np.arange(given.sum())
        slots[filled & ~given] = np.arange(given.sum(), filled.sum())
        terms = slots[place[rows], place[columns]]
        return cls(order, eliminated, slots, int(filled.sum()), terms, place[constraints])

    def solver(self, terms: Float[Array, " terms"]) -> Callable[[Vector], Vector]:
        """Factorise the matrix. Derivatives of the solution, of any order, reuse the factors."""
        entries = sum_by(self.given, terms, self.zero + 1)
        substitute = self._factorised(lax.stop_gradient(entries))
        rows, columns = np.nonzero(np.isin(self.slots, self.given))
        values = take(entries, self.slots[rows, columns])
        free = ~np.isin(np.arange(len(self.order)), self.order[self.constraints])

        def product(x: Vector) -> Vector:
            return sum_by(self.order[rows], values * take(x, self.order[columns]), len(x))

        def solve(_: object, b: Vector) -> Vector:
            return substitute(b if free.all() else jnp.where(free, b, 0.0))

        def solve_transposed(_: object, b: Vector) -> Vector:
            return jax.linear_transpose(lambda b: solve(None, b), b)(b)[0]

        return lambda b: lax.custom_linear_solve(product, b, solve, solve_transposed)

    def _factorised(self, entries: Float[Array, " slots"]) -> Callable[[Vector], Vector]:
        """Each row is divided by its pivot, so that substitution is row operations alone."""
        slots, first, zero = self.slots, self.eliminated, self.zero
        size, filled = len(slots), slots != zero
        factors = _eliminate(entries, _updates(slots, filled, first))
        pool = lax.concatenate([factors, entries, np.ones(1)], 0)
        one = len(pool) - 1
        pivots = np.where(np.arange(size) < first, np.diag(slots), one)

        def operations(targets: Places, sources: Places) -> tuple[np.ndarray, ...]:
            return targets, sources, slots[targets, sources], pivots[targets]

        forward = operations(*np.nonzero(np.tril(filled, -1)[:, :first].T)[::-1])
        backward = operations(*(x[::-1] for x in np.nonzero(np.triu(filled, 1)[:first].T)[::-1]))
        # Taking itself away clears the unknown of a constraint, and its row then gives it anew.
        row, sources = np.nonzero(np.isin(slots[self.constraints], self.given))
        first_itself = np.argsort(self.constraints[row] != sources, kind="stable")
        targets, sources = self.constraints[row][first_itself], sources[first_itself]
        mending = targets, sources, zero + 1 + slots[targets, sources], np.full(len(row), one)

        def in_turn(*tables: tuple[np.ndarray, ...]) -> Callable[[Vector], Vector]:
            targets, sources, above, below = map(np.concatenate, zip(*tables, strict=True))
            multipliers = take(pool, above) / take(pool, below)
            return lambda x: RowOperations(targets, sources).apply(multipliers, x)

        scales, place = 1 / take(pool, pivots), np.argsort(self.order)
        if first == size:
            substitute = in_turn(forward, backward, mending)
            return lambda b: take(substitute(scales * take(b, self.order)), place)
        down, up = in_turn(forward), in_turn(backward, mending)
        core = inverse(take(factors, slots[first:, first:]))

        def through_core(b: Vector) -> Vector:
            x = down(scales * take(b, self.order))
            return take(up(jnp.concatenate([x[:first], core @ x[first:]])), place)

        return through_core


def _beyond(filled: Bool[np.ndarray, "size size"], k: int) -> tuple[Places, Places]:
    """The rows below a pivot and the columns beside it that hold an entry."""
    return k + 1 + np.flatnonzero(filled[k + 1 :, k]), k + 1 + np.flatnonzero(filled[k, k + 1 :])


def _updates(slots: np.ndarray, filled: np.ndarray, count: int) -> Int[np.ndarray, "updates 4"]:
    """The slots a, b, c, d of each step `a -= b * c / d` that the first `count` pivots take."""
    tables = [np.zeros((0, 4))]
    for k in range(count):
        rows, columns = np.ix_(*_beyond(filled, k))
        parts = slots[rows, columns], slots[rows, k], slots[k, columns], slots[k, k]
        tables.append(np.stack(np.broadcast_arrays(*parts), axis=-1).reshape(-1, 4))
    return np.concatenate(tables).astype(np.uint32)


def _eliminate(entries: Array, updates: Int[np.ndarray, "updates 4"]) -> Array:
    def update(k: Array, entries: Array) -> Array:
        places = [entry(column, k) for column in updates.T]
        a, b, c, d = (entry(entries, place) for place in places)
        return with_entry(entries, places[0], a - b * (c / d))

    if not len(updates):
        return entries
    return in_one_kernel(lambda: lax.fori_loop(0, len(updates), update, entries))


def _elimination_order(
    filled: Bool[np.ndarray, "size size"], pivoted: np.ndarray, last: np.ndarray
) -> tuple[Places, int]:
    """An order of the unknowns, and how many of them it pays to eliminate one by one."""
    size, left = len(filled), np.ones(len(filled), bool)
    others = filled & ~np.eye(size, dtype=bool)
    in_row, in_column = others.sum(axis=1), others.sum(axis=0)
    order, spent, costs = [], 0.0, [_dense_cost(size)]
    while spent < min(costs) and (eligible := left & ~pivoted).any():
        if (left & ~last).any() and not (eligible := eligible & ~last).any():
            break
        k = int(np.argmin(np.where(eligible, in_row * in_column, np.inf)))
        rows, columns = np.flatnonzero(others[:, k]), np.flatnonzero(others[k])
        others[np.ix_(rows, columns)] = True
        others[rows, rows] = others[k] = others[:, k] = left[k] = False
        in_row[rows], in_column[columns] = others[rows].sum(axis=1), others[:, columns].sum(axis=0)
        order.append(k)
        spent += _sparse_cost(len(rows), len(columns))
        costs.append(spent + _dense_cost(size - len(order)))
    chosen = np.array(order[: np.argmin(costs)], int)
    return np.concatenate([chosen, np.setdiff1d(np.arange(size), chosen)]), len(chosen)


# Both costs are nanoseconds for a factorisation and the nine solves of a step, as measured.
def _sparse_cost(below: int, beside: int) -> float:
    return 1.3 * below * beside + 9 * (below + beside)


def _dense_cost(size: int) -> float:
    return 5000 + 6 * size**2 + 0.06 * size**3 if size else 0.0
