import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import CASES, parse, random_network, reference, with_random_rates

import mesokin as mk

METHODS = {"lna": lambda net, fast: mk.lna(net), "sslna": mk.sslna, "hlna": mk.hlna}
TWO_STAGE = reference("two_stage")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", CASES)
def test_reference_values_and_gradients(name, method):
    net, case, expected = reference(name), CASES[name], CASES[name]["expected"]
    rtol, gradient_atol = (1e-6, 1e-2) if name == "enzyme_hill_stiff" else (1e-7, 1e-5)
    noise = METHODS[method](net, fast=case["fast"])
    for species, value in expected["steady_state"].items():
        assert noise.mean[species] == pytest.approx(value, rel=rtol, abs=0)
    for species, value in expected[f"{method}_var"].items():
        assert noise.variance[species] == pytest.approx(value, rel=rtol, abs=0)
    assert list(noise.accumulating) == expected["accumulating"]
    for species, slopes in expected["dlnvar_dlnk"][method].items():
        found = mk.sensitivity(
            lambda n, s=species: METHODS[method](n, fast=case["fast"]).variance[s], net
        )
        assert dict(found) == pytest.approx(slopes, abs=gradient_atol)


@pytest.mark.parametrize("name", CASES)
def test_automatic_split_and_its_separation(name):
    noise, expected = mk.sslna(reference(name)), CASES[name]["expected"]
    assert set(noise.fast) == set(CASES[name]["fast"])
    assert noise.separation == pytest.approx(
        (expected["eps1"], expected["eps2"]), rel=1e-4, abs=1e-12
    )


@pytest.mark.parametrize("seed", range(3))
def test_closed_forms_of_the_two_subunit_enzyme(seed):
    net = with_random_rates(mk.models.enzyme(kin=0.3, k1=1e-5), np.random.default_rng(seed), 0.2)
    kin, k1, km1, k3, k2, km2, k4 = np.asarray(net.parameters)
    exact, heuristic = (method(net, fast=["EE", "EES", "SEES"]) for method in (mk.sslna, mk.hlna))
    s, big1, big2 = exact.mean["S"], (km1 + k3) / k1, (km2 + k4) / k2

    def speed(s):
        return s * (k3 * big2 + k4 * s) / (big1 * big2 + big2 * s + s**2)

    delta = big1 * big2 + big2 * s + s**2
    free, single, double = np.array([big1 * big2, big2 * s, s**2]) / delta
    q1, q2 = (k3 * big2 + k4 * s) / (k1 * delta), (k4 * (big1 + s) - k3 * s) / (k2 * delta)
    extra = 2 * q1 * (q1 * k1 * s * free - k3 * single) + 2 * q2 * (
        q2 * k2 * s * single - k4 * double
    )
    assert speed(s) == pytest.approx(kin, rel=1e-10)
    np.testing.assert_allclose(exact.jacobian, [[-jax.grad(speed)(s)]], rtol=1e-8)
    np.testing.assert_allclose(
        exact.effective_stoichiometry, [[1, -q1, q1, q1 - 1, -q2, q2, q2 - 1]], 1e-8
    )
    np.testing.assert_allclose(
        [heuristic.diffusion, exact.diffusion], [[[2 * kin]], [[2 * kin + extra]]], 1e-8
    )
    np.testing.assert_allclose(
        exact.covariance, mk.solve_lyapunov(exact.jacobian, exact.diffusion) / 20
    )


def test_michaelis_menten_closed_forms_where_the_shortcut_is_too_high():
    net = reference("enzyme_mm").set(kin=0.7, km1=0.3)
    exact, heuristic = (method(net, fast=["EE", "EES"]) for method in (mk.sslna, mk.hlna))
    s, km = exact.mean["S"], 1.2 / 0.01
    assert heuristic.fano["S"] == pytest.approx(1 + s / km)
    assert exact.fano["S"] == pytest.approx(1 + (s / km) * (30 + s) / (km + s))
    assert exact.cv["S"] == pytest.approx(np.sqrt(exact.fano["S"] / (10 * s)))


