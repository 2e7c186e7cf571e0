"""Reactions, as users and file readers declare them."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from jaxtyping import Array, ArrayLike

from mesokin.errors import ModelError
from mesokin.network.expression import Call, Expr, call, names_in
from mesokin.network.text.syntax import (
    NAME,
    RESERVED,
    as_expression,
    format_expression,
    is_name,
)

RateFunction: TypeAlias = Callable[[Mapping[str, Array]], ArrayLike]
Side: TypeAlias = tuple[tuple[str, float], ...]
SideLike: TypeAlias = str | Mapping[str, float] | Iterable[str | tuple[str, float]]
Role: TypeAlias = Literal["rate rule", "stoichiometry"]

MAX_ORDER = 32
# With the letters and the diameter sign that people type for the empty set.
NOTHING = ("0", "", "∅", "Ø", "ø", "⌀")
_TERM = re.compile(rf"(?:(?P<count>[0-9]+(?:\.[0-9]+)?)\s*\*?\s*)?(?P<name>{NAME})")


@dataclasses.dataclass(frozen=True, init=False, repr=False, slots=True)
class Reaction:
    """One irreversible reaction.

    ```python
    Reaction("S + E", "C", "k1")                      # mass action
    Reaction({"A": 2}, {}, 0.1)
    Reaction("S", "P", law="vmax * S / (K + S)")      # the whole rate law
    Reaction("0", "M", law=lambda v: v["k"] * jnp.exp(-v["P"]))
    ```

    Args:
        reactants: Text such as `"2 A + B"`, a mapping from species to counts, or a list of species.
        products: Likewise.
        rate: A mass-action rate constant: a number, an expression or a function.
        law: The whole rate law instead. A function gets one mapping from the names of species,
            parameters, formulas and `t` to scalars. The floating-point arrays of an Equinox
            module become leaves of the network.
        name: What messages and tables call the reaction.
        net_rate: Whether the law is a forward minus a backward rate. That is enough for the rate
            equations, but it does not say how often the reaction fires, so noise methods refuse it.

    Attributes:
        role: What it stands for, if `rate_rule` or `computed_stoichiometry` made it. Either is a
            net rate that makes one species from nothing, which is all that the solvers see.
    """

    reactants: Side
    products: Side
    rate: Expr | RateFunction
    mass_action: bool
    name: str | None
    net_rate: bool
    role: Role | None

    def __init__(
        self,
        reactants: SideLike,
        products: SideLike,
        rate: Expr | RateFunction | None = None,
        *,
        law: Expr | RateFunction | None = None,
        name: str | None = None,
        net_rate: bool = False,
    ) -> None:
        given = law if rate is None else rate
        if given is None or (rate is not None and law is not None):
            raise ModelError("a reaction takes either a mass-action rate or law=, the whole law")
        assign = object.__setattr__
        assign(self, "reactants", _side(reactants))
        assign(self, "products", _side(products))
        assign(self, "rate", given if callable(given) else as_expression(given))
        assign(self, "mass_action", law is None)
        assign(self, "name", name)
        assign(self, "net_rate", net_rate)
        assign(self, "role", None)
        if self.mass_action:
            self._check_mass_action()

    @classmethod
    def rate_rule(cls, name: str, derivative: Expr | RateFunction) -> "Reaction":
        """`name' = derivative`, for a variable that no reaction changes."""
        return cls((), [name], law=derivative, net_rate=True)._as("rate rule")

    @classmethod
    def computed_stoichiometry(
        cls, species: str, count: Expr, law: Expr, *, name: str | None = None
    ) -> "Reaction":
        """The part of a reaction that makes `count` of a species, or uses it up if negative."""
        rate = call("*", as_expression(count), as_expression(law))
        return cls((), [species], law=rate, name=name, net_rate=True)._as("stoichiometry")

    def _as(self, role: Role | None) -> "Reaction":
        object.__setattr__(self, "role", role)
        return self

    def _check_mass_action(self) -> None:
        order = sum(count for _, count in self.reactants)
        if order > MAX_ORDER or any(count % 1 for _, count in self.reactants):
            raise ModelError(
                f"mass action needs whole numbers of reactants, at most {MAX_ORDER} in all: "
                f"give the whole rate law of {self.equation} with =>"
            )
        read = () if callable(self.rate) else names_in(self.rate)
        for species, _ in self.reactants:
            if species in read:
                raise ModelError(
                    f"the mass-action rate of {self.equation} names its own reactant {species}, "
                    "which -> already multiplies in: for a whole rate law write => (or law=)"
                )

    def with_rate(self, rate: Expr | RateFunction) -> "Reaction":
        """The same reaction with another rate constant or law."""
        constant, law = (rate, None) if self.mass_action else (None, rate)
        return Reaction(
            self.reactants, self.products, constant, law=law, name=self.name, net_rate=self.net_rate
        )._as(self.role)

    @property
    def change(self) -> dict[str, float]:
        """The net change of each species that one firing alters."""
        change = dict(self.products)
        for species, count in self.reactants:
            change[species] = change.get(species, 0.0) - count
        return {species: count for species, count in change.items() if count}

    @property
    def equation(self) -> str:
        """The two sides and the arrow, as in the text form."""
        arrow = "->" if self.mass_action else "=>"
        return f"{format_side(self.reactants)} {arrow} {format_side(self.products)}"

    @property
    def label(self) -> str:
        """How a message refers to this reaction."""
        return f"{self.name} ({self.equation})" if self.name else self.equation

    def __repr__(self) -> str:
        rate = "<function>" if callable(self.rate) else format_expression(self.rate)
        match self.role, self.rate:
            case "rate rule", _:
                return f"{self.products[0][0]}' = {rate}"
            case "stoichiometry", Call("*", (count, law)):
                made = f"({format_expression(count)}) {self.products[0][0]}"
                return f"0 => {made}, {format_expression(law)}"
        return f"{self.equation}, {rate}" + (", net" if self.net_rate else "")


def _side(side: SideLike) -> Side:
    terms: Iterable[tuple[Any, float]]
    if isinstance(side, str):
        terms = _parse_side(side)
    elif isinstance(side, Mapping):
        terms = side.items()
    else:
        terms = [(term, 1) if isinstance(term, str) else term for term in side]
    counts: dict[str, float] = {}
    for species, count in terms:
        check_name(species)
        if not 0 < count < math.inf:
            raise ModelError(f"the number of {species} in a reaction must be positive, not {count}")
        counts[str(species)] = counts.get(str(species), 0.0) + float(count)
    return tuple(counts.items())


def check_name(name: object) -> None:
    """Refuse what cannot name a species, parameter or formula."""
    if name in RESERVED:
        raise ModelError(f"{name!r} is reserved: choose another name")
    if not (isinstance(name, str) and is_name(name)):
        raise ModelError(
            f"{name!r} is not a name: use letters, digits and _, and start with a letter"
        )


def _parse_side(text: str) -> list[tuple[str, float]]:
    if text.strip() in NOTHING:
        return []
    terms = []
    for term in map(str.strip, text.split("+")):
        if match := _TERM.fullmatch(term):
            terms.append((match["name"], float(match["count"] or 1)))
        elif not term:
            raise ModelError(f"a species is missing beside + in {text.strip()!r}")
        elif re.fullmatch(r"\w+(\s+\w+)+", term):
            raise ModelError(f"{term!r} is not one species: is a + or a comma missing?")
        else:
            raise ModelError(
                f"{term!r} is not a species: a name has only letters, digits and _, "
                "and starts with a letter"
            )
    return terms


def format_side(side: Side) -> str:
    """One side in the text form. A count takes no exponent, since `2E1` is two of E1."""
    counts = ((name, np.format_float_positional(count, trim="-")) for name, count in side)
    return " + ".join(name if n == "1" else f"{n} {name}" for name, n in counts) or "0"


def reversible_pairs(reactions: Sequence[Reaction]) -> Iterator[tuple[Reaction, Reaction | None]]:
    """The reactions, each with the next if one `<->` stands for both."""
    pending = list(reversed(reactions))
    while pending:
        first = pending.pop()
        paired = pending and _undoes(pending[-1], first)
        yield first, pending.pop() if paired else None


def _undoes(second: Reaction, first: Reaction) -> bool:
    return (
        first.mass_action
        and second.mass_action
        and (second.reactants, second.products) == (first.products, first.reactants)
        and second.name == (first.name and f"{first.name}_backward")
    )
