"""Reactions as padded index tables, so that a large network costs no more code than a small one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mesokin.network.reaction import Reaction


class Tables(NamedTuple):
    """One row per reaction. Rows are padded with the index one past the last species.

    Attributes:
        factors: The species of each mass-action factor: `2 A + B` gives A, A, B.
        offsets: What a propensity takes off each factor's count: 0, 1, 0 for the same reaction.
        changed: The species that a firing changes.
        change: By how much.
        needed: How many of each changed species a whole rate law needs in order to fire.
    """

    factors: Int[np.ndarray, "reactions order"]
    offsets: Float[np.ndarray, "reactions order"]
    changed: Int[np.ndarray, "reactions width"]
    change: Float[np.ndarray, "reactions width"]
    needed: Float[np.ndarray, "reactions width"]


def build_tables(reactions: Sequence[Reaction], index: Mapping[str, int]) -> Tables:
    monomials = [
        [(index[name], k) for name, count in r.reactants for k in range(int(count))]
        if r.mass_action
        else []
        for r in reactions
    ]
    changes = [[(index[name], count) for name, count in r.change.items()] for r in reactions]
    factors, offsets = _padded(monomials, len(index))
    changed, change = _padded(changes, len(index))
    whole_law = np.array([not r.mass_action for r in reactions], dtype=bool)
    return Tables(factors, offsets, changed, change, np.maximum(-change, 0) * whole_law[:, None])


def _padded(
    rows: Sequence[Sequence[tuple[int, float]]], padding: int
) -> tuple[np.ndarray, np.ndarray]:
    width = max([1, *map(len, rows)])
    pairs = np.array([[*row, *[(padding, 0.0)] * (width - len(row))] for row in rows], dtype=float)
    pairs = pairs.reshape(len(rows), width, 2)
    return pairs[..., 0].astype(np.int32), pairs[..., 1]
