"""What plate readers, trackers and spreadsheets write."""

import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from matplotlib.figure import Figure

import mesokin as mk

FILES = Path(__file__).parent / "lab_files"
WELLS = {"observable": "y"}
MINUTES = {"observable": "y", "time_unit": "min"}
PLATE = {"A1": {0: 0.1, 10: 0.2}, "A2": {0: 0.11, 10: 0.21}}

TWO_CHANNELS = """\
Software Version\t3.08
Time\t10:15:00 AM
Reader Serial Number:\t1509

600

Time\tT° 600\tA1\tA2
0:00:00\t37.0\t1\t2
0:10:00\t37.1\t3\t4

GFP:485,528

Time\tT° GFP:485,528\tA1\tA2
0:00:00\t37.0\t0.10\t0.11
0:10:00\t37.1\t0.20\t0.21
0:00:00\t\t\t

Results
\t1\t2
A\t0.01\t0.02\tMax V
"""
WELLS_IN_ROWS = """\
Application: Tecan i-control,,
Time:,10:15:00,
Gain,100,Manual

Cycle Nr.,1,2
Time [s],0,600
Temp. [°C],37,37.1
A1,0.1,0.2
A2,0.11,0.21

End Time:,1/2/2027 10:30:00,
"""
CONTENTS_IN_ROWS = """\
Well;Content;Raw Data (600);Raw Data (600)
;Time;0 h ;0 h 10 min
A01;Sample X1;0,1;0,2
H12;Blank B;0,04;0,04
"""


@pytest.fixture
def read(tmp_path):
    """Reads one of the stored files, a text, or the rows of a workbook."""

    def read(source, **options):
        if isinstance(source, list):
            book, path = openpyxl.Workbook(), tmp_path / "plate.xlsx"
            for row in source:
                book.active.append(row)
            book.save(path)
        elif "\n" in source:
            (path := tmp_path / "plate.csv").write_text(source, encoding="utf-8")
        else:
            path = FILES / source
        return mk.read_data(path, **options)

    return read


def courses(data):
    """The last column, by individual and time."""
    parts = {k: data.individual(k) for k in data.individuals} if data.individuals else {None: data}
    return {
        label: dict(zip(part.ts.tolist(), part[data.columns[-1]].tolist(), strict=True))
        for label, part in parts.items()
    }


