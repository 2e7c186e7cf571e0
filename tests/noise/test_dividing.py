"""Dividing cells in the long run, against the moment equations of first-order networks."""

import jax
import numpy as np
import pytest
from helpers import parse
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import mesokin as mk
from mesokin.__main__ import main
from mesokin.process.status import Status

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
SAMPLINGS = ("lineage", "population")


def replicated(sampling, k=20.0, g=2.0, T=1.0, replication=0.4):
    """The mean and Fano factor of `dividing_gene`, which is Poisson at each age."""

    def made(age):
        return -k / g * (np.expm1(-g * age) + np.expm1(-g * max(age - replication * T, 0)))

    def average(power):
        def weighted(age):
            mean = made(age) + np.exp(-g * age) * made(T) / (2 - np.exp(-g * T))
            return mean**power * 2 ** (-age / T * (sampling == "population"))

        return integrate.quad(weighted, 0, T, points=[replication * T], epsrel=1e-12)[0]

    mean = average(1) / average(0)
    return np.array([mean, 1 + average(2) / average(1) - mean])


def stable_protein(sampling, length):
    """Its mean and variance, for bursts of mean 5 at the rate 10 and this length of a cycle."""
    (low, high), growth, daughters = length.support(), 0.0, 1 + (sampling == "population")

    def integral(function, start=low):
        spans = (start, low), (low, high)
        return sum(integrate.quad(function, *x, epsabs=0, epsrel=1e-11)[0] for x in spans)

    def past(power, rate):
        return daughters * integral(lambda x: x**power * np.exp(-rate * x) * length.pdf(x))

    if daughters == 2:
        growth = optimize.brentq(lambda rate: past(0, rate) - 1, 0.1, 5, xtol=1e-14)
    ages = [integral(lambda x, n=n: x**n * np.exp(-growth * x) * length.sf(x), 0) for n in range(3)]
    (age, square), (cycle, long) = np.divide(ages[1:], ages[0]), (past(n, growth) for n in (1, 2))
    at_birth = (550 * cycle + 2500 * (long - cycle**2) + 100 * cycle) / 3
    return np.array([50 * (cycle + age), at_birth + 550 * age + 2500 * (square - age**2)])


@pytest.mark.slow
def test_a_replicated_gene_has_its_moments_in_a_population():
    noise = mk.lna(mk.models.dividing_gene(volume=3.0), sampling="population").counts()

    assert_allclose([noise["M"] / 3, (noise.fano["M"] - 1) / 3 + 1], [11.25610, 1.69331], 3e-6)
    assert_allclose(noise["age"], 1 / np.log(2) - 1)
    for read in (lambda: noise.spectrum(1.0), lambda: noise.jacobian, noise.corrected):
        with pytest.raises(mk.ModelError, match="dividing cells"):
            read()
    with pytest.raises(mk.ModelError, match="ages"):
        mk.lna(mk.models.dividing_gene(), [1.0], start=noise)
    with pytest.raises(mk.ModelError, match="sampling="):
        mk.lna(mk.models.dividing_gene())


@slow
@pytest.mark.parametrize("sampling", ["population", pytest.param("lineage", marks=exhaustive)])
def test_every_number_of_a_replicated_gene_has_its_gradient(sampling):
    net = mk.models.dividing_gene()
    found = mk.sensitivity(lambda net: mk.lna(net, sampling=sampling).fano["M"], net)

    assert_allclose(found.value, replicated(sampling)[1], 1e-6)
    for name in net.parameters:
        up, down = (
            replicated(sampling, **{name: float(net[name]) * x})[1] for x in (1.0001, 0.9999)
        )
        assert_allclose(found[name], np.log(up / down) / 2e-4, 1e-5)


@slow
@pytest.mark.parametrize(
    ("sampling", "table"),
    [
        ("population", [[50, 1216.667], [66.065, 980.863], [70.892, 740.587]]),
        pytest.param(
            "lineage", [[100, 4100], [81.25, 1354.688], [76.25, 820.521]], marks=exhaustive
        ),
    ],
)
def test_gamma_cycles_of_any_shape(sampling, table):
    net, shapes = (
        parse("0 -> geometric(5) P, 10; divide after gamma(1, cv); cv = 1"),
        (1, 4, 20, 0.6),
    )
    noises = [mk.lna(net.set(cv=shape**-0.5), sampling=sampling) for shape in shapes]
    expected = [*table, stable_protein(sampling, stats.gamma(0.6, scale=1 / 0.6))]

    assert_allclose([[x["P"], x.variance["P"]] for x in noises], expected, 3e-6)


LENGTHS = {
    "gamma(1, x)": lambda x: stats.gamma(x**-2, scale=x**2),
    "lognormal(1, x)": lambda x: stats.lognorm(np.log1p(x**2) ** 0.5, scale=(1 + x**2) ** -0.5),
    "uniform(x, 1.5)": lambda x: stats.uniform(x, 1.5 - x),
}


@slow
@exhaustive
@pytest.mark.parametrize("cycle", LENGTHS)
def test_drawn_cycles_have_gradients_under_jit_and_vmap(cycle):
    net = parse(f"0 -> geometric(5) P, 10; divide after {cycle}; x = 0.5")

    def variance(x):
        return mk.lna(net.set(x=x), sampling="population").variance["P"]

    def exact(x):
        return stable_protein("population", LENGTHS[cycle](x))[1]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(variance)))(xs := np.array([0.3, 0.5]))
    assert_allclose(values, list(map(exact, xs)), 1e-6)
    assert_allclose(slopes, [(exact(x + 1e-4) - exact(x - 1e-4)) / 2e-4 for x in xs], 1e-5)


