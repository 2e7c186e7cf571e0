"""The noise of one network by every method, side by side."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
from jaxtyping import PRNGKeyArray

from mesokin.deterministic.steady.multistability import is_linear, stable_levels
from mesokin.deterministic.steady.state import require_stationary, steady_levels
from mesokin.errors import MesokinError, SolveError, TooLargeError, listing
from mesokin.longrun.exact import ExactStationary, solve_if_cheap
from mesokin.longrun.excursions import whole_counts, with_fixed_parameters
from mesokin.longrun.stationary import settled
from mesokin.longrun.timing import stationary_timing
from mesokin.master.result import Distribution
from mesokin.network.network import Network, kinetics_of
from mesokin.noise.accuracy.corrected import LARGE_ERROR, Corrected, percent
from mesokin.noise.linear import hlna, lna, sslna
from mesokin.noise.pooled import DIVIDING
from mesokin.noise.result import Noise
from mesokin.noise.sensitivity import sensitivity
from mesokin.process import features
from mesokin.process.arguments import Sampling, as_key, as_sampling
from mesokin.process.status import Status
from mesokin.report.oscillator import OscillatorReport, oscillator_report
from mesokin.report.parts import (
    FIRINGS,
    RUNS,
    attempted,
    cell,
    largest_sensitivities,
    largest_shares,
    require_affordable,
)
from mesokin.results import plots
from mesokin.results.sensitivity import Sensitivity
from mesokin.results.solution import accumulation_note
from mesokin.results.sources import Sources
from mesokin.results.stationary import Stationary, Timing

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_EXPLAINED_SPECIES = 5
# Where the LNA is exact, the master equation gets this share of its usual effort.
_EFFORT_IF_LINEAR = 0.1
_ERRORS = {"mean_error": "mean", "variance_error": "variance"}


@dataclasses.dataclass(frozen=True, repr=False)
class NoiseReport:
    """Stationary noise by each method that applies, and what controls it. Print it or plot it.

    Attributes:
        results: The result of each method, under "LNA", "ssLNA", "hLNA", "simulation" and
            "master equation".
        corrected: The LNA to the next order, which estimates its error.
        sensitivities: Of the LNA's Fano factor, for the noisiest species.
        notes: Why a method is missing, and any doubts about those present.
        sources: Of the LNA's variance, for the same species.
    """

    results: dict[str, Noise | Stationary | Distribution]
    corrected: Corrected | None
    sensitivities: dict[str, Sensitivity]
    notes: list[str]
    sources: dict[str, Sources]

    @property
    def species(self) -> tuple[str, ...]:
        return self.results["LNA"].species

    @property
    def verdict(self) -> str:
        """Which column to believe if they disagree, and otherwise an empty text."""
        best = next(k for k in ("master equation", "simulation", "LNA") if k in self.results)
        faults = [self._fault(method, best) for method in self.results if method != best]
        lines = [f"  {fault}" for fault in faults if fault]
        several = cast(Noise, self.results["LNA"]).stable_states_note()
        doubts = several or ([] if self.corrected is None else self.corrected.doubts())
        if best == "LNA" and doubts:
            return "\n".join(
                ["Do not rely on these columns: no exact method checks them.", *doubts]
            )
        if not lines:
            return "\n".join(several)
        return "\n".join(
            [
                f"The columns disagree: believe the {best}.",
                *lines,
                *several,
                *self._extinction(best),
            ]
        )

    def _extinction(self, best: str) -> list[str]:
        exact, steady = self.results[best], self.results["LNA"]
        gone = [k for k in self.species if best == "master equation" and exact[k] == 0 < steady[k]]
        note = "That is in the end, however long it takes: the other columns are before"
        return [f"{note} {listing(gone)} dies out"] if gone else []

    def _fault(self, method: str, best: str) -> str | None:
        """A method's largest miss, if it is large and more than chance."""
        result, truth, misses = self.results[method], self.results[best], []
        sampled = [x.stderr for x in (result, truth) if isinstance(x, Stationary)]
        for statistic in ("mean", "variance"):
            values, right = getattr(result, statistic), getattr(truth, statistic)
            for name in (k for k in self.species if k in result.variance):
                gap, size = abs(values[name] - right[name]), abs(right[name])
                chance = sum(4 * getattr(errors, statistic)[name] for errors in sampled)
                # Rounding leaves a species that never changes a variance of about zero.
                if gap > LARGE_ERROR * size + 1e-12 * abs(truth.mean[name]) ** 2 and gap > chance:
                    text = f"the {statistic} of {name} as {values[name]:.4g}, not {right[name]:.4g}"
                    misses.append((float(gap / (size + abs(values[name]))), text))
        return f"The {method} gives {max(misses)[1]}." if misses else None

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each species, and a column for each statistic and method."""
        import pandas as pd

        tables = {method: result.to_dataframe() for method, result in self.results.items()}
        if self.corrected is not None:
            tables["LNA"] = tables["LNA"].join(self.corrected.to_dataframe()[list(_ERRORS)])
        return pd.concat(tables, axis=1).swaplevel(axis=1).loc[list(self.species)]

    def _cells(self, statistic: str) -> str:
        import pandas as pd

        columns = {}
        for method, result in self.results.items():
            if statistic == "mean" and method in ("ssLNA", "hLNA"):
                continue  # they share the LNA's mean
            values = getattr(result, statistic)
            errors = getattr(result.stderr, statistic) if isinstance(result, Stationary) else None
            columns["steady state" if (statistic, method) == ("mean", "LNA") else method] = [
                cell(values[name], None if errors is None else errors[name])
                if name in values
                else "fast"
                for name in self.species
            ]
        return pd.DataFrame(columns, index=pd.Index(self.species)).to_string(col_space=12)

    def __repr__(self) -> str:
        titles = {"mean": "Mean", "variance": "Variance", "fano": "Fano factor", "cv": "CV"}
        sections = [f"{title}\n{self._cells(statistic)}" for statistic, title in titles.items()]
        if self.corrected is not None:
            errors = self.corrected.to_dataframe().loc[list(self.species), list(_ERRORS)]
            table = errors.rename(columns=_ERRORS).to_string(col_space=12, float_format=percent)
            sections.append(f"Estimated error of the LNA\n{table}")
        sections += [largest_shares("Largest sources of the variance (LNA)", self.sources)]
        title = "Largest sensitivities, d ln Fano / d ln k (LNA)"
        sections += [largest_sensitivities(title, self.sensitivities)]
        return "\n\n".join(filter(None, [self.verdict, *sections, "\n".join(self.notes)]))

    def plot(self) -> "Figure":
        """Draw the Fano factors by method, and the sensitivities of the noisiest species."""
        import matplotlib.pyplot as plt

        fano = self.results["LNA"].fano
        names = sorted((k for k in self.species if fano[k] > 0), key=lambda k: -float(fano[k]))[:15]
        figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
        for place, (method, result) in enumerate(self.results.items()):
            rows = [i for i, name in enumerate(names) if name in result.fano]
            shown = [names[i] for i in rows]
            errors = result.stderr.fano.select(shown) if isinstance(result, Stationary) else None
            left.errorbar(
                np.asarray(result.fano.select(shown)),
                np.array(rows) + 0.15 * (place - (len(self.results) - 1) / 2),
                xerr=None if errors is None else np.asarray(errors),
                fmt="o",
                color=plots.METHOD_COLOURS[method],
                label=method,
            )
        left.set_yticks(range(len(names)), names)
        left.set(xscale="log", xlabel="Fano factor (1 for Poisson)", ylim=(len(names) - 0.5, -0.5))
        left.axvline(1, color="grey", lw=0.8)
        for row in range(1, len(names), 2):
            left.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
        left.legend(frameon=False)
        for name, result in list(self.sensitivities.items())[:1]:
            result.plot(ax=right, color=plots.METHOD_COLOURS["LNA"])
            right.set_xlabel(f"d ln Fano({name}) / d ln k, by the LNA")
        return figure


def noise_report(
    net: Network,
    *,
    key: PRNGKeyArray,
    fast: Sequence[str] | None = None,
    n: int | None = None,
    sampling: Sampling | None = None,
) -> NoiseReport | OscillatorReport:
    """Stationary noise by the LNA, ssLNA, hLNA, simulation and, if cheap, the master equation.

    An oscillator has none, and gets its period and the noise in that instead.

    Args:
        net: The network.
        key: A JAX random key.
        fast: The fast species. By default they are chosen, if there are any.
        n: The runs to simulate, or 0 for none. By default, what takes seconds.
        sampling: Which cells, if they divide: "lineage" or "population".
    """
    about, moved = _near_a_stable_state(net)
    cells = as_sampling(sampling, net.structure, at_rest=True)
    try:
        full = lna(about, sampling=sampling)
    except SolveError as error:
        if error.cause not in (Status.NO_REST.cause, Status.UNSTABLE.cause):
            raise
        return oscillator_report(net, key, n, error)
    results: dict[str, Noise | Stationary | Distribution] = {"LNA": full}
    notes = accumulation_note(full.accumulating)
    if net.structure.division:
        notes.append(f"These are {DIVIDING[cells]}, of all ages")
    if moved:
        notes.append(
            "The initial values lead to an unstable state, so the LNA is about a stable one"
        )

    attempt = functools.partial(attempted, notes)
    if corrected := attempt("estimate of the LNA's error", full.corrected, MesokinError):
        notes.extend(corrected.doubts())
    # Fast species that the user misnamed are an error, and a network that has none is not.
    tolerated = SolveError if fast else MesokinError
    if reduced := attempt(
        "ssLNA or hLNA", lambda: sslna(about, fast=fast, sampling=sampling), tolerated
    ):
        eps1, eps2 = reduced.separation
        notes.append(f"Fast: {listing(reduced.fast, 30)} (ε1 = {eps1:.2g}, ε2 = {eps2:.2g})")
        results["ssLNA"] = reduced
        if shortcut := attempt(
            "hLNA", lambda: hlna(about, fast=reduced.fast, sampling=sampling), MesokinError
        ):
            results["hLNA"] = shortcut
    simulated = n != 0 and attempt(
        "simulation", lambda: _simulate(net, full, key, n, cells), MesokinError
    )
    if isinstance(simulated, ExactStationary):
        notes.append(f"No simulation: {simulated.reason}")
        results["master equation"] = simulated.exact
    else:
        if simulated:
            results["simulation"], firings = simulated, int(simulated.runs.firings.sum())
            notes.append(f"Simulated: {simulated.runs.n} runs, {firings:.2g} firings")
        if exact := attempt("master equation", lambda: _solve(net, cells), MesokinError):
            results["master equation"] = exact

    noisy = [name for name in full.species if full.fano[name] > 0]
    noisiest = sorted(noisy, key=lambda name: -float(full.fano[name]))[:_EXPLAINED_SPECIES]
    sensitivities = {
        k: sensitivity(lambda net, k=k: lna(net, sampling=sampling).fano[k], about)
        for k in noisiest
    }
    sources = attempt("sources", lambda: {name: full.sources(name) for name in noisiest})
    sensitivities = sensitivities if len(net.parameters) else {}
    return NoiseReport(results, corrected, sensitivities, notes, sources or {})


def _near_a_stable_state(net: Network) -> tuple[Network, bool]:
    """The network, started elsewhere if it flows to an unstable state, as a symmetric one may."""
    require_stationary(net, features.STATIONARY_LINEAR_NOISE)
    if net.structure.division or net.structure.varied or net.structure.steps:
        return net, False
    if steady_levels(net)[1] != Status.UNSTABLE or not len(states := stable_levels(net)):
        return net, False
    values = whole_counts(net, states[0]) / np.asarray(kinetics_of(net).molecules_per_unit)
    return with_fixed_parameters(net).set(dict(zip(net.species, values, strict=True))), True


def _solve(net: Network, sampling: Sampling) -> Distribution:
    try:
        return solve_if_cheap(net, _EFFORT_IF_LINEAR if is_linear(net.structure) else 1.0, sampling)
    except TooLargeError:
        raise TooLargeError("it has too many states to solve in seconds") from None


def _simulate(
    net: Network, full: Noise, key: PRNGKeyArray, n: int | None, sampling: Sampling
) -> Stationary:
    burn_in, duration = stationary_timing(net)
    if n is None:
        # Spend a fixed effort: sample for longer where firings are cheap, and briefly where not.
        rate = float(full.firing_rate) * max(1.0, len(net.structure.reactions) / 16) + 1e-300
        n, duration = (
            RUNS,
            float(np.clip(FIRINGS / (RUNS * rate) - burn_in, duration / 8, 4 * duration)),
        )
        require_affordable(n * rate * (burn_in + duration), full.firing_rate * (burn_in + duration))
    return settled(net, as_key(key), n, Timing(burn_in, duration), None, 1, sampling)
