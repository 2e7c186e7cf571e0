"""Every method by every way of calling it, on a small, a medium and a large cascade of genes.

A row is a fresh process with no cache, on one core. A cell has the seconds of the first call and
the milliseconds of a warm one. `vmap` is of 8 parameter sets under `jit`, by the set, and `grad` is
the value and the gradient by all parameters, under `jit`.
"""

import argparse
import functools
import os
import resource
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import mesokin as mk
from peers.interface import Grid, scheme_of
from peers.plain import Plain
from reporting import cpu_seconds, describe_machine, markdown_table, on_one_core

SIZES, SETS = ("small", "medium", "large"), 8
GRID, SAMPLED, SD = Grid(40.0, 41), np.arange(1.0, 21), 2.0
STYLES = ("plain", "jit", "vmap", "grad")


def cascade(genes: int) -> mk.Network:
    """Each gene's protein binds the next promoter, and the last protein is `Out`."""
    lines = ["0 -> P0, k; P0 -> 0, g; P0 = 20"]
    for i in range(1, genes + 1):
        protein = "Out" if i == genes else f"P{i}"
        lines += [f"G{i} + P{i - 1} <-> B{i}, on{i}, 4; G{i} = 4; on{i} = {0.1 + 0.01 * (i % 5)}"]
        lines += [f"G{i} -> G{i} + M{i}, 3; M{i} -> 0, 1; M{i} -> M{i} + {protein}, b"]
        lines += [f"{protein} -> 0, g"]
    return mk.Network.parse("\n".join(lines), {"k": 4.0, "g": 0.2, "b": 1.0})


def bursty(burst: float) -> mk.Network:
    text = "0 -> M, k; M -> 0, 1; M -> M + Out, b; Out -> 0, 0.2"
    return mk.Network.parse(text, {"k": 2.0, "b": burst})


class Task(NamedTuple):
    """How to time a method.

    Attributes:
        build: From a network, the function of a network that is timed.
        nets: Make the network of each size that the method is meant for.
        peer: From a network, the name of the other tool and its work.
    """

    build: Callable[[mk.Network], Callable]
    nets: tuple[Callable[[], mk.Network], ...]
    styles: tuple[str, ...] = STYLES
    peer: Callable[[mk.Network], tuple[str, Callable]] | None = None


def fixed(function: Callable) -> Callable:
    return lambda _: function


def key() -> jax.Array:
    return jax.random.key(0)


def simulated(method: object) -> Callable:
    return fixed(
        lambda net: mk.simulate(net, GRID.times, key=key(), n=256, method=method).mean["Out"]
    )


def course(net: mk.Network) -> np.ndarray:
    run = mk.simulate(net, SAMPLED, key=key())["Out"]
    return np.ravel(run) + SD * np.random.default_rng(0).normal(size=len(SAMPLED))


def observed(net: mk.Network) -> tuple[mk.Observation, mk.Data]:
    return mk.Observation("Out", sd=SD), mk.Data(SAMPLED, {"Out": course(net)})


def likelihood_by(method: object) -> Callable:
    def build(net: mk.Network) -> Callable:
        likelihood = mk.likelihood(net, *observed(net), method=method)
        given = {"key": key()} if isinstance(method, mk.RBPF) else {}
        return lambda net: likelihood(dict(net.parameters), **given)

    return build


def master(net: mk.Network) -> Callable:
    states = mk.master_equation(net, [10.0]).states
    return lambda net: mk.master_equation(net, [10.0], states=states).mean["Out"]


def rare(net: mk.Network) -> Callable:
    ask = functools.partial(mk.rare_event, condition=f"Out >= {30 * net['b']:.0f}", t_max=10.0)
    choice = ask(net).choice
    return lambda net: ask(net, method=choice).probability


def long_run(net: mk.Network) -> Callable:
    timing = mk.stationary_timing(net)
    return lambda net: mk.stationary(net, key=key(), timing=timing).fano["Out"]


def slow_scale(net: mk.Network) -> Callable:
    fast = [name for name in net.species if name[0] in "GB"]
    return lambda net: mk.sslna(net, fast=fast).fano["Out"]


def fitted(net: mk.Network) -> Callable:
    seen = observed(net)
    return lambda net: mk.fit(net, *seen, free=["b", "g"], method=mk.EKF()).log_likelihood


def scipy(work: Callable[[Plain, mk.Network], Callable]) -> Callable:
    return lambda net: ("SciPy", work(Plain(scheme_of(net)), net))


def roadrunner(net: mk.Network) -> tuple[str, Callable]:
    import roadrunner

    runner = roadrunner.RoadRunner(mk.dumps(net, format="sbml"))
    runner.integrator.relative_tolerance = runner.integrator.absolute_tolerance = 1e-10
    return "libroadrunner", lambda: (runner.reset(), runner.simulate(0, *GRID))


def rebop(net: mk.Network) -> tuple[str, Callable]:
    from peers.rebop import build

    return "rebop", functools.partial(build(scheme_of(net), sparse=True), GRID, 256, 1)


def scipy_course(plain: Plain, _: mk.Network) -> Callable:
    return lambda: plain.moments(plain.start, np.diag(0 * plain.start), GRID.times, 1e-9)


def scipy_master(plain: Plain, net: mk.Network) -> Callable:
    return lambda: plain.master_equation((18, int(20 + 45 * net["b"])), 10.0)


