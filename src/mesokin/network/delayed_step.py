"""The second half of a reaction, which follows the first after a delay."""

import dataclasses
import re

from mesokin.errors import ModelError
from mesokin.network.draws import draws_in, is_draw
from mesokin.network.expression import Expr
from mesokin.network.sides import Bursts, Side, SideLike, as_side, format_side, net_change
from mesokin.network.text.syntax import as_expression, format_expression
from mesokin.numerics.distributions import COUNTS


@dataclasses.dataclass(frozen=True, init=False, repr=False, slots=True)
class DelayedStep:
    """What a firing sets going, to be completed later.

    ```python
    Reaction("on", "on + N", "k", then=DelayedStep("N", "M", after="tau"))
    ```

    Args:
        reactants: The molecules that wait, which the reaction must make. Each one that it makes
            takes the step, with a delay of its own. If there are none, each firing starts one step.
        products: What the step makes, bursts included.
        after: The delay: an expression or a draw, such as `"gamma(tau, 0.5)"`.
    """

    reactants: Side
    products: Side
    bursts: Bursts
    after: Expr

    def __init__(self, reactants: SideLike, products: SideLike, *, after: Expr) -> None:
        (waiting, computed), (made, bursts) = as_side(reactants), as_side(products)
        if computed:
            raise ModelError(
                f"write plain {computed[0][0]} on the left of a delayed step: each molecule of a "
                "burst takes the step"
            )
        assign = object.__setattr__
        assign(self, "reactants", waiting)
        assign(self, "products", made)
        assign(self, "bursts", bursts)
        assign(self, "after", as_duration(after, "a delay"))

    @classmethod
    def parse(cls, text: str) -> "DelayedStep":
        """From text such as `N -> M after tau`."""
        if len(re.findall("[-=]>", text)) > 1:
            raise ModelError("a reaction has one delayed step: write what follows as a reaction")
        if not (match := re.fullmatch(r"([^<]*)[-=]>(.*?\S)\s*(?:,\s*|\s)after\b(.*)", text)):
            raise ModelError("write a delayed step as `then N -> M after tau`")
        return cls(match[1], match[2], after=match[3])

    @property
    def change(self) -> dict[str, float]:
        """The net change of each species when one step is completed, bursts aside."""
        return net_change(self.reactants, self.products)

    def __repr__(self) -> str:
        left, right = format_side(self.reactants), format_side(self.products, self.bursts)
        return f"{left} -> {right} after {format_expression(self.after)}"


def as_duration(given: Expr, what: str) -> Expr:
    """An expression with no draw, or one continuous draw."""
    duration = as_expression(given, draws=True)
    one_draw = is_draw(duration) and duration.op not in COUNTS and len(draws_in(duration)) == 1
    if draws_in(duration) and not one_draw:
        raise ModelError(
            f"{what} cannot be `{format_expression(duration)}`: write an expression, or one of "
            "gamma(mean, cv), lognormal(mean, cv), normal(mean, sd) and uniform(low, high)"
        )
    return duration
