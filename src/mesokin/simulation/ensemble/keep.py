"""What is kept of each chunk of runs: the paths, or statistics of a fixed size."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from mesokin.errors import ModelError, unknown_name
from mesokin.network.expression import names_in
from mesokin.network.kinetics import Kinetics
from mesokin.network.named import Named, as_names
from mesokin.network.stacking import stack_values
from mesokin.network.state import Regime, State
from mesokin.network.structure import Structure
from mesokin.numerics.lattice import quotient
from mesokin.results.summary import PowerSums, power_sums
from mesokin.simulation.engine.block import BlockPlan, FinishedChunk
from mesokin.simulation.ensemble.problem import Runs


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
    """`keep=`, checked against a network; and the names that `vary=` makes differ between runs."""

    names: tuple[str, ...]
    streamed: Streamed | None = None
    varied: frozenset[str] = frozenset()


class Paths(NamedTuple):
    """The kept values of some runs, and their parameters as in `Readouts`."""

    values: Float[Array, "runs times names"]
    parameters: dict[str, Float[Array, "runs #times"]]
    log_weight: Float[Array, "runs times"] | None
    firings: Int[Array, " runs"]


def checked_keep(structure: Structure, keep: Keep, vary: Iterable[str]) -> Kept:
    streamed = keep if isinstance(keep, Streamed) else None
    names = keep.names if isinstance(keep, Streamed) else keep
    names = structure.outputs if names is None else tuple(dict.fromkeys(as_names(names)))
    known = dict.fromkeys((*structure.outputs, *structure.constants))
    for name in (*names, *dict(streamed.histograms if streamed else ())):
        if name not in known:
            raise unknown_name(name, known)
    if not names:
        raise ModelError("keep names nothing: leave it out to keep every species")
    varied, definitions = set(vary), {**structure.derived, **structure.formulas}
    for name in structure.evaluation_order:
        if not varied.isdisjoint(names_in(definitions[name])):
            varied.add(name)
    return Kept(names, streamed, frozenset(varied - {*structure.outputs}))


def recorded_species(structure: Structure, kept: Kept) -> tuple[int, ...]:
    """The species from which the kept names can be computed."""
    read = structure.reads(kept.names)
    return tuple(i for i, name in enumerate(structure.species) if name in read)


def condense(plan: BlockPlan, kept: Kept, runs: Runs, finished: FinishedChunk) -> Paths | PowerSums:
    """The part of a finished chunk that is kept, in model units."""
    structure, ts = plan.layout.structure, runs.chunk.ts
    recorded = [structure.species[i] for i in plan.recorded]

    def read(kinetics: Kinetics, counts: Array, parameters: Array, t: Array) -> Array:
        sizes = kinetics.molecules_per_unit[np.array(plan.recorded, int)]
        species = Named(recorded, quotient(counts, sizes))
        if tuple(recorded) == kept.names:
            return species.array
        scope = kinetics.scope(State(t, species, Regime(Named(structure.assigned, parameters))))
        return stack_values(kept.names, scope.with_known(species))

    along_time = jax.vmap(read, (None, 0, 0, 0))
    along_runs = jax.vmap(along_time, (0 if runs.chunk.model.varied else None, 0, 0, None))
    values = along_runs(runs.kinetics, finished.counts, finished.parameters, ts)
    log_weight = finished.log_weight + runs.log_density[:, None]
    if kept.streamed is None:
        varied = [name for name in structure.constants if name in kept.varied]
        parameters = {name: runs.kinetics.constants[name][:, None] for name in varied}
        if "volume" in kept.varied:
            parameters["volume"] = runs.kinetics.volume[:, None]
        parameters |= Named(structure.assigned, finished.parameters)
        return Paths(values, parameters, log_weight, finished.firings)
    counted = jnp.arange(plan.capacity) < runs.chunk.size
    histograms = {name: np.array(edges) for name, edges in kept.streamed.histograms}
    return power_sums(Named(kept.names, values), log_weight, finished.firings, counted, histograms)
