"""rebop: the direct method in Rust."""

import functools

import numpy as np
import rebop

from peers.interface import Grid, Outcome, Scheme, Setting, Simulator


def build(scheme: Scheme, sparse: bool) -> Simulator:
    system = rebop.Gillespie()
    for step in scheme.steps:
        system.add_reaction(step.constant, step.reactants, step.products)
    # The public `run` spends longer on building an xarray than a short run takes.
    engine = system.gillespie
    engine.set_init(scheme.initial)

    def one_run(grid: Grid, seed: int) -> list[int]:
        _, paths = engine.run(grid.end, grid.points - 1, params={}, seed=seed, sparse=sparse)
        return [paths[name][-1] for name in scheme.initial]

    def simulate(grid: Grid, runs: int, seed: int) -> Outcome:
        seeds = np.random.default_rng(seed).integers(2**63, size=runs).tolist()
        return Outcome(np.array([one_run(grid, each) for each in seeds]))

    return simulate


SETTINGS = [
    Setting("sparse", functools.partial(build, sparse=True)),
    Setting("dense", functools.partial(build, sparse=False)),
]
