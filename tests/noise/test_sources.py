import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.stats
from helpers import parse

import mesokin as mk

GENE = """transcription: 0 -> M, 2; translation: M -> M + P, ks; M -> 0, 0.2; P -> 0, 0.02
ks = 2; both := 3 * M + P"""
exhaustive = pytest.mark.exhaustive


def assert_parts(noise, name, expected, rtol=1e-6):
    """They are these and no others, and they add up to the variance."""
    sources = noise.sources(name)
    assert set(sources) == set(expected)
    for source, value in expected.items():
        np.testing.assert_allclose(sources[source], value, rtol, 1e-9, err_msg=source)
    np.testing.assert_allclose(sum(sources.values()), noise.variance[name], rtol, 1e-9)


def test_two_stage_expression():
    noise = mk.lna(parse(GENE))
    bursts = 50_000 / 11
    expected = {"transcription": bursts, "M -> 0": bursts, "translation": 500, "P -> 0": 500}
    assert_parts(noise, "P", expected, 1e-12)
    sources = noise.sources("P")
    assert sources["M->M + P"] == sources["translation"]
    assert sources.shares["translation"] == pytest.approx(11 / 222)
    assert list(sources.largest(2)) == ["transcription", "M -> 0"]
    assert "4545.45" in repr(sources)
    assert sources.to_dataframe()["share"].sum() == pytest.approx(1)
    assert [bar.get_width() for bar in sources.plot().patches][-1] == pytest.approx(500)
    plt.close("all")
    assert noise.sources("both").total == pytest.approx(float(noise.variance["both"]), rel=1e-12)
    with pytest.raises(mk.UnknownNameError, match="did you mean 'translation'"):
        sources["translate"]
    with pytest.raises(mk.UnknownNameError, match="unknown name 'Q'"):
        noise.sources("Q")


def test_each_part_solves_its_own_lyapunov_equation_in_any_unit():
    net = parse("0 -> X, 3; 2 X -> Y, 1; X + Y -> Y, 1; Y -> 0, 1; Y -> 0, 0.5", volume=10)
    noise = mk.lna(net)
    x, y = noise["X"], noise["Y"]
    rates, jumps = [3, x**2, x * y, y, y / 2], np.asarray(noise.effective_stoichiometry).T
    parts = [
        scipy.linalg.solve_continuous_lyapunov(noise.jacobian, -rate * np.outer(v, v) / 10)[1, 1]
        for rate, v in zip(rates, jumps, strict=True)
    ]
    names = ["0 -> X", "2 X -> Y", "X + Y -> Y", "Y -> 0", "Y -> 0 (2)"]
    assert_parts(noise, "Y", dict(zip(names, parts, strict=True)), 1e-10)
    np.testing.assert_allclose(noise.counts().sources("Y").parts, 100 * np.array(parts), 1e-10)


@pytest.mark.slow
def test_parts_have_gradients_and_work_in_batches():
    net = parse(GENE)

    def part(ks, source):
        return mk.lna(net.set(ks=ks)).sources("P")[source]

    assert jax.grad(part)(2.0, "transcription") == pytest.approx(50_000 / 11)
    batch = jax.jit(jax.vmap(lambda ks: mk.lna(net.set(ks=ks))))(jnp.array([2.0, 4.0, -1.0]))
    np.testing.assert_allclose(batch.sources("P")["translation"], [500, 1000, np.nan])


@pytest.mark.slow
@exhaustive
def test_reductions_use_their_own_jumps():
    net = mk.models.two_stage()
    # A transcript stands for 10 proteins, and one that decays takes back as many.
    expected = {"0 -> M": 10_000, "M -> 0": 10_000, "M -> M + P": 1000, "P -> 0": 1000}
    assert_parts(mk.sslna(net, fast="M"), "P", expected)
    assert_parts(mk.hlna(net, fast="M"), "P", expected | {"0 -> M": 0, "M -> 0": 0})
    with pytest.raises(mk.UnknownNameError, match="M is a fast species"):
        mk.sslna(net, fast="M").sources("M")
    late = mk.sslna(net, [3000.0], fast="M")
    assert_parts(late, "P", {name: [value] for name, value in expected.items()})


def along_time(k=5.0):
    """Bursts, a spread at the start, and a wash that keeps each molecule with chance 0.3."""
    import numpyro.distributions as dist

    text = """make: 0 -> geometric(2) X, k; lose: X -> 0, 1; k = 5
    when t >= 1, name = wash: X = binomial(X, 0.3)"""
    return mk.lna(parse(text).set(k=k), [0.5, 2.0], start={"X": dist.Normal(10.0, 3.0)})


@pytest.mark.slow
def test_along_time_with_bursts_a_start_and_a_draw():
    def fading(s, t):
        return np.exp(2 * (s - t)) * (0.09 if s < 1 <= t else 1)

    def mean(s):
        return 10 - 7 * np.exp(1 - s) * (s >= 1)

    def part(source, t):
        return scipy.integrate.quad(lambda s: source(s) * fading(s, t), 0, t, points=[1])[0]

    expected = {
        "make": [part(lambda _: 5 * (6 + 4), t) for t in (0.5, 2)],
        "lose": [part(mean, t) for t in (0.5, 2)],
        "start": [9 * fading(0, t) for t in (0.5, 2)],
        "wash": [0, 10 * 0.21 * np.exp(-2)],
    }
    assert_parts(noise := along_time(), "X", expected)
    assert noise.sources("X").to_dataframe().shape == (2, 4)
    assert len(noise.sources("X").plot().lines) == 4
    plt.close("all")


