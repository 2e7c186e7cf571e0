import sys

import numpy as np
import pandas as pd
import pytest

import mesokin as mk

CLEAN = "cell,time,signal,dose\nb,2,1.5,0\na,0.5,3.25,1\nb,1,,2\nb,4,-0.001,2\n"
TS = [[1, 2, 4], [0.5, np.nan, np.nan]]
SIGNAL = [[np.nan, 1.5, -0.001], [3.25, np.nan, np.nan]]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "cells.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return mk.read_data(path, **options)

    return read


def assert_is_clean(data):
    assert data.individuals == ("b", "a")
    np.testing.assert_array_equal(data.ts, TS)
    np.testing.assert_array_equal(data["signal"], SIGNAL)
    np.testing.assert_array_equal(data["dose"], [[2, 0, 2], [1, np.nan, np.nan]])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , ").replace("\n", "\r\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace(",,", ",NA,"),
        CLEAN.replace("1.5", '"1.5"'),
        "\ufeff" + CLEAN,
        CLEAN.replace("cell,time,signal,dose", "Cell ID,Time (min),SIGNAL,Dose"),
        "Plate 3; exported today, 12:00\n\nTime,started at noon\n" + CLEAN,
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, text):
    assert_is_clean(read(text))


def test_dataframes_and_workbooks(read, tmp_path):
    frame, path = read(CLEAN).to_dataframe(), tmp_path / "cells.xlsx"
    assert_is_clean(mk.read_data(frame))
    assert_is_clean(mk.read_data(frame.set_index(["cell", "time"])))
    assert_is_clean(read(frame.to_csv()))
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="about")
        frame.to_excel(book, sheet_name="first", index=False, startrow=2, startcol=1)
    assert_is_clean(mk.read_data(path))
    with pd.ExcelWriter(path, mode="a") as book:
        frame[:2].to_excel(book, sheet_name="second", index=False)
    with pytest.raises(mk.ModelError, match="choose one with sheet="):
        mk.read_data(path)
    assert_is_clean(mk.read_data(path, sheet="first"))


def test_one_column_for_each_cell(read):
    data = read("t,left,right\n1,5,\n0,4,7\n", observable="gfp")
    assert data.individuals == ("left", "right")
    np.testing.assert_array_equal(data["gfp"], [[4, 5], [7, np.nan]])
    np.testing.assert_array_equal(data.individual("left").ts, [0, 1])


def test_options_settle_what_is_in_doubt(read):
    assert read("time;x\n1;1,234\n", decimal=",")["x"][0] == 1.234
    assert read("time,µ\n1,2\n".encode("cp1252"), encoding="cp1252").columns == ("µ",)
    data = read("well,n,hour,x\nA,1,0,5\nB,1,0,6\n", time="hour", cell=["well", "n"])
    assert data.individuals == (("A", 1), ("B", 1))


def test_a_column_of_text_is_left_out_with_its_reason(read):
    data = read("time,x,note\n1,2,dim\n")
    assert data.columns == ("x",)
    with pytest.raises(mk.ModelError, match="column of text, such as 'dim'"):
        data["note"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no row names the column time"),
        ("hour,x\n1,2\n", "time="),
        ("time,x\n", "no rows below the header"),
        ("time;x\n1;1,234\n", "line 2: the ',' in 1,234 could mark decimals or thousands"),
        ("time;x\n1;1,5\n2;2.5\n", "line 2 has 1,5 but line 3 has 2.5"),
        ("time,x\n1,1,5\n", "line 2 has a value in a column with no name"),
        ("time,x\n1,2\n\n2,<0.1\n", "line 4: '<0.1' in the column x is not a finite number"),
        ("time,x\n00:10,2\n", "'00:10' in the column time"),
        ("time,x\n,2\n", "line 2: the time is missing"),
        ("time,x,x\n1,2,3\n", "two columns are called x"),
        ("time_s,time_h,x\n1,2,3\n", "choose one with time="),
        ("cell,time,x\n1,1,2\nTotal,1,2\n", "the row 'Total' looks like a summary"),
        ("cell,time,x\n1,1,2\n,2,3\n", "line 3: cell is missing"),
        ("time,µ\n1,2\n".encode("cp1252"), "name its encoding"),
    ],
)
def test_a_file_in_doubt_is_refused_with_the_cause(read, content, message):
    with pytest.raises(mk.ModelError, match=f"cells.csv: .*{message}"):
        read(content)


@pytest.mark.parametrize("seed", range(10))
def test_a_shuffled_table_reads_back_exactly(read, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=30) * 10.0 ** rng.integers(-8, 8, 30)
    frame = pd.DataFrame({"cell": rng.integers(0, 5, 30), "time": rng.random(30), "x": values})
    data = read(frame.to_csv(index=False, sep=";", decimal=","))
    for label, rows in frame.sort_values("time").groupby("cell"):
        np.testing.assert_array_equal(data.individual(label)["x"], rows["x"])


def test_a_published_file(data_dir):
    path = data_dir / "egfp-traces" / "egfp_first100.csv"
    exact = np.genfromtxt(path, delimiter=",", skip_header=1)
    np.testing.assert_array_equal(mk.read_data(path, observable="gfp")["gfp"], exact[:, 1:].T)


def test_latex_names_the_package_that_it_needs(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(mk.ModelError, match="pip install jinja2"):
        read(CLEAN).to_dataframe().to_latex()
