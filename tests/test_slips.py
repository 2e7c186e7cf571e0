"""What a new user is likely to get wrong gives the right answer, or says what to do."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import KEY, assert_within, parse
from scipy import stats

import mesokin as mk
from mesokin.__main__ import main

GENE = "G <-> C, 1, 1; C -> C + M, k; M -> 0, 0.2; k = 3; volume = 2; G = 1 / volume"
NET = parse(GENE)


@pytest.mark.parametrize(
    "solve",
    [
        lambda net: mk.simulate(net, [1.0], key=KEY),
        lambda net: mk.master_equation(net, [1.0]),
        lambda net: mk.rare_event(net, "G >= 0", t_max=1.0),
    ],
)
def test_a_conserved_total_that_rounding_moves_is_named(solve):
    with pytest.warns(mk.MesokinWarning, match=r"G \+ C is 0.6 molecules, which is rounded to 1 "):
        solve(NET.set(G=0.3))
    assert solve(NET.set(M=0.3)).ok


@pytest.mark.parametrize(
    ("formula", "factor"),
    [
        ("G + 2 * C", 2),
        ("k - (M / 4 + sum)", 2),
        ("C / sum", 1),
        ("M * volume", 1),
        ("M / k", 1),
        ("M + M^2", 1),
        ("k", 1),
    ],
)
def test_only_sums_of_species_convert_to_molecules(formula, factor):
    structure = parse(f"{GENE}; sum := G + C; x := {formula}").structure
    assert (structure.unit_of("x") == structure.unit_of("M")) == (factor == 2)


def test_a_formula_in_molecules_has_the_species_fano_factor():
    noise = mk.lna(parse(f"{GENE}; spots := M * volume; on := C / (G + C)"))
    np.testing.assert_allclose(noise.fano["spots"], noise.fano["M"])
    np.testing.assert_allclose(noise.counts()["spots"], noise.counts()["M"])
    np.testing.assert_allclose(noise.counts()["on"], 0.5)


def test_varied_values_can_be_kept_and_runs_give_what_the_master_equation_does():
    table = pd.DataFrame({"k": np.linspace(2, 4, 4)})
    runs = mk.simulate(NET, [1.0], key=KEY, n=4, vary=table, keep=["M", "k"])
    np.testing.assert_array_equal(runs.counts()["k"][:, 0], table["k"])
    runs, exact = mk.simulate(NET, [1.0], key=KEY, n=20_000), mk.master_equation(NET, [1.0])
    p, products = exact.probability("M ≥ 1"), np.prod([runs[k] - runs.mean[k] for k in "CM"], 0)
    assert_within(runs.probability("M ≥ 1"), (p * (1 - p) / runs.n) ** 0.5, p)
    assert_within(runs.cov("C", "M"), stats.sem(products), exact.cov("C", "M"))


def snapshots(**options):
    data = mk.Data([0, 0], {"GFP (a.u.)": [1.0, 2.0]})
    seen = mk.Observation({"GFP (a.u.)": "M"}, sd=1.0)
    return mk.fit(NET, seen, data, method=mk.LNA(), **options)


SLIPS = {
    "did you mean volume": lambda: parse("A -> 0, 1; Volume = 100"),
    "from the network that it is given": lambda: mk.sensitivity(lambda _: NET["k"], NET),
    'pass start="stationary"': lambda: snapshots(free="k"),
    r"a\.u\.\)_sd": lambda: snapshots(free="sd", start="stationary"),
    r"its \.rvs\(1\)": lambda: mk.simulate(NET, [1.0], key=KEY, vary={"k": stats.expon()}),
    "text such as": lambda: mk.first_passage(NET, jax.nn.relu, t_max=1.0, key=KEY, n=1),
    "index by one name": lambda: NET.parameters[["k", "k1"]],
    "write and$": lambda: mk.rare_event(NET, "M > 1 & C > 0", t_max=1.0),
    "small letters": lambda: mk.rare_event(NET, "M > 1 AND C > 0", t_max=1.0),
    "without units": lambda: parse("A -> 0, k; k = 1 nM/min"),
    "has to be sampled": lambda: mk.rare_event(NET, "M > 9", t_max=1.0, method=mk.Steered()),
    r"without \(\)": lambda: mk.run_filter(
        NET, mk.Observation("M", sd=1), mk.Data([1], {"M": [1]}), method=mk.EKF
    ),
}


@pytest.mark.parametrize("message", SLIPS)
def test_a_slip_is_told_its_remedy(message):
    with pytest.raises(mk.ModelError, match=message):
        SLIPS[message]()


def test_saving_into_a_missing_folder_names_it(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere'$"):
        mk.save(NET, tmp_path / "nowhere" / "model.crn")


@pytest.mark.slow
def test_the_command_sets_values(capsys):
    assert main(["two_stage", "--runs", "0", "--set", "ks=20.2", "k0=1"]) == 0
    assert " 2020" in capsys.readouterr().out
    assert main(["two_stage", "--set", "kz=1"]) == 1
