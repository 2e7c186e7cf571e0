"""The cost of a particle log-likelihood with an sd of 1, and of the filters' gradients.

python benchmarks/filters.py speed --particles-python OTHER_ENV/bin/python
python benchmarks/filters.py gradient
python benchmarks/filters.py memory
"""

import argparse
import functools
import json
import resource
import subprocess
from pathlib import Path

import jax
import numpy as np

import mesokin as mk
from reporting import cpu_seconds, describe_machine, markdown_table, on_one_core
from state_space import models, peers
from state_space.cost import Cost, measure
from state_space.problems import ekf_likelihood, likelihood

# Numbers of particles that give an sd near 1, for each `guided=` and in a bootstrap filter.
PARTICLES = {
    "repressilator": {None: 32, True: 8, False: 600},
    "cascade": {None: 8, True: 1, False: 100},
}
BOOTSTRAP = {"repressilator": 3000, "cascade": 2000}


def label(method: mk.RBPF) -> str:
    return "RBPF()" if method.guided is None else f"RBPF(guided={method.guided})"


def methods(name: str) -> list[mk.RBPF]:
    return [mk.RBPF(count, guided=guided) for guided, count in PARTICLES[name].items()]


def ours(name: str, method: mk.RBPF, runs: int) -> Cost:
    function, net = likelihood(name, method)
    compiled = jax.jit(lambda net, seed: function(net, jax.random.key(seed)))
    return measure(lambda seed: compiled(net, seed), method.particles, runs)


def at_unit_sd(cost: Cost) -> float:
    """The variance falls as 1 / particles. Fixed costs are not scaled down."""
    return cost.seconds * max(cost.sd**2, 1.0 if cost.particles < 100 else 0.0)


def speed(names: list[str], runs: int, particles_python: str | None) -> None:
    rows = []
    for name in names:
        bootstrap, model = BOOTSTRAP[name], models.MODELS[name]()
        costs = {
            label(x): ours(name, x, runs * (3 if x.particles < 100 else 1)) for x in methods(name)
        }
        cuthbert = peers.with_cuthbert(model, models.simulate(model, 0)[2], bootstrap)
        costs["cuthbert"] = measure(cuthbert, bootstrap, runs)
        if particles_python:
            command = [particles_python, "-m", "state_space.peers", name, str(bootstrap), str(runs)]
            printed = subprocess.check_output(command, cwd=Path(__file__).parent)
            costs["particles"] = Cost(*json.loads(printed))
        best = min(at_unit_sd(cost) for title, cost in costs.items() if "RBPF" not in title)
        for title, cost in costs.items():
            figures = f"{cost.mean:.1f} ± {cost.sd:.2f}", f"{cost.seconds:.3g}"
            scaled = f"{at_unit_sd(cost):.3g}", f"{best / at_unit_sd(cost):.1f}"
            rows.append([name, title, str(cost.particles), *figures, *scaled])
    header = [
        "model",
        "filter",
        "particles",
        "log-likelihood",
        "s per run",
        "s at sd 1",
        "speed-up",
    ]
    print(markdown_table(header, rows))


def gradient(names: list[str]) -> None:
    rows, key = [], jax.random.key(0)
    for name in names:
        ekf, values = ekf_likelihood(name)
        rows.append([name, "EKF()", *costs_of_gradient(ekf, values)])
        function, net = likelihood(name, method := methods(name)[0])
        rows.append([name, label(method), *costs_of_gradient(function, net, key)])
    print(markdown_table(["model", "filter", "value, s", "with gradient, s", "ratio"], rows))


def costs_of_gradient(function, *arguments) -> list[str]:
    seconds = []
    for compiled in (jax.jit(function), jax.jit(jax.value_and_grad(function))):
        jax.block_until_ready(compiled(*arguments))
        seconds.append(cpu_seconds(functools.partial(compiled, *arguments), 0.5))
    return [f"{x:.3g}" for x in (*seconds, seconds[1] / seconds[0])]


def memory() -> None:
    key = jax.random.key(0)
    function, net = likelihood("repressilator", mk.RBPF(500), 10_000)
    slope = jax.jit(jax.grad(function))(net, key).parameters["V1"]
    assert np.isfinite(slope)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"Repressilator, 500 particles, 10,000 times: the process peaked at {peak:.2f} GB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["speed", "gradient", "memory"])
    parser.add_argument("--model", choices=list(PARTICLES), action="append")
    parser.add_argument("--runs", type=int, default=20, help="estimates behind each sd")
    parser.add_argument("--particles-python", help="an interpreter that has `particles`")
    options = parser.parse_args()
    on_one_core()
    if options.part == "speed":
        speed(options.model or list(PARTICLES), options.runs, options.particles_python)
    elif options.part == "gradient":
        gradient(options.model or list(PARTICLES))
    else:
        memory()
    print(describe_machine(["jax", "cuthbert"]))
