"""BioNetGen's own functions and named rate laws, as its simulator computes them."""

from collections.abc import Sequence
from typing import NamedTuple

from mesokin.errors import ModelError
from mesokin.network.expression import Expr, call
from mesokin.network.text.syntax import Macro


def _rint(*args: Expr) -> Expr:
    if len(args) != 1:
        raise ModelError(f"rint takes 1 argument, not {len(args)}")
    return call("floor", call("+", *args, 0.5))


FUNCTIONS: dict[str, Macro] = {
    "rint": _rint,
    "sum": lambda *args: call("+", *args),
    "avg": lambda *args: call("/", call("+", *args), float(len(args))),
}


class Law(NamedTuple):
    """A whole rate law or, with `mass_action`, what multiplies the reactants."""

    rate: Expr
    mass_action: bool = False


def named_law(name: str, constants: Sequence[Expr], reactants: Sequence[str]) -> Law:
    """`Sat`, `MM` or `Hill`. The first reactant is the substrate."""
    match name, constants, reactants:
        case "Sat", [k], _:
            return Law(k)
        case "Sat", [k, *halves], _ if len(halves) <= len(reactants):
            sums = (call("+", half, x) for half, x in zip(halves, reactants, strict=False))
            return _times_reactants(call("/", k, call("*", *sums)), reactants)
        case "MM", [kcat, km], [substrate, enzyme]:
            return Law(call("*", kcat, _bound(substrate, enzyme, km)))
        case "Hill", [vmax, half, n], [x, *others]:
            below = call("+", call("^", half, n), call("^", x, n))
            if len(set(reactants)) == len(reactants):
                return Law(call("/", call("*", vmax, call("^", x, n), *others), below))
            above = call("*", vmax, call("^", x, call("-", n, 1.0)))
            return Law(call("/", above, below), mass_action=True)
    raise ModelError(
        f"{name} cannot have {len(constants)} constant(s) and {len(reactants)} reactant(s): write "
        "Sat k K with a reactant for each K, MM kcat Km with two, or Hill V K n with at least one"
    )


def _times_reactants(constant: Expr, reactants: Sequence[str]) -> Law:
    """Two molecules of one species meet in n (n - 1) ways, which only mass action counts."""
    if len(set(reactants)) < len(reactants):
        return Law(constant, mass_action=True)
    return Law(call("*", constant, *reactants))


def _bound(substrate: Expr, enzyme: Expr, km: Expr) -> Expr:
    """The complex at given totals: the smaller root of C^2 - (S + E + Km) C + S E, which this
    form gives without cancellation."""
    total, product = call("+", substrate, enzyme, km), call("*", substrate, enzyme)
    root = call("sqrt", call("-", call("^", total, 2.0), call("*", 4.0, product)))
    return call("/", call("*", 2.0, product), call("+", total, root))
