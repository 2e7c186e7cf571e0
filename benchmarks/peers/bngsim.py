"""bngsim: the direct method in C++, with a dependency graph or with compiled propensities."""

import functools
import os
import tempfile
from pathlib import Path

import bngsim
import numpy as np

from peers.interface import Grid, Outcome, Scheme, Setting, Simulator


def net_text(scheme: Scheme) -> str:
    """The scheme as a BioNetGen network, whose rate for A + A is also constant·n·(n-1)."""
    number = {name: str(i) for i, name in enumerate(scheme.initial, 1)}

    def side(names: tuple[str, ...]) -> str:
        return ",".join(number[name] for name in names) or "0"

    steps = list(enumerate(scheme.steps, 1))
    blocks = {
        "parameters": [f"{j} k{j} {step.constant!r}" for j, step in steps],
        "species": [f"{number[name]} {name}() {n}" for name, n in scheme.initial.items()],
        "reactions": [f"{j} {side(s.reactants)} {side(s.products)} k{j}" for j, s in steps],
    }
    return "".join(
        "\n".join([f"begin {name}", *lines, f"end {name}\n"]) for name, lines in blocks.items()
    )


def build(scheme: Scheme, compiled: bool) -> Simulator:
    # Only the environment reaches these options. Left alone, bngsim takes a slower generator
    # and drops its compiled propensities on networks where they are still much the faster.
    options = {
        "BNGSIM_SSA_FAST_RNG": "1",
        "BNGSIM_SSA_RECOMPUTE_ALL": str(int(compiled)),
        "BNGSIM_SSA_NO_CODEGEN": str(int(not compiled)),
    }
    os.environ.update(options)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.net")
        path.write_text(net_text(scheme))
        simulator = bngsim.Simulator(bngsim.Model.from_net(str(path)), method="ssa")

    def simulate(grid: Grid, runs: int, seed: int) -> Outcome:
        os.environ.update(options)  # they are read again at every run
        results = simulator.run_replicates(runs, (0, grid.end), grid.points, seed=seed)
        final = np.array([result.species[-1] for result in results])
        return Outcome(final, sum(result.solver_stats["n_steps"] for result in results))

    return simulate


SETTINGS = [
    Setting("dependency graph, fast generator", functools.partial(build, compiled=False)),
    Setting("compiled propensities, fast generator", functools.partial(build, compiled=True)),
]
