"""What is kept of each chunk of runs: the paths, or statistics of a fixed size."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from mesokin.errors import ModelError, unknown_name
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named, as_names
from mesokin.network.stacking import stack_values
from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure, undiluted
from mesokin.network.text.syntax import is_hidden
from mesokin.numerics.lattice import quotient
from mesokin.numerics.sparse import take
from mesokin.process.population import reached_from
from mesokin.results.readouts import Readouts
from mesokin.results.summary import PowerSums, population_sums, power_sums
from mesokin.results.units import FIELDS, Units
from mesokin.simulation.engine.block import FinishedChunk
from mesokin.simulation.engine.plan import BlockPlan
from mesokin.simulation.ensemble.problem import EnsembleProblem, Runs
from mesokin.simulation.ensemble.weights import log_weights


@dataclasses.dataclass(frozen=True, init=False)
class Streamed:
    """For `keep=`: keep moments and histograms only, so that memory does not grow with n.

    ```python
    Streamed(["M", "P"], histograms={"P": np.arange(-0.5, 200)})
    ```

    Args:
        names: The species and formulas to keep moments of. By default, all.
        histograms: Bin edges, in model units, for some of them.
    """

    names: tuple[str, ...] | None
    histograms: tuple[tuple[str, tuple[float, ...]], ...]

    def __init__(
        self,
        names: Iterable[str] | str | None = None,
        histograms: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        bins = {name: np.asarray(edges, float) for name, edges in (histograms or {}).items()}
        for name, edges in bins.items():
            if edges.ndim != 1 or edges.size < 2 or not np.all(np.diff(edges) > 0):
                raise ModelError(f"the histogram of {name} needs two or more increasing bin edges")
        names = None if names is None else tuple(dict.fromkeys((*as_names(names), *bins)))
        object.__setattr__(self, "names", names)
        object.__setattr__(self, "histograms", tuple((k, tuple(v)) for k, v in bins.items()))


Keep = Iterable[str] | str | Streamed | None


class Kept(NamedTuple):
    """`keep=`, checked against a network.

    Attributes:
        varied: The parameters that differ between runs.
        population: Whether each run is weighted by the cells that it stands for.
        at_rest: Whether gradients are wanted of averages over evenly spaced times at rest.
    """

    names: tuple[str, ...]
    streamed: Streamed | None = None
    varied: frozenset[str] = frozenset()
    population: bool = False
    at_rest: bool = False


class Paths(NamedTuple):
    """The kept values of some runs, and their parameters as in `Readouts`."""

    values: Float[Array, "runs times names"]
    parameters: dict[str, Float[Array, "runs #times"]]
    log_weight: Float[Array, "runs times"] | None
    firings: Int[Array, " runs"]


def checked_keep(structure: Structure, keep: Keep, vary: Iterable[str]) -> Kept:
    if keep is None or isinstance(keep, Streamed):
        return _checked_keep(structure, keep and keep.names, keep, tuple(vary))
    return _checked_keep(structure, tuple(dict.fromkeys(as_names(keep))), None, tuple(vary))


@functools.lru_cache(maxsize=128)
def _checked_keep(
    structure: Structure,
    names: tuple[str, ...] | None,
    streamed: Streamed | None,
    vary: tuple[str, ...],
) -> Kept:
    names = structure.outputs if names is None else names
    known = {k: None for k in (*structure.outputs, *structure.constants) if not is_hidden(k)}
    for name in (*names, *dict(streamed.histograms if streamed else ())):
        if name not in known:
            raise unknown_name(name, known)
    if not names:
        raise ModelError("keep names nothing: leave it out to keep every species")
    return Kept(names, streamed, frozenset(reached_from(structure, vary) - {*structure.outputs}))


@functools.lru_cache(maxsize=128)
def recorded_species(structure: Structure, kept: Kept) -> tuple[int, ...]:
    """The species from which the kept names can be computed."""
    read = structure.reads(kept.names)
    return tuple(i for i, name in enumerate(structure.species) if name in read)


@functools.lru_cache(maxsize=128)
def are_recorded(structure: Structure, kept: Kept) -> bool:
    """Whether the kept names are just the recorded species."""
    recorded = tuple(structure.species[i] for i in recorded_species(structure, kept))
    return recorded == kept.names and not structure.dilution


def read(
    recorded: tuple[int, ...],
    kept: Kept,
    kinetics: Kinetics,
    counts: Float[Array, " recorded"],
    parameters: Float[Array, " assigned"],
    t: Float[Array, ""],
) -> Float[Array, " names"]:
    """The kept values of one record, in model units."""
    structure, sizes = kinetics.structure, take(kinetics.molecules_per_unit, recorded)
    names = [structure.species[i] for i in recorded]
    names = [undiluted(name) if name in structure.dilution else name for name in names]
    species = Named(names, quotient(counts, sizes))
    regime = Regime(Named(structure.assigned, parameters))
    return stack_values(kept.names, kinetics.scope(State(t, species, regime)))


def condense(plan: BlockPlan, kept: Kept, runs: Runs, finished: FinishedChunk) -> Paths | PowerSums:
    """The part of a finished chunk that is kept."""
    along_time = jax.vmap(functools.partial(read, plan.recorded, kept), (None, 0, 0, 0))
    own = 0 if runs.chunk.model.varied else None
    along_runs = jax.vmap(along_time, (own, 0, 0, None))
    values = along_runs(runs.kinetics, finished.counts, finished.parameters, runs.chunk.ts)
    log_weight = finished.log_weight + jnp.reshape(runs.log_density, (-1, 1))
    if kept.population:
        weigh = jax.vmap(log_weights, (own, 0, None))
        log_weight += weigh(runs.kinetics, finished.parameters, runs.chunk.ts)
    if kept.streamed is None:
        parameters = finished.parameters
        return paths_of(kept, runs.kinetics, values, parameters, log_weight, finished.firings)
    counted = jnp.arange(len(values)) < runs.chunk.size
    values = jnp.where(counted[:, None, None], values, 0.0)
    if kept.population:
        log_weight = jnp.where(counted[:, None], log_weight, -jnp.inf)
        named = Named(kept.names, values)
        return population_sums(named, log_weight, finished.firings * counted, _edges(kept))
    weights = jnp.where(counted[:, None], jnp.exp(log_weight), 0.0)
    return sums_of(kept, values, weights, finished.firings * counted)


def paths_of(
    kept: Kept, kinetics: Kinetics, values: Any, assigned: Any, log_weight: Any, firings: Any
) -> Paths:
    """With the parameters that differ between runs or along them, in NumPy or JAX."""
    structure = kinetics.structure
    varied = [name for name in structure.constants if name in kept.varied] if kept.varied else []
    parameters = {name: kinetics.constants[name][:, None] for name in varied}
    if "volume" in kept.varied:
        parameters["volume"] = kinetics.volume[:, None]
    return Paths(values, {**parameters, **Named(structure.assigned, assigned)}, log_weight, firings)


def sums_of(kept: Kept, values: Any, weights: Any, firings: Any) -> PowerSums:
    """The statistics of some runs, in NumPy or JAX."""
    return power_sums(Named(kept.names, values), weights, firings, _edges(kept))


def _edges(kept: Kept) -> dict[str, np.ndarray]:
    assert kept.streamed is not None
    return {name: np.array(edges) for name, edges in kept.streamed.histograms}


def describe(
    kept: Kept, problem: EnsembleProblem, kinetics: Kinetics | None = None
) -> tuple[Units, Readouts]:
    """What a result needs besides its values, from the network's `kinetics` if they are at hand."""
    kinetics, structure = kinetics or problem.net.kinetics(), problem.net.structure
    units = Units.of(kinetics, kept.names)
    sizes = structure.reads(["volume", *(x for k in kept.names for x in structure.unit_of(k))])
    if varied := sorted(sizes & kept.varied):
        reason = f"vary= or ~ makes {varied[0]} differ between runs, so they share no unit"
        units = units.lost(f"{reason}: keep a formula that converts, such as X * volume")
    elif resized := [name for name in structure.resized if name in kept.names]:
        parts = zip(FIELDS, *(structure.units[name] for name in resized), strict=True)
        fields = [field for field, *exprs in parts if any(map(structure.changes, exprs))]
        reason = f"the compartment of {resized[0]} changes size, which this result does not record"
        units = units.lost(f"{reason}: keep the runs and the size, or a formula", fields)
    return units, Readouts.of(kinetics, problem.ts, {})
