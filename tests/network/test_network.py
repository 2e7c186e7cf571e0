import copy
import os
import pickle
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import parse

import mesokin as mk
from mesokin.network.subsystem import accumulating, conservation_laws, subsystem


def test_mass_action_has_falling_factorials_and_no_symmetry_factor():
    net = parse("2 A + B -> C, 3; 0 -> A, 5", volume=10.0)
    np.testing.assert_allclose(net.rates({"A": 0.4, "B": 0.2}), [3 * 0.16 * 0.2, 5])
    np.testing.assert_allclose(net.propensities([4, 2, 0]), [10 * 3 * 4 * 3 * 2 / 10**3, 50])
    assert net.propensities([1, 2, 0])[0] == 0


def test_a_whole_law_cannot_fire_without_its_reactants():
    net = parse("2 X => 0, 5 + X * t", volume=2.0)
    assert net.propensities([1])[0] == 0
    assert net.propensities([2], t=3.0)[0] == 2 * (5 + 1 * 3)


def test_derived_values_follow_their_parameters_until_set():
    net = parse("A -> 0, kd; k = 2; kd = 3 * k; A = kd + 1; volume = 10 * k")
    assert (net.set(k=1)["A"], net.set(k=1).volume) == (4, 10)
    assert jax.grad(lambda net: net.rates([1.0])[0])(net).parameters["k"] == 3
    assert net.set(kd=7).set(k=100).rates([1.0])[0] == 7
    with pytest.raises(KeyError, match=r"derived, .* its value is net\['kd'\]"):
        net.parameters["kd"]


def test_a_gradient_does_not_pass_off_an_expression_as_a_derivative():
    net = parse("A -> 0, kd; k = 2; kd = 3 * k; A = 5; volume = 10 * k")
    differentiate = jax.grad(lambda net: net["kd"] * net["A"])
    gradient = differentiate(net)
    assert (gradient["k"], gradient["A"]) == (15, 6)
    for read in (lambda: gradient["kd"], lambda: gradient.volume):
        with pytest.raises(mk.ModelError, match="this is a gradient"):
            read()
    assert np.isnan(jax.jit(lambda net: differentiate(net)["kd"])(net))
    assert jax.tree.map(lambda x, slope: x - 0.1 * slope, net, gradient)["kd"] == 1.5


def test_the_logarithm_of_a_network_has_no_derived_values():
    logs = jax.tree.map(np.log, parse("A -> 0, g; k = 2; g = 3 * k; A = 5"))
    assert logs["k"] == np.log(2)
    with pytest.raises(mk.ModelError, match="a network whose leaves were mapped"):
        logs["g"]
    assert jax.tree.map(np.exp, logs)["g"] == pytest.approx(6)


def test_set_leaves_the_original_and_checks_its_values():
    net = parse("A -> B, kon; kon = 1")
    changed = net.set({"kon": 2}, A=3, volume=4)
    assert (changed["kon"], changed["A"], changed.volume) == (2, 3, 4)
    assert (net["kon"], net["A"], net.volume) == (1, 0, 1)
    with pytest.raises(mk.UnknownNameError, match="did you mean 'kon'"):
        net.set(k_on=1)
    with pytest.raises(mk.ModelError, match="negative"):
        net.set(kon=-1)
    with pytest.raises(TypeError):
        net.parameters["kon"] = 2


def test_new_values_and_equal_structures_never_recompile():
    traces = []

    @jax.jit
    def rate(net):
        traces.append(1)
        return net.rates([1.0])[0]

    net = parse("A -> 0, k; k = 1")
    others = [net.set(k=2), net.set(A=3, volume=jnp.float32(2)), parse("A -> 0, k; k = 5")]
    others += [pickle.loads(pickle.dumps(net)), copy.deepcopy(net)]
    assert [rate(each) for each in (net, *others)] == [1, 2, 1, 5, 1, 1]
    assert len(traces) == 1
    assert len(jax.tree.leaves(net)) == 3


def test_sweep_by_vmap_over_set():
    net = parse("A -> 0, k; k = 1")
    rates = jax.vmap(lambda k: net.set(k=k).rates([3.0])[0])(jnp.arange(3))
    assert rates.tolist() == [0, 3, 6]
    with pytest.raises(mk.ModelError, match="batch of networks"):
        mk.lna(jax.vmap(lambda k: net.set(k=k))(jnp.ones(2)))


class Saturating(eqx.Module):
    vmax: jax.Array
    power: int

    def __call__(self, values):
        return self.vmax * values["S"] ** self.power / (values["K"] + values["S"] ** self.power)


