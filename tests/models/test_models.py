import numpy as np
import pytest
from helpers import reference

import mesokin as mk


@pytest.mark.parametrize(
    ("model", "case"),
    [
        (mk.models.enzyme, "enzyme_hill_mild"),
        (mk.models.gene_feedback, "gene_mild"),
        (mk.models.two_stage, "two_stage"),
    ],
)
def test_models_are_the_reference_cases(model, case):
    net, expected = model(), reference(case)
    assert net.structure == expected.structure
    for ours, theirs in zip(
        (net.parameters, net.initial, net.volume),
        (expected.parameters, expected.initial, expected.volume),
        strict=True,
    ):
        np.testing.assert_array_equal(ours, theirs)


def test_the_futile_cycle_is_symmetric_and_values_can_be_changed():
    rest = mk.steady_state(mk.models.futile_cycle(S2=70, S5=30))
    assert rest["S2"] == pytest.approx(rest["S5"])
    assert rest["S2"] + rest["S3"] == pytest.approx(50)
    with pytest.raises(KeyError, match="did you mean 'enzyme'"):
        mk.models.get("enzymes")
