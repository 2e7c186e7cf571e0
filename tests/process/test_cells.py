"""What all methods share of real cells: stages, quadrature and the statistics of cycles."""

import jax
import numpy as np
import pytest
from helpers import parse
from scipy import integrate, optimize, stats

import mesokin as mk
from mesokin.numerics import distributions as d
from mesokin.process.cycles import Cycle
from mesokin.process.quadrature import Quadrature, continuous_nodes, nodes, refined
from mesokin.process.stages import in_stages

CONTINUOUS = [
    (d.Gamma(3.0, 0.5), stats.gamma(4, scale=0.75)),
    (d.Gamma(3.0, 1.25), stats.gamma(0.64, scale=3 / 0.64)),
    (d.LogNormal(3.0, 0.5), stats.lognorm(np.log(1.25) ** 0.5, scale=3 / 1.25**0.5)),
    (d.Normal(3.0, 0.5), stats.norm(3, 0.5)),
    (d.Uniform(1.0, 4.0), stats.uniform(1, 3)),
]


@pytest.mark.parametrize(("ours", "theirs"), CONTINUOUS)
def test_a_continuous_draw_and_its_rule_match_scipy(ours, theirs):
    @jax.jit
    def described(ours):
        values, weights = continuous_nodes(ours, 48)
        at_two = ours.log_density(2.0), ours.survival(2.0)
        return ours.mean, ours.variance, *at_two, weights @ values**3

    expected = theirs.mean(), theirs.var(), theirs.logpdf(2), theirs.sf(2), theirs.moment(3)
    np.testing.assert_allclose(described(ours), expected, 1e-8)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (d.Geometric(3.0), stats.nbinom(1, 0.25)),
        (d.Poisson(3.0), stats.poisson(3)),
        (d.Binomial(4.0, 0.3), stats.binom(4, 0.3)),
        (d.Binomial(4.0, 1.0), stats.binom(4, 1.0)),
    ],
)
def test_a_count_matches_scipy(ours, theirs):
    masses = np.exp(jax.jit(type(ours).log_mass)(ours, np.arange(7.0)))
    np.testing.assert_allclose(masses, theirs.pmf(np.arange(7)), 1e-12)
    np.testing.assert_allclose((ours.mean, ours.variance), theirs.stats(), 1e-12)


def test_quadrature_follows_draws_that_read_each_other():
    net = parse("P -> 0, 1; P ~ poisson(k); k ~ gamma(m, 0.5); m ~ uniform(1, 2); volume = 2")

    def square(quadrature):
        values, weights = jax.jit(nodes, static_argnums=1)(net, quadrature)
        return weights @ values["P"] ** 2

    # E[P²] = E[k] / volume + E[k²], and E[k²] = (1 + cv²) E[m²].
    np.testing.assert_allclose(square(Quadrature((3, 17, 65))), 0.75 + 1.25 * 7 / 3, 1e-7)


def test_refining_gives_more_nodes_only_to_the_name_that_needs_them():
    net = parse("0 -> P, k; k ~ lognormal(2, 0.5); z ~ normal(0, 1)")

    def mix(quadrature):
        values, weights = jax.jit(nodes, static_argnums=1)(net, quadrature)
        return weights @ (values["k"] ** 2 + values["z"] ** 2)

    quadrature, found = refined(net, mix, lambda a, b: abs(a - b) < 1e-6)
    orders = dict(zip(net.structure.varied, quadrature.orders, strict=True))
    assert orders["k"] > orders["z"] == 3
    np.testing.assert_allclose(found, 6, 1e-6)


@pytest.mark.parametrize(
    ("cycle", "length"),
    [("gamma(3, 0.5)", CONTINUOUS[0][1]), ("lognormal(3, 0.5)", CONTINUOUS[2][1])],
)
def test_a_population_grows_at_the_rate_of_the_euler_lotka_equation(cycle, length):
    def balance(rate):
        return 2 * integrate.quad(lambda x: np.exp(-rate * x) * length.pdf(x), 0, 80)[0] - 1

    net = parse(f"0 -> P, 1; divide after {cycle}")
    found = jax.jit(lambda net: Cycle.of(net.kinetics(), "population").growth_rate)(net)
    np.testing.assert_allclose(found, optimize.brentq(balance, 0.1, 1), 1e-8)


@pytest.mark.parametrize("loss", ["N -> 0, d", "N => 0, d * N"])
def test_stages_give_the_survival_through_a_gamma_delay(loss):
    text = f"0 -> 2 N, 3, then N -> M after gamma(tau, 0.5); {loss}; M -> 0, 1; d = 0.7; tau = 2"
    rest, survival = mk.steady_state(in_stages(parse(text))), (1 + 0.7 * 2 / 4) ** -4
    np.testing.assert_allclose([rest["M"], rest["N"]], [6 * survival, 6 * (1 - survival) / 0.7])


def test_the_propensities_of_stages_add_up_to_those_of_the_species():
    net = parse("0 -> N, 3, then N -> 0 after gamma(1, 1 / sqrt(2)); pair: 2 N -> N + D, 0.5")
    staged = in_stages(net)
    counts = [0.0 if name == "D" else 2.0 + i for i, name in enumerate(staged.species)]
    pairing = np.array([reaction.name == "pair" for reaction in staged.reactions])
    total = sum(counts)
    np.testing.assert_allclose(staged.propensities(counts) @ pairing, 0.5 * total * (total - 1))


def test_a_shape_that_is_not_whole_is_refused_with_the_nearest():
    with pytest.raises(mk.ModelError, match=r"1 / sqrt\(11\) or 1 / sqrt\(12\)"):
        in_stages(parse("0 -> N, 3, then N -> 0 after gamma(1, 0.3)"))
