"""Look-up of every name that an expression or rate function can read."""

from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jaxtyping import PyTree

from mesokin.errors import unknown_name
from mesokin.network.expression import Expr, evaluate
from mesokin.network.functions import Function


class Scope(Mapping[str, Any]):
    """Values by name. Definitions are evaluated when first read, and once only.

    Args:
        sources: Mappings of known values. An earlier one hides a later one.
        definitions: Expressions for the names that no source has.
        modules: The arrays of the network's rate functions.
        xp: `jax.numpy`, or `numpy` to evaluate on the host.
    """

    def __init__(
        self,
        sources: Sequence[Mapping[str, Any]],
        definitions: Mapping[str, Expr],
        modules: tuple[PyTree, ...] = (),
        xp: ModuleType = jnp,
    ) -> None:
        self.modules = modules
        self._sources, self._definitions, self._xp = sources, definitions, xp
        self._known: dict[str, Any] = {}

    def value(self, rate: Expr | Function) -> Any:
        """The value of an expression or a rate function."""
        return rate(self) if isinstance(rate, Function) else evaluate(rate, self, self._xp)

    def __getitem__(self, name: str) -> Any:
        if name not in self._known:
            self._known[name] = self._look_up(name)
        return self._known[name]

    def _look_up(self, name: str) -> Any:
        for source in self._sources:
            if name in source:
                return source[name]
        if name in self._definitions:
            return self.value(self._definitions[name])
        raise unknown_name(name, self)

    def __iter__(self) -> Iterator[str]:
        return iter({name: None for part in (*self._sources, self._definitions) for name in part})

    def __len__(self) -> int:
        return sum(1 for _ in self)
