"""The SBML semantic test suite through `mk.load` and `mk.ode`, with default settings.

A case passes, is refused by name, fails with another error, or is wrong. Each result goes to the
log as it comes, and a case that the log already holds is not run again.
"""

import argparse
import collections
import json
import os
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import mesokin as mk
from outside_data import data_file
from reporting import describe_machine, markdown_table

OUTCOMES = ("passed", "refused", "failed", "wrong")


def check_case(folder: Path) -> tuple[str, str]:
    """The outcome of one case, and what to say about it."""
    lines = next(folder.glob("*-settings.txt")).read_text().splitlines()
    settings = {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}
    expected = pd.read_csv(next(folder.glob("*-results.csv")), skipinitialspace=True)
    expected = expected.rename(columns=str.strip).astype(float)
    start, steps = float(settings["start"]), int(settings["steps"])
    ts = np.linspace(start, start + float(settings["duration"]), steps + 1)
    try:
        course = mk.ode(mk.load(max(folder.glob("*-sbml-l*.xml"))), ts)
    except mk.ModelError as error:
        return "refused", str(error)
    except mk.SolveError as error:
        return "failed", str(error)
    amounts, concentrations = (_names(settings[key]) for key in ("amount", "concentration"))
    for name in _names(settings["variables"]):
        if name in amounts or name in concentrations:
            found = (course.amounts() if name in amounts else course.concentrations())[name]
        else:
            found = course[name]
        found, wanted = np.asarray(found), expected[name].to_numpy()
        tolerances = float(settings["relative"]), float(settings["absolute"])
        if (off := ~np.isclose(found, wanted, *tolerances, equal_nan=True)).any():
            i = off.argmax()
            return "wrong", f"{name} at t = {ts[i]:.17g} is {found[i]:.9g}, not {wanted[i]:.9g}"
    return "passed", ""


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def has_delay(folder: Path) -> bool:
    return "<delay" in max(folder.glob("*-sbml-l*.xml")).read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="case numbers; by default, all")
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="a file to resume from")
    arguments = parser.parse_args()
    root = data_file("sbml-semantic/cases/00001/00001-settings.txt").parents[1]
    cases = [f"{int(case):05}" for case in arguments.cases] or sorted(os.listdir(root))
    if missing := [case for case in cases if not (root / case).is_dir()]:
        parser.error(f"{root} has no case {', '.join(missing)}")
    with arguments.log.open("a+", buffering=1) as log:
        log.seek(0)
        results = {case: rest for case, *rest in map(json.loads, log)}
        for count, case in enumerate(case for case in cases if case not in results):
            results[case] = list(check_case(root / case))
            print(json.dumps([case, *results[case]]), file=log)
            if count % 20 == 19:
                # Compiled code holds memory mappings, of which a process may have only so many.
                jax.clear_caches()

    tallies = {"all": collections.Counter(results[case][0] for case in cases)}
    undelayed = (case for case in cases if not has_delay(root / case))
    tallies["without delayed events"] = collections.Counter(results[case][0] for case in undelayed)
    rows = [[name, *(str(tally[k]) for k in OUTCOMES)] for name, tally in tallies.items()]
    print(markdown_table(["cases", *OUTCOMES], rows), end="\n\n")
    for case in cases:
        if results[case][0] != "passed":
            print(f"- {case} {results[case][0]}: {results[case][1]}")
    print(f"\n{describe_machine(['mesokin', 'jax', 'python-libsbml'])}")
    sys.exit(any(results[case][0] in ("failed", "wrong") for case in cases))


if __name__ == "__main__":
    main()
