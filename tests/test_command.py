import os
import re
import subprocess
import sys

import pytest
from helpers import KEY

import mesokin as mk
from mesokin.__main__ import main


def row(output, section, species):
    """The numbers in one row of the report."""
    table = output.split(f"\n{section}\n")[1]
    line = next(line for line in table.splitlines() if line.split()[0] == species)
    return [float(x) for x in re.findall(r"(?<!\w)-?\d[\d.e+-]*", line[len(species) :])]


def test_the_report_on_a_built_in_model(capsys, tmp_path):
    figure = tmp_path / "noise.png"
    assert main(["two_stage", "--volume", "0.5", "--runs", "64", "--figure", str(figure)]) == 0
    output = capsys.readouterr().out
    full, reduced, heuristic, simulated, stderr = row(output, "Fano factor", "P")
    assert (full, reduced, heuristic) == pytest.approx((1 + 10 / 1.01, 11, 1), rel=1e-6)
    assert abs(simulated - full) < 4 * stderr < 0.2 * full
    assert row(output, "CV", "P")[1] == pytest.approx((11 / 1000) ** 0.5, rel=1e-6)
    assert "P  ks +0.91   kdM -0.90" in output
    assert "P  45% 0 -> M   45% M -> 0   5% M -> M + P   5% P -> 0" in output
    assert "Fast: M" in output
    assert row(output, "Estimated error of the LNA", "P") == [0, 0]
    assert figure.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_report_estimates_the_error_of_the_lna():
    net = mk.Network.parse("0 -> X, 3; 2 X -> Y, 1; X + Y -> Y, 1; Y -> 0, 1", volume=10)
    report = mk.noise_report(net, key=KEY, n=0)
    assert row(f"\n{report}", "Estimated error of the LNA", "X") == [0.95, 0.75]
    assert report.to_dataframe().loc["Y", ("mean_error", "LNA")] == pytest.approx(1 / 420)
    assert "above 10%" not in repr(report)
    assert "above 10% for X" in repr(mk.noise_report(net.set(volume=0.5), key=KEY, n=0))


@pytest.mark.slow
def test_the_report_leads_with_what_to_believe():
    promoter = "off <-> on, 0.01, 0.01; on -> on + X, 80; X -> 0, 1; off = 1"
    net = mk.Network.parse(f"{promoter}; 0 => Y, 60 * X^4 / (5^4 + X^4); Y -> 0, 1")
    output = repr(mk.noise_report(net, key=KEY, n=16))
    assert output.startswith("The columns disagree: believe the master equation.\n  The LNA gives")
    assert row(output, "Mean", "Y")[-1] == pytest.approx(30.79, abs=0.005)
    assert row(output, "Fano factor", "Y")[-1] == pytest.approx(29.6, abs=0.05)
    assert re.search(r"\nY +unknown +unknown", output)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_report_on_a_switch_is_exact_even_from_its_saddle():
    net = mk.Network.parse("0 => P, 5 + 100 * P^4 / (30^4 + P^4); P -> 0, 1")
    report = mk.noise_report(net, key=KEY, n=64)
    assert row(repr(report), "Mean", "P") == pytest.approx([5.0823, 104.25], abs=0.005)
    assert "first of 2 stable states" in report.verdict
    assert "No simulation: runs do not mix" in repr(report)
    toggle = "0 => A, 9 / (1 + (B / 3)^3); 0 => B, 9 / (1 + (A / 3)^3); A -> 0, 1; B -> 0, 1"
    noise = mk.noise_report(mk.Network.parse(toggle), key=KEY, n=0).results["LNA"]
    assert abs(noise["A"] - noise["B"]) > 8


@pytest.mark.slow
def test_the_command_in_a_narrow_encoding_and_a_closed_pipe(tmp_path):
    path, figure = tmp_path / "model.crn", tmp_path / "noise.png"
    path.write_text("0 <-> α, 3, 1", encoding="utf-8")
    command = [sys.executable, "-m", "mesokin", path, "--runs", "0"]
    options = {"stderr": subprocess.PIPE, "env": os.environ | {"PYTHONIOENCODING": "cp1252"}}
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, **options)
    assert rb"\u03b1" in done.stdout
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*command, "--figure", figure], stdout=writer, check=True, **options)
    os.close(writer)
    assert b"pipe" not in done.stderr.lower()
    assert figure.exists()


@pytest.mark.slow
def test_the_report_says_why_a_method_is_missing_or_doubtful(capsys, tmp_path):
    path = tmp_path / "model.crn"
    path.write_text(mk.models.text("two_stage").replace("kdP = 0.01", "kdP = 1"))
    assert main([str(path), "--volume", "1e9"]) == 0
    output = capsys.readouterr().out
    assert "No ssLNA or hLNA: no species can be treated as fast" in output
    assert re.search("No simulation: .*--volume", output)
    assert main([str(path), "--fast", "M", "--runs", "0"]) == 0
    assert "Warning: with M fast, the timescales are poorly separated" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("missing.crn", None, "No such file"),
        ("bad.crn", "A B -> C, 1", "line 1"),
        ("bad.xml", "<sbml", "bad.xml"),
        ("growth.crn", "0 -> X, 1", "unbounded"),
        ("enzime", None, "did you mean 'enzyme'"),
    ],
)
def test_a_bad_model_gets_one_line_and_a_failing_status(
    name, content, cause, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    if content:
        (tmp_path / name).write_text(content)
    assert main([name]) == 1
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert cause in output.err


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("number", "volume", "species", "mean", "variance"),
    [
        (26, 1, "Mpp", 37.10128, 60.63744),
        (30, 1, "Mpp", 698.5655, 4.251991),
        (11, 1000, "MAPK", 0.2586063, 1.772668e-4),
    ],
)
def test_biomodels(number, volume, species, mean, variance, capsys, data_dir):
    path = data_dir / f"biomodels/BIOMD{number:010}.xml"
    assert main([str(path), "--volume", str(volume), "--runs", "0"]) == 0
    output = capsys.readouterr().out
    assert row(output, "Mean", species)[0] == pytest.approx(mean, rel=1e-6)
    assert row(output, "Variance", species)[0] == pytest.approx(variance, rel=1e-6)


@pytest.mark.slow
def test_a_well_separated_split_that_disagrees_with_the_lna_is_not_taken(data_dir):
    net = mk.load(data_dir / "biomodels/BIOMD0000000405.xml", volume=1000)
    assert mk.lna(net).variance["species_1"] == pytest.approx(3.597, abs=1e-3)
    with pytest.warns(mk.MesokinWarning, match="where the full LNA gives"):
        trap = mk.sslna(net, fast=["species_5"])
    assert max(trap.separation) < 0.01
    assert trap.variance["species_1"] == pytest.approx(7.218, abs=1e-3)
    with pytest.raises(mk.SolveError, match="no species can be treated as fast"):
        mk.sslna(net)
