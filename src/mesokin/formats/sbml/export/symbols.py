"""Everything that has a value in the SBML of a network, and how it gets that value."""

import collections
import itertools
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mesokin.formats.crn import written_values
from mesokin.network.expression import Call, Expr, call, holds
from mesokin.network.input import Input
from mesokin.network.network import Network
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure, Unit, in_order
from mesokin.process.events import JUST_BEFORE

# Legal ids, which other tools nevertheless take for the constant or the clock.
_MISREAD = frozenset(
    {"time", "pi", "avogadro", "exponentiale", "true", "false"}
    | {"inf", "infinity", "nan", "notanumber"}
)


class Place(NamedTuple):
    """The size of a species' compartment, and whether its value is an amount."""

    size: Expr
    is_amount: bool = False


class Amounts(NamedTuple):
    """How values become amounts.

    Attributes:
        places: For each name that is written as a species. The others are parameters.
        per_level: The amount that one level is, by which rates become kinetic laws.
        molecules: The molecules in one unit of amount.
    """

    places: dict[str, Place]
    per_level: Expr
    molecules: float


def layout(structure: Structure, volume: Expr) -> Amounts:
    """The network's own compartments if its units name such, and else amounts in molecules."""
    ruled = set(structure.ruled)
    counted = {k: structure.units.get(k, Unit()) for k in structure.species if k not in ruled}
    # A formula or a rule's variable that is the same as amount and as concentration is no species.
    units = counted | {
        name: unit
        for name, unit in structure.units.items()
        if not unit.amount == unit.concentration == 1 or name in structure.resized
    }
    places = {k: place for k, unit in units.items() if (place := _own_place(unit))}
    scales = [_amount_per_level(unit) for unit in counted.values()] or [1.0]
    if (
        isinstance(volume, float)
        and all(math.isclose(scale, scales[0], rel_tol=1e-14) for scale in scales)
        and all(name in places for name in (*counted, *structure.resized))
        and not any(place.size in places for place in places.values())
    ):
        return Amounts(places, scales[0], volume / scales[0])
    sizes = {name: times("volume", unit.relative_volume) for name, unit in units.items()}
    return Amounts({name: Place(size) for name, size in sizes.items()}, "volume", 1.0)


def times(factor: Expr, expr: Expr) -> Expr:
    """`factor * expr`, written as simply as it can be."""
    if isinstance(expr, Call) and expr.op == "/" and expr.args[1] == factor:
        return expr.args[0]
    return expr if factor == 1 else factor if expr == 1 else call("*", factor, expr)


def _own_place(unit: Unit) -> Place | None:
    match unit.amount, unit.concentration:
        case (str(size), 1.0) | (1.0, Call("/", (1.0, str(size)))) if size not in ("t", "volume"):
            return Place(size, is_amount=unit.amount == 1)
    return None


def _amount_per_level(unit: Unit) -> float:
    """NaN unless it is a plain number."""
    match unit.amount, unit.relative_volume:
        case float(amount), float(relative) if amount > 0 and relative > 0:
            return amount / relative
        case amount, Call("/", (top, float(bottom))) if top == amount:
            return bottom
    return 1.0 if unit.amount == unit.relative_volume else math.nan


class Ids:
    """Hands out distinct ids.

    Attributes:
        of: The id of each of the network's names: the name itself, where that is safe.
    """

    def __init__(self, names: Iterable[str]) -> None:
        names = list(names)
        self._taken = {name for name in names if _spelt(name) == name}
        self._uses: collections.Counter[str] = collections.Counter()
        self.of = {name: name if _spelt(name) == name else self.new(name) for name in names}

    def new(self, wanted: str) -> str:
        """An id like `wanted` that nothing else has."""
        stem = identifier = _spelt(wanted)
        while identifier in self._taken:
            self._uses[stem] += 1
            identifier = f"{stem}_{self._uses[stem] + 1}"
        self._taken.add(identifier)
        return identifier


