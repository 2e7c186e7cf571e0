"""Time and peak memory at the extremes: the largest network, the largest ensemble, and how the
costs of a firing and of compiling grow with the number of reactions. Each line is measured in a
fresh process, with no cache.
"""

import os
import resource
import subprocess
import sys
import time

import jax
import numpy as np

import mesokin as mk
from outside_data import MissingData, data_file
from reporting import describe_machine

KEY = jax.random.key(0)
NO_CACHE = {**os.environ, "MESOKIN_CACHE": "off"}


def largest_network():
    net = mk.load(data_file("large-networks/fceri_gamma2.net"))
    runs = mk.simulate(net, np.linspace(0, 0.1, 11), key=KEY, n=16)
    return f"{len(net.reactions):,} reactions, {int(runs.firings.sum()):,} firings"


def largest_ensemble():
    net = mk.Network.parse("0 -> X, 10; X -> 0, 1")
    keep = mk.Streamed(histograms={"X": np.arange(-0.5, 40)})
    summary = mk.simulate(net, np.linspace(0, 5, 11), key=KEY, n=10**7, keep=keep)
    return (
        f"Fano factor {summary.fano['X'][-1]:.4f} ± {summary.stderr.fano['X'][-1]:.4f}, exactly 1"
    )


def ring(reactions):
    """The ring of the side-by-side benchmark at any size, started near its steady state."""
    size, lines = reactions // 5, []
    for i in range(size):
        lines += [f"0 <-> A{i}, 10, 0.1", f"A{i} + A{(i + 1) % size} <-> C{i}, 0.001, 0.5"]
        lines += [f"C{i} -> 0, 0.1", f"A{i} = 79", f"C{i} = 10"]
    net, ts = mk.Network.parse("\n".join(lines)), np.array([4000 / reactions])
    mk.simulate(net, ts / 1000, key=KEY, n=256)
    started = time.perf_counter()
    firings = int(mk.simulate(net, ts, key=KEY, n=256).firings.sum())
    return f"{(time.perf_counter() - started) / firings * 1e9:.0f} ns a firing, once compiled"


def hill_ring(reactions):
    """Genes that each repress the next, with a decay for each besides. Laws share no constants."""
    rng, lines = np.random.default_rng(0), []
    for i, (v, k, n) in enumerate(rng.uniform((10, 5, 1), (30, 15, 4), (reactions, 3))):
        lines += [f"0 => X{i}, v{i} / (1 + (X{(i + 1) % reactions} / K{i})^n{i})", f"X{i} -> 0, 1"]
        lines += [f"v{i} = {v}", f"K{i} = {k}", f"n{i} = {n}"]
    runs = mk.simulate(mk.Network.parse("\n".join(lines)), np.linspace(0, 5, 11), key=KEY, n=16)
    return f"{int(runs.firings.sum()):,} firings"


def long_chain():
    steps = "; ".join(f"X{i} -> X{i + 1}, {1 + i % 7}" for i in range(299))
    fano = mk.lna(mk.Network.parse(f"0 -> X0, 10; {steps}; X299 -> 0, 1")).fano.array
    return f"Fano factors within {np.abs(np.asarray(fano) - 1).max():.0e} of the exact 1"


def long_laws():
    net = mk.load(data_file("large-sbml/BIOMD0000000497.xml"))
    mk.ode(net, np.linspace(0, 100, 101))
    return f"{len(net.species)} species, {len(net.reactions)} reactions"


TASKS = {
    "`lna` of a chain of 300 species": long_chain,
    "`ode` of BioModels 497, yeast metabolism": long_laws,
    "fceri_gamma2: load, compile and simulate 16 runs to t = 0.1": largest_network,
    "Ten million runs with streamed moments and a histogram": largest_ensemble,
    **{f"A ring of {n:,} reactions": lambda n=n: ring(n) for n in (250, 1000, 4000)},
    **{
        f"{n:,} Hill reactions: parse, compile and simulate 16 runs": lambda n=n: hill_ring(n)
        for n in (250, 1000, 4000)
    },
}


def measure(task):
    started = time.perf_counter()
    try:
        outcome = TASKS[task]()
    except MissingData as reason:
        return f"| {task} | | | skipped: {reason} |"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return f"| {task} | {time.perf_counter() - started:.1f} | {peak / 1e9:.2f} | {outcome} |"


if __name__ == "__main__":
    if sys.argv[1:]:
        print(measure(sys.argv[1]))
    else:
        header = "| task | seconds | peak GB | outcome |\n|---|---|---|---|"
        print(f"{describe_machine(['jax'])}\n\n{header}", flush=True)
        for task in TASKS:
            subprocess.run([sys.executable, __file__, task], check=True, env=NO_CACHE)
