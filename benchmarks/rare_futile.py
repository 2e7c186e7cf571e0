"""The published weighted methods on the futile cycle, beside the two that need no tuning.

python benchmarks/rare_futile.py sweeps
python benchmarks/rare_futile.py times
"""

import argparse
import time

import jax
import numpy as np
from scipy.linalg import expm

import mesokin as mk
import rare_cases
from mesokin.rare.estimator.sampler import Sampler
from mesokin.rare.estimator.weights import Situation
from reporting import describe_machine, markdown_table

CASES = rare_cases.reference()
FUTILE = CASES["futile_40"]
KEY = jax.random.key(0)


def wssa(delta: float) -> mk.WSSA:
    return mk.WSSA({"k3": delta, "k6": 1 / delta})


def swssa(maximum: float) -> mk.SWSSA:
    return mk.SWSSA(encourage={"k6": 0.6}, discourage={"k3": 0.2}, maximum=maximum)


def exact_variance(method: Sampler) -> float:
    """E[w²] solves the master equation in which each jump carries its factor of the weight."""
    net = FUTILE.net
    pairs = [(a, b) for a in (0, 1) for b in (0, 1)]
    states = [
        (1 - a, s2, a, 100 - s2 - a - b, 1 - b, b) for a, b in pairs for s2 in range(60 - a - b)
    ]
    index, counts = {state: i for i, state in enumerate(states)}, np.array(states, float)
    rates = np.asarray(jax.vmap(net.propensities)(counts)).T
    factors = np.asarray(method.factors(Situation(net.structure, counts.T, rates, [], 0, 0, 0, 0)))
    generator = -np.diag(np.append(rates.sum(axis=0), 0.0))
    for j, i in zip(*np.nonzero(rates), strict=True):
        after = index.get(tuple(counts[i] + net.stoichiometry[:, j]), -1)
        generator[i, after] += rates[j, i] / factors[j, i]
    return expm(FUTILE.t_max * generator)[index[1, 50, 0, 50, 1, 0], -1] - FUTILE.probability**2


def sampled(method: object, runs: int) -> list[str]:
    try:
        found, verdict = FUTILE.solve(key=KEY, method=method, n=runs).diagnostics, "passes"
    except mk.UnreliableError as error:
        found, verdict = error.diagnostics, "refused"
    except mk.SolveError:
        return ["", "", "", "refused: a negative rate"]
    return [
        f"{found.variance:.3g}",
        f"{found.estimate:.3g}",
        f"{found.effective_runs:.0f}",
        verdict,
    ]


def sweeps(runs: int) -> str:
    p = FUTILE.probability
    rows = [["SSA", f"{p * (1 - p):.5g}", *sampled(mk.Exact(), runs)]]
    methods = {f"wSSA, δ = {x}": wssa(x) for x in (0.2, 0.3, 0.4, 0.5, 0.575, 0.6, 0.7, 0.8, 1.5)}
    methods |= {f"swSSA, Γ = {x}": swssa(x) for x in (1.5, 2.0, 2.5, 3.0, 4.0, 5.0)}
    rows += [[name, f"{exact_variance(x):.5g}", *sampled(x, runs)] for name, x in methods.items()]
    for repair in ("reset", "shift", "rescale"):
        rows.append([f"guided, {repair}", "", *sampled(mk.GuidedWSSA(repair), runs)])
    header = (
        "method",
        "exact variance",
        "sample variance",
        "estimate",
        "effective runs",
        "verdict",
    )
    return markdown_table(header, rows)


def timed(name: str, title: str, method: object) -> list[str]:
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        found = jax.block_until_ready(CASES[name].solve(key=KEY, method=method))
        seconds.append(time.perf_counter() - started)
    error = f"{found.probability / CASES[name].probability - 1:+.1%}"
    return [CASES[name].event, title, error, f"{found.firings:,}", *(f"{s:.2f}" for s in seconds)]


def times() -> str:
    """To an interval of ±5%. The rarer event goes first, so that it compiles everything."""
    methods = {
        "SSA": mk.Exact(),
        "wSSA, δ = 0.6": wssa(0.6),
        "swSSA, Γ = 1.5": swssa(1.5),
        "guided, reset": mk.GuidedWSSA(),
        "steered": mk.Steered(),
        "master equation": mk.MasterEquation(),
    }
    rows = [timed("futile_25", "steered", mk.Steered())]
    rows += [timed("futile_40", title, method) for title, method in methods.items()]
    return markdown_table(
        ("event", "method", "error", "firings", "first call, s", "again, s"), rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("sweeps", "times"))
    parser.add_argument("--runs", type=int, default=10_000)
    options = parser.parse_args()
    table = sweeps(options.runs) if options.study == "sweeps" else times()
    print(table, describe_machine(["jax"]), sep="\n\n")


if __name__ == "__main__":
    main()
