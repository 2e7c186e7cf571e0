"""Branches, folds and Hopf points against closed forms."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import parse
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import mesokin as mk

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
# dx/dt = k + c x² - d x³ - g x
CUBIC = parse(
    "0 -> X, k; 2 X -> 3 X, c; 3 X -> 2 X, d; X -> 0, g; X = 100",
    {"k": 100.0, "c": 0.015, "d": 1 / 60000, "g": 3.5},
)
TOGGLE = parse(
    "0 => A, a / (1 + (B / 12)^2); 0 => B, e * a / (1 + (A / 12)^2); A -> 0, 1; B -> 0, 1"
    "; a = 50; e = 1; A = 47; B = 3"
)
BRUSSELATOR = "0 -> X, a; X -> Y, b; 2 X + Y -> 3 X, 1; X -> 0, 1; a = 1; b = 1.5; X = 1; Y = 1"


def folds_of_cubic(c, d, g):
    x = np.sort(np.roots([-3 * d, 2 * c, -g]))[::-1]
    return g * x + d * x**3 - c * x**2, x


def crossings(diagram, value):
    """How many steady states the branches have at this value."""
    sides = (np.asarray(branch[diagram.parameter]) > value for branch in diagram.branches)
    return sum(np.sum(side[1:] != side[:-1]) for side in sides)


def test_a_cubic_has_its_folds_its_stability_and_the_noise_of_each_state():
    diagram = mk.continuation(CUBIC, "k", (1, 400))
    assert_allclose(diagram.folds["k"], [55.719096, 244.280904], 1e-8)
    assert_allclose(diagram.folds["X"], [441.421356, 158.578644], 1e-8)
    assert [fold["X"] for fold in diagram.folds] == list(diagram.folds["X"])
    assert not diagram.hopf
    assert not diagram.branch_points

    (branch,) = diagram.branches
    k, x, stable = map(np.asarray, (branch["k"], branch["X"], branch.stable))
    assert (k[0], k[-1]) == (1, 400)
    assert_allclose(k + 0.015 * x**2, x**3 / 60000 + 3.5 * x, 1e-10)
    slope = 0.03 * x - x**2 / 20000 - 3.5
    assert np.array_equal(stable, slope < -1e-8)
    variance = np.where(stable, (k + 0.015 * x**2) / -np.where(stable, slope, 1), np.nan)
    assert_allclose(branch.variance["X"], variance, 1e-7)
    assert_allclose(branch.fano["X"], variance / x, 1e-7)
    assert_allclose(branch.cv["X"], variance**0.5 / x, 1e-7)


@pytest.mark.parametrize("seed", range(6))
def test_folds_are_found_at_any_scale_in_any_range_and_close_to_the_cusp(seed):
    rng = np.random.default_rng(seed)
    size, pace = 10 ** rng.uniform(-9, 9, 2)
    # The folds meet at g = 4.5.
    c, d, g = pace * np.array([0.015 / size, 1 / 60000 / size**2, 4.5 - 10.0 ** -(seed - 0.0)])
    k, x = folds_of_cubic(c, d, g)
    bounds = k.mean() * 10 ** rng.uniform([-6, 0.5], [-1, 6])
    diagram = mk.continuation(CUBIC.set(k=k.mean() / 3, c=c, d=d, g=g), "k", bounds)
    assert len(diagram.branches) == 1
    assert_allclose(diagram.folds["k"], k, 1e-10)
    assert_allclose(diagram.folds["X"], x, 1e-7)


def test_branches_that_meet_only_outside_the_range_are_all_found():
    diagram = mk.continuation(CUBIC, "k", (100, 200))
    assert [bool(np.all(x.stable)) for x in diagram.branches] == [True, False, True]
    assert not diagram.folds


def test_the_diagram_prints_tabulates_and_draws():
    diagram = mk.continuation(CUBIC, "k", (1, 400))
    assert "1 branch, 2 folds" in repr(diagram)
    assert "244.281" in repr(diagram.folds)
    table = diagram.to_dataframe()
    assert list(table.columns) == ["k", "stable", "point", "X", "sd of X"]
    assert_allclose(table[table["point"] == "fold"]["k"], [244.280904, 55.719096], 1e-8)
    ax = diagram.plot()
    assert [line.get_linestyle() for line in ax.lines] == ["-", "-", "--", "None"]
    assert_allclose(ax.lines[2].get_xdata()[[0, -1]], [244.280904, 55.719096], 1e-8)
    assert (ax.get_xlabel(), ax.get_ylabel(), len(ax.collections)) == ("k", "X", 1)
    plt.close("all")


def test_bad_arguments_are_named():
    with pytest.raises(mk.UnknownNameError, match="did you mean 'k'"):
        mk.continuation(CUBIC, "K", (1, 2))
    for bounds in (1.0, (1, 1), (1, np.inf), (1, 2, 3), "ab"):
        with pytest.raises(mk.ModelError, match="two different finite numbers"):
            mk.continuation(CUBIC, "k", bounds)
    with pytest.raises(mk.ModelError, match="negative"):
        mk.continuation(CUBIC, "k", (-1, 2))
    with pytest.raises(mk.ModelError, match="jit and vmap hide"):
        jax.jit(lambda net: mk.continuation(net, "k", (1, 2)))(CUBIC)
    with pytest.raises(mk.ModelError, match="cannot take division"):
        mk.continuation(parse("0 -> X, k; k = 1; divide after 1"), "k", (1, 2))


@slow
def test_a_fold_has_its_derivative_and_a_branch_has_none():
    def read(values):
        diagram = mk.continuation(CUBIC.set(c=values[0], g=values[1]), "k", (1, 400))
        return diagram.folds["k"], diagram.folds["X"], diagram.branches[0]["X"][3]

    by_k, by_x, by_branch = jax.jacrev(read)(np.array([0.015, 3.5]))
    x = folds_of_cubic(0.015, 1 / 60000, 3.5)[1]
    assert_allclose(by_k, np.c_[-(x**2), x], 1e-8)
    assert_allclose(by_x, np.c_[2 * x, -np.ones(2)] / (x / 1e4 - 0.03)[:, None], 1e-8)
    assert np.isnan(by_branch).all()


@slow
def test_a_symmetric_toggle_has_a_pitchfork_and_a_nearly_symmetric_one_has_a_fold():
    diagram = mk.continuation(TOGGLE, "a", (0, 100))
    assert_allclose(diagram.branch_points.values, [[24, 12, 12]], 1e-6)
    assert (len(diagram.folds), crossings(diagram, 20), crossings(diagram, 25)) == (0, 1, 3)
    middle, sides = diagram.branches
    assert_allclose(middle["A"], middle["B"], 1e-9)
    assert np.array_equal(middle.stable, middle["a"] < 24 - 1e-5)
    assert_allclose(sides["A"] * sides["B"], 144, 1e-7)
    assert np.sum(~sides.stable) == 1

    for excess in (1e-2, 1e-7):
        diagram = mk.continuation(TOGGLE.set(e=1 + excess), "a", (5, 100))
        assert (len(diagram.folds), len(diagram.branch_points)) == (1, 0)
        assert np.all(diagram.branches[0].stable)
        fold = diagram.folds[0]
        a, b = fold["A"] / 12, fold["B"] / 12
        assert_allclose(4 * (a * b) ** 2, (1 + a**2) * (1 + b**2), 1e-9)


@slow
@exhaustive
def test_the_brusselator_has_its_hopf_point_and_period_with_their_derivatives():
    net = parse(BRUSSELATOR)
    diagram = mk.continuation(net, "b", (0.5, 4))
    assert_allclose(diagram.hopf.values, [[2, 1, 2]], 1e-10)
    assert_allclose(diagram.hopf.period, [2 * np.pi], 1e-10)
    assert np.array_equal(diagram.branches[0].stable, diagram.branches[0]["b"] < 2 - 1e-9)

    def read(a):
        hopf = mk.continuation(net.set(a=a), "b", (0.5, 4)).hopf
        return hopf["b"][0], hopf.period[0]

    # b = 1 + a², and the frequency is a.
    assert_allclose(jax.jacfwd(read)(1.2), [2.4, -2 * np.pi / 1.2**2], 1e-9)
    with pytest.raises(mk.ModelError, match="first derivatives only"):
        jax.hessian(read)(1.2)


@slow
def test_a_total_can_be_the_parameter_and_a_branch_ends_where_a_species_runs_out():
    net = parse("S + I -> 2 I + Cases, 0.02; I -> S, 1; S = 99; I = 1")
    diagram = mk.continuation(net, "S", (1, 200))
    assert_allclose(diagram.branch_points["S(0)"], [49], 1e-7)
    healthy, endemic = diagram.branches
    assert not np.any(healthy["I"])
    assert np.array_equal(healthy.stable, healthy["S(0)"] < 49 - 1e-4)
    assert_allclose(endemic["I"], endemic["S(0)"] - 49, atol=1e-5)
    assert_allclose(endemic.variance["I"][1:], 50, 1e-6)
    with pytest.raises(mk.UnknownNameError, match="only accumulates"):
        endemic["Cases"]


@slow
@exhaustive
def test_an_isola_is_a_closed_loop_and_signed_variables_have_no_noise():
    net = parse("x' = 1 - x^2 - (p - 2)^2; p = 10; x = 1")
    diagram = mk.continuation(net, "p", (-5, 5))
    (loop,) = diagram.branches
    assert_allclose(diagram.folds.values, [[1, 0], [3, 0]], atol=1e-9)
    assert_allclose(loop.values.array[0], loop.values.array[-1])
    assert np.array_equal(loop.stable, loop["x"] > 1e-9)
    with pytest.raises(mk.ModelError, match="rate rule"):
        _ = loop.variance
    with pytest.raises(mk.SolveError, match="no isolated steady state"):
        mk.continuation(net, "p", (4, 5))


@slow
@exhaustive
def test_a_side_loop_between_two_searches_is_found_from_its_branch_points():
    net = parse("x' = (0.01 - (p - 2)^2) * (x - 1) - (x - 1)^3; p = 0; x = 1")
    diagram = mk.continuation(net, "p", (0, 5), searches=2)
    assert_allclose(diagram.branch_points["p"], [1.9, 2.1], 1e-6)
    assert (crossings(diagram, 2.01), len(diagram.branches), len(diagram.folds)) == (3, 2, 0)


@slow
@exhaustive
def test_a_double_phosphorylation_with_three_totals_agrees_with_the_search_at_every_value():
    net = parse(
        """
        M + K <-> MK, 0.02, 1; MK -> Mp + K, 0.01; Mp + K <-> MpK, 0.032, 1; MpK -> Mpp + K, 15
        Mpp + F <-> MppF, 0.045, 1; MppF -> MpF, 0.092; MpF <-> Mp + F, 1, 0.01
        Mp + F <-> MpG, 0.01, 1; MpG -> MF, 0.5; MF <-> M + F, 0.086, 0.0011
        M = 500; K = 50; F = 100
        """
    )
    diagram = mk.continuation(net, "K", (1, 1000))
    low, high = diagram.folds["K(0)"]
    for value, count in ((0.999 * low, 1), (1.001 * low, 3), (0.999 * high, 3), (1.001 * high, 1)):
        assert len(mk.steady_states(net.set(K=value))) == count
    (branch,) = diagram.branches
    assert_allclose(branch["K"] + branch["MK"] + branch["MpK"], branch["K(0)"], 1e-10)
    noise = mk.lna(net.set(K=branch["K(0)"][5]))
    assert_allclose(branch.variance["Mpp"][5], noise.variance["Mpp"], 1e-6)


@slow
@exhaustive
def test_a_delay_has_its_hopf_point_with_its_derivative():
    net = parse(
        "0 => N, a / (1 + P^4), then N -> P after tau; P -> 0, 1; a = 5; tau = 0.1; volume = 100"
    )

    def exact(a):
        p = brentq(lambda p: a / (1 + p**4) - p, 0, a, xtol=1e-14)
        gain = 4 * p**4 / (1 + p**4)
        frequency = np.sqrt(gain**2 - 1)
        return np.array([np.arccos(-1 / gain), 2 * np.pi]) / frequency

    def read(a):
        hopf = mk.continuation(net.set(a=a), "tau", (0.1, 4)).hopf
        return hopf["tau"], hopf.period

    (tau, period), slopes = jax.jvp(read, (5.0,), (1.0,))
    first, length = exact(5.0)
    assert_allclose(tau, [first, first + length], 1e-5)
    assert_allclose(period, length, 1e-5)
    assert_allclose([x[0] for x in slopes], (exact(5.0001) - exact(4.9999)) / 2e-4, 1e-4)
    (branch,) = mk.continuation(net, "tau", (0.1, 4)).branches
    assert np.array_equal(branch.stable, branch["tau"] < tau[0])
    assert_allclose(branch.variance["P"][0], mk.lna(net).variance["P"], 1e-6)


@slow
@exhaustive
def test_a_corner_is_passed_a_jump_is_reported_and_a_branch_may_run_off():
    corner = parse("0 => X, k + min(X^2, 1); X -> 0, 1.5; k = 0.1")
    diagram = mk.continuation(corner, "k", (0.1, 2))
    assert_allclose(diagram.folds["k"], [0.5, 0.5625], 1e-6)
    jump = parse("0 => X, k + piecewise(2, X > 1, 0); X -> 0, 1; k = 0.1")
    with pytest.warns(mk.MesokinWarning, match="beyond k = 1: a rate law may jump"):
        assert len(mk.continuation(jump, "k", (0.1, 2)).branches) == 2
    (branch,) = mk.continuation(
        parse("0 -> X, 1; X -> 2 X, k; X -> 0, 1; k = 0"), "k", (0, 2)
    ).branches
    assert branch["X"][-1] > 1e6
    assert_allclose(branch["X"] * (1 - branch["k"]), 1, 1e-6)
