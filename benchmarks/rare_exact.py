"""The reference cases by the master equation: python benchmarks/rare_exact.py [case ...]"""

import sys
import time

import mesokin as mk
import rare_cases
from reporting import describe_machine, markdown_table


def row(name: str, case: rare_cases.Case) -> list[str]:
    started = time.process_time()
    try:
        found = case.solve(method=mk.MasterEquation())
        cells = [f"{len(found.choice.states):,}", f"{found.probability / case.probability - 1:.1e}"]
    except mk.TooLargeError:
        cells = ["refused", ""]
    return [name, *cells, f"{time.process_time() - started:.1f}"]


def main() -> None:
    rows = []
    for name, case in rare_cases.reference().items():
        if name in (sys.argv[1:] or [name]):
            rows.append(row(name, case))
            print(*rows[-1], file=sys.stderr, flush=True)
    table = markdown_table(("case", "states", "relative error", "CPU s"), rows)
    print(table, describe_machine(["jax"]), sep="\n\n")


if __name__ == "__main__":
    main()
