"""The spread of a log-likelihood estimate, and the time that one takes."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Cost(NamedTuple):
    particles: int
    mean: float
    sd: float
    seconds: float


def measure(run: Callable[[int], float], particles: int, runs: int) -> Cost:
    """The spread and median CPU time of `runs` estimates, after one that pays for compilation."""
    float(run(runs))
    values, times = [], []
    for seed in range(runs):
        began = time.process_time()
        values.append(float(run(seed)))
        times.append(time.process_time() - began)
    return Cost(particles, np.mean(values), np.std(values, ddof=1), np.median(times))
