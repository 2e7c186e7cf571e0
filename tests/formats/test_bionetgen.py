import numpy as np
import pytest
from scipy.special import lambertw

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
        ("3 3 1 kp", "3 3 1 MM kp km", "line 18: MM cannot have 2 constant.* and 1 reactant"),
        ("3 3 1 kp", "3 3 9 kp", "line 18: there is no species with the index '9'"),
        ("3 3 1 kp", "3 3 1 kq", "line 18: kq is not a parameter"),
        ("3 3 1 kp", "3 3 1 t", "line 18: t is not a parameter"),
        ("3 3 1 kp", "3 3 kp", "line 18: expected index, reactants, products, rate"),
        ("decay()", "decay(x)", r"line 13: function decay\(x\) has arguments"),
        ("2 Never", "2 Total", "line 24: Total is also defined on line 23"),
        ("3 @cell", "2 @cell", "line 10: species 2 is also on line 9"),
        ("end groups", "", "`end groups` is missing"),
        ("end species", "", "line 12: expected `end species`"),
        ("begin groups", "begin energy patterns", "'energy patterns' is not supported"),
    ],
)
def test_refusals(load_text, old, new, message):
    with pytest.raises(mk.ModelError, match=message):
        load_text("dimer.net", NET.replace(old, new))


def one_reaction(reaction, more=""):
    return mk.loads(
        'setOption("NumberPerQuantityUnit",6.0221e23)\n'
        "begin parameters\n1 k 2\n2 K 5\nend parameters\n"
        "begin species\n1 S() 10\n2 E() 4\n3 P() 0\nend species\n"
        f"begin reactions\n1 {reaction}\nend reactions\n{more}",
        "net",
    )


FREE = max(np.roots([1, 5 + 4 - 10, -5 * 10]))  # of the substrate, from S + E S / (K + S) = 10


@pytest.mark.parametrize(
    ("reaction", "rate", "propensity"),
    [
        ("1 3 Sat k", 2, 2),
        ("1,2 3,2 Sat k K", 2 * 4 * 10 / 15, 2 * 4 * 10 / 15),
        ("1,2 3 Sat k K 3", 2 * 10 / 15 * 4 / 7, 2 * 10 / 15 * 4 / 7),
        ("1,1 3 0.5*Sat k K", 100 / 15, 90 / 15),
        ("1,2 3,2 MM k K", 2 * 4 * FREE / (5 + FREE), 2 * 4 * FREE / (5 + FREE)),
        ("1,2 1,2,3 Hill k K 2", 2 * 0.8 * 4, 2 * 0.8 * 4),
        ("1,1 3 Hill k K 2", 2 * 0.8 * 10, 2 * 0.8 * 9),
        ("0 3 rint(2.5)+rint(-0.5)+sum(k,K,1)+avg(k,K)", 14.5, 14.5),
    ],
)
def test_named_laws_and_functions(reaction, rate, propensity):
    net = one_reaction(reaction)
    assert net.rates([10, 4, 0])[0] == pytest.approx(rate)
    assert net.propensities([10, 4, 0])[0] == pytest.approx(propensity)


@pytest.mark.slow
def test_saturation_follows_its_closed_form():
    left = mk.ode(one_reaction("1 3 Sat 2 5"), [4.0])["S1"][0]
    assert left == pytest.approx(5 * lambertw(2 * np.exp(0.4)).real, rel=1e-6)


def test_a_group_with_the_name_of_a_parameter():
    more = "begin groups\n1 k 1,2\nend groups\nbegin functions\n1 f() 3*k\nend functions"
    net = one_reaction("1 3 k", more)
    assert (net["k"], net["k_"], net["f"], net.rates([10, 4, 0])[0]) == (14, 2, 42, 20)


@pytest.mark.parametrize("name", ["rules.bngl", "rules.net"])
def test_rules_are_sent_to_bionetgen(load_text, name):
    with pytest.raises(mk.ModelError, match=r"generate_network.*load the \.net"):
        load_text(name, "begin reaction rules\nA() -> B() k\nend reaction rules\n")
