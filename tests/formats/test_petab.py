"""Small PEtab problems that the tests write, and the periods and noises that they become."""

import jax
import numpy as np
import pytest
from helpers import KEY, parse
from scipy import stats

import mesokin as mk

NET, ODE = parse("0 -> P, k; P -> 0, g; k = 4; g = 0.5"), {"method": mk.RateEquations()}
INDEX = """format_version: 1
parameter_file: parameters.tsv
problems:
- {sbml_files: [model.xml], condition_files: [conditions.tsv],
   observable_files: [observables.tsv], measurement_files: [measurements.tsv]}
"""
TABLES = {
    "parameters": """parameterId parameterScale lowerBound upperBound nominalValue estimate
        g log10 0.01 10 0.5 1
        gain lin 0.1 10 2 1""",
    "conditions": "conditionId k\nlow 1\nhigh 4",
    "observables": """observableId observableFormula noiseFormula
        y observableParameter1_y*P noiseParameter1_y""",
    "measurements": """observableId preequilibrationConditionId simulationConditionId time \
measurement observableParameters noiseParameters
        y low high 0 4.1 gain 0.2
        y low high 2 11.3 gain 0.5
        y low high 2 6.0 1 0.5
        y high low inf 2.1 1 0.1""",
}


def exact(g, gain):
    risen = (4 - 3 * np.exp(-2 * g)) / g
    signals = [gain / g, gain * risen, risen, 1 / g]
    return stats.norm.logpdf([4.1, 11.3, 6.0, 2.1], signals, [0.2, 0.5, 0.5, 0.1]).sum()


def written(folder, table="", old="", new="", ending="\n", encoding="utf-8"):
    mk.save(NET, folder / "model.xml")
    for name, text in TABLES.items():
        text = text.replace(old, new) if name == table else text
        lines = ("\t".join(line.split()) + ending for line in text.splitlines())
        (folder / f"{name}.tsv").write_bytes("".join(lines).encode(encoding))
    (folder / "problem.yaml").write_text(INDEX.replace(old, new) if table == "index" else INDEX)
    return folder / "problem.yaml"


@pytest.mark.slow
def test_a_problem_has_its_closed_form_and_is_fitted_from_several_starts(tmp_path):
    from scipy.optimize import minimize

    problem = mk.load_petab(written(tmp_path))
    assert problem.nominal == {"g": 0.5, "gain": 2.0}
    assert problem.likelihood(problem.nominal) == pytest.approx(exact(0.5, 2), abs=1e-5)

    fit = problem.fit(starts=4, key=KEY)
    best = minimize(lambda x: -exact(*x), [0.5, 2], method="Nelder-Mead", tol=1e-9)
    np.testing.assert_allclose([fit["g"], fit["gain"]], best.x, 1e-4)
    assert len(fit.plot_starts().axes[0].lines[0].get_xdata()) == 4
    assert fit.interval["g"][0] < best.x[0] < fit.interval["g"][1]
    assert fit.check().ok


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_problem_is_differentiated_drawn_saved_and_sampled(tmp_path):
    problem = mk.load_petab(written(tmp_path))
    slope = jax.jit(jax.grad(problem.likelihood))(problem.nominal)["g"]
    assert slope == pytest.approx((exact(0.5 + 1e-6, 2) - exact(0.5 - 1e-6, 2)) / 2e-6, rel=1e-5)

    fit = problem.fit()
    mk.save(fit, tmp_path / "fit.json")
    assert mk.load(tmp_path / "fit.json").interval["g"] == pytest.approx(fit.interval["g"])
    assert all(x.axes for x in (fit.plot(), fit.plot_residuals(), fit.check().plot()))

    found = problem.posterior(key=KEY, warmup=150, draws=200)
    gs, gains = np.meshgrid(np.linspace(0.4, 0.6, 61), np.linspace(1.4, 2.6, 61))
    mean = np.average(gs, weights=np.exp(np.vectorize(exact)(gs, gains)) / gs)
    assert abs(found.mean["g"] - mean) < 4 * found.sd["g"] / found.ess["g"] ** 0.5


def test_tables_as_a_spreadsheet_saves_them_read_the_same(tmp_path):
    clean = mk.load_petab(written(tmp_path))
    saved = mk.load_petab(written(tmp_path, ending="\r\n", encoding="utf-8-sig"))
    assert (saved.nominal, repr(saved)) == (clean.nominal, repr(clean))
    np.testing.assert_array_equal(saved.experiment.data["y"], clean.experiment.data["y"])


@pytest.mark.parametrize(
    ("table", "old", "new", "message"),
    [
        ("measurements", "11.3", "11,3", r"measurements.tsv, row 3: measurement must be a number"),
        ("measurements", "high low", "high lwo", r"measurements.tsv, row 5: .*did you mean 'low'"),
        ("measurements", "4.1 gain", "4.1 gain;2", "row 2: observableParameters has 2 entries"),
        ("observables", "*P", "*Q", "observables.tsv, row 2: .*'Q'"),
        ("parameters", "0.01 10", "20 10", "parameters.tsv, row 2: lowerBound 20 is above"),
        ("conditions", "high 4", "low 4", "conditions.tsv, row 3: conditionId low is in row 2"),
        ("index", "[model.xml]", "[model.xml, model.xml]", "several models .* not supported"),
        ("index", "[conditions.tsv]", "[other.tsv]", "there is no file"),
        ("index", "version: 1", "version: 3", "version 3 of PEtab is not supported"),
    ],
)
def test_a_bad_table_is_named_with_its_row(tmp_path, table, old, new, message):
    with pytest.raises(mk.ModelError, match=message):
        mk.load_petab(written(tmp_path, table, old, new))


def test_periods_change_parameters_and_species_and_noise_may_be_laplace():
    ys, periods = [8.5, 3.0, 2.2], {-np.inf: {}, 0: {}, 2: {"k": 1, "P": "P / 2"}}
    experiment = mk.Experiment(mk.Data([1, 4, np.inf], {"P": ys}), periods=periods)
    found = mk.likelihood(NET, mk.Observation("P", sd=0.3, noise="laplace"), experiment, **ODE)
    exact = stats.laplace.logpdf(ys, [8, 2 + 2 / np.e, 2], 0.3 / 2**0.5).sum()

    assert found() == pytest.approx(exact, abs=1e-5)
    with pytest.raises(mk.ModelError, match=r"periods= needs .*RateEquations"):
        mk.likelihood(NET, mk.Observation("P", sd=1), experiment, method=mk.EKF())
