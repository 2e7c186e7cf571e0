"""What a likelihood is the likelihood of, which decides whether two can be compared."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mesokin.errors import listing
from mesokin.inference.likelihoods.condition import Condition
from mesokin.inference.likelihoods.gaussian_rows import LinearNoiseTerm
from mesokin.inference.likelihoods.likelihood import Likelihood
from mesokin.inference.likelihoods.master_equation import MasterEquationTerm
from mesokin.inference.likelihoods.rows import DataRows
from mesokin.inference.likelihoods.statistics import Statistics
from mesokin.inference.likelihoods.time_series import TimeSeriesTerm
from mesokin.network.expression import evaluate, names_in
from mesokin.observation.observables import Channel


class Measured(NamedTuple):
    """The values of one observable or statistic, sorted by time and size.

    Attributes:
        discrete: Whether the likelihood gives each a probability, and not a density.
    """

    ts: Float[np.ndarray, " values"]
    values: Float[np.ndarray, " values"]
    discrete: Bool[np.ndarray, " values"]


def sample_size(likelihood: Likelihood) -> int:
    """The statistics, or the rows that hold a measurement: for snapshots, the cells."""

    def size(condition: Condition) -> int | np.integer:
        term = condition.term
        if isinstance(term.data, Statistics):
            return sum(np.count_nonzero(~np.isnan(x)) for x in term.data.values.values())
        return np.count_nonzero(~np.isnan(DataRows(term.data, term.wiring).measured).all(axis=1))

    return int(sum(map(size, likelihood.conditions)))


def mismatch(first: Likelihood, second: Likelihood) -> str | None:
    """Why their values cannot be compared, if so. How rows are ordered or split does not matter."""
    if _has_statistics(first) != _has_statistics(second):
        return "one is of statistics and the other of the measurements themselves"
    ours, theirs = _measured(first), _measured(second)
    if ours.keys() != theirs.keys():
        return f"they are of different observables ({listing(ours)} against {listing(theirs)})"
    for name, own in ours.items():
        other = theirs[name]
        if len(own.values) != len(other.values):
            counts = f"{len(own.values):,} values of {name} against {len(other.values):,}"
            return f"they are of different data ({counts})"
        if not np.allclose(own[:2], other[:2], rtol=1e-12, atol=0):
            return f"they are of different data (the values or the times of {name} differ)"
        if not np.array_equal(own.discrete, other.discrete):
            return (
                f"one gives the values of {name} probabilities, as of counts, and the other a "
                "density, which depends on their unit"
            )
    return None


def _has_statistics(likelihood: Likelihood) -> bool:
    return any(isinstance(x.term.data, Statistics) for x in likelihood.conditions)


def _measured(likelihood: Likelihood) -> dict[str, Measured]:
    tables: dict[str, list[np.ndarray]] = {}
    for condition in likelihood.conditions:
        for name, *columns in _columns(condition):
            table = np.column_stack([x.ravel() for x in np.broadcast_arrays(*columns)])
            tables.setdefault(name, []).append(table[~np.isnan(table).any(axis=1)])
    pooled = {name: np.vstack(parts).T for name, parts in tables.items()}
    return {name: Measured(*x[:, np.lexsort(x[::-1])]) for name, x in pooled.items()}


def _columns(condition: Condition) -> Iterator[tuple]:
    """For each observable or statistic: its name, and the three columns of `Measured`."""
    data, wiring = condition.term.data, condition.term.wiring
    if isinstance(data, Statistics):
        for label, values in data.values.items():
            along = data.along(label)
            yield label, 0.0 if along is None else along, values, False
    elif condition.observation is not None:
        for channel, column in zip(condition.observation.channels, wiring.measured, strict=True):
            yield column, data.ts, data[column], _is_discrete(condition, channel)


def _is_discrete(condition: Condition, channel: Channel) -> Bool[np.ndarray, "..."] | bool:
    term = condition.term
    if channel.counts:
        return not isinstance(term, LinearNoiseTerm)
    whole = isinstance(term, TimeSeriesTerm) and term.method.exact
    if not (whole or isinstance(term, MasterEquationTerm)) or condition.observation is None:
        return False
    # Whole molecules that are measured with an sd of zero stay counts.
    known = {**condition.model.parameters, **condition.observation.parameters}
    known |= {name: term.data[column] for name, column in term.wiring.covariates}
    if not known.keys() >= {*names_in(channel.spread)}:
        return False
    return np.asarray(evaluate(channel.spread, known, np)) == 0
