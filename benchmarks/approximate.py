"""Accuracy and speed of tau-leaping and the Langevin equation.

python benchmarks/approximate.py accuracy    # needs MESOKIN_DATA
python benchmarks/approximate.py speed
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import mesokin as mk
from outside_data import data_file
from reporting import describe_machine, markdown_table

KEY = jax.random.key(0)
APPROXIMATE = {"TauLeap()": mk.TauLeap(), "Langevin()": mk.Langevin()}
CASES = {
    "00001": "birth and death from 100",
    "00005": "birth and death from 10,000",
    "00020": "immigration and death, up to 10",
    "00023": "immigration and death, up to 10,000",
    "00031": "dimerisation from 1,000",
    "00039": "immigration in batches of 100",
}
ACCURACY_RUNS = 20_000
# For each volume, the exact runs to time: enough to fill the lanes, and no more.
EXACT_RUNS = {1: 2048, 100: 128, 1000: 128}
APPROXIMATE_RUNS = 1024


def worst_errors(case: str, method: mk.TauLeap | mk.Langevin) -> str:
    """The largest relative errors of the mean and of the sd, over all species and times."""
    stem = f"sbml-stochastic/cases/{case}/{case}"
    net = mk.load(data_file(f"{stem}-sbml-l3v2.xml"))
    reference = pd.read_csv(data_file(f"{stem}-results.csv"), skipinitialspace=True)[1:]
    ts = reference.iloc[:, 0].to_numpy(float)
    try:
        runs = mk.simulate(net, ts, key=KEY, n=ACCURACY_RUNS, method=method).amounts()
    except mk.SolveError:
        return "refused"
    errors = {"mean": [], "sd": []}
    for column in reference.columns[1:]:
        name, statistic = column.rsplit("-", 1)
        ratio = np.asarray(getattr(runs, statistic)[name]) / reference[column].to_numpy()
        errors[statistic].append(np.abs(ratio - 1).max())
    return f"{max(errors['mean']):.1%}, {max(errors['sd']):.1%}"


def accuracy() -> str:
    methods = {"Exact()": mk.Exact(), **APPROXIMATE}
    rows = [
        [f"{case}: {what}", *(worst_errors(case, method) for method in methods.values())]
        for case, what in CASES.items()
    ]
    return markdown_table(["case", *methods], rows)


def seconds_per_run(net: mk.Network, method: object, n: int) -> float:
    """Processor time, after a short call that compiles."""
    ts = np.linspace(0, 100, 101)
    mk.simulate(net, ts * 1e-6, key=KEY, n=n, method=method).values.array.block_until_ready()
    started = time.process_time()
    mk.simulate(net, ts, key=KEY, n=n, method=method).values.array.block_until_ready()
    return (time.process_time() - started) / n


def speed() -> str:
    gene, rows = mk.load(Path(__file__).parent / "networks/gene.crn").set(M=10, P=500), []
    for volume, n in EXACT_RUNS.items():
        net = gene.set(volume=volume)
        exact = seconds_per_run(net, mk.Exact(), n)
        others = (seconds_per_run(net, m, APPROXIMATE_RUNS) for m in APPROXIMATE.values())
        cells = (f"{1e3 * x:.3g} ms ({exact / x:.3g}×)" for x in others)
        rows.append([f"{10 * volume:,}", f"{500 * volume:,}", f"{1e3 * exact:.3g} ms", *cells])
    return markdown_table(["mRNA", "protein", "Exact()", *APPROXIMATE], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["accuracy", "speed"])
    print({"accuracy": accuracy, "speed": speed}[parser.parse_args().table]())
    print(describe_machine(["jax"]))
