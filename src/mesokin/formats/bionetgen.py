"""BioNetGen `.net` files: the reaction networks that rule-based models expand to."""

import collections
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from jaxtyping import ArrayLike

from mesokin.errors import ModelError
from mesokin.formats.names import network_names
from mesokin.network.expression import Call, Expr, call
from mesokin.network.network import Network
from mesokin.network.reaction import Reaction
from mesokin.network.text.syntax import NAME, NUMBER, Macro, parse_expression, unused_name

T = TypeVar("T")

RULES_ONLY = (
    "a BNGL model holds rules, which BioNetGen must first expand to reactions: end it with "
    "generate_network({overwrite=>1}), run `bionetgen run -i model.bngl` (pip install bionetgen) "
    "or BNG2.pl on it, and load the .net file that this writes"
)

# The fields of a line in each block. The last field takes the rest of the line.
_LAYOUTS = {
    "parameters": ("index", "name", "value"),
    "species": ("index", "pattern", "initial value"),
    "reactions": ("index", "reactants", "products", "rate"),
    "groups": ("index", "name", "species"),
    "functions": ("index", "name", "formula"),
}
# These describe the rules that the network came from. Their effect is in the blocks above.
_DESCRIPTIVE = ("molecule types", "observables", "reaction rules", "reactions_text", "compartments")
# Options act when BioNetGen generates the network, so the rates already hold their effect.
_NO_EFFECT = re.compile(r"(begin|end) model|(substanceUnits|version|setOption|setModelName)\s*\(.*")
_NAMED_LAW = re.compile(r"(?:(?P<factor>\S+)\*)?(?P<law>Sat|MM|Hill) (?P<constants>[\w.].*)")
_TOKEN = re.compile(rf"{NUMBER}|(?P<name>{NAME})(?P<brackets>\s*\(\s*\))?|&&|\|\||!(?!=)")
_SPELLINGS = {"&&": " and ", "||": " or ", "!": " not ", "if": "piecewise", "time": "t"}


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


_SPELLINGS |= {"_pi": repr(math.pi), "_e": repr(math.e)}


class _Line(NamedTuple):
    line: int
    fields: list[str]


def read_net(text: str, volume: ArrayLike | None = None) -> Network:
    """The network of a `.net` file. Species i is called `Si`, and groups become formulas."""
    if re.search(r"^\s*begin reaction[ _]rules", text, re.M) and "begin reactions" not in text:
        raise ModelError(RULES_ONLY)
    blocks = _blocks(text)
    names = _declared_names(blocks, ("parameters", "functions"))
    groups = _declared_names(blocks, ("groups", "functions"))
    # A group may have a parameter's name. Functions then read the group, all else the parameter.
    for _, (_, name, _) in blocks["groups"]:
        if name in names:
            names[name] = unused_name(name, {*names.values(), *groups.values()})
    names, in_functions = groups | names, names | groups
    species = _species_names(blocks["species"], names)
    formulas: dict[str, Expr] = {}
    fixed = {species[i] for _, (i, pattern, _) in blocks["species"] if _is_fixed(pattern)}
    # Tens of thousands of reactions share a few dozen rates.
    expression = functools.cache(lambda text: _expression(text, names))

    def parameter(_: str, name: str, value: str) -> tuple[str, Expr]:
        return names[name], expression(value.removeprefix("="))

    def initial(index: str, _: str, value: str) -> tuple[str, Expr]:
        return species[index], expression(value)

    def group(_: str, name: str, members: str) -> tuple[str, Expr]:
        return groups[name], _weighted_sum(members, species)

    def function(_: str, name: str, formula: str) -> tuple[str, Expr]:
        return names[name.removesuffix("()")], _expression(formula.removeprefix("="), in_functions)

    def reaction(index: str, left: str, right: str, rate: str) -> Reaction:
        reactants, products = _side(left, species), _side(right, species)
        if fixed:
            # A fixed species comes out of a reaction as it went in.
            products = [name for name in products if name not in fixed]
            products += [name for name in reactants if name in fixed]
        if not (match := _NAMED_LAW.fullmatch(rate)):
            # The rate of A + A already has its factor 1/2, and our mass action adds none.
            return Reaction(reactants, products, expression(rate), name=f"R{index}")
        constants = [expression(constant) for constant in match["constants"].split()]
        law, mass_action = named_law(match["law"], constants, reactants)
        law = call("*", expression(match["factor"]), law) if match["factor"] else law
        if not mass_action:
            return Reaction(reactants, products, law=law, name=f"R{index}")
        # A rate constant may depend on its own reactants only through a formula.
        constant = unused_name(f"R{index}_rate", {*names.values(), *groups.values()})
        formulas[constant] = law
        return Reaction(reactants, products, constant, name=f"R{index}")

    formulas |= [*_read(blocks["groups"], group), *_read(blocks["functions"], function)]
    return Network(
        list(_read(blocks["reactions"], reaction)),
        dict(_read(blocks["parameters"], parameter)),
        dict(_read(blocks["species"], initial)),
        1.0 if volume is None else volume,
        species=species.values(),
        formulas=formulas,
    )


