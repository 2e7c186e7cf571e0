"""Fits to published data, timed from the start of the process.

python benchmarks/fitting_real.py jak-stat|dusp1|egfp [--figure FILE] [--no-profiles]
"""

import argparse
import time

import numpy as np
import pandas as pd

import mesokin as mk
from outside_data import data_file

BURSTING = """
off -> on, kon * (1 + boost * t / peak * exp(1 - t / peak))
on -> off, koff
on -> on + M, kr
M -> 0, g
kon = 0.01; boost = 3; peak = 40; koff = 0.1; kr = 3; g = 0.02; off = 1
"""
TRANSLATION = """
M -> 0, d
M -> M + P, k
P -> 0, g
when t >= onset: M = amount
onset ~ lognormal(start, start_cv)
amount ~ lognormal(dose, dose_cv)
M = 0; P = 0; k = 50; d = 0.2; g = 0.03; start = 1; start_cv = 0.3; dose = 8; dose_cv = 0.7
"""


def jak_stat() -> mk.Fit:
    data = mk.read_data(data_file("jak-stat/experiment1.csv"))
    laws = {"pSTAT": "s1 * phosphorylated", "tSTAT": "s2 * cytoplasmic"}
    seen = mk.Observation(laws, parameters={"s1": 1.0, "s2": 1.0})
    net, free = mk.models.jak_stat(k1=1, k2=1, k3=0.3, tau=8), ["k1", "k2", "k3", "tau", "s1", "s2"]
    return mk.fit(net, seen, data, free=free, method=mk.RateEquations(), bounds={"k2": (0, 500)})


def dusp1() -> mk.Fit:
    data = mk.read_data(data_file("dusp1-smfish/DUSP1_Dex_100nM_Rep1_Rep2.csv"))
    net, seen = mk.Network.parse(BURSTING), mk.Observation({"RNA_nuc": "M"})
    free = ["kon", "boost", "peak", "koff", "kr", "g"]
    return mk.fit(net, seen, data, free=free, method=mk.MasterEquation(), start="stationary")


def egfp() -> mk.Fit:
    """Each cell takes up its own amount of mRNA, at its own time."""
    table = pd.read_csv(data_file("egfp-traces/egfp_first100.csv"))
    hours = table.pop("time_s") / 3600
    data, net = mk.Data(hours, {"eGFP": table.T}), mk.Network.parse(TRANSLATION)
    noise = {"error": 0.1, "offset": 7.0}
    seen = mk.Observation({"eGFP": "P + offset"}, sd="error * (P + offset)", parameters=noise)
    free = ["d", "g", "start", "start_cv", "dose", "dose_cv", *noise]
    return mk.fit(net, seen, data, free=free, method=mk.RateEquations())


def main() -> None:
    studies = {"jak-stat": jak_stat, "dusp1": dusp1, "egfp": egfp}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--figure")
    parser.add_argument("--no-profiles", action="store_true")
    arguments, started, clock = parser.parse_args(), time.process_time(), time.perf_counter()

    def report(stage: str) -> None:
        cpu, wall = time.process_time() - started, time.perf_counter() - clock
        print(f"{stage}: {cpu:.0f} CPU s, {wall:.0f} s on the clock", flush=True)

    found = studies[arguments.study]()
    report("estimates")
    if not arguments.no_profiles:
        found.to_dataframe()
        report("with all profiles")
    print(found)
    if found.network.structure.varied:
        print(found.cells.to_dataframe().quantile([0.05, 0.5, 0.95]))
    values = sum(np.isfinite(x).sum() for x in found.residuals.values())
    print(f"χ² = {found.chi_square:.2f} over {values} values")
    if arguments.figure:
        found.plot().savefig(arguments.figure)
        report("with the figure")


if __name__ == "__main__":
    main()
