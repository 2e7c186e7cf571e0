import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import mesokin as mk

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
SBML = """<sbml xmlns="http://www.sbml.org/sbml/level2/version4" level="2" version="4"><model>
<listOfCompartments><compartment id="cell" size="1"/></listOfCompartments>
<listOfSpecies><species id="A" compartment="cell" initialAmount="1"/></listOfSpecies>
</model></sbml>"""


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(name for name in PAGES if "```python" in PAGES[name]))
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.xml").write_text(SBML)
    names = {"__name__": "__docs__"}
    for block in re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL):
        exec(block, names)
    plt.close("all")
    assert "mk" in names


def test_the_api_page_lists_every_public_name():
    assert sorted(re.findall(r"::: mesokin\.(\w+)", PAGES["api.md"])) == sorted(mk.__all__)
