import jax
import numpy as np
import pytest
from helpers import CASES, KEY, assert_within, parse, reference, sampled_in_ci

import mesokin as mk


@pytest.mark.slow
def test_the_enzyme_reduces_to_michaelis_menten():
    reduced = mk.heuristic_network(reference("enzyme_mm"))
    assert reduced.species == ("S", "P")
    assert reduced.stoichiometry.tolist() == [[1, -1], [0, 1]]
    np.testing.assert_allclose(reduced.set(EE_0=3).rates({"S": 40.0}), [0.45, 3 * 0.9 * 40 / 140])


@pytest.mark.parametrize("name", ["enzyme_hill_mild", "gene_mild"])
def test_the_lna_of_the_heuristic_network_is_the_hlna(name):
    noise = mk.lna(mk.heuristic_network(reference(name), fast=CASES[name]["fast"]))
    for species, value in CASES[name]["expected"]["hlna_var"].items():
        assert noise.variance[species] == pytest.approx(value, rel=1e-7)
    for species, value in CASES[name]["expected"]["steady_state"].items():
        assert noise.mean[species] == pytest.approx(value, rel=1e-7)


def test_fast_species_that_react_with_each_other_are_solved_numerically():
    net = parse(
        "0 -> M, 1; M -> 0, 0.01; M -> M + A, 200; 2 A -> 0, 50; A -> A + P, 0.1; P -> 0, 0.01"
    )
    reduced = mk.heuristic_network(net, fast=["A"])
    np.testing.assert_allclose(
        jax.jit(mk.Network.rates)(reduced, np.array([8.0, 100.0])), [1, 0.08, 0.4, 1], 1e-9
    )


def test_a_reversible_step_that_survives_is_reported():
    net = parse("0 -> S, 1; S + E <-> C, 1, 100; C <-> E + P, 100, 1; P -> 0, 1; E = 0.1")
    with pytest.warns(mk.MesokinWarning, match="C -> E \\+ P"):
        mk.heuristic_network(net, fast=["E", "C"])


def test_fractional_jumps_are_refused():
    with pytest.raises(mk.ModelError, match="fraction of a molecule"):
        mk.heuristic_network(parse("0 -> S, 1; S <-> 2 F, 1, 100; F -> 0, 1"), fast=["F"])


@pytest.mark.slow
def test_whether_a_reduced_master_equation_exists():
    bursts = reference("two_stage")
    assert mk.has_reduced_master_equation(bursts, fast=["M"])
    assert not mk.has_reduced_master_equation(bursts.set(ks=2.5), fast=["M"])
    assert not mk.has_reduced_master_equation(reference("enzyme_mm"), fast=["EE", "EES"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sampled_in_ci(["enzyme_mm", "enzyme_hill_mild", "gene_mild"], "gene_mild")
)
def test_simulation_follows_the_sslna_and_its_shortcut_the_hlna(name):
    net, expected = reference(name), CASES[name]["expected"]
    shortcut = mk.heuristic_network(net, fast=CASES[name]["fast"])
    for network, right, wrong in (
        (net, "sslna_var", "hlna_var"),
        (shortcut, "hlna_var", "sslna_var"),
    ):
        runs = mk.stationary(network, key=KEY, n=256)
        for species, variance in expected[right].items():
            stderr = runs.stderr.variance[species]
            assert_within(runs.variance[species], stderr, variance, sigmas=3)
            assert abs(runs.variance[species] - expected[wrong][species]) > 10 * stderr
