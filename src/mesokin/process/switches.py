"""Where a network's equations can jump, and whether the clock or chance decides when."""

import functools
from collections.abc import Iterable, Iterator

from mesokin.network.division import CYCLE
from mesokin.network.draws import draws_in
from mesokin.network.expression import COMPARISONS, LOGICAL, Call, Expr, call, is_condition, walk
from mesokin.network.functions import Function
from mesokin.network.structure import Structure

Law = Expr | Function


def nodes_of(structure: Structure, laws: Iterable[Law]) -> Iterator[Law]:
    """Every part of these laws, and of the formulas that they read."""
    read = structure.reads(laws := list(laws))
    formulas = [expr for name, expr in structure.running.items() if name in read]
    for law in (*laws, *formulas):
        yield from [law] if isinstance(law, Function) else walk(law)


def switches_in(structure: Structure, laws: Iterable[Law]) -> tuple[Call, ...]:
    """The comparisons and roundings in the `laws`.

    Inner ones come first: where one makes an outer one jump, it is the cause.
    """
    found: list[Call] = []
    for node in nodes_of(structure, laws):
        if not isinstance(node, Call):
            continue
        if node.op in (*COMPARISONS, "floor", "ceil"):
            found.append(node)
        elif node.op == "mod":
            found.append(call("floor", call("/", *node.args)))
        elif node.op in LOGICAL:
            found += [call("!=", arg, 0.0) for arg in node.args if not is_condition(arg)]
    return tuple(reversed(dict.fromkeys(found)))


def cause_of(switch: Call) -> Expr:
    """The smooth value that flips a switch by passing some level."""
    if switch.op not in COMPARISONS:
        return switch.args[0]
    # `t >= T` and `T > t` flip together, which shows if their causes are the same.
    return call("-", *sorted(switch.args, key=lambda side: side != "t"))


@functools.lru_cache(maxsize=128)
def rate_switches(structure: Structure) -> tuple[Call, ...]:
    return switches_in(
        structure, [*(structure.rates[j] for j in structure.varying), *structure.sizes]
    )


@functools.lru_cache(maxsize=128)
def event_switches(structure: Structure) -> tuple[Call, ...]:
    return switches_in(structure, [event.condition for event in structure.events])


def reads_clock(structure: Structure, law: Law) -> bool:
    """Whether it reads the time or an input."""
    return not structure.reads([law]).isdisjoint({"t", *structure.inputs})


def on_clock(structure: Structure, switches: Iterable[Call]) -> tuple[Call, ...]:
    """Those that can flip while the amounts stand still."""
    return tuple(switch for switch in dict.fromkeys(switches) if reads_clock(structure, switch))


@functools.lru_cache(maxsize=128)
def random_names(
    structure: Structure, varied: tuple[str, ...] = (), at_age: bool = False
) -> frozenset[str]:
    """The species and parameters whose value at a given time can differ between cells.

    These are what reactions change, what is `varied` from the start, and what events assign from
    draws, from such names, or at a time that depends on them. A counter of timed doses is none of
    these. The structure's own `varied` names count only if given, since a method may fix them.

    Args:
        at_age: Whether to compare only cells of one age.
    """
    reads = structure.reads_at_age if at_age else structure.reads
    random = {*varied, *(name for reaction in structure.reactions for name in reaction.changed)}
    assignments = (pair for event in structure.events for pair in event.assignments)
    random |= {k for k, value in assignments if draws_in(value) and not (at_age and k == CYCLE)}
    known = None
    while known != len(random):
        known = len(random)
        for event in structure.events:
            for target, value in event.assignments:
                if not random.isdisjoint(reads([event.condition, value])):
                    random.add(target)
    return frozenset(random)
