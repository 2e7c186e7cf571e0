"""Whether a kinetic law is one rate, or a forward minus a backward rate.

Both give the same rate equations, but noise grows with the sum of the two rates. Files mark
reactions `reversible` by default and irreversible by mistake, so the mark only settles doubt.
"""

from collections.abc import Mapping, Set
from typing import NamedTuple

from mesokin.formats.sbml.quantities import Quantities
from mesokin.formats.sbml.signs import Difference, Signs
from mesokin.network.expression import Expr


class Directions(NamedTuple):
    """The rates of a reaction from left to right and back. None is a way that it never goes.

    Attributes:
        net: Whether `forward` is a net rate, whose two parts are not known.
    """

    forward: Expr | None
    backward: Expr | None = None
    net: bool = False


class Splitter:
    """Splits the kinetic laws of one model.

    Args:
        quantities: The model's values.
        species: All species, also those that a rule sets.
        rate_constants: The parameters: neither compartments nor species.
    """

    def __init__(self, quantities: Quantities, species: Set[str], rate_constants: Set[str]) -> None:
        self._quantities, self._rate_constants = quantities, rate_constants
        self._signs = Signs(quantities, species, outermost=False)
        self._outer_signs = Signs(quantities, species, outermost=True)

    def split(self, law: Expr, change: Mapping[str, float], reversible: bool) -> Directions:
        """The directions of a reaction with this law and this net change of species."""
        if not self._quantities.can_analyse(law):
            return Directions(law, net=reversible)
        parts = self._signs.difference(law)
        if parts and parts.minus is None:
            return Directions(law)
        used = {name for name, count in change.items() if count < 0}
        made = change.keys() - used
        outer = self._outer_signs.difference(law)
        if (
            outer
            and outer.plus is not None
            and outer.minus is not None
            and (not used or self._signs.vanishes(outer.plus, used))
            and self._is_two_way(outer, used, made, reversible)
        ):
            return Directions(*outer)
        if parts and self._is_two_way(parts, used, made, reversible):
            return Directions(*parts)
        return Directions(law, net=reversible or (parts is not None and parts.plus is None))

    def _is_two_way(
        self, parts: Difference, used: Set[str], made: Set[str], reversible: bool
    ) -> bool:
        forward, backward = (0.0 if part is None else part for part in parts)
        vanishes = self._signs.vanishes
        # A backward rate needs the products and not the reactants: k A (Total - B) has none.
        if (made and not vanishes(backward, made)) or (used and vanishes(backward, used)):
            return False
        if reversible:
            return True
        if used and made:
            return vanishes(forward, used)
        # With one side empty, k - g X and k (Total - X) differ only in their constants.
        ahead, back = (
            self._quantities.reads(x) & self._rate_constants for x in (forward, backward)
        )
        return bool(back) and ahead.isdisjoint(back)
