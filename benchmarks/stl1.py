"""The likelihood of STL1 mRNA counts in yeast after an osmotic step, beside SciPy's BDF.

    python benchmarks/stl1.py          # values and gradients
    python benchmarks/stl1.py --fit    # the fit of the four-state model
    python benchmarks/stl1.py --check  # the fit of the two-state model, and its check
    python benchmarks/stl1.py --compare  # the fits of two, three and four states in one table

The four-state model and its values are the example of github.com/MunskyGroup/SSIT. Times are CPU
time on one core.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy import integrate, linalg, sparse
from scipy.sparse.linalg import spsolve

import mesokin as mk
from outside_data import data_file
from reporting import describe_machine, markdown_table, on_one_core

SIGNAL = """
s := max(t - 3.17, 0);  u := (1 - exp(-4.14e-3 * s)) * exp(-0.426 * s)
Hog1 := 9.3e9 * (u / (1 + u / 6.4e-4))^3.1
"""
# SciPy's truncation and tolerances, with which it comes within 0.02 of the log-likelihood.
MOST_MRNA, RTOL, ATOL = 250, 1e-6, 1e-12


def hog1(t: float) -> float:
    s = max(t - 3.17, 0.0)
    u = (1 - np.exp(-4.14e-3 * s)) * np.exp(-0.426 * s)
    return 9.3e9 * (u / (1 + u / 6.4e-4)) ** 3.1


class Model(NamedTuple):
    """A promoter as text and, for SciPy, as the rates between its states and of transcription.

    Attributes:
        signalled: The one step that Hog1 acts on, and its rate for a level of Hog1.
    """

    text: str
    steps: dict[tuple[int, int], float]
    signalled: tuple[tuple[int, int], Callable[[float], float]]
    transcription: list[float]
    decay: float


MODELS = {
    "two states": Model(
        """off -> on, k0 + k1 * Hog1;  on -> off, koff
        off -> off + M, r1;  on -> on + M, r2;  M -> 0, d;  off = 1
        k0 = 0.002; k1 = 0.3; koff = 1.6; r1 = 0.08; r2 = 40; d = 0.29""",
        {(1, 0): 1.6},
        ((0, 1), lambda level: 0.002 + 0.3 * level),
        [0.08, 40.0],
        0.29,
    ),
    "four states": Model(
        """g1 -> g2, k12;  g2 -> g1, max(0, k21 * (1 - b * Hog1))
        g2 <-> g3, k23, k32;  g3 <-> g4, k34, k43;  M -> 0, d;  g1 = 1
        g1 -> g1 + M, r1;  g2 -> g2 + M, r2;  g3 -> g3 + M, r3;  g4 -> g4 + M, r4
        k12 = 78; k21 = 1.92e5; b = 3200; k23 = 0.402; k32 = 1.62; k34 = 7.8; k43 = 2.28
        r1 = 0.0468; r2 = 0.72; r3 = 59.4; r4 = 3.24; d = 0.294""",
        {(0, 1): 78.0, (1, 2): 0.402, (2, 1): 1.62, (2, 3): 7.8, (3, 2): 2.28},
        ((1, 0), lambda level: max(0.0, 1.92e5 * (1 - 3200 * level))),
        [0.0468, 0.72, 59.4, 3.24],
        0.294,
    ),
}
# The four-state model without its last state.
THREE_STATES = """g1 -> g2, k12;  g2 -> g1, max(0, k21 * (1 - b * Hog1));  g2 <-> g3, k23, k32
    g1 -> g1 + M, r1;  g2 -> g2 + M, r2;  g3 -> g3 + M, r3;  M -> 0, d;  g1 = 1
    k12 = 78; k21 = 1.92e5; b = 3200; k23 = 0.402; k32 = 0.4
    r1 = 0.0468; r2 = 0.72; r3 = 16; d = 0.294
