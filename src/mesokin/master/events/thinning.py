"""Events that keep each molecule of a species with one chance in all cells, as division does.

The states that differ only in that species make a line, and one small matrix thins all lines. Each
species takes its turn, so the work is far less than that for all pairs of states.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlog1py, xlogy
from jaxtyping import Array, Bool, Float, Int

from mesokin.errors import TooLargeError
from mesokin.master.space.graph import ALTERNATIVES
from mesokin.numerics.lattice import keys_of
from mesokin.numerics.padding import rounded_up

# The matrix for this many counts takes half a gigabyte.
_LONGEST = 8192


class Lines(NamedTuple):
    """The state at each count of each line, and where each state stands among those, or -1."""

    states: Int[Any, "lines counts"]
    places: Int[Any, " states"]

    @classmethod
    def of(
        cls,
        rows: Float[np.ndarray, "states columns"],
        inner: Bool[np.ndarray, " states"],
        column: int,
    ) -> "Lines":
        """Of the inner states, which must go down to a count of 0. The last state pads them."""
        (members,) = np.nonzero(inner)
        counts, others = rows[members, column].astype(int), np.delete(rows[members], column, axis=1)
        lines = np.unique(keys_of(others), return_inverse=True)[1]
        if (longest := int(counts.max(initial=0)) + 1) > _LONGEST:
            raise TooLargeError(f"an event thins over {_LONGEST:,} molecules: {ALTERNATIVES}")
        length = min(rounded_up(longest, 128), longest + -longest % 256)
        states = np.full(
            (rounded_up(int(lines.max(initial=0)) + 1), length), len(rows) - 1, np.int32
        )
        places = np.full(len(rows), -1, np.int32)
        states[lines, counts], places[members] = members, lines * length + counts
        return cls(states, places)


class Thinning(NamedTuple):
    """The chance that so many molecules leave so many, and the epochs that open with it."""

    lines: Lines
    matrix: Float[Array, "counts counts"]
    epochs: Bool[Array, " epochs"]

    @classmethod
    def of(cls, lines: Lines, kept: Array, epochs: Array) -> "Thinning":
        counts = jnp.arange(lines.states.shape[1])
        logs, gone = gammaln(counts + 1.0), jnp.maximum(counts[:, None] - counts, 0)
        survive, go = xlogy(counts * 1.0, kept) - logs, xlog1py(counts * 1.0, -kept) - logs
        matrix = jnp.exp(logs[:, None] + survive + go[gone])
        return cls(lines, jnp.where(counts[:, None] >= counts, matrix, 0.0), epochs)

    def applied(self, p: Float[Array, " states"]) -> Float[Array, " states"]:
        states, places = self.lines
        return jnp.where(places >= 0, (p[states] @ self.matrix).ravel()[places], p)