def _spelt(name: str) -> str:
    letters = (c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    word = "".join(map(_letter, letters))
    if word.lower() in _MISREAD:
        return f"{word}_"
    return word if word.isidentifier() else f"_{word}"


def _letter(character: str) -> str:
    if character.isascii():
        return character if character.isalnum() else "_"
    if greek := re.fullmatch(r"GREEK (\w+) LETTER (\w+)", unicodedata.name(character, "")):
        word = greek[2].lower().replace("lamda", "lambda")
        return word.capitalize() if greek[1] == "CAPITAL" else word
    return f"u{ord(character):04x}"


class ExportedNames:
    """The network's names, and those that only its SBML needs.

    Attributes:
        own: The network's names.
        derived: What initial assignments set.
        formulas: What assignment rules set.
        derivatives: What rate rules set.
        compartments: The name of the compartment of each size.
    """

    def __init__(self, net: Network) -> None:
        structure, declared = net.structure, written_values(net)
        inputs = {k: _in_time(v) for k, v in declared.items() if isinstance(v, Input)}
        values = {k: v for k, v in declared.items() if not isinstance(v, Input)}
        self.layout = layout(structure, values["volume"])
        # The id of a reaction already stands for its rate.
        reactions = {reaction.name for reaction in structure.reactions}
        readouts = {k: v for k, v in structure.readouts.items() if k not in reactions}
        running = structure.running.keys() - structure.index
        following = {k: v for k, v in structure.derived.items() if k in running}
        self.formulas = in_order({**inputs, **following, **structure.formulas, **readouts})
        self.derived = {k: v for k, v in structure.derived.items() if k not in following}
        rules = (r for r in structure.reactions if r.role == "rate rule")
        self.derivatives = {r.products[0][0]: r.rate for r in rules if not callable(r.rate)}
        self.own = dict.fromkeys((*declared, *self.formulas))
        if self.layout.per_level != "volume" and not _reads_volume(structure):
            del self.own["volume"]  # the substance unit says it
        self.ids = Ids(self.own)

        self._structure = structure
        numbers = {k: np.float64(v) for k, v in values.items() if isinstance(v, float)}
        definitions = collections.ChainMap(self.derived, self.formulas)
        self._start = Scope([{"t": np.float64(0.0)}, numbers], definitions, xp=np)
        sizes = dict.fromkeys(place.size for place in self.layout.places.values())
        self.compartments = {
            size: size if isinstance(size, str) else self.add("compartment", size) for size in sizes
        }

    def add(self, wanted: str, expr: Expr) -> str:
        """The name of a new symbol that equals `expr` all along a run."""
        identifier = self.ids.new(wanted)
        name = f"#{identifier}"
        self.ids.of[name] = identifier
        (self.formulas if self._structure.changes(expr) else self.derived)[name] = expr
        return name

    def is_constant(self, name: str) -> bool:
        return not (name in self.formulas or self._structure.changes(name))

    def start_value(self, name: str) -> float:
        with np.errstate(all="ignore"):
            return float(self._start[name])

    def holds_before_start(self, condition: Expr) -> bool:
        """Whether `condition` is true an instant before t = 0."""
        fixed = self._structure.reads([condition]) & self.own.keys() - self.formulas.keys()
        with np.errstate(all="ignore"):
            values = {name: self._start[name] for name in fixed} | {"t": np.float64(JUST_BEFORE)}
            scope = Scope([values], self.formulas, xp=np)
            return bool(holds(condition, scope, np))


def _in_time(course: Input) -> Expr:
    """An input as a function of `t`."""
    ts, values = np.asarray(course.ts).tolist(), np.asarray(course.values).tolist()
    pieces: list[Expr] = [values[0], call("<", "t", ts[0])]
    for (start, end), (first, last) in zip(*map(itertools.pairwise, (ts, values)), strict=True):
        rise = call("*", (last - first) / (end - start), call("-", "t", start))
        is_flat = course.kind == "step" or first == last
        pieces += [first if is_flat else call("+", first, rise), call("<", "t", end)]
    return call("piecewise", *pieces, values[-1])


def _reads_volume(structure: Structure) -> bool:
    in_events = (expr for event in structure.events for expr in event.expressions)
    defined = (*structure.derived.values(), *structure.running.values())
    return "volume" in structure.reads([*structure.rates, *in_events, *defined])
