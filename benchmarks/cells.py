"""Delays and dividing cells beside bioscrape, on one core: speed, and whether the statistics agree.

python benchmarks/cells.py [case ...]

bioscrape counts no firings, so both tools are credited with mesokin's mean number for a run. Its
wheel has no lineage module. Each cycle is therefore one call of its plain simulator, or of the one
with a volume, and has thousands of firings so that the loop in Python costs it little.
"""

import argparse
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from bioscrape import simulator, types
from bioscrape.random import py_seed_random

import mesokin as mk
from reporting import cpu_seconds, describe_machine, markdown_table, on_one_core

RUNS, PEER_RUNS = 2048, 400
# The outputs are so far apart that they are independent samples, and fall in the middle of a cycle.
TS = 10.5 + 8 * np.arange(6)
# bioscrape puts delays in bins of this width, and grows a volume in such steps.
BIN = 0.01
RANDOM = np.random.default_rng(0)

Run = Callable[[], np.ndarray]


def mass_action(reactants: str, products: str, rate: float, *delay: object) -> tuple:
    return reactants.split(), products.split(), "massaction", {"k": rate}, *delay


def peer_model(reactions: list[tuple], initial: dict[str, float]) -> tuple[object, object]:
    model = types.Model(species=list(initial), reactions=reactions, initial_condition_dict=initial)
    return model, simulator.ModelCSimInterface(model)


def delayed(reactions: list[tuple], initial: dict[str, float], name: str) -> Run:
    (model, interface), engine = peer_model(reactions, initial), simulator.DelaySSASimulator()

    def run() -> np.ndarray:
        queue = simulator.ArrayDelayQueue.setup_queue(len(reactions), round(10 / BIN), BIN)
        counts = engine.py_delay_simulate(interface, queue, TS).py_get_result()
        return counts[:, model.get_species_index(name)]

    return run


def nascent(kind: str, delay: dict[str, float]) -> Run:
    reactions = [
        mass_action("off", "on", 0.6),
        mass_action("on", "off", 1.4),
        mass_action("on", "on N", 500.0, kind, ["N"], ["M"], delay),
        mass_action("M", "", 1.0),
    ]
    return delayed(reactions, {"off": 1, "on": 0, "N": 0, "M": 0}, "M")


def feedback() -> Run:
    law = {"k": 400.0, "K": 200.0, "n": 4.0, "s1": "X"}
    initiation = ([], [], "hillnegative", law, "fixed", [], ["X"], {"delay": 0.6})
    return delayed([initiation, mass_action("X", "", 1.0)], {"X": 0}, "X")


def dividing(grows: bool) -> Run:
    reactions = [
        mass_action("", "M", 20.0),
        mass_action("M", "M P", 250.0),
        mass_action("M", "", 2),
    ]
    model, interface = peer_model(reactions, {"M": 0, "P": 0})
    engine = simulator.VolumeSSASimulator() if grows else simulator.SSASimulator()
    ages, volume = np.array([0.5, 1.0]), types.StochasticTimeThresholdVolume(1.0, 4.0, 0.0)
    interface.py_set_dt(BIN)

    def cycle(counts: np.ndarray) -> np.ndarray:
        interface.py_set_initial_state(counts)
        if not grows:
            return engine.py_simulate(interface, ages).py_get_result()
        volume.py_set_volume(1.0)
        return engine.py_volume_simulate(interface, volume, ages).py_get_result()

    def run() -> np.ndarray:
        counts, seen = np.zeros(2), []
        for _ in range(math.ceil(TS[-1])):
            middle, end = cycle(counts)
            counts = np.array([RANDOM.binomial(int(n), 0.5) for n in end], float)
            seen.append(middle[model.get_species_index("P")])
        return np.array(seen)[TS.astype(int)]

    return run


class Case(NamedTuple):
    text: str
    name: str
    peer: Callable[[], Run]


NASCENT = "off <-> on, 0.6, 1.4; off = 1; M -> 0, 1; on -> on + N, 500, then N -> M after "
PROTEIN = "M -> M + P, 250; M -> 0, 2; "
CASES = {
    "fixed delay": Case(NASCENT + "2", "M", lambda: nascent("fixed", {"delay": 2.0})),
    "delayed feedback": Case(
        "0 => 0, 400 / (1 + (X / 200)^4), then 0 -> X after 0.6; X -> 0, 1", "X", feedback
    ),
    "gamma delay": Case(
        NASCENT + "gamma(2, 0.5)", "M", lambda: nascent("gamma", {"k": 4.0, "theta": 0.5})
    ),
    "division": Case(PROTEIN + "0 -> M, 20; divide after 1", "P", lambda: dividing(False)),
    "growth and division": Case(
        PROTEIN + "0 -> M, 20 * L; L' = log(2) * L; L = 1; divide when L >= 2",
        "P",
        lambda: dividing(True),
    ),
}


def moments(samples: np.ndarray) -> np.ndarray:
    """The mean and the variance, each with its standard error."""
    terms = np.stack([samples.ravel(), (samples.ravel() - samples.mean()) ** 2])
    return np.stack([terms.mean(axis=1), terms.std(axis=1) / math.sqrt(samples.size)])


def row(title: str) -> list[str]:
    text, name, peer = CASES[title]
    net, run = mk.Network.parse(text), peer()

    def simulate() -> mk.Ensemble:
        return mk.simulate(net, TS, key=jax.random.key(0), n=RUNS, keep=name)

    runs = simulate()
    firings, seconds = float(runs.firings.mean()), cpu_seconds(simulate, 1.0) / RUNS
    started = time.process_time()
    samples = np.array([run() for _ in range(PEER_RUNS)])
    peer_seconds = (time.process_time() - started) / PEER_RUNS

    ours, theirs = moments(np.asarray(runs[name])), moments(samples)
    apart = np.abs(ours[0] - theirs[0]) / np.hypot(ours[1], theirs[1])
    speeds = (f"{firings / x / 1e6:.3g}" for x in (peer_seconds, seconds))
    agreement = ", ".join(f"{x:.1f}" for x in apart) + " DISAGREE" * bool(apart.max() > 4)
    return [title, f"{firings:,.0f}", *speeds, f"{peer_seconds / seconds:.1f}", agreement]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    on_one_core()
    py_seed_random(1)
    header = ["Model", "Firings a run", "bioscrape", "mesokin", "Ratio", "Mean, variance apart"]
    print(markdown_table(header, map(row, parser.parse_args().cases)))
    print(describe_machine(["jax", "bioscrape"]))
