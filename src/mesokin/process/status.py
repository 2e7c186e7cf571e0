"""Whether a computation succeeded and, if not, why."""

import enum
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from mesokin.errors import SolveError
from mesokin.numerics.tracing import is_traced

Tree = TypeVar("Tree")


class Status(enum.IntEnum):
    """The code in every result's `status`. `Status(int(result.status)).message` explains it."""

    OK = 0
    INVALID_VALUES = enum.auto()
    NOT_FINITE = enum.auto()
    DIVERGED = enum.auto()
    TOO_FEW_SUBSTEPS = enum.auto()
    IMPOSSIBLE_DATA = enum.auto()
    TOO_MANY_STEPS = enum.auto()
    NO_REST = enum.auto()
    UNBOUNDED = enum.auto()
    UNSTABLE = enum.auto()
    NOT_ISOLATED = enum.auto()
    NEGATIVE = enum.auto()
    FAST_UNSTABLE = enum.auto()
    BAD_PROPENSITY = enum.auto()
    OVERFLOW = enum.auto()
    TOO_MANY_FIRINGS = enum.auto()
    ENDLESS_EVENTS = enum.auto()
    NO_MOLECULES = enum.auto()
    NO_LOGARITHM = enum.auto()
    TRUNCATED = enum.auto()
    SEVERAL_STATES = enum.auto()
    NEGATIVE_BIAS = enum.auto()
    LONG_PATHS = enum.auto()
    UNRELIABLE = enum.auto()
    NOT_CONVERGED = enum.auto()
    BELOW_ZERO = enum.auto()
    TOO_FEW_NODES = enum.auto()
    NO_CYCLE = enum.auto()
    UNRESOLVED_AGES = enum.auto()
    EVENT_AT_BIRTH = enum.auto()
    BAD_DRAW = enum.auto()
    QUEUE_FULL = enum.auto()
    FEW_LINEAGES = enum.auto()
    BAD_DELAY = enum.auto()
    UNRESOLVED_SPECTRUM = enum.auto()
    NO_OSCILLATION = enum.auto()
    NO_LIMIT_CYCLE = enum.auto()
    FEW_TURNS = enum.auto()
    NO_RHYTHM = enum.auto()
    UNRESOLVED_TURNS = enum.auto()
    UNSETTLED_TURNS = enum.auto()

    @property
    def cause(self) -> str:
        return _CAUSES_AND_REMEDIES[self][0]

    @property
    def remedy(self) -> str:
        return _CAUSES_AND_REMEDIES[self][1]

    @property
    def message(self) -> str:
        """The cause and the remedy."""
        separator = "; " if ":" in self.cause else ": "
        return separator.join(filter(None, (self.cause, self.remedy)))


