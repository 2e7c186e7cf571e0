import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import KEY
from matplotlib.colors import same_color

import mesokin as mk

NET, TS = mk.models.two_stage(volume=2), np.linspace(0, 4, 5)
RESULTS = {
    "ode": lambda: mk.ode(NET, TS),
    "steady state": lambda: mk.steady_state(NET),
    "lna": lambda: mk.lna(NET),
    "sslna": lambda: mk.sslna(NET),
    "time course": lambda: mk.lna(NET, TS),
    "ensemble": lambda: mk.simulate(NET, TS, key=KEY, n=10),
    "summary": lambda: mk.simulate(NET, TS, key=KEY, n=10, keep=mk.Streamed()),
    "corrected": lambda: mk.lna(NET).corrected(),
    "master equation": lambda: mk.master_equation(NET.set(ks=0.5), TS),
    "stationary": lambda: mk.stationary(NET, key=KEY, n=10, timing=(1000.0, 100.0)),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_results_print_tabulate_plot_and_convert_alike(kind):
    result = RESULTS[kind]()

    def mean(result):
        return result["P"] if isinstance(result, mk.Solution) else result.mean["P"]

    assert result.ok
    assert f"{np.ravel(mean(result))[-1]:.6g}" in repr(result)
    assert "P" in result.to_dataframe().to_string()
    np.testing.assert_allclose(mean(result.counts()), 2 * mean(result))
    np.testing.assert_allclose(mean(result.amounts().concentrations()), mean(result))
    if hasattr(result, "probability"):
        typical = round(2 * float(np.ravel(mean(result))[-1]))
        in_molecules = result.counts().probability(f"P >= {typical}")
        np.testing.assert_allclose(in_molecules, result.probability(f"P >= {typical / 2}"))
        assert 0 < np.ravel(in_molecules)[-1] < 1
    assert "P" in result
    assert "Q" not in result
    assert np.shape(result["P"]) == np.shape(mean(result)) or kind == "ensemble"
    ax = result.plot("P", color="teal", label="mine")
    drawn = ax.containers[-1][0].get_facecolor() if ax.containers else ax.lines[0].get_color()
    assert same_color(drawn, "teal")
    assert ax.get_legend_handles_labels()[1] == ["mine"]
    assert ax.get_xlabel()
    assert ax.has_data()
    plt.close(ax.figure)
    with pytest.raises(KeyError, match="did you mean 'P'"):
        result.plot("p")
    plt.close("all")


def test_an_ensemble_as_a_table_and_as_a_dataset():
    runs = RESULTS["ensemble"]()
    assert runs.to_dataframe().loc[(3, 4.0), "P"] == runs["P"][3, -1]
    np.testing.assert_allclose(runs.to_xarray()["P"].mean("run"), runs.mean["P"])
    np.testing.assert_allclose(
        RESULTS["summary"]().to_xarray()["P"].sel(statistic="mean"), runs.mean["P"]
    )


def test_a_failed_result_from_a_transform_prints_its_cause():
    assert "failed: the network has no steady state" in repr(jax.jit(mk.lna)(NET.set(kdP=0)))


def test_sensitivities_by_name_in_order_and_as_bars():
    found = mk.sensitivity(lambda net: mk.lna(net).mean["P"] * net["k0"], NET)
    assert dict(found) == pytest.approx({"k0": 2, "kdM": -1, "ks": 1, "kdP": -1})
    assert (found["M"], list(found.largest(1))) == (0, ["k0"])
    assert found.to_dataframe().index[0] == "k0"
    assert [bar.get_width() for bar in found.plot(["ks", "kdP"]).patches] == pytest.approx([1, -1])


@pytest.mark.slow
def test_sensitivity_to_the_volume():
    net = mk.Network.parse("0 <-> X, 3, 1; volume = 4")
    for method in (mk.lna, mk.master_equation):
        found = mk.sensitivity(lambda net, method=method: method(net).variance["X"], net)
        assert found["volume"] == pytest.approx(-1, abs=1e-5)
        assert found.to_dataframe()["sensitivity"]["volume"] == found.volume
        assert list(found) == list(net.parameters)
    derived = mk.sensitivity(lambda net: mk.lna(net).variance["X"], net.set(volume="2 * k1"))
    assert derived.volume is None


def test_a_sensitivity_that_fails_names_the_cause():
    with pytest.raises(mk.SolveError, match="unbounded"):
        mk.sensitivity(lambda net: mk.lna(net).fano["P"], NET.set(kdP=0))
    with pytest.raises(mk.SolveError, match="zero or not finite"):
        mk.sensitivity(lambda net: 0 * net["k0"], NET)
    with pytest.raises(mk.ModelError, match="must return a number"):
        mk.sensitivity(mk.lna, NET)
