"""The SBML model of a problem, with the parameters that its tables add."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mesokin.errors import ModelError, unknown_name
from mesokin.formats.petab.conditions import Protocol, all_changes
from mesokin.formats.petab.files import Files, read_text
from mesokin.formats.petab.formulas import name_of
from mesokin.formats.petab.parameters import Parameter
from mesokin.network.expression import evaluate, names_in
from mesokin.network.network import Network
from mesokin.network.text.syntax import RESERVED


def read_network(
    files: Files,
    parameters: Mapping[str, Parameter],
    experiments: Mapping[str, Protocol],
    observed: set[str],
) -> Network:
    """At the nominal values. `observed` holds the names that the observables read."""
    # libsbml takes most of a second to import, which only its users should pay.
    from mesokin.formats.sbml.model import flat_document, network_of

    for row in files.tables["mapping"]:
        if row.text("modelEntityId", "") not in ("", row.text("petabEntityId")):
            raise row.fault("other names for a model's ids are not supported: use the SBML id")
    try:
        document = flat_document(read_text(files.model))
    except ModelError as error:
        raise ModelError(f"{files.model}: {error}") from None
    # The reader judges the signs of rates by the values in the model, so those come first.
    for name, value in _values(document.getModel(), parameters, experiments, observed).items():
        _set(document.getModel(), name, value)
    try:
        net = network_of(document)
    except ModelError as error:
        raise ModelError(f"{files.model}: {error}") from None
    _check_changes(net, parameters, experiments)
    return net


def _values(
    model: Any,
    parameters: Mapping[str, Parameter],
    experiments: Mapping[str, Protocol],
    observed: set[str],
) -> dict[str, float]:
    """Of the parameters that the network is to have from the tables."""
    own = {name_of(x.getId()): x for x in model.getListOfParameters()}
    others = (*model.getListOfSpecies(), *model.getListOfCompartments())
    taken = {name_of(x.getId()) for x in others}
    ruled = {name_of(rule.getVariable()) for rule in model.getListOfRules()}
    laws = filter(None, (reaction.getKineticLaw() for reaction in model.getListOfReactions()))
    # A local parameter gets another name if a global one has its id.
    local = {law.getParameter(i).getId() for law in laws for i in range(law.getNumParameters())}
    read = {name for _, change in all_changes(experiments) for name in names_in(change.value)}
    for name in parameters.keys() & (taken | ruled):
        cause = "a rule sets it" if name in ruled else "it is no parameter of the model"
        raise parameters[name].row.fault(f"{name} cannot be in the parameter table: {cause}")
    nominal = {name: parameter.nominal for name, parameter in parameters.items()}
    values = {k: x for k, x in nominal.items() if k in own or k in local or k in read}

    firsts = {label: next(iter(protocol.values())) for label, protocol in experiments.items()}
    derived = {name_of(x.getSymbol()) for x in model.getListOfInitialAssignments()}
    for name, change in dict(all_changes(experiments)).items():
        if name in taken | ruled | derived | parameters.keys():
            continue
        if name not in own and name not in observed:
            raise change.row.fault(unknown_name(name, (*own, *taken), "species or parameter"))
        lacking = [label for label, changes in firsts.items() if name not in changes]
        if lacking and not (name in own and own[name].isSetValue()):
            raise change.row.fault(f"{name} has no value at the start of {lacking[0]!r}")
        if not lacking:  # The model's own value is then never used, and may make no sense.
            expr = next(iter(firsts.values()))[name].value
            known = nominal.keys() >= {*names_in(expr)}
            values[name] = float(evaluate(expr, nominal, np)) if known else 1.0
    return values


def _set(model: Any, name: str, value: float) -> None:
    identifier = name[:-1] if name[:-1] in RESERVED and name.endswith("_") else name
    if (parameter := model.getParameter(identifier)) is None:
        parameter = model.createParameter()
        parameter.setId(identifier)
        parameter.setConstant(True)
    parameter.setValue(value)
    model.removeInitialAssignment(identifier)


def _check_changes(
    net: Network, parameters: Mapping[str, Parameter], experiments: Mapping[str, Protocol]
) -> None:
    structure = net.structure
    known = {*structure.species, *structure.constants, *structure.running, "t"}
    for name, (row, value) in all_changes(experiments):
        if name in parameters:
            raise row.fault(f"{name} is in the parameter table, so no condition can set it")
        if name in structure.running and name not in structure.index:
            raise row.fault(f"a rule sets {name}, so no condition can")
        if isinstance(value, float) and not math.isfinite(value):
            raise row.fault(f"{name} must be finite, not {value}")
        for unknown in {*names_in(value)} - known:
            raise row.fault(unknown_name(unknown, (*known, *parameters)))
