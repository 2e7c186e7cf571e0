"""How accurate steered sampling is with no settings, and how often its intervals cover the truth.

python benchmarks/rare_coverage.py reference --seeds 16
python benchmarks/rare_coverage.py hard --seeds 8
python benchmarks/rare_coverage.py far --seeds 8
python benchmarks/rare_coverage.py fresh --seeds 8
"""

import argparse
import sys
import time
from typing import NamedTuple

import jax
import numpy as np

import mesokin as mk
import rare_cases
from rare_cases import Case
from reporting import describe_machine, markdown_table

SUITES = ("reference", "hard", "far", "fresh")
HEADER = ("case", "p", "median error", "worst error", "covered", "refused", "CPU s")


class Run(NamedTuple):
    """A refused estimate has an infinite error and does not cover."""

    ratio: float
    covered: bool
    stderr: float
    seconds: float


def run(case: Case, truth: float, seed: int, budget: float) -> Run:
    started = time.process_time()
    try:
        found = case.solve(key=jax.random.key(seed), method=mk.Steered(), rtol=0, budget=budget)
    except mk.UnreliableError:
        return Run(np.inf, False, np.nan, time.process_time() - started)
    covered = bool(found.interval[0] <= truth <= found.interval[1])
    ratio, stderr = float(found.probability) / truth, float(found.stderr) / truth
    return Run(ratio, covered, stderr, time.process_time() - started)


def row(name: str, probability: str, runs: list[Run]) -> list[str]:
    ratios, covered, _, seconds = np.array(runs).T
    errors, refused = np.abs(ratios - 1), np.isinf(ratios)
    return [
        name,
        probability,
        f"{np.median(errors):.1%}",
        f"{errors[~refused].max(initial=0):.1%}",
        f"{covered.sum():.0f} of {len(runs)}",
        f"{refused.sum()}",
        f"{np.median(seconds):.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--budget", type=float, default=4e6)
    parser.add_argument("--cases", nargs="*")
    options = parser.parse_args()
    cases = {
        k: v for k, v in getattr(rare_cases, options.suite)().items() if k in (options.cases or [k])
    }
    truths = {name: case.truth() for name, case in cases.items()}
    runs: dict[str, list[Run]] = {name: [] for name in cases}
    for seed in range(options.seeds):
        for number, (name, case) in enumerate(cases.items()):
            # Cases that share a network must not share their random numbers.
            runs[name].append(run(case, truths[name], 100 * seed + number, options.budget))
            print(name, seed, truths[name], *runs[name][-1], file=sys.stderr, flush=True)
    rows = [row(name, f"{truths[name]:.1e}", runs[name]) for name in cases]
    pooled = row("all", "", [one for some in runs.values() for one in some])
    print(markdown_table(HEADER, [*rows, pooled]), describe_machine(["jax", "numpy"]), sep="\n\n")


if __name__ == "__main__":
    main()
