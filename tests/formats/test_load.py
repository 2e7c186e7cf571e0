import subprocess
import sys

import pytest

import mesokin as mk
from mesokin.formats.load import loads

TEXT = "0 -> α, k\nα -> 0, 0.5\nk = 3\nvolume = 10\n"


@pytest.mark.parametrize("name", ["model.crn", "MODEL.CRN"])
@pytest.mark.parametrize("text", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n")])
def test_text_form(load_text, name, text):
    net = load_text(name, text)
    assert net.species == ("α",)
    assert net.propensities([4]).tolist() == pytest.approx([30, 2])


def test_volume_replaces_that_of_the_file(load_text):
    assert load_text("model.crn", TEXT, volume=2).volume == 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.txt", TEXT, "must end in .crn"),
        ("model.crn", "A -> B, 1\n# 5 µM\n".encode("latin-1"), "line 2 is not UTF-8"),
        ("model.crn", "A -> B, 1\nA B -> C, 1", "line 2"),
        ("model.crn", "", "no species"),
        ("model.xml", " \n", "empty"),
        ("model.sbml", "<sedML/>", "not SBML"),
        ("model.xml", "<!DOCTYPE html><html></html>", "web page"),
        ("model.xml", '<!-- a --><!DOCTYPE sbml [<!ENTITY a "b">]><sbml/>', "DOCTYPE"),
    ],
)
def test_a_failure_is_one_line_with_the_file_and_the_cause(load_text, name, content, cause):
    with pytest.raises(mk.ModelError, match=rf"\A.*{name}: .*{cause}.*\Z"):
        load_text(name, content)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "model.xml").open("wb") as file:
        file.truncate(300_000_000)
    with pytest.raises(mk.ModelError, match=r"300,000,000 bytes, and the limit is 200,000,000"):
        mk.load(tmp_path / "model.xml")


def test_strings():
    assert loads(TEXT, "crn", volume=2).propensities([4]).tolist() == pytest.approx([6, 2])
    with pytest.raises(mk.ModelError, match="did you mean 'antimony'"):
        loads(TEXT, "antimoni")


def test_paths_that_are_no_files(tmp_path):
    with pytest.raises(FileNotFoundError):
        mk.load(tmp_path / "model.xml")
    (tmp_path / "model.xml").mkdir()
    with pytest.raises(mk.ModelError, match=r"model\.xml: "):
        mk.load(str(tmp_path / "model.xml"))


@pytest.mark.slow
def test_libsbml_is_imported_only_when_needed():
    code = "import sys, mesokin; sys.exit('libsbml' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