CASCADES = tuple(functools.partial(cascade, genes) for genes in (1, 4, 16))
BURSTS = tuple(functools.partial(bursty, burst) for burst in (1.0, 5.0, 25.0))
TASKS = {
    "ode": Task(fixed(lambda net: mk.ode(net, GRID.times)["Out"]), CASCADES, peer=roadrunner),
    "steady_state": Task(
        fixed(lambda net: mk.steady_state(net)["Out"]),
        CASCADES,
        peer=scipy(lambda plain, _: plain.steady_state),
    ),
    "steady_states": Task(fixed(mk.steady_states), CASCADES[:2], ("plain",)),
    "lna": Task(
        fixed(lambda net: mk.lna(net).variance["Out"]), CASCADES, peer=scipy(lambda p, _: p.lna)
    ),
    "lna(ts)": Task(
        fixed(lambda net: mk.lna(net, GRID.times).variance["Out"]),
        CASCADES,
        peer=scipy(scipy_course),
    ),
    "sslna": Task(slow_scale, CASCADES),
    "sensitivity": Task(
        fixed(lambda net: mk.sensitivity(lambda net: mk.lna(net).fano["Out"], net)),
        CASCADES,
        STYLES[:2],
    ),
    "simulate": Task(simulated(None), CASCADES, peer=rebop),
    "TauLeap": Task(simulated(mk.TauLeap()), CASCADES[:2], STYLES[:3]),
    "first_passage": Task(
        fixed(lambda net: mk.first_passage(net, "Out >= 30", t_max=40.0, key=key(), n=256)),
        CASCADES,
        STYLES[:3],
    ),
    "stationary": Task(long_run, CASCADES[:2], STYLES[:2]),
    "master_equation": Task(master, BURSTS, peer=scipy(scipy_master)),
    "rare_event": Task(rare, BURSTS[:2]),
    "RateEquations likelihood": Task(likelihood_by(mk.RateEquations()), CASCADES),
    "EKF likelihood": Task(
        likelihood_by(mk.EKF()),
        CASCADES,
        peer=scipy(lambda plain, net: functools.partial(plain.ekf, SAMPLED, course(net), SD)),
    ),
    "UKF likelihood": Task(likelihood_by(mk.UKF()), CASCADES[:2]),
    "RBPF likelihood": Task(likelihood_by(mk.RBPF()), CASCADES[:1], STYLES[:2]),
    "fit": Task(fitted, CASCADES[:2], ("plain",)),
}


def call_of(style: str, function: Callable, net: mk.Network) -> Callable:
    if style == "vmap":
        sweep = jax.jit(jax.vmap(lambda b: function(net.set(b=b))))
        return functools.partial(sweep, float(net["b"]) * np.linspace(0.95, 1.0, SETS))
    ways = {
        "plain": function,
        "jit": jax.jit(function),
        "grad": jax.jit(jax.value_and_grad(lambda net: function(net).sum())),
    }
    return functools.partial(ways[style], net)


def measure(name: str, size: str) -> list[str]:
    task, cells, warm, built = TASKS[name], dict.fromkeys(STYLES, ""), {}, []
    net = task.nets[SIZES.index(size)]()
    # Choices that need concrete values count towards the first plain call.
    choosing = cpu_seconds(lambda: built.append(task.build(net)), 0)
    for style in task.styles:
        call = call_of(style, built[0], net)
        first = cpu_seconds(call, 0) + choosing * (style == "plain")
        warm[style] = cpu_seconds(call) / (SETS if style == "vmap" else 1)
        cells[style] = f"{first:.1f} s, {1e3 * warm[style]:.3g}"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    peer, work = task.peer(net) if task.peer else ("", None)
    ratio = f"{cpu_seconds(work) / warm['plain']:.2g} × {peer}" if work else ""
    return [
        name,
        f"{len(net.species)}" if task.nets[0] in CASCADES else size,
        *cells.values(),
        f"{peak:.1f}",
        ratio,
    ]


def command(size: str, folder: str) -> list[str]:
    """The noise report, with imports: in a first process, and in a second with the cache."""
    net, path, seconds = CASCADES[SIZES.index(size)](), Path(folder, f"{size}.crn"), []
    mk.save(net, path)
    for _ in range(2):
        before = sum(os.times()[2:4])
        settings = os.environ | {"MESOKIN_CACHE": folder}
        subprocess.check_output([sys.executable, "-m", "mesokin", path], env=settings)
        seconds.append(sum(os.times()[2:4]) - before)
    return [
        "the command",
        f"{len(net.species)}",
        "{:.1f} s, then {:.1f} s".format(*seconds),
        *[""] * 5,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=[*TASKS, "command"], help="by default, all")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--here", action="store_true", help="one row, in this process")
    arguments = parser.parse_args()
    if arguments.here:
        return print(f"| {' | '.join(measure(arguments.methods[0], arguments.sizes[0]))} |")
    print(markdown_table(["Method", "Species", *STYLES, "GB", "Plain speed"], []), flush=True)
    for name in arguments.methods:
        for size in arguments.sizes:
            if name == "command" and size != "large":
                with tempfile.TemporaryDirectory() as folder:
                    print(f"| {' | '.join(command(size, folder))} |", flush=True)
            elif name != "command" and SIZES.index(size) < len(TASKS[name].nets):
                row = [sys.executable, __file__, name, "--sizes", size, "--here"]
                if subprocess.run(row, env=os.environ | {"MESOKIN_CACHE": "off"}).returncode:
                    print(f"| {name} | {size} | failed | | | | | |", flush=True)
    print(f"\n{describe_machine(['jax', 'scipy', 'libroadrunner', 'rebop'])}")


if __name__ == "__main__":
    on_one_core()
    # The cascade's promoters are not very fast, which matters nothing for a timing.
    warnings.simplefilter("ignore", mk.MesokinWarning)
    main()
