"""The progress bar of a long simulation, and the check that it can ever finish."""

import threading
import time
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from mesokin.deterministic.flow import RateFlow
from mesokin.deterministic.solver.integrate import integrate
from mesokin.errors import SolveError
from mesokin.network.state import Regime, State
from mesokin.numerics.compiled import jit
from mesokin.process.progress import QUIET_SECONDS, progress_bar
from mesokin.process.status import Status
from mesokin.simulation.block import ASTRONOMICAL
from mesokin.simulation.runs import Problem

_LONG_SECONDS = 30.0
_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"


class Progress:
    """Counts the runs done by all workers. If the work looks long, it calls `if_long` once."""

    def __init__(
        self, n: int, if_long: Callable[[], None] | None, verb: str = "simulating"
    ) -> None:
        self._n, self._if_long, self._verb = n, if_long, verb
        self._by_chunk: dict[int, float] = {}
        self._done, self._started, self._bar = 0.0, None, None
        self._lock = threading.Lock()

    def update(self, chunk: int, done: float) -> None:
        """Note that `done` runs of a chunk are complete."""
        with self._lock:
            self._done += done - self._by_chunk.get(chunk, 0.0)
            self._by_chunk[chunk] = done
            self._started = self._started or time.perf_counter()
            elapsed = time.perf_counter() - self._started
            if elapsed < QUIET_SECONDS:
                return
            if self._if_long and elapsed * self._n > _LONG_SECONDS * self._done:
                check, self._if_long = self._if_long, None
                check()
            done = min(self._done, self._n)
            if self._bar is None:
                options = {"total": self._n, "initial": done, "bar_format": _LAYOUT, "delay": 0}
                self._bar = progress_bar(self._verb, **options)
            self._bar.update(done - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def require_finite_work(problem: Problem) -> None:
    """Refuse runs whose firings, as the rate equations predict them, are astronomically many."""
    firings = float(_expected_firings(problem))
    if firings > ASTRONOMICAL:
        estimate = f" (about {firings:.0e} each)" if np.isfinite(firings) else ""
        raise SolveError(Status.TOO_MANY_FIRINGS.message.replace(":", f"{estimate}:", 1))


@jit
def _expected_firings(problem: Problem) -> jax.Array:
    kinetics, end = problem.net.kinetics(), problem.ts[-1]
    ts = end * np.unique(np.append(np.geomspace(1e-12, 1, 300), np.linspace(0, 1, 300)))
    levels = problem.start.mean(kinetics)
    course = integrate(RateFlow(kinetics), levels, ts, rtol=1e-3, max_steps=5000)
    totals = jax.vmap(kinetics.rates)(State(ts, course.states, Regime(course.parameters))).sum(
        axis=1
    )
    # A solve that fails part-way still gives a lower bound. So does each interval's lower end.
    totals = jnp.where(jnp.isfinite(totals), totals, 0.0)
    return kinetics.volume * jnp.sum(jnp.minimum(totals[1:], totals[:-1]) * jnp.diff(ts))
