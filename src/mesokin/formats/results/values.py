"""The arguments of a fit as JSON values, and back.

Every object that a file can hold is in one of the tables here, with the arguments that build it.
Those are part of the format: an entry may gain an optional argument, and never loses one.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from mesokin.errors import ModelError, unknown_name
from mesokin.filtering.kalman import EKF, UKF
from mesokin.filtering.particle.jump import JumpFilter
from mesokin.filtering.particle.rbpf import RBPF
from mesokin.formats.crn import write_text
from mesokin.inference.likelihoods.experiment import Experiment
from mesokin.inference.likelihoods.linear_noise import HLNA, LNA, SSLNA
from mesokin.inference.likelihoods.rate_equations import RateEquations
from mesokin.inference.likelihoods.statistics import Statistics
from mesokin.master.equation import MasterEquation
from mesokin.network.expression import Call
from mesokin.network.input import Input
from mesokin.network.network import Network
from mesokin.network.text.syntax import format_expression
from mesokin.noise.stepping import Euler, Substeps
from mesokin.observation.data import Data
from mesokin.observation.observables import Observation
from mesokin.process.quadrature import Quadrature
from mesokin.process.starts import is_distribution
from mesokin.process.state_space import StateSpace
from mesokin.results.result import Result

# No name in a model can be this.
TAG = "@type"


class _Type(NamedTuple):
    """`build(**arguments(x))` is `x` again."""

    kind: type
    arguments: Callable[[Any], Mapping[str, Any]]
    build: Callable[..., Any]


def _plain(kind: type, names: str = "") -> _Type:
    """One whose arguments are its attributes."""

    def build(**arguments: Any) -> Any:
        return kind(**{k: tuple(x) if isinstance(x, list) else x for k, x in arguments.items()})

    return _Type(kind, lambda x: {name: getattr(x, name) for name in names.split()}, build)


def _observation_arguments(observation: Observation) -> dict[str, Any]:
    spreads: dict[str, dict[str, str]] = {"sd": {}, "probability": {}}
    for name, signal, noise, spread in observation.channels:
        if callable(signal):
            raise ModelError(
                f"the observable {name} is a Python function, which a file cannot hold: give it as "
                "an expression"
            )
        option = "probability" if noise == "binomial" else "sd"
        # The usual name of a spread is made from that of a column, which may be any text.
        if noise != "poisson" and spread != f"{name}_{option}":
            spreads[option][name] = format_expression(spread)
    channels: Any = observation.channels
    return {
        "observables": {c.name: format_expression(c.signal) for c in channels},
        "noise": {c.name: c.noise for c in channels},
        **spreads,
        "parameters": observation.parameters,
        "choices": dict(observation.choices),
    }


def _data_arguments(data: Data) -> dict[str, Any]:
    ts, labels = np.asarray(data.ts), data.individuals
    shared = ts.ndim == 2 and np.array_equal(ts, np.broadcast_to(ts[0], ts.shape), equal_nan=True)
    return {
        "ts": ts[0] if shared else ts,
        "columns": data.columns,
        "values": np.moveaxis(np.asarray(data.values), -1, 0),
        "individuals": labels and list(map(_label, labels)),
        "replicates": data.replicates,
    }


def _label(label: Any) -> Any:
    """Dates and the like become text."""
    if isinstance(label, tuple):
        return list(map(_label, label))
    return label if isinstance(label, str | int | float | np.number | None) else str(label)


def _data(ts: Any, columns: list[str], values: Any, individuals: Any, replicates: bool) -> Data:
    def label(x: Any) -> Any:
        return tuple(map(label, x)) if isinstance(x, list) else x

    named = dict(zip(columns, floats(values), strict=True))
    return Data(floats(ts), named, label(individuals), replicates)


def _statistics_arguments(data: Statistics) -> dict[str, Any]:
    kinds: dict[str, Any] = {}
    for label, value in data.values.items():
        kind, name = label.split()
        kinds.setdefault(kind, {})[name] = value, data.errors[label]
    return {**kinds, "ts": data.ts, "omega": data.omega}


_PARTICLES = "particles alpha resample_below"
_TYPES = {
    "Network": _Type(
        Network,
        lambda net: {"lines": write_text(net).splitlines()},
        lambda lines: Network.parse("\n".join(lines)),
    ),
    "Observation": _Type(Observation, _observation_arguments, Observation),
    "Data": _Type(Data, _data_arguments, _data),
    "Statistics": _Type(Statistics, _statistics_arguments, Statistics),
    "Experiment": _plain(Experiment, "data conditions observation start before sampling periods"),
    "Input": _plain(Input, "ts values kind"),
    "RateEquations": _plain(RateEquations, "rtol"),
    "MasterEquation": _plain(MasterEquation),
    "LNA": _plain(LNA, "mixture"),
    "SSLNA": _plain(SSLNA, "fast mixture"),
    "HLNA": _plain(HLNA, "fast mixture"),
    "EKF": _plain(EKF, "fast"),
    "UKF": _plain(UKF),
    "RBPF": _plain(RBPF, f"{_PARTICLES} sampled adapted guided discount"),
    "JumpFilter": _plain(JumpFilter, f"{_PARTICLES} queue"),
    "Substeps": _plain(Substeps, "count doublings jumps stages quadrature"),
    "Euler": _plain(Euler, "dt count jumps stages quadrature"),
    "Quadrature": _plain(Quadrature, "orders floor"),
}
_NAMES = {entry.kind: name for name, entry in _TYPES.items()}


def _distributions() -> dict[str, _Type]:
    """NumPyro is imported only for a file that needs it."""
    from numpyro import distributions as d

    return {
        "Beta": _plain(d.Beta, "concentration1 concentration0"),
        "BinomialProbs": _plain(d.BinomialProbs, "probs total_count"),
        "Cauchy": _plain(d.Cauchy, "loc scale"),
        "Exponential": _plain(d.Exponential, "rate"),
        "Gamma": _plain(d.Gamma, "concentration rate"),
        "GammaPoisson": _plain(d.GammaPoisson, "concentration rate"),
        "HalfCauchy": _plain(d.HalfCauchy, "scale"),
        "HalfNormal": _plain(d.HalfNormal, "scale"),
        "InverseGamma": _plain(d.InverseGamma, "concentration rate"),
        "Laplace": _plain(d.Laplace, "loc scale"),
        "LeftTruncatedDistribution": _plain(d.LeftTruncatedDistribution, "base_dist low"),
        "LogNormal": _plain(d.LogNormal, "loc scale"),
        "LogUniform": _plain(d.LogUniform, "low high"),
        "MultivariateNormal": _plain(d.MultivariateNormal, "loc scale_tril"),
        "Normal": _plain(d.Normal, "loc scale"),
        "Poisson": _plain(d.Poisson, "rate"),
        "RightTruncatedDistribution": _plain(d.RightTruncatedDistribution, "base_dist high"),
        "StudentT": _plain(d.StudentT, "df loc scale"),
        "TwoSidedTruncatedDistribution": _plain(
            d.TwoSidedTruncatedDistribution, "base_dist low high"
        ),
        "Uniform": _plain(d.Uniform, "low high"),
        "Weibull": _plain(d.Weibull, "scale concentration"),
    }


def floats(value: Any) -> np.ndarray:
    """An array from its JSON form, in which NaN is null and an infinity is text."""
    return np.array(value, float)


def encoded(value: Any, where: str) -> Any:
    """What `json` can write. `where` names the value in a refusal."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        return array.tolist() if np.isfinite(array).all() else encoded(array.tolist(), where)
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, Call):
        return format_expression(value)
    if isinstance(value, list | tuple):
        return [encoded(each, where) for each in value]
    if isinstance(value, Mapping):
        if TAG in value:
            raise ModelError(f"{where} has the name {TAG}, which the format keeps for itself")
        return {str(name): encoded(each, f"{name} in {where}") for name, each in value.items()}
    name, entry = _entry(value, where)
    return {TAG: name, **encoded(entry.arguments(value), where)}


