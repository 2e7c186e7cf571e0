"""A scheme as SBML, for the tools that read it."""

from collections import Counter

import libsbml

from peers.interface import Scheme, Step


def sbml_text(scheme: Scheme, falling: bool) -> str:
    """The model in molecule counts. The law of 2 A is k·A·(A-1) if `falling`, or else k·A·A."""
    document = libsbml.SBMLDocument(2, 4)
    model = document.createModel()
    _count_in_molecules(model)
    cell = model.createCompartment()
    cell.setId("cell")
    cell.setSize(1)
    for name, count in scheme.initial.items():
        species = model.createSpecies()
        species.setId(name)
        species.setCompartment("cell")
        species.setInitialAmount(count)
        # Amounts spare a division by the volume in every rate law.
        species.setHasOnlySubstanceUnits(falling)
    for j, step in enumerate(scheme.steps):
        _add_reaction(model, j, step, falling)
    return libsbml.writeSBMLToString(document)


def _count_in_molecules(model: libsbml.Model) -> None:
    definition = model.createUnitDefinition()
    definition.setId("substance")
    definition.createUnit().setKind(libsbml.UNIT_KIND_ITEM)


def _add_reaction(model: libsbml.Model, j: int, step: Step, falling: bool) -> None:
    reaction = model.createReaction()
    reaction.setId(f"R{j}")
    reaction.setReversible(False)
    sides = {reaction.createReactant: step.reactants, reaction.createProduct: step.products}
    for create, side in sides.items():
        for name, count in Counter(side).items():
            reference = create()
            reference.setSpecies(name)
            reference.setStoichiometry(count)
    law = reaction.createKineticLaw()
    constant = law.createParameter()
    constant.setId("k")
    constant.setValue(step.constant)
    factors = [
        f"({name} - {i})" if falling and i else name
        for name, count in Counter(step.reactants).items()
        for i in range(count)
    ]
    law.setMath(libsbml.parseL3Formula(" * ".join([*([] if falling else ["cell"]), "k", *factors])))
