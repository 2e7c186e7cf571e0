import jax
import numpy as np
import pytest
from helpers import parse

import mesokin as mk
from mesokin.deterministic import flow, jacobian
from mesokin.network.state import UNCHANGED


def binding_network(seed, size):
    """Proteins that bind in random pairs and are converted in their complexes, so totals hold."""
    rng, lines = np.random.default_rng(seed), ["P0 => P1, k * P0 / (1 + P2 * P3); k = 2"]
    for j in range(3 * size):
        a, b, c = rng.choice(size, 3, replace=False)
        lines.append(f"P{a} + P{b} <-> C{j}, {rng.uniform(1, 9)}, {10 ** rng.uniform(-1, 3)}")
        lines += [f"C{j} -> P{a} + P{c}, 1"] if j % 9 == 0 else []
    return parse("\n".join([*lines, *(f"P{i} = {rng.uniform(1, 2)}" for i in range(size))]))


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_sparse_solve_is_the_dense_one(seed):
    kinetics = binding_network(seed, 30).kinetics()
    y = np.random.default_rng(seed).uniform(0, 1, len(kinetics.initial))
    moving, totals = (True,) * len(y), flow.RateFlow(kinetics)._totals
    assert jacobian._system(kinetics.structure, totals, moving, True).plan.eliminated > len(y) / 2

    @jax.jit
    def residual(kinetics, y):
        def drift(y):
            return kinetics.drift(kinetics.at_start.holding(y))

        b = drift(y)
        x = flow.RateFlow(kinetics).linear_solver(0.0, y, UNCHANGED)(0.3)(b)
        return (0.3 * x - jax.jvp(drift, (y,), (x,))[1] - b) / abs(b).max()

    np.testing.assert_allclose(residual(kinetics, y), 0, atol=1e-11)


@pytest.mark.slow
def test_a_gradient_through_the_sparse_solve():
    net = binding_network(2, 30)

    def final(k):
        return mk.ode(net.set(k=k), [1.0])["P1"][0]

    np.testing.assert_allclose(jax.grad(final)(2.0), (final(2.001) - final(1.999)) / 0.002, 1e-4)


@pytest.mark.slow
def test_a_tied_species_that_starts_at_zero_does_not_stall_the_solve(data_dir):
    net = mk.load(data_dir / "biomodels/BIOMD0000000011.xml")
    assert mk.ode(net, [100.0], max_steps=3000).ok


@pytest.mark.slow
def test_rounding_in_rare_and_absent_species_does_not_stall_the_solve(data_dir):
    """Calmodulin without calcium: its rarest form is tied, and 170 others stay at zero."""
    net = mk.load(data_dir / "biomodels/BIOMD0000000574.xml")
    course = mk.ode(net, np.linspace(0, 100, 11), max_steps=1000)
    np.testing.assert_allclose(course["cam_TT_ABCD_0"], 0, atol=1e-18)
