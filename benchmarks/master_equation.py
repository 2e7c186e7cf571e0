"""The master equation at very many times, in independent parts and when stiff, and its gradient.

python benchmarks/master_equation.py

Times are CPU time on one core. Each error is the largest of a variance, against its closed form.
"""

import time
from collections.abc import Callable

import jax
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
LIGHT = mk.Input([0, 1.2], [0.3, 1.0], kind="step")
SNAPSHOTS = np.repeat(np.linspace(0.5, 4, 8), 50)
# Likelihoods that are solved by a series: the network, its inputs, and how fast the data's P rises.
FITTED = {
    "Two-state gene with a step input": (
        "off -> on, k * light; on -> off, 1; on -> on + P, 8; P -> 0, g;"
        "off = 1; light = 1; k = 1; g = 1",
        {"light": LIGHT},
        2,
    ),
    "Two-stage expression": (
        "0 -> M, k; M -> 0, 1; M -> M + P, 4; P -> 0, g; k = 4; g = 0.5",
        {},
        2,
    ),
    "Toggle switch": (
        "0 -> P, k / (1 + (Q / 40)^2); 0 -> Q, k / (1 + (P / 40)^2); P -> 0, g; Q -> 0, g;"
        "k = 130; g = 1",
        {},
        10,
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


def gradient_row(name: str) -> list[str]:
    text, inputs, rise = FITTED[name]
    net = mk.Network.parse(text).set(inputs)
    counts = np.random.default_rng(0).poisson(rise * SNAPSHOTS)
    data = mk.Data(SNAPSHOTS, {"P": counts}, replicates=True)
    likelihood = mk.likelihood(net, mk.Observation("P"), data, method=mk.MasterEquation())
    values = {name: float(net.parameters[name]) for name in ("k", "g")}

    def seconds(function: Callable) -> tuple[float, float]:
        compiled = jax.jit(function)
        return tuple(cpu_seconds(lambda: compiled(values), budget) for budget in (0, 2))

    (_, alone), (first, both) = seconds(likelihood), seconds(jax.value_and_grad(likelihood))
    warm = [f"{1e3 * x:.3g} ms" for x in (alone, both)]
    return [name, *warm, f"{both / alone:.1f}", f"{first:.1f} s"]


def main() -> None:
    on_one_core()
    print(markdown_table(["Problem", "States", "First call", "Warm", "Error"], map(row, CASES)))
    header = ["Likelihood", "Value", "With gradient", "Factor", "First gradient"]
    print(f"\n{markdown_table(header, map(gradient_row, FITTED))}")
    print(f"\n{describe_machine(['jax'])}")


if __name__ == "__main__":
    main()
