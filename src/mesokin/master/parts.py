"""The distributions of a network's independent parts, and the joint one that is their product."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mesokin.errors import TooLargeError, listing
from mesokin.network.named import Named

# The numbers in 800 MB.
LARGEST_TABLE = 1e8


class Part(eqx.Module):
    """The states of one part, each with its molecules and with what events have assigned in it.

    Attributes:
        varying: The names that differ between its states. Parts share only the others.
    """

    probabilities: Float[Array, "*times states"]
    initial: Float[Array, " states"]
    molecules: Named
    assigned: Named
    varying: tuple[str, ...] = eqx.field(static=True)

    @property
    def size(self) -> int:
        return self.initial.shape[-1]

    def holds_any(self, names: Collection[str]) -> bool:
        return any(name in names for name in self.varying)

    def first(self, size: int) -> "Part":
        """With only so many of its states."""
        p, initial = (x[..., :size] for x in (self.probabilities, self.initial))
        tables = (self.molecules, self.assigned)
        molecules, assigned = jax.tree.map(lambda x: x[..., :size, :], tables)
        return Part(p, initial, molecules, assigned, self.varying)

    def pinned(self) -> "Part":
        """Sure to be in one state, which stands in for a part that nothing reads."""
        one = self.first(1)
        certain = {name: 1 + 0 * getattr(one, name) for name in ("probabilities", "initial")}
        return dataclasses.replace(one, **certain, varying=())


def joint(parts: Sequence[Part]) -> Part:
    """With a state for each combination of theirs."""
    if len(parts) == 1:
        return parts[0]
    states = math.prod(part.size for part in parts)
    columns = sum(len(part.molecules) + len(part.assigned) for part in parts)
    if states * max(math.prod(parts[0].probabilities.shape[:-1]), columns) > LARGEST_TABLE:
        names = [name for part in parts for name in part.varying]
        raise TooLargeError(
            f"{listing(names)} were solved in independent parts, and a table of their {states:,} "
            "joint states is too large: read marginals and moments, or keep= fewer species"
        )
    return functools.reduce(_paired, parts)


def _paired(first: Part, second: Part) -> Part:
    def chances(x: Array, y: Array) -> Array:
        return (x[..., :, None] * y[..., None, :]).reshape(*x.shape[:-1], -1)

    def values(x: Named, y: Named) -> Named:
        y = y.select([name for name in y if name not in x])
        columns = jnp.repeat(x.array, second.size, axis=-2), jnp.tile(y.array, (first.size, 1))
        return Named((*x, *y), jnp.concatenate(columns, axis=-1))

    return Part(
        chances(first.probabilities, second.probabilities),
        chances(first.initial, second.initial),
        values(first.molecules, second.molecules),
        values(first.assigned, second.assigned),
        (*first.varying, *second.varying),
    )
