"""Memory and memory mappings while one process works through many different networks.

python benchmarks/many_networks.py --networks 500
"""

import argparse
import sys
import time

import jax
import numpy as np
import psutil

import mesokin as mk
from mesokin.numerics.compiled import count_mappings
from reporting import describe_machine, markdown_table

HEADER = ("networks", "most mappings", "most memory, MB", "seconds")


def network(number):
    """Two to five species with random wiring, and names that no other network has."""
    rng = np.random.default_rng(number)
    names = [f"X{number}_{i}" for i in range(rng.integers(2, 6))]
    lines = [f"0 <-> {name}, 5, 1" for name in names]
    for _ in range(rng.integers(1, 4)):
        a, b = rng.choice(names, 2, replace=False)
        lines.append(rng.choice([f"{a} -> {b}, 1", f"2 {a} -> {b}, 0.1", f"{a} + {b} -> 0, 0.1"]))
    return mk.Network.parse("\n".join(lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", type=int, default=500)
    count = parser.parse_args().networks
    process, started = psutil.Process(), time.perf_counter()
    rows, usage = [], []
    for number in range(1, count + 1):
        net = network(number)
        mk.lna(net)
        mk.simulate(net, [1.0], key=jax.random.key(0), n=8)
        usage.append((count_mappings(), process.memory_info().rss / 1e6))
        if number % max(count // 5, 1) == 0:
            span, figures = f"{number - len(usage) + 1} to {number}", np.max(usage, axis=0)
            rows.append([span, *(f"{x:,.0f}" for x in (*figures, time.perf_counter() - started))])
            usage = []
            print(*rows[-1], file=sys.stderr)
    print(markdown_table(HEADER, rows), describe_machine(["jax"]), sep="\n\n")


if __name__ == "__main__":
    main()
