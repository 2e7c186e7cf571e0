"""A read-only mapping from names to the last axis of one array."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.core
import numpy as np
from jaxtyping import Array, Float

from mesokin.errors import UnknownNameError, unknown_name
from mesokin.numerics.padding import sliced


@functools.lru_cache(maxsize=256)
def positions(names: tuple[str, ...]) -> dict[str, int]:
    """Where each name stands."""
    return {name: i for i, name in enumerate(names)}


class ByName:
    """`x["A"]`, `"A" in x` and a notebook's completion of names, for whatever has `_by_name`."""

    @property
    def _by_name(self) -> "Named":
        raise NotImplementedError

    def __getitem__(self, name: str) -> Array:
        return self._by_name[name]

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._by_name)


def as_names(names: Iterable[str] | str) -> tuple[str, ...]:
    """Several names, where one may also be given by itself."""
    return (names,) if isinstance(names, str) else tuple(names)


@jax.tree_util.register_pytree_node_class
class Named(Mapping[str, Array]):
    """Values by name. It is one pytree leaf, however many names there are.

    Attributes:
        names: The names, in order.
        array: The values, with the names along the last axis.
        absent: Pairs of a name that a user may well ask for and the reason why it is not here.
        replaced: If these are other values with only some names replaced, those values and names.
            It tells which entries a derivative can be by, and does not survive as a pytree.
    """

    __slots__ = ("absent", "array", "names", "replaced")

    def __init__(
        self,
        names: Sequence[str],
        array: Float[Array, "*batch names"],
        absent: tuple[tuple[str, str], ...] = (),
    ) -> None:
        self.names = tuple(names)
        self.array = array
        self.absent = absent
        self.replaced: tuple[Named, frozenset[str]] | None = None

    def position(self, name: str) -> int:
        """Where `name` stands along the last axis."""
        if not isinstance(name, str):
            raise UnknownNameError(
                f"index by one name, not {name!r}: a result's to_dataframe() has them all"
            )
        if name in self:
            return positions(self.names)[name]
        if reason := dict(self.absent).get(name):
            raise UnknownNameError(f"{name} {reason}")
        raise unknown_name(name, self.names)

    def like(self, array: Float[Array, "*batch names"]) -> "Named":
        """Other values under the same names."""
        return Named(self.names, array, self.absent)

    def select(self, names: Sequence[str]) -> "Named":
        """These names only, in this order."""
        if tuple(names) == self.names:
            return self
        places = np.array([self.position(name) for name in names], dtype=int)
        return Named(names, self.array[..., places], self.absent)

    def __getitem__(self, name: str) -> Float[Array, "*batch"]:
        place = self.position(name)
        if isinstance(self.array, jax.core.Tracer):  # several times quicker to trace
            return jax.lax.index_in_dim(self.array, place, self.array.ndim - 1, keepdims=False)
        return sliced(self.array, (..., place))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in positions(self.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        try:
            columns = np.moveaxis(np.asarray(self.array, dtype=float), -1, 0)
        except (TypeError, ValueError):
            return f"Named({self.names}, {self.array!r})"
        show = functools.partial(np.array2string, formatter={"all": "{:.7g}".format}, threshold=6)
        return (
            "{" + ", ".join(f"{n!r}: {show(x)}" for n, x in zip(self, columns, strict=True)) + "}"
        )

    def tree_flatten(self) -> tuple[tuple[Array], tuple]:
        return (self.array,), (self.names, self.absent)

    @classmethod
    def tree_unflatten(cls, static: tuple, leaves: tuple[Array]) -> Self:
        return cls(static[0], leaves[0], static[1])
