"""A network as LaTeX: its reactions, rate equations, formulas, events and values."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

from mesokin.network.declare import Value
from mesokin.network.division import Division
from mesokin.network.draws import by_means, is_draw
from mesokin.network.event import Event
from mesokin.network.expression import Call, Expr, call, walk
from mesokin.network.input import Input
from mesokin.network.reaction import Reaction, reversible_pairs
from mesokin.network.sides import Bursts, Side
from mesokin.network.structure import Structure, Unit

_MOST_SYMBOLS = 100

# How tightly an operator binds.
_NOT, _SUM, PRODUCT, _POWER = 3, 5, 6, 8
_RELATIONS = {"<": "<", "<=": r"\le", ">": ">", ">=": r"\ge", "==": "=", "!=": r"\ne"}
_INFIX = {
    "or": (r"\lor", 1),
    "xor": (r"\oplus", 1),
    "and": (r"\land", 2),
    **{op: (symbol, 4) for op, symbol in _RELATIONS.items()},
    "+": ("+", _SUM),
    "-": ("-", _SUM),
    "*": (r"\cdot", PRODUCT),
}
_AROUND = {
    "sqrt": r"\sqrt{%s}",
    "abs": r"\left| %s \right|",
    "floor": r"\left\lfloor %s \right\rfloor",
    "ceil": r"\left\lceil %s \right\rceil",
}
_FUNCTIONS = {"log": r"\ln", "log2": r"\log_2", "log10": r"\log_{10}"}

_MOST_ROWS = 20
_MOST_TERMS = 8
_MOST_VALUES = 40
_VALUES_PER_ROW = 4


def latex(expr: Expr, context: int = 0) -> str:
    """`expr`, in brackets if it binds looser than `context`, or dots if it is too long to read."""
    if any(True for _ in itertools.islice(walk(expr), _MOST_SYMBOLS, None)):
        return r"(\cdots)"
    text, level = _typeset(expr)
    return rf"\left( {text} \right)" if level < context else text


def _typeset(expr: Expr) -> tuple[str, float]:
    """The text, and how tightly it binds."""
    match expr:
        case str():
            return _name(expr), math.inf
        case Call(op, (first, *rest)) if op in _INFIX:
            symbol, level = _INFIX[op]
            parts = [latex(first, level + (level < _SUM)), *(latex(x, level + 1) for x in rest)]
            return f" {symbol} ".join(parts), level
        case Call("/", (top, bottom)):
            return rf"\frac{{{latex(top)}}}{{{latex(bottom)}}}", _POWER
        case Call("^", (base, exponent)):
            return f"{{{latex(base, _POWER + 1)}}}^{{{latex(exponent)}}}", _POWER
        case Call("neg", (argument,)):
            return f"-{latex(argument, PRODUCT)}", _SUM
        case Call("not", (argument,)):
            return rf"\lnot {latex(argument, _POWER)}", _NOT
        case Call("piecewise", args):
            pairs = zip(args[:-1:2], args[1::2], strict=True)
            rows = [rf"{latex(x)} & \text{{if }} {latex(test)}" for x, test in pairs]
            cases = r" \\ ".join([*rows, rf"{latex(args[-1])} & \text{{otherwise}}"])
            return rf"\begin{{cases}} {cases} \end{{cases}}", _SUM
        case Call(op, (argument,)) if op in _AROUND:
            return _AROUND[op] % latex(argument), math.inf
        case Call(op, args):
            function = _FUNCTIONS.get(op, rf"\operatorname{{{op}}}")
            return rf"{function}\left( {', '.join(map(latex, args))} \right)", math.inf
    return _number(expr)


def _name(name: str) -> str:
    """`k_on` gets a subscript. Of the characters in a name, only `_` means anything to LaTeX."""
    stem, _, subscript = name.partition("_")
    if stem and subscript:
        return f"{_word(stem)}_{{{_word(subscript)}}}"
    return _word(name)


def _word(word: str) -> str:
    escaped = word.replace("_", r"\_")
    return escaped if len(word) == 1 else rf"\mathrm{{{escaped}}}"


def _number(value: float) -> tuple[str, float]:
    text = f"{value:.6g}".replace("inf", r"\infty").replace("nan", r"\text{NaN}")
    if math.isfinite(value) and "e" in text:
        mantissa, exponent = text.split("e")
        return rf"{mantissa} \times 10^{{{int(exponent)}}}", _SUM if value < 0 else PRODUCT
    return text, _SUM if value < 0 else math.inf


def typeset(structure: Structure, given: Mapping[str, Value]) -> str:
    """Display mathematics for a notebook, with the values as they were `given`."""
    changed = {name for reaction in structure.reactions for name in reaction.changed}
    # What a delayed step changes has no equation in the present state alone.
    changed -= {k for x in structure.steps.values() for k in (*x.change, *dict(x.bursts))}
    formulas = (f"{latex(k)} &:= {latex(v)}" for k, v in structure.stated_formulas.items())
    blocks = (
        _abridged(_reactions(structure), _MOST_ROWS),
        _abridged((_equation(k, structure) for k in structure.species if k in changed), _MOST_ROWS),
        _abridged(formulas, _MOST_ROWS),
        _abridged(map(_event, structure.events), _MOST_ROWS),
        _values(structure, given),
    )
    rows = [" \\\\\n".join(block) for block in blocks if block]
    size = f"{len(structure.species):,} species, {len(structure.reactions):,} reactions"
    body = " \\\\[1em]\n".join([rf"&\text{{{size}}}", *rows])
    return f"$$\\begin{{aligned}}\n{body}\n\\end{{aligned}}$$"


def _abridged(parts: Iterable[str], most: int, rest: str = r"&\;\;\vdots") -> list[str]:
    shown = list(itertools.islice(parts, most + 1))
    return shown if len(shown) <= most else [*shown[:most], rest]


def _reactions(structure: Structure) -> Iterator[str]:
    """A mass-action reaction bears its constant. A whole law gets a symbol for the equations."""
    j = 0
    for reaction, back in reversible_pairs(structure.reactions):
        left, right = _side(reaction.reactants), _side(reaction.products, reaction.bursts)
        if back:
            arrow = rf"\overset{{{_rate(reaction)}}}{{\rightleftharpoons}}"
            yield rf"{left} &\underset{{{_rate(back)}}}{{{arrow}}} {right}"
        elif reaction.mass_action:
            yield rf"{left} &\xrightarrow{{{_rate(reaction)}}} {right}"
        elif reaction.role != "rate rule":
            yield rf"{left} &\Longrightarrow {right}, \quad {_flux(j)} = {_rate(reaction)}"
        if step := reaction.then:
            left, right = _side(step.reactants), _side(step.products, step.bursts)
            after = rf"\text{{ after }} {latex(step.after)}"
            yield rf"\text{{then }} {left} &\longrightarrow {right} {after}"
        j += 2 if back else 1


def _side(side: Side, bursts: Bursts = ()) -> str:
    counts = (*side, *bursts)
    terms = (latex(k) if n == 1 else rf"{latex(n, PRODUCT)}\,{latex(k)}" for k, n in counts)
    return " + ".join(_abridged(terms, _MOST_TERMS, r"\cdots")) or r"\emptyset"


def _rate(reaction: Reaction, context: int = 0) -> str:
    return r"\text{function}" if callable(reaction.rate) else latex(reaction.rate, context)


def _flux(j: int) -> str:
    return rf"\mathcal{{V}}_{{{j + 1}}}"


def _equation(name: str, structure: Structure) -> str:
    size = structure.units.get(name, Unit()).relative_volume
    level = name if size == 1 or name in structure.ruled else call("*", size, name)
    terms = (
        _term(count, reaction, j)
        for j, reaction in enumerate(structure.reactions)
        for species, count in (*reaction.change.items(), *reaction.bursts)
        if species == name
    )
    total = " ".join(_abridged(terms, _MOST_TERMS, r"+ \cdots")).removeprefix("+ ")
    return rf"\frac{{\mathrm{{d}}}}{{\mathrm{{d}}t}} {latex(level, PRODUCT + 1)} &= {total}"


def _term(count: Expr, reaction: Reaction, j: int) -> str:
    if reaction.role == "rate rule":
        return _rate(reaction)
    negative = isinstance(count, float) and count < 0
    size = abs(count) if isinstance(count, float) else by_means(count)
    factors = [] if size == 1 else [latex(size, PRODUCT)]
    if reaction.mass_action:
        powers = (latex(k if n == 1 else call("^", k, n)) for k, n in reaction.reactants)
        factors += [_rate(reaction, PRODUCT), *powers]
    else:
        factors.append(_flux(j))
    return f"{'-' if negative else '+'} " + r" \cdot ".join(factors)


def _event(event: Event) -> str:
    stated = event.stated if isinstance(event, Division) else event.assignments
    changes = (rf"{latex(k)} \leftarrow {latex(v)}" for k, v in stated)
    delay = "" if event.delay is None else rf"\text{{, after }} {latex(event.delay)}"
    done = r",\; ".join(_abridged(changes, _MOST_TERMS, r"\ldots"))
    if isinstance(event, Division):
        word, cause = ("when", event.condition) if event.after is None else ("after", event.after)
        return rf"\text{{divide {word} }} &{latex(cause)}" + (done and rf" : \quad {done}")
    return rf"\text{{when }} &{latex(event.condition)}{delay} : \quad {done}"


def _values(structure: Structure, given: Mapping[str, Value]) -> list[str]:
    def shown(name: str, value: Value) -> str:
        if isinstance(value, Input):
            return rf"{latex(name)} = \text{{{value.kind} input}}"
        if name == "volume" and structure.uncounted:
            return rf"{latex(name)} = \text{{?}}"
        expr: Expr = value if isinstance(value, str | Call) else float(value)  # pyright: ignore[reportArgumentType]
        sign = r"\sim" if is_draw(expr) else "="
        return f"{latex(name)}{'(0)' if name in structure.index else ''} {sign} {latex(expr)}"

    values = (shown(k, v) for k, v in given.items() if k not in structure.index or v != 0)
    cells = _abridged(values, _MOST_VALUES, r"\ldots")
    rows = range(0, len(cells), _VALUES_PER_ROW)
    return ["&" + r",\quad ".join(cells[i : i + _VALUES_PER_ROW]) for i in rows]
