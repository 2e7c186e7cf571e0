"""The SBML constructs that a network cannot represent, refused by name."""

from collections.abc import Iterator

from mesokin.errors import ModelError
from mesokin.formats.sbml.document import Element, describe


def unsupported(construct: str, where: str) -> ModelError:
    """The error for a construct that the element `where` uses."""
    return ModelError(f"{construct} are not supported ({where})")


def refuse_unsupported(document: Element) -> None:
    """Raise for the first such construct that shows without reading any mathematics."""
    for construct, where in _constructs(document):
        raise unsupported(construct, where)


def species_references(reaction: Element) -> list[Element]:
    """The reactants and products of a reaction."""
    return [*reaction.getListOfReactants(), *reaction.getListOfProducts()]


def _constructs(document: Element) -> Iterator[tuple[str, str]]:
    if document.getLevel() < 2:
        yield "Level 1 files", "convert it to Level 2 or 3"
    for package in _required_packages(document):
        yield "SBML packages that change a model's meaning", f"package {package}"
    model = document.getModel()
    for rule in model.getListOfRules():
        if not rule.isAssignment():
            yield "rate rules" if rule.isRate() else "algebraic rules", describe(rule)
    for element in (model, *model.getListOfSpecies()):
        if element.isSetConversionFactor():
            yield "conversion factors", describe(element)
    for event in model.getListOfEvents():
        if event.isSetDelay() and event.getDelay().isSetMath():
            yield "event delays", describe(event)
        if event.isSetPriority() and event.getPriority().isSetMath():
            yield "event priorities", describe(event)
    setters = [*model.getListOfRules(), *model.getListOfInitialAssignments()]
    setters += [a for event in model.getListOfEvents() for a in event.getListOfEventAssignments()]
    assigned = {setter.getId() for setter in setters}
    for reaction in model.getListOfReactions():
        if reaction.isSetFast() and reaction.getFast():
            yield "fast reactions", describe(reaction)
        if not (reaction.isSetKineticLaw() and reaction.getKineticLaw().isSetMath()):
            yield "reactions without a kinetic law", describe(reaction)
        for reference in species_references(reaction):
            if reference.isSetStoichiometryMath() or reference.getId() in assigned:
                yield (
                    "computed stoichiometries",
                    f"{reference.getSpecies()} in {describe(reaction)}",
                )


def _required_packages(document: Element) -> list[str]:
    if document.getLevel() < 3:
        return []
    plugins = map(document.getPlugin, range(document.getNumPlugins()))
    names = [p.getPackageName() for p in plugins if document.getPackageRequired(p.getURI())]
    # libsbml treats the mathematics that Level 3 Version 2 added as a package.
    return [name for name in names if name != "l3v2extendedmath"]
