"""Hierarchical models, of the `comp` package, made into flat ones."""

import graphlib

import libsbml

from mesokin.errors import ModelError
from mesokin.formats.sbml.document import Element, describe, raise_first_error
from mesokin.formats.sbml.unsupported import unsupported

# Submodels of submodels can double a model at each level.
MAX_FLAT_ELEMENTS = 200_000
MAX_SUBMODELS = 2_000
MAX_LEVELS = 30


def flatten(document: Element) -> None:
    """Write out each submodel in place. Its element `x` gets the id `submodel__x`."""
    if (plugin := document.getPlugin("comp")) is None:
        return
    # This comes first, because libsbml would open whatever file the definition names.
    for external in plugin.getListOfExternalModelDefinitions():
        raise unsupported("submodels in other files", f"{describe(external)}: flatten it first")
    _check_size(document.getModel(), {m.getId(): m for m in plugin.getListOfModelDefinitions()})
    options = libsbml.ConversionProperties()
    options.addOption("flatten comp", True)
    # Faults in units or style are common, and have no bearing on the flat model.
    for check in ("UNITS_CONSISTENCY", "SBO_CONSISTENCY", "MODELING_PRACTICE"):
        document.setConsistencyChecksForConversion(getattr(libsbml, f"LIBSBML_CAT_{check}"), False)
    if document.convert(options) != libsbml.LIBSBML_OPERATION_SUCCESS:
        raise_first_error(document)
        raise ModelError("its submodels cannot be flattened")


def _check_size(main: Element, definitions: dict[str, Element]) -> None:
    models = definitions | {main.getId(): main}
    parts = {
        key: [sub.getModelRef() for sub in model.getPlugin("comp").getListOfSubmodels()]
        for key, model in models.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(parts).static_order())
    except graphlib.CycleError as error:
        raise ModelError(f"a model contains itself: {' -> '.join(error.args[1])}") from None
    elements, submodels, levels = {}, {}, {}
    for key in order:
        if key not in models:
            raise ModelError(f"a submodel refers to the model {key}, which is not in the file")
        own = models[key].getListOfAllElements().getSize()
        elements[key] = own + sum(elements[part] for part in parts[key])
        submodels[key] = sum(1 + submodels[part] for part in parts[key])
        levels[key] = max((1 + levels[part] for part in parts[key]), default=0)
        for count, most, what in (
            (levels[key], MAX_LEVELS, "levels of submodels"),
            (submodels[key], MAX_SUBMODELS, "submodels"),
            (elements[key], MAX_FLAT_ELEMENTS, "elements"),
        ):
            if parts[key] and count > most:
                raise ModelError(f"the model {key} flattens to more than {most:,} {what}")
