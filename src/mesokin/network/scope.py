"""Look-up of every name that an expression or rate function can read."""

from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from mesokin.errors import unknown_name
from mesokin.network.expression import Call, Expr, evaluate, names_in
from mesokin.network.functions import Function
from mesokin.network.named import Named

_MOST_TERMS = 16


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
        self._sources, self.definitions, self._xp = sources, definitions, xp
        self._known: dict[str, Any] = {}

    def value(self, rate: Expr | Function) -> Any:
        """The value of an expression or a rate function."""
        if isinstance(rate, Function):
            return rate(self)
        total = self._long_sum(rate)
        return evaluate(rate, self, self._xp) if total is None else total

    def with_known(self, values: Mapping[str, Any]) -> "Scope":
        """The same scope, in which these values need not be worked out again."""
        return Scope((values, *self._sources), self.definitions, self.modules, self._xp)

    def holder(self, law: Expr | Function) -> Mapping[str, Any] | None:
        """The source that holds its value, if `law` is such a name."""
        sources = self._sources if isinstance(law, str) else ()
        return next((source for source in sources if law in source), None)

    def definition(self, law: Expr | Function) -> Expr | Function:
        """What a name stands for, if it has yet to be evaluated; otherwise `law` itself."""
        while isinstance(law, str) and self._awaits(law):
            law = self.definitions[law]
        return law

    def _long_sum(self, expr: Expr) -> Any:
        """A long weighted sum of one array's entries, as a single product; otherwise None.

        The observables of rule-based models have thousands of terms, too many to compile singly.
        """
        if not (isinstance(expr, Call) and expr.op == "+" and len(expr.args) > _MOST_TERMS):
            return None
        terms = list(map(_weighted_name, expr.args))
        holders = [self.holder(name) for _, name in terms]
        source = holders[0]
        if not isinstance(source, Named) or any(holder is not source for holder in holders):
            return None
        weights = np.zeros(len(source))
        np.add.at(weights, [source.position(name) for _, name in terms], [w for w, _ in terms])
        return source.array @ weights

    def __getitem__(self, name: str) -> Any:
        # Working from the far end keeps a long chain of definitions off the stack.
        pending = [name]
        while pending:
            if (last := pending[-1]) in self._known:
                pending.pop()
            elif self._awaits(last) and (first := self._awaited(self.definitions[last])):
                pending += first
            else:
                self._known[last] = self._look_up(last)
        return self._known[name]

    def _awaits(self, name: str) -> bool:
        """Whether `name` has a definition that has yet to be evaluated."""
        is_open = name in self.definitions and name not in self._known
        return is_open and not any(name in source for source in self._sources)

    def _awaited(self, expr: Expr) -> list[str]:
        return list(filter(self._awaits, names_in(expr)))

    def _look_up(self, name: str) -> Any:
        for source in self._sources:
            if name in source:
                return source[name]
        if name in self.definitions:
            return self.value(self.definitions[name])
        raise unknown_name(name, self)

    def __iter__(self) -> Iterator[str]:
        return iter({name: None for part in (*self._sources, self.definitions) for name in part})

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _weighted_name(term: Expr) -> tuple[float, str]:
    """The weight and name of a term such as `2 * A`. Any other kind of term gets no name."""
    match term:
        case str():
            return 1.0, term
        case Call("*", (float(weight), str(name))):
            return weight, name
    return 0.0, ""
