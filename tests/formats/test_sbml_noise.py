"""What the noise methods make of SBML's laws and units."""

import jax
import numpy as np
import pytest

import mesokin as mk

pytestmark = pytest.mark.slow
KEY, N = jax.random.key(0), 20_000


@pytest.mark.parametrize(
    ("law", "rate", "slope"),
    [
        ("k * A * A", lambda x: x * x, lambda x: 2 * x),
        ("k * A * (A - 1) / 2", lambda x: x * (x - 1) / 2, lambda x: x - 0.5),
    ],
)
def test_a_dimerisation_law_is_taken_literally_by_every_method(model, law, rate, slope):
    model.species(A=3.0, amounts=True)
    model.parameters(k=0.1, feed=0.0)
    model.reaction("2 A ->", law)
    model.reaction("-> A", "feed")
    net = model.load()

    # Three molecules can react once, and the one that is left cannot.
    fired = -np.expm1(-0.1 * rate(3))
    assert mk.master_equation(net, [1.0]).mean["A"] == pytest.approx(3 - 2 * fired)
    runs = mk.simulate(net, [1.0], key=KEY, n=N)
    assert abs(runs.mean["A"] - (3 - 2 * fired)) < 4 * 2 * np.sqrt(fired * (1 - fired) / N)

    # This feed holds the rate equations at 20, where the diffusion is (1 + 4 / 2) times the feed.
    feed = 2 * 0.1 * rate(20)
    noise = mk.lna(net.set(feed=feed))
    assert noise.mean["A"] == pytest.approx(20)
    assert noise.variance["A"] == pytest.approx(3 * feed / (2 * 2 * 0.1 * slope(20)))


def test_molecule_numbers_across_compartments_are_poisson(new_model):
    model = new_model(level=2, size=2e-15)
    model.unit("substance", "mole", -9)
    model.compartment("nucleus", 5e-16)
    model.species(A=0.0)
    model.species(N=0.0, inside="nucleus")
    model.reaction("-> A", "cell * 30")
    model.reaction("A -> N", "cell * A")
    model.reaction("N ->", "nucleus * 2 * N")
    counts = mk.lna(model.load()).counts()
    flux = 30 * 2e-15 * 6.02214076e14
    np.testing.assert_allclose(counts.mean.array, [flux, flux / 2], rtol=1e-9)
    np.testing.assert_allclose(counts.covariance, np.diag([flux, flux / 2]), atol=1e-8)


def test_amounts_can_be_simulated_in_a_compartment_that_changes_size(model):
    model.species(A=0.0, amounts=True)
    model.reaction("-> A", "3 * cell")
    model.event("time >= 1", cell="2 * cell")
    runs = mk.simulate(model.load(), [2.0], key=KEY, n=N)
    assert abs(runs.amounts().mean["A"] - 9) < 4 * np.sqrt(9 / N)
    np.testing.assert_allclose(runs.concentrations()["A"], runs["A"] / 2)
    summary = mk.simulate(model.load(), [2.0], key=KEY, n=N, keep=mk.Streamed())
    np.testing.assert_allclose(summary.fano["A"], runs.fano["A"])
    with pytest.raises(mk.ModelError, match="compartment of A changes size"):
        summary.concentrations()
