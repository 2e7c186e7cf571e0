from pathlib import Path

import numpy as np

import mesokin as mk


def test_version_1_of_the_text_form_opens_whole():
    net = mk.load(Path(__file__).parent / "stored/version-1.crn")
    assert net.species == ("S", "E", "C", "P", "D")
    assert dict(net.parameters) == {"kin": 0.45, "k1": 0.01, "vmax": 3, "K": 0.5, "k4": 0.9}
    assert (net.set(K=2)["E"], net.volume) == (4, 10)
    assert net.stoichiometry[:, 4].tolist() == [0, 0, 0, -2, 0]
    np.testing.assert_allclose(net.rates([1, 2, 3, 4, 0]), [0.45, 0.02, 0.06, 2.7, 48 / 7.5])
    assert repr(net.structure.events[0]) == "when t >= 5 and not D > 0: S = 0, kin = 2 * kin"
