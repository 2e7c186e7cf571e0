"""`fit_each` on simulated genes, beside SciPy, and on real genes along time.

    python benchmarks/fit_each.py simulated --genes 10000
    python benchmarks/fit_each.py scipy --genes 500
    python benchmarks/fit_each.py dex

Times are CPU seconds of the process, on one core unless `--all-cores` is given.
"""

import argparse
import time

import numpy as np
import pandas as pd
from scipy import optimize, special

import mesokin as mk
from outside_data import data_file
from reporting import describe_machine, markdown_table, on_one_core

CELLS, CAPTURE, FREE = 200, 0.1, ["kon", "koff", "rate"]
TWO_STATES = """
off <-> on, kon, koff
on -> on + M, rate
M -> 0, 1
off = 1; kon = 1; koff = 2; rate = 200
"""
# The hormone raises the rate at which the gene turns on. Times are in hours.
INDUCED = """
off <-> on, kon, koff
on -> on + M, rate
M -> 0, decay
when t >= 0: kon = kon * fold
off = 1; kon = 0.1; koff = 2; rate = 100; decay = 0.3; fold = 3
"""


def simulated(genes, capture=CAPTURE, seed=0):
    """A two-state gene at rest is Poisson about a beta distribution."""
    rng = np.random.default_rng(seed)
    ranges = {"kon": (0.2, 5), "koff": (0.5, 20), "rate": (100, 2000)}
    truth = pd.DataFrame({k: np.exp(rng.uniform(*np.log(x), genes)) for k, x in ranges.items()})
    active = rng.beta(truth.kon, truth.koff, (CELLS, genes))
    return truth, rng.poisson(np.reshape(capture, (-1, 1)) * truth.rate.to_numpy() * active)


def timed(work):
    cpu, wall = time.process_time(), time.perf_counter()
    found = work()
    return found, time.process_time() - cpu, time.perf_counter() - wall


def fitted(counts, capture=CAPTURE):
    net = mk.Network.parse(TWO_STATES)
    return mk.fit_each(net, "M", counts, free=FREE, start="stationary", capture=capture)


def coverage(table, truth):
    rows = [(k, k, truth[k], table.index) for k in FREE]
    ratios = table.index[table.combination == "rate / koff"]
    rows.append(("rate / koff, where given", "combination", truth.rate / truth.koff, ratios))
    for title, name, true, genes in rows:
        low, high = table.loc[genes, f"{name}_low"], table.loc[genes, f"{name}_high"]
        covers, closed = (low <= true[genes]) & (true[genes] <= high), (low > 0) & (high < np.inf)
        yield title, f"{len(genes):,}", f"{covers.mean():.1%}", f"{closed.mean():.1%}"


def run_simulated(genes, by_cell):
    capture = CAPTURE * np.random.default_rng(1).lognormal(0, 0.3, CELLS) if by_cell else CAPTURE
    truth, counts = simulated(genes, capture)
    fits, cpu, wall = timed(lambda: fitted(counts, capture))
    print(
        fits, f"\n\n{cpu:.1f} s of CPU, {1000 * cpu / genes:.1f} ms a gene, {wall:.1f} s in all\n"
    )
    header = ["Interval", "Genes", "Holds the truth", "Closed on both sides"]
    print(markdown_table(header, coverage(fits.to_dataframe(), truth)))


def beta_poisson(counts, kon, koff, rate, nodes=50):
    """The log-likelihood by a Gauss-Jacobi rule, as the field's scripts have it."""
    values, cells = np.unique(counts, return_counts=True)
    x, weights = special.roots_jacobi(nodes, koff - 1, kon - 1)
    means = rate * (1 + x[:, None]) / 2
    chances = np.exp(special.xlogy(values, means) - means - special.gammaln(values + 1))
    return cells @ np.log(weights @ chances / weights.sum() + 1e-300)


def by_scipy(counts):
    """L-BFGS-B in the logarithms, from the estimates by moments. It gives no intervals."""
    m1, m2, m3 = (np.mean(special.poch(counts - k + 1, k)) for k in (1, 2, 3))
    with np.errstate(all="ignore"):
        r1, r2, r3 = m1, m2 / m1, m3 / m2
        d1, d2 = r1 * r2 - 2 * r1 * r3 + r2 * r3, r1 - 2 * r2 + r3
        guess = [2 * r1 * (r3 - r2) / d1, 2 * (r2 - r1) * (r1 - r3) * (r3 - r2) / d1 / d2, -d1 / d2]
        bounds = np.log([(1e-3, 1e3), (1e-3, 1e3), (1, 1e4)])
        first = np.log(guess if np.all(np.array(guess) > 0) else [10, 10, 10]).clip(*bounds.T)
        found = optimize.minimize(
            lambda x: -beta_poisson(counts, *np.exp(x)), first, method="L-BFGS-B", bounds=bounds
        )
    return np.exp(found.x)


def exact(counts, kon, koff, rate):
    """By Kummer's function as a sum of positive terms, since the rule errs at high rates."""
    values, cells = np.unique(counts, return_counts=True)
    n, j = values[:, None], np.arange(int(rate + 12 * rate**0.5 + 50))
    logs = (n + j) * np.log(rate) - rate - special.gammaln(n + 1) - special.gammaln(j + 1)
    logs += special.betaln(kon + n, koff + j) - special.betaln(kon, koff)
    return cells @ special.logsumexp(logs, axis=1)


def run_scipy(genes):
    _, counts = simulated(genes)
    _, first, _ = timed(lambda: fitted(counts))
    fits, ours, _ = timed(lambda: fitted(counts))
    found, theirs, _ = timed(lambda: list(map(by_scipy, counts.T)))
    reached = np.array([exact(row, *values) for row, values in zip(counts.T, found, strict=True)])
    lead = fits.to_dataframe().log_likelihood.to_numpy() - reached
    print(f"fit_each, with intervals: {1000 * ours / genes:.2f} ms a gene; {first:.1f} s at first")
    print(
        f"SciPy, without: {1000 * theirs / genes:.1f} ms a gene, {theirs / ours:.1f} times as long"
    )
    print(f"No more than 0.01 below SciPy: {np.mean(lead >= -0.01):.1%}, at worst {lead.min():.4f}")
    print(f"More than 0.01 above it: {np.mean(lead > 0.01):.1%}")


def run_dex(genes):
    table = pd.read_csv(data_file("dex-scrnaseq/Raw_DEX_UpRegulatedGenes_ForSSIT.csv"), index_col=0)
    counts, net = table.drop(columns="time").iloc[:, :genes], mk.Network.parse(INDUCED)
    options = {"start": "stationary", "capture": 0.05, "times": table.time}
    free = [*FREE, "decay", "fold"]
    fits, cpu, wall = timed(lambda: mk.fit_each(net, "M", counts, free=free, **options))
    print(fits, f"\n\n{cpu:.1f} s of CPU, {cpu / len(fits):.2f} s a gene, {wall:.1f} s in all")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=["simulated", "scipy", "dex"])
    parser.add_argument("--genes", type=int, default=1000)
    parser.add_argument("--by-cell", action="store_true", help="simulate a capture for each cell")
    parser.add_argument("--all-cores", action="store_true")
    arguments = parser.parse_args()
    if not arguments.all_cores:
        on_one_core()
    if arguments.study == "simulated":
        run_simulated(arguments.genes, arguments.by_cell)
    else:
        {"scipy": run_scipy, "dex": run_dex}[arguments.study](arguments.genes)
    print(describe_machine(["jax", "scipy"]))