"""


def generators(model: Model) -> tuple[Any, Any]:
    """The constant part, and the part that the signalled rate multiplies; ordered by count."""
    states, counts = len(model.transcription), np.arange(MOST_MRNA + 1.0)

    def balanced(rates: Any) -> Any:
        return sparse.csr_array(rates - sparse.diags_array(rates.sum(axis=0)))

    def switching(steps: dict[tuple[int, int], float]) -> Any:
        sources, targets = zip(*steps, strict=True)
        promoter = sparse.csr_array((list(steps.values()), (targets, sources)), (states, states))
        return sparse.kron(sparse.eye_array(len(counts)), promoter)

    made = sparse.kron(sparse.eye_array(len(counts), k=-1), np.diag(model.transcription))
    decayed = sparse.kron(sparse.diags_array(model.decay * counts[1:], offsets=1), np.eye(states))
    constant = switching(model.steps) + made + decayed
    return balanced(constant), balanced(switching({model.signalled[0]: 1.0}))


def by_scipy(model: Model, table: pd.DataFrame, banded: bool) -> Callable[[], float]:
    """`solve_ivp`'s BDF with a sparse Jacobian, or VODE's with a banded one, once set up."""
    (constant, signalled), width = generators(model), len(model.transcription)
    ts, places = np.unique(table["time"], return_inverse=True)
    bands = [
        np.stack([np.roll(np.pad(x.diagonal(k), (0, abs(k))), max(k, 0)) for k in offsets])
        for x in (constant, signalled)
        for offsets in [range(width, -width - 1, -1)]
    ]

    def rate(t: float) -> float:
        return model.signalled[1](hog1(t))

    def change(t: float, p: np.ndarray) -> np.ndarray:
        return constant @ p + rate(t) * (signalled @ p)

    def jacobian(t: float, p: np.ndarray | None) -> Any:
        return bands[0] + rate(t) * bands[1] if banded else constant + rate(t) * signalled

    def log_likelihood() -> float:
        # The first state is given a weight of 1, which fixes the scale of the others.
        resting = constant + rate(0.0) * signalled
        inflow = -resting[1:, [0]].toarray()[:, 0]
        if banded:
            others = linalg.solve_banded((width, width), jacobian(0.0, None)[:, 1:], inflow)
        else:
            others = spsolve(resting[1:, 1:], inflow)
        start = np.append(1.0, others) / (1 + others.sum())
        if banded:
            solver = integrate.ode(change, jacobian).set_initial_value(start)
            options = {"lband": width, "uband": width, "nsteps": 10**6, "max_step": 1.0}
            solver.set_integrator("vode", method="bdf", rtol=RTOL, atol=ATOL, **options)
            p = np.stack([start, *(solver.integrate(t).copy() for t in ts[1:])])
        else:
            options = {"jac": jacobian, "rtol": RTOL, "atol": ATOL, "max_step": 1.0}
            p = integrate.solve_ivp(change, (0, ts[-1]), start, "BDF", ts, **options).y.T
        marginal = p.reshape(len(ts), -1, width).sum(axis=2)
        return np.log(marginal[places, table["M"]]).sum()

    return log_likelihood


def timed(work: Callable[[], Any], repeats: int = 5) -> tuple[Any, float, float]:
    """The result, the seconds of the first call, and those of the quickest later one."""
    seconds = []
    for _ in range(1 + repeats):
        started = time.process_time()
        result = jax.block_until_ready(work())
        seconds.append(time.process_time() - started)
    return result, seconds[0], min(seconds[1:], default=np.nan)


def posed(text: str, table: pd.DataFrame) -> tuple[tuple, dict[str, Any]]:
    data = mk.Data(table["time"], {"M": table["M"]}, replicates=True)
    given = (mk.Network.parse(SIGNAL + text), mk.Observation("M"), data)
    return given, {"method": mk.MasterEquation(), "start": "stationary"}


def fitted(text: str, table: pd.DataFrame) -> mk.Fit:
    given, options = posed(text, table)
    fit, seconds, _ = timed(lambda: mk.fit(*given, free=list(given[0].parameters), **options), 0)
    print(f"\n{fit}\n{seconds:.0f} s", flush=True)
    return fit


def compare(name: str, table: pd.DataFrame) -> list[list[str]]:
    given, options = posed(MODELS[name].text, table)
    likelihood, choosing, _ = timed(lambda: mk.likelihood(*given, **options), 0)
    values = {key: float(value) for key, value in given[0].parameters.items()}
    gradient = jax.jit(jax.value_and_grad(likelihood))
    runs = {
        "mesokin": timed(likelihood),
        "mesokin, with the gradient": timed(lambda: gradient(values)[0]),
        "SciPy `solve_ivp` BDF, sparse": timed(by_scipy(MODELS[name], table, False), 2),
        "SciPy VODE BDF, banded": timed(by_scipy(MODELS[name], table, True)),
    }
    return [
        [
            name,
            label,
            f"{value:.3f}",
            f"{first + choosing * label.startswith('mesokin'):.1f} s",
            f"{1e3 * warm:.0f} ms",
            f"{warm / runs['mesokin'][2]:.1f}",
        ]
        for label, (value, first, warm) in runs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--compare", action="store_true")
    arguments = parser.parse_args()
    on_one_core()
    table = pd.read_csv(data_file("stl1-smfish/filtered_data_2M_NaCl_Step.csv"))
    table = table.rename(columns={"RNA_STL1_total_TS3Full": "M"}).sort_values("time")
    texts = {name: model.text for name, model in MODELS.items()} | {"three states": THREE_STATES}
    if arguments.check:
        print(fitted(texts["two states"], table).check())
    elif arguments.fit:
        fitted(texts["four states"], table)
    elif arguments.compare:
        print(mk.compare({name: fitted(text, table) for name, text in texts.items()}))
    else:
        header = ["Model", "Solver", "Log-likelihood", "First call", "Warm", "Ratio"]
        print(markdown_table(header, [row for name in MODELS for row in compare(name, table)]))
    print(f"\n{describe_machine(['jax', 'scipy'])}")


if __name__ == "__main__":
    main()