@slow
@exhaustive
def test_an_inherited_gene_state_a_delay_and_a_dose_end_where_a_long_time_course_does():
    net = parse(
        "off <-> on, 0.3, 0.2; on -> on + N, 20 * dose, then N -> M after gamma(0.3, 1 / sqrt(2));"
        "M -> 0, 1 + age; off = 1; N = 3; dose = 1; when age >= 0.5: dose = 2;"
        "divide after 1: on = on, off = off, dose = 1"
    )
    points, weights = np.polynomial.legendre.leggauss(16)
    ages, weights = np.append(points + 1, points + 3) / 4, np.tile(weights, 2) / 4
    late, rest = mk.lna(net, 60 + ages), mk.lna(net, sampling="lineage")
    means = np.asarray(late.mean.select(late.species))
    between = np.cov(means.T, aweights=weights, ddof=0)

    assert_allclose(rest.mean.select(rest.species), weights @ means, 1e-6)
    assert_allclose(rest.covariance, np.tensordot(weights, late.covariance, 1) + between, 1e-6)


@slow
@exhaustive
def test_the_slow_scale_noise_of_dividing_cells_is_the_limit_of_the_full_one():
    net = parse(
        "G -> G + M, 10 / (1 + P / 40); M -> 0, 1e4; M -> M + P, 5e4; G = 1;"
        "when age >= 0.4: G = 2 * G; divide after gamma(1, 0.2): G = 1"
    )
    full, reduced = (method(net, sampling="population") for method in (mk.lna, mk.sslna))

    assert reduced.fast == ("M",)
    assert_allclose([reduced["P"], reduced.variance["P"]], [full["P"], full.variance["P"]], 1e-3)


@slow
@exhaustive
def test_cells_without_a_stable_cycle_fail():
    net = parse("0 -> P, 1; P -> 2 P, g; g = 0.5; divide after gamma(1, 1)")
    statuses = jax.vmap(lambda g: mk.lna(net.set(g=g), sampling="lineage").status)
    shuffled = parse("0 -> P, 1; X -> X + P, 1; X = 9; divide after 1: X = poisson(X)")

    # The mean is finite below g = 1 / 2, and the variance below 3 / 8.
    assert list(statuses(np.array([0.1, 0.45, 0.7])) == Status.OK) == [True, False, False]
    with pytest.raises(mk.SolveError, match="no stable cycle"):
        mk.lna(shuffled, sampling="lineage")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("k = 1; when age >= 0.5: k = 2 * k; divide after 1", "carries over"),
        ("k = 1; divide after T; T = 2 * z; z ~ gamma(1, 0.2)", "quickest take over"),
        ("k = 1; divide after 1: P = P * uniform(0.4, 0.6)", "grows faster"),
    ],
)
def test_what_the_moments_at_birth_cannot_hold_is_refused(text, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.lna(parse(f"0 -> P, k; {text}"), sampling="population")


@slow
@pytest.mark.parametrize("sampling", ["population", pytest.param("lineage", marks=exhaustive)])
def test_gamma_cycles_along_time_end_at_rest_and_take_a_timed_event(sampling):
    net = parse(
        "G -> G + geometric(5) P, 10; G = 1; divide after gamma(1, 0.5): G = 1;"
        "when t >= 40: P = binomial(P, 0.2)"
    )
    noise = mk.lna(net, [39.0, 40.0], sampling=sampling)
    mean, variance = stable_protein(sampling, stats.gamma(4, scale=0.25))

    assert_allclose(noise["P"], [mean, mean / 5], 1e-6)
    assert_allclose(noise.variance["P"], [variance, variance / 25 + 0.16 * mean], 1e-6)
    assert noise.stages == (4,)


@slow
@exhaustive
def test_gamma_cycles_along_time_have_gradients_with_stages_passed_back():
    net = parse(
        "P -> 0, 1e4; 0 -> Q, 0; Q = 64; volume = 2; divide after gamma(T, cv); T = 1; cv = 1"
    )

    def variance(net):
        return mk.lna(net, [1.5], stages=1).variance["Q"][0]

    def exact(period):
        # A Poisson number n of divisions keeps each molecule with the chance 2⁻ⁿ.
        kept, square = jax.numpy.exp(-1.5 / period * np.array([0.5, 0.75]))
        return 32 * (kept - square) + 64**2 * (square - kept**2)

    value, slopes = jax.jit(jax.value_and_grad(variance))(net)
    assert_allclose([value, slopes["T"]], jax.value_and_grad(exact)(1.0), 1e-6)
    assert np.isnan(slopes["cv"])
    with pytest.raises(mk.ModelError, match="nothing may read the age"):
        mk.lna(parse("0 -> P, age; divide after gamma(1, 0.5)"), [1.0])


@slow
@exhaustive
def test_the_command_reports_on_a_population_and_says_so(capsys):
    assert main(["dividing_gene", "--runs", "0"]) == 0
    text = capsys.readouterr().out

    assert all(part in text for part in ("--sampling population", "1.69331", "replication -0.20"))
