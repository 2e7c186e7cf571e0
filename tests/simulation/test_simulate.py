import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import KEY, assert_distributed, assert_moments, master_equation, parse, poisson

import mesokin as mk

N = 20_000
METHODS = {"direct": mk.Exact(), "sparse": mk.Exact(sparse=True)}
# Zeroth to third order, a whole law and a modifier in one network.
MIXED = parse(
    """
    0 -> A, 4
    2 A -> B, 0.3
    B -> 2 A, 0.5
    2 A + B -> A + B, 0.1
    B => 0, 2 / (1 + A)
    A -> 0, 1 / (1 + B)
    A = 2
    volume = 2
    """
)
BIRTH_DEATH = parse("0 -> X, k; X -> 0, g; k = 10; g = 1")


@pytest.mark.parametrize("method", METHODS)
def test_the_whole_joint_distribution_against_the_master_equation(method):
    def propensities(a, b):
        pairs = a * (a - 1)
        return [
            8,
            0.15 * pairs,
            0.5 * b,
            0.025 * pairs * b,
            4 / (1 + a / 2) * (b > 0),
            a / (1 + b / 2),
        ]

    jumps = [(1, 0), (-2, 1), (2, -1), (-1, 0), (0, -1), (-1, 0)]
    runs = mk.simulate(MIXED, [0.3, 2.0], key=KEY, n=N, method=METHODS[method]).counts()
    for i, t in enumerate([0.3, 2.0]):
        exact = master_equation(jumps, propensities, (4, 0), (24, 15), t)
        assert_distributed(16 * runs["A"][:, i] + runs["B"][:, i], exact.ravel())


@pytest.mark.parametrize("method", METHODS)
def test_run_i_depends_only_on_the_key_and_i(method, monkeypatch):
    def simulate(n, ts=(1.0, 3.0), key=KEY):
        return mk.simulate(MIXED, ts, key=key, n=n, method=METHODS[method])

    many, few = simulate(N), simulate(3)
    np.testing.assert_array_equal(few.values, many.values.array[:3])
    np.testing.assert_array_equal(few.firings, many.firings[:3])
    assert not np.array_equal(simulate(3, key=jax.random.key(1)).values, few.values)
    np.testing.assert_array_equal(simulate(3, key=jax.random.PRNGKey(0)).values, few.values)
    np.testing.assert_array_equal(
        simulate(3, (0.0, 3.0)).values.array[:, 1], few.values.array[:, 1]
    )
    monkeypatch.setattr("mesokin.simulation.simulate.available_threads", lambda: 5)
    np.testing.assert_array_equal(simulate(N).values, many.values)


def test_transforms_give_the_same_numbers():
    ts = np.linspace(0, 2, 30)
    plain = [mk.simulate(BIRTH_DEATH.set(k=k), ts, key=KEY, n=5000) for k in (10.0, 3.0)]
    compiled = jax.jit(lambda net: mk.simulate(net, ts, key=KEY, n=5000))(BIRTH_DEATH)
    np.testing.assert_array_equal(compiled["X"], plain[0]["X"])
    for n in (2, 100):
        batch = jax.vmap(lambda k, n=n: mk.simulate(BIRTH_DEATH.set(k=k), ts, key=KEY, n=n))(
            jnp.array([10, 3, -1])
        )
        np.testing.assert_array_equal(batch["X"][:2], [runs["X"][:n] for runs in plain])
        assert batch.status.tolist() == [0, 0, mk.Status.INVALID_VALUES]
        assert np.isnan(batch.mean["X"][2]).all()


def test_firings_are_counted_and_outputs_may_repeat_or_start_late():
    runs = mk.simulate(BIRTH_DEATH.set(g=0), [1.0, 1.0], key=KEY, n=N)
    np.testing.assert_array_equal(runs["X"], np.stack([runs.firings] * 2, axis=1))
    assert_distributed(runs.firings, poisson(10))


def test_a_dead_network_ends_at_once():
    runs = mk.simulate(BIRTH_DEATH.set(k=0, X=5), [0.0, 1e300], key=KEY, n=N)
    assert (runs.mean["X"].tolist(), runs.firings.max()) == ([5, 0], 5)


def test_counts_are_not_held_in_float32():
    runs = mk.simulate(BIRTH_DEATH.set(k=100, g=0, X=2e15), [0.0, 1.0], key=KEY, n=N)
    assert_distributed(runs["X"][:, 1] - 2e15, poisson(100))


def test_volume_scales_the_noise():
    runs = mk.simulate(BIRTH_DEATH.set(volume=5), [0.0, 20.0], key=KEY, n=N)
    assert_moments(runs, "X", 10, 2)
    assert abs(runs.fano["X"][-1] - 1) < 4 * runs.stderr.fano["X"][-1]


def test_faults_of_other_simulators_side_by_side():
    net = parse(
        """
        W => 0, 2;  W = 3             # must not fire with nothing left
        X -> 0, 1;  X = 0.29 * 100    # whole but for rounding
        0 -> Y, 40
        A -> B + B, 1;  A = 10        # a species listed twice
        C -> 2 D, 1;  C = 10
        2 E -> F, 0.001;  E = 1000    # the same convention as the rate equations
        """
    )
    runs = mk.simulate(net, [0.0, 1.0], key=KEY, n=N)
    assert_moments(runs, "W", 1.21802)
    assert_distributed(runs["W"][:, 1], [0.32332, *scipy.stats.poisson.pmf([2, 1, 0], 2)])
    assert (runs["X"][:, 0] == 29).all()
    assert_distributed(runs["Y"][:, 1], poisson(40))
    assert_moments(runs, "B", 12.6424, 9.3018)
    assert_moments(runs, "D", 12.6424, 9.3018)
    assert runs.mean["E"][1] == pytest.approx(mk.ode(net, [1.0])["E"][0], abs=1)
    assert runs.mean["E"][1] == pytest.approx(333.3, abs=1)


