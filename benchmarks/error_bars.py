"""Whether default settings give right answers or refuse, on 200 random small networks.

python benchmarks/error_bars.py --jobs 2
"""

import argparse
import collections
import functools
import multiprocessing
import sys
import time

import numpy as np

from random_study.judge import METHODS, judge
from random_study.networks import KINDS
from reporting import describe_machine, markdown_table

VERDICTS = ("right", "refused", "missed", "missed twofold")


def study(kind, seeds, methods):
    """The outcomes on one kind of network, which compiles once."""
    outcomes = []
    for seed in seeds:
        for method in methods:
            started = time.process_time()
            outcome = judge(kind, seed, [method])[method]
            outcomes.append((method, outcome))
            seconds = time.process_time() - started
            line = f"{kind} {seed}, {method}: {outcome.verdict}, {outcome.route}, {seconds:.1f} s"
            print(line, " ".join(outcome.detail.split()), sep="; ", file=sys.stderr)
    return outcomes


def row(method, outcomes):
    verdicts = collections.Counter(outcome.verdict for outcome in outcomes)
    routes = collections.Counter(x.route for x in outcomes if x.verdict != "refused")
    covered = [inside for outcome in outcomes for inside in outcome.covered]
    coverage = f"{np.mean(covered):.1%} of {len(covered)}" if covered else ""
    ways = "; ".join(f"{route} {count}" for route, count in routes.most_common())
    return [method, *(str(verdicts[verdict]) for verdict in VERDICTS), coverage, ways]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 10), metavar=("FROM", "UP_TO"))
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    work = functools.partial(study, seeds=range(*options.seeds), methods=options.methods)
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        outcomes = [x for part in pool.imap_unordered(work, options.kinds) for x in part]
    rows = [row(name, [x for method, x in outcomes if method == name]) for name in options.methods]
    table = markdown_table(("method", *VERDICTS, "95% intervals that cover", "by"), rows)
    print(table, describe_machine(["jax", "scipy"]), sep="\n\n")


if __name__ == "__main__":
    main()
