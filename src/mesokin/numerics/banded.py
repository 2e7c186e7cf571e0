"""Occupation times of a Markov chain with banded rates, by elimination without subtraction.

Each pivot is the sum of the rates that leave a state, never a difference (Grassmann, Taksar and
Heyman 1985). Tiny entries of a solution so keep their relative accuracy, however stiff the chain.
"""

import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Band = Float[Array, "states width"]
Vector = Float[Array, " states"]

# Separate numbers stay in registers, which makes a sweep four times as fast, but each is compiled.
_MOST_SCALARS = 8
# An elimination holds the square of that many, and is twice as fast for it.
_MOST_SQUARED = 5


class Factors(NamedTuple):
    """Each state's rates to and from the next few, and in all, once the earlier ones are gone."""

    onward: Band
    back: Band
    pivots: Vector

    @property
    def transposed(self) -> "Factors":
        return Factors(self.back, self.onward, self.pivots)


def eliminate(onward: Band, back: Band, exits: Vector, scan: Any = lax.scan) -> Factors:
    """Factor a chain with rates `onward[i, d]` from i to i + d + 1, `back[i, d]` in reverse, and
    `exits` to the outside. A state that nothing leaves gets an infinite pivot: it holds no time."""

    def remove(state: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[tuple, Factors]:
        detours, escapes = state
        out, into = row[0] + _shift(detours[0]), row[1] + _shift(detours[:, 0])
        escape = row[2] + escapes[0]
        pivot = out.sum() + escape
        pivot = jnp.where(pivot > 0, pivot, jnp.inf)
        detours = lax.pad(detours, 0.0, [(-1, 1, 0)] * 2) + jnp.outer(into, out / pivot)
        # What enters a trap is gone as well, or it would be counted as coming back.
        gone = jnp.where(pivot < jnp.inf, escape / pivot, 1.0)
        return (detours, _shift(escapes) + into * gone), Factors(out, into, pivot)

    width = onward.shape[1]
    empty = (jnp.zeros((width, width)), jnp.zeros(width))
    return scan(remove, empty, (onward, back, exits))[1]


def eliminate_step(onward: Band, back: Band, scan: Any = lax.scan) -> Factors:
    """`eliminate` with every exit at 1, as in an implicit step, which is wanted often."""
    width, zero = onward.shape[1], jnp.zeros(())
    if width > _MOST_SQUARED:
        return eliminate(onward, back, jnp.ones(len(onward)), scan)

    def remove(state: tuple[dict, list], row: tuple[Array, Array]) -> tuple[tuple, Factors]:
        detours, escapes = state
        out = [x + detours.get((0, j + 1), zero) for j, x in enumerate(row[0])]
        into = [x + detours.get((i + 1, 0), zero) for i, x in enumerate(row[1])]
        escape = 1 + escapes[0]
        stay = 1 / (pivot := sum(out[::-1], escape))
        detours = {
            (i, j): detours.get((i + 1, j + 1), zero) + into[i] * out[j] * stay for i, j in detours
        }
        escapes = [x + y * escape * stay for x, y in zip([*escapes[1:], zero], into, strict=True)]
        return (detours, escapes), Factors(jnp.stack(out), jnp.stack(into), pivot)

    empty = dict.fromkeys(itertools.permutations(range(width), 2), zero), [zero] * width
    return scan(remove, empty, (onward, back))[1]


def occupation(
    factors: Factors, entering: Vector, often: bool = False, scan: Any = lax.scan
) -> Vector:
    """The time spent in each state, before it exits, by the mass that enters.

    If it is wanted `often`, it takes longer to compile and less time to run.
    """
    width = factors.onward.shape[1]
    # The window over the next few states is an array if it is wide, and otherwise its entries.
    narrow, zero = often and width <= _MOST_SCALARS, jnp.zeros(())

    def forward(carried: Any, row: tuple[Array, ...]) -> tuple[Any, Array]:
        out, stay, mass = row
        time = (mass + carried[0]) * stay
        if narrow:
            return [x + time * y for x, y in zip([*carried[1:], zero], out, strict=True)], time
        return _shift(carried) + time * out, time

    def backward(later: Any, row: tuple[Array, ...]) -> tuple[Any, Array]:
        into, stay, time = row
        if narrow:  # The latest time is added last, so that the others need not wait for it.
            time += sum(x * y for x, y in zip([*into][::-1], later[::-1], strict=True)) * stay
            return [time, *later[:-1]], time
        time += jnp.sum(into * later) * stay
        return jnp.append(time, later[:-1]), time

    empty, stays = [zero] * width if narrow else jnp.zeros(width), 1 / factors.pivots
    _, times = scan(forward, empty, (factors.onward, stays, entering))
    return scan(backward, empty, (factors.back, stays, times), reverse=True)[1]


def _shift(window: Float[Array, " width"]) -> Float[Array, " width"]:
    return lax.pad(window, 0.0, [(-1, 1, 0)])
