"""Names from users' files stay text wherever they are shown."""

import csv
import io

import openpyxl
import pandas as pd
from helpers import parse

import mesokin as mk
from mesokin.results import plots, tables

LABELS = ["=1+1", "-dox", "@a", " +b", "-1.5", "<b>$x$_1"]


def table():
    return tables.keeping_text(pd.DataFrame({"cell": LABELS, "=sum": -1.0}))


def test_a_spreadsheet_gets_no_formula_and_the_table_keeps_its_labels(tmp_path):
    rows = list(csv.reader(io.StringIO(table().to_csv(index=False))))
    expected = ["'=1+1", "'-dox", "'@a", "' +b", "-1.5", "<b>$x$_1"]
    assert rows == [["cell", "'=sum"], *([label, "-1.0"] for label in expected)]
    assert table().set_index("cell").head(1).to_csv(columns=["=sum"]).split() == [
        "cell,'=sum",
        "'=1+1,-1.0",
    ]
    assert table().set_index("=sum").head(0).to_csv().split() == ["'=sum,cell"]
    table().to_excel(tmp_path / "cells.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "cells.xlsx").active.iter_rows()
    assert "f" not in {cell.data_type for row in cells for cell in row}
    assert table()["cell"].tolist() == LABELS


def test_a_page_gets_no_markup():
    html = table()._repr_html_()
    assert "&lt;b&gt;" in html
    assert "mathjax_ignore" in html


def test_a_result_gives_such_a_table():
    result = mk.sensitivity(lambda net: net["k"], parse("A -> 0, k; k = 2"))
    assert type(result.to_dataframe()) is type(table())


def test_data_with_such_labels():
    data = mk.Data([1], {r"=$\unknown$": [[2.0]]}, ["@cell"])
    assert data.to_dataframe().to_csv(index=False).split()[1] == "'@cell,1.0,2.0"
    data.plot().figure.canvas.draw()


def test_plots_show_names_as_they_are():
    names = ["_hidden", r"$\unknown$"]
    lines = plots.time_course([0, 1], {name: [0, 1] for name in names}, None, "value", {})
    bars = plots.bars(dict.fromkeys(names, 1.0), None, "value", {})
    for ax, texts in ((lines, lines.get_legend().get_texts()), (bars, bars.get_yticklabels())):
        ax.figure.canvas.draw()  # which raises if a name is taken for mathematics
        assert [text.get_text().replace(r"\$", "$").lstrip("\u200b") for text in texts] == names