_CAUSES_AND_REMEDIES = {
    Status.OK: (
        "the computation succeeded",
        "",
    ),
    Status.INVALID_VALUES: (
        "a rate constant or initial value, perhaps one that vary= or start= drew, is negative or "
        "not finite, the volume is not positive, or the output times are not finite, non-negative "
        "and in order",
        "",
    ),
    Status.NOT_FINITE: (
        "the rate equations blow up or meet an undefined rate",
        "look for unbounded growth, a division by zero, or a root or logarithm of a negative value",
    ),
    Status.DIVERGED: (
        "the filter met a value that is not finite",
        "look for unbounded growth, an undefined rate or observable, a negative sd, a log-normal "
        "signal near zero, or too long a sub-step",
    ),
    Status.TOO_FEW_SUBSTEPS: (
        "the sub-steps are too long for these values, or have too little room for their events",
        "raise substeps=, or leave it out to have them chosen again",
    ),
    Status.IMPOSSIBLE_DATA: (
        "a measurement is impossible in every state that the filter holds, so the likelihood is "
        "zero",
        "look for an outlier or an sd of zero, or use more particles",
    ),
    Status.TOO_MANY_STEPS: (
        "the solver ran out of steps",
        "raise max_steps, loosen rtol or shorten the time span",
    ),
    Status.NO_REST: (
        "the network does not settle: it oscillates, or its oscillations decay too slowly",
        "use limit_cycle, or follow it in time with ode(net, ts), lna(net, ts) or simulate",
    ),
    Status.NO_OSCILLATION: (
        "the rate equations settle at a steady state, so they have no limit cycle from this start",
        "for oscillations that only noise sustains, use simulate(...).oscillation(name) or "
        "lna(net).peak(name)",
    ),
    Status.NO_LIMIT_CYCLE: (
        "the rate equations neither settle nor reach an isolated stable cycle: they may be "
        "chaotic, have a family of neutral orbits as Lotka and Volterra's do, or converge too "
        "slowly",
        "look at ode(net, ts), or raise max_steps",
    ),
    Status.FEW_TURNS: (
        "the runs have too few turns to tell their noise, or one of them stops oscillating",
        "simulate for longer or more runs, and check the levels with runs.plot(name)",
    ),
    Status.NO_RHYTHM: (
        "the runs fluctuate without a rhythm, so they have no period",
        "look at runs.spectrum() for a name that has a peak, or simulate more runs",
    ),
    Status.UNRESOLVED_TURNS: (
        "the output times are too far apart to catch every turn",
        "ask for more of them, or pick a name whose peaks are broader",
    ),
    Status.UNSETTLED_TURNS: (
        "the turns do not settle to one pace, as when the runs still remember their start or cells "
        "differ in their periods",
        "simulate for longer, start the output times later, or give each `~` one value",
    ),
    Status.UNBOUNDED: (
        "the network has no steady state: it is unbounded, since a species is made faster than it "
        "can be removed",
        "check the rate constants, or follow it in time with ode(net, ts)",
    ),
    Status.UNSTABLE: (
        "the initial state leads to an unstable steady state, from which any noise would start a "
        "switch, growth or an oscillation",
        "start from other initial values",
    ),
    Status.NOT_ISOLATED: (
        "the steady state is one of a continuum (a zero rate constant or an extinct species can "
        "cause this), so its noise is not stationary",
        "pass ts for a time course",
    ),
    Status.NEGATIVE: (
        "a species or a rate turns negative",
        "a whole rate law must be non-negative and vanish when a reactant runs out; write a net "
        "rate as two reactions",
    ),
    Status.FAST_UNSTABLE: (
        "the fast species have no stable quasi-steady state while the slow ones are held fixed",
        "choose other fast species, or use lna",
    ),
    Status.BAD_PROPENSITY: (
        "a propensity became negative or not finite",
        "a whole rate law must be non-negative at every state; write a net rate as two reactions",
    ),
    Status.OVERFLOW: (
        "a molecule count left the range from 0 to 2^53 in which counts are exact",
        "check volume= (the molecules per unit) and what events assign",
    ),
    Status.TOO_MANY_FIRINGS: (
        "the runs would need astronomically many firings",
        "lower volume= (the molecules per unit), shorten the time span, or use lna or sslna",
    ),
    Status.ENDLESS_EVENTS: (
        "events keep triggering each other at one instant, a rate law flips back and forth "
        "without end, or a delay is negative or has over 256 firings waiting",
        "check the events, and write a law that jumps at floor or ceil as a smooth one",
    ),
    Status.NO_MOLECULES: (
        "initial values round to no molecules",
        "raise volume= (the molecules per unit), or set them to 0",
    ),
    Status.NO_LOGARITHM: (
        "the statistic is zero or not finite, so d ln f / d ln k is undefined",
        "use jax.grad",
    ),
    Status.TRUNCATED: (
        "the states that were passed in do not suffice for these values, so the error bound is "
        "above the tolerance",
        "choose them again, at values that spread at least as far",
    ),
    Status.SEVERAL_STATES: (
        "the network has several stable states, and the runs do not move freely between them",
        "pass a longer timing=, or use master_equation",
    ),
    Status.NEGATIVE_BIAS: (
        'the guide asked for a negative rate, which repair="rescale" cannot turn into a valid '
        "process",
        'use repair="reset", or no method at all',
    ),
    Status.LONG_PATHS: (
        "single paths take too much of the budget of firings",
        "raise budget, lower volume= (the molecules per unit), or shorten t_max",
    ),
    Status.UNRELIABLE: (
        "the estimate failed its diagnostics",
        "raise the budget or, if you chose a method, leave the choice to rare_event",
    ),
    Status.NOT_CONVERGED: (
        "the fit or the chains did not converge",
        "printing the result says why",
    ),
    Status.BELOW_ZERO: (
        "a species has too few molecules for the Langevin equation, which takes it below zero",
        "use TauLeap() or exact simulation",
    ),
    Status.TOO_FEW_NODES: (
        "the quadrature over the values that differ between cells is too coarse for these values",
        "pass quadrature= from a call outside the transform, at values that spread as far",
    ),
    Status.NO_CYCLE: (
        "the cells reach no stable cycle: from one birth to the next their mean or their variance "
        "keeps growing or swinging",
        "look for a species that outgrows its dilution, or that division does not share",
    ),
    Status.UNRESOLVED_AGES: (
        "the average over ages does not converge, as when cells oscillate within a cycle, the "
        "longest cycles decide the variance, or a cycle can be negative",
        "use stationary, or draw the cycle from a narrower gamma",
    ),
    Status.BAD_DELAY: (
        "a normal delay has more than a chance in a million of being negative, or a drawn delay is "
        "too widely spread to average over",
        "draw it from a gamma, with a CV of 3 at most",
    ),
    Status.UNRESOLVED_SPECTRUM: (
        "the integral over the spectrum does not converge, as at the very onset of oscillations or "
        "with a delay that is thousands of times slower than its feedback",
        "use stationary",
    ),
    Status.EVENT_AT_BIRTH: (
        "the condition of an event holds at birth, so whether it fires depends on the cycle before",
        "make its assignments part of the division, or give it a later age",
    ),
    Status.BAD_DRAW: (
        "a delay or a cycle came out negative, the size of a burst or the n of a binomial was no "
        "whole number, or the arguments of a draw left their range",
        "draw times from a gamma or a lognormal, and check what the draws read",
    ),
    Status.QUEUE_FULL: (
        "more delayed steps were under way at once than their queue has room for",
        "pass a larger queue=, as in method=Exact(queue=100_000) or JumpFilter(queue=10_000)",
    ),
    Status.FEW_LINEAGES: (
        "the population rests on too few runs, since a few lineages have divided far more often "
        "than the others",
        "raise n, shorten the time span, or use stationary for the long run",
    ),
}


