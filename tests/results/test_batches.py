"""The tables and plots of batches and spectra."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import mesokin as mk
from mesokin.network.named import Named
from mesokin.results.curves import SampleSpectrum

NET = mk.Network.parse("0 -> X, k; X -> 0, g; k = 10; g = 1")
OMEGA = np.array([0.0, 1.0, 3.0])


@pytest.mark.slow
def test_a_batch_and_its_spectrum_have_a_table_and_a_plot():
    batch = jax.vmap(lambda g: mk.lna(NET.set(g=g)))(np.array([1.0, 0.0, 2.0]))
    table = batch.to_dataframe()
    assert list(table.index) == [(0, "X"), (1, "X"), (2, "X")]
    np.testing.assert_allclose(table["mean"], [10, np.nan, 5])
    assert "1 failed" in repr(batch)
    assert "variance" in repr(batch)
    ax = batch.plot()
    assert [bar.get_width() for bar in ax.patches] == pytest.approx([1, 1])
    assert ax.get_title() == "2 members, from light to dark; 1 failed"

    spectrum = batch.spectrum(OMEGA)
    exact = 10 / np.pi / (4 + OMEGA**2)
    np.testing.assert_allclose(spectrum.to_dataframe().loc[2, "X"].loc[OMEGA], exact)
    ax = spectrum.plot()
    np.testing.assert_allclose(ax.lines[2].get_xydata().T, [OMEGA, exact])
    assert (ax.get_yscale(), ax.get_ylabel()) == ("log", "X: power spectrum")
    assert ax.get_legend_handles_labels()[1] == ["X"]
    assert sum(ax.lines[0].get_color()) > sum(ax.lines[2].get_color())
    plt.close("all")


def test_a_sample_spectrum_has_a_table_and_a_plot():
    power = Named(["A", "B"], np.arange(1.0, 7.0).reshape(3, 2))
    spectrum = SampleSpectrum(OMEGA, power, power.like(power.array / 10))
    assert spectrum.to_dataframe().loc[3.0, ("stderr", "B")] == 0.6
    assert spectrum.plot("B").lines[0].get_ydata().tolist() == [2, 4, 6]
    plt.close("all")
