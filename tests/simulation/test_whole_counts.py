"""Comparisons at whole counts, whose values in model units are rounded."""

import operator

import numpy as np
import pytest
from helpers import KEY, assert_within, parse
from scipy import stats

import mesokin as mk
from mesokin.network.expression import evaluate
from mesokin.network.text.syntax import as_expression

N = 4000
OPERATORS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


@pytest.mark.parametrize("volume", [1, 3, 10, 49, 602.214076, 1e9])
def test_expressions_agree_with_whole_number_arithmetic(volume):
    a, b = np.meshgrid(np.arange(50), np.arange(50))
    for more in (0, 10**6):
        values = {"A": (a + more) * (1 / volume), "B": (b + more) / volume, "V": volume}
        cases = {
            "floor(A * V)": a + more,
            "ceil(A * V - B * V)": a - b,
            "mod(A, 2 / V) == 0": a % 2 == 0,
        }
        for sign, name in OPERATORS.items():
            compare = getattr(operator, name)
            cases[f"A + B {sign} {2 * more + 30} / V"] = compare(a + b, 30)
            cases[f"A - B - 3 / V {sign} 0"] = compare(a - b, 3)
        for text, expected in cases.items():
            np.testing.assert_array_equal(evaluate(as_expression(text), values, np), expected, text)


def test_large_counts_and_instants_stay_apart():
    values = {"X": 1e15, "t": np.nextafter(5.0, 6.0), "big": np.inf}
    for text in ("X > 999999999999999", "t > 5", "X < big", "big >= big"):
        assert evaluate(as_expression(text), values, np)


CAPPED = parse(
    """
    0 => X, piecewise(1, X <= 0.2, 0);  volume = 10
    species Seen;  when X == 0.3: Seen = 1
    """
)


def test_rate_laws_triggers_and_results_of_a_simulation():
    runs = mk.simulate(CAPPED, [0.3], key=KEY, n=N)
    full = runs.probability("X == 0.3")
    assert_within(full, np.sqrt(0.25 / N), stats.poisson.sf(2, 3))
    assert runs.mean["Seen"] == pytest.approx(full)
    assert set(runs["X"].ravel().tolist()) == {0, 0.1, 0.2, 0.3}
    assert set(runs.counts()["X"].ravel().tolist()) == {0, 1, 2, 3}


@pytest.mark.slow
def test_the_master_equation_histograms_and_rate_functions():
    exact = stats.poisson.pmf(np.arange(4), 3)
    net = parse("0 -> X, 1; volume = 10")
    solved = mk.master_equation(net, [0.3])
    assert solved.probability("X <= 0.3") == pytest.approx(exact.sum())
    assert solved.probability("X == 0.3") == pytest.approx(exact[3])
    assert mk.rare_event(net, "X > 0.3", t_max=0.3).probability == pytest.approx(1 - exact.sum())

    net = mk.Network([mk.Reaction("0", "X", law=lambda v: 1.0 * (v["X"] <= 0.3))], volume=10)
    keep = mk.Streamed(histograms={"X": 0.1 * np.arange(6)})
    fractions = mk.simulate(net, [0.3], key=KEY, n=N, keep=keep).histogram("X").fractions
    assert_within(fractions[0], np.sqrt(0.25 / N), [*exact, 1 - exact.sum()])


SBML = """<sbml xmlns="http://www.sbml.org/sbml/level2/version4" level="2" version="4"><model>
<listOfUnitDefinitions><unitDefinition id="substance"><listOfUnits>
<unit kind="mole" multiplier="{moles}"/></listOfUnits></unitDefinition></listOfUnitDefinitions>
<listOfCompartments><compartment id="cell" size="{size}"/></listOfCompartments>
<listOfSpecies><species id="M" compartment="cell" initialConcentration="0"/></listOfSpecies>
<listOfReactions><reaction id="make" reversible="false">
<listOfProducts><speciesReference species="M"/></listOfProducts>
<kineticLaw><math xmlns="http://www.w3.org/1998/Math/MathML"><cn>3</cn></math></kineticLaw>
</reaction></listOfReactions></model></sbml>"""


@pytest.mark.parametrize(
    ("moles", "size", "volume"),
    [
        (1.66053872801495e-24, 1, 1),  # as SimBiology writes
        (1 / 6.02214179e23, 2, 2),
        (1 / 6.023e23, 1, 1),
        (1000 / 6.02e23, 3, 3000),
        (1e-9, 1.66e-15, 1),
        (1e-9, 1e-15, 0.602214076),
    ],
)
def test_a_molecule_is_one_with_any_value_of_avogadros_number(moles, size, volume):
    net = mk.loads(SBML.format(moles=moles, size=size), "sbml")
    assert float(net.volume) == pytest.approx(volume, rel=1e-14)
