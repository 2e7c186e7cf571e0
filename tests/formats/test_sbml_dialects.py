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


@pytest.fixture
def with_delay(new_model):
    """Transcription as bioscrape writes it: counts, in a compartment that its laws ignore."""
    model = new_model(size=1e-6)
    model.model.setSubstanceUnits("mole")
    model.species(G=2.0, N=0.0, M=0.0)
    model.parameters(k=3.0, lag=1.5)
    model.reaction("G -> G + N", "k * G")

    def load(delay, law="type=massaction k=k"):
        parts = f"<PropensityType> {law}</PropensityType><DelayType> {delay}</DelayType>"
        note = BIOSCRAPE.format(parts)
        return mk.loads(
            model.text.replace("<listOfReactants>", note + "<listOfReactants>", 1), "sbml"
        )

    load.model = model
    return load


@pytest.mark.parametrize(
    ("delay", "step"),
    [
        ("type=fixed reactants=N products=M delay=lag", "N -> M after lag"),
        ("type=fixed reactants=[] products=[M] parameters={delay:lag}", "0 -> M after lag"),
        (
            "type=gaussian reactants= products=M,M mean=lag std=0.1",
            "0 -> 2 M after normal(lag, 0.1)",
        ),
        (
            "type=gamma reactants=N products= k=4 theta=lag",
            "N -> 0 after gamma(4 * lag, 1 / sqrt(4))",
        ),
    ],
)
def test_a_delay_in_a_bioscrape_annotation_is_a_delayed_step(with_delay, delay, step):
    net = with_delay(delay)
    assert repr(net.reactions[0]) == f"G -> G + N, k, then {step}"
    assert (net.volume, net["G"], net.propensities({"G": 2}).tolist()) == (1, 2, [6])


@pytest.mark.parametrize(
    ("kind", "propensity"),
    [("hillnegative", 0.3), ("hillpositive", 2.7), ("proportionalhillnegative", 0.6)],
)
def test_a_hill_function_is_that_of_the_annotation(with_delay, kind, propensity):
    net = with_delay("type=fixed products=M delay=lag", f"type={kind} k=k K=lag n=2 s1=M d=G")
    assert net.propensities({"G": 2, "M": 4.5}).tolist() == pytest.approx([propensity])


def test_a_bioscrape_annotation_without_a_delay_changes_nothing(with_delay):
    assert with_delay("type=none").structure == with_delay.model.load().structure


@pytest.mark.parametrize(
    ("delay", "cause"),
    [
        ("type=weibull reactants= products=M k=1", "type 'weibull'.*R1"),
        ("type=fixed reactants= products=M", "R1 needs one value for delay"),
        ("type=fixed reactants= products=Q delay=lag", "refers to Q"),
        ("type=fixed reactants= products=k delay=lag", "cannot change k"),
        ("type=fixed reactants=G products=M delay=lag", "does not make it"),
        ("type=fixed reactants=N products=M delay=lag", "another reaction removes.*R1"),
    ],
)
def test_a_bioscrape_delay_that_we_would_read_otherwise_is_refused(with_delay, delay, cause):
    with_delay.model.reaction("N ->", "k * N")
    with pytest.raises(mk.ModelError, match=cause):
        with_delay(delay)


def test_a_bioscrape_rule_that_holds_only_at_the_start_is_refused(decay):
    def annotated(frequency):
        note = BIOSCRAPE.format(f"<BioscrapeRule> rule_frequency={frequency}</BioscrapeRule>")
        return mk.loads(decay.text.replace('variable="y">', f'variable="y">{note}'), "sbml")

    decay.parameters(y=None)
    decay.rule("y", "2 * A")
    assert annotated("repeated")["y"] == 16
    with pytest.raises(mk.ModelError, match="only at some times"):
        annotated("start")
