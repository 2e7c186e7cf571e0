"""Limit cycles and sources beside plain SciPy, and how often the errors of counted turns are right.

SciPy follows each oscillator with LSODA until two periods agree, and then its adjoint backwards
until two variances do, at the tolerance that mesokin uses. Times are CPU times on one core.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import scipy.integrate
import scipy.linalg
import scipy.optimize

import mesokin as mk
from reporting import describe_machine, markdown_table, on_one_core

RTOL, AGREEMENT = 1e-8, 1e-6
BATCH, KEYS = 32, 200
BRUSSELATOR = "0 -> X, 1; X -> Y, b; 2 X + Y -> 3 X, 1; X -> 0, 1; b = 3"
GOODWIN = """0 => M, 100 / (1 + (R / 100)^12); M -> M + E, 1; E -> E + R, 1
M -> 0, g; E -> 0, g; R -> 0, g; g = 0.5"""
OREGONATOR = """Y -> X, 0.0804; X + Y -> 0, 1.6e9; X -> 2 X + Z, 480; 2 X -> 0, 4e7; Z -> Y, k
k = 1; X = 5e-11; Y = 3e-7; Z = 5e-8; volume = 1e12"""


class Case(NamedTuple):
    """For SciPy: the `rates` of species in a first axis, a `level` of the last, and a `span`."""

    net: mk.Network
    rates: Callable
    level: float
    span: float


def mass_action(net: mk.Network) -> Callable:
    orders = np.array([[dict(r.reactants).get(k, 0) for k in net.species] for r in net.reactions])
    constants = np.asarray(net.kinetics().coefficients)
    return lambda x: (constants * np.prod(x.T[..., None, :] ** orders.astype(int), axis=-1)).T


def repressilator(x: np.ndarray) -> np.ndarray:
    made = [
        v / (1 + (p / k) ** 3) for v, k, p in ((150, 50, x[4]), (80, 40, x[5]), (100, 60, x[3]))
    ]
    return np.array([*made, x[0], 2 * x[1], 3 * x[2], *x])


def goodwin(x: np.ndarray) -> np.ndarray:
    return np.array([100 / (1 + (x[2] / 100) ** 12), x[0], x[1], *(x / 2)])


def cases() -> dict[str, Case]:
    vilar = mk.load(Path(__file__).parent / "networks/vilar.crn")
    # With a parameter, to differentiate by.
    vilar = mk.Network.parse(mk.dumps(vilar, "crn").replace("R -> 0, 0.2", "R -> 0, d; d = 0.2"))
    brusselator, oregonator = map(mk.Network.parse, (BRUSSELATOR, OREGONATOR))
    return {
        "Brusselator": Case(brusselator, mass_action(brusselator), 3.0, 15.0),
        "Goodwin": Case(mk.Network.parse(GOODWIN), goodwin, 125.0, 15.0),
        "Repressilator": Case(mk.models.repressilator(), repressilator, 100.0, 25.0),
        "Oregonator": Case(oregonator, mass_action(oregonator), 1e-5, 100.0),
        "Vilar": Case(vilar, mass_action(vilar), 1000.0, 55.0),
    }


def by_scipy(case: Case, changes: np.ndarray, start: np.ndarray, volume: float) -> np.ndarray:
    """The period and its CV."""
    nudges, scale = 1e-30j * np.eye(len(start)), 1e-6 * case.level
    solve = functools.partial(scipy.integrate.solve_ivp, method="LSODA", rtol=RTOL)

    def drift(_: float, x: np.ndarray) -> np.ndarray:
        return changes @ case.rates(x)

    def jacobian(_: float, x: np.ndarray) -> np.ndarray:
        return changes @ case.rates(x[:, None] + nudges).imag * 1e30

    def crossing(_: float, x: np.ndarray) -> float:
        return x[-1] - case.level

    crossing.direction, periods = -1, [0.0, 1.0]
    while abs(periods[-1] - periods[-2]) > AGREEMENT * periods[-1]:
        options = {"jac": jacobian, "events": crossing, "dense_output": True, "atol": RTOL * scale}
        path = solve(drift, (0, case.span), start, **options)
        start, crossings = path.y[:, -1], path.t_events[0]
        periods.extend(np.diff(crossings))
    first, last = crossings[-2:]

    def adjoint(t: float, z: np.ndarray) -> np.ndarray:
        x = path.sol(t)
        return -np.append(z[:-1] @ jacobian(t, x), (z[:-1] @ changes) ** 2 @ case.rates(x))

    speed, variances = drift(0, path.sol(last)), [0.0, 1.0]
    response = speed
    while abs(variances[-1] - variances[-2]) > AGREEMENT * variances[-1]:
        response = response / (response @ speed)
        floor = RTOL * 1e-3 * np.append(np.full(len(speed), abs(response).max()), 1 / case.level)
        *response, variance = solve(adjoint, (last, first), [*response, 0], atol=floor).y[:, -1]
        response, variances = np.array(response), [*variances, variance]
    return np.array([periods[-1], np.sqrt(variances[-1] / volume) / periods[-1]])


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    jax.block_until_ready(work())
    return time.process_time() - started


def warm_seconds(work: Callable[[], object]) -> float:
    """A mean, since the clock ticks more slowly than some of these calls."""
    times = [seconds(work)]
    while sum(times) < 0.3:
        times.append(seconds(work))
    return float(np.mean(times))


def milliseconds(time: float) -> str:
    return f"{float(f'{1e3 * time:.2g}'):g} ms"


def cycle_row(name: str, case: Case, gradients: bool) -> list[str]:
    net = case.net
    first, cycle = seconds(lambda: mk.limit_cycle(net)), mk.limit_cycle(net)
    plain = np.asarray(net.structure.stoichiometry), np.asarray(net.initial), float(net.volume)
    ours, theirs = np.array([cycle.period, cycle.period_cv]), by_scipy(case, *plain)
    times = [
        warm_seconds(lambda: mk.limit_cycle(net)),
        warm_seconds(lambda: by_scipy(case, *plain)),
    ]
    row = [name, str(len(net.species)), *(f"{x:.7g}" for x in ours)]
    row += [f"{abs(ours / theirs - 1).max():.0e}", f"{first:.1f} s", *map(milliseconds, times)]
    if gradients:
        slope = jax.jit(jax.grad(lambda net: mk.limit_cycle(net).period_cv))
        row += [
            f"{seconds(lambda: slope(net)):.0f} s",
            milliseconds(warm_seconds(lambda: slope(net))),
        ]
    return row


def cycles(names: list[str], gradients: bool) -> str:
    header = ["", "Species", "Period", "`period_cv`", "Gap", "First call", "Warm", "SciPy"]
    header += ["First gradient", "Warm gradient"] * gradients
    chosen = {name: case for name, case in cases().items() if not names or name in names}
    return markdown_table(header, [cycle_row(*pair, gradients) for pair in chosen.items()])


def sweep() -> str:
    net, values = mk.Network.parse(BRUSSELATOR), np.linspace(2.5, 5, BATCH)
    batch = jax.jit(jax.vmap(lambda b: mk.limit_cycle(net.set(b=b)).period_cv))
    first = seconds(lambda: batch(values))
    each = warm_seconds(lambda: batch(values)) / BATCH
    return (
        f"Under jit and vmap, the Brusselator: {first:.1f} s at first, {milliseconds(each)} each."
    )


def sources_row(size: int) -> list[str]:
    """Of the last species in a ring of conversions, which is fed at its first and lost in pairs."""
    steps = [f"S{i} -> S{(i + 1) % size}, {1 + i % 3}" for i in range(size)]
    net = mk.Network.parse("; ".join(["0 -> S0, 10", *steps, f"2 S{size - 1} -> 0, 1"]))
    changes, k = np.asarray(net.structure.stoichiometry), np.asarray(net.kinetics().coefficients)

    def rates(x: np.ndarray) -> np.ndarray:
        return k * np.concatenate([[1], x, x[-1:] ** 2])

    def jacobian(x: np.ndarray) -> np.ndarray:
        last = np.outer(changes[:, -1], 2 * x * (np.arange(size) == size - 1))
        return changes[:, 1:-1] * k[1:-1] + last

    def plain() -> np.ndarray:
        x = scipy.optimize.fsolve(lambda x: changes @ rates(x), np.ones(size), fprime=jacobian)
        adjoint = scipy.linalg.solve_continuous_lyapunov(jacobian(x).T, -np.diag(np.eye(size)[-1]))
        return rates(x) * np.sum(changes * (adjoint @ changes), axis=0)

    ours = functools.partial(mk.lna(net).sources, net.species[-1])
    first = seconds(ours)
    np.testing.assert_allclose(ours().parts, plain(), 1e-6)
    times = map(warm_seconds, (functools.partial(mk.lna, net), ours, plain))
    return [str(size), f"{first:.1f} s", *map(milliseconds, times)]


def sources() -> str:
    header = ["Species", "First `sources`", "`lna`", "`sources`", "SciPy, both"]
    return markdown_table(header, map(sources_row, (2, 30, 150)))


def coverage() -> str:
    """Of 95% intervals, about the mean over all keys."""
    net, rows = mk.Network.parse(BRUSSELATOR).set(X=1, Y=1), []
    settings = {
        "Limit cycle": (3.0, 100, 32, 60),
        "Limit cycle, one run": (3.0, 100, 1, 600),
        "Sustained by noise": (1.8, 100, 32, 60),
    }
    for title, (b, volume, n, turns) in settings.items():
        found, ts = [], np.linspace(0, 7 * turns, 50 * turns + 1)
        for key in jax.random.split(jax.random.key(0), KEYS):
            runs = mk.simulate(net.set(b=b, volume=volume), ts, key=key, n=n, keep="X")
            try:
                counted = runs.oscillation("X")
            except mk.SolveError:
                continue
            found.append([(counted.period, counted.period_cv), counted.stderr])
        values, errors = np.moveaxis(np.array(found), 1, 0)
        covered = np.mean(abs(values - values.mean(axis=0)) < 1.96 * errors, axis=0)
        means = (f"{x:.4g}" for x in values.mean(axis=0))
        rows.append([title, *means, *(f"{x:.1%}" for x in covered), str(KEYS - len(found))])
    return markdown_table(["", "Period", "`period_cv`", "Covered", "CV covered", "Refused"], rows)


def weak_noise() -> str:
    net = mk.Network.parse(BRUSSELATOR).set(X=1, Y=1, volume=2000)
    cycle, ts = mk.limit_cycle(net), np.linspace(0, 700, 5001)
    counted = mk.simulate(net, ts, key=jax.random.key(0), n=256, keep="X").oscillation("X")
    return f"The Brusselator at a volume of 2000\n{cycle}\n{counted}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["cycles", "sources", "turns"])
    parser.add_argument("--only", nargs="+", default=[], help="these oscillators")
    parser.add_argument("--gradients", action="store_true", help="time that of period_cv too")
    options = parser.parse_args()
    on_one_core()
    if options.part == "cycles":
        print(cycles(options.only, options.gradients), sweep(), sep="\n\n")
    elif options.part == "sources":
        print(sources())
    else:
        print(weak_noise(), coverage(), sep="\n\n")
    print(f"\n{describe_machine(['jax', 'scipy'])}")


if __name__ == "__main__":
    main()
