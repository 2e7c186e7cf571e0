"""The SBML constructs that a network cannot represent, refused by name."""

import re

from mesokin.errors import ModelError
from mesokin.formats.sbml.document import Element, describe

# libsbml treats the mathematics that Level 3 Version 2 added as a package.
# Of distrib, an uncertainty only describes a value, and a random draw is refused where it stands.
_PACKAGES = ("l3v2extendedmath", "comp", "distrib")
# bioscrape keeps this part of a rule's meaning in an annotation, which other tools ignore.
_NOT_ALWAYS = re.compile(r"BioscrapeRule\b.*rule_frequency=(?!repeat)", re.DOTALL)


def unsupported(construct: str, where: str) -> ModelError:
    """The error for a construct that the element `where` uses."""
    return ModelError(f"{construct} are not supported ({where})")


def refuse_other_languages(document: Element) -> None:
    """Raise for a level or a required package that we do not read."""
    if document.getLevel() < 2:
        raise unsupported("Level 1 files", "convert it to Level 2 or 3")
    for plugin in map(document.getPlugin, range(document.getNumPlugins())):
        name, required = plugin.getPackageName(), document.getPackageRequired(plugin.getURI())
        if document.getLevel() > 2 and required and name not in _PACKAGES:
            raise unsupported("SBML packages that change a model's meaning", f"package {name}")


def refuse_unsupported(model: Element) -> None:
    """Raise for the first construct of a flat model that shows without reading any mathematics."""
    for rule in model.getListOfRules():
        if rule.isAlgebraic() and rule.isSetMath():
            raise unsupported("algebraic rules", describe(rule))
        if _NOT_ALWAYS.search(rule.getAnnotationString()):
            raise unsupported("bioscrape's rules that hold only at some times", describe(rule))
    for reaction in model.getListOfReactions():
        if reaction.isSetFast() and reaction.getFast():
            raise unsupported("fast reactions", describe(reaction))
        if not (reaction.isSetKineticLaw() and reaction.getKineticLaw().isSetMath()):
            raise unsupported("reactions without a kinetic law", describe(reaction))
