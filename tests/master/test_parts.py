"""Independent parts are solved apart, and the result is still that of the whole network."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import KEY, assert_distributed, parse
from scipy import stats

import mesokin as mk
from mesokin.master.independence import independent_groups

PAIR = "0 -> A, a * C; A -> 0, 1; 0 -> B, b * C; B -> 0, 1; a = 2; b = 4; C = 2"
NET = parse(PAIR + "; total := A + B; product := A * B; half := B / C")
TS = np.array([0.5, 3.0])
GROWN = 1 - np.exp(-TS)


@pytest.fixture(scope="module")
def course():
    return mk.master_equation(NET, TS)


@pytest.mark.parametrize(
    ("more", "groups"),
    [
        ("", ["A", "B"]),
        ("0 -> A + B, 1", ["AB"]),
        ("0 => B, 1 / (1 + f); f := 2 * A", ["AB"]),
        ("0 -> E, 1; E -> E + A, 1; E -> E + B, 1", ["ABE"]),
        ("A + B -> A + B + E, 1", ["A", "B"]),
        ("when A > 3: b = 0", ["ABb"]),
        ("when t > 3: C = 0", ["ABC"]),
        ("when t > 3: a = 0; when B > 3: B = 0", ["Aa", "B"]),
    ],
)
def test_what_links_two_species(more, groups):
    found = independent_groups(parse(f"{PAIR}; {more}").structure, ["A", "B"], [])
    assert ["".join(sorted(group)) for group in found] == groups


@pytest.mark.slow
def test_tables_and_moments_are_those_of_the_whole(course):
    a, b = 4 * GROWN, 8 * GROWN
    assert "in 2 independent parts" in repr(course)
    for_a, for_b = (stats.poisson.pmf(np.arange(25), x[:, None]) for x in (a, b))
    table = course.marginal("B", "A")[:, :25, :25]
    np.testing.assert_allclose(table, for_b[:, :, None] * for_a[:, None], rtol=1e-8)
    np.testing.assert_allclose(course.marginal("A")[:, :25], for_a, rtol=1e-8)
    np.testing.assert_allclose([course.cov("B", "B"), course.cov("A", "B")], [b, 0 * b], atol=1e-9)
    np.testing.assert_allclose([course["half"], course.variance["total"]], [b / 2, a + b])
    np.testing.assert_allclose(course.variance["product"], a * b * (1 + a + b))
    np.testing.assert_allclose(course.probability("total > 30"), stats.poisson.sf(30, a + b))
    np.testing.assert_allclose(course.probability("A > C"), stats.poisson.sf(2, a))
    np.testing.assert_allclose(course.probabilities @ course.molecules["B"], b)


@pytest.mark.slow
def test_large_parts_are_solved_but_their_joint_table_is_refused():
    found = mk.master_equation(NET.set(a=1e5, b=2e5, A=2e5, B=4e5), keep=["A", "B"])
    np.testing.assert_allclose([found["A"], found.variance["B"]], [2e5, 4e5], rtol=1e-9)
    assert found.probability("A > 202000") == pytest.approx(stats.poisson.sf(202000, 2e5), rel=1e-6)
    with pytest.raises(mk.TooLargeError, match="joint states is too large"):
        found.probability("A > B")
    with pytest.raises(mk.ModelError, match="combine their moments"):
        found["total"]


@pytest.mark.slow
def test_one_failed_part_fails_the_whole(course):
    def solved(b):
        found = mk.master_equation(NET.set(b=b), TS, states=course.states)
        return jnp.stack([found["A"][1], found["product"][1]]), found.status

    slopes, status = jax.jit(jax.vmap(jax.jacrev(solved, has_aux=True)))(jnp.array([5.0, 100.0]))
    assert status.tolist() == [mk.Status.OK, mk.Status.TRUNCATED]
    np.testing.assert_allclose(slopes, [[0, 8 * GROWN[1] ** 2], [np.nan] * 2], atol=1e-9)
    with pytest.raises(mk.ModelError, match="other independent parts"):
        mk.master_equation(NET, TS, keep="A", states=course.states)


@pytest.mark.slow
def test_a_start_keeps_parts_apart_only_if_they_are_independent_in_it():
    rest = mk.master_equation(NET.set(a=1.0, b=1.0))
    found = mk.master_equation(NET, TS, start=rest)
    assert len(found.parts) == 2
    np.testing.assert_allclose(found.variance["total"], 4 + 8 * GROWN)
    runs = mk.simulate(NET, [0.0], key=KEY, n=2000, start=rest)
    assert_distributed(runs["total"][:, 0], stats.poisson.pmf(np.arange(30), 4))

    decaying = parse("A -> 0, 1; B -> 0, 1")
    found = mk.master_equation(decaying, TS, start=dist.Multinomial(8, jnp.array([0.5, 0.5])))
    np.testing.assert_allclose(found.cov("A", "B"), -2 * np.exp(-2 * TS))


@pytest.mark.slow
def test_a_stop_ties_the_parts_together():
    found = mk.master_equation(parse("0 -> A, 1; 0 -> B, 3"), TS, until="A >= 1")
    np.testing.assert_allclose(found["B"], 3 * GROWN)


@pytest.mark.slow
def test_the_likelihood_of_unrelated_genes():
    rng, ts = np.random.default_rng(0), np.repeat(TS, 200)
    means = np.array([[4], [8]]) * (1 - np.exp(-ts))
    a, b = rng.poisson(means).astype(float)
    a[::7] = np.nan
    data = mk.Data(ts, {"A": a, "B": b, "total": b}, replicates=True)
    options = {"method": mk.MasterEquation()}

    likelihood = mk.likelihood(NET, mk.Observation(["A", "B"]), data, **options)
    value, slopes = jax.jit(jax.value_and_grad(likelihood))({"b": 4.0})
    assert value == pytest.approx(np.nansum(stats.poisson.logpmf([a, b], means)))
    assert slopes["b"] == pytest.approx(np.sum(b - means[1]) / 4)
    residuals = likelihood.residuals()
    np.testing.assert_allclose(
        [residuals["A"], residuals["B"]], ([a, b] - means) / means**0.5, 1e-6
    )
    drawn = likelihood.sample(key=KEY)
    assert_distributed(drawn["B"][200:], stats.poisson.pmf(np.arange(40), means[1, -1]))
    both = (drawn["A"] + drawn["B"])[200:][~np.isnan(a[200:])]
    assert_distributed(both, stats.poisson.pmf(np.arange(50), means[:, -1].sum()))

    summed = mk.likelihood(NET, mk.Observation("total"), data, **options)
    assert summed() == pytest.approx(stats.poisson.logpmf(b, means.sum(axis=0)).sum())


@pytest.mark.slow
def test_the_information_of_unrelated_genes_at_rest():
    options = {"free": ["a", "b"], "method": mk.MasterEquation(), "start": "stationary"}
    found = mk.fisher_information(NET, mk.Observation(["A", "B"]), [0.0], n=100, **options)
    np.testing.assert_allclose([found.stderr["a"], found.stderr["b"]], [0.1, 0.02**0.5], rtol=1e-6)