def name_of(value):
    return value[:24] if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("biotek.txt", WELLS, PLATE),
        ("tecan.csv", MINUTES, PLATE),
        ("tecan.csv", WELLS, {"A1": {0: 0.1, 600: 0.2}, "A2": {0: 0.11, 600: 0.21}}),
        ("hms.csv", MINUTES, {"A1": {0: 1, 10: 3}, "A2": {0: 2, 10: 4}}),
        ("spot_id.csv", {}, {0: {1: 10, 2: 20}, 1: {1: 11, 2: 21}}),
        ("trackmate.csv", {}, {0: {0: 10, 5: 20}, 1: {0: 11, 5: 21}}),
        ("trackmate.csv", {"time_unit": "ms"}, {0: {0: 10, 5e3: 20}, 1: {0: 11, 5e3: 21}}),
        ("trackmate.csv", {"time": "FRAME"}, {0: {0: 10, 1: 20}, 1: {0: 11, 1: 21}}),
        ("neg.csv", {}, {None: {-10: 1, -5: 1.1, 0: 1, 5: 3}}),
        ("neg.csv", {"time_zero": -10}, {None: {0: 1, 5: 1.1, 10: 1, 15: 3}}),
        (WELLS_IN_ROWS, MINUTES, PLATE),
        (CONTENTS_IN_ROWS, MINUTES, {"A01 Sample X1": PLATE["A1"]}),
        ("Well,0,10\nA1,0.1,0.2\nA2,0.11,0.21\n", WELLS, PLATE),
        ("cell,0,10\n1,5,6\n2,7,8\n", WELLS, {"1": {0: 5, 10: 6}, "2": {0: 7, 10: 8}}),
        (",0,10\nA1,0.1,0.2\nA2,0.11,0.21\n", WELLS | {"transposed": True}, PLATE),
        ("Well,Time,OD\nA1,0,0.1\nA2,0,0.11\nA1,10,0.2\nA2,10,0.21\n", {}, PLATE),
        ("time,A1,A2,Blank 1,Mean,SD\n0,.1,.11,0,1,1\n10,.2,.21,0,1,1\n", WELLS, PLATE),
        ("time,A1,A2,A3\nmin,WT,KO,blank\n0,.1,.11,0\n10,.2,.21,0\n", MINUTES, PLATE),
        ("Date Time,Elapsed,A1,A2\n1/2/27 9:00,0,.1,.11\n1/2/27 19:00,10,.2,.21\n", WELLS, PLATE),
        ("time,1,2\n0,5,6\n10,7,8\n", WELLS, {"1": {0: 5, 10: 7}, "2": {0: 6, 10: 8}}),
        ("T,P\n0,1\n5,2\n", {}, {None: {0: 1, 5: 2}}),
        ("T (°C),t (h),P\n37,0,1\n38,5,2\n", {}, {None: {0: 1, 5: 2}}),
        ("cell,time,P\nT,0,1\nU,0,2\n", {}, {"T": {0: 1}, "U": {0: 2}}),
        ("ID,TRACK_ID,POSITION_T,y\n7,,0,9\n8,0,0,1\n9,0,5,2\n", {}, {0: {0: 1, 5: 2}}),
        (
            "well,cell,time,P\nA,1,0,1\nA,1,5,2\nB,1,0,3\nB,1,5,4\n",
            {},
            {("A", 1): {0: 1, 5: 2}, ("B", 1): {0: 3, 5: 4}},
        ),
        (
            "cell,time,phase,P\n1,0,G1,1\n1,1,S,2\n1,2,S,3\n1,3,G1,4\n",
            {},
            {1: {0: 1, 1: 2, 2: 3, 3: 4}},
        ),
    ],
    ids=name_of,
)
def test_a_clear_table_is_read(read, source, options, expected):
    assert courses(read(source, **options)) == expected


@pytest.mark.parametrize(
    ("source", "options", "message", "remedy", "expected"),
    [
        (
            "transposed.csv",
            WELLS,
            "transposed=True",
            {"transposed": True},
            {str(i + 1): {0: 100 + 10 * i, 10: 200 + 10 * i, 20: 400 + 10 * i} for i in range(3)},
        ),
        (
            "time,0.1,10\n1,5,6\n2,7,8\n",
            WELLS,
            "transposed=False",
            {"transposed": False},
            {"0.1": {1: 5, 2: 7}, "10": {1: 6, 2: 8}},
        ),
        ("T_temp.csv", {}, "T, hour .* time=", {"time": "hour"}, {None: {0: 1, 5: 2, 10: 3}}),
        ("Zeit,T,P\n0,4,1\n5,42,2\n", {}, "time=", {"time": "Zeit"}, {None: {0: 1, 5: 2}}),
        ("T,Zeit,P\n37,0,1\n38,5,2\n", {}, "time=", {"time": "Zeit"}, {None: {0: 1, 5: 2}}),
        (
            "two_cond.csv",
            {},
            r"cell=\['condition', 'cell'\]",
            {"cell": ["condition", "cell"]},
            {("ctrl", 1): {0: 10, 10: 11}, ("drug", 1): {5: 50, 15: 60}},
        ),
        ("two_cond.csv", {}, "cell='cell'", {"cell": "cell"}, {1: {0: 10, 5: 50, 10: 11, 15: 60}}),
        (
            "iptg,cell,time,P\n0,1,0,1\n0,1,10,2\n50,1,5,3\n50,1,15,4\n",
            {},
            r"cell=\['iptg', 'cell'\]",
            {"cell": ["iptg", "cell"]},
            {(0, 1): {0: 1, 10: 2}, (50, 1): {5: 3, 15: 4}},
        ),
        (
            "strain,time,P\nwt,0,1\nwt,10,2\nko,5,3\nko,15,4\n",
            {},
            "cell='strain'",
            {"cell": "strain"},
            {"wt": {0: 1, 10: 2}, "ko": {5: 3, 15: 4}},
        ),
        (
            "ID,parent,time,y\n1,0,1,10\n2,0,2,20\n3,1,1,11\n4,1,2,21\n",
            {},
            "cell='parent'",
            {"cell": "parent"},
            {0: {1: 10, 2: 20}, 1: {1: 11, 2: 21}},
        ),
        (TWO_CHANNELS, MINUTES, "lines 7, 13 .* header=", {"header": 13}, PLATE),
        (
            TWO_CHANNELS,
            MINUTES,
            "header=7",
            {"header": 7},
            {"A1": {0: 1, 10: 3}, "A2": {0: 2, 10: 4}},
        ),
        ("time,pH,A1,A2\n0,7,.1,.11\n10,6,.2,.21\n", WELLS, "ignore=", {"ignore": "pH"}, PLATE),
        ("time,pH,A1,A2\n0,7,.1,.11\n10,6,.2,.21\n", WELLS, "pH", {"cell": ["A1", "A2"]}, PLATE),
        (
            "time,A1,A2,wt\n0,1,2,3\n",
            WELLS,
            r"ignore=\(\)",
            {"ignore": ()},
            {"A1": {0: 1}, "A2": {0: 2}, "wt": {0: 3}},
        ),
        ("cell,time,P\n1,0,5\n", WELLS, "leave observable= out", {"observable": None}, {1: {0: 5}}),
    ],
    ids=name_of,
)
def test_a_table_in_doubt_names_the_option(read, source, options, message, remedy, expected):
    with pytest.raises(mk.ModelError, match=message):
        read(source, **options)
    assert courses(read(source, **options | remedy)) == expected