@pytest.mark.slow
@exhaustive
def test_the_gradient_along_time():
    value, slope = jax.value_and_grad(lambda k: along_time(k).sources("X")["make"][-1])(5.0)
    assert slope == pytest.approx(float(value) / 5, rel=1e-6)


@pytest.mark.slow
@exhaustive
def test_a_draw_that_multiplies_amplifies_the_other_parts():
    net = parse("make: 0 -> X, 8; when t >= 1, name = kick: X = X * gamma(1, 0.5)")
    assert_parts(mk.lna(net, [1.5]), "X", {"make": [8 * 1.25 + 4], "kick": [64 * 0.25]})


@pytest.mark.slow
def test_varied_values_share_what_they_do_together():
    text = "0 -> X, a * b; X -> 0, 1; a ~ lognormal(10, 0.3); b ~ uniform(0.5, 1.5)"
    alone_a, alone_b, together = 9, 100 / 12, 9 / 12
    between = {"a": alone_a + together / 2, "b": alone_b + together / 2}
    assert_parts(mk.lna(parse(text)), "X", {"0 -> X": 5, "X -> 0": 5, **between})


@pytest.mark.slow
@exhaustive
def test_varied_values_along_time_and_their_gradient():
    net = parse("X -> 0, 1; 0 -> X, k; X ~ poisson(6); k ~ gamma(4, cv); cv = 0.5")
    left = np.exp(-1)
    expected = {
        "X": 6 * left**2,
        "k": 4 * (1 - left) ** 2,
        "0 -> X": 2 * (1 - left**2),
        "X -> 0": 2 * (1 - left**2) + 2 * left * (1 - left),
    }
    assert_parts(mk.lna(net, [1.0]), "X", {name: [x] for name, x in expected.items()})
    slope = jax.grad(lambda cv: mk.lna(net.set(cv=cv), [1.0]).sources("X")["k"][0])(0.5)
    assert slope == pytest.approx(4 * expected["k"], rel=1e-6)


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize(
    ("delay", "survival"),
    [
        ("gamma(2, 0.5)", scipy.stats.gamma(4, scale=0.5).sf),
        ("uniform(1, 3)", scipy.stats.uniform(1, 2).sf),
    ],
)
def test_a_drawn_delay_is_a_source(delay, survival):
    noise = mk.lna(parse(f"make: 0 -> N, 3, then N -> 0 after {delay}"))
    own = 3 * scipy.integrate.quad(lambda age: survival(age) ** 2, 0, 30, points=[1, 3])[0]
    assert_parts(noise, "N", {"make": own, "delay of make": 6 - own}, 1e-5)


@pytest.mark.slow
@exhaustive
def test_removing_what_waits():
    text = "make: 0 -> N, 3, then N -> 0 after {}; lose: N -> 0, 1"
    # A molecule made a time s ago is expected to count exp(-s), until the delay ends.
    mean, own = 3 * (1 - np.exp(-2)), 1.5 * (1 - np.exp(-4))
    assert_parts(mk.lna(parse(text.format(2))), "N", {"make": own, "lose": mean - own}, 1e-5)
    # An exponential delay is one more first-order reaction.
    expected = {"make": 1, "lose": 2 / 3, "delay of make": 1 / 3}
    assert_parts(mk.lna(parse(text.format("gamma(2, 1)"))), "N", expected)


@pytest.mark.slow
@exhaustive
def test_division():
    net = parse("make: 0 -> P, k; divide after 1; k = 12")
    # A molecule made n divisions ago counts with the chance 2^-n, and 4^-n sums to 1/3.
    noise = mk.lna(net, sampling="lineage")
    assert_parts(noise, "P", {"make": 12 * (1 / 2 + 1 / 3), "division": 12 * 2 / 3 + 144 / 12})
    assert_parts(mk.lna(net, [1.5]), "P", {"make": [12 / 4 + 6], "division": [12 / 4]})

    def part(k):
        return mk.lna(net.set(k=k), sampling="lineage").sources("P")["division"]

    assert jax.grad(part)(12.0) == pytest.approx(2 / 3 + 2, rel=1e-6)


@pytest.mark.slow
@exhaustive
def test_gamma_cycles_at_rest_and_along_time():
    net = parse("make: 0 -> P, 12; divide after gamma(1, 1)")
    # Divisions come at the rate 1. Each leaves a quarter of a variance.
    expected = {"make": 12 / 0.75, "division": (24 / 4 + 24**2 / 4) / 0.75}
    assert_parts(mk.lna(net, sampling="lineage"), "P", expected, 1e-5)
    assert_parts(mk.lna(net, [60.0]), "P", {name: [x] for name, x in expected.items()})
