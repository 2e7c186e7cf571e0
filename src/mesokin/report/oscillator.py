"""The period of an oscillator and its noise, from the limit cycle and from simulation."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from mesokin.errors import MesokinError, SolveError
from mesokin.network.named import Named
from mesokin.network.network import Network, kinetics_of
from mesokin.network.state import State
from mesokin.noise.accuracy.corrected import LARGE_ERROR
from mesokin.noise.oscillator.limit_cycle import LimitCycle, limit_cycle
from mesokin.noise.sensitivity import Sensitivity, sensitivity
from mesokin.process.status import Status
from mesokin.report import parts
from mesokin.results import tables
from mesokin.results.ensemble import Ensemble
from mesokin.results.oscillation import Oscillation, PeriodErrors
from mesokin.results.solution import Solution
from mesokin.results.sources import Sources
from mesokin.simulation.simulate import simulate

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_TURNS, _OUTPUTS_A_TURN = 50, 100
_FEWEST_RUNS, _WATCHED = 8, 6
# Enough to catch the peak of most spikes.
_POINTS = 1001


@dataclasses.dataclass(frozen=True, repr=False)
class OscillatorReport:
    """The period of an oscillator, its noise, and what controls them. Print it or plot it.

    Attributes:
        cycle: The limit cycle, whose `period_cv` holds where the noise is weak.
        extremes: For each species, its range on the orbit and that of its phase response.
        simulated: The turns of exact runs.
        sources: Of the period's variance.
        sensitivity: Of the period.
        notes: Why a part is missing.
    """

    cycle: LimitCycle
    extremes: "pd.DataFrame"
    simulated: Oscillation | None
    sources: Sources | None
    sensitivity: Sensitivity | None
    notes: list[str]

    @property
    def verdict(self) -> str:
        """Which column to believe if they disagree, and otherwise an empty text."""
        if (runs := self.simulated) is None:
            return ""
        for name in PeriodErrors._fields:
            ours, right, error = (getattr(x, name) for x in (self.cycle, runs, runs.stderr))
            if abs(ours - right) > max(LARGE_ERROR * right, 4 * error):
                return "The columns disagree: the noise is not weak, so believe the simulation."
        return ""

    def to_dataframe(self) -> "pd.DataFrame":
        """A row each for the period and its CV."""
        results = {"limit cycle": self.cycle}
        if self.simulated is not None:
            results |= {"simulation": self.simulated, "stderr": self.simulated.stderr}
        names = PeriodErrors._fields
        columns = {
            k: Named(names, jnp.array([getattr(x, n) for n in names])) for k, x in results.items()
        }
        return tables.statistics(None, columns)

    def __repr__(self) -> str:
        table = self.to_dataframe()
        table["limit cycle"] = [parts.cell(x, None) for x in table["limit cycle"]]
        if self.simulated is not None:
            table["simulation"] = list(map(parts.cell, table["simulation"], table.pop("stderr")))
        extremes = self.extremes.to_string(col_space=12, float_format="{:.4g}".format)
        sources = {} if self.sources is None else {"period": self.sources}
        control = {} if self.sensitivity is None else {"period": self.sensitivity}
        sections = [
            self.verdict,
            f"The network oscillates\n{table.to_string(col_space=12)}",
            f"The orbit, and the time that one more unit of a species gains\n{extremes}",
            parts.largest_shares("Largest sources of the variance (limit cycle)", sources),
            parts.largest_sensitivities("Largest sensitivities, d ln period / d ln k", control),
            "\n".join(self.notes),
        ]
        return "\n\n".join(filter(None, sections))

    def plot(self) -> "Figure":
        """Draw the orbit and the phase response."""
        import matplotlib.pyplot as plt

        figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
        names = list(self.extremes.index[:10])
        self.cycle.plot(names, ax=left)
        self.cycle.phase_response.plot(names, ax=right)
        return figure


def oscillator_report(
    net: Network, key: PRNGKeyArray, n: int | None, unsteady: SolveError
) -> OscillatorReport:
    """For a network whose stationary noise failed as `unsteady`."""
    try:
        cycle = limit_cycle(net, points=_POINTS)
    except MesokinError as error:
        if unsteady.cause == Status.UNSTABLE.cause:
            raise unsteady from None
        raise SolveError(f"{unsteady.cause}; {error}", unsteady.cause) from None
    notes: list[str] = []
    attempt, orbit = functools.partial(parts.attempted, notes), cycle.orbit
    simulated = None
    if n != 0:
        simulated = attempt("simulation", lambda: _simulate(net, orbit, key, n), MesokinError)
    if simulated is not None:
        notes.append(f"Simulated: {int(simulated.turns):,} turns of {simulated.name}")
    sources, control = attempt("sources", cycle.sources), None
    if len(net.parameters):
        control = attempt(
            "sensitivities",
            lambda: sensitivity(lambda net: limit_cycle(net, stages=cycle.stages).period, net),
        )
    return OscillatorReport(cycle, _extremes(orbit, cycle), simulated, sources, control, notes)


def _extremes(orbit: Solution, cycle: LimitCycle) -> "pd.DataFrame":
    values = np.asarray(orbit.values.select(orbit.species))[:-1]
    gains = np.asarray(cycle.phase_response.select(orbit.species))
    columns = {
        "lowest": values.min(axis=0),
        "mean": values.mean(axis=0),
        "highest": values.max(axis=0),
        "least gain": gains.min(axis=0),
        "most gain": gains.max(axis=0),
    }
    return tables.statistics(None, {k: Named(orbit.species, x) for k, x in columns.items()})


def _simulate(net: Network, orbit: Solution, key: PRNGKeyArray, n: int | None) -> Oscillation:
    assert orbit.ts is not None
    kinetics, span = kinetics_of(net), _TURNS * float(orbit.ts[-1])
    counts = np.asarray(orbit.counts().values.select(orbit.species))[:-1]
    if n is None:
        levels = counts @ np.equal.outer(orbit.species, net.species) / kinetics.volume
        rates = jax.vmap(lambda x: kinetics.rates(State.initial(x)))(levels)
        firings = span * float(kinetics.volume * rates.sum(axis=1).mean())
        effort = firings * max(1.0, len(net.structure.reactions) / 16)
        n = int(np.clip(parts.FIRINGS / effort, _FEWEST_RUNS, parts.RUNS))
        parts.require_affordable(n * effort, firings)
    names = [orbit.species[i] for i in _clearest(counts)]
    ts = np.linspace(0, span, _TURNS * _OUTPUTS_A_TURN + 1)
    return _most_regular(simulate(net, ts, key=key, n=n, keep=names), names)


def _clearest(counts: np.ndarray) -> np.ndarray:
    """Of the species that rise least often in a turn, those that swing most for their numbers."""
    mean = counts.mean(axis=0)
    above = counts > mean
    rises = np.sum(above & ~np.roll(above, 1, axis=0), axis=0)
    order = np.argsort(-counts.var(axis=0) / (mean + 1))
    return order[rises[order] == rises[rises > 0].min()][:_WATCHED]


def _most_regular(runs: Ensemble, names: list[str]) -> Oscillation:
    """A species that skips a turn now and then would overstate the noise."""
    found, failures = [], []
    for name in names:
        try:
            found.append(runs.oscillation(name))
        except SolveError as error:
            failures.append(error)
    if not found:
        raise failures[0]
    return min(found, key=lambda turns: float(turns.period_cv + turns.stderr.period_cv))