def test_a_rare_reaction_beside_a_fast_one():
    net = parse("A <-> B, 1e3, 1e3; 0 -> X, 0.02; A = 1")
    assert_moments(mk.simulate(net, [1.0], key=KEY, n=N), "X", 0.02)


@pytest.mark.parametrize("size", [70, 200])
@pytest.mark.slow
def test_a_long_chain_in_either_layout(size):
    net = parse("\n".join(f"X{i} -> X{i + 1}, 1" for i in range(size)), initial={"X0": 50})
    runs = mk.simulate(net, [size - 10.0], key=KEY, n=600)
    molecules = np.asarray(runs.values)[:, 0].astype(int)
    assert (molecules.sum(axis=1) == 50).all()
    places = np.repeat(np.arange(size + 1), molecules.sum(axis=0))
    assert_distributed(places, scipy.stats.poisson.pmf(np.arange(size), size - 10))


def test_the_sparse_method_is_not_swamped_by_a_short_lived_species():
    net = parse("0 -> F, 1; F -> P, 1e9; P -> 0, 1")
    runs = mk.simulate(net, [10.0], key=KEY, n=4000, method=METHODS["sparse"])
    assert_distributed(runs["P"][:, 0], poisson(-np.expm1(-10)))


def test_rate_functions_formulas_and_species_outside_all_reactions():
    law = mk.Reaction("0", "X", law=lambda v: jnp.sum(jnp.array([v["L"], v["twice"]])))
    net = mk.Network(
        [law], initial={"L": 0.3}, species=["L"], formulas={"twice": "2 * L", "y": "X + t"}
    )
    runs = mk.simulate(net, [10.0], key=KEY, n=N)
    assert_distributed(runs["X"][:, 0], poisson(9))
    np.testing.assert_array_equal(runs["y"], runs["X"] + 10)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"X": 0.3}, "round to no molecules: raise volume="),
        ({"X": 1, "volume": 6e23}, "astronomically many firings: lower volume="),
        ({"X": 1, "volume": 1e14}, "astronomically many firings: lower volume="),
        ({"X": 2.0**53 - 2, "g": 0}, "2\\^53"),
    ],
)
def test_a_wrong_molecule_scale_is_refused_with_the_remedy(values, cause):
    with pytest.raises(mk.SolveError, match=cause):
        mk.simulate(BIRTH_DEATH.set(values), [0.0, 10.0], key=KEY, n=N)


def test_a_catalyst_that_rounds_away_is_refused_and_an_intermediate_is_not():
    net = parse("S + E <-> C, 1, 1; C -> P + E, 1; S = 20; E = 1; C = 0.01")
    assert mk.simulate(net, [0.0], key=KEY)["C"][0, 0] == 0
    with pytest.raises(mk.SolveError, match="round to no molecules"):
        mk.simulate(net.set(E=0.2), [0.0], key=KEY)


@pytest.mark.slow
def test_growth_that_could_never_finish_is_refused():
    with pytest.raises(mk.SolveError, match="astronomically many firings"):
        mk.simulate(parse("X -> 2 X, 1; X = 10"), [60.0], key=KEY, n=100)
    explosive = parse("2 X -> 3 X, 1; X = 10")
    assert (
        jax.jit(lambda net: mk.simulate(net, [60.0], key=KEY).status)(explosive)
        == mk.Status.TOO_MANY_FIRINGS
    )


def test_a_negative_propensity_is_an_error_and_its_rounding_is_not():
    net = parse("0 => X, H - 3 * 0.1 * X; H = 0.9")
    assert mk.simulate(net, [1000.0], key=KEY)["X"][0, 0] == 3
    with pytest.raises(mk.SolveError, match="propensity became negative"):
        mk.simulate(net.set(H=1), [1000.0], key=KEY)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"n": 0}, "whole number"),
        ({"n": 2.5}, "whole number"),
        ({"key": 0}, "jax.random.key"),
        ({"method": "exact"}, "Exact()"),
        ({"keep": "x"}, "did you mean 'X'"),
        ({"vary": {"k": [1, 2]}}, "one value for each of the 1 runs"),
        ({"vary": {"K": [1]}}, "did you mean 'k'"),
        ({"start": {"x": 1}}, "did you mean 'X'"),
        ({"start": 5}, "start takes"),
        ({"n": 10**9, "ts": np.arange(1e4)}, "GB is free.*Streamed"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(mk.ModelError, match=cause):
        mk.simulate(BIRTH_DEATH, **{"ts": [1.0], "key": KEY, **arguments})


def test_fractions_of_molecules_are_refused():
    with pytest.raises(mk.ModelError, match="fraction of a molecule"):
        mk.simulate(parse("A -> 1.5 B, 1"), [1.0], key=KEY)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_ctrl_c_ends_a_long_simulation_cleanly():
    code = """
import jax, signal, mesokin as mk
signal.signal(signal.SIGINT, signal.default_int_handler)
net = mk.models.two_stage()
mk.simulate(net, [1.0], key=jax.random.key(0), n=10_000)
try:
    print("running", flush=True)
    mk.simulate(net, [1e7], key=jax.random.key(0), n=10_000)
except KeyboardInterrupt:
    print("interrupted")
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "running\n"
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(1)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=120)[0] == "interrupted\n"
        finally:
            child.kill()
