"""Checks and timings on JAX's default device, which is meant to be a GPU.

Exact simulation is timed beside the obvious JAX code, a `vmap` over a `while_loop`.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import mesokin as mk
from reporting import describe_machine, markdown_table

HERE = Path(__file__).parent
SPANS = {"gene": 100.0, "futile": 1000.0, "vilar": 5.0, "ring100": 20.0, "ring1000": 2.0}
CHECKS = [
    "simulation/test_simulate.py",
    "simulation/test_events.py",
    "simulation/test_gradient.py",
    "noise/test_linear.py",
]


def plain_firings(net, t_max, key):
    """One run of the direct method that keeps nothing but its number of firings."""
    kinetics, jumps = net.kinetics(), jnp.asarray(net.stoichiometry.T)

    def step(state):
        t, counts, firings, key = state
        key, for_time, for_choice = jax.random.split(key, 3)
        cumulative = jnp.cumsum(kinetics.propensities(kinetics.at_start.holding(counts)))
        t = t + jax.random.exponential(for_time) / cumulative[-1]
        reaction = jnp.sum(cumulative <= jax.random.uniform(for_choice) * cumulative[-1])
        return t, counts + jumps[reaction], firings + (t < t_max), key

    start = (jnp.zeros(()), kinetics.initial_levels * kinetics.volume, jnp.array(0), key)
    return jax.lax.while_loop(lambda state: state[0] < t_max, step, start)[2]


def warm(work):
    """The result and the seconds of a second call."""
    jax.block_until_ready(work())
    started = time.perf_counter()
    result = jax.block_until_ready(work())
    return result, time.perf_counter() - started


def compare(name, n):
    net, span, key = mk.load(HERE / f"networks/{name}.crn"), SPANS[name], jax.random.key(0)
    plain = jax.jit(jax.vmap(lambda key: plain_firings(net, span, key)))
    ours, our_time = warm(lambda: mk.simulate(net, np.linspace(0, span, 11), key=key, n=n).firings)
    theirs, their_time = warm(lambda: plain(jax.random.split(key, n)))
    if abs(ours.mean() - theirs.mean()) > 6 * np.sqrt((ours.var() + theirs.var()) / n):
        raise SystemExit(f"the two simulations of {name} disagree in their mean firings")
    rates = (float(ours.sum()) / our_time / 1e6, float(theirs.sum()) / their_time / 1e6)
    return [name, f"{n:,}", f"{rates[0]:.3g}", f"{rates[1]:.3g}", f"{rates[0] / rates[1]:.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2**16, help="runs of each network")
    parser.add_argument("--no-checks", action="store_true", help="only take the timings")
    options = parser.parse_args()
    # The checks come first: once this process has touched a GPU, it holds most of its memory.
    if not options.no_checks:
        tests = [HERE.parent / "tests" / name for name in CHECKS]
        subprocess.run([sys.executable, "-m", "pytest", "-m", "not slow", *tests], check=True)
    print(f"{jax.devices()[0].device_kind}; {describe_machine(['jax'])}\n")
    header = ["network", "runs", "mesokin, million firings/s", "vmap(while_loop)", "ratio"]
    print(markdown_table(header, [compare(name, options.runs) for name in SPANS]), flush=True)


if __name__ == "__main__":
    main()