def test_hill_regime_where_the_shortcut_is_too_low():
    exact, heuristic = (
        f(reference("enzyme_hill"), fast=["EE", "EES", "SEES"]) for f in (mk.sslna, mk.hlna)
    )
    assert exact.fano["S"] / heuristic.fano["S"] == pytest.approx(111.69, abs=0.005)
    assert exact.cv["S"] / heuristic.cv["S"] == pytest.approx(10.57, abs=0.005)


def test_closed_forms_of_the_gene():
    net = reference("gene_mild")
    k0, k1, km1, k2, km2, kdm, ks, k3, km3, k4 = np.asarray(net.parameters)
    exact, heuristic = (f(net, fast=CASES["gene_mild"]["fast"]) for f in (mk.sslna, mk.hlna))
    m, p, genes, enzymes = exact.mean["M"], exact.mean["P"], 0.1, 0.2
    big1, big2, km = km1 / k1, km2 / k2, (km3 + k4) / k3
    delta, v = big1 * big2 + big2 * p + p**2, k4 * enzymes * p / (km + p)
    p1, p2, q = k0 * p / (k1 * delta), k0 * (big1 + p) / (k2 * delta), k4 / (k3 * (km + p))
    jacobian = [
        [-kdm, -k0 * genes * big2 * p * (2 * big1 + p) / delta**2],
        [ks, -k4 * enzymes * km / (km + p) ** 2],
    ]
    shortcut = np.array([k0 * genes * big2 * (big1 + p) / delta + kdm * m, ks * m + v])
    binding = [
        2 * genes * big2 * p / delta * (p1**2 * k1 * big1 + p2**2 * k2 * p),
        -2 * v * q * p / (km + p),
    ]
    np.testing.assert_allclose(exact.jacobian, jacobian, rtol=1e-9)
    np.testing.assert_allclose(heuristic.diffusion, np.diag(shortcut), 1e-9, 1e-12)
    np.testing.assert_allclose(exact.diffusion, np.diag(shortcut + np.array(binding)), 1e-9, 1e-12)


