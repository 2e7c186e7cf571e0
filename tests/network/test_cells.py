"""Bursts, delayed steps, division, variation and draws, as a network holds them."""

import re

import jax
import numpy as np
import pytest
from helpers import parse

import mesokin as mk
from mesokin.process.findings import Feature, features_of

VALUES = {"k": 2.0, "b": 5.0, "tau": 1.5, "T": 1.0, "cv": 0.5, "n": 3.0}


def cell(text):
    used = {k: v for k, v in VALUES.items() if re.search(rf"\b{k}\b(?! ?[=~] )", text)}
    return parse(text, used)


FEATURES = {
    "G -> G + geometric(b) P, k": {"BURSTS"},
    "0 => poisson(b) P + (n) Q, k": {"BURSTS"},
    "0 -> binomial(n, 0.5) P, k": {"BURSTS"},
    "0 -> geometric(b / (1 + P)) P, k": {"CHANGING_BURSTS"},
    "0 => (1 + Q) P, k; Q -> 0, k": {"COMPUTED_COUNTS"},
    "0 -> N, k, then N -> M after tau": {"OPEN_DELAYS"},
    "0 -> geometric(b) N, k, then N -> 0 after 130": {"BURSTS", "OPEN_DELAYS"},
    "0 => 0, k / (1 + X), then 0 -> X after tau": {"FEEDBACK_DELAYS"},
    "G -> N, k, then N -> G + M after tau": {"FEEDBACK_DELAYS"},
    "0 -> N, k, then N -> poisson(b) M after gamma(tau, cv)": {"BURSTS", "GAMMA_DELAYS"},
    "0 -> 2 N, k, then 2 N -> M after uniform(1, tau)": {"DRAWN_DELAYS"},
    "0 -> N, k, then N -> 0 after tau * (1 + N)": {"CHANGING_DELAYS"},
    "0 -> P, k; divide after T": {"FIXED_CYCLES"},
    "0 -> P, k * (1 + age); divide after lognormal(T, cv)": {"DRAWN_CYCLES", "AGEING"},
    "G -> G + P, k; divide after gamma(T, cv): G = 1; when age >= 0.4: G = 2, k = 2 * k": {
        "GAMMA_CYCLES",
        "AGEING",
    },
    "0 -> P, k; divide when P >= 20": {"STATE_DIVISION"},
    "0 -> P, r; r ~ gamma(k, cv); P ~ poisson(r)": {"VARIATION"},
    "0 -> P, k; when t >= 5: P = binomial(P, 0.5) + 1": {"TIMED_EVENTS", "DRAWS"},
}


@pytest.mark.parametrize("text", FEATURES)
def test_each_line_has_its_features_and_is_saved_and_typeset(text):
    net = cell(text)
    assert {found.feature.name for found in features_of(net.structure)} == FEATURES[text]
    for written in (mk.dumps(net, "crn"), repr(net)):
        assert repr(parse(written)) == repr(net)
    assert parse(mk.dumps(net, "crn")).structure == net.structure
    assert net.extended().structure == net.structure
    assert "#" not in net._repr_latex_()


def test_python_says_the_same_as_text():
    text = """
    G -> G + geometric(b) N, k, then N -> M after gamma(tau, 0.5)
    divide after T: G = 1
    k ~ lognormal(2, 0.3); b = 5; tau = 1; T = 2
    """
    step = mk.DelayedStep("N", "M", after="gamma(tau, 0.5)")
    built = mk.Network(
        [mk.Reaction("G", {"G": 1, "N": "geometric(b)"}, "k", then=step)],
        {"k": "lognormal(2, 0.3)", "b": 5, "tau": 1, "T": 2},
        events=[mk.Division(after="T", assignments={"G": 1})],
    )
    assert built.structure == parse(text).structure
    assert not built.set(k=3.0).structure.varied


@pytest.mark.parametrize(
    "typed",
    [
        "0→geometric( b )*N,k,then N→M after tau",
        "0 -> geometric (b) N, k then N -> M, after tau",
        "0 -> geometric(b)N, k,  then N => M after (tau)  # minutes",
    ],
)
def test_a_delayed_burst_may_be_typed_loosely(typed):
    assert cell(typed).structure == cell("0 -> geometric(b) N, k, then N -> M after tau").structure


def test_the_new_words_are_still_names():
    net = parse(
        "divide + then -> after, gamma; after <-> age, poisson, then_; divide = 2; age = 3\n"
        "gamma = 1; poisson = 2; then_ = 3"
    )
    assert net.species == ("divide", "then", "after", "age")
    assert not features_of(net.structure)


