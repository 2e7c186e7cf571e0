"""The Gaussian result that the LNA and all its reductions return."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from mesokin.deterministic.steady.multistability import (
    describe_states,
    is_linear,
    other_stable_levels,
)
from mesokin.errors import ModelError, listing
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named
from mesokin.network.state import UNCHANGED, Regime
from mesokin.network.structure import Structure
from mesokin.network.text.syntax import is_hidden
from mesokin.noise import paths
from mesokin.noise.accuracy.correct import correct
from mesokin.noise.accuracy.corrected import Corrected
from mesokin.noise.delayed.spectrum import DelayedProcess
from mesokin.noise.draws import curved_draws
from mesokin.noise.frequencies import Spectra
from mesokin.noise.pooled import Pooled
from mesokin.noise.reduction import Linearisation, Reduction
from mesokin.noise.slow_scale.timescales import Separation, separation
from mesokin.noise.spectrum import Process
from mesokin.numerics.tracing import concrete
from mesokin.process.arguments import as_count, as_key, as_times
from mesokin.process.quadrature import Quadrature
from mesokin.process.stages import shown, stages_in
from mesokin.process.starts import Equilibrated, rescaled
from mesokin.results import plots, tables
from mesokin.results.batch import over_members
from mesokin.results.ensemble import Ensemble
from mesokin.results.moments import Moments
from mesokin.results.readouts import Readouts
from mesokin.results.result import Result
from mesokin.results.solution import accumulation_note
from mesokin.results.sources import Sources
from mesokin.results.units import Units, aligned, scaled

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MOST_CORRECTED = 150
# Up to this many species, looking for other stable states is quick enough to do when printing.
_MOST_SEARCHED = 50


class Noise(Result, Moments, Spectra):
    """Gaussian fluctuations about the rate equations, stationary or along a time course.

    `mean`, `variance`, `sd`, `fano` and `cv` are indexed by name. The matrices follow the order of
    `species`. Along a time course everything gains a first axis of times.

    Attributes:
        ts: The output times, or None if stationary.
    """

    ts: Float[Array, " times"] | None
    units: Units
    status: Int[Array, ""]
    _mean: Named
    _variance: Named
    _covariance: Float[Array, "*times slow slow"]
    _local: Linearisation
    _volume: Float[Array, ""]
    _dynamics: Process | DelayedProcess | paths.Dynamics | Pooled
    _steady: tuple[Kinetics, Float[Array, " species"]] | None
    _reduction: Reduction = eqx.field(static=True)
    # It holds the network and the options, since it solves again.
    _sources: Callable[["Noise", str], Sources] | None = None

    @property
    def mean(self) -> Named:
        """The mean of each species, fast ones included, and of each formula."""
        return self._mean

    @property
    def variance(self) -> Named:
        """The variance of each slow species, and of each formula in them."""
        return self._variance

    @property
    def regime(self) -> Regime:
        """The parameters that events assign, at each time: what a `State` needs of them."""
        dynamics = self._dynamics
        if isinstance(dynamics, paths.Dynamics | Pooled) and dynamics.parameters is not None:
            return Regime(dynamics.parameters)
        if self.ts is not None and not all(map(is_hidden, self._reduction.structure.assigned)):
            self._require_alike("one value of each parameter")
        return UNCHANGED

    @property
    def quadrature(self) -> Quadrature | None:
        """The nodes for the values with a `~`. Pass them as `quadrature=` under `jit` or `vmap`."""
        return self._dynamics.quadrature if isinstance(self._dynamics, Pooled) else None

    @property
    def stages(self) -> tuple[int, ...]:
        """Those of each gamma delay, and then cycle. Pass them as `stages=` under `jit`."""
        cycle = self._dynamics.stages if isinstance(self._dynamics, Pooled) else ()
        return (*stages_in(self._reduction.structure), *cycle)

    def _require_alike(self, what: str) -> None:
        if isinstance(self._dynamics, Pooled):
            remedy = "give each `~` one value with net.set, or simulate"
            raise ModelError(
                f"{self._dynamics.cells} do not share {what}, since each has equations of its "
                f"own: {'simulate them' if self._reduction.structure.division else remedy}"
            )

    def _require_no_memory(self, what: str) -> None:
        if isinstance(self._dynamics, DelayedProcess):
            raise ModelError(
                f"{what} cannot be had with these delays, since the past matters: draw each from "
                "a gamma whose CV is 1 / sqrt(n), which makes it n stages, or simulate"
            )

    @property
    def _has_delays(self) -> bool:
        return self._reduction.has_stages or bool(self._reduction.structure.steps)

    def _equations(self, what: str) -> Linearisation:
        self._require_alike(what)
        if self._has_delays:
            raise ModelError(
                f"with a delay the species alone do not have {what}, since the steps under way "
                "matter too: write its stages as reactions"
            )
        return self._local

    @property
    def method(self) -> str:
        return self._reduction.method

    @property
    def species(self) -> tuple[str, ...]:
        """The rows and columns of the matrices: the slow species."""
        return self._reduction.shown_slow

    @property
    def fast(self) -> tuple[str, ...]:
        """The fast species. Pass them back as `fast=` under `jit` or `vmap`."""
        return self._reduction.shown_fast

    @property
    def accumulating(self) -> tuple[str, ...]:
        """The species that a stationary result leaves out because they only accumulate."""
        kept = set(self._reduction.species)
        return tuple(shown(name) for name in self._reduction.structure.species if name not in kept)

    @property
    def _per_level(self) -> Float[Array, "*times slow 1"]:
        """The result's units per level, as a column."""
        molecules = self.units.molecules
        per_level = molecules.like(self._volume[..., None] / molecules.array)
        return aligned(per_level, self.species, self._mean.array.ndim)[..., None]

    @property
    def covariance(self) -> Float[Array, "*times slow slow"]:
        """C, the covariance matrix."""
        return self._covariance * self._per_level * self._per_level.mT

    def cov(self, first: str, second: str) -> Array:
        """The covariance of two species."""
        order = Named(self.species, self._covariance, self._variance.absent)
        return self.covariance[..., order.position(first), order.position(second)]

    @property
    def jacobian(self) -> Float[Array, "*times slow slow"]:
        """J, with C' = J C + C Jᵀ + D / volume. Each conservation law makes it singular."""
        return self._equations("a Jacobian").jacobian * self._per_level / self._per_level.mT

    @property
    def diffusion(self) -> Float[Array, "*times slow slow"]:
        """D = S F Sᵀ, with S the effective stoichiometry and F the rates; more with bursts."""
        return (
            self._equations("a diffusion matrix").diffusion * self._per_level * self._per_level.mT
        )

    @property
    def effective_stoichiometry(self) -> Float[Array, "*times slow reactions"]:
        """The lasting change in molecules of each slow species when each reaction fires."""
        return self._equations("an effective stoichiometry").jumps

    @property
    def separation(self) -> Separation:
        """Both measures of timescale separation; along a time course, the worst of each.

        Where cells differ in their values or ages, they are those of a typical one. They need
        eigenvalues, so they cannot be read under `jit` or `vmap`.
        """
        self._require_no_memory("a separation of timescales")
        local = concrete(self._local)
        if local is None:
            raise ModelError("separation needs eigenvalues: read it outside jit and vmap")
        self._require_single()
        drift = local.jacobian
        if isinstance(self._dynamics, Process):
            # Without the conservation laws, whose zeros would blur the smallest eigenvalues.
            drift = concrete(self._dynamics.drift)
        return separation(*map(np.asarray, (drift, local.fast_jacobian, local.storage)))

    @property
    def relaxation_time(self) -> float:
        """The time in which the slowest fluctuation decays by a factor e. It needs eigenvalues."""
        self._require_single()
        drift = concrete(self._process("a relaxation time").drift)
        if drift is None:
            raise ModelError("relaxation_time needs eigenvalues: read it outside jit and vmap")
        return float(1 / np.abs(np.linalg.eigvals(np.asarray(drift)).real).min(initial=np.inf))

    @property
    def stable_states(self) -> int:
        """How many stable states the network has, this one included. It needs concrete values."""
        return 1 + len(self._other_states()[2])

    def _other_states(self) -> tuple[Kinetics, np.ndarray, np.ndarray]:
        self._stationary("other stable states")
        self._require_single()
        if (steady := concrete(self._steady)) is None:
            raise ModelError("stable_states needs a search: read it outside jit and vmap")
        kinetics, levels = steady[0], np.asarray(steady[1])
        return kinetics, levels, other_stable_levels(kinetics, levels)

    @property
    def firing_rate(self) -> Array:
        """The reactions that fire per time, which sets the cost of exact simulation."""
        rates = self._local.rates.sum(axis=-1)
        return rates * (self._volume if self.ts is None else self._volume[..., None])

    def _stationary(self, what: str) -> Process | DelayedProcess:
        self._require_alike(what)
        if not isinstance(self._dynamics, Process | DelayedProcess):
            raise ModelError(f"only stationary noise has {what}: call the method without ts")
        return self._dynamics

    def _process(self, what: str) -> Process:
        self._require_no_memory(what)
        process = self._stationary(what)
        assert isinstance(process, Process)
        return process

    def _over_members(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` of the process, mapped over the members if this result came out of `vmap`."""
        return functools.reduce(lambda f, _: jax.vmap(f), range(self.status.ndim), function)

    def sources(self, name: str) -> Sources:
        """The variance of a species or formula, split into parts that add up to it.

        There is one for each reaction, drawn delay, event that draws, and value with a `~`, and
        one each for `"division"` and for the spread of the `"start"`.
        """
        if self._sources is None:
            raise ModelError("only what lna and its reductions return has sources")
        result = self._over_members(lambda noise: noise._sources(noise, name))(self)
        return result if self.status.ndim else Sources.checked(result)

    def corrected(self) -> Corrected:
        """The stationary LNA to the next order in 1 / volume, with the LNA's estimated errors."""
        if isinstance(self._dynamics, Pooled):
            raise ModelError(
                f"the next order is not known for {self._dynamics.cells}: compare the LNA with "
                "stationary or master_equation"
            )
        rank = self._process("next-order corrections").drift.shape[-1]
        if self.fast:
            raise ModelError("the corrections belong to the full LNA: use lna(net).corrected()")
        if rank > _MOST_CORRECTED:
            raise ModelError(
                f"the corrections take at most {_MOST_CORRECTED} independent species, since their "
                f"cost grows as the fourth power, and this network has {rank}"
            )
        result = self._over_members(correct)(self)
        return result if self.status.ndim else result.checked()

    def sample(self, ts: ArrayLike | None = None, *, key: PRNGKeyArray, n: int = 1) -> Ensemble:
        """Paths of the linear Langevin equation, in exact steps whose cost ignores the volume.

        Stationary paths start from the stationary distribution and need `ts`. A time course is
        sampled at its own times.
        """
        self._require_single()
        self._require_alike("one Langevin equation")
        self._require_no_memory("Langevin paths")
        for event in curved_draws(self._reduction.structure):
            raise ModelError(f"the noise of `{event}` differs from path to path: use simulate")
        if (ts is None) == (self.ts is None):
            raise ModelError("stationary noise needs ts to sample at; a time course has its own")
        times = as_times(self.ts if ts is None else ts)  # pyright: ignore[reportArgumentType]
        mean = self._mean.select(self._variance.names).array
        values = mean + paths.fluctuations(self._dynamics, times, as_key(key), as_count(n))
        named, title = self._variance.like(values), f"{self.method} Langevin paths"
        readouts = Readouts(self._reduction.structure, {"t": times}, self.regime.parameters)
        firings = jnp.zeros(n, int)
        return Ensemble(times, firings, readouts, self.units, self.status, named, None, title)

    def as_start(self) -> tuple[Named, Float[Array, "species species"], Units]:
        if self.ts is not None:
            return super().as_start()
        if isinstance(self._dynamics, Pooled) or self._has_delays:
            raise ModelError(
                "these cells rest with ages, steps under way or values of their own, which this "
                "start cannot carry over: start at the initial values, and let the cells settle "
                "before the stimulus"
            )
        species = self._reduction.species
        embed = jnp.array([[a == b for b in self.species] for a in species], float)
        return self._mean.select(species), embed @ self.covariance @ embed.T, self.units

    def in_stages_of(self, structure: Structure) -> Equilibrated | None:
        """As a start with its steps under way, if it has any and `structure` the same stages."""
        reduction, process = self._reduction, self._dynamics
        hidden = [list(filter(is_hidden, x.species)) for x in (structure, reduction.structure)]
        if not (isinstance(process, Process) and hidden[0] and hidden[0] == hidden[1]):
            return None
        assert self._steady is not None
        (kinetics, levels), names = self._steady, reduction.species
        places = np.array([reduction.structure.index[name] for name in names])
        link = (reduction.slow.coordinates_at(levels).link)[places]
        scale = Units.of(kinetics, names).concentration.array / kinetics.relative_volumes[places]
        moments = levels[places], link @ process.covariance @ link.T
        return Equilibrated(names, rescaled(moments, scale), None)

    def _rescaled(self, factors: Named) -> Self:
        dynamics = self._dynamics
        if not isinstance(dynamics, Pooled):
            column = aligned(factors, self._variance.names, dynamics.readout.ndim - 1)[..., None]
            dynamics = dynamics._replace(readout=dynamics.readout * column)
        return dataclasses.replace(
            self,
            units=self.units.after(factors),
            _mean=scaled(self._mean, factors),
            _variance=scaled(self._variance, factors, 2),
            _dynamics=dynamics,
        )

    def _title(self) -> str:
        cells = f", of {self._dynamics.cells}" if isinstance(self._dynamics, Pooled) else ""
        return f"{self.method}, {'stationary' if self.ts is None else 'along a time course'}{cells}"

    def _table(self) -> "pd.DataFrame":
        mean = self._mean.select(self._variance.names)
        columns = {"mean": mean, "variance": self._variance, "fano": self.fano, "cv": self.cv}
        return tables.statistics(self.ts, columns)

    def _notes(self) -> list[str]:
        notes = accumulation_note(self.accumulating)
        if self.fast:
            eps1, eps2 = self.separation
            notes.append(f"Fast: {listing(self.fast)} (ε1 = {eps1:.2g}, ε2 = {eps2:.2g})")
        return notes + self.stable_states_note()

    def stable_states_note(self) -> list[str]:
        """A sentence that says if this steady state is one of several, or none."""
        if self.ts is not None or is_linear(self._reduction.structure):
            return []
        if isinstance(self._dynamics, Pooled):
            return []
        if len(self._reduction.species) > _MOST_SEARCHED:
            return ["This is the noise about one stable state: steady_states looks for others"]
        kinetics, own, others = self._other_states()
        if not len(others):
            return []
        where = describe_states(kinetics, np.vstack([own, others]))
        return [
            f"This is the noise about the first of {1 + len(others)} stable states, {where}. "
            "For cells that switch between them, use stationary or master_equation"
        ]

    @over_members
    def plot(self, names: plots.Names = None, *, ax: "Axes | None" = None, **style: Any) -> "Axes":
        """Draw bars of the Fano factors, or the mean along time with a band of ± one sd."""
        names = plots.chosen(names, self._variance.names)
        if self.ts is None:
            return plots.bars(self.fano.select(names), ax, f"Fano factor ({self.method})", style)
        return plots.mean_and_sd(self.ts, self._mean.select(names), self.sd, ax, style)
