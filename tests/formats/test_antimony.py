import sys

import antimony
import pytest

import mesokin as mk
from mesokin.formats.load import loads

ENZYME = """// An enzyme, in µM. Nuclear import "is" left out.
function saturation(x, K)
  x / (K + x)
end

model *enzyme()
  compartment cell = 2
  species S in cell, P in cell, $X in cell
  feed: $X => S; cell * kin * X
  turn: S -> P; cell * vmax * saturation(S, K)
  swap: P -> S; cell * (kf * P - kr * S)
  dose: at (time > 5): S = S + 1
  total := S + P
  X = 1; S = 3 * K
  kin = 0.5; vmax = 4; K = 2; kf = 0.25; kr = 0.125
  S is "Substrat, 5 µM"
end
"""


@pytest.mark.parametrize(
    "text", [ENZYME, "\ufeff" + ENZYME.replace("\n", "\r\n").replace(" = ", "\xa0= ")]
)
def test_a_file(load_text, text):
    net = load_text("enzyme.ant", text)
    assert (net["S"], net["P"], net.set(K=1)["total"], net.volume) == (6, 0, 3, 2)
    assert net.rates({"X": 1, "S": 2, "P": 8}).tolist() == pytest.approx([0.5, 2, 2, 0.25])
    assert [event.name for event in net.structure.events] == ["dose"]


def test_a_string_with_submodels():
    part = "model decay(A)\n A -> ; k * A; k = 2\nend\n"
    net = loads(f"{part} S = 3; one: decay(S); two: decay(S); two.k = 5", "antimony", volume=10)
    assert net.propensities([4]).tolist() == pytest.approx([8, 20])


def test_an_import_reads_nothing(tmp_path, monkeypatch):
    other = tmp_path / "other.ant"
    other.write_text("k = 42")
    text = f'A -> ; k * A; A = 1\nimport "{other}"'
    with pytest.raises(mk.ModelError, match="line 2: import is not supported"):
        loads(text, "antimony")
    assert loads(text.replace("import", "k = 1 // import"), "antimony")["k"] == 1
    monkeypatch.setattr("mesokin.formats.antimony._check_words", lambda text, code: None)
    with pytest.raises(mk.ModelError, match=r"line 2: .*syntax error"):
        loads(text, "antimony")


DOUBLING = "model m0\nx = 1\nend\n" + "".join(
    f"model m{i + 1}\na: m{i}(); b: m{i}()\nend\n" for i in range(40)
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("A -> B; k * A\nk = 1,5", "line 2: syntax error"),
        ("A = 1\nA → B; A", "line 2: Antimony cannot read '→'"),
        ("A -> B; A\n\0\nA = 1", "line 2: Antimony cannot read"),
        ("A -> B; A /* slow\nA = 1", "line 1: .* never closed"),
        ("A -> B; k * A", "k has no value"),
        ("model a()\nA -> ; k * A; k = 1\nend\nk = 3", "outside `model a ... end`"),
        ("// nothing", "no species"),
        (DOUBLING, "limit for Antimony"),
        ("x = " + "(" * 501 + "1" + ")" * 501, "500 deep"),
        ("x = 1" + " + ...\n1" * 5001, "5,000 operators"),
    ],
    ids=lambda text: text[:30],
)
def test_faults_are_named(text, cause):
    with pytest.raises(mk.ModelError, match=cause):
        loads(text, "antimony")


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "antimony", None)
    with pytest.raises(mk.ModelError, match="pip install antimony"):
        loads("A = 1", "antimony")


def test_an_uncertainty_describes_and_a_draw_is_refused():
    net = loads("A -> ; k * A; A = 3; k = 2; k.stdev = 0.1; k.range = {1, 3}", "antimony")
    assert net.rates([3]).tolist() == [6]
    with pytest.raises(mk.ModelError, match=r"random distributions.*normal"):
        loads("A -> ; k * A; A = 3; k = normal(2, 0.1)", "antimony")


def test_the_users_own_models_stay_loaded():
    antimony.loadAntimonyString("model mine()\nX -> ; X; X = 1\nend")
    before = antimony.getNumFiles()
    loads("A -> ; A; A = 1", "antimony")
    assert (antimony.getNumFiles(), antimony.getMainModuleName()) == (before, "mine")
