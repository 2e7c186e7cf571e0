"""The delayed reactions that bioscrape keeps in annotations, which other tools ignore."""

import collections
import re
from collections.abc import Sequence

import libsbml

from mesokin.errors import ModelError
from mesokin.formats.sbml.document import Element, describe
from mesokin.formats.sbml.symbols import Symbols
from mesokin.formats.sbml.unsupported import unsupported
from mesokin.network.delayed_step import DelayedStep
from mesokin.network.expression import Expr, call
from mesokin.network.reaction import Reaction
from mesokin.network.text.syntax import NUMBER

# `products=P,P delay=tau`, or as Python prints it: `products=[P, P] parameters={delay:tau}`.
_KEY = re.compile(r"(\w+)['\"]?\s*[=:]")
_WORD = re.compile(rf"-?{NUMBER}|\w+")
_PARAMETERS = {"fixed": ("delay",), "gaussian": ("mean", "std"), "gamma": ("k", "theta")}
_HILL_LAWS = {
    "hillpositive": "{k} * ({s1} / {K})^{n} / (1 + ({s1} / {K})^{n})",
    "hillnegative": "{k} / (1 + ({s1} / {K})^{n})",
}
_HILL_LAWS |= {f"proportional{kind}": f"{{d}} * {law}" for kind, law in _HILL_LAWS.items()}


def _fields(reaction: Element, tag: str = "DelayType") -> dict[str, list[str]]:
    """The words after each key in one part of its annotation; nothing if there is no such part."""
    match = re.search(rf"<(?:\w+:)?{tag}\b[^>]*>([^<]*)", reaction.getAnnotationString(), re.I)
    _, *parts = _KEY.split(match[1] if match else "")
    fields = dict(zip(parts[::2], map(_WORD.findall, parts[1::2]), strict=True))
    return {} if [word.lower() for word in fields.get("type", ())] == ["none"] else fields


def count_as_bioscrape(model: Element) -> None:
    """In a model with delays, make values molecule counts and laws propensities.

    bioscrape means them so, whatever compartment and units it writes, and only it defines delays.
    """
    if not any(map(_fields, model.getListOfReactions())):
        return
    model.setExtentUnits("item")
    for species in model.getListOfSpecies():
        if species.isSetInitialConcentration():
            species.setInitialAmount(species.getInitialConcentration())
        species.setHasOnlySubstanceUnits(True)
        species.setSubstanceUnits("item")
    for reaction in model.getListOfReactions():
        _restore_hill_law(reaction)


def _restore_hill_law(reaction: Element) -> None:
    """bioscrape simulates the Hill function of its annotation, and writes another as the law."""
    fields = {key: " ".join(words) for key, words in _fields(reaction, "PropensityType").items()}
    if (law := _HILL_LAWS.get(fields.get("type", ""))) is None:
        return
    # A missing key leaves a formula that does not parse.
    math = libsbml.parseL3Formula(law.format_map(collections.defaultdict(str, fields)))
    if math is None:
        raise ModelError(
            f"the Hill function in the annotation of {describe(reaction)} is not whole"
        )
    reaction.getKineticLaw().setMath(math)


def read_delay(reaction: Element, symbols: Symbols) -> DelayedStep | None:
    if not (fields := _fields(reaction)):
        return None
    if (kind := " ".join(fields.get("type", ()))) not in _PARAMETERS:
        raise unsupported(f"bioscrape's delays of type {kind!r}", describe(reaction))

    def value(key: str) -> Expr:
        if len(words := fields.get(key, [])) != 1:
            raise ModelError(f"the {kind} delay of {describe(reaction)} needs one value for {key}")
        is_number = re.fullmatch(f"-?{NUMBER}", words[0])
        return float(words[0]) if is_number else symbols.name(words[0], reaction)

    def side(key: str) -> list[str]:
        names = [symbols.name(word, reaction) for word in fields.get(key, ())]
        for word in fields.get(key, ()):
            species = reaction.getModel().getSpecies(word)
            if species is None or species.getBoundaryCondition() or species.getConstant():
                raise ModelError(f"the delay of {describe(reaction)} cannot change {word}")
        return names

    after = _duration(kind, *map(value, _PARAMETERS[kind]))
    return DelayedStep(side("reactants"), side("products"), after=after)


def _duration(kind: str, first: Expr, second: Expr = 0.0) -> Expr:
    if kind == "gamma":
        return call("gamma", call("*", first, second), call("/", 1.0, call("sqrt", first)))
    return first if kind == "fixed" else call("normal", first, second)


def refuse_other_meanings(reactions: Sequence[Reaction]) -> None:
    """bioscrape starts one step a firing, and completes it whatever became of its reactants."""
    for reaction in reactions:
        if reaction.then is None:
            continue
        waiting = [name for name, _ in reaction.then.reactants]
        removed = any(other.change.get(name, 0.0) < 0 for other in reactions for name in waiting)
        if removed or reaction.steps_started[0] != 1:
            raise unsupported(
                "bioscrape's delayed reactants that are not just what their reaction makes, or "
                "that another reaction removes,",
                f"reaction {reaction.name}",
            )
