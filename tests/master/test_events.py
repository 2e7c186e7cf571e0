import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, parse
from scipy import sparse, stats
from scipy.sparse.linalg import expm_multiply

import mesokin as mk
from mesokin.master import effort


def solved(start, transitions, t):
    """{state: probability} at time t, given the (rate, next state) pairs that leave a state."""
    states, places, entries = list(start), {state: i for i, state in enumerate(start)}, []
    for i, state in enumerate(states):
        for rate, after in (pair for pair in transitions(*state) if pair[0] > 0):
            if after not in places:
                places[after] = len(states)
                states.append(after)
            entries += [(rate, places[after], i), (-rate, i, i)]
    rates, rows, columns = zip(*entries, strict=True)
    generator = sparse.csc_array((rates, (rows, columns)), (len(states),) * 2)
    p = expm_multiply(generator * t, np.array([start.get(state, 0.0) for state in states]))
    return dict(zip(states, p, strict=True))


ROUTE = "0 -> D, 2; D -> 0, 1; 0 -> P, k; P -> 0, 1; k = 10; D = 2; P = 10; when D >= N: k = 100"


@pytest.mark.slow
@pytest.mark.parametrize(
    "threshold", [15, *(pytest.param(n, marks=pytest.mark.slow) for n in (13, 10))]
)
def test_a_rare_route_through_an_event(threshold):
    def transitions(d, p, k):
        born = (2 * (d < 30), (d + 1, p, 100 if d + 1 >= threshold else k))
        return [born, (d, (d - 1, p, k)), (k, (d, p + 1, k)), (p, (d, p - 1, k))] * (p < 45)

    exact = sum(
        p for state, p in solved({(2, 10, 10): 1}, transitions, 20).items() if state[1] == 45
    )
    net = parse(ROUTE, {"N": threshold})
    found = mk.rare_event(net, "P >= 45", t_max=20.0, method=mk.MasterEquation())
    assert found.probability == pytest.approx(exact, rel=2e-6, abs=0)


@pytest.mark.slow
def test_three_chains_that_finish_together():
    def transitions(g):
        def at(chains, p):
            found = [(5 + 500 * (chains == (3, 3, 3)), (chains, p + 1)), (g * p, (chains, p - 1))]
            for i, c in enumerate(chains):
                for rate, step in ((0.1 * (c < 3), 1), (c > 0, -1)):
                    after = tuple(sorted([*chains[:i], c + step, *chains[i + 1 :]]))
                    found.append((float(rate), (after, p)))
            return found * (p < 40)

        return at

    ends = solved(solved({((0, 0, 0), 5): 1}, transitions(1), 5), transitions(1.2), 5)
    steps = "; ".join(f"{c}{i} <-> {c}{i + 1}, 0.1, 1" for c in "ABC" for i in range(3))
    net = parse(
        f"{steps}; A0 = 1; B0 = 1; C0 = 1; 0 => P, 5 + 500*A3*B3*C3; P -> 0, g; g = 1; P = 5;"
        "when t >= 5: g = 1.2"
    )
    exact = sum(p for state, p in ends.items() if state[1] == 40)
    found = mk.rare_event(net, "P >= 40", t_max=10.0, method=mk.MasterEquation())
    assert found.probability == pytest.approx(exact, rel=2e-6, abs=0)


