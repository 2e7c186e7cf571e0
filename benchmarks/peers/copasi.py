"""COPASI: the direct method, and Gibson and Bruck's next-reaction method."""

import functools

import basico
import COPASI
import numpy as np

from peers.interface import Grid, Outcome, Scheme, Setting, Simulator
from peers.sbml import sbml_text


def build(scheme: Scheme, method: int) -> Simulator:
    model = basico.load_model_from_string(sbml_text(scheme, falling=False))
    # COPASI recognises k·A·A as mass action. It simulates k·A·(A-1) only if told that the laws are
    # deterministic ones, which it does not assume of a model in molecule counts.
    model.getModel().setModelType(COPASI.CModel.ModelType_deterministic)
    model.getModel().forceCompile()
    task = model.getTask("Time-Course")
    task.setMethodType(method)
    task.getMethod().getParameter("Max Internal Steps").setIntValue(2**31 - 1)
    species = [model.getModel().getMetabolite(name) for name in scheme.initial]

    def one_run() -> list[float]:
        if not task.processRaw(True):
            raise RuntimeError(COPASI.CCopasiMessage.getAllMessageText())
        task.getMathContainer().pushState()
        return [each.getValue() for each in species]

    def simulate(grid: Grid, runs: int, seed: int) -> Outcome:
        # basico's `run_time_course` would initialise the task and build a table for every run.
        problem = task.getProblem()
        problem.setDuration(grid.end)
        problem.setStepNumber(grid.points - 1)
        problem.setTimeSeriesRequested(False)
        task.initializeRaw(COPASI.CCopasiTask.NO_OUTPUT)
        # A fixed seed would be applied again at each run, so COPASI is left to seed itself.
        return Outcome(np.array([one_run() for _ in range(runs)]))

    return simulate


SETTINGS = [
    Setting("Gibson-Bruck", functools.partial(build, method=COPASI.CTaskEnum.Method_stochastic)),
    Setting("direct", functools.partial(build, method=COPASI.CTaskEnum.Method_directMethod)),
]
