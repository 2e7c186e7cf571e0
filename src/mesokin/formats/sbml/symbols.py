"""What each id of a model is called in the network, and its mathematics in those names."""

import collections
import math
from collections.abc import Mapping

from mesokin.errors import ModelError
from mesokin.formats.names import network_names
from mesokin.formats.sbml.document import Element, describe
from mesokin.formats.sbml.mathml import RATE_OF, Translator
from mesokin.network.expression import Call, Expr
from mesokin.network.text.syntax import RESERVED, unused_name


def species_references(reaction: Element) -> list[Element]:
    """The reactants and products of a reaction."""
    return [*reaction.getListOfReactants(), *reaction.getListOfProducts()]


def stoichiometry(reference: Element) -> float | None:
    """The number that a species reference states, if it states one."""
    count = reference.getStoichiometry() / reference.getDenominator()
    return None if math.isnan(count) else count


class Symbols:
    """The names of a model.

    Attributes:
        names: The name of each compartment, species, parameter, reaction and stoichiometry, by id.
        local_values: The value of each local parameter, by its name in the network.
        references: The species references whose stoichiometry has an id, by name.
        rates: For each name whose `rateOf` has been read so far, the name of that rate.
    """

    def __init__(self, model: Element) -> None:
        reactions = list(model.getListOfReactions())
        references = [r for reaction in reactions for r in species_references(reaction)]
        references = [r for r in references if r.isSetId() and model.getLevel() > 2]
        elements = [*model.getListOfCompartments(), *model.getListOfSpecies()]
        elements += [*model.getListOfParameters(), *reactions, *references]
        ids = collections.Counter(element.getId() for element in elements)
        if repeated := [key for key, count in ids.items() if count > 1]:
            raise ModelError(f"the id {repeated[0]} is used for more than one element")
        self.names = network_names(ids)
        self.references = {self.names[r.getId()]: r for r in references}
        self._locals, self.local_values = _name_local_parameters(reactions, self.names)
        self.rates: dict[str, str] = {}
        self._taken = {*self.names.values(), *self.local_values}
        self._translator = Translator(model)

    def name(self, identifier: str, user: Element) -> str:
        """The name of an id that the element `user` refers to."""
        if identifier not in self.names:
            raise ModelError(f"{describe(user)} refers to {identifier}, which is not in the model")
        return self.names[identifier]

    def math(self, element: Element, owner: Element | None = None) -> Expr:
        """The mathematics of an element. Messages name `owner` in its place, if there is one."""
        return self._translate(element, self.names, element if owner is None else owner)

    def law(self, reaction: Element) -> Expr:
        """The kinetic law of a reaction, in which local parameters hide global ids."""
        names = collections.ChainMap(self._locals[reaction.getId()], self.names)
        return self._translate(reaction.getKineticLaw(), names, reaction)

    def _translate(self, element: Element, names: Mapping[str, str], owner: Element) -> Expr:
        where = describe(owner)
        return self._name_rates(self._translator.translate(element.getMath(), names, where), where)

    def _name_rates(self, expr: Expr, where: str) -> Expr:
        if not isinstance(expr, Call):
            return expr
        if expr.op != RATE_OF:
            return Call(expr.op, tuple([self._name_rates(arg, where) for arg in expr.args]))
        if not isinstance(target := expr.args[0], str) or target == "t":
            raise ModelError(f"{where} applies rateOf to something other than an id")
        if target not in self.rates:
            self.rates[target] = unused_name(f"rate_of_{target}", self._taken)
            self._taken.add(self.rates[target])
        return self.rates[target]


def _name_local_parameters(
    reactions: list[Element], names: Mapping[str, str]
) -> tuple[dict[str, dict[str, str]], dict[str, float | None]]:
    """A local parameter keeps its id if nothing else has it, and else gets its reaction's too."""
    pairs = [(r, p) for r in reactions for p in _local_parameters(r.getKineticLaw())]
    uses = collections.Counter([*names.values(), *(p.getId() for _, p in pairs)])
    taken = set(uses)
    scopes: dict[str, dict[str, str]] = {reaction.getId(): {} for reaction in reactions}
    values = {}
    for reaction, parameter in pairs:
        key = parameter.getId()
        wanted = f"{reaction.getId()}_{key}" if uses[key] > 1 else key
        name = key if uses[key] == 1 and key not in RESERVED else unused_name(wanted, taken)
        taken.add(name)
        scopes[reaction.getId()][key] = name
        values[name] = parameter.getValue() if parameter.isSetValue() else None
    return scopes, values


def _local_parameters(law: Element) -> Element:
    return law.getListOfLocalParameters() if law.getLevel() > 2 else law.getListOfParameters()
