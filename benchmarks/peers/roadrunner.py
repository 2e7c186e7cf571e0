"""libroadrunner: the direct method, with rate laws compiled by LLVM."""

import numpy as np
import roadrunner

from peers.interface import Grid, Outcome, Scheme, Setting, Simulator
from peers.sbml import sbml_text


def build(scheme: Scheme) -> Simulator:
    runner = roadrunner.RoadRunner(sbml_text(scheme, falling=True))
    runner.setIntegrator("gillespie")
    runner.integrator.variable_step_size = False  # or it records every firing
    runner.timeCourseSelections = list(scheme.initial)

    def one_run(grid: Grid) -> np.ndarray:
        runner.reset()
        return np.array(runner.simulate(0, grid.end, grid.points)[-1])

    def simulate(grid: Grid, runs: int, seed: int) -> Outcome:
        runner.integrator.seed = seed
        return Outcome(np.array([one_run(grid) for _ in range(runs)]))

    return simulate


SETTINGS = [Setting("direct", build)]