def test_the_arrays_of_a_rate_module_are_leaves_and_the_rest_is_structure():
    def network(vmax, power):
        law = Saturating(jnp.array(vmax), power)
        return mk.Network(
            [mk.Reaction("S", "P", law=law), mk.Reaction("S", "0", law=law)], {"K": 1}
        )

    gradient = jax.grad(lambda net: net.rates([3.0, 0.0]).sum())(network(2.0, 1))
    assert len(gradient.modules) == 1
    assert gradient.modules[0].vmax == pytest.approx(2 * 3 / 4)
    assert network(2.0, 1).structure == network(5.0, 1).structure != network(2.0, 2).structure
    assert network(2.0, 1).set(K="1 + 2").rates([3.0, 0.0])[0] == 1


def test_bad_rate_functions():
    with pytest.raises(mk.UnknownNameError, match="did you mean 'Sub'"):
        mk.Network([mk.Reaction("Sub", "0", law=lambda v: v["sub"])])
    with pytest.raises(mk.ModelError, match="one number"):
        mk.Network([mk.Reaction("S", "0", law=lambda v: jnp.ones(2))])
    with pytest.raises(mk.ModelError, match="either"):
        mk.Reaction("S", "0", 1.0, law="S")


def test_inputs_stand_in_for_parameters_also_in_derived_ones():
    net = parse("0 -> X, twice; twice = 2 * u; u = 1")
    ramp, steps = (net.set(u=mk.Input([1, 3], [2, 6], kind)) for kind in ("linear", "step"))
    assert [ramp.rates([0], t)[0] for t in (0, 2, 9)] == [4, 8, 12]
    assert [steps.rates([0], t)[0] for t in (0, 2, 3)] == [4, 4, 12]
    for ts, values in (([1, 1], [0, 0]), ([1, 2], [0]), ([1, 2], [0, np.nan])):
        with pytest.raises(mk.ModelError, match="input"):
            mk.Input(ts, values)


def test_a_long_sum_of_species_with_repeats_or_other_terms():
    names = [f"X{i}" for i in range(40)]
    total = " + ".join([*names, "3 * X7"])
    net = parse(f"species {' '.join(names)}; 0 => X0, {total}; 0 => X0, {total} + k; k = 0.5")
    assert net.rates(np.arange(40.0)).tolist() == [780 + 21, 780 + 21.5]


def test_conservation_laws_read_as_moiety_totals():
    assert mk.models.gene_feedback().conservation_laws == [
        {"G": 1, "GP": 1, "GP2": 1},
        {"E": 1, "EP": 1},
    ]
    assert parse("2 A <-> B, 1, 1").conservation_laws == [{"A": 1, "B": 2}]


@pytest.mark.parametrize("seed", range(20))
def test_conservation_laws_span_the_left_null_space_exactly(seed):
    rng = np.random.default_rng(seed)
    stoichiometry = rng.integers(-2, 3, (7, 5)) * (rng.random((7, 5)) < 0.4) * 1.0
    laws = conservation_laws(stoichiometry)
    assert not (laws @ stoichiometry).any()
    assert len(laws) == np.linalg.matrix_rank(laws) == 7 - np.linalg.matrix_rank(stoichiometry)


def test_coordinates_eliminate_the_most_abundant_species():
    net = mk.models.futile_cycle()
    system = subsystem(net.structure, net.species)
    levels = {"S1": 1e-9, "S2": 50.0, "S3": 1.0, "S5": 3.0, "S4": 1.0, "S6": 1e-9}
    pick, link = system.coordinates_at(jnp.array([levels[name] for name in net.species]))
    assert {net.species[i] for i in np.argmax(pick, axis=1)} == {"S1", "S5", "S6"}
    np.testing.assert_array_equal(link @ pick @ net.stoichiometry, net.stoichiometry)


def test_a_product_accumulates_only_if_no_total_ties_it_down():
    assert accumulating(parse("0 -> S, 1; S -> P, 1").structure) == ("P",)
    assert accumulating(parse("S -> P, 1").structure) == ()
    assert accumulating(parse("0 -> P, 1; 0 => Q, f; Q -> 0, 1; f := 1 / (1 + P)").structure) == ()


def test_methods_refuse_float32():
    code = "import mesokin as mk; mk.lna(mk.models.two_stage())"
    environment = {**os.environ, "JAX_ENABLE_X64": "0"}
    run = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert "ModelError: mesokin needs float64" in run.stderr
