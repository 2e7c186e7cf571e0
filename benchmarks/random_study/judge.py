"""Each method's answer on one random network, beside the exact one."""

from typing import NamedTuple

import jax
import numpy as np

import mesokin as mk
from random_study import reference
from random_study.networks import draw_case

METHODS = ("stationary", "rare_event", "Steered", "LNA error")
# Standard errors within which an estimate counts as inside its error bars.
SIGMAS = 4
# The relative error allowed to an exact answer, which has no standard error.
EXACT = 1e-4


class Outcome(NamedTuple):
    """How a method did on one network, going by its worst number.

    Attributes:
        verdict: "right", "refused", "missed", or "missed twofold".
        route: How it got there, such as "master equation".
        covered: Whether each sampled number's 95% interval holds the truth.
    """

    verdict: str
    route: str
    covered: tuple[bool, ...] = ()
    detail: str = ""


def judge(kind, seed, methods=METHODS):
    """The outcome of each method, by name."""
    model, t_max, about = draw_case(kind, seed)
    key, outcomes = jax.random.key(seed), {}
    if not {"stationary", "LNA error"}.isdisjoint(methods):
        # A network with an event has no stationary state, so these two get it without.
        net, exact = mk.Network.parse(model.text(with_event=False)), reference.stationary(model)
        outcomes["stationary"] = lambda: _stationary(net, key, exact)
        outcomes["LNA error"] = lambda: _lna_error(net, exact)
    if not {"rare_event", "Steered"}.isdisjoint(methods):
        threshold, p = reference.rare_event(model, t_max, about)
        question = (mk.Network.parse(model.text()), f"X >= {threshold}", t_max, key, p)
        outcomes["rare_event"] = lambda: _rare(*question, None)
        outcomes["Steered"] = lambda: _rare(*question, mk.Steered())
    return {method: _unless_refused(outcomes[method]) for method in methods}


def _unless_refused(compute):
    try:
        return compute()
    except mk.MesokinError as error:
        return Outcome("refused", type(error).__name__, detail=str(error))


def _compare(route, estimates, stderrs, exact):
    estimates, stderrs, exact = (np.array(x, float) for x in (estimates, stderrs, exact))
    gap = np.abs(estimates - exact)
    missed = ~(gap <= SIGMAS * stderrs + EXACT * exact)
    twofold = missed & ~((exact < 2 * estimates) & (estimates < 2 * exact))
    verdict = "missed twofold" if twofold.any() else "missed" if missed.any() else "right"
    covered = tuple((gap <= 1.96 * stderrs)[stderrs > 0].tolist())
    return Outcome(verdict, route, covered, f"{estimates} ± {stderrs} against {exact}")


def _stationary(net, key, exact):
    rest = mk.stationary(net, key=key)
    estimates, stderrs = ([(x.mean[k], x.variance[k]) for k in exact] for x in (rest, rest.stderr))
    route = "master equation" if hasattr(rest, "exact") else "simulation"
    return _compare(route, *map(np.ravel, (estimates, stderrs, list(exact.values()))))


def _rare(net, condition, t_max, key, exact, method):
    rare = mk.rare_event(net, condition, t_max=t_max, key=key, method=method)
    return _compare(rare.method, [rare.probability], [rare.stderr], [exact])


def _lna_error(net, exact):
    """Only the means and variances whose true error is above 10% are judged."""
    noise = mk.lna(net)
    better = noise.corrected()
    values = np.ravel([(noise.mean[k], noise.variance[k]) for k in exact])
    estimates = np.ravel([(better.mean_error[k], better.variance_error[k]) for k in exact])
    errors = np.abs(np.ravel(list(exact.values())) / values - 1)
    large, given = errors > 0.1, np.isfinite(estimates)
    off = large & given & ~((errors < 3 * estimates) & (estimates < 3 * errors))
    if large.any():
        route = "estimated" if (large & given).any() else "no estimate"
    else:
        route = "small error" if given.all() else "small error, no estimate"
    return Outcome("missed" if off.any() else "right", route, (), f"{estimates} against {errors}")
