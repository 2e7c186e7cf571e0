"""Whether default settings give right answers or refuse, on 200 random small networks.

python benchmarks/error_bars.py --jobs 2
"""

import argparse
import collections
import functools
import json
import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np

from random_study.judge import METHODS, Outcome, judge
from random_study.networks import KINDS
from reporting import describe_machine, markdown_table

VERDICTS = ("right", "refused", "missed", "missed twofold")


def study(kind, seeds, methods, log):
    """The outcomes on one kind of network, which compiles once."""
    lines = log.read_text().splitlines() if log and log.exists() else []
    known = {tuple(case): Outcome(*outcome) for case, outcome in map(json.loads, lines)}
    cases = [(kind, seed, method) for seed in seeds for method in methods]
    return [(case[-1], known.get(case) or run(*case, log)) for case in cases]


def run(kind, seed, method, log):
    started = time.process_time()
    outcome = judge(kind, seed, [method])[method]
    seconds = time.process_time() - started
    line = f"{kind} {seed}, {method}: {outcome.verdict}, {outcome.route}, {seconds:.1f} s"
    print(line, " ".join(outcome.detail.split()), sep="; ", file=sys.stderr)
    if log:
        with log.open("a") as file:
            print(json.dumps([(kind, seed, method), outcome]), file=file)
    return outcome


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
    parser.add_argument("--log", type=Path, help="a file that keeps each outcome, to resume from")
    options = parser.parse_args()
    seeds = range(*options.seeds)
    work = functools.partial(study, seeds=seeds, methods=options.methods, log=options.log)
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        outcomes = [x for part in pool.imap_unordered(work, options.kinds) for x in part]
    rows = [row(name, [x for method, x in outcomes if method == name]) for name in options.methods]
    table = markdown_table(("method", *VERDICTS, "95% intervals that cover", "by"), rows)
    print(table, describe_machine(["jax", "scipy"]), sep="\n\n")


if __name__ == "__main__":
    main()
