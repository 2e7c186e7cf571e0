"""The bias of a Gaussian filter's estimates at a few molecules, from exact simulation.

Its score then has a mean that is not zero at the true values, and the estimates are off by H⁻¹
times that mean. More cells do not shrink this as they do the interval.
"""

import dataclasses
import warnings
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mesokin.errors import MesokinWarning, ModelError
from mesokin.inference.likelihoods.condition import Condition
from mesokin.inference.likelihoods.experiment import Values
from mesokin.inference.likelihoods.rows import names_read
from mesokin.inference.likelihoods.term import Setting
from mesokin.inference.objective import Objective
from mesokin.inference.transform import Vector
from mesokin.network.state import Regime, State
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
    conditions = likelihood.conditions
    if not conditions[0].term.follows_cells:
        return 0 * x
    fewest, firings = np.transpose([_counts(c.term, c.setting(values)) for c in conditions])
    if not (fewest.min() < _FEW_MOLECULES and _DATA_SETS * firings.sum() < _MOST_FIRINGS):
        return 0 * x
    other, scores = objective.branch(choices=0), []
    for keys in jax.random.split(jax.random.key(0), (_DATA_SETS, len(conditions))):
        simulated = (_simulated(c, values, key) for c, key in zip(conditions, keys, strict=True))
        try:
            other.likelihood = dataclasses.replace(likelihood, conditions=tuple(simulated))
        except ModelError:
            # Not every network that a Gaussian filter takes can be simulated exactly.
            return 0 * x
        scores.append(sum(each.sum(axis=(0, 1)) for each in other.scores(x)))
    return np.mean(scores, axis=0)


def _counts(term: Any, setting: Setting) -> tuple[float, float]:
    """The mean molecules of the scarcest observed species, and about how many reactions fire."""
    net, ts, kinetics = setting.model, np.atleast_2d(term.data.ts), setting.model.kinetics()
    if net.structure.uncounted:
        return np.inf, np.inf
    # The fit's own review gives them.
    with warnings.catch_warnings(action="ignore", category=MesokinWarning):
        means = term.run(setting, jax.random.key(0)).mean
    typical = means.like(np.nanmean(np.abs(means.array).reshape(ts.size, -1), axis=0))
    molecules = np.asarray(typical.select(net.species).array * kinetics.molecules_per_unit)
    regime = Regime(typical.select(net.structure.assigned))
    state = State(np.nanmean(ts), molecules / kinetics.volume, regime)
    rate = float(kinetics.rates(state).sum() * kinetics.volume)
    read = np.isin(net.species, list(names_read(net, setting.observation)))
    return molecules[read].min(initial=np.inf), rate * np.nanmax(np.abs(ts), axis=1).sum()


@jit
def _simulated(condition: Condition, values: Values, key: PRNGKeyArray) -> Condition:
    term: Any = condition.term
    data = term.sample(condition.setting(values), key, exact=True)
    return eqx.tree_at(lambda condition: condition.term.data, condition, data)
