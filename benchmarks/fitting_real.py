"""Fits to published data, timed from the start of the process.

python benchmarks/fitting_real.py jak-stat|dusp1|egfp [--figure FILE]
"""

import argparse
import time

import numpy as np
import pandas as pd
from numpyro.distributions import Gamma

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
d = 0.2; k = 5; g = 0.02; M = 100; P = 500; spread = 0.5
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
    """Expression sets in at another time in each cell, so the clock starts when all have begun."""
    table = pd.read_csv(data_file("egfp-traces/egfp_first100.csv"))
    table.insert(0, "time_h", table.pop("time_s") / 3600 - 3)
    data = mk.read_data(table[table["time_h"] >= 0], observable="eGFP")
    net = mk.Network.parse(TRANSLATION)
    seen = mk.Observation({"eGFP": "P + 7"}, sd="error * (P + 7)", parameters={"error": 0.02})

    def cells(net: mk.Network) -> dict:
        shape = net["spread"] ** -2
        return {name: Gamma(shape, shape / net[name]) for name in net.species}

    free = ["d", "k", "g", "M", "P", "spread", "error"]
    return mk.fit(net, seen, data, free=free, method=mk.EKF(), start=cells)


def main() -> None:
    studies = {"jak-stat": jak_stat, "dusp1": dusp1, "egfp": egfp}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--figure")
    arguments, started = parser.parse_args(), time.process_time()

    def report(stage: str) -> None:
        print(f"{stage}: {time.process_time() - started:.0f} CPU s", flush=True)

    found = studies[arguments.study]()
    report("estimates")
    found.to_dataframe()
    report("with all profiles")
    print(found)
    values = sum(np.isfinite(x).sum() for x in found.residuals.values())
    print(f"χ² = {found.chi_square:.2f} over {values} values")
    if arguments.figure:
        found.plot().savefig(arguments.figure)
        report("with the figure")


if __name__ == "__main__":
    main()
