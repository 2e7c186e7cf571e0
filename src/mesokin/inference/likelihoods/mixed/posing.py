"""Which condition an experiment needs, given how its cells differ."""

import dataclasses

import numpy as np

from mesokin.errors import ModelError, listing
from mesokin.filtering.filter import Filter
from mesokin.inference.likelihoods.condition import (
    Condition,
    LikelihoodOptions,
    prepare,
    with_zero_sds,
)
from mesokin.inference.likelihoods.experiment import Experiment, with_values
from mesokin.inference.likelihoods.mixed.courses import MixedCourses
from mesokin.inference.likelihoods.mixed.properties import MeasuredSnapshots
from mesokin.inference.likelihoods.term import ForwardModel
from mesokin.master.equation import MasterEquation
from mesokin.network.network import Network
from mesokin.noise.cells import is_count
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.observation.tables.read import as_data
from mesokin.observation.wiring import wire


def condition_of(
    model: object, observation: object, experiment: Experiment, options: LikelihoodOptions
) -> Condition:
    """The checked condition of one experiment, with its choices still to be made."""
    experiment = dataclasses.replace(experiment, data=as_data(experiment.data))
    data, seen, method = experiment.data, experiment.observation or observation, options.method
    kinds = (model, Network), (data, Data), (seen, Observation)
    known = isinstance(method, Filter | ForwardModel | MasterEquation)
    if not (known and all(isinstance(*pair) for pair in kinds)):
        return prepare(model, observation, experiment, options)
    assert isinstance(data, Data)
    assert isinstance(seen, Observation)
    net: Network = with_values(model, experiment.conditions or {})
    snapshots = not isinstance(method, Filter) and getattr(method, "snapshots", True)
    seen = with_zero_sds(seen, data, net) if snapshots else seen
    if not (snapshots or isinstance(method, Filter)) and _is_one_cell(net, data):
        data = Data(data.ts[None], {name: data[name][None] for name in data.columns})
        experiment = dataclasses.replace(experiment, data=data)
    inputs = dict(wire(net, seen, data, options.inputs).inputs)
    columns = {name: column for name, column in inputs.items() if name not in net.inputs}

    if snapshots:
        properties = {
            k: column for k, column in columns.items() if _differs_at_a_time(data, column)
        }
        kind = MeasuredSnapshots if properties else None
    else:
        properties = {k: column for k, column in columns.items() if _is_of_the_cell(data, column)}
        start = options.start if experiment.start is None else experiment.start
        resting = experiment.before is not None or isinstance(start, str)
        properties = {k: x for k, x in properties.items() if k not in (experiment.before or {})}
        differing = any(np.nanmin(data[x]) < np.nanmax(data[x]) for x in properties.values())
        kind = MixedCourses if _is_mixed(net, data, method, resting and differing) else None
    _require_constant_draws(net, inputs.keys() - (properties if kind else ()))
    if kind is None:
        return prepare(model, observation, experiment, options)

    for column in properties.values():
        _require_known(data, seen, column, kind is MixedCourses)
    usual = {name: float(np.nanmedian(data[column])) for name, column in properties.items()}
    options = options._replace(inputs={k: x for k, x in inputs.items() if k not in properties})
    return kind.of(prepare(with_values(model, usual), observation, experiment, options), properties)


def _is_one_cell(net: Network, data: Data) -> bool:
    """With a `~`, a lone time course is a cell like any other, and no average of cells."""
    counted = is_count(net.structure)
    return data.ts.ndim == 1 and not data.replicates and bool(counted) and not any(counted)


def _is_mixed(net: Network, data: Data, method: object, own_rests: bool) -> bool:
    """Otherwise a filter mixes over the cells by itself, and the rate equations take the mean."""
    if data.ts.ndim == 1 or getattr(method, "random", False):
        return False
    if not any(counted := is_count(net.structure)):
        return own_rests or bool(counted)
    if not isinstance(method, Filter) and len(data.ts) > 1:
        names = [name for name, count in zip(net.structure.varied, counted, strict=True) if count]
        raise ModelError(
            f"the rate equations have no whole molecules, so draw {listing(names)} from gamma or "
            "lognormal, or use method=EKF()"
        )
    return False


def _differs_at_a_time(data: Data, column: str) -> bool:
    points = np.column_stack([np.ravel(data.ts), np.ravel(data[column])])
    ts = np.unique(points[~np.isnan(points).any(axis=1)], axis=0)[:, 0]
    return bool(np.any(np.diff(ts) == 0))


def _is_of_the_cell(data: Data, column: str) -> bool:
    """Whether it stays the same along each time course."""
    values = np.ma.masked_invalid(np.atleast_2d(data[column]))
    return not np.ma.any(values.max(axis=1) > values.min(axis=1))


def _require_known(data: Data, seen: Observation, column: str, courses: bool) -> None:
    measured = np.any([~np.isnan(data[name] + data.ts) for name in seen.names], axis=0)
    known = ~np.isnan(data[column])
    if lacking := np.sum(measured.any(1) & ~known.any(1) if courses else measured & ~known):
        raise ModelError(f"{lacking} measured cells have no {column}: give one, or leave them out")


def _require_constant_draws(net: Network, inputs: set[str]) -> None:
    if read := sorted(inputs & net.structure.reads(net.structure.varied.values())):
        raise ModelError(
            f"a `~` reads {listing(read)}, which follows a column here, as an input in time: let "
            "the rate read it, as in `k0 * size` with `k0 ~ lognormal(mean, cv)`"
        )
