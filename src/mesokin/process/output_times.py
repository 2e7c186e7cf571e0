"""One compiled solve for many numbers of output times: the last is repeated, and then cut off."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
from jaxtyping import Array, ArrayLike

from mesokin.numerics.padding import padded, rounded_up, trimmed
from mesokin.numerics.tracing import is_plain_call
from mesokin.process.arguments import checked_times

Result = TypeVar("Result")
# For each leaf of a result with a first axis of times, its place and that of the first like it.
Timed: TypeAlias = tuple[tuple[int, int], ...]

_FEWEST_TIMES = 128
# Beyond this many numbers, the repeats would cost more than compiling does.
_MOST_PADDING = 2_000_000


def at_times(
    solve: Callable[..., tuple[Result, Timed]], ts: ArrayLike, width: int, *arguments: Any
) -> Result:
    """`solve(ts, *arguments)`, whose result has about `width` numbers for each time."""
    ts = checked_times(ts)
    size = rounded_up(len(ts), _FEWEST_TIMES)
    if (size - len(ts)) * width > _MOST_PADDING or not is_plain_call():
        return solve(ts, *arguments)[0]
    result, timed = solve(padded(ts, size), *arguments)
    leaves, definition = jax.tree.flatten(result)
    for place, first in timed:
        leaves[place] = trimmed(leaves[place], len(ts)) if place == first else leaves[first]
    return jax.tree.unflatten(definition, leaves)


def marked(result: Result, timed: Any) -> tuple[Result, Timed]:
    """What `solve` returns, given the very arrays in `result` that have a first axis of times."""
    own: list[Array] = jax.tree.leaves(result)
    ids, wanted = list(map(id, own)), set(map(id, jax.tree.leaves(timed)))
    return result, tuple((place, ids.index(x)) for place, x in enumerate(ids) if x in wanted)
