import pytest

import mesokin as mk

NET = """\
# A dimer that is made from a fixed source
begin parameters
    1 volume  2  # Constant
    2 kp      3.0e-1
    3 km      kp/volume^2 + ln(_e) - 1  # ConstantExpression
end parameters
begin species
    1 A(a) 5*volume
    2 A(a!1).A(a!1) 0
    3 @cell::$Source() 4
end species
begin functions
    1 decay() if(Total>10 && time()<1, km, 2*km)
end functions
begin reactions
    1 1,1 2 0.5*kp #_R1
    2 2 1,1 km #_reverse__R1
    3 3 1 kp
    4 0 1 7
    5 2 0 decay
end reactions
begin groups
    1 Total   1,2*2
    2 Never
end groups
"""


def test_values_and_groups(load_text):
    net = load_text("dimer.net", NET)
    assert net.species == ("S1", "S2", "S3")
    assert [net[name] for name in ("S1", "S3", "km", "Never")] == pytest.approx([10, 4, 0.075, 0])
    assert net.set(S2=3)["Total"] == 16
    assert net.set(volume_=1)["km"] == pytest.approx(0.3)
    assert (net.volume, load_text("dimer.net", NET, volume=3).volume) == (1, 3)


def test_reactions(load_text):
    net = load_text("dimer.net", NET)
    assert net.stoichiometry.tolist() == [[-2, 2, 1, 1, 0], [1, -1, 0, 0, -1], [0, 0, 0, 0, 0]]
    # The file's 0.5 is the whole symmetry factor.
    assert net.propensities([10, 2, 4]).tolist() == pytest.approx([13.5, 0.15, 1.2, 7, 0.15])
    assert net.propensities([10, 2, 4], t=2)[4] == pytest.approx(0.3)
    assert net.propensities([1, 2, 4])[0] == 0


def test_species_names_avoid_the_names_of_the_file(load_text):
    assert load_text("dimer.net", NET.replace("Never", "S2")).species == ("S_1", "S_2", "S_3")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3 3 1 kp", "3 3 1 Sat kp km", "line 18: the Sat rate law"),
        ("3 3 1 kp", "3 3 9 kp", "line 18: there is no species with the index '9'"),
        ("3 3 1 kp", "3 3 1 kq", "line 18: kq is not a parameter"),
        ("3 3 1 kp", "3 3 1 t", "line 18: t is not a parameter"),
        ("3 3 1 kp", "3 3 kp", "line 18: expected index, reactants, products, rate"),
        ("decay()", "decay(x)", r"line 13: function decay\(x\) has arguments"),
        ("2 Never", "2 kp", "line 24: kp is also defined on line 4"),
        ("3 @cell", "2 @cell", "line 10: species 2 is also on line 9"),
        ("end groups", "", "`end groups` is missing"),
        ("end species", "", "line 12: expected `end species`"),
        ("begin groups", "begin energy patterns", "'energy patterns' is not supported"),
    ],
)
def test_refusals(load_text, old, new, message):
    with pytest.raises(mk.ModelError, match=message):
        load_text("dimer.net", NET.replace(old, new))
