"""Occupation times of a Markov chain with banded rates, by elimination without subtraction.

Each pivot is the sum of the rates that leave a state, never a difference (Grassmann, Taksar and
Heyman 1985). Tiny entries of a solution so keep their relative accuracy, however stiff the chain.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Band = Float[Array, "states width"]
Vector = Float[Array, " states"]


class Factors(NamedTuple):
    """Each state's rates to and from the next few, and in all, once the earlier ones are gone."""

    onward: Band
    back: Band
    pivots: Vector

    @property
    def transposed(self) -> "Factors":
        return Factors(self.back, self.onward, self.pivots)


def eliminate(onward: Band, back: Band, exits: Vector) -> Factors:
    """Factor a chain with rates `onward[i, d]` from i to i + d + 1, `back[i, d]` in reverse, and
    `exits` to the outside. A state that nothing leaves gets an infinite pivot: it holds no time."""

    def remove(state: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[tuple, Factors]:
        detours, escapes = state
        out, into = row[0] + _shift(detours[0]), row[1] + _shift(detours[:, 0])
        escape = row[2] + escapes[0]
        pivot = out.sum() + escape
        pivot = jnp.where(pivot > 0, pivot, jnp.inf)
        detours = jnp.pad(detours[1:, 1:], (0, 1)) + jnp.outer(into, out / pivot)
        # What enters a trap is gone as well, or it would be counted as coming back.
        gone = jnp.where(pivot < jnp.inf, escape / pivot, 1.0)
        return (detours, _shift(escapes) + into * gone), Factors(out, into, pivot)

    width = onward.shape[1]
    empty = (jnp.zeros((width, width)), jnp.zeros(width))
    return lax.scan(remove, empty, (onward, back, exits))[1]


def occupation(factors: Factors, entering: Vector) -> Vector:
    """The time spent in each state, before it exits, by the mass that enters."""

    def forward(carried: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        out, pivot, mass = row
        time = (mass + carried[0]) / pivot
        return _shift(carried) + time * out, time

    def backward(later: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        into, pivot, time = row
        time += jnp.sum(into * later) / pivot
        return jnp.append(time, later[:-1]), time

    empty = jnp.zeros(factors.onward.shape[1])
    _, times = lax.scan(forward, empty, (factors.onward, factors.pivots, entering))
    return lax.scan(backward, empty, (factors.back, factors.pivots, times), reverse=True)[1]


def _shift(window: Float[Array, " width"]) -> Float[Array, " width"]:
    return jnp.pad(window[1:], (0, 1))
