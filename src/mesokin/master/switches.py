"""The comparisons and roundings at which rates and conditions jump."""

from collections.abc import Iterable

from mesokin.network.expression import COMPARISONS, Call, Expr, call, walk
from mesokin.network.functions import Function
from mesokin.network.structure import Structure


def switches_in(structure: Structure, laws: Iterable[Expr | Function]) -> dict[Expr, Expr]:
    """What can jump inside the `laws`, and the smooth value behind each."""
    read = structure.reads(laws := list(laws))
    exprs = [*laws, *(expr for name, expr in structure.running.items() if name in read)]
    found: dict[Expr, Expr] = {}
    for part in (part for expr in exprs if not callable(expr) for part in walk(expr)):
        if not isinstance(part, Call):
            continue
        if part.op in COMPARISONS:
            found[part] = call("-", *part.args)
        elif part.op in ("floor", "ceil"):
            found[part] = part.args[0]
        elif part.op == "mod":
            found[call("floor", call("/", *part.args))] = call("/", *part.args)
    # Inner switches first: where one makes an outer one jump, it is the cause.
    return dict(reversed(found.items()))


def switches_by_state(
    structure: Structure, laws: Iterable[Expr | Function]
) -> tuple[tuple[Expr, Expr], ...]:
    """Those that the clock flips at a time that depends on the state, with their causes."""
    clocks, state = {"t", *structure.inputs}, {*structure.species, *structure.assigned}
    return tuple(
        (switch, cause)
        for switch, cause in switches_in(structure, laws).items()
        if (read := structure.reads([switch])) & clocks and read & state
    )
