"""The CPU time from the call of `fit` to an interval, in a fresh process, imports aside.

python benchmarks/fitting_first.py time-courses|counts

Run it with MESOKIN_CACHE=off to time a first process, and twice without to time a second one.
"""

import argparse
import time

import jax
import numpy as np

import mesokin as mk
from reporting import on_one_core


def time_courses(cells: int = 20, times: int = 20, k: float = 5.0) -> dict:
    """The protein of a two-stage gene, from a fine-grained chain of the same rates."""
    rng, steps, dt = np.random.default_rng(cells), 50, 0.01
    mrna, protein, measured = np.zeros(cells, int), np.zeros(cells, int), []
    for _ in range(times):
        for _ in range(steps):
            protein = rng.binomial(protein, np.exp(-0.5 * dt)) + rng.poisson(4 * dt * mrna)
            mrna = rng.binomial(mrna, np.exp(-dt)) + rng.poisson(10 * dt, cells)
        measured.append(protein + 2 * rng.normal(size=cells))
    text = "0 -> M, k; M -> 0, 1; M -> M + P, b; P -> 0, g"
    return {
        "net": mk.Network.parse(text, {"k": k, "b": 6.0, "g": 0.3}),
        "observation": mk.Observation({"y": "P"}, sd=2.0),
        "data": mk.Data(steps * dt * np.arange(1, times + 1), {"y": np.transpose(measured)}),
        "free": ["k", "b", "g"],
        "method": mk.EKF(),
    }


def counts(cells: int = 500, times: int = 1, k: float = 10.0) -> dict:
    """A two-state gene at rest, whose counts are Poisson about a beta-distributed mean."""
    rng = np.random.default_rng(cells)
    text = "off <-> on, kon, koff; on -> on + M, k; M -> 0, 1; off = 1"
    return {
        "net": mk.Network.parse(text, {"k": k, "kon": 1.0, "koff": 1.0}),
        "observation": mk.Observation("M"),
        "data": mk.Data(np.zeros(cells), {"M": rng.poisson(20 * rng.beta(0.5, 1.2, cells))}),
        "free": ["kon", "koff", "k"],
        "method": mk.MasterEquation(),
        "start": "stationary",
    }


def main() -> None:
    on_one_core()
    problems = {"time-courses": time_courses, "counts": counts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=problems)
    make, compiled = problems[parser.parse_args().problem], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append("backend_compile" in event)
    )
    fewer = {"cells": 19, "times": 18} if make is time_courses else {"cells": 470}
    for title, changes in (("first", {}), ("another start", {"k": 7.0}), ("other data", fewer)):
        call = make(**changes)
        compiled.clear()
        started = time.process_time()
        low, high = mk.fit(**call).interval["k"]
        seconds = time.process_time() - started
        print(f"{title}: {seconds:.2f} s, {sum(compiled)} programs, k from {low:.4g} to {high:.4g}")


if __name__ == "__main__":
    main()
