"""The master equation at very many times, in independent parts and when stiff.

python benchmarks/master_equation.py

Times are CPU time on one core. Each error is the largest of a variance, against its closed form.
"""

import time

import numpy as np

import mesokin as mk
from reporting import cpu_seconds, describe_machine, markdown_table, on_one_core

BURSTS = "off{0} <-> on{0}, 1, 9; on{0} -> on{0} + {0}, 300; {0} -> 0, 1; off{0} = 1"
FLICKER = "off <-> on, 1e5, 3e5; on -> on + P, 400; P -> 0, 1; off = 1"
MANY = np.linspace(0, 10, 100_000)
# The network, the times, and the variance of P.
CASES = {
    "Birth and death at 100,000 times": ("0 -> P, 40; P -> 0, 1", MANY, 40 * -np.expm1(-MANY)),
    "Two unrelated bursty genes": (
        f"{BURSTS.format('P')}; {BURSTS.format('Q')}",
        [50.0],
        30 * (1 + 300 * 0.9 / 11),
    ),
    "A promoter 400,000 times as fast as its product": (
        FLICKER,
        [50.0],
        100 * (1 + 400 * 0.75 / 400_001),
    ),
}


def row(name: str) -> list[str]:
    text, ts, variance = CASES[name]
    net, started = mk.Network.parse(text), time.process_time()
    found = mk.master_equation(net, ts)
    error = np.abs(np.asarray(found.variance["P"]) - variance).max()
    first = time.process_time() - started
    warm = cpu_seconds(lambda: mk.master_equation(net, ts))
    return [name, f"{len(found.states):,}", f"{first:.1f} s", f"{warm:.2f} s", f"{error:.0e}"]


def main() -> None:
    on_one_core()
    print(markdown_table(["Problem", "States", "First call", "Warm", "Error"], map(row, CASES)))
    print(f"\n{describe_machine(['jax'])}")


if __name__ == "__main__":
    main()
