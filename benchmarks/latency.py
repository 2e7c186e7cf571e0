"""First-call latency, compilation included, and the time of a large sweep of gradients.

Each line is measured in a fresh process, imports aside.
"""

import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

import mesokin as mk
from reporting import describe_machine

NETWORKS = Path(__file__).parent / "networks"
FAST = ["G", "GP", "GP2", "E", "EP"]
SWEEP = 10_000


def seconds(work):
    started = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - started


def fano(net):
    return mk.sslna(net, fast=FAST).fano["P"]


def own_import():
    """In a further process, since this one has imported it."""
    code = "import jax, equinox, time; t = time.time(); import mesokin; "
    code += "print(time.time() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def first_simulation(name):
    net, ts = mk.load(NETWORKS / f"{name}.crn"), np.linspace(0, 1, 101)
    return seconds(lambda: mk.simulate(net, ts, key=jax.random.key(0), n=1000).values)


def first_gradient():
    net = mk.models.gene_feedback()
    return seconds(lambda: jax.grad(fano)(net))


def compiled_sweep():
    net = mk.models.gene_feedback()
    factors = np.exp(0.2 * np.random.default_rng(0).normal(size=(SWEEP, len(net.parameters))))
    sets = dict(zip(net.parameters, (factors * np.asarray(net.parameters)).T, strict=True))
    sweep = jax.vmap(lambda values: jax.grad(fano)(net.set(values)).parameters.array)
    if not np.isfinite(sweep(sets)).all():
        raise SystemExit("some gradients of the sweep failed")
    return seconds(lambda: sweep(sets))


MEASURES = {
    "`import mesokin`, after jax and equinox": own_import,
    **{
        f"First simulation of {name}, 1,000 runs": lambda name=name: first_simulation(name)
        for name in ("gene", "futile", "vilar")
    },
    "First ssLNA gradient of gene_feedback": first_gradient,
    f"That gradient under vmap over {SWEEP:,} parameter sets, once compiled": compiled_sweep,
}

if __name__ == "__main__":
    if sys.argv[1:]:
        print(f"| {sys.argv[1]} | {MEASURES[sys.argv[1]]():.2f} |")
    else:
        print(f"{describe_machine(['jax'])}\n\n| task | seconds |\n|---|---|", flush=True)
        for measure in MEASURES:
            subprocess.run([sys.executable, __file__, measure], check=True)