def first_failure(*checks: tuple[ArrayLike, ArrayLike] | ArrayLike) -> Int[Array, ""]:
    """The first status that is not OK. A check is a status, or a pair (failed, status)."""
    status = jnp.array(Status.OK, jnp.int32)
    for check in reversed(checks):
        failed, code = check if isinstance(check, tuple) else (check != Status.OK, check)
        status = jnp.where(failed, jnp.asarray(code, jnp.int32), status)
    return status


def blank_unless_ok(values: Tree, status: Int[Array, ""], source: object = None) -> Tree:
    """NaN in place of every number, unless all is well.

    Multiplying makes the gradient NaN too. A `where` would make it zero, which an optimiser takes
    for convergence. If one already stands between the values and their `source`, pass that too.
    """
    ok = status == Status.OK
    factor = jnp.where(ok, 1.0, jnp.nan)
    for x in filter(eqx.is_inexact_array, jax.tree.leaves(source)):
        factor += jnp.where(ok, 0.0, jnp.sum(x) * jnp.where(ok, 1.0, jnp.nan))
    return jax.tree.map(lambda x: x * factor if eqx.is_inexact_array(x) else x, values)


def raise_if_concrete(status: Int[Array, ""], values: object) -> None:
    """Raise for a failure, unless `values` are part of a transform, where NaN must stand for it."""
    if not is_traced(status) and np.asarray(status) != Status.OK and not is_traced(values):
        failure = Status(int(status))
        raise SolveError(failure.message, failure.cause)
