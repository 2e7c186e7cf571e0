"""Seconds to a first answer, imports aside: in a first process, in a second, and at an old commit.

Each figure is a fresh process. The second finds the cache that the first has left.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import mesokin as mk
from fitting_first import counts, time_courses
from reporting import describe_machine, markdown_table

TS = np.linspace(0, 100, 101)
# For each task, what makes its input and what is timed.
TASKS = {
    "`ode`": (mk.models.repressilator, lambda net: mk.ode(net, TS)),
    "`lna(ts)`": (mk.models.repressilator, lambda net: mk.lna(net, TS)),
    "A noise sensitivity": (
        mk.models.gene_feedback,
        lambda net: mk.sensitivity(lambda net: mk.lna(net).fano["P"], net),
    ),
    "`simulate`, 100 runs": (
        lambda: (mk.models.two_stage(), jax.random.key(0)),
        lambda given: mk.simulate(given[0], TS, key=given[1], n=100),
    ),
    "An EKF fit": (time_courses, lambda call: mk.fit(**call).log_likelihood),
    "A count fit with an interval": (counts, lambda call: mk.fit(**call).interval["k"]),
}


def measure(task: str) -> float:
    make, answer = TASKS[task]
    given, started = make(), time.perf_counter()
    jax.block_until_ready(answer(given))
    return time.perf_counter() - started


def in_fresh_process(task: str, **settings: str) -> float:
    command = [sys.executable, __file__, "--task", task]
    return float(subprocess.check_output(command, env=os.environ | settings))


def compare(commit: str, folder: Path) -> None:
    source = subprocess.check_output(
        ["git", "archive", commit, "src"], cwd=Path(__file__).parents[1]
    )
    subprocess.run(["tar", "-x", "-C", folder], input=source, check=True)
    header = ["Task", f"{commit}, s", "First process, s", "Second, s", "Ratios"]
    print(markdown_table(header, []))
    ratios = []
    for number, task in enumerate(TASKS):
        old = in_fresh_process(task, PYTHONPATH=str(folder / "src"))
        new = [in_fresh_process(task, MESOKIN_CACHE=str(folder / f"{number}")) for _ in range(2)]
        ratios.append([old / seconds for seconds in new])
        times = " | ".join(f"{seconds:.2f}" for seconds in (old, *new))
        print(f"| {task} | {times} | {ratios[-1][0]:.1f}, {ratios[-1][1]:.0f} |", flush=True)
    first, second = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"| Geometric mean | | | | {first:.1f}, {second:.0f} |\n\n{describe_machine(['jax'])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "commit", nargs="?", default="c17a9e8", help="its dependencies must be there"
    )
    parser.add_argument("--task", choices=TASKS, help="time only this one, in this process")
    arguments = parser.parse_args()
    if arguments.task:
        print(measure(arguments.task))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare(arguments.commit, Path(scratch))