def timed(times, heading="time"):
    if all(isinstance(time, str) for time in times):
        return f"{heading};x\n" + "".join(f"{time};1\n" for time in times)
    return [[heading, "x"], *([time, 1] for time in times)]


@pytest.mark.parametrize(
    ("times", "options", "minutes"),
    [
        (["-0:01:30", "0", "1:00:30,6", "25:00:00"], {}, [-1.5, 0, 60.51, 1500]),
        (["0:00", "59:30", "1:00:00", "1.01:00:00"], {}, [0, 59.5, 60, 1500]),
        (["0s", "90 s", "1h30min", "1.5 days"], {}, [0, 1.5, 90, 2160]),
        (["0 days 00:10:00", "1 day, 1:00:00"], {}, [10, 1500]),
        (["0:00", "1:30"], {"time_format": "h:mm"}, [0, 90]),
        (["0:00", "1:30"], {"time_format": "mm:ss"}, [0, 1.5]),
        (["10:15:00", "10:25:00"], {"time_zero": "10:20:00"}, [-5, 5]),
        (["10:15:00", "10:25:00"], {"time_zero": 0}, [615, 625]),
        (["11:55:00 AM", "1:05:00 PM"], {"time_zero": "12:00 PM"}, [-5, 65]),
        (["2027-01-02 23:50", "2027-01-03 00:10"], {"time_zero": "2027-01-02 23:50"}, [0, 20]),
        (
            [datetime.time(0), datetime.time(0, 10), datetime.datetime(1900, 1, 1, 1)],
            {},
            [0, 10, 1500],
        ),
        ([datetime.timedelta(minutes=10), datetime.timedelta(hours=25)], {}, [10, 1500]),
        ([datetime.datetime(2027, 1, 2, 9)], {"time_zero": "2027-01-02 08:00"}, [60]),
    ],
)
def test_times_as_instruments_write_them(read, times, options, minutes):
    assert read(timed(times), time_unit="min", **options).ts.tolist() == pytest.approx(minutes)


