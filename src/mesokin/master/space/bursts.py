"""Bursts on a set of states: how many sizes to follow, and the recursion of a geometric one.

A burst is in general one move for each of its sizes. A geometric one goes on to the next count with
the same chance wherever it has come to, so it takes no more moves however large it is.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mesokin.errors import ModelError, TooLargeError
from mesokin.master.condition import scope_at
from mesokin.master.masses import is_count, range_of
from mesokin.master.space.graph import ALTERNATIVES, Counts
from mesokin.master.space.transitions import Transitions
from mesokin.network.draws import is_draw, source_of
from mesokin.network.kinetics import Kinetics
from mesokin.network.structure import Structure
from mesokin.network.text.syntax import format_expression
from mesokin.numerics.distributions import Source
from mesokin.numerics.padding import rounded_up
from mesokin.process.switches import reads_clock

_MOST_MOVES = 20_000
# A geometric burst that must go size by size first gets no more than this, or a third of its range.
_GENEROUS = 256


def sources_at(kinetics: Kinetics, transitions: Transitions, counts: Counts) -> list[Source]:
    """On the host, the distribution of each burst at these counts and at t = 0."""
    if not transitions.bursts:
        return []
    clock = {"t": 0.0, **{name: u.initial_value() for name, u in kinetics.inputs.items()}}
    with np.errstate(all="ignore"):
        scope = scope_at(kinetics, counts, np, clock)
        return [source_of(burst.size, scope) for burst in transitions.bursts]


def with_ranges(
    kinetics: Kinetics, transitions: Transitions, path: Counts, watchful: bool
) -> Transitions:
    """With the sizes that the bursts take along this `path`.

    Args:
        watchful: Whether a condition reads the counts, so that no burst may pass through them.
    """
    structure, ranges = kinetics.structure, []
    for burst, source in zip(
        transitions.bursts, sources_at(kinetics, transitions, path), strict=True
    ):
        if not (structure.changes(burst.size) or np.all(is_count(source))):
            raise ModelError(
                f"the master equation counts whole molecules, and a burst of "
                f"`{format_expression(burst.size)}` is no whole number from 0 up: write "
                "poisson(mean) or geometric(mean) for a size that varies"
            )
        size = int(np.max(range_of(source)))
        if is_draw(burst.size) and burst.size.op == "geometric":
            size = max(min(size, _GENEROUS), size // 3)
        recursive = not watchful and _is_recursive(structure, transitions, burst.reaction)
        ranges.append(0 if recursive else _rounded(size))
    return _checked(transitions, ranges)


def with_wider_ranges(transitions: Transitions, least: Sequence[int]) -> Transitions:
    return _checked(transitions, list(map(max, transitions.ranges, least)))


def _rounded(size: int) -> int:
    return rounded_up(size, 8) if size <= 64 else size + -size % 64


def _checked(transitions: Transitions, ranges: list[int]) -> Transitions:
    owners = np.array([burst.reaction for burst in transitions.bursts])
    sizes = np.maximum(ranges, 1.0)
    if sum(sizes[owners == j].prod() for j in set(owners)) > _MOST_MOVES:
        raise TooLargeError(f"the bursts take over {_MOST_MOVES:,} sizes: {ALTERNATIVES}")
    return transitions.sized(tuple(ranges), transitions.doublings)


def _is_recursive(structure: Structure, transitions: Transitions, j: int) -> bool:
    """Whether its bursts are all geometric, with means that stay as they are while it fires."""
    changed = structure.reactions[transitions.reactions[j]].changed
    return all(
        is_draw(size)
        and size.op == "geometric"
        and not reads_clock(structure, size)
        and structure.reads([size]).isdisjoint(changed)
        for reaction, _, size in transitions.bursts
        if reaction == j
    )


class Recursion(eqx.Module):
    """The geometric bursts of one `move`, each of which climbs the counts by one of its `links`.

    Attributes:
        arriving: The chance that a burst in the state below goes on to this one.
        stopping: The chance that it ends here, which beyond the truncation is 1.
    """

    arriving: Float[Array, "bursts states"]
    stopping: Float[Array, "bursts states"]
    move: int = eqx.field(static=True)
    links: tuple[int, ...] = eqx.field(static=True)
    doublings: int = eqx.field(static=True)


class Strides(NamedTuple):
    """The states 1, 2, 4, ... molecules away, and the chance that a burst covers that distance."""

    places: Int[Array, "doublings states"]
    chances: Float[Array, "doublings states"]

    @classmethod
    def of(cls, places: Array, chances: Array, doublings: int) -> "Strides":
        def double(last: Strides, _: None) -> tuple[Strides, Strides]:
            return cls(
                _at(last.places, last.places), last.chances * last.gathered(last.chances)
            ), last

        return lax.scan(double, cls(places, lax.stop_gradient(chances)), length=doublings)[1]

    def gathered(self, x: Array) -> Array:
        return _at(x, self.places)

    def summed(self, x: Float[Array, " states"]) -> Float[Array, " states"]:
        """The sum over all distances, since 1 + q + q² + ... = (1 + q)(1 + q²)(1 + q⁴)..."""
        return lax.scan(lambda x, one: (x + one.chances * one.gathered(x), None), x, self)[0]


Ladders = tuple[tuple[Strides, Strides], ...]


def ladders_of(recursion: Recursion, sources: Array, targets: Array) -> Ladders:
    """The strides down and up for each burst."""

    def both(link: int, arriving: Array) -> tuple[Strides, Strides]:
        strides = functools.partial(Strides.of, doublings=recursion.doublings)
        return strides(sources[link], arriving), strides(
            targets[link], _at(arriving, targets[link])
        )

    return tuple(map(both, recursion.links, recursion.arriving))


def landed(recursion: Recursion, ladders: Ladders, flow: Float[Array, " states"]) -> Array:
    """Where the bursts end that begin with this `flow`."""
    for arriving, stopping, (down, up) in zip(
        recursion.arriving, recursion.stopping, ladders, strict=True
    ):
        flow = stopping * _passing(arriving, down, up, flow)
    return flow


def _passing(arriving: Array, down: Strides, up: Strides, flow: Array) -> Array:
    below = jax.tree.map(lambda x: x[0], down)
    return lax.custom_linear_solve(
        lambda x: x - arriving * below.gathered(x),
        flow,
        solve=lambda _, x: down.summed(x),
        transpose_solve=lambda _, x: up.summed(x),
    )


def _at(values: Any, places: Array) -> Array:
    return jnp.asarray(values).at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