def _entry(value: Any, where: str) -> tuple[str, _Type]:
    if name := _NAMES.get(type(value)):
        return name, _TYPES[name]
    what, remedy = f"a {type(value).__name__}", ""
    if is_distribution(value):
        for name, entry in _distributions().items():
            if type(value) is entry.kind:
                return name, entry
        remedy = f": it takes a range, or one of {', '.join(_distributions())}"
    elif isinstance(value, StateSpace):
        what, remedy = "a StateSpace of Python functions", ": write it as a network"
    elif isinstance(value, Result):
        what, remedy = f"a result ({type(value).__name__})", ': use "stationary" or a distribution'
    elif callable(value):
        what = "a Python function"
    raise ModelError(f"{where} is {what}, which a file cannot hold{remedy}")


def decoded(value: Any) -> Any:
    """The inverse of `encoded`, but with lists for arrays."""
    if isinstance(value, list):
        return [decoded(each) if isinstance(each, list | dict) else each for each in value]
    if not isinstance(value, dict):
        return value
    arguments = {name: decoded(each) for name, each in value.items() if name != TAG}
    if TAG not in value:
        return arguments
    if value[TAG] in _TYPES:
        return _TYPES[value[TAG]].build(**arguments)
    if value[TAG] not in (known := _distributions()):
        raise unknown_name(value[TAG], (*_TYPES, *known), "type")
    arrays = {k: floats(x) if isinstance(x, list | str) else x for k, x in arguments.items()}
    return known[value[TAG]].build(**arrays)
