"""Which of a network's numbers are differenced. All of it follows from the structure."""

import dataclasses
import functools
from collections.abc import Iterable

from mesokin.network.draws import draws_in
from mesokin.network.expression import COMPARISONS, Call, Expr, call
from mesokin.network.functions import Function
from mesokin.network.structure import Structure
from mesokin.process.population import reached_from
from mesokin.process.switches import event_switches, rate_switches, reads_clock, switches_in
from mesokin.simulation.engine.gradient import unscored, unscored_names
from mesokin.simulation.engine.layout import ReactionLayout

# For each rate function, the names and the leaves of its own in each of its comparisons.
Compared = tuple[tuple[Function, frozenset[str | int]], ...]


@dataclasses.dataclass(frozen=True)
class Differenced:
    """The numbers that have no score, but for those by which there is no derivative at all.

    Attributes:
        names: Parameters, the volume, and inputs with their times and values.
        knots: The inputs of which only the times are.
        leaves: Those of rate functions, as the place of the function and of the leaf in it.
        species: Those whose initial counts are, which are the same in every run.
        counted: The parameters that are a number of molecules, each with its molecules per unit.
        times: The names and the leaves that a rate function compares with the clock.
    """

    names: tuple[str, ...]
    knots: tuple[str, ...]
    leaves: tuple[tuple[int, int], ...]
    species: tuple[str, ...]
    counted: tuple[tuple[str, Expr], ...]
    times: tuple[str | tuple[int, int], ...]


@functools.lru_cache(maxsize=128)
def differenced_in(
    layout: ReactionLayout,
    scored: bool,
    varied: tuple[str, ...],
    steps: frozenset[str],
    compared: Compared,
    leaves: tuple[int, ...],
) -> Differenced:
    """Those of a method, which is `scored` or not.

    Args:
        varied: What differs between runs besides the network's own draws.
        steps: The inputs that hold each value until the next.
        leaves: How many each rate function has.
    """
    structure = layout.structure
    with_clock = [(f, x) for f, group in compared if _has_clock(layout, group) for x in group]
    times = tuple(dict.fromkeys(x if isinstance(x, str) else (f.index, x) for f, x in with_clock))
    if scored:
        read = unscored_names(layout, [x for x in times if isinstance(x, str)])
        own = tuple(x for x in times if not isinstance(x, str))
        own += tuple(_leaves(leaves, (x for x in layout.rules if isinstance(x, Function))))
    else:
        read = structure.reads([*structure.rates, *layout.other_expressions])
        read |= {"volume", *(k for r in structure.reactions for k, _ in r.reactants)}
        own = tuple(_leaves(leaves, structure.functions))

    counted, stairs = _staircases(layout, compared)
    wanted = sources(structure, [*read, *_units(structure, read)]) - stairs
    volume = () if "volume" in structure.derived else ("volume",)
    names = tuple(k for k in (*structure.parameters, *volume, *structure.inputs) if k in wanted)
    knots = tuple(k for k in structure.inputs if k in layout.read & steps and k not in names)

    random = reached_from(structure, varied)
    matters = (k for k, i in structure.index.items() if structure.whole[i] or k in layout.read)
    species = tuple(k for k in matters if k not in random and k not in stairs)
    counted = tuple((k, unit) for k, unit in counted.items() if k in names)
    times = tuple(x for x in times if x in names or x in own)
    return Differenced(names, knots, tuple(dict.fromkeys(own)), species, counted, times)


def sources(structure: Structure, laws: Iterable[Expr | Function]) -> set[str]:
    """What these read, and what that is derived or assigned from, but not through a draw's score.

    Species that react are left out: their initial counts are differenced by themselves.
    """
    assignments = [pair for event in structure.events for pair in event.assignments]
    derived = [pair for pair in structure.derived.items() if pair[0] not in structure.index]
    reacting = _reacting(structure)
    names, known = structure.reads(laws) - reacting, None
    while known != len(names):
        known = len(names)
        behind = (unscored(value) for name, value in (*derived, *assignments) if name in names)
        names |= structure.reads(behind) - reacting
    return names


def _staircases(layout: ReactionLayout, compared: Compared) -> tuple[dict[str, Expr], set[str]]:
    """The names in which an expectation is a staircase.

    First those that are plainly a count, whose stairs are a molecule wide; and then the others.
    """
    structure = layout.structure
    values = [value for event in structure.events for _, value in event.assignments]
    others = switches_in(structure, [*values, *layout.rules, *structure.derived.values()])
    reacting, counts, uneven = _reacting(structure), dict[str, set[Expr]](), list[Expr | Function]()

    def note(law: Expr, unit: Expr) -> None:
        if law in structure.parameters and law not in structure.assigned:
            counts.setdefault(str(law), set()).add(unit)
        else:
            uneven.append(law)

    def is_even(read: set[str]) -> bool:
        """Whether the time or a continuous amount smooths out a switch that reads these."""
        if not read.isdisjoint(structure.ruled):
            # It may flip at one time in all runs, which nothing foretells.
            uneven.extend([*layout.rules, *structure.ruled])
            return False
        smooth = layout.continuous and not read.isdisjoint(reacting)
        uneven.extend(() if smooth or _has_clock(layout, read) else _units(structure, read))
        return smooth or _has_clock(layout, read)

    for switch in (*rate_switches(structure), *event_switches(structure), *others):
        if is_even(structure.reads([switch])):
            continue
        species = [k for k in reacting if k in switch.args] if switch.op in COMPARISONS else []
        if len(species) == 1:
            note(switch.args[switch.args[0] in species], structure.molecules_per_unit(species[0]))
        else:
            uneven.append(switch)
    for _, group in compared:
        if not is_even(structure.reads(names := [x for x in group if isinstance(x, str)])):
            uneven += names

    sizes = [size for r in structure.reactions for half in r.halves for _, size in half.bursts]
    draws = [x for law in (*sizes, *values, *structure.derived.values()) for x in draws_in(law)]
    trials = [draw.args[0] for draw in draws if draw.op == "binomial"]
    for size in (*(size for size in sizes if not draws_in(size)), *trials):
        note(size, 1.0)
    stairs = sources(structure, uneven) | {k for k, units in counts.items() if len(units) > 1}
    return {name: min(units, key=repr) for name, units in counts.items()}, stairs


def _has_clock(layout: ReactionLayout, names: Iterable[str | int]) -> bool:
    return any(isinstance(x, str) and reads_clock(layout.structure, x) for x in names)


def _reacting(structure: Structure) -> set[str]:
    return {name for name, i in structure.index.items() if structure.whole[i]}


def _units(structure: Structure, names: Iterable[str]) -> list[Call]:
    """The molecules per unit of the species among these."""
    species = (name for name in names if name in structure.index)
    return [call("*", "volume", structure.unit_of(name).relative_volume) for name in species]


def _leaves(counts: tuple[int, ...], functions: Iterable[Function]) -> Iterable[tuple[int, int]]:
    return ((f.index, i) for f in functions for i in range(counts[f.index]))
