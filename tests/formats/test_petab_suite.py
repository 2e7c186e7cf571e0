"""PEtab's own test suite, and ten published problems."""

import jax
import numpy as np
import pandas as pd
import pytest
import yaml

import mesokin as mk

# What CI runs of the suite: a case for each part of the specification.
SAMPLED = {
    "v1": ("0007", "0018"),
    "v2": ("0006", "0018", "0022", "0023", "0024", "0030"),
}
CASES = {
    "v1": [f"{i:04}" for i in range(1, 21)],
    "v2": [f"{i:04}" for i in range(1, 33) if i != 19],
}
# The log-likelihoods that AMICI's tests record at the nominal values.
PUBLISHED = {
    "Bachmann_MSB2011": 418.405733,
    "Boehm_JProteomeRes2014": -138.221997,
    "Brannmark_JBC2010": -141.889114,
    "Crauste_CellSystems2017": -190.965219,
    "Fiedler_BMCSystBiol2016": 58.583902,
    "Isensee_JCB2018": -3949.375967,
    "Lucarelli_CellSystems2018": -1681.605988,
    "Schwen_PONE2014": -943.999299,
    "Weber_BMC2015": -296.201792,
    "Zheng_PNAS2012": 278.333533,
}

pytestmark = pytest.mark.slow


def sampled(*arguments, when):
    return pytest.param(*arguments, marks=() if when else pytest.mark.exhaustive)


def published(data_dir, name):
    return mk.load_petab(data_dir / "petab" / "problems" / name / f"{name}.yaml")


@pytest.mark.parametrize(
    ("version", "case"), [sampled(v, x, when=x in SAMPLED[v]) for v in CASES for x in CASES[v]]
)
def test_a_case_of_the_suite(data_dir, version, case):
    folder = data_dir / "petab" / "suite" / version / case
    solution = yaml.safe_load((folder / f"_{case}_solution.yaml").read_text())
    expected = pd.read_csv(folder / solution["simulation_files"][0], sep="\t")
    problem = mk.load_petab(folder / f"_{case}.yaml")
    table = problem.simulate(problem.nominal)

    assert problem.likelihood(problem.nominal) == pytest.approx(
        solution["llh"], abs=solution["tol_llh"]
    )
    assert np.sum(table["residual"] ** 2) == pytest.approx(
        solution["chi2"], abs=solution["tol_chi2"]
    )
    assert list(table["observableId"]) == list(expected["observableId"])
    assert list(table["time"]) == list(expected["time"])
    np.testing.assert_allclose(
        table["simulation"], expected["simulation"], rtol=0, atol=solution["tol_simulations"]
    )
    if "log_prior" in solution:
        total, count = sum(solution["log_prior"].values()), len(solution["log_prior"])
        assert problem.log_prior() == pytest.approx(total, abs=count * solution["tol_log_prior"])


@pytest.mark.parametrize("name", [sampled(x, when=x[:5] in ("Brann", "Schwe")) for x in PUBLISHED])
def test_a_published_problem_and_its_gradient(data_dir, name):
    problem = published(data_dir, name)
    names, nominal = list(problem.nominal), np.array(list(problem.nominal.values()))

    @jax.jit
    @jax.value_and_grad
    def at(logs):
        return problem.likelihood(dict(zip(names, nominal * jax.numpy.exp(logs), strict=True)))

    assert at(0 * nominal)[0] == pytest.approx(PUBLISHED[name], rel=1e-5)

    # At the optimum the gradient is all but zero, and would agree with anything small.
    rng = np.random.default_rng(0)
    point = 0.05 * rng.normal(size=len(names))
    if name.startswith("Crauste"):
        # There its pathogen grows without bound by t = 8.5, for libroadrunner too.
        assert at(point)[0] == -np.inf
        point = -point
    gradient, step = at(point)[1], 1e-4
    for direction in rng.normal(size=(3, len(names))):
        direction /= np.linalg.norm(direction)
        ahead, behind = (at(point + sign * step * direction)[0] for sign in (1, -1))
        error = (ahead - behind) / (2 * step) - gradient @ direction
        assert abs(error) < 1e-4 * np.linalg.norm(gradient)


@pytest.mark.exhaustive
def test_boehm_is_found_from_random_starts(data_dir):
    problem = published(data_dir, "Boehm_JProteomeRes2014")
    found = problem.fit(problem.random_starts(50, key=jax.random.key(0)))
    assert found.converged
    assert found.log_likelihood == pytest.approx(-138.222, abs=1e-3)
