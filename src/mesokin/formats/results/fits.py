"""What a file says of a fit's search and its outcome, in the parameters' own units."""

from typing import Any

import jax
import numpy as np

from mesokin.errors import ModelError
from mesokin.formats.results.values import floats
from mesokin.inference.estimation import Estimate, Search, intervals_at
from mesokin.inference.intervals.normal import Intervals, NoIntervals, Side
from mesokin.inference.intervals.profiles import Profiles
from mesokin.inference.objective import Objective, Point
from mesokin.inference.optimisers.minimum import Minimum
from mesokin.inference.problem import InferenceProblem
from mesokin.inference.result import Fit
from mesokin.inference.transform import Vector
from mesokin.process.arguments import as_key

_SIDES = {"below": -1, "above": 1}
# Other states or sub-steps may change a log-likelihood by this much, and by this share of it.
_ABSOLUTE, _RELATIVE = 0.05, 2e-4
# Of a coordinate, in units of rounding: how far to look for the one that gives a value exactly.
_NUDGES = np.array(sorted(range(-8, 9), key=abs))[:, None] / 2


def fit_record(fit: Fit) -> dict[str, Any]:
    found, search = fit.estimate, fit.search
    intervals, objective = found.intervals, found.intervals.objective
    scalars, keyed = objective.transform.scalars, objective.likelihood.random or search.starts > 1
    return {
        "search": search._asdict() | {"key": _key_record(search.key if keyed else None)},
        "result": {
            "estimates": fit.parameters,
            "log_likelihood": fit.log_likelihood,
            "information": None if isinstance(intervals, NoIntervals) else fit.information,
            "fault": found.fault,
            "steps": found.steps,
            "starts": found.ends,
            "key": _key_record(found.key),
            "unfinished": {str(number): scalars(x) for number, x in (found.begun or {}).items()},
            "better": intervals.better and scalars(intervals.better.x),
            "intervals": _intervals_record(intervals) if isinstance(intervals, Profiles) else {},
        },
    }


def _key_record(key: Any) -> dict[str, Any] | None:
    if key is None:
        return None
    key = as_key(key)
    return {"generator": str(jax.random.key_impl(key)), "data": jax.random.key_data(key)}


def _key(record: dict[str, Any] | None) -> Any:
    if record is None:
        return None
    bits = jax.device_put(np.array(record["data"], np.uint32))
    return jax.random.wrap_key_data(bits, impl=record["generator"])


def _intervals_record(profiles: Profiles) -> dict[str, Any]:
    """The profiles that have been followed, which may have taken far longer than the fit."""
    transform, record = profiles.objective.transform, {}
    for i, name in enumerate(transform.names):
        record[name] = {"curvature": i in profiles.quadratic}
        for title, sign in _SIDES.items():
            if side := profiles.walked.get((i, sign)):
                end = np.full(len(transform.names), np.nan if side.end is None else side.end)
                path = [transform.scalars(point.x) for point in side.points]
                ending = {"end": transform.scalars(end)[i], "lost": side.lost}
                record[name][title] = {**ending, "path": path}
    return record


def restored_fit(problem: InferenceProblem, record: dict[str, Any]) -> Fit:
    """It evaluates the likelihood at the estimates, and searches for nothing."""
    search = Search(**record["search"] | {"key": _key(record["search"]["key"])}).checked()
    result, objective = record["result"], problem.objective()
    x = _coordinates(objective, [result["estimates"][k] for k in objective.transform.names])
    fault, stated, key = result["fault"], float(result["log_likelihood"]), _key(result["key"])
    objective.choose(x)
    point = objective(x, key)
    agrees = np.isclose(point.log_likelihood, stated, _RELATIVE, _ABSOLUTE)
    if agrees or fault or objective.likelihood.random:
        point = point._replace(log_likelihood=stated)
    else:
        fault = (
            f"its file has a log-likelihood of {stated:.8g}, which its model and data do not give, "
            "so the file or the method has changed: fit.resume() fits it again"
        )
    intervals, check = NoIntervals(objective, point), None
    if result["information"] is not None and fault == result["fault"]:
        slopes = objective.transform.slopes(x)
        hessian = floats(result["information"]).reshape(len(x), len(x)) * np.outer(slopes, slopes)
        found = Minimum(point, hessian, result["steps"], converged=not fault)
        intervals, check = intervals_at(objective, found, search.level)
        _restore_profiles(intervals, result)
    begun = {int(k): _coordinates(objective, values) for k, values in result["unfinished"].items()}
    ends = floats(result["starts"]).tolist()
    found = Estimate(intervals, int(result["steps"]), ends, fault, key, check, begun or None)
    return Fit(problem, search, found)


def _restore_profiles(profiles: Intervals, result: dict[str, Any]) -> None:
    if not isinstance(profiles, Profiles):
        return
    objective, transform = profiles.objective, profiles.objective.transform

    def point(values: list[float]) -> Point:
        """Of a profile's points, only the places are read again."""
        return profiles.best._replace(x=_coordinates(objective, values))

    if result["better"] is not None:
        profiles.better = objective.branch().reach(point(result["better"]).x)
    for i, name in enumerate(transform.names):
        own = result["intervals"][name]
        if own["curvature"]:
            profiles.quadratic.add(i)
        for title in _SIDES.keys() & own.keys():
            side, ends = own[title], np.full(len(transform.names), floats(own[title]["end"]))
            end = None if side["end"] is None else transform.coordinates(ends)[i]
            path = tuple(map(point, side["path"]))
            profiles.walked[i, _SIDES[title]] = Side(end, path, bool(side["lost"]))


def _coordinates(objective: Objective, given: list[float]) -> Vector:
    """Those that give back every digit of these values, and lie on a limit if they did."""
    transform, limits, values = objective.transform, objective.limits, floats(given)
    x = transform.coordinates(values.reshape(len(transform.names)))
    if not np.allclose(limits.clip(x), x, atol=1e-9):
        raise ModelError(f"the values {given} are outside the bounds of its parameters")
    nudged = [x + _NUDGES * np.spacing(scale) for scale in (np.abs(x), 1.0)]
    candidates = limits.clip(np.vstack([*limits, *nudged]))
    closest = np.abs(transform.scalars(candidates) - values).argmin(axis=0)
    return candidates[closest, np.arange(len(x))]
