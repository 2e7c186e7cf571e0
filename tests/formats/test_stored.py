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


def test_version_2_of_the_text_form_opens_whole():
    net = mk.load(Path(__file__).parent / "stored/version-2.crn")
    transcription, translation, fixed, _ = net.reactions
    assert net.species == ("G", "N", "M", "P", "L")
    assert transcription.then == mk.DelayedStep("N", "M", after="gamma(tau, 0.5)")
    assert (repr(translation), repr(fixed)) == (
        "M -> M + geometric(b) P, k2",
        "P => (n) M, 0.1 * P",
    )
    assert list(map(repr, net.structure.events)) == [
        "when age >= 0.4: G = 2 * G",
        "divide when L >= 2: G = 1",
        "when t >= 5: P = binomial(P, 0.5)",
    ]
    assert (set(net.structure.varied), net["k"], net["P"], net["b"]) == ({"k", "P"}, 3, 10, 5)
