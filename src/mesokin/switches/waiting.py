"""The mean passage time by plain simulation, which waits for every run to pass."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mesokin.network.network import Network, kinetics_of
from mesokin.network.state import State
from mesokin.numerics.compiled import jit
from mesokin.numerics.derivatives import without_derivative
from mesokin.numerics.padding import rounded_up
from mesokin.process.population import Population
from mesokin.process.status import Status, first_failure
from mesokin.rare.estimator.problem import SideRuns
from mesokin.rare.estimator.sampler import Precision
from mesokin.results.passage import Passage
from mesokin.simulation.exact.ssa import Exact
from mesokin.simulation.simulate import first_passage

_PILOT_RUNS, _FEWEST_RUNS = 128, 1024
# The pilot starts with time for so many firings, and gets up to 4^40 times as long.
_FIRST_FIRINGS, _GROWTH, _MOST_ROUNDS = 100, 4.0, 40
# The runs may take this many times as long as the pilot's longest, which suits other values too.
_PATIENCE = 100.0
# Times with a tail so heavy that one run holds this share of their sum show no true error.
_LARGEST_SHARE = 0.05
_Z = 1.959964


class Waiting(eqx.Module):
    """Plain simulation of `n` runs, each of which must have passed by `t_max`."""

    t_max: Float[Any, ""]
    n: int = eqx.field(static=True)
    method: Exact = eqx.field(static=True)


class Question(NamedTuple):
    """The passage that is asked for."""

    net: Network
    start: Population
    key: PRNGKeyArray
    condition: str

    def runs(self, t_max: Any, n: int, method: Exact) -> Passage:
        options = {"key": self.key, "n": n, "method": method, "start": self.start}
        return first_passage(self.net, self.condition, t_max=t_max, **options)


class Pilot(NamedTuple):
    """A few runs up to `t_max`, with their passage times and their mean number of firings."""

    t_max: float
    times: Float[np.ndarray, " runs"]
    firings: float

    @property
    def finished(self) -> bool:
        return bool(np.isfinite(self.times).all())

    @property
    def pace(self) -> float:
        """The firings of a run in a unit of time."""
        return self.firings / np.minimum(self.times, self.t_max).mean()

    def runs_for(self, stop: Precision) -> int:
        """As many as `stop` asks for, in few different numbers so that few have to be compiled."""
        if stop.runs is not None:
            return int(stop.runs)
        variance = self.times.var() / (self.times.mean() ** 2 + 1e-300)
        wanted = 1.2 * variance * (_Z / (stop.rtol + 1e-100)) ** 2
        wanted = int(min(wanted, stop.budget / (self.firings + 1)))
        step = rounded_up(wanted, _FEWEST_RUNS) // 4
        return max(-(-wanted // step) * step, _FEWEST_RUNS)

    def choice(self, stop: Precision, method: Exact) -> Waiting:
        return Waiting(
            np.float64(_PATIENCE * max(self.times.max(), self.t_max)), self.runs_for(stop), method
        )


def most_firings(stop: Precision) -> float:
    """Those that the budget allows the mean run."""
    return float(stop.budget / (_FEWEST_RUNS if stop.runs is None else stop.runs))


def pilot(question: Question, method: Exact, firings: float, last: Pilot | None = None) -> Pilot:
    """Ever longer runs at concrete values, until all pass or they take so many `firings` each."""
    question = question._replace(key=jax.random.fold_in(question.key, int(SideRuns.PILOTS)))
    for _ in range(_MOST_ROUNDS):
        if last is not None and (last.finished or last.firings > firings):
            break
        if last is None:
            t_max = _FIRST_FIRINGS / (
                float(_first_pace(kinetics_of(question.net), question.start)) or 1.0
            )
        else:
            t_max = last.t_max * np.clip(1.1 * firings / (last.firings + 1), 1.5, _GROWTH)
        runs = question.runs(t_max, _PILOT_RUNS, method)
        last = Pilot(t_max, np.asarray(runs.times), float(np.mean(runs.firings)))
    assert last is not None
    return last


@jit
def _first_pace(kinetics: Any, start: Population) -> Float[Array, ""]:
    total = kinetics.propensities(State.initial(start.counts(kinetics))).sum()
    return jnp.where(total > 0, total, 0.0)


def wait(question: Question, choice: Waiting) -> tuple[Array, Array, Array, Int[Array, ""]]:
    """The mean time, its relative standard error, the firings and a status."""
    return _summary(question.runs(choice.t_max, choice.n, choice.method))


@jit
def _summary(runs: Passage) -> tuple[Array, Array, Array, Int[Array, ""]]:
    times = jax.lax.stop_gradient(runs).times
    error = times.std(ddof=1) / np.sqrt(len(times)) / (times.mean() + 1e-300)
    # Exponential times give their longest a share of about ln(n) / n.
    largest = max(_LARGEST_SHARE, 4 * np.log(len(times)) / len(times))
    even = jnp.isfinite(times).all() & (times.max() <= largest * times.sum())
    status = first_failure(runs.status, (~even, Status.UNRELIABLE))
    return runs.mean, without_derivative(error), runs.firings.sum(), status
