"""The CPU time to a 1% error in the gradient of a mean and a variance, and the errors' coverage.

python benchmarks/gradients.py             # beside an earlier commit and two other methods
python benchmarks/gradients.py --coverage  # whether the intervals of `sensitivity` hold the truth
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from gradient_study import estimators
from gradient_study.estimators import Found
from gradient_study.problems import PROBLEMS
from reporting import describe_machine, markdown_table, on_one_core

EARLIER = "c17a9e8"
ESTIMATORS = {
    "exact": estimators.master_equation,
    "mesokin": estimators.by_default,
    EARLIER: estimators.by_default,
    "coupled": estimators.coupled_differences,
    "stochastix": estimators.gumbel_softmax,
}
STATISTICS = ("mean", "variance")
# Beyond so many reactions these networks are too large for the master equation.
MOST_SOLVED = 8
# The runs of one replica for the coverage, along time and at rest. Fewer are the harder test.
FEW_RUNS = 256, 64


def measured(name, method, options):
    """From the log if it is there. The earlier commit runs in a process of its own."""
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    known = {tuple(case): found for case, found in map(json.loads, lines)}
    if (name, method) in known:
        return Found(*known[name, method])
    if method == EARLIER:
        command = [sys.executable, __file__, "--alone", name]
        environment = os.environ | {"PYTHONPATH": str(options.checkout / "src")}
        found = Found(*json.loads(subprocess.check_output(command, env=environment)))
    else:
        found = ESTIMATORS[method](PROBLEMS[name])
    print(f"{name}: {method}", file=sys.stderr)
    if options.log:
        with options.log.open("a") as file:
            print(json.dumps([(name, method), found]), file=file)
    return found


def is_solved(name):
    return len(PROBLEMS[name].steps) <= MOST_SOLVED


def compare(names, options):
    peers = [x for x in list(ESTIMATORS)[1:] if x != "stochastix" or importlib.util.find_spec(x)]
    times, errors, gains = [], [], []
    for name in names:
        found = {method: measured(name, method, options) for method in peers}
        truth = np.array(
            measured(name, "exact" if is_solved(name) else "mesokin", options).gradient
        )
        size = np.linalg.norm(truth, axis=1)
        relative = {k: np.sum(x.variance, axis=1) / size**2 for k, x in found.items()}
        for i, statistic in enumerate(STATISTICS):
            label, call = f"{name}: {statistic}", found["mesokin"].seconds
            seconds = {k: x.seconds * relative[k][i] / 0.01**2 for k, x in found.items()}
            times.append([label, *(f"{x:.2g}" for x in (call, *seconds.values()))])
            own = np.array([seconds["mesokin"], max(seconds["mesokin"], call)])
            gains.append([seconds[EARLIER] / own, seconds["coupled"] / own])
            errors.append([label])
            for k, x in found.items():
                error = np.linalg.norm(x.gradient[i] - truth[i]) / size[i]
                errors[-1].append(
                    f"{100 * error:.2g} ({100 * (relative[k][i] / x.calls) ** 0.5:.2g})"
                )

    print("CPU seconds to a 1% error\n")
    print(markdown_table(["", "one call of mesokin", *peers], times))
    print("\nThe error in percent, and in brackets what chance alone would give\n")
    print(markdown_table(["", *peers], errors), end="\n\n")
    for peer, ratios in zip((EARLIER, "coupled"), np.moveaxis(gains, 0, -1), strict=True):
        for how, x in zip(("extrapolated", "in at least one call"), ratios, strict=True):
            mean = np.exp(np.log(x).mean())
            print(f"Times faster than {peer}, {how}: {mean:.3g}, and at least {x.min():.3g}")


def coverage(name, options):
    """The share of the keys whose interval holds the truth, for each statistic and constant."""
    import mesokin as mk

    problem, net = PROBLEMS[name], PROBLEMS[name].network()
    slopes = np.array(measured(name, "exact", options).gradient)
    truth = slopes / estimators.exact_statistics(problem, net)[:, None]

    @jax.jit
    def statistics(constants, key):
        changed = net.set(dict(zip(net.parameters, constants, strict=True)))
        return estimators.statistics(problem, changed, key, FEW_RUNS)

    def covers(key):
        found = mk.sensitivity(lambda x, key: statistics(x.parameters.array, key), net, key=key)
        return jnp.abs(found.parameters.array - truth) <= 1.96 * found.stderr.array

    shares = np.mean([covers(jax.random.key(i)) for i in range(options.keys)], axis=0)
    cells = [f"{x.mean():.1%} ({x.min():.1%} to {x.max():.1%})" for x in shares]
    print(name, *cells, file=sys.stderr)
    return [name, *cells]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the problems whose names hold this")
    parser.add_argument("--checkout", type=Path, help=f"of {EARLIER}; by default git makes one")
    parser.add_argument("--log", type=Path, help="keeps the measurements, and resumes from them")
    parser.add_argument("--coverage", action="store_true")
    parser.add_argument("--keys", type=int, default=200)
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    options = parser.parse_args()
    on_one_core()
    if options.alone:
        print(json.dumps(estimators.by_default(PROBLEMS[options.alone])))
        return
    names = [name for name in PROBLEMS if options.only in name]
    if options.coverage:
        rows = [coverage(name, options) for name in names if is_solved(name)]
        print(markdown_table(["", *STATISTICS], rows))
        return
    with tempfile.TemporaryDirectory() as folder:
        if options.checkout is None:
            options.checkout, root = Path(folder), Path(__file__).parent.parent
            archive = subprocess.check_output(["git", "archive", EARLIER, "src"], cwd=root)
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        compare(names, options)
    print(describe_machine(["mesokin", "jax", "stochastix"]))


if __name__ == "__main__":
    main()
