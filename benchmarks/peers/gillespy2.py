"""GillesPy2: the direct method, as a C++ program compiled for each model."""

import contextlib
import os
import shlex
import shutil
import sysconfig
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import gillespy2
import numpy as np

from peers.interface import Grid, Outcome, Scheme, Setting, Simulator

FLAGS = "-O3 -march=native -flto"


def model_of(scheme: Scheme) -> gillespy2.Model:
    """GillesPy2's mass action for 2 A is also constant·n·(n-1)."""
    model = gillespy2.Model(name="benchmark")
    for name, count in scheme.initial.items():
        model.add_species(gillespy2.Species(name, count, mode="discrete"))
    for j, step in enumerate(scheme.steps):
        rate = gillespy2.Parameter(f"k{j}", repr(step.constant))
        model.add_parameter(rate)
        reactants, products = dict(Counter(step.reactants)), dict(Counter(step.products))
        model.add_reaction(gillespy2.Reaction(f"R{j}", reactants, products, rate=rate))
    return model


@contextlib.contextmanager
def optimising_compiler() -> Iterator[None]:
    """GillesPy2 compiles without optimisation and takes no flags, so wrap the g++ that it finds."""
    compiler = shutil.which("g++")
    if compiler is None:
        raise RuntimeError("g++ is not installed")
    with tempfile.TemporaryDirectory() as folder:
        wrapper = Path(folder, "g++")
        wrapper.write_text(f'#!/bin/sh\nexec {shlex.quote(compiler)} {FLAGS} "$@"\n')
        wrapper.chmod(0o755)
        # It finds the scons of a virtual environment only if that is on the path too.
        path = os.pathsep.join([folder, sysconfig.get_path("scripts"), os.environ["PATH"]])
        with mock.patch.dict(os.environ, PATH=path):
            yield


def build(scheme: Scheme) -> Simulator:
    with optimising_compiler():
        solver = gillespy2.SSACSolver(model_of(scheme), variable=False)

    def simulate(grid: Grid, runs: int, seed: int) -> Outcome:
        solver.model.tspan = None  # it keeps the last call's times, and refuses new ones
        spacing = grid.end / (grid.points - 1)
        results = solver.run(t=grid.end, increment=spacing, number_of_trajectories=runs, seed=seed)
        return Outcome(np.array([[run[name][-1] for name in scheme.initial] for run in results]))

    return simulate


SETTINGS = [Setting(f"direct, compiled with {FLAGS}", build)]
