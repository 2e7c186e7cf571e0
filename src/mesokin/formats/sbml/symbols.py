"""What each id of a model is called in the network, and its mathematics in those names."""

import collections
import math
from collections.abc import Mapping

from mesokin.errors import ModelError
from mesokin.formats.names import network_names, unused_name
from mesokin.formats.sbml.document import Element, describe
from mesokin.formats.sbml.mathml import translate
from mesokin.formats.sbml.unsupported import species_references
from mesokin.network.expression import Expr
from mesokin.network.syntax import RESERVED


class Symbols:
    """The names of a model.

    Attributes:
        names: The name of each compartment, species, parameter and reaction, by id.
        local_values: The value of each local parameter, by its name in the network.
    """

    def __init__(self, model: Element) -> None:
        reactions = list(model.getListOfReactions())
        elements = [*model.getListOfCompartments(), *model.getListOfSpecies()]
        elements += [*model.getListOfParameters(), *reactions]
        ids = collections.Counter(element.getId() for element in elements)
        if repeated := [key for key, count in ids.items() if count > 1]:
            raise ModelError(f"the id {repeated[0]} is used for more than one element")
        self.names = network_names(ids)
        self._locals, self.local_values = _name_local_parameters(reactions, self.names)
        self._functions = {f.getId(): f for f in model.getListOfFunctionDefinitions()}
        references = (r for reaction in reactions for r in species_references(reaction))
        stoichiometries = {r.getId(): r.getStoichiometry() for r in references if r.isSetId()}
        self._symbols: dict[str, Expr] = stoichiometries | self.names

    def name(self, identifier: str, user: Element) -> str:
        """The name of an id that the element `user` refers to."""
        if identifier not in self.names:
            raise ModelError(f"{describe(user)} refers to {identifier}, which is not in the model")
        return self.names[identifier]

    def math(self, element: Element, owner: Element | None = None) -> Expr:
        """The mathematics of an element. Messages name `owner` in its place, if there is one."""
        where = describe(element if owner is None else owner)
        return translate(element.getMath(), self._symbols, self._functions, where)

    def law(self, reaction: Element) -> Expr:
        """The kinetic law of a reaction, in which local parameters hide global ids."""
        symbols = collections.ChainMap(self._locals[reaction.getId()], self._symbols)
        node = reaction.getKineticLaw().getMath()
        return translate(node, symbols, self._functions, describe(reaction))


def _name_local_parameters(
    reactions: list[Element], names: Mapping[str, str]
) -> tuple[dict[str, dict[str, Expr]], dict[str, float]]:
    """A local parameter keeps its id if nothing else has it, and else gets its reaction's too."""
    pairs = [(r, p) for r in reactions for p in _local_parameters(r.getKineticLaw())]
    uses = collections.Counter([*names.values(), *(p.getId() for _, p in pairs)])
    taken = set(uses)
    scopes: dict[str, dict[str, Expr]] = {reaction.getId(): {} for reaction in reactions}
    values = {}
    for reaction, parameter in pairs:
        key = parameter.getId()
        wanted = f"{reaction.getId()}_{key}" if uses[key] > 1 else key
        name = key if uses[key] == 1 and key not in RESERVED else unused_name(wanted, taken)
        taken.add(name)
        scopes[reaction.getId()][key] = name
        values[name] = parameter.getValue() if parameter.isSetValue() else math.nan
    return scopes, values


def _local_parameters(law: Element) -> Element:
    return law.getListOfLocalParameters() if law.getLevel() > 2 else law.getListOfParameters()
