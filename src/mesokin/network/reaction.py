"""Reactions, as users and file readers declare them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from mesokin.errors import ModelError
from mesokin.network.delayed_step import DelayedStep
from mesokin.network.expression import Call, Expr, call, names_in
from mesokin.network.functions import RateFunction
from mesokin.network.sides import Bursts, Side, SideLike, as_side, format_side, net_change, terms_of
from mesokin.network.text.syntax import as_expression, format_expression

Role: TypeAlias = Literal["rate rule", "stoichiometry"]

MAX_ORDER = 32


@dataclasses.dataclass(frozen=True, init=False, repr=False, slots=True)
class Reaction:
    """One irreversible reaction.

    ```python
    Reaction("S + E", "C", "k1")                      # mass action
    Reaction({"A": 2}, {}, 0.1)
    Reaction("S", "P", law="vmax * S / (K + S)")      # the whole rate law
    Reaction("0", "M", law=lambda v: v["k"] * jnp.exp(-v["P"]))
    Reaction("G", "G + geometric(b) P", "k")          # a burst
    Reaction("G", "G + N", "k", then="N -> M after tau")
    ```

    Args:
        reactants: Text such as `"2 A + B"`, a mapping from species to counts, or a list of species.
        products: Likewise, and bursts: `"geometric(b) P"`, `"(n) P"` or `{"P": "poisson(b)"}`.
        rate: A mass-action rate constant: a number, an expression or a function.
        law: The whole rate law instead. A function gets one mapping from the names of species,
            parameters, formulas and `t` to scalars. The floating-point arrays of an Equinox
            module become leaves of the network.
        name: What messages and tables call the reaction.
        net_rate: Whether the law is a forward minus a backward rate. That is enough for the rate
            equations, but it does not say how often the reaction fires, so noise methods refuse it.
        then: A `DelayedStep` that each firing starts, or its text.

    Attributes:
        bursts: The products whose number is a draw or an expression, with that number.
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
    bursts: Bursts
    then: DelayedStep | None

    def __init__(
        self,
        reactants: SideLike,
        products: SideLike,
        rate: Expr | RateFunction | None = None,
        *,
        law: Expr | RateFunction | None = None,
        name: str | None = None,
        net_rate: bool = False,
        then: DelayedStep | str | None = None,
    ) -> None:
        given = law if rate is None else rate
        if given is None or (rate is not None and law is not None):
            raise ModelError("a reaction takes either a mass-action rate or law=, the whole law")
        (used, computed), (made, bursts) = as_side(reactants), as_side(products)
        if computed:
            raise ModelError(f"only a product can be a burst, and {computed[0][0]} is a reactant")
        assign = object.__setattr__
        assign(self, "reactants", used)
        assign(self, "products", made)
        assign(self, "bursts", bursts)
        assign(self, "then", DelayedStep.parse(then) if isinstance(then, str) else then)
        assign(self, "rate", given if callable(given) else as_expression(given))
        assign(self, "mass_action", law is None)
        assign(self, "name", name)
        assign(self, "net_rate", net_rate)
        assign(self, "role", None)
        if self.mass_action:
            self._check_mass_action()
        if self.then is not None:
            self._check_step(self.then)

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

    def _check_step(self, step: DelayedStep) -> None:
        if self.net_rate:
            raise ModelError(f"{self.equation} has a net rate, which cannot start a delayed step")
        bursting = [name for name, _ in self.bursts]
        for name, _ in step.reactants:
            if (made := self.change.get(name, 0.0)) < 0 or not (made or name in bursting):
                raise ModelError(
                    f"{name} waits in `{step}`, but {self.equation} does not make it: make it a "
                    "product or, if nothing waits, write 0 on the left of the step"
                )
        shares = {self.change.get(name, 0.0) / count for name, count in step.reactants}
        single = [count for _, count in step.reactants] == [1]
        in_bursts = any(name in bursting for name, _ in step.reactants)
        if len(shares) > 1 or any(share % 1 for share in shares) or (in_bursts and not single):
            raise ModelError(f"what {self.equation} makes is no whole number of steps `{step}`")

    def with_rate(self, rate: Expr | RateFunction) -> "Reaction":
        """The same reaction with another rate constant or law."""
        constant, law = (rate, None) if self.mass_action else (None, rate)
        sides = self.reactants, terms_of(self.products, self.bursts)
        return Reaction(
            *sides, constant, law=law, name=self.name, net_rate=self.net_rate, then=self.then
        )._as(self.role)

    @property
    def change(self) -> dict[str, float]:
        """The net change of each species at one firing, bursts and the delayed step aside."""
        return net_change(self.reactants, self.products)

    @property
    def halves(self) -> "tuple[Reaction | DelayedStep, ...]":
        """The firing, and any delayed step. Each has reactants, products, bursts and a change."""
        return (self,) if self.then is None else (self, self.then)

    @property
    def species(self) -> list[str]:
        """All that take part, perhaps with repeats."""
        return [k for x in self.halves for k, _ in (*x.reactants, *x.products, *x.bursts)]

    @property
    def changed(self) -> list[str]:
        """The species that a firing can change, at once or later."""
        return list({k: None for x in self.halves for k in (*x.change, *dict(x.bursts))})

    @property
    def sizes(self) -> list[Expr]:
        """The sizes of its bursts and the length of its delay."""
        delays = [] if self.then is None else [self.then.after]
        return [*(size for half in self.halves for _, size in half.bursts), *delays]

    @property
    def steps_started(self) -> tuple[float, tuple[int, ...]]:
        """The delayed steps of one firing: so many, and one for each molecule of these `bursts`."""
        if self.then is None or not self.then.reactants:
            return float(self.then is not None), ()
        name, count = self.then.reactants[0]
        bursts = tuple(i for i, (species, _) in enumerate(self.bursts) if species == name)
        return self.change.get(name, 0.0) / count, bursts

    @property
    def equation(self) -> str:
        """The two sides and the arrow, as in the text form."""
        arrow = "->" if self.mass_action else "=>"
        return f"{format_side(self.reactants)} {arrow} {format_side(self.products, self.bursts)}"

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
        ending = ", net" if self.net_rate else f", then {self.then}" if self.then else ""
        return f"{self.equation}, {rate}{ending}"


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
        and not (first.sizes or second.sizes)
        and (second.reactants, second.products) == (first.products, first.reactants)
        and second.name == (first.name and f"{first.name}_backward")
    )