def _blocks(text: str) -> dict[str, list[_Line]]:
    blocks: dict[str, list[_Line]] = {name: [] for name in _LAYOUTS}
    current = None
    for number, raw in enumerate(text.splitlines(), start=1):
        line = " ".join(raw.partition("#")[0].split())
        if not line or (current is None and _NO_EFFECT.fullmatch(line)):
            continue
        if current is None:
            current = _opened_block(line, number)
        elif line == f"end {current}":
            current = None
        elif line.startswith(("begin ", "end ")):
            raise ModelError(f"line {number}: expected `end {current}`, not {line[:60]!r}")
        elif current in _LAYOUTS:
            blocks[current].append(_row(line, number, current))
    if current is not None:
        raise ModelError(f"`end {current}` is missing: is the file cut short?")
    for required in ("species", "reactions"):
        if not blocks[required]:
            raise ModelError(f"it lists no {required}: is it a whole BioNetGen network?")
    return blocks


def _opened_block(line: str, number: int) -> str:
    keyword, _, name = line.partition(" ")
    if keyword != "begin":
        raise ModelError(f"line {number}: expected `begin` and a block's name, not {line[:60]!r}")
    if name not in _LAYOUTS and name not in _DESCRIPTIVE:
        raise ModelError(f"line {number}: the block {name[:60]!r} is not supported")
    return name


def _row(line: str, number: int, block: str) -> _Line:
    layout = _LAYOUTS[block]
    fields = line.split(" ", len(layout) - 1)
    if block == "groups" and len(fields) == 2:
        fields.append("")  # an observable that matches no species
    if len(fields) != len(layout) or not fields[0].isdecimal():
        raise ModelError(f"line {number}: expected {', '.join(layout)}, not {line[:60]!r}")
    return _Line(number, fields)


def _read(rows: list[_Line], convert: Callable[..., T]) -> Iterator[T]:
    for line, fields in rows:
        try:
            yield convert(*fields)
        except ModelError as error:
            raise ModelError(f"line {line}: {error}") from None


def _declared_names(blocks: Mapping[str, list[_Line]], kinds: tuple[str, ...]) -> dict[str, str]:
    lines: dict[str, int] = {}
    for block in kinds:
        for line, (_, name, _) in blocks[block]:
            name = name.removesuffix("()") if block == "functions" else name
            if block == "functions" and "(" in name:
                raise ModelError(f"line {line}: function {name} has arguments: not supported")
            if lines.setdefault(name, line) != line:
                raise ModelError(f"line {line}: {name} is also defined on line {lines[name]}")
    return network_names(lines)


def _species_names(rows: list[_Line], names: Mapping[str, str]) -> dict[str, str]:
    lines: dict[str, int] = {}
    for line, (index, _, _) in rows:
        if lines.setdefault(index, line) != line:
            raise ModelError(f"line {line}: species {index} is also on line {lines[index]}")
    prefix = "S"
    while any(prefix + index in names for index in lines):
        prefix += "_"
    return {index: prefix + index for index in lines}


def _is_fixed(pattern: str) -> bool:
    # The mark stands first, or after the compartment as in `@cell::$A()`.
    return "$" in pattern


def _species(index: str, species: Mapping[str, str]) -> str:
    if index not in species:
        raise ModelError(f"there is no species with the index {index!r}")
    return species[index]


def _side(indices: str, species: Mapping[str, str]) -> list[str]:
    return [_species(index, species) for index in indices.split(",") if index != "0"]


def _weighted_sum(members: str, species: Mapping[str, str]) -> Expr:
    weights: dict[str, float] = collections.defaultdict(float)
    for member in filter(None, members.replace(" ", "").split(",")):
        weight, _, index = member.rpartition("*")
        if weight and not re.fullmatch(NUMBER, weight):
            raise ModelError(f"cannot read {member!r} as a weight times a species")
        weights[_species(index, species)] += float(weight or 1)
    terms = [name if weight == 1 else call("*", weight, name) for name, weight in weights.items()]
    return call("+", *terms) if terms else 0.0


def _expression(text: str, names: Mapping[str, str]) -> Expr:
    def respell(token: re.Match[str]) -> str:
        word = token["name"] or token[0]
        if word in names or word in _SPELLINGS:
            return names[word] if word in names else _SPELLINGS[word]
        if token["name"] and not text[token.end() :].lstrip().startswith("("):
            raise ModelError(f"{word} is not a parameter, a group or a function of this file")
        return token[0]

    return _reorder_conditionals(parse_expression(_TOKEN.sub(respell, text), FUNCTIONS))


def _reorder_conditionals(expr: Expr) -> Expr:
    """`if` takes its condition first, and `piecewise` takes it second."""
    if not isinstance(expr, Call):
        return expr
    args = [_reorder_conditionals(arg) for arg in expr.args]
    if expr.op == "piecewise":
        args[:2] = args[1], args[0]
    return call(expr.op, *args)
