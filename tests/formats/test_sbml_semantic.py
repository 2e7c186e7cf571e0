"""A fixed part of the SBML semantic test suite. `benchmarks/sbml_semantic.py` runs all of it."""

from pathlib import Path

import pytest

CASES = {
    "00001": "mass action",
    "00945": "an event that resizes a compartment",
    "01000": "nearly everything at once",
    "01095": "a rate rule and a delay",
    "01122": "a diluted boundary species",
    "01270": "rateOf in every place",
    "01305": "no species",
    "01327": "values at the firing",
    "01498": "rate rules for a species and its compartment",
    "01564": "uncommon MathML",
    "01583": "priorities that set a stoichiometry",
    "01685": "a conversion factor and an event at the start",
    "01711": "an event that is not persistent",
    "01736": "conversion factors and varying stoichiometries",
    "01802": "local parameters that hide stoichiometries",
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_case(case, data_dir, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from sbml_semantic import check_case

    assert check_case(data_dir / "sbml-semantic/cases" / case) == ("passed", ""), CASES[case]
