import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse, reference

import mesokin as mk
from mesokin.network.structure import Unit
from mesokin.noise.accuracy.expansion import third_cumulant

PAIRS = parse("0 -> X, k; 2 X -> Y, 1; X + Y -> Y, 1; Y -> 0, 1", {"k": 3}, volume=10)


@pytest.mark.slow
def test_the_corrections_of_a_small_network():
    better = mk.lna(PAIRS).corrected()
    assert np.asarray(better.mean) == pytest.approx([1 + 2 / 210, 1 + 1 / 420], rel=1e-10)
    assert better.variance["X"] == pytest.approx(5 / 60 + 0.0625364773 / 100, rel=1e-9)
    assert better.mean_error["X"] == pytest.approx(2 / 210)
    assert better.variance_error["X"] == pytest.approx(0.0625364773 / 10 / (5 / 6))
    assert better.plot().patches[0].get_width() == better.variance_error["X"]
    for counts in (better.counts(), mk.lna(PAIRS).counts().corrected()):
        assert counts["X"] == pytest.approx(10 * float(better["X"]))
        assert counts.fano["X"] == pytest.approx(float(better.fano["X"]))


@pytest.mark.slow
def test_only_curved_formulas_of_a_poisson_species_need_correcting():
    better = mk.lna(parse("0 <-> X, 3, 1; cube := X^3; flat := (X - 3)^2", volume=10)).corrected()
    assert (better.mean_error["X"], better.variance_error["X"]) == (0, 0)
    # For a Poisson count of mean m: E n³ = m³ + 3m² + ..., var n³ = 9m⁵ + 54m⁴ + ...
    assert better["cube"] == pytest.approx((30**3 + 3 * 30**2) / 1e3)
    assert better.variance["cube"] == pytest.approx((9 * 30**5 + 54 * 30**4) / 1e6)
    assert better.variance["flat"] == pytest.approx(2 * 0.3**2)
    assert better.variance_error["flat"] > 1e6


@pytest.mark.slow
def test_what_has_no_corrections_is_refused():
    with pytest.raises(mk.ModelError, match="only stationary noise"):
        mk.lna(parse("0 <-> X, 3, 1"), [1.0]).corrected()
    with pytest.raises(mk.ModelError, match=r"use lna\(net\).corrected"):
        mk.sslna(reference("two_stage"), fast="M").corrected()


def test_the_third_cumulant_keeps_its_digits_when_stiff():
    rng = np.random.default_rng(0)
    rates, source = np.array([1e-5, 1.0, 1e7]), rng.normal(size=(3, 3, 3))
    exact = source / (rates[:, None, None] + rates[:, None] + rates)
    assert third_cumulant(-jnp.diag(rates), source) == pytest.approx(exact, rel=1e-11)
    jacobian, one = rng.normal(size=(3, 3)) - np.diag([3, 30, 300]), np.eye(3)
    factors = ((jacobian, one, one), (one, jacobian, one), (one, one, jacobian))
    whole = sum(np.kron(a, np.kron(b, c)) for a, b, c in factors)
    exact = np.linalg.solve(-whole, source.ravel())
    assert third_cumulant(jacobian, source).ravel() == pytest.approx(exact, rel=1e-9)
    assert np.isnan(third_cumulant(-jacobian, source)).all()


@pytest.mark.slow
def test_an_enzyme_with_a_conserved_total_and_a_product():
    better = mk.lna(reference("enzyme_mm")).corrected()
    assert (better["S"], better.variance["S"]) == pytest.approx((100.0498753, 15.5001311), abs=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "net",
    [
        parse("2 A <-> B, 1, 2; A + B <-> C, 3, 1; A = 3; share := C / (1 + A)"),
        mk.Network(
            [
                mk.Reaction("0", "2 X", law="3 / (1 + X^2)"),
                mk.Reaction("X", "0", law="4 * X / (1 + X)"),
                mk.Reaction("3 X", "0", "crowding"),
            ],
            formulas={"crowding": "1 / (1 + X)"},
            units={"X": Unit(relative_volume=2.0)},
        ),
    ],
    ids=["a conserved total", "whole laws in a compartment"],
)
def test_the_error_left_falls_with_the_square_of_the_volume(net):
    def errors(volume):
        sized = net.set(volume=volume)
        exact, noise = mk.master_equation(sized, tol=1e-13), mk.lna(sized)
        return [
            np.array([x.mean.array / exact.mean.array, x.variance.array / exact.variance.array]) - 1
            for x in (noise, noise.corrected())
        ]

    (plain, left), (plain_after, left_after) = errors(80), errors(160)
    assert plain / plain_after == pytest.approx(np.full(plain.shape, 2), rel=0.1)
    assert left / left_after == pytest.approx(np.full(left.shape, 4), rel=0.1)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_corrections_under_transforms():
    def error(k):
        return mk.lna(PAIRS.set(k=k)).corrected().variance_error["X"]

    slope = float(error(3.0001) - error(2.9999)) / 2e-4
    assert jax.jit(jax.grad(error))(3.0) == pytest.approx(slope, rel=1e-6)
    assert jax.jacfwd(error)(3.0) == pytest.approx(slope, rel=1e-6)
    batch = jax.vmap(lambda k: mk.lna(PAIRS.set(k=k)))(jnp.array([3.0, -1.0])).corrected()
    assert batch.ok.tolist() == [True, False]
    assert batch.variance_error["X"] == pytest.approx([float(error(3.0)), np.nan], nan_ok=True)
