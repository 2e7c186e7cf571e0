"""Population averages under conditions that change with time, or at their steady state."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from mesokin.deterministic.periods import Period, Periods, follow_periods
from mesokin.deterministic.solver.stepper import DEPTH
from mesokin.errors import ModelError, unknown_name
from mesokin.inference.likelihoods.rate_equations import RateEquations, RateEquationTerm
from mesokin.inference.likelihoods.rows import DataRows, Table
from mesokin.inference.likelihoods.term import Setting
from mesokin.network.declare import as_value
from mesokin.network.draws import is_draw
from mesokin.network.expression import Call, Expr, names_in
from mesokin.network.named import Named
from mesokin.network.network import Network
from mesokin.network.scope import Scope
from mesokin.observation.data import Data
from mesokin.observation.faults import locate
from mesokin.observation.observables import Observation
from mesokin.process import features

# A search meets values at which the solver crawls, and is better off without them.
_MAX_STEPS = 20_000


class PeriodsTerm(RateEquationTerm):
    """Each individual is an experiment with periods of its own, and all share one solver.

    Attributes:
        ts: The times of each leg of the `periods`, among all of which the rows have their `places`.
        depth: Each species has its digits down to this fraction of its peak.
    """

    periods: Periods
    depth: Float[Array, ""]

    @classmethod
    def through(
        cls, periods: Any, forward: Any, net: Network, observation: Observation, rows: DataRows
    ) -> Self:
        """The checked term, for the `periods` of an `Experiment`."""
        _require_supported(net, rows)
        forward.require_fit_for(observation)
        ts = np.atleast_2d(rows.data.ts)
        own = _for_each_individual(periods, net, rows.data)
        own = [
            [x for x in each if x.start <= last]
            for each, last in zip(own, np.nanmax(ts, 1), strict=True)
        ]
        tree = Periods.of(own, settles=bool(np.isinf(ts).any()))
        return cls._of(forward, rows, tree, _depth(observation, rows))

    @classmethod
    def _of(cls, forward: Any, rows: DataRows, periods: Periods, depth: Any) -> Self:
        ts, places = periods.output_times(np.atleast_2d(rows.data.ts))
        ts, places, periods, depth = jax.device_put((ts, places.ravel(), periods, depth))
        return cls(*rows, forward, ts, False, places, None, periods, depth)

    def padded(self) -> Self:
        return self

    def densely(self, stepped: Sequence[str] = ()) -> Self:
        starts = np.asarray(self.periods.legs.start)[np.asarray(self.periods.paths)[:, 0]]
        ts = np.atleast_2d(self.data.ts)
        ends = np.max(ts, axis=1, where=np.isfinite(ts), initial=-np.inf)
        dense = self.with_times_between(starts, np.maximum(starts, ends), stepped)
        return self._of(self.forward, dense, self.periods, self.depth)

    def signals(self, setting: Setting) -> tuple[Table, Table, Int[Array, ""]]:
        net, observation, rows = setting.model, setting.observation, self.rows
        formulas = {**net.structure.formulas, **net.structure.readouts}
        assert isinstance(self.forward, RateEquations)
        assert self.ts is not None
        options = {"rtol": self.forward.rtol, "depth": self.depth, "max_steps": _MAX_STEPS}
        names = _names_read(net, observation)
        found, status = follow_periods(net, self.periods, self.ts, names, **options)
        values = found.array.reshape(self.ts.size, len(names))[self.places]

        def row(t: Array, values: Array, covariates: Array, wanted: Array) -> tuple[Array, Array]:
            known = rows.known(covariates), Named(names, values), {"t": t}
            scope = Scope((observation.parameters, *known), formulas, net.modules)
            return observation.evaluate_wanted(scope, wanted)

        return *jax.vmap(row)(rows.times, values, rows.covariates, rows.wanted), status


def _names_read(net: Network, observation: Observation) -> tuple[str, ...]:
    """Those of the network that the observation reads, itself or through formulas."""
    structure = net.structure
    names = (*structure.species, *structure.constants, *structure.inputs, "volume")
    names += tuple(name for name in structure.running if name in structure.derived)
    if any(callable(channel.signal) for channel in observation.channels):
        return tuple(dict.fromkeys(names))
    read = structure.reads(observation.reads)
    return tuple(name for name in dict.fromkeys(names) if name in read)


def _depth(observation: Observation, rows: DataRows) -> np.float64:
    """Logged data far below their largest need digits there, and as many decades again."""
    ys = np.asarray(rows.measured)[:, observation.measurement.logged]
    span = np.nanmin(ys, axis=0, initial=np.inf) / np.nanmax(ys, axis=0, initial=1e-300)
    return np.float64(max(min(DEPTH, span.min(initial=1.0) ** 2), 1e-280))


def _require_supported(net: Network, rows: DataRows) -> None:
    structure = net.structure
    features.require(structure, features.RATE_EQUATIONS)
    for present, what, remedy in (
        (structure.steps, "delayed steps", "write each change as an event, `when t >= 5: ...`"),
        (structure.division, "division", "write each change as an event, `when t >= 5: ...`"),
        (structure.varied, "values that differ between cells", "give each its mean with net.set"),
        (rows.wiring.inputs, "inputs from the data", "give the network an Input, and inputs={}"),
    ):
        if present:
            raise ModelError(f"periods and measurements at t = inf do not take {what}: {remedy}")


def _for_each_individual(given: Any, net: Network, data: Data) -> list[list[Period]]:
    ts, given = np.atleast_2d(data.ts), {} if given is None else given
    several = isinstance(given, Sequence) and all(isinstance(x, Mapping) for x in given)
    if not (isinstance(given, Mapping) or (several and len(given) == len(ts))):
        raise ModelError(
            'periods= takes the changes at each time, such as {0: {"k": 1}, 10: {"k": 2}}, or a '
            f"list with those of each of the {len(ts)} individuals"
        )
    shared = isinstance(given, Mapping)
    own = [_read(given, net)] * len(ts) if shared else [_read(x, net) for x in given]
    for i, periods in enumerate(own):
        start = next(x.start for x in periods if x.start > -math.inf)
        if ts[i, 0] < start:
            where = locate(data, (i, 0) if data.individuals else (0,))
            raise ModelError(f"{where}, a measurement comes before the first period, at {start:g}")
    if any(x.delay is not None for x in net.structure.events) and max(map(len, own)) > 1:
        raise ModelError(
            "an event with a delay cannot wait from one period into the next: write each change "
            "as an event, `when t >= 5: ...`"
        )
    return own


def _read(given: Mapping[Any, Any], net: Network) -> list[Period]:
    """The periods in order. Without a finite start there is one at 0."""
    starts = {_start(time): changes for time, changes in given.items()}
    if max(starts, default=-math.inf) == -math.inf:
        starts[0.0] = {}
    for start, changes in starts.items():
        if not isinstance(changes, Mapping):
            raise ModelError(f'the period at {start:g} needs a mapping such as {{"k": 2}}')
    return [
        Period(start, tuple(sorted((k, _change(k, x, net)) for k, x in changes.items())))
        for start, changes in sorted(starts.items())
    ]


def _start(time: Any) -> float:
    try:
        start = float(time)
    except (TypeError, ValueError):
        start = math.nan
    if not start < math.inf:
        raise ModelError(f"periods= is by time, which is a number or -inf, not {time!r}")
    return start


def _change(name: str, given: Any, net: Network) -> Expr:
    structure = net.structure
    if name not in structure.index and name not in structure.constants:
        if name in structure.running or name in structure.inputs or name == "volume":
            raise ModelError(f"a period cannot set {name}, which is no species or parameter")
        raise unknown_name(name, (*structure.species, *structure.constants), "name in periods=,")
    value = as_value(name, given)
    if is_draw(value) or not (
        isinstance(value, str | Call) or (isinstance(value, float) and math.isfinite(value))
    ):
        raise ModelError(f"a period must give {name} a number or an expression, not {given!r}")
    for read in names_in(value):
        if read not in net.scope().definitions and net.scope().holder(read) is None:
            raise unknown_name(read, net.scope())
    return value