def test_bursts_by_each_reduction():
    burst = mk.sslna(TWO_STAGE, fast="M")
    np.testing.assert_allclose(burst.effective_stoichiometry, [[10, -10, 1, -1]])
    assert burst.fano["P"] == pytest.approx(11)
    assert mk.lna(TWO_STAGE).fano["P"] == pytest.approx(1 + 10 / 1.01)
    assert mk.pahlajani(TWO_STAGE, fast="M").fano["P"] == pytest.approx(1)
    with pytest.raises(KeyError, match="M is a fast species"):
        burst.variance["M"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_identities_on_random_networks(seed):
    wiring, rng = random_network(seed), np.random.default_rng(seed)

    @jax.jit
    def identities(net):
        def reduced(net):
            return mk.sslna(net, fast=["X0", "X1"])

        spectra = [noise.spectrum(0.0)["X3"] for noise in (reduced(net), mk.lna(net))]
        slopes = mk.sensitivity(
            lambda n: jnp.array([reduced(n).variance["X2"], mk.lna(n).variance["X2"]]), net
        )
        return spectra, slopes.parameters.array

    for _ in range(10):
        (slow, full), slopes = identities(with_random_rates(wiring, rng))
        np.testing.assert_allclose(slow, full, rtol=1e-9)
        assert np.abs(slopes).max() > 0.1
        np.testing.assert_allclose(slopes.sum(axis=1), 0, atol=1e-9)


@pytest.mark.slow
def test_a_conserved_total_and_formulas():
    net = parse("A <-> B, 2, 3; A = 50; excess := A - B; share := A / (A + B)")
    noise = mk.lna(net)
    np.testing.assert_allclose(noise.mean, [30, 20, 10, 0.6])
    np.testing.assert_allclose(noise.variance, [12, 12, 48, 12 / 2500])
    assert noise.cov("A", "B") == pytest.approx(-12)
    assert jax.grad(lambda net: mk.lna(net).fano["A"])(net).parameters["k1"] == pytest.approx(0.12)


def test_volume_scales_the_noise_and_not_the_mean():
    noise = mk.lna(parse("0 -> X, 10; X -> 0, 1; volume = 5"))
    assert (noise.mean["X"], noise.variance["X"], noise.fano["X"]) == pytest.approx((10, 2, 1))
    counts = noise.counts()
    assert (counts.mean["X"], counts.covariance[0, 0], counts.fano["X"]) == pytest.approx(
        (50, 50, 1)
    )
    assert counts.spectrum(0.0)["X"] == pytest.approx(50 / np.pi)
    assert counts.concentrations().variance["X"] == pytest.approx(2)


@pytest.mark.slow
def test_an_absent_species_spoils_no_other_gradient():
    net = parse("0 <-> X, 3, 1; Y -> 0, 1")
    assert np.isnan(mk.lna(net).cv["Y"])
    assert mk.sensitivity(lambda net: mk.lna(net).cv["X"], net)["k1"] == pytest.approx(-0.5)


def test_no_split_is_invented_and_a_poor_one_is_reported():
    with pytest.raises(mk.SolveError, match="no species can be treated as fast"):
        mk.sslna(TWO_STAGE.set(kdP=0.5))
    with pytest.warns(mk.MesokinWarning, match="poorly separated"):
        mk.sslna(TWO_STAGE.set(kdP=0.5), fast=["M"])
    storing = reference("enzyme_mm").set(kin=50, k1=100, km1=1e4, k3=1, EE=100, volume=1)
    with pytest.warns(mk.MesokinWarning, match=r"ε2 = 0\.25"):
        assert mk.sslna(storing, fast=["EE", "EES"]).variance["S"] == pytest.approx(200, rel=1e-3)
    with pytest.raises(mk.SolveError, match=r"ε2 = 0\.25"):
        mk.sslna(storing)


def test_choosing_fast_species_works_under_grad_and_is_refused_under_jit():
    assert jax.grad(lambda net: mk.sslna(net).fano["P"])(TWO_STAGE).parameters[
        "ks"
    ] == pytest.approx(1)
    with pytest.raises(mk.ModelError, match="pass fast="):
        jax.jit(mk.sslna)(TWO_STAGE)


@pytest.mark.parametrize(
    ("fast", "cause"),
    [
        (["ee"], "did you mean 'EE'"),
        (["P"], "accumulates"),
        (["S", "EE", "EES"], "every species"),
        ([], "no species"),
    ],
)
def test_bad_fast_species(fast, cause):
    with pytest.raises(mk.ModelError, match=cause):
        mk.sslna(reference("enzyme_mm"), fast=fast)


@pytest.mark.slow
def test_a_failed_member_of_a_sweep_is_nan_in_value_and_gradient():
    def fano(kin):
        noise = mk.sslna(reference("enzyme_mm").set(kin=kin), fast=["EE", "EES"])
        return noise.fano["S"], noise.status

    (values, status), slopes = jax.vmap(jax.value_and_grad(fano, has_aux=True))(
        jnp.array([0.45, 2, -1])
    )
    assert status.tolist() == [mk.Status.OK, mk.Status.UNBOUNDED, mk.Status.INVALID_VALUES]
    assert values[0] == pytest.approx(1.55)
    assert np.isfinite([values, slopes]).tolist() == [[True, False, False]] * 2


@pytest.mark.slow
def test_second_derivatives():
    curvature = jax.hessian(lambda k: mk.lna(TWO_STAGE.set(kdM=k)).fano["P"])(1.0)
    assert curvature == pytest.approx(2 * 10 / 1.01**3)


def test_a_net_rate_is_refused():
    net = mk.Network([mk.Reaction("A", "B", law="A - B", net_rate=True)], initial={"A": 20})
    for method in (mk.lna, lambda net: mk.simulate(net, [1], key=jax.random.key(0))):
        with pytest.raises(mk.ModelError, match="net rate"):
            method(net)
