"""The parameter table: values, bounds, scales and priors."""

import math
from typing import Any, NamedTuple

import numpy as np

from mesokin.formats.petab.files import Files, Row, as_number, by_id
from mesokin.formats.petab.formulas import name_of

# The logarithm of each scale's base. A linear scale has none.
SCALES = {"lin": None, "log": 1.0, "log10": math.log(10)}
# The priors of version 2, with how many numbers each takes.
_FAMILIES: dict[str, int] = dict.fromkeys(("uniform", "normal", "laplace", "cauchy", "gamma"), 2)
_FAMILIES |= dict.fromkeys(("log-uniform", "log-normal", "log-laplace"), 2)
_FAMILIES |= dict.fromkeys(("chisquare", "exponential", "rayleigh"), 1)
_OF_VERSION_1 = {"logNormal": "log-normal", "logLaplace": "log-laplace"}
_OF_VERSION_1 |= {name: name for name in ("uniform", "normal", "laplace")}
_ON_SCALE = {f"parameterScale{name.title()}": name for name in ("uniform", "normal", "laplace")}
# Without bounds, a random start lies within this factor of the nominal value.
_SCATTER = 100.0


class Prior(NamedTuple):
    """Of the value on the linear scale, in the terms of version 2."""

    family: str
    numbers: tuple[float, ...]

    def distribution(self) -> Any:
        """NumPyro's, for a fit or a posterior."""
        from numpyro import distributions as d

        a, b = self.numbers[0], self.numbers[-1]
        return {
            "uniform": lambda: d.Uniform(a, b),
            "log-uniform": lambda: d.LogUniform(a, b),
            "normal": lambda: d.Normal(a, b),
            "log-normal": lambda: d.LogNormal(a, b),
            "laplace": lambda: d.Laplace(a, b),
            "log-laplace": lambda: d.TransformedDistribution(
                d.Laplace(a, b), d.transforms.ExpTransform()
            ),
            "cauchy": lambda: d.Cauchy(a, b),
            "gamma": lambda: d.Gamma(a, 1 / b),
            "chisquare": lambda: d.Gamma(a / 2, 0.5),
            "exponential": lambda: d.Exponential(1 / a),
            "rayleigh": lambda: d.Weibull(a * 2**0.5, 2.0),
        }[self.family]()

    def on_host(self) -> Any:
        """SciPy's, which has the quantiles and the masses that truncation needs."""
        from scipy import stats

        a, b = self.numbers[0], self.numbers[-1]
        return {
            "uniform": lambda: stats.uniform(a, b - a),
            "log-uniform": lambda: stats.loguniform(a, b),
            "normal": lambda: stats.norm(a, b),
            "log-normal": lambda: stats.lognorm(b, scale=math.exp(a)),
            "laplace": lambda: stats.laplace(a, b),
            "log-laplace": lambda: stats.loglaplace(1 / b, scale=math.exp(a)),
            "cauchy": lambda: stats.cauchy(a, b),
            "gamma": lambda: stats.gamma(a, scale=b),
            "chisquare": lambda: stats.chi2(a),
            "exponential": lambda: stats.expon(scale=a),
            "rayleigh": lambda: stats.rayleigh(scale=a),
        }[self.family]()


class Parameter(NamedTuple):
    """A row of the table. `start` is the prior that a random start is drawn from."""

    row: Row
    nominal: float
    estimated: bool
    bounds: tuple[float, float] = (-math.inf, math.inf)
    logged: bool = False
    prior: Prior | None = None
    start: Prior | None = None

    @property
    def flat(self) -> Prior:
        """Even on its scale between the bounds, as PEtab takes it to be without a prior."""
        return Prior("log-uniform" if self.logged else "uniform", self.bounds)

    def drawn(self, quantiles: np.ndarray) -> np.ndarray:
        """Random starts, from numbers that are even between 0 and 1."""
        if self.start is not None:
            prior = self.start.on_host()
            low, high = prior.cdf(self.bounds)
            return prior.ppf(low + quantiles * (high - low))
        (low, high), reach = self.bounds, _SCATTER * (abs(self.nominal) or 1.0)
        low, high = (
            max(low, -reach) if low == -math.inf else low,
            min(high, reach) if high == math.inf else high,
        )
        # Version 2 has no scales, and leaves it to the tool to search by factors.
        if low > 0 and (self.logged or "parameterScale" not in self.row.cells):
            return low * (high / low) ** quantiles
        return low + (high - low) * quantiles


def read_parameters(files: Files) -> dict[str, Parameter]:
    rows = by_id(files.tables["parameter"], "parameterId")
    return {name_of(key): _parameter(row, files.version) for key, row in rows.items()}


def _parameter(row: Row, version: int) -> Parameter:
    answers = {"1": True, "0": False, "1.0": True, "0.0": False, "true": True, "false": False}
    if (estimated := answers.get(row.text("estimate").lower())) is None:
        wanted = "1 or 0" if version == 1 else "true or false"
        raise row.fault(f"estimate must be {wanted}, not {row.text('estimate')!r}")
    if not estimated:
        return Parameter(row, row.value("nominalValue"), estimated=False)
    base = SCALES[row.one_of("parameterScale", SCALES)] if version == 1 else None
    low, high = bounds = row.value("lowerBound"), row.value("upperBound")
    if low > high:
        raise row.fault(f"lowerBound {low:g} is above upperBound {high:g}")
    if base and low < 0:
        raise row.fault(f"on a log scale lowerBound must be positive, not {low:g}")
    if version == 1:
        prior, start = (_of_version_1(row, use, base) for use in ("objective", "initialization"))
    else:
        family = row.one_of("priorDistribution", _FAMILIES, "")
        prior = start = _prior(row, family, "priorParameters") if family else None
    logged = bool(base) and low > 0
    middle = math.sqrt(low * high) if low > 0 and (logged or version == 2) else (low + high) / 2
    nominal = row.value(
        "nominalValue", middle if math.isfinite(middle) else min(max(1.0, low), high)
    )
    if low == high:
        return Parameter(row, low, estimated=False)
    return Parameter(row, nominal, True, bounds, logged, prior, start)


def _of_version_1(row: Row, use: str, base: float | None) -> Prior | None:
    column = f"{use}PriorParameters"
    default = "parameterScaleUniform"
    kind = row.one_of(f"{use}PriorType", (*_OF_VERSION_1, *_ON_SCALE), default)
    if kind == default and not row.parts(column):
        return None
    if kind in _OF_VERSION_1:
        return _prior(row, _OF_VERSION_1[kind], column)
    family, numbers = _prior(row, _ON_SCALE[kind], column)
    if base is None:
        return Prior(family, numbers)
    logs = [base * x for x in numbers]
    return Prior(f"log-{family}", tuple(map(math.exp, logs) if family == "uniform" else logs))


def _prior(row: Row, family: str, column: str) -> Prior:
    numbers = tuple(x for part in row.parts(column) if (x := as_number(part)) is not None)
    if len(numbers) != _FAMILIES[family] or len(numbers) != len(row.parts(column)):
        raise row.fault(f"{column} must hold {_FAMILIES[family]} numbers for a {family} prior")
    if numbers[-1] <= (numbers[0] if family.endswith("uniform") else 0):
        raise row.fault(f"{column} {row.text(column)} give the {family} prior no width")
    return Prior(family, numbers)
