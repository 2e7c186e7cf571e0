import libsbml
import pytest

import mesokin as mk


class Model:
    """A small SBML model, written with libsbml. It starts with a compartment `cell`."""

    def __init__(self, path, level=3, size=1.0):
        self.path = path
        self.document = libsbml.SBMLDocument(level, {2: 4, 3: 2}[level])
        self.model = self.document.createModel()
        self.compartment("cell", size)

    def compartment(self, name, size):
        compartment = self.model.createCompartment()
        compartment.setId(name)
        compartment.setConstant(True)
        if size is not None:
            compartment.setSize(size)
        return compartment

    def species(self, *, inside="cell", amounts=False, boundary=False, **initial):
        for name, value in initial.items():
            species = self.model.createSpecies()
            species.setId(name)
            species.setCompartment(inside)
            species.setHasOnlySubstanceUnits(amounts)
            species.setBoundaryCondition(boundary)
            species.setConstant(False)
            if value is not None:
                (species.setInitialAmount if amounts else species.setInitialConcentration)(value)
        return species

    def parameters(self, **values):
        for name, value in values.items():
            parameter = self.model.createParameter()
            parameter.setId(name)
            parameter.setConstant(False)
            if value is not None:
                parameter.setValue(value)

    def reaction(self, equation, law, *, reversible=False, **local):
        reaction = self.model.createReaction()
        reaction.setId(f"R{self.model.getNumReactions()}")
        reaction.setReversible(reversible)
        creators = reaction.createReactant, reaction.createProduct
        for side, create in zip(equation.split("->"), creators, strict=True):
            for term in filter(None, map(str.split, side.split("+"))):
                reference = create()
                reference.setSpecies(term[-1])
                reference.setStoichiometry(float(term[0]) if len(term) == 2 else 1.0)
                reference.setConstant(True)
        kinetics = with_math(reaction.createKineticLaw(), law)
        for name, value in local.items():
            level_3 = self.document.getLevel() == 3
            parameter = kinetics.createLocalParameter() if level_3 else kinetics.createParameter()
            parameter.setId(name)
            parameter.setValue(value)
        return reaction

    def function(self, name, formula):
        with_math(self.model.createFunctionDefinition(), formula).setId(name)

    def rule(self, name, formula, kind="Assignment"):
        with_math(getattr(self.model, f"create{kind}Rule")(), formula).setVariable(name)

    def initially(self, name, formula):
        with_math(self.model.createInitialAssignment(), formula).setSymbol(name)

    def event(self, condition, *, held=True, delay=None, priority=None, **assignments):
        event = self.model.createEvent()
        event.setId(f"E{self.model.getNumEvents()}")
        event.setUseValuesFromTriggerTime(True)
        trigger = with_math(event.createTrigger(), condition)
        trigger.setInitialValue(held)
        trigger.setPersistent(True)
        if delay:
            with_math(event.createDelay(), delay)
        if priority:
            with_math(event.createPriority(), priority)
        for name, formula in assignments.items():
            with_math(event.createEventAssignment(), formula).setVariable(name)

    def unit(self, name, kind, scale=0):
        definition = self.model.createUnitDefinition()
        definition.setId(name)
        unit = definition.createUnit()
        unit.setKind(libsbml.UnitKind_forName(kind))
        unit.setScale(scale)
        unit.setExponent(1)
        unit.setMultiplier(1)
        return definition

    @property
    def text(self):
        return libsbml.writeSBMLToString(self.document)

    def load(self, **options):
        self.path.write_text(self.text, encoding="utf-8")
        return mk.load(self.path, **options)


def with_math(element, formula):
    math = libsbml.parseL3Formula(formula)
    assert element.setMath(math) == libsbml.LIBSBML_OPERATION_SUCCESS
    return element


@pytest.fixture
def new_model(tmp_path):
    return lambda **options: Model(tmp_path / "model.xml", **options)


@pytest.fixture
def model(new_model):
    return new_model()


@pytest.fixture
def load_text(tmp_path):
    def load(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return mk.load(path, **options)

    return load
