"""Other people's files, against libsbml's own evaluator and against each other."""

import libsbml
import numpy as np
import pytest

import mesokin as mk

# The evaluator of libsbml knows neither computed stoichiometries nor rate rules.
BEYOND_LIBSBML = ("BIOMD0000000040", "BIOMD0000000140")


def reference_derivative(path, values):
    """The change of each species' amount per time at these values, and the sum of its terms."""
    document = libsbml.readSBMLFromFile(str(path))
    options = libsbml.ConversionProperties()
    for step in ("promoteLocalParameters", "expandFunctionDefinitions", "expandInitialAssignments"):
        options.addOption(step, True)
        document.convert(options)
        options.removeOption(step)
    model = document.getModel()
    for name, value in values.items():
        # As a parameter, the symbol has this value whatever the species' units are.
        species, parameter = model.removeSpecies(name), model.createParameter()
        parameter.setId(name)
        parameter.setValue(value)
        parameter.setConstant(species.getBoundaryCondition() or species.getConstant())
    change, size = dict.fromkeys(values, 0.0), dict.fromkeys(values, 0.0)
    libsbml.SBMLTransforms.clearComponentValues(model)
    for reaction in model.getListOfReactions():
        rate = libsbml.SBMLTransforms.evaluateASTNode(reaction.getKineticLaw().getMath(), model)
        for sign, side in ((-1, reaction.getListOfReactants()), (1, reaction.getListOfProducts())):
            for reference in side:
                name = reference.getSpecies()
                if name in values and not model.getParameter(name).getConstant():
                    change[name] += sign * reference.getStoichiometry() * rate
                    size[name] += abs(rate)
    libsbml.SBMLTransforms.clearComponentValues(model)
    return np.array([*change.values()]), np.array([*size.values()])


def amounts_per_unit(net):
    amounts = [net.structure.units[name].amount for name in net.species]
    values = {amount: net[amount] if isinstance(amount, str) else amount for amount in set(amounts)}
    return np.array([values[amount] for amount in amounts])


def assert_same_rate_equations(path):
    net = mk.load(path)
    kinetics = net.kinetics()
    values = np.random.default_rng(0).uniform(1, 2, len(net.species))
    expected, size = reference_derivative(path, dict(zip(net.species, values, strict=True)))
    drift = (
        kinetics.drift(kinetics.at_start.holding(values * kinetics.relative_volumes))
        / kinetics.relative_volumes
    )
    assert np.all(abs(drift * amounts_per_unit(net) - expected) <= 1e-9 * size), path
    return net


@pytest.mark.slow
def test_biomodels(data_dir):
    paths = sorted((data_dir / "biomodels").glob("*.xml"))
    assert paths
    with_net_rates = []
    for path in (path for path in paths if path.stem not in BEYOND_LIBSBML):
        if any(reaction.net_rate for reaction in assert_same_rate_equations(path).reactions):
            with_net_rates.append(path.stem)
    assert with_net_rates == ["BIOMD0000000175"]


@pytest.mark.slow
def test_stochastic_suite_is_in_molecules_in_both_levels(data_dir):
    paths = sorted((data_dir / "sbml-stochastic").glob("cases/*/*.xml"))
    assert len(paths) == 78
    for path in paths:
        net = assert_same_rate_equations(path)
        assert np.all(net.kinetics().molecules_per_unit == amounts_per_unit(net)), path
        assert not any(r.net_rate or r.name.endswith("_backward") for r in net.reactions), path


@pytest.mark.slow
def test_every_case_of_the_semantic_sample_loads(data_dir):
    paths = sorted((data_dir / "sbml-semantic").glob("cases/*/*.xml"))
    assert len([mk.load(path) for path in paths]) >= 710


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multistate", "multisite2", "egfr_net"])
def test_bionetgen_agrees_with_its_sbml_export(data_dir, name):
    net, export = (mk.load(data_dir / "large-networks" / f"{name}.{x}") for x in ("net", "xml"))
    values = np.random.default_rng(0).uniform(1, 2, len(net.species))
    assert net.species == export.species
    np.testing.assert_array_equal(net.stoichiometry, export.stoichiometry)
    np.testing.assert_allclose(net.kinetics().initial, export.kinetics().initial)
    np.testing.assert_allclose(net.rates(values), export.rates(values), rtol=1e-7)


@pytest.mark.slow
def test_the_largest_network(data_dir):
    net = mk.load(data_dir / "large-networks" / "fceri_gamma2.net")
    assert (len(net.species), len(net.reactions)) == (3744, 58276)
    assert all(reaction.mass_action for reaction in net.reactions)
