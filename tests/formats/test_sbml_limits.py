"""Hierarchical models, and input that must be refused before it does harm."""

import libsbml
import pytest

import mesokin as mk

COMP = "http://www.sbml.org/sbml/level3/version1/comp/version1"


def hierarchical(model):
    """The document's plugin, with the model so far as its definition `part`."""
    model.document.enablePackage(COMP, "comp", True)
    model.document.setPackageRequired("comp", True)
    plugin = model.document.getPlugin("comp")
    model.model.setId("part")
    plugin.addModelDefinition(libsbml.ModelDefinition(model.model))
    model.model = model.document.createModel("whole")
    return plugin


def include(container, name, definition):
    submodel = container.getPlugin("comp").createSubmodel()
    submodel.setId(name)
    submodel.setModelRef(definition)
    return submodel


def test_submodels_are_flattened_with_their_replacements_and_time_scales(model):
    model.species(A=2.0)
    model.parameters(k=3.0)
    model.reaction("A ->", "k * A")
    hierarchical(model)
    model.parameters(fast=7.0, minute=60.0)
    model.model.getParameter("minute").setConstant(True)
    include(model.model, "one", "part")
    include(model.model, "two", "part").setTimeConversionFactor("minute")
    replaced = model.model.getParameter("fast").getPlugin("comp").createReplacedElement()
    replaced.setSubmodelRef("one")
    replaced.setIdRef("k")
    net = model.load()
    assert net.species == ("one__A", "two__A")
    assert net.rates([2.0, 2.0]).tolist() == pytest.approx([14, 0.1])


def test_another_file_is_never_opened(model, tmp_path):
    model.species(A=2.0)
    (tmp_path / "other.xml").write_text(model.text.replace("<model", '<model id="part"'))
    external = hierarchical(model).createExternalModelDefinition()
    external.setId("outside")
    external.setSource(str(tmp_path / "other.xml"))
    include(model.model, "one", "outside")
    with pytest.raises(mk.ModelError, match=r"submodels in other files.*outside"):
        model.load()


@pytest.mark.parametrize(
    ("bottom", "message"),
    [("part", "more than 2,000 submodels"), ("level20", "contains itself"), ("lost", "lost")],
)
def test_submodels_cannot_multiply_without_end(model, bottom, message):
    model.species(A=2.0)
    plugin = hierarchical(model)
    for level in range(21):
        definition = plugin.createModelDefinition()
        definition.setId(f"level{level}")
        for side in ("left", "right"):
            include(definition, side, f"level{level - 1}" if level else bottom)
    include(model.model, "top", "level20")
    with pytest.raises(mk.ModelError, match=message):
        model.load()


def with_law(model, mathml):
    model.species(A=1.0)
    model.reaction("A ->", "12345")
    return model.text.replace('<cn type="integer"> 12345 </cn>', mathml)


@pytest.mark.parametrize(
    ("opening", "closing", "count", "message"),
    [
        ("<apply><sin/>", "</apply>", 300, "R1 is nested too deeply: the limit is 200"),
        ("<apply><sin/>", "</apply>", 100_000, r"line \d+: it is nested too deeply"),
        ("<apply><plus/>" + "<ci>A</ci>" * 4000, "</apply>", 30, "more than 10,000 operands"),
        ("<apply><rem/>", "<ci>A</ci></apply>", 40, "R1 expands to more than 100,000 terms"),
    ],
    ids=["deep", "deeper", "wide", "doubling"],
)
def test_mathematics_past_the_limits(model, load_text, opening, closing, count, message):
    text = with_law(model, opening * count + "<ci>A</ci>" + closing * count)
    with pytest.raises(mk.ModelError, match=message):
        load_text("model.xml", text)


def test_mathematics_at_the_limits(model, load_text):
    wide = "<apply><plus/>" + "<ci>A</ci>" * 9000 + "</apply>"
    text = with_law(model, "<apply><abs/>" * 190 + wide + "</apply>" * 190)
    assert [r.net_rate for r in load_text("model.xml", text).reactions] == [False]


def test_rules_and_functions_that_double_at_each_level_cost_nothing(model):
    model.species(A=1.0)
    model.function("f0", "lambda(x, x)")
    for i in range(1, 60):
        model.function(f"f{i}", f"lambda(x, f{i - 1}(f{i - 1}(x)))")
    model.parameters(**{f"a{i}": None for i in range(1500)})
    model.rule("a0", "f59(A)")
    for i in range(1, 1500):
        model.rule(f"a{i}", f"a{i - 1} * a{i - 1}")
    model.parameters(b=None)
    model.initially("b", "3 * a1499")
    model.reaction("A ->", "a1499 - A")
    assert model.load().structure.reads(["a1499"]) >= {"a0", "A"}


def test_an_entity_is_never_resolved(model, load_text, tmp_path):
    (tmp_path / "value.txt").write_text("7")
    head, _, body = with_law(model, "<cn>&value;</cn>").partition("\n")
    doctype = f'<!DOCTYPE sbml [<!ENTITY value SYSTEM "{(tmp_path / "value.txt").as_uri()}">]>'
    with pytest.raises(mk.ModelError, match="DOCTYPE"):
        load_text("model.xml", head + doctype + body)


def test_too_many_tags_or_characters(load_text, monkeypatch):
    with pytest.raises(mk.ModelError, match="10,000,000 XML tags"):
        load_text("model.xml", "<sbml>" + "<" * 10_000_000)
    monkeypatch.setattr("mesokin.network.limits.MAX_CHARACTERS", 1000)
    for name in ("model.xml", "model.crn"):
        with pytest.raises(mk.ModelError, match="too large: the limit is 1,000 characters"):
            load_text(name, " " * 1001)
