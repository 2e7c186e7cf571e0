"""The bias of a Gaussian filter's estimates at a few molecules, from exact simulation.

Its score then has a mean that is not zero at the true values, and the estimates are off by H⁻¹
times that mean. More cells do not shrink this as they do the interval.
"""

import dataclasses
import warnings

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mesokin.errors import MesokinWarning, ModelError
from mesokin.inference.likelihoods.condition import Condition
from mesokin.inference.likelihoods.likelihood import Values
from mesokin.inference.likelihoods.rows import species_read
from mesokin.inference.likelihoods.time_series import TimeSeriesTerm
from mesokin.inference.objective import Objective
from mesokin.inference.transform import Vector
from mesokin.network.state import UNCHANGED, State
from mesokin.numerics.compiled import jit

# Their mean gives the bias to a quarter of a standard error.
_DATA_SETS = 16
# With more molecules of each observed species, the bias is a small part of 1%.
_FEW_MOLECULES = 10.0
# In all the data sets together: about ten seconds' work.
_MOST_FIRINGS = 1e8


def mean_score(objective: Objective, x: Vector) -> Vector:
    """Over exact simulations of the experiments at `x`, or zero if molecules are not few."""
    likelihood, values = objective.likelihood, objective.transform.values(x)
    if not all(isinstance(condition.term, TimeSeriesTerm) for condition in likelihood.conditions):
        return 0 * x
    fewest, firings = np.transpose(
        [_counts(condition, values) for condition in likelihood.conditions]
    )
    if not (fewest.min() < _FEW_MOLECULES and _DATA_SETS * firings.sum() < _MOST_FIRINGS):
        return 0 * x
    other, scores = objective.branch(choices=0), []
    for keys in jax.random.split(jax.random.key(0), (_DATA_SETS, len(likelihood.conditions))):
        conditions = (
            _simulated(c, values, key) for c, key in zip(likelihood.conditions, keys, strict=True)
        )
        try:
            other.likelihood = dataclasses.replace(likelihood, conditions=tuple(conditions))
        except ModelError:
            # Not every network that a Gaussian filter takes can be simulated exactly.
            return 0 * x
        scores.append(sum(each.sum(axis=(0, 1)) for each in other.scores(x)))
    return np.mean(scores, axis=0)


def _counts(condition: Condition, values: Values) -> tuple[float, float]:
    """The mean molecules of the scarcest observed species, and about how many reactions fire."""
    term, setting = condition.term, condition.setting(values)
    assert isinstance(term, TimeSeriesTerm)
    net, ts = setting.model, np.atleast_2d(term.data.ts)
    if net.structure.uncounted:
        return np.inf, np.inf
    with warnings.catch_warnings():
        # The fit's own review gives them.
        warnings.simplefilter("ignore", MesokinWarning)
        means = term.run(setting, jax.random.key(0)).mean.select(net.species).array
    kinetics = net.kinetics()
    typical = np.nanmean(np.abs(means).reshape(ts.size, -1), axis=0)
    read = np.isin(net.species, species_read(net, setting.observation))
    levels = typical * kinetics.relative_volumes
    rate = float(kinetics.rates(State(np.nanmean(ts), levels, UNCHANGED)).sum() * kinetics.volume)
    molecules = np.asarray(typical * kinetics.molecules_per_unit)[read]
    return molecules.min(initial=np.inf), rate * np.nanmax(np.abs(ts), axis=1).sum()


@jit
def _simulated(condition: Condition, values: Values, key: PRNGKeyArray) -> Condition:
    assert isinstance(condition.term, TimeSeriesTerm)
    data = condition.term.sample(condition.setting(values), key, exact=True)
    return eqx.tree_at(lambda condition: condition.term.data, condition, data)