def test_the_unit_of_a_duration_is_never_chosen_silently(read):
    with pytest.warns(mk.MesokinWarning, match="read as seconds.*time_unit=") as caught:
        assert read("hms.csv").ts.tolist() == [0, 600]
    assert caught[0].filename == __file__
    assert read(timed(["0:00:00", "1:30:00"], "Time (h)")).ts.tolist() == [0, 1.5]
    assert read(timed(["0:00", "1:30"], "Time (hh:mm)"), time_unit="h").ts.tolist() == [0, 1.5]
    frame = pd.DataFrame({"time": pd.to_timedelta([0, 10], unit="min"), "x": [1, 2]})
    assert mk.read_data(frame, time_unit="min").ts.tolist() == [0, 10]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["0:00", "1:30"], "time_format="),
        (["10:15:00", "10:25:00"], "time of day.*time_zero="),
        (["2027-01-02 23:50"], "time_zero="),
        (["0:00:00", "12:00:00", "23:00:00", "1:00:00"], "line 5: the clock starts again"),
        (["0:00:00", "10"], "line 3: '10' in the column time is not a time"),
        (["5", "soon", "10"], "line 3: 'soon'"),
        (["5", "10"], "states no unit"),
    ],
)
def test_times_in_doubt_are_refused(read, times, message):
    with pytest.raises(mk.ModelError, match=message):
        read(timed(times), time_unit="min")


@pytest.mark.parametrize("mark", ["#DIV/0!", "OVRFLW"])
def test_an_error_in_a_workbook_is_not_a_missing_value(read, mark):
    rows = [["time", "x"], [0, 1], [1, mark], [2, "#N/A"]]
    with pytest.raises(mk.ModelError, match=f"line 3: '{mark}'.*missing="):
        read(rows)
    np.testing.assert_array_equal(read(rows, missing=mark)["x"], [1, np.nan, np.nan])


def test_an_old_workbook_or_an_unknown_encoding_is_named(tmp_path):
    path = tmp_path / "plate.xls"
    path.write_bytes(bytes.fromhex("d0cf11e0a1b11ae1"))
    with pytest.raises(mk.ModelError, match="save it as xlsx"):
        mk.read_data(path)
    path.write_text("time\tx\n0\t1\n")
    assert mk.read_data(path).columns == ("x",)
    with pytest.raises(mk.ModelError, match=r"no encoding 'western'.*ANSI.*cp1252"):
        mk.read_data(path, encoding="western")


def samples(sizes):
    rows = [(i + 1, t, i) for t, size in enumerate(sizes) for i in range(size)]
    return pd.DataFrame(rows, columns=["cell", "time", "count"])


def joins_points(data):
    lines = data.plot(data.columns[-1], ax=Figure().subplots()).lines
    return any(line.get_linestyle() != "None" for line in lines)


def test_cells_that_are_numbered_anew_in_each_sample_are_not_joined():
    data = mk.read_data(samples([30, 12, 25]))
    assert data.ts.shape == (67, 1)
    assert not joins_points(data)
    for table in (samples([30, 20]), samples([3, 2, 4]), samples([30, 12, 25]).drop(index=3)):
        with pytest.raises(mk.ModelError, match=r"count anew.*cell=\(\)"):
            mk.read_data(table)
        assert not joins_points(mk.read_data(table, cell=()))
        assert joins_points(mk.read_data(table, cell="cell"))


@pytest.mark.parametrize("sizes", [[2, 2, 1], [2, 1, 2], [8, 8, 9, 12, 12, 16], [20, 20, 20]])
def test_tracks_that_start_or_end_are_tracks(sizes):
    assert mk.read_data(samples(sizes)).ts.shape == (max(sizes), len(sizes))


def test_published_snapshots(data_dir):
    data = mk.read_data(data_dir / "stl1-smfish" / "filtered_data_2M_NaCl_Step.csv")
    assert data.ts.shape == (24829, 1)
    assert not joins_points(data)


@pytest.mark.parametrize(
    "ts",
    [
        pd.to_timedelta([0, 10], unit="min"),
        pd.Series(pd.to_datetime(["2027-01-02", "2027-01-03"])),
        [datetime.timedelta(0), datetime.timedelta(minutes=10)],
        np.array([0, 10], "m8[m]"),
    ],
)
def test_arrays_of_durations_need_a_unit(ts):
    with pytest.raises(mk.ModelError, match="model's unit, not durations"):
        mk.Data(ts, {"x": [1, 2]})


def test_masked_values_are_missing():
    row = np.ma.masked_less([5, -1], 0)
    np.testing.assert_array_equal(mk.Data([-1, 1], {"x": row})["x"], [5, np.nan])
    np.testing.assert_array_equal(mk.Data([-1, 1], {"x": [row, row]})["x"], [[5, np.nan]] * 2)
