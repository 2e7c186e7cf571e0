"""Ten published PEtab problems beside AMICI, and Boehm's fit beside pyPESTO, each on one core.

    python benchmarks/petab_problems.py gradients --peer-python PATH [--only Boehm ...]
    python benchmarks/petab_problems.py starts --peer-python PATH

PATH is the Python of an environment with `amici[petab]`, `pypesto` and `fides`. Each measurement
has a fresh process and no cache. Times are CPU seconds, with those of the C++ compiler.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from outside_data import data_file
from reporting import markdown_table, on_one_core

STARTS, BOEHM, OPTIMUM = 50, "Boehm_JProteomeRes2014", -138.222


def yaml_of(name: str) -> str:
    return str(data_file(f"petab/problems/{name}/{name}.yaml"))


def clock() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def timed(work: Callable[[], object]) -> tuple:
    started = clock()
    return work(), clock() - started


def warm(work: Callable[[], object]) -> float:
    times = [timed(work)[1]]
    while sum(times) < 1:
        times.append(timed(work)[1])
    return min(times)


def ours(name: str) -> dict:
    import jax
    import petab.v1  # noqa: F401

    import mesokin as mk

    problem, loading = timed(lambda: mk.load_petab(yaml_of(name)))
    both = jax.jit(jax.value_and_grad(problem.likelihood))

    def run() -> float:
        return float(jax.block_until_ready(both(problem.nominal))[0])

    value, first = timed(run)
    return {"value": value, "first": loading + first, "warm": warm(run)}


def amici(name: str) -> dict:
    """Its warm time is that of the solves alone, without the Python that maps the parameters."""
    import petab.v1 as petab
    from amici.importers.petab.v1 import import_petab_problem
    from amici.sim import sundials
    from amici.sim.sundials.petab import v1

    started, problem = clock(), petab.Problem.from_yaml(yaml_of(name))
    scalars = {"allow_scalar_numeric_noise_parameters": True}
    if petab.measurement_table_has_timepoint_specific_mappings(problem.measurement_df, **scalars):
        petab.flatten_timepoint_specific_output_overrides(problem)
    model = import_petab_problem(problem, tempfile.mkdtemp(), verbose=logging.ERROR)
    solver = model.create_solver()
    solver.set_max_steps(100_000)
    solver.set_sensitivity_order(sundials.SensitivityOrder.first)
    mode = sundials.SteadyStateSensitivityMode.integrateIfNewtonFails
    model.set_steady_state_sensitivity_mode(mode)
    found = v1.simulate_petab(problem, amici_model=model, solver=solver)
    result = {"value": found["llh"], "first": clock() - started}

    def run() -> float:
        return sum(x.llh for x in sundials.run_simulations(model, solver, found["edatas"]))

    for method in ("forward", "adjoint"):
        solver.set_sensitivity_method(getattr(sundials.SensitivityMethod, method))
        result[method] = warm(run) if np.isfinite(run()) else np.inf
    return result


def our_starts(name: str) -> dict:
    import jax

    import mesokin as mk

    started, problem = time.perf_counter(), mk.load_petab(yaml_of(name))
    ends = problem.fit(problem.random_starts(STARTS, key=jax.random.key(0))).starts
    return {"ends": ends.tolist(), "seconds": time.perf_counter() - started}


def pypesto_starts(name: str) -> dict:
    import pypesto.optimize
    import pypesto.petab

    started = time.perf_counter()
    importer = pypesto.petab.PetabImporter.from_yaml(yaml_of(name), tempfile.mkdtemp())
    problem, optimiser = importer.create_problem(), pypesto.optimize.FidesOptimizer(verbose=0)
    compiling = time.perf_counter() - started
    np.random.seed(0)  # noqa: NPY002
    found = pypesto.optimize.minimize(problem, optimiser, STARTS, progress_bar=False)
    ends = [-x for x in found.optimize_result.fval]
    return {"ends": ends, "seconds": time.perf_counter() - started, "compiling": compiling}


STUDIES = {x.__name__: x for x in (ours, amici, our_starts, pypesto_starts)}


def apart(python: str, study: str, name: str) -> dict:
    tools = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"MESOKIN_CACHE": "off", "PATH": tools}
    output = subprocess.check_output([python, __file__, study, "--only", name], env=environment)
    return json.loads(output.splitlines()[-1])


def gradients(names: list[str], peer: str) -> str:
    rows, ratios = [], []
    for name in names:
        a, b = apart(sys.executable, "ours", name), apart(peer, "amici", name)
        ratios.append([b["first"] / a["first"], min(b["forward"], b["adjoint"]) / a["warm"]])
        rows.append([name.partition("_")[0], f"{a['value']:.3f}", f"{b['value']:.3f}"])
        rows[-1] += [f"{x['first']:.0f} s" for x in (a, b)]
        rows[-1] += [f"{1e3 * x:.3g}" for x in (a["warm"], b["forward"], b["adjoint"])]
        print(*rows[-1], file=sys.stderr)
    header = ["", "Log-likelihood", "AMICI's", "First", "AMICI", "Warm, ms", "Forward", "Adjoint"]
    first, later = np.exp(np.log(ratios).mean(axis=0))
    return f"{markdown_table(header, rows)}\n\nTimes as fast: {first:.2f} first, {later:.2f} warm"


def starts(peer: str) -> str:
    rows = []
    for python, study in ((sys.executable, "our_starts"), (peer, "pypesto_starts")):
        found = apart(python, study, BOEHM)
        reached = sum(abs(x - OPTIMUM) < 0.1 for x in found["ends"])
        times = (f"{found.get(k, np.nan):.0f} s" for k in ("seconds", "compiling"))
        rows.append([study, f"{max(found['ends']):.3f}", f"{reached} of {STARTS}", *times])
    return markdown_table(["", "Best", "Within 0.1", "From the files", "Of that C++"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["gradients", "starts", *STUDIES])
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--only", nargs="+", default=[""], help="the problems that begin so")
    options = parser.parse_args()
    on_one_core()
    folders = sorted(
        x.parent.name for x in data_file("petab/SOURCE.md").parent.glob("problems/*/*.yaml")
    )
    names = [name for name in folders if name.startswith(tuple(options.only))]
    if options.study in STUDIES:
        print(json.dumps(STUDIES[options.study](names[0])))
    elif options.study == "starts":
        print(starts(options.peer_python))
    else:
        print(gradients(names, options.peer_python))


if __name__ == "__main__":
    main()
