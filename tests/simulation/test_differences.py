"""Derivatives by coupled differences, against closed forms and the master equation."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    KEY,
    assert_distributed,
    assert_within,
    master_equation,
    parse,
    poisson,
    sampled_in_ci,
)
from scipy import stats

import mesokin as mk
from mesokin.simulation.coupled import differences as coupled
from mesokin.simulation.coupled.together import simulate_together

exhaustive = pytest.mark.exhaustive


def replicas(f, point, count=16):
    """The derivative of `f(point, key)` for each of some keys."""
    slope = jax.jacrev(f)
    return np.asarray(jax.jit(lambda x, keys: jax.lax.map(lambda key: slope(x, key), keys))(
        jnp.asarray(point, float), jax.random.split(KEY, count)
    ))  # fmt: skip


def assert_slopes(f, point, exact, **options):
    found = replicas(f, point)
    assert_within(found.mean(axis=0), stats.sem(found), exact, sigmas=4.5, **options)


def assert_covered(f, point, exact):
    """The share of 200 intervals at 95% that cover has a standard error of 1.5%."""
    found = replicas(f, point, 200 * 16).reshape(200, 16, *exact.shape)
    covered = abs(found.mean(axis=1) - exact) <= stats.t.isf(0.025, 15) * stats.sem(found, axis=1)
    assert (abs(covered.mean(axis=0) - 0.95) <= 0.045).all()


def differences(f, point, h=1e-5):
    steps = np.diag(h * np.ones(len(point)))
    return np.stack([(f(*point + x) - f(*point - x)) / (2 * x.sum()) for x in steps], axis=-1)


def moments(runs, name="X"):
    return jnp.append(runs.mean[name], runs.variance[name])


PULSE = parse("0 -> X, k * (t < T); X -> 0, g; k = 10; g = 1; T = 1.5; X = 20")


def pulse_moments(k, g, T, X, volume, t=2.0):
    made, left = k / g * (1 - np.exp(-g * T)) * np.exp(-g * (t - T)), np.exp(-g * t)
    return np.array([made + X * left, (made + X * left * (1 - left)) / volume])


def test_a_pair_shares_what_it_can_and_each_run_keeps_its_law():
    low, high = (parse("0 -> X, k; X -> 0, 1", {"k": k}) for k in (10.0, 11.0))
    first, second = simulate_together(low, high, [3.0], key=KEY, n=4000)["X"][..., 0]
    assert_distributed(first, poisson(10 * (1 - np.exp(-3))))
    assert_distributed(second, poisson(11 * (1 - np.exp(-3))))
    assert_distributed(second - first, poisson(1 - np.exp(-3)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "volume", "n"),
    [
        (mk.Exact(control_variates=False), 1.0, 6000),
        pytest.param(mk.TauLeap(), 100.0, 4000, marks=pytest.mark.exhaustive),
        (mk.Langevin(), 100.0, 1000),
    ],
    ids=["exact", "leaps", "Langevin"],
)
def test_a_switching_time_an_initial_count_and_the_volume(method, volume, n):
    def f(net, key):
        return moments(mk.simulate(net, [2.0], key=key, n=n, method=method))

    names, point = ["k", "g", "T", "X", "volume"], np.array([10, 1, 1.5, 20, volume])
    found = mk.sensitivity(f, PULSE.set(volume=volume), key=KEY)
    exact = differences(pulse_moments, point) * point / pulse_moments(*point)[:, None]
    estimate, stderr = (np.array([x[k] for k in names]).T for x in (found, found.stderr))
    assert_within(estimate[0], stderr[0], exact[0], precision=0.01)
    assert_within(estimate[1], stderr[1], exact[1], precision=0.15)


def test_pairs_are_run_only_for_a_derivative_that_needs_them():
    def runs_pairs(f):
        return "_run_pairs" in str(jax.make_jaxpr(f)(1.0))

    def by(name):
        return lambda x: mk.simulate(PULSE.set({name: x}), [2.0], key=KEY, n=100).mean["X"][0]

    assert not runs_pairs(by("T"))
    assert not runs_pairs(jax.grad(by("k")))
    assert runs_pairs(jax.grad(by("T")))


@pytest.mark.slow
def test_no_molecules_need_no_pairs_for_a_sensitivity(monkeypatch):
    monkeypatch.delattr(coupled, "_run_pairs")
    net, plain = parse("0 -> X, 6; volume = 2"), mk.Exact(control_variates=False)
    found = mk.sensitivity(
        lambda net: mk.simulate(net, [1.0], key=KEY, n=20_000, method=plain).variance["X"][0], net
    )
    assert_within(found["volume"], found.stderr["volume"], -1)
    assert found["X"] == 0


def test_paths_and_second_derivatives_are_refused():
    def runs(x):
        return mk.simulate(PULSE.set(X=x), [2.0], key=KEY, n=100, method=mk.Langevin())

    with pytest.raises(mk.ModelError, match=r"use runs\.mean"):
        jax.make_jaxpr(jax.grad(lambda x: runs(x)["X"].var()))(5.0)
    with pytest.raises(mk.ModelError, match="first derivatives only"):
        jax.make_jaxpr(jax.hessian(lambda x: runs(x).mean["X"][0]))(5.0)


@pytest.mark.slow
def test_an_output_at_the_time_of_a_dose_has_no_derivative_by_that_time():
    net = parse("X -> 0, 1; when t >= T: X = X + dose; T = 1; dose = 10.5")

    def f(x, key):
        return mk.simulate(net.set(T=x[0], dose=x[1]), [0.5, 1.0, 2.0], key=key, n=16_000).mean["X"]

    found = replicas(f, [1.0, 10.5])
    assert (found[:, 0] == 0).all()
    assert np.isnan(found[:, 1, 0]).all()
    later = np.column_stack([found[:, 1, 1], found[:, 2]])
    assert_within(later.mean(axis=0), stats.sem(later), [1, 10.5 / np.e, 1 / np.e], precision=0.02)


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("keep", [None, mk.Streamed(histograms={"X": [-0.25, 0.25]})])
def test_the_knots_of_a_brief_late_pulse_in_every_statistic(keep):
    def f(x, key):
        net = parse("0 -> X, u", {"u": mk.Input(jnp.append(0.0, x), [0.0, 1.0, 0.0], "step")})
        runs = mk.simulate(net.set(volume=2.0), [200.0], key=key, n=80_000, keep=keep)
        none = runs.histogram("X").fractions[:, 0] if keep else runs.probability("X == 0")
        return jnp.append(moments(runs.counts()), none)

    assert_slopes(f, [100.0, 100.5], np.outer([2, 2, -2 / np.e], [-1, 1]))


@pytest.mark.slow
@exhaustive
def test_a_threshold_and_a_count_move_by_whole_molecules():
    """A first passage against the master equation, with the stairs on either side."""

    def passed(most, start):
        def rates(x):
            return (5.0 * (x < most), x * (x < most) * (x - 1) / 10)

        return master_equation([(1,), (-2,)], rates, (round(start),), [20], 2.0)[round(most)]

    def f(x, key):
        net = parse("0 -> X, 5; 2 X -> 0, 0.1", initial={"X": x[1]}).extended(
            parameters={"most": x[0]}
        )
        return mk.first_passage(net, "X >= most", t_max=2.0, key=key, n=4000).probability

    assert_slopes(f, [9.0, 3.0], differences(passed, np.array([9.0, 3.0]), 1.0))


@pytest.mark.slow
@exhaustive
def test_a_staircase_that_is_no_plain_count_has_no_derivative():
    net = parse("0 -> X, k; when X^2 >= c: X = 0; when t >= T: k = 0; k = 5; c = 9; T = 1; X = 1")
    slopes = jax.grad(lambda net: mk.simulate(net, [2.0], key=KEY, n=400).mean["X"][0])(net)
    assert np.isnan([slopes.parameters["c"], slopes.volume]).all()
    assert np.isfinite([slopes.parameters["k"], slopes.parameters["T"], slopes.initial["X"]]).all()


@pytest.mark.slow
@exhaustive
def test_a_conserved_total_and_the_volume_at_rest():
    net = parse("A <-> B, 1, 3; A = 8; volume = 2")

    def f(net, key):
        rest = mk.stationary(net, key=key, n=128, timing=(3.0, 20.0))
        return jnp.array([rest.mean["A"], rest.variance["A"]])

    found = mk.sensitivity(f, net, key=KEY)
    estimate, stderr = (np.array([x["A"], x["volume"]]) for x in (found, found.stderr))
    assert_within(estimate, stderr, [[1, 1], [0, -1]], precision=0.1)


@pytest.mark.slow
@exhaustive
def test_a_fixed_cycle_and_a_fixed_delay_at_rest():
    net = parse("0 -> N, 20, then N -> 0 after tau; 0 -> A, 20; divide after T; T = 1; tau = 0.3")

    def f(x, key):
        cells = net.set(T=x[0], tau=x[1])
        rest = mk.stationary(cells, key=key, n=1024, timing=(8.0, 10.0), sampling="lineage")
        return jnp.array([rest["A"], rest["N"]])

    # Of the molecules that wait, those made before the last division are halved.
    def exact(T, tau):
        return 20 * np.array([1.5 * T, tau - tau**2 / (4 * T)])

    assert_slopes(f, [1.0, 0.3], differences(exact, np.array([1.0, 0.3])))


@pytest.mark.slow
@exhaustive
def test_a_rate_rule_and_a_large_network():
    def ruled(x, key):
        net = parse("L' = g * L; 0 -> A, 5 * L", {"g": x[0]}, {"L": x[1]})
        return mk.simulate(net, [2.0], key=key, n=2000).mean["A"][0]

    exact = differences(lambda g, L: 5 * L * np.expm1(2 * g) / g, np.array([0.5, 1.0]))
    assert_slopes(ruled, [0.5, 1.0], exact)

    chain = parse("\n".join(f"X{i} -> X{i + 1}, 1" for i in range(130)))

    def second(x, key):
        return mk.simulate(chain.set(X0=x[0]), [2.0], key=key, n=1100, keep="X2").mean["X2"][0]

    assert_slopes(second, [5.0], [stats.poisson.pmf(2, 2.0)])


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("method", [mk.Exact(), mk.Langevin()], ids=["exact", "Langevin"])
def test_a_batch_of_populations_by_a_count_and_an_age(method):
    """Each cell divides once between the last two outputs."""
    net = parse("A -> B, 0.1; divide after gamma(2, 0.1); when age >= a: A = A + 50; a = 0.5")

    def f(x, key):
        def run(count):
            cells, ts = net.set(A=count, a=x[1]), [0.5, 1.0, 3.0]
            return mk.simulate(cells, ts, key=key, n=800, method=method, sampling="population")

        return jax.vmap(run)(x[0] * jnp.array([1.0, 2.0])).counts().mean["A"]

    found = replicas(f, [1000.0, 0.5])
    assert np.isnan(found[:, :, 0, 1]).all()
    by_count = np.outer([1, 2], np.exp(-0.1 * np.array([0.5, 1, 3])) / [1, 1, 2])
    assert_within(found[..., 0].mean(axis=0), stats.sem(found[..., 0]), by_count, sigmas=4.5)
    by_age = found[:, :, 1, 1]
    assert_within(by_age.mean(axis=0), stats.sem(by_age), 5 * np.exp(-0.05), 4.5, precision=0.1)


class Gain(eqx.Module):
    weights: jax.Array

    def __call__(self, values):
        return 1000 * jnp.sum(self.weights**2)


@pytest.mark.slow
@pytest.mark.parametrize("method", sampled_in_ci(["TauLeap", "Langevin"]))
def test_weights_and_cells_that_differ_in_an_approximate_method(method):
    def f(x, key):
        reactions = [mk.Reaction("0", "X", law=Gain(x[:2])), mk.Reaction("0", "X", "k * r")]
        net = mk.Network(reactions, {"k": "lognormal(m, 0.3)", "m": x[2], "r": 1.0})
        vary = {"r": np.linspace(0, 2000, 600)}
        return mk.simulate(
            net, [1.0], key=key, n=600, method=getattr(mk, method)(), vary=vary
        ).mean["X"][0]

    assert_slopes(f, [1.0, -0.5, 1.0], [2000, -1000, 1000])


@pytest.mark.slow
@exhaustive
def test_leaps_with_a_scarce_gene_and_bursts():
    net = parse(
        """off <-> on, kon, 1; on -> on + geometric(b) X, 2; 0 <-> X, k, 1
        off = 1; X = 3000; kon = 1; b = 20; k = 3000"""
    )

    def by(solve):
        return lambda x, key: solve(net.set(kon=x[0], b=x[1], k=3000 * x[2]), key).mean["X"][0]

    leaps = by(lambda net, key: mk.simulate(net, [2.0], key=key, n=3000, method=mk.TauLeap()))
    point = jnp.array([1.0, 20.0, 1.0])
    exact = jax.grad(by(lambda net, _: mk.lna(net, [2.0])))(point, None)
    found = replicas(leaps, point) / exact
    assert_within(found.mean(axis=0), stats.sem(found), 1.0, sigmas=4.5, precision=0.1)


@pytest.mark.slow
@exhaustive
def test_error_bars_cover_the_master_equation():
    net = parse("0 -> X, 8 * (t < T); 2 X -> 0, 0.2; T = 1; X = 6; volume = 1")

    def exact(T, X, volume):
        def stretch(p, k, t):
            def rates(x):
                return (k * volume, 0.2 * x * (x - 1) / volume)

            return sum(w * master_equation([(1,), (-2,)], rates, (x,), [30], t) for x, w in p if w)

        p, x = (
            stretch(enumerate(stretch([(round(X), 1)], 8, T)), 0, 1.5 - T),
            np.arange(31) / volume,
        )
        return np.array([p @ x, p @ x**2 - (p @ x) ** 2])

    def f(x, key):
        return moments(mk.simulate(net.set(T=x[0], X=x[1], volume=x[2]), [1.5], key=key, n=2000))

    point = np.array([1.0, 6.0, 1.0])
    slopes = differences(exact, point, np.array([1e-4, 1.0, 1e-4]))
    slopes[:, 2] += 6 * slopes[:, 1]
    assert_covered(f, point, slopes)


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("method", [mk.TauLeap(), mk.Langevin(0.003)], ids=["leaps", "Langevin"])
def test_error_bars_of_approximate_methods_cover_the_closed_form(method):
    """At its default `epsilon`, Langevin's time steps are off by 0.1%, far over its errors."""
    net = parse("0 -> X, k; X -> 0, g; k = 10; g = 1; X = 20; volume = 200")

    def f(x, key):
        changed = net.set(k=x[0], g=x[1], X=x[2])
        return moments(mk.simulate(changed, [1.0], key=key, n=192, method=method))

    point = np.array([10.0, 1.0, 20.0])
    assert_covered(f, point, differences(lambda k, g, X: pulse_moments(k, g, 1, X, 200, 1), point))
