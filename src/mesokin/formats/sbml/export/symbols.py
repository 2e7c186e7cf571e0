"""Everything that has a value in the SBML of a network, and how it gets that value."""

import collections
import itertools

import numpy as np

from mesokin.formats.crn import written_values
from mesokin.formats.sbml.export.ids import Ids
from mesokin.formats.sbml.export.layout import layout
from mesokin.network.expression import Expr, call, holds
from mesokin.network.input import Input
from mesokin.network.network import Network
from mesokin.network.scope import Scope
from mesokin.network.structure import Structure, in_order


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
            values = {name: self._start[name] for name in fixed} | {"t": np.float64(-1e-300)}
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