def test_literal_rates_keep_their_names_after_a_size_in_brackets():
    assert set(cell("M => M + (b) P, k * M; P -> 0, 0.1").parameters) == {"b", "k", "k3"}


def test_the_parts_of_a_saved_firing_are_not_taken_for_separate_bursts():
    net = cell("r: A => 0, k * A; r: 0 => (n) B, k * A")
    assert Feature.COMPUTED_COUNTS in {found.feature for found in features_of(net.structure)}


def test_bursts_and_steps_count_in_the_conservation_laws():
    assert cell("G -> N, k, then N -> G + geometric(b) M after tau").conservation_laws == [
        {"G": 1, "N": 1}
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 -> gamma(b, cv) P, k", "a burst of P cannot be"),
        ("0 -> geometrc(b) P, k", "did you mean 'geometric'"),
        ("0 -> geometric(b, 2) P, k", r"write geometric\(mean\)"),
        ("geometric(b) P -> 0, k", "needs the whole rate law"),
        ("0 <-> geometric(b) P, k, k", "each direction"),
        ("0 -> geometric(-1) P, k", "no distribution"),
        ("0 -> geometric(c) P, k", "c has no value"),
        ("0 -> (1 + P) P, k", "changes along a run"),
        ("0 -> P, poisson(k)", "is a draw"),
        ("0 -> P, r; r = lognormal(1, cv)", "write `k ~ lognormal"),
        ("0 -> P, r; r ~ 2 * lognormal(1, cv)", "a name of its own"),
        ("0 -> P, r; r ~ 2", "~ takes a draw"),
        ("0 -> P, r; r ~ lognormal(1, c); c = -1", r"CV must not be negative \(c = -1\)"),
        ("0 -> P, k; volume ~ normal(1, cv)", "volume cannot differ"),
        ("0 -> N, k, then N -> M", "then N -> M after tau"),
        ("0 -> N, k, then N -> M after -1", "negative"),
        ("0 -> N, k, then N -> M after poisson(tau)", "a delay cannot be"),
        ("0 -> N, k, then N -> M after 1, then M -> 0 after 1", "one delayed step"),
        ("G -> G, k, then G -> G + M after tau", "does not make it"),
        ("0 -> 3 N, k, then 2 N -> M after tau", "no whole number of steps"),
        ("0 -> 2 N, k, then 2 N -> M after tau; N -> 0, k", "wait together"),
        ("0 -> N, k, then N -> M after tau; when t > 1: N = 0", "whose molecules wait"),
        ("0 -> P, k; divide after 0", "must be positive"),
        ("0 -> P, k; divide after T; divide when P > 3", "one division"),
        ("0 -> P, k; divide after T, P = 0", "write a division as"),
        ("0 -> P, k; divide when P", "not a condition"),
        ("0 -> P, k; divide after T; age = 3", "time since birth"),
        ("0 -> P, k * age", "age has no value"),
        ("0 -> P, k; divide every T", "divide after"),
        ("0 -> P, k; when t > 1: P = binomial(P, 2)", "from 0 to 1"),
    ],
)
def test_a_fault_is_named(text, cause):
    with pytest.raises(mk.ModelError, match=cause):
        cell(text)


def test_under_a_transform_a_draw_that_cannot_be_is_invalid():
    net = cell("0 -> geometric(b) P, k")
    valid = jax.vmap(lambda b: net.set(b=b).kinetics().valid)(np.array([1.0, -1.0]))
    assert valid.tolist() == [True, False]


@pytest.mark.parametrize(
    ("text", "what"),
    [
        ("0 -> geometric(b) P, k", "bursts of random size"),
        ("0 -> N, k, then N -> 0 after tau", "delayed steps"),
        ("0 -> P, k; divide after T", "cell division"),
        ("0 -> P, r; r ~ gamma(k, cv)", "differ between cells"),
        ("0 -> P, k; when t > 1: P = poisson(b)", "draws in an event"),
    ],
)
def test_sbml_export_refuses_by_name_what_sbml_cannot_say(text, what):
    with pytest.raises(mk.ModelError, match=what):
        mk.dumps(cell(text), "sbml")


def test_a_burst_of_fixed_size_goes_into_sbml_as_a_stoichiometry():
    import roadrunner

    net = cell("0 -> (n) P, k")
    sbml = mk.dumps(net, "sbml")
    assert mk.loads(sbml, "sbml").structure == net.structure
    np.testing.assert_allclose(roadrunner.RoadRunner(sbml).simulate(0, 1, 2)[-1, 1], 6)
