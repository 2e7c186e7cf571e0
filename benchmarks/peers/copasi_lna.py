"""COPASI's linear noise approximation, for a mass-action network or an SBML file."""

from collections.abc import Collection
from pathlib import Path

import basico
import COPASI
import libsbml
import numpy as np


class CopasiFailure(Exception):
    """COPASI computed no covariance."""


def from_network(net, leave_out: Collection[str]) -> COPASI.CDataModel:
    """A mesokin network whose rates are named constants, less the species that only pile up."""
    model = basico.new_model(name="benchmark")
    basico.add_compartment("cell", 1.0, model=model)
    for name, value in net.initial.items():
        if name not in leave_out:
            basico.add_species(name, "cell", float(value), model=model)
    for name, value in net.parameters.items():
        basico.add_parameter(name, float(value), model=model)
    for j, reaction in enumerate(net.reactions):
        left, right = (
            " + ".join(f"{count:g} * {name}" for name, count in side if name not in leave_out)
            for side in (reaction.reactants, reaction.products)
        )
        # COPASI's two mass-action laws name their constant differently.
        law, constant = ("Mass action", "k1") if left else ("Constant flux", "v")
        options = {"function": f"{law} (irreversible)", "mapping": {constant: reaction.rate}}
        basico.add_reaction(f"R{j}", f"{left} -> {right}", model=model, **options)
    return model


def from_sbml(path: Path, two_way: Collection[str] = ()) -> COPASI.CDataModel:
    """COPASI's own reading of the file, with reversible reactions split as its LNA requires.

    The reactions `two_way` are marked reversible first. Where a file fails to, COPASI takes the net
    rate for a propensity and loses nearly all of that reaction's noise.
    """
    document = libsbml.readSBMLFromFile(str(path))
    for name in two_way:
        document.getModel().getReaction(name).setReversible(True)
    model = basico.load_model_from_string(libsbml.writeSBMLToString(document))
    if not model.getModel().convert2NonReversible():
        raise CopasiFailure("cannot split the reversible reactions")
    return model


class Lna:
    """The LNA task of a model with compartments of size 1, at `volume` molecules per unit.

    It calls the task directly, since basico's `run_lna` spends most of its time on tables.
    """

    def __init__(self, document: COPASI.CDataModel, volume: float) -> None:
        self.document, self.model = document, document.getModel()
        self.model.compileIfNecessary()
        # The LNA's variance of counts is proportional to the molecules per unit, so the result
        # is rescaled exactly. Changing COPASI's own scale instead upsets its steady-state solver.
        self.scale = self.model.getQuantity2NumberFactor() * volume
        self.task = document.getTask("Linear Noise Approximation")
        self.task.initializeRaw(COPASI.CCopasiTask.NO_OUTPUT)
        self.method = self.task.getMethod()

    def parameter(self, name: str) -> COPASI.CDataObject:
        """The value of a global parameter or, failing that, of the first local one so named."""
        if shared := self.model.getModelValue(name):
            return shared.getInitialValueReference()
        found = (each.getParameters().getParameter(name) for each in self.model.getReactions())
        return next(filter(None, found)).getValueReference()

    def set(self, parameter: COPASI.CDataObject, value: float) -> None:
        owner = parameter.getObjectParent()
        if isinstance(owner, COPASI.CModelValue):
            owner.setInitialValue(value)
        else:
            owner.setDblValue(value)
        self.model.updateInitialValues(parameter)

    def solve(self) -> None:
        """Find the steady state from the initial values, and the covariance there."""
        self.task.processRaw(True)
        found = (COPASI.CSteadyStateMethod.found, COPASI.CSteadyStateMethod.foundEquilibrium)
        if self.method.getSteadyStateStatus() not in found:
            raise CopasiFailure("no steady state found")
        if self.method.getEigenValueStatus() != COPASI.CLNAMethod.allNeg:
            raise CopasiFailure("the steady state found is not stable")

    def variances(self) -> dict[str, float]:
        """The last solution in model units, by SBML id or else by name."""
        matrix = basico.get_lna_covariance_matrix(model=self.document)
        ids = {s.getObjectName(): s.getSBMLId() for s in self.model.getMetabolites()}
        values = np.diag(matrix) / self.scale
        return {ids[name] or name: value for name, value in zip(matrix.index, values, strict=True)}