@pytest.mark.slow
def test_division_keeps_the_mean():
    net = parse("0 -> P, 0.1; species D; when t >= 10*(D+1): P = P/2, D = D+1")
    p, counts = np.eye(60)[0], np.arange(60)
    for _ in range(20):
        grown = np.convolve(p, stats.poisson.pmf(counts, 1))[:60]
        p = sum(np.bincount(x // 2, grown, 60) for x in (counts, counts + 1)) / 2
    found = mk.master_equation(net, [195.0, 200.0])
    np.testing.assert_allclose(found.marginal("P")[1, :12], p[:12], rtol=1e-9)
    np.testing.assert_allclose(found.mean["P"], [1.5, 1.0], rtol=1e-5)
    np.testing.assert_allclose(found.mean["D"], [19, 20])


DOSED = parse(
    "0 -> X, k; X -> 0, 1; when t >= T: X = f * X + dose, k = gain * k; made := 2 * k;"
    "k = 2; T = 1; f = 0.5; dose = 3; gain = 1"
)


def dosed_mean(k, T, f, dose, gain):
    left = jnp.exp(T - 2)
    return (f * k * (1 - jnp.exp(-T)) + dose) * left + gain * k * (1 - left)


@pytest.mark.slow
def test_gradients_and_other_values_on_the_same_states():
    states = mk.master_equation(DOSED, [2.0]).states

    def mean(values):
        found = mk.master_equation(DOSED.set(values), [2.0], states=states)
        return found.mean["X"][0], found.mean["made"][0]

    values = {"k": [2, 1.5, 2, 2], "T": [1, 0.3, 1, 1], "f": [0.5, 0.37, 0.5, 0.5]}
    values |= {"dose": [3, 2.2, 300, -1], "gain": [1, 1.2, 1, 1]}
    values = {name: jnp.array(x, float) for name, x in values.items()}
    (means, made), slopes = jax.jit(jax.vmap(jax.value_and_grad(mean, has_aux=True)))(values)
    exact, exact_slopes = jax.vmap(jax.value_and_grad(lambda x: dosed_mean(**x)))(values)
    np.testing.assert_allclose([means[:2], made[:2]], [exact[:2], [4, 3.6]], rtol=1e-9)
    for name in values:
        np.testing.assert_allclose(slopes[name][:2], exact_slopes[name][:2], rtol=1e-8)
    assert np.isnan([means[2:], slopes["k"][2:]]).all()


@pytest.mark.slow
def test_a_trigger_of_time_and_state():
    net = parse("0 -> X, 1; when t >= T and X >= N: X = X + 10; T = 2; N = 3")
    found = mk.master_equation(net, [1.9, 2.0, 3.0])
    hit = stats.poisson.sf(2, [2.0, 3.0])
    np.testing.assert_allclose(found.mean["X"], np.array([1.9, 2, 3]) + 10 * np.r_[0, hit])
    slopes = jax.grad(lambda net: mk.master_equation(net, [1.9, 2.0, 3.0])["X"][2])(net).parameters
    assert slopes["T"] == pytest.approx(0, abs=1e-9)
    assert np.isnan(slopes["N"])


@pytest.mark.slow
def test_a_condition_that_holds_only_until_an_event_undoes_it_has_passed(monkeypatch):
    monkeypatch.setattr(effort, "_LONG_WORK", 0)
    found = mk.master_equation(parse("0 -> X, 1; when X >= 5: X = 0"), [3.0], until="X >= 5")
    np.testing.assert_allclose(found.passed, stats.gamma.cdf([3.0], 5))
    np.testing.assert_allclose(found.passage_density, stats.gamma.pdf([3.0], 5))


@pytest.mark.slow
def test_cascades_and_shared_rounding_match_simulation():
    net = parse(
        """
        0 -> A, k; A -> 0, 0.1; B -> 0, 0.5; k = 3
        when A >= 5: A = A / 3, B = B + 2 * A / 3
        when B >= 5, priority = 1: k = 1, B = B / 2
        when B >= 5, persistent = false: A = 0
        when A + B >= 7 and t > 2: k = 3
        """
    )
    found, runs = mk.master_equation(net, [4.0]), mk.simulate(net, [4.0], key=KEY, n=20_000)
    joint = np.asarray(found.marginal("A", "B")[0])
    assert_distributed(runs["A"][:, 0] * joint.shape[1] + runs["B"][:, 0], joint.ravel())


def test_what_has_no_finite_set_of_states_is_refused():
    net = parse("0 -> X, 1; 0 -> Y, k; k = 1; when X >= 2: k = t")
    with pytest.raises(mk.TooLargeError, match="random time of its firing"):
        mk.master_equation(net, [1.0])
    with pytest.raises(mk.SolveError, match="keep triggering"):
        mk.master_equation(parse("0 -> X, 1; when X >= 1: X = 0; when X <= 0: X = 1"), [1.0])


@pytest.mark.slow
def test_an_impossible_count_fails_only_if_it_is_likelier_than_the_tolerance():
    net = parse("0 -> X, k; k = 50; when t >= 1: X = X - 3")
    found = mk.master_equation(net, [1.0])
    assert found.mean["X"][0] == pytest.approx(47)
    assert found.error_bound == pytest.approx(stats.poisson.cdf(2, 50), rel=1e-6, abs=0)
    with pytest.raises(mk.SolveError, match="left the range"):
        mk.master_equation(net.set(k=10.0), [1.0])
