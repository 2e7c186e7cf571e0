"""Time the whole warm `mesokin.simulate` call."""

import time
from collections.abc import Iterator

import jax
import numpy as np

import mesokin as mk
from exact.cases import Case
from exact.timing import Timing, repeated


def time_mesokin(case: Case, runs: int) -> Iterator[Timing]:
    net, times, key = mk.load(case.path), case.grid.times, jax.random.key(1)
    # The same shapes over a shorter span compile the same code.
    jax.block_until_ready(mk.simulate(net, times / 1000, key=key, n=runs))

    def measure() -> Timing:
        start = time.perf_counter()
        result = jax.block_until_ready(mk.simulate(net, times, key=key, n=runs))
        seconds = time.perf_counter() - start
        return Timing("default", runs, float(np.sum(result.firings)), seconds)

    yield from repeated(measure)
