"""SBML as other tools write it, outside or beside the specification."""

import pytest

import mesokin as mk

PACKAGE = 'xmlns:{0}="http://www.sbml.org/sbml/level3/version1/{0}/version{1}" {0}:required="{2}"'
BIOSCRAPE = "<annotation><BioscrapeAnnotation>{}</BioscrapeAnnotation></annotation>"


@pytest.fixture
def decay(model):
    model.species(A=8.0)
    model.parameters(k=2.0)
    model.reaction("A ->", "k * A")
    return model


@pytest.mark.parametrize(
    "edits",
    [
        {'level="3"': f'level="3" {PACKAGE.format("fbc", 2, "false")}'},
        {'level="3"': f'level="3" {PACKAGE.format("fbc", 1, "true")}'},
        {'level="3"': f'level="3" {PACKAGE.format("arrays", 1, "true")}'},
        {'level="3"': f'level="3" {PACKAGE.format("qual", 1, "true")}'},
        {
            'level="3"': f'level="3" {PACKAGE.format("fbc", 2, "false")}',
            '<species id="A"': '<species fbc:charge="1" id="A"',
        },
        {'level="3"': 'level="2"'},
        {'level="3" version="2"': 'level="2" version="4"'},
    ],
)
def test_declarations_that_change_nothing(decay, edits):
    text = decay.text
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    assert mk.loads(text, "sbml").rates([8]).tolist() == [16]


@pytest.mark.parametrize(("name", "value"), [("log2", 3), ("sqrt", 8**0.5), ("max", 8)])
def test_a_standard_function_that_is_called_by_name(decay, name, value):
    decay.parameters(y=None)
    decay.rule("y", "unknown(A)")
    assert mk.loads(decay.text.replace("unknown", name), "sbml")["y"] == pytest.approx(value)
    decay.function("unknown", "lambda(x, 7)")
    assert mk.loads(decay.text.replace("unknown", name), "sbml")["y"] == 7


@pytest.mark.parametrize(
    "delay",
    [
        "type=fixed reactants=[] products=[Rna] parameters={delay:lag}",
        "type=gamma reactants= products=Rna k=2 theta=3",
    ],
)
def test_a_delay_in_a_bioscrape_annotation_is_refused(decay, delay):
    def annotated(annotation):
        text = decay.text.replace("<listOfReactants>", annotation + "<listOfReactants>")
        return mk.loads(text, "sbml")

    with pytest.raises(mk.ModelError, match=r"bioscrape's delayed reactions.*R1"):
        annotated(BIOSCRAPE.format(f"<DelayType> {delay}</DelayType>"))
    plain = BIOSCRAPE.format("<PropensityType> type=massaction k=k</PropensityType>")
    assert len(annotated(plain).reactions) == 1


def test_a_bioscrape_rule_that_holds_only_at_the_start_is_refused(decay):
    def annotated(frequency):
        note = BIOSCRAPE.format(f"<BioscrapeRule> rule_frequency={frequency}</BioscrapeRule>")
        return mk.loads(decay.text.replace('variable="y">', f'variable="y">{note}'), "sbml")

    decay.parameters(y=None)
    decay.rule("y", "2 * A")
    assert annotated("repeated")["y"] == 16
    with pytest.raises(mk.ModelError, match="only at some times"):
        annotated("start")
