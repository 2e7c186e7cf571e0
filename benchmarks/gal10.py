"""Fits to GAL10 mRNA in yeast (Fu and others, eLife 11:e82493, 2022), mature and nascent.

    MESOKIN_CACHE=off python benchmarks/gal10.py --figure docs/gal10.png

Times are CPU time on one core, each with all its compilation.
"""

import argparse
import time
from typing import Any

import jax
import numpy as np
from scipy import stats

import mesokin as mk
from mesokin.numerics.compiled import release
from outside_data import data_file
from reporting import describe_machine, markdown_table, on_one_core

COUNTS, INTENSITIES = "cellular_count", "normalized_intensity_brightest_txpnsite"
# Time is in lifetimes of the mRNA. In G2 each copy transcribes at `dosage` times the rate.
MATURE = """
off <-> on, kon, koff;  on -> on + M, k * dosage^(copies - 1);  M -> 0, 1
kon = 1; koff = 1; k = 15; dosage = 1; copies = 1; off = copies
"""
# Time is in units of the delay, since a snapshot tells only the products of the rates with it.
NASCENT = """
off <-> on, kon, koff;  on -> on + N, k, then N -> 0 after 1
kon = 3; koff = 1; k = 25; off = 1
"""
RATES = ["kon", "koff", "k"]


def measured(kind: str, phase: str) -> np.ndarray:
    name = f"20170511_YTL047A2_GAL_PP7-cy3_1_{kind}_cy3_{phase}cells.txt"
    return np.loadtxt(data_file(f"gal10-smfish/{name}"))


def snapshot(name: str, values: np.ndarray) -> mk.Data:
    return mk.Data(np.zeros(len(values)), {name: values})


def problems() -> dict[str, tuple[mk.Network, mk.Observation, Any, list[str]]]:
    mature, counted = mk.Network.parse(MATURE), mk.Observation("M")
    g1, g2 = (snapshot("M", measured(COUNTS, phase)) for phase in ("G1", "G2"))
    both = [mk.Experiment(g1, {"copies": 1}), mk.Experiment(g2, {"copies": 2})]
    # The brightest spot of a cell with no nascent RNA is a mature molecule, not a blank.
    # Transcripts vary in brightness, each by itself, so the relative noise falls as they add up.
    site = mk.Observation(
        {"site": "N + background"},
        noise="lognormal",
        sd="spread / sqrt(N + background)",
        parameters={"background": 1.5, "spread": 0.7},
    )
    intensities = snapshot("site", measured(INTENSITIES, "G1"))
    return {
        "G1": (mature, counted, g1, RATES),
        "G1 and G2": (mature, counted, both, RATES),
        "G1 and G2, with dosage": (mature, counted, both, [*RATES, "dosage"]),
        "Nascent, G1": (
            mk.Network.parse(NASCENT),
            site,
            intensities,
            [*RATES, "background", "spread"],
        ),
    }


def fitted(net: mk.Network, seen: mk.Observation, data: Any, free: list[str]) -> tuple[Any, float]:
    release()
    jax.clear_caches()
    start = time.process_time()
    fit = mk.fit(net, seen, data, free=free, method=mk.MasterEquation(), start="stationary")
    return fit, time.process_time() - start


def draw(fits: dict[str, Any], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 3, figsize=(9.6, 2.8), layout="constrained")
    grey, counts = {"color": "0.8", "density": True, "label": "data"}, np.arange(35)
    for ax, phase, copies in zip(axes, ("G1", "G2"), (1, 2), strict=False):
        ax.hist(measured(COUNTS, phase), np.append(counts, 35) - 0.5, **grey)
        for i, name in list(enumerate(fits))[copies - 1 : 3]:
            found = mk.master_equation(fits[name].network.set(copies=copies))
            ax.plot(counts, found.marginal("M")[counts], color=f"C{i}", label=name)
        ax.set(title=f"Mature mRNA in {phase}", xlabel="molecules", xlim=(0, 34))

    fit, intensity = fits["Nascent, G1"], np.linspace(0.3, 55, 300)
    p = np.asarray(mk.master_equation(fit.network).marginal("N"))
    medians = np.arange(len(p))[:, None] + float(fit.parameters["background"])
    sds = float(fit.parameters["spread"]) / np.sqrt(medians)
    density = p @ stats.lognorm.pdf(intensity, sds, scale=medians)
    axes[2].hist(measured(INTENSITIES, "G1"), np.arange(73), **grey)
    axes[2].plot(intensity, density, color="C3", label="fixed delay")
    axes[2].set(title="Nascent RNA in G1", xlabel="intensity, in mature molecules", xlim=(0, 55))
    axes[0].set_ylabel("share of cells")
    for ax in axes[::2]:
        ax.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", help="where to save the fits drawn over the data")
    arguments = parser.parse_args()
    on_one_core()
    fits, rows = {}, []
    for name, problem in problems().items():
        fit, seconds = fitted(*problem)
        fits[name] = fit
        estimates = (
            "{} {:.4g} ({:.3g}–{:.3g})".format(k, float(fit.parameters[k]), *fit.interval[k])
            for k in problem[3]
        )
        rows.append(
            [name, f"{float(fit.log_likelihood):.3f}", ", ".join(estimates), f"{seconds:.0f} s"]
        )
    print(markdown_table(["Fit", "Log-likelihood", "Estimates", "Time"], rows))
    print(f"\n{describe_machine(['jax'])}")
    if arguments.figure:
        draw(fits, arguments.figure)


if __name__ == "__main__":
    main()
