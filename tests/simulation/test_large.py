"""Networks with many rate laws, which are kept in a table or evaluated together."""

import jax
import numpy as np
import pytest
import scipy.stats
from helpers import KEY, assert_distributed, assert_within, parse, poisson

import mesokin as mk


def genes(count, *more):
    """Independent genes that repress themselves: odd ones by another law, and more strongly."""
    lines = ["v = 12", "K = 3", "n = 2.5", "volume = 2", *more]
    for i in range(count):
        law = f"v / (1 + (X{i} / K)^n)" if i % 2 == 0 else f"2 * v * exp(-X{i} / 2)"
        lines += [f"0 => X{i}, {law}", f"X{i} -> 0, 1"]
    return parse("\n".join(lines))


def at_rest(births):
    """The stationary distribution of a count with these birth rates, and deaths at rate 1."""
    weights = np.cumprod([1, *(births(x) / (x + 1) for x in range(60))])
    return weights / weights.sum()


def columns(runs, names):
    values = np.asarray(runs.values)[:, -1]
    return values[:, [runs.values.position(name) for name in names]].ravel()


GENES = genes(24)
# Laws of a form of their own stay outside the table.
MIXED = genes(24, "0 => Y, 3 / (1 + Z); 0 => W, 4 + 0 * sqrt(X0); Y -> 0, 1; W -> 0, 1; 0 -> Z, 0")


@pytest.mark.parametrize("net", [GENES, MIXED], ids=["all in the table", "some outside"])
def test_laws_in_the_table_give_the_exact_distribution(net):
    assert len(mk.Exact().layout(net.structure, False).forms) == 2
    runs = mk.simulate(net, [12.0], key=KEY, n=2000)
    hill = at_rest(lambda x: 24 / (1 + (x / 6) ** 2.5))
    assert_distributed(2 * columns(runs, [f"X{i}" for i in range(0, 24, 2)]), hill)
    steep = at_rest(lambda x: 48 * np.exp(-x / 4))
    assert_distributed(2 * columns(runs, [f"X{i}" for i in range(1, 24, 2)]), steep)
    if net is MIXED:
        assert_distributed(2 * columns(runs, ["Y"]), poisson(6))
        assert_distributed(2 * columns(runs, ["W"]), poisson(8))


@pytest.mark.slow
def test_runs_in_turn_are_those_side_by_side_and_under_a_transform(monkeypatch):
    ts, vary = np.linspace(0, 2, 7), {"K": np.linspace(1, 4, 20)}

    def simulate(net):
        return mk.simulate(net, ts, key=KEY, n=20, vary=vary).values.array

    in_turn = simulate(MIXED)
    np.testing.assert_array_equal(jax.jit(simulate)(MIXED), in_turn)
    monkeypatch.setattr("mesokin.simulation.ensemble.chunking.platform", lambda: "gpu")
    np.testing.assert_array_equal(simulate(MIXED), in_turn)


def test_a_law_in_the_table_may_reach_zero_and_not_pass_it():
    net = parse("\n".join(f"0 => X{i}, H - X{i}" for i in range(30)), {"H": 5})
    runs = mk.simulate(net, [0.5, 50.0], key=KEY, n=300)
    assert (np.asarray(runs.values)[:, 1] == 5).all()
    filled = -np.expm1(-0.5)
    exact = scipy.stats.binom.pmf(np.arange(6), 5, filled)
    assert_distributed(np.asarray(runs.values)[:, 0].ravel(), exact)
    with pytest.raises(mk.SolveError, match="propensity became negative"):
        mk.simulate(net.set(H=4.5), [50.0], key=KEY)


PULSED = parse("\n".join(f"0 => X{i}, k * (1 + sin(t))" for i in range(130)), {"k": 2})


def test_many_laws_that_read_the_time():
    assert mk.Exact().layout(PULSED.structure, False).stacked
    runs = mk.simulate(PULSED, [2.0], key=KEY, n=100)
    assert_distributed(columns(runs, PULSED.species), poisson(2 * (3 - np.cos(2))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("net", "exact"),
    [
        (PULSED.set(k=0.02), 130 * (3 - np.cos(2))),
        pytest.param(
            parse("\n".join(f"0 => X{i}, k * (2 - X{i})" for i in range(30)), {"k": 0.05}),
            120 * np.exp(-0.1),
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["stacked", "in the table"],
)
def test_many_laws_have_a_gradient(net, exact):
    def total(net, key):
        return mk.simulate(net, [2.0], key=key, n=2000).mean.array.sum()

    slope = jax.jit(jax.grad(total))
    found = [slope(net, key).parameters["k"] for key in jax.random.split(KEY, 12)]
    assert_within(np.mean(found), np.std(found, ddof=1) / 12**0.5, exact)


def test_the_program_does_not_grow_with_the_number_of_laws():
    def length(count):
        traced = jax.jit(lambda net: mk.simulate(net, [1.0], key=KEY)).lower(genes(count))
        return traced.as_text().count("\n")

    assert length(400) < 1.1 * length(40)
