"""Two circuits tuned by the gradients of exact simulation, and confirmed by the master equation.

python benchmarks/design.py quiet|switch
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import mesokin as mk
from reporting import describe_machine, markdown_table

KEY = jax.random.key(0)
# Two proteins repress their own gene. Weak binding gives no feedback, and tight binding bursts.
GENE = mk.Network.parse("G -> G + P, k; G + 2 P <-> GP, on, 2; P -> 0, 1; G = 1; k = 10; on = 0.3")
MEAN = 3.0
TOGGLE = mk.Network.parse(
    "0 => A, a / (1 + (B / 12)^2); 0 => B, a / (1 + (A / 12)^2); A -> 0, 1; B -> 0, 1"
    "; a = 50; A = 47; B = 3"
)
SWITCHED, TARGET = "B - A >= 30", 1e5


def gene(logs: jax.Array) -> mk.Network:
    return GENE.set(k=jnp.exp(logs[0]), on=jnp.exp(logs[1]))


def at_the_mean(method, on: float) -> mk.Network:
    def excess(k: float) -> float:
        return float(method(GENE.set(k=k, on=on)).mean["P"]) - MEAN

    return GENE.set(k=scipy.optimize.brentq(excess, MEAN, 50 * (1 + on)), on=on)


def quietest(method) -> mk.Network:
    def fano(log: float) -> float:
        return float(method(at_the_mean(method, np.exp(log))).fano["P"])

    options = {"bounds": np.log([0.003, 3]), "options": {"xatol": 0.01}}
    return at_the_mean(method, np.exp(scipy.optimize.minimize_scalar(fano, **options).x))


def descended(logs: np.ndarray, steps: int = 30) -> np.ndarray:
    """Each step goes down the Fano factor along the curve of one mean, and back onto that curve."""

    def statistics(logs: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        runs = mk.stationary(gene(logs), key=key, timing=(10.0, 40.0))
        return (jnp.log(jnp.array([runs.mean["P"] / MEAN, runs.fano["P"]])),) * 2

    slopes = jax.jit(jax.jacrev(statistics, has_aux=True))
    for key in jax.random.split(KEY, steps):
        (of_mean, of_fano), (excess, _) = slopes(logs, key)
        across = of_mean / (of_mean @ of_mean)
        along = of_fano - across * (of_mean @ of_fano)
        logs = logs - np.clip(8 * along, -0.5, 0.5) - across * excess
    return logs


def quiet() -> str:
    first, started = at_the_mean(mk.master_equation, 0.3), time.process_time()
    found = gene(descended(np.log([first["k"], first["on"]])))
    print(f"The descent took {time.process_time() - started:.0f} CPU s")
    designs = {
        "The start": first,
        "By gradients of exact simulation": found,
        "The master equation's optimum": quietest(mk.master_equation),
        "The LNA's optimum": quietest(mk.lna),
    }
    rows = []
    for title, net in designs.items():
        exact, linear = mk.master_equation(net), mk.lna(net)
        numbers = net["k"], net["on"], exact.mean["P"], exact.fano["P"], linear.fano["P"]
        rows.append([title, *(f"{x:.4g}" for x in numbers)])
    return markdown_table(["", "k", "on", "Mean", "Fano factor", "The LNA's"], rows)


def switch(steps: int = 3) -> str:
    """Newton's method on the logarithm of the time, which is nearly linear in `a`."""

    def log_time(a: jax.Array, **options) -> jax.Array:
        return jnp.log(mk.mean_passage_time(TOGGLE.set(a=a), SWITCHED, **options).time)

    # With the horizon given, no step has to search for it.
    method, both = mk.WeightedEnsemble(horizon=80.0), jax.value_and_grad(log_time)
    rows, a, started = [], 50.0, time.process_time()
    for key in jax.random.split(KEY, steps):
        value, slope = both(a, key=key, method=method, n=32)
        rows.append((a, np.exp(value), a * slope))
        a -= float((value - np.log(TARGET)) / slope)
    print(f"The steps took {time.process_time() - started:.0f} CPU s")

    table = []
    for at, *sampled in [*rows, (a, np.nan, np.nan)]:
        value, slope = both(at)
        table.append([f"{x:.5g}" for x in (at, *sampled, np.exp(value), at * slope)])
    return markdown_table(["a", "Sampled time", "Its slope", "Exact time", "Its slope"], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["quiet", "switch"])
    print({"quiet": quiet, "switch": switch}[parser.parse_args().study]())
    print(f"\n{describe_machine(['jax'])}")
