"""The check of a biased estimate against splitting.

Weights say nothing of a route that no path took, so a biased sampler can be far too low with a
small error. Splitting is noisier but prefers no route, and if it finds more, something was missed.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mesokin.numerics.compiled import jit
from mesokin.rare.estimate import run
from mesokin.rare.focus import emphasis
from mesokin.rare.paths import Experiment, block_width
from mesokin.rare.splitting import Splitting
from mesokin.rare.stopping import FEWEST_REPLICAS, Stop
from mesokin.rare.tally import Tally, merge
from mesokin.rare.weights import Sampler

# Folded into the key, so that these runs share no random numbers with any others.
_EXPLORING_KEY, _CHECKING_KEY = 2**32 - 2, 2**32 - 3
_FIRST_REPLICAS = 4
# The paths on the routes found so far, for each that goes on exploring.
_FOCUS_OF_A_CHECK, _FOCUS_OF_AN_ESTIMATE = 4.0, 8.0
# The work to spend while nothing is amiss, which is under a second's, and while something may be.
_USUAL_WORK, _MOST_WORK = 2.5e7, 2e8
# These runs are outside the user's budget, so a single path may take what the default one allows.
_BUDGET = np.float64(1e9)
# The check can end early once its relative standard error is this small.
_PRECISE = 0.06
# With a larger one than this, it could agree with an estimate that is half the truth.
_TELLING = 0.2
# An excess of this fraction is within the usual error of an estimate.
_MARGIN = 0.02
# Excesses in standard errors: one that calls for more replicas, and one that fails the estimate if
# they do not remove it. Splitting's errors are skewed, so that it seldom has a high one by chance.
_SUSPECT, _FAILING = 1.5, 3.0
# An excess by this factor is too grave to let pass, and counts as this many errors more.
_GRAVE_FACTOR, _GRAVITY = 1.7, 1.0
# The paths after an event's trigger count as unseen if splitting finds this many times as much
# there. Up to this share of the estimate they widen its error, and beyond it they fail it.
_UNSEEN_FACTOR, _MOST_UNSEEN = 3.0, 0.04


class Claim(NamedTuple):
    """An estimate to be checked, as the rule for the runs that check it.

    Attributes:
        triggered: The share of it that comes after the trigger of each event.
    """

    log_estimate: Float[Any, ""]
    relative_error: Float[Any, ""]
    triggered: Float[Any, " events"]

    @classmethod
    def of(cls, tally: Tally) -> "Claim":
        return cls(tally.log_mean, tally.relative_error, tally.triggered)

    @classmethod
    def rough(cls, experiment: Experiment, log_estimate: Float[Any, ""]) -> "Claim":
        """One that nothing can refute, for a check that is only to find the routes."""
        events = len(experiment.layout.structure.events) - 1
        return cls(log_estimate, jnp.float64(np.inf), jnp.ones(events))

    @property
    def budget(self) -> Float[Any, ""]:
        return _BUDGET

    def first_round(self, sampler: Sampler) -> tuple[Any, Any]:
        return _FIRST_REPLICAS, block_width()

    def next_round(self, sampler: Sampler, tally: Tally) -> Float[Array, ""]:
        excess = self.excess(tally)
        unseen = self.unseen(tally)
        suspect = (excess > _SUSPECT) | (unseen > 1e-3)
        # Student's t has long tails while there are few replicas.
        proven = (excess > _FAILING + _GRAVITY + 12 / (tally.runs - 1)) | (unseen > 3 * _MOST_UNSEEN)
        settled = jnp.where(suspect, proven, tally.relative_error <= _PRECISE)
        affordable = tally.runs * jnp.where(suspect, _MOST_WORK, _USUAL_WORK) / tally.work
        total = jnp.minimum(jnp.minimum(2 * tally.runs, FEWEST_REPLICAS), jnp.floor(affordable))
        return jnp.where(settled, 0.0, jnp.maximum(total - tally.runs, 0.0))

    def excess(self, tally: Tally) -> Float[Array, ""]:
        """By how many standard errors splitting found more, on the scale of logarithms."""
        difference = tally.log_mean - self.log_estimate - _MARGIN
        errors = difference / jnp.hypot(tally.relative_error, self.relative_error)
        return errors + _GRAVITY * (difference > np.log(_GRAVE_FACTOR))

    def unseen(self, tally: Tally) -> Float[Array, ""]:
        """What splitting found behind a trigger that the paths seldom reached, over the estimate.

        Such a route can be far smaller than splitting's error in the whole, and still show here.
        """
        found = tally.triggered * jnp.exp(tally.log_mean - self.log_estimate)
        missed = jnp.where(found > _UNSEEN_FACTOR * self.triggered, found - self.triggered, 0.0)
        return missed.max(initial=0.0)


class Check(NamedTuple):
    """What splitting found, and whether that is too much for the estimate to be right.

    Attributes:
        unseen: The share that the estimate lacks, for routes through events.
        splitting: The sampler that suits the routes that it found.
    """

    tally: Tally
    failed: Bool[Array, ""]
    unseen: Float[Array, ""]
    splitting: Splitting


def check(experiment: Experiment, claim: Claim) -> Check:
    """Test an estimate. A few replicas explore, and more follow what they found."""
    experiment, claim = lax.stop_gradient((experiment, claim))
    few = Stop(np.float64(0), _BUDGET, np.float64(_FIRST_REPLICAS))
    even = Splitting.even(experiment, claim.log_estimate)
    explored = run(_split(experiment, even, _EXPLORING_KEY), few)
    focused = _focused(claim, explored, _FOCUS_OF_A_CHECK)
    return _verdict(claim, explored, run(_split(experiment, focused, _CHECKING_KEY), claim))


def acquittal(claim: Claim, first: Check, retrial: Tally) -> Check | None:
    """The check that clears a failed estimate, if many more replicas show that chance failed it."""
    claim, retrial = lax.stop_gradient((claim, retrial))
    second = _verdict(claim, first.tally, retrial)
    agrees = claim.excess(retrial) < _SUSPECT and retrial.relative_error < _TELLING
    return second if agrees and not second.failed else None


def _split(experiment: Experiment, splitting: Splitting, own_key: int) -> Experiment:
    problem = experiment.problem
    problem = dataclasses.replace(problem, key=jax.random.fold_in(problem.key, own_key))
    return dataclasses.replace(experiment, problem=problem, sampler=splitting)


@jit
def _focused(claim: Claim, found: Tally, focus: float) -> Splitting:
    log_scale = jnp.maximum(claim.log_estimate, found.log_mean)
    return Splitting(log_scale, focus * emphasis(found.occupancy))


@jit
def _verdict(claim: Claim, explored: Tally, tested: Tally) -> Check:
    both = merge(explored, tested)
    unseen = claim.unseen(both)
    failed = (claim.excess(tested) > _FAILING) | (unseen > _MOST_UNSEEN)
    splitting = _focused(claim, both, _FOCUS_OF_AN_ESTIMATE)
    return Check(tested._replace(status=both.status), failed, unseen, splitting)
