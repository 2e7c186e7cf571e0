"""The check of a biased estimate against splitting.

Weights say nothing of a route that no path took, so a biased sampler can be far too low with a
small error. Splitting is noisier but prefers no route, and if it finds more, something was missed.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mesokin.numerics.compiled import jit
from mesokin.rare.estimator.batches import run
from mesokin.rare.estimator.paths import block_width
from mesokin.rare.estimator.problem import RareProblem, SideRuns
from mesokin.rare.estimator.sampler import FEWEST_REPLICAS, Precision, Sampler
from mesokin.rare.estimator.tally import WeightTally, merge
from mesokin.rare.splitting.emphasis import emphasis
from mesokin.rare.splitting.ensemble import Splitting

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
# Excesses in standard errors: one that calls for more replicas, and one that fails the estimate.
_SUSPECT, _FAILING = 1.5, 3.0
# Student's t has long tails, so a proof takes this many errors more, over the degrees of freedom.
_LONG_TAILS = 12
# An excess by this factor is too grave to let pass, and counts as this many errors more.
_GRAVE_FACTOR, _GRAVITY = 1.7, 1.0
# The paths after an event's trigger count as unseen if splitting finds this many times as much.
_UNSEEN_FACTOR = 3.0
# Shares of the estimate that are unseen. A few replicas can find far too little of a route, so the
# first calls for more. Up to the second it widens the error, and beyond that it fails the estimate.
# The third needs no more replicas to confirm it.
_SUSPECT_UNSEEN, _MOST_UNSEEN, _PROVEN_UNSEEN = 1e-3, 0.04, 0.12


class Claim(NamedTuple):
    """An estimate to be checked, as the stopping rule of the runs that check it.

    Attributes:
        triggered: The share of it that comes after the trigger of each event.
    """

    log_estimate: Float[Any, ""]
    relative_error: Float[Any, ""]
    triggered: Float[Any, " events"]

    @classmethod
    def of(cls, tally: WeightTally) -> "Claim":
        return cls(tally.log_mean, tally.relative_error, tally.triggered)

    @classmethod
    def rough(cls, problem: RareProblem, log_estimate: Float[Any, ""]) -> "Claim":
        """One with no precision, for a check that is only to find the routes."""
        return cls(log_estimate, jnp.float64(np.inf), jnp.ones(problem.own_events))

    @property
    def budget(self) -> Float[Any, ""]:
        return _BUDGET

    def first_round(self, sampler: Sampler) -> tuple[Any, Any]:
        return _FIRST_REPLICAS, block_width()

    def next_round(self, sampler: Sampler, tally: WeightTally) -> Float[Array, ""]:
        excess, unseen = self.excess(tally), self.unseen(tally)
        suspect = (excess > _SUSPECT) | (unseen > _SUSPECT_UNSEEN)
        proof = _FAILING + _GRAVITY + _LONG_TAILS / (tally.runs - 1)
        proven = (excess > proof) | (unseen > _PROVEN_UNSEEN)
        settled = jnp.where(suspect, proven, tally.relative_error <= _PRECISE)
        affordable = tally.runs * jnp.where(suspect, _MOST_WORK, _USUAL_WORK) / tally.work
        total = jnp.minimum(jnp.minimum(2 * tally.runs, FEWEST_REPLICAS), jnp.floor(affordable))
        return jnp.where(settled, 0.0, jnp.maximum(total - tally.runs, 0.0))

    def excess(self, tally: WeightTally) -> Float[Array, ""]:
        """By how many standard errors splitting found more, on the scale of logarithms."""
        difference = tally.log_mean - self.log_estimate - _MARGIN
        errors = difference / jnp.hypot(tally.relative_error, self.relative_error)
        return errors + _GRAVITY * (difference > np.log(_GRAVE_FACTOR))

    def unseen(self, tally: WeightTally) -> Float[Array, ""]:
        """What splitting found behind a trigger that the paths seldom reached, over the estimate.

        Such a route can be far smaller than splitting's error in the whole, and still show here.
        """
        found = tally.triggered * jnp.exp(tally.log_mean - self.log_estimate)
        missed = jnp.where(found > _UNSEEN_FACTOR * self.triggered, found - self.triggered, 0.0)
        return missed.max(initial=0.0)


class RouteCheck(NamedTuple):
    """What splitting found, and whether that is too much for the estimate to be right.

    Attributes:
        unseen: The share that the estimate lacks, for routes through events.
        splitting: The sampler that suits the routes that it found.
    """

    tally: WeightTally
    failed: Bool[Array, ""]
    unseen: Float[Array, ""]
    splitting: Splitting


def check(problem: RareProblem, claim: Claim) -> RouteCheck:
    """Test an estimate. A few replicas explore, and more follow what they found."""
    problem, claim = lax.stop_gradient((problem, claim))
    few = Precision(np.float64(0), _BUDGET, np.float64(_FIRST_REPLICAS))
    even = Splitting.even(problem, claim.log_estimate)
    explored = run(even, problem.aside(SideRuns.EXPLORING), few)
    focused = _focused(claim, explored, _FOCUS_OF_A_CHECK)
    return _verdict(claim, explored, run(focused, problem.aside(SideRuns.CHECKING), claim))


def cleared(claim: Claim, first: RouteCheck, more: WeightTally) -> RouteCheck | None:
    """The check that clears a failed estimate, if many more replicas show that chance failed it."""
    claim, more = lax.stop_gradient((claim, more))
    second = _verdict(claim, first.tally, more)
    agrees = claim.excess(more) < _SUSPECT and more.relative_error < _TELLING
    return second if agrees and not second.failed else None


@jit
def _focused(claim: Claim, found: WeightTally, focus: float) -> Splitting:
    log_scale = jnp.maximum(claim.log_estimate, found.log_mean)
    return Splitting(log_scale, focus * emphasis(found.occupancy))


@jit
def _verdict(claim: Claim, explored: WeightTally, tested: WeightTally) -> RouteCheck:
    both = merge(explored, tested)
    unseen = claim.unseen(both)
    failed = (claim.excess(tested) > _FAILING) | (unseen > _MOST_UNSEEN)
    splitting = _focused(claim, both, _FOCUS_OF_AN_ESTIMATE)
    return RouteCheck(tested._replace(status=both.status), failed, unseen, splitting)
